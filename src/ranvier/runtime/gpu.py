"""Launches Triton kernels: on the tensors' own device and current stream, at a low cost to the host."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from types import FunctionType
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ranvier.runtime import hopper, maths
from ranvier.runtime.backends import settings

DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32, torch.float64: tl.float64}
INTERPRETED: bool = triton.knobs.runtime.interpret

_REMEMBERED_SIGNATURES = 256
_variants: set[Any] = set()


class Card(NamedTuple):
    """What tile rules may depend on. `shared_memory` is in bytes a program; `capability` is 90 for sm_90."""

    vendor: str
    capability: int
    processors: int
    shared_memory: int


H100 = Card("cuda", 90, 132, 232448)


class _StandIn:
    """What CPU tensors are taken to be on, in the interpreter and while compiling with no GPU."""

    card = H100
    compiled: list[Any] = []


stand_in = _StandIn()


def card(tensor: Tensor) -> Card:
    """Describe the GPU that holds `tensor`. It is hashable: put it in the key of a cached launch plan."""
    return _card(tensor.get_device()) if tensor.is_cuda else stand_in.card


@cache
def _card(index: int) -> Card:
    device = torch.cuda.get_device_properties(index)
    shared_memory = triton.runtime.driver.active.utils.get_device_properties(index)["max_shared_mem"]
    vendor = "hip" if torch.version.hip else "cuda"
    return Card(vendor, 10 * device.major + device.minor, device.multi_processor_count, shared_memory)


def dot_precision() -> str:
    """The `input_precision` of a float32 `tl.dot` that `torch.get_float32_matmul_precision()` asks for."""
    on_nvidia = not torch.version.hip and stand_in.card.vendor == "cuda"
    return "tf32" if on_nvidia and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def variant_count() -> int:
    """How many distinct compiled kernels this process has launched."""
    return len(_variants)


@triton.jit
def divide(numerator, denominator):
    """Division rounded to nearest, which `/` is not in float32. It is the `DIVIDE` of a traced function."""
    if numerator.dtype == tl.float32:
        return tl.div_rn(numerator, denominator)
    else:
        return numerator / denominator


@cache
def lower(function: Callable[..., Any], **constants: Any) -> Any:
    """The Triton twin of a function written against `maths.xp`, with `constants` in place of those globals."""
    assert isinstance(function, FunctionType)
    scope: dict[str, Any] = {"xp": tl, "tl": tl}
    for name, value in maths.globals_used(function, constants).items():
        if isinstance(value, FunctionType):
            scope[name] = lower(value, **constants)
        elif isinstance(value, int | float | str):
            scope[name] = value if INTERPRETED else tl.constexpr(value)
        elif name in constants:
            scope[name] = value
    return triton.jit(maths.rebind(function, scope))


class Launch:
    """A kernel with its grid and its last arguments fixed. Call it with the leading arguments to run it.

    `fixed` holds, by name, constexprs, Triton's options, and numbers or nested tuples of them such as sizes and
    strides. The leading arguments are tensors, numbers, `None` and tuples of these; a tuple that starts with an int
    holds only ints. A call like an earlier one skips Triton's analysis of the arguments, which costs more than the
    launch, so keep a Launch in a plan that is cached by shape. An empty grid runs nothing.
    """

    def __init__(self, kernel: Any, grid: Sequence[int], **fixed: Any) -> None:
        self._kernel, self._grid, self._fixed = kernel, (*grid, 1, 1)[:3], fixed
        self._known: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def __call__(self, *args: Any) -> None:
        signature: list[Any] = []
        values = _unwrap(args, signature)
        known = self._known.get(tuple(signature))
        if known is None:
            if all(self._grid):
                self._through_triton(args, tuple(signature))
            return
        device, run, function, metadata, rest = known
        if device == torch._C._cuda_getDevice():
            stream = torch._C._cuda_getCurrentRawStream(device)
            run(*self._grid, stream, function, metadata, None, None, None, *values, *rest)
        else:
            with torch.cuda.device(device):
                self(*args)

    def _through_triton(self, args: Sequence[Any], signature: tuple[Any, ...]) -> None:
        kernel, fixed = self._kernel, self._fixed
        if settings.compile_only:
            compiled, _ = self._compile(args)
            stand_in.compiled.append(compiled)
            _variants.add(compiled.hash)
            return
        if INTERPRETED:
            kernel[self._grid](*args, **fixed)
            return
        tensor = _first_tensor(args)
        assert tensor is not None
        device = tensor.get_device()
        with torch.cuda.device(device):
            compiled, options = self._compile(args)
            kernel[self._grid](*args, **options)
        _variants.add(compiled.hash)
        # On AMD, Triton also specialises on the size of a tensor's storage, which the signature does not hold.
        if _Opaque not in signature and not torch.version.hip:
            if len(self._known) >= _REMEMBERED_SIGNATURES:
                self._known.clear()
            rest = [fixed.get(param.name, param.default) for param in kernel.params[len(args) :]]
            self._known[signature] = (device, compiled.run, compiled.function, compiled.packed_metadata, rest)

    def _compile(self, args: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        """The kernel for these arguments, and the keywords under which Triton now holds it."""
        compiled = self._kernel.warmup(*args, grid=self._grid, **self._fixed)
        if compiled.hash not in _variants and hopper.loses_a_descriptor(compiled):
            # Triton's cache in memory ignores the switch, so an option that changes nothing sets this build apart.
            options = self._fixed | {"ptx_options": "-O3"}
            with hopper.ampere_products():
                return self._kernel.warmup(*args, grid=self._grid, **options), options
        return compiled, self._fixed


class WarpLaunch(Launch):
    """A launch whose matrix products take Ampere's instructions, for kernels that `hopper`'s fault often hits."""

    def _compile(self, args: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        with hopper.ampere_products():
            return self._kernel.warmup(*args, grid=self._grid, **self._fixed), self._fixed


_prepared = lru_cache(maxsize=4096)(Launch)


def launch(kernel: Any, grid: Sequence[int], *args: Any, **constants: Any) -> None:
    """Run `kernel[grid](*args, **constants)` through a `Launch` that is looked up on each call."""
    _prepared(kernel, tuple(grid), **constants)(*args)


def _unwrap(args: Sequence[Any], signature: list[Any]) -> list[Any]:
    """Swap tensors for addresses, and add to `signature` all that Triton may specialise on."""
    values = []
    for arg in args:
        kind = type(arg)
        if kind is int or arg is None or kind is bool:
            signature.append(arg)
        elif kind is tuple:
            if not arg or type(arg[0]) is int:
                signature.append(arg)
            else:
                signature.append(len(arg))
                arg = tuple(_unwrap(arg, signature))
        elif kind is float:
            signature.append(float)
        elif isinstance(arg, Tensor):
            address = arg.data_ptr()
            signature.append((arg.dtype, arg.get_device(), address & 15))
            arg = address
        else:
            signature.append(_Opaque)
        values.append(arg)
    return values


class _Opaque:
    """Stands for an argument, such as a tensor descriptor, that only Triton can analyse."""


def _first_tensor(args: Sequence[Any]) -> Tensor | None:
    for arg in args:
        found = _first_tensor(arg) if isinstance(arg, tuple) else getattr(arg, "base", arg)
        if isinstance(found, Tensor):
            return found
    return None
