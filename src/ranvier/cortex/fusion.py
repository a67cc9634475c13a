"""Turns users' element-wise functions into code that the kernels inline."""

from collections.abc import Callable, Sequence
from typing import Any

from ranvier.runtime.program import load
from ranvier.runtime.trace import trace


def fused(functions: Sequence[Callable[..., Any]], arguments: int) -> Callable[..., Any]:
    """Trace `functions` into `(arguments, (), (), zeros) -> (results, ())`, written against `maths.xp`."""
    return load(trace(lambda inputs, state, parameters: ([f(*inputs) for f in functions], ()), arguments, 0, 0)).forward
