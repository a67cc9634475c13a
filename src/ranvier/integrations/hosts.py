"""The libraries that `accelerate` knows, and the releases whose code the fused layers were checked against."""

import re
import sys
from collections.abc import Mapping
from importlib import metadata
from typing import NamedTuple


class Host(NamedTuple):
    """Releases from `first` up to but not including `until`, and what to do with each class and its subclasses."""

    first: str
    until: str
    #: Class name to the module under `ranvier.integrations` that has its fused namesake.
    fused: Mapping[str, str] = {}
    #: Class name to the reason for leaving it.
    left: Mapping[str, str] = {}


def _in(module: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), module)


_NO_FUSED_FORM = "this kind of neuron has no fused form"
_STEPWISE = "convert it with ranvier.integrations.from_{}, which changes how it is called"

HOSTS = {
    "sinabs": Host(
        "3.1",
        "3.2",
        _in("sinabs", "LIF LIFSqueeze LIFRecurrent IAF IAFSqueeze IAFRecurrent")
        | _in("sinabs", "ALIF ALIFSqueeze ALIFRecurrent ExpLeak ExpLeakSqueeze"),
        {"StatefulLayer": _NO_FUSED_FORM},
    ),
    "spikingjelly": Host(
        "2.0",
        "2.1",
        _in("spikingjelly", "IFNode LIFNode ParametricLIFNode QIFNode EIFNode IzhikevichNode KLIFNode"),
        {"BaseNode": _NO_FUSED_FORM},
    ),
    "transformers": Host(
        "5.17",
        "5.28",
        _in("transformers.mamba", "MambaMixer Mamba2Mixer")
        | _in("transformers.vision", "SamVisionAttention SamVisionSdpaAttention VitDetAttention"),
    ),
    "timm": Host(
        "1.0.21",
        "1.1",
        _in("timm", "MultiScaleAttention BottleneckAttn"),
        {"MultiScaleAttentionPoolFirst": "timm's own forward fails on it, so there is no result to match"},
    ),
    "snntorch": Host("1.0", "1.1", left={"SpikingNeuron": _STEPWISE.format("snntorch")}),
    "norse": Host("1.1", "1.2", left=dict.fromkeys(("SNN", "SNNCell"), _STEPWISE.format("norse"))),
}


def package_of(defined: object) -> str:
    """The top-level package that a class or function comes from."""
    return (getattr(defined, "__module__", None) or "").partition(".")[0]


def version_obstacle(package: str) -> str | None:
    """Why the imported release of `package` cannot be relied on; None if it can."""
    host = HOSTS[package]
    try:
        version = getattr(sys.modules[package], "__version__", None) or metadata.version(package)
    except metadata.PackageNotFoundError:
        return f"the version of {package} is unknown"
    if _release(host.first) <= _release(version) < _release(host.until):
        return None
    return f"{package} {version} is outside the checked releases (>={host.first},<{host.until})"


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
