"""Element-wise maths, written once for every back end.

Write a plain function against `xp`. As it stands `xp` is `torch`; `gpu.lower` and `cpu.launch` copy the function,
and the plain functions that it calls, with `xp` bound to `triton.language` or to `runtime.simd.primitives`.
Both have `where, abs, exp, exp2, log, log2, sqrt, floor, sin, cos, sigmoid, fma, minimum, maximum`. The last two
may drop a NaN: use `where` when it must get through.
"""

import hashlib
import inspect
import linecache
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

import torch

xp: Any = torch

Function = TypeVar("Function", bound=Callable[..., Any])


def staged(function: Function) -> Function:
    """Mark a helper that runs as Python while a CPU kernel compiles, leaving only the arithmetic that it did.

    Loops over tuples unroll, and tests of `None` and of constants vanish. It cannot branch on data. It compiles
    much faster than an ordinary helper, and whatever it calls is staged too.
    """
    function.staged = True  # type: ignore[attr-defined]
    return function


@staged
def divide(numerator: Any, denominator: Any) -> Any:
    """The `DIVIDE` of a traced function on the CPU, where `/` rounds to nearest. A GPU takes `gpu.divide`."""
    return numerator / denominator


def define(source: str, name: str) -> FunctionType:
    """Turn generated `source` into the function `name`, keeping the text where Triton and Numba look for it."""
    path = f"<ranvier {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    scope: dict[str, Any] = {"xp": xp, "__name__": __name__}
    exec(compile(source, path, "exec"), scope)
    return scope[name]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def globals_used(function: FunctionType, constants: Mapping[str, Any]) -> dict[str, Any]:
    """The globals that `function` reads, with `constants` in place of their namesakes."""
    if function.__closure__:
        raise TypeError(f"{function.__name__} is a closure; pass what it captures as constants of the launch")
    scope = function.__globals__ | dict(constants)
    return {name: scope[name] for name in _names(function.__code__) if name in scope}


def rebind(function: FunctionType, scope: Mapping[str, Any], suffix: str = "") -> FunctionType:
    """Copy `function` with some of its globals replaced."""
    copy = FunctionType(function.__code__, function.__globals__ | dict(scope), None, function.__defaults__)
    copy.__qualname__ = function.__qualname__ + suffix
    copy.__annotations__ = {name: kind for name, kind in function.__annotations__.items() if "constexpr" in str(kind)}
    return copy


def describe(function: FunctionType, constants: Mapping[str, Any]) -> str:
    """Text that changes whenever `function`, a helper of it or a constant that they read does."""
    parts = [inspect.getsource(function), str(hasattr(function, "staged"))]
    for name, value in globals_used(function, constants).items():
        if isinstance(value, FunctionType):
            parts.append(describe(value, constants))
        elif isinstance(value, type) and hasattr(value, "_fields"):
            parts.append(f"{name}={value._fields}")
        elif not isinstance(value, ModuleType):
            parts.append(f"{name}={value.tobytes() if hasattr(value, 'tobytes') else value!r}")
    return "\n".join(parts)
