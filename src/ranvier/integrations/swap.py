"""`accelerate`, `restore` and their report."""

import importlib
import inspect
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from ranvier.integrations.fused import Fused
from ranvier.integrations.hosts import HOSTS, package_of, version_obstacle

_NAMES_SHOWN = 3


class Finding(NamedTuple):
    """One layer: its name in the model, its class, and the reason if it was left as it was."""

    name: str
    kind: str
    reason: str | None = None


@dataclass(repr=False)
class Report:
    """What `accelerate` swapped, and what it left and why. Print it."""

    swapped: list[Finding] = field(default_factory=list)
    left: list[Finding] = field(default_factory=list)
    _layers: list[nn.Module] = field(default_factory=list)

    def undo(self) -> None:
        """Give the layers that this call swapped their own classes back, keeping all that they have learned."""
        _restore(self._layers)

    def __repr__(self) -> str:
        if not self.swapped and not self.left:
            return f"Found no layer to swap. ranvier knows layers of {', '.join(HOSTS)}."
        lines = [f"Swapped {len(self.swapped)} and left {len(self.left)} of the layers that ranvier knows."]
        for verb, findings in (("swapped", self.swapped), ("left", self.left)):
            groups = defaultdict(list)
            for name, kind, reason in findings:
                groups[kind, reason].append(name or "(the model)")
            for (kind, reason), names in groups.items():
                shown = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
                lines.append(f"  {verb} {len(names)} x {kind} [{shown}]" + (f": {reason}" if reason else ""))
        return "\n".join(lines)


def accelerate(model: nn.Module) -> Report:
    """Make the layers that `model` has from sinabs, spikingjelly, transformers and timm run on fused kernels.

    Each such layer stays the same object, with the same Parameters, state-dict keys, state and hooks; only its class
    changes, to a subclass. Other models and the host libraries are untouched. A layer whose settings, subclass or
    host release cannot be matched exactly is left alone, and the report says why.
    """
    _check_model(model)
    report, plan = Report(), []
    for name, layer in model.named_modules():
        verdict = _verdict(layer)
        kind = f"{package_of(type(layer))}.{type(layer).__name__}"
        if isinstance(verdict, str):
            report.left.append(Finding(name, kind, verdict))
        elif verdict is not None:
            report.swapped.append(Finding(name, kind))
            plan.append((layer, verdict))
    for layer, fused in plan:
        layer.__class__ = fused
        report._layers.append(layer)
    return report


def restore(model: nn.Module) -> None:
    """Undo `accelerate` on every layer of `model`, which may also be a copy of the model that it was called on."""
    _check_model(model)
    _restore(list(model.modules()))


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")


def _restore(layers: list[nn.Module]) -> None:
    fused = [layer for layer in layers if isinstance(layer, Fused)]
    for layer in fused:
        if package_of(type(layer)) != "ranvier" or "forward" in vars(layer):
            raise ValueError(f"cannot restore a {type(layer).__name__}: it has been wrapped since it was accelerated")
    for layer in fused:
        layer.__class__ = layer.host()


def _verdict(layer: nn.Module) -> type | str | None:
    """The class to give `layer`, or the reason for leaving it, or None if it is nothing that we know."""
    if isinstance(layer, Fused):
        return "it is fused already"
    for kind in type(layer).__mro__:
        package = package_of(kind)
        host = HOSTS.get(package)
        if host and kind.__name__ in host.left:
            return host.left[kind.__name__]
        if host and kind.__name__ in host.fused:
            return version_obstacle(package) or _fused_class(layer, kind, host.fused[kind.__name__])
    return None


def _fused_class(layer: nn.Module, kind: type[nn.Module], module: str) -> type | str:
    fused = getattr(importlib.import_module(f"{__package__}.{module}"), kind.__name__)
    if type(layer) is not fused.host():
        return f"it is a subclass or a variant of {kind.__name__}, and may compute something else"
    if any(inspect.isfunction(getattr(kind, name, None)) for name in vars(layer)):
        return "one of its methods has been replaced"
    package = package_of(kind)
    bases = [base for base in kind.__mro__ if package_of(base) == package]
    members = [member for base in bases for name, member in vars(base).items() if name != "__init__"]
    if any(inspect.isfunction(member) and package_of(inspect.unwrap(member)) != package for member in members):
        return "its class has been patched by another library"
    return fused.obstacle(layer) or fused
