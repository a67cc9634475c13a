"""Joins launchers to PyTorch's dispatcher and autograd.

An operation is a pair of launchers under `@register`, called from a plain `torch.autograd.Function` whose
`forward` takes `ctx`. That is the cheapest form on the host, `torch.compile` traces it, and `torch.func` refuses
it loudly. (`register_autograd` would make `jvp` return zeros.) Always go through the Function, even with no
gradient wanted, so that forward-mode tangents are refused and not dropped.
"""

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_library = torch.library.Library("ranvier", "FRAGMENT")
_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None), int, float, bool, str, torch.dtype})
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_tracing = torch._C._is_tracing


def register(
    fake: Callable[..., Any], mutates: Sequence[str] = ()
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Register a launcher as `torch.ops.ranvier.<its name>`, with the schema that its annotations give.

    `fake` takes the same arguments and allocates the same results, strides included. Pass arguments by position.
    Eager calls on ordinary tensors skip the dispatcher.
    """

    def decorate(launcher: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        name = launcher.__name__
        schema = torch.library.infer_schema(launcher, mutates_args=mutates)
        _library.define(name + schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
        _library.impl(name, launcher, "CompositeExplicitAutograd")
        torch.library.register_fake(f"ranvier::{name}", fake, lib=_library)
        op = getattr(torch.ops.ranvier, name).default

        def call(*args: Any) -> Any:
            if torch.compiler.is_compiling() or _dispatch_modes() or _is_tracing() or not _all_plain(args):
                return op(*args)
            return launcher(*args)  # type: ignore[call-arg]

        call.__doc__ = launcher.__doc__
        return call  # type: ignore[return-value]

    return decorate


def _all_plain(args: Sequence[Any]) -> bool:
    for arg in args:
        kind = type(arg)
        if kind not in _PLAIN and not ((kind is list or kind is tuple) and _PLAIN.issuperset(map(type, arg))):
            return False
    return True


def wants_gradient(*tensors: Any) -> bool:
    """Whether autograd will record this call. Ask before `Function.apply`, inside which grad mode is off."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                return True
    return False


def apply(function: Any, *args: Any) -> Any:
    """`function.apply(*args)` for a plain Function, without the wrapper that only `torch.func` needs."""
    if torch.compiler.is_compiling():
        return function.apply(*_distinct(args))
    if torch._C._are_functorch_transforms_active():
        return function.apply(*args)
    return super(torch.autograd.Function, function).apply(*args)  # type: ignore[misc]


def _distinct(args: Sequence[Any]) -> Sequence[Any]:
    """Arguments for `Function.apply`, where `torch.compile` refuses the same tensor twice: repeats become views."""
    return [
        arg.view_as(arg) if isinstance(arg, Tensor) and any(arg is earlier for earlier in args[:index]) else arg
        for index, arg in enumerate(args)
    ]


def refuse_double_backward(name: str) -> None:
    """Call first in a backward that is not itself differentiable.

    `once_differentiable` is not enough: it lets a gradient penalty through as a constant.
    """
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError(
            f"{name} has no fused second derivative (create_graph=True); call it under ranvier.backend('reference')"
        )
