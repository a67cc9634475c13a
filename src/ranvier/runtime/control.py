"""Loops and branches that run with the kernel, for staged CPU code. Import the module, not its names.

Numba optimises each ordinary helper again inside every caller, so a kernel with many nested loops compiles several
times faster when it is staged whole. Python runs the body of such a loop once, to emit it: what must change from one
turn to the next goes in a `Cell`.
"""

from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from ranvier.runtime.simd import values
from ranvier.runtime.simd.values import Pointer, Value, target


class Cell:
    """A variable, read and assigned through `.value`. It keeps the type of its first value."""

    def __init__(self, first: Value | float) -> None:
        self._slot = cgutils.alloca_once(target.builder, values.common_type(first))
        self.value = first

    @property
    def value(self) -> Any:
        return Value(target.builder.load(self._slot))

    @value.setter
    def value(self, new: Value | float) -> None:
        target.builder.store(values.convert(new, self._slot.type.pointee), self._slot)


def when(condition: Value | bool) -> Any:
    """`with when(condition):`"""
    return target.builder.if_then(values.convert(condition, values.BOOL))


def select(condition: Value, then: Any, otherwise: Any) -> Any:
    """`xp.where` that also takes two pointers to one dtype."""
    if isinstance(then, Pointer):
        return Pointer(target.builder.select(condition.raw, then.raw, otherwise.raw), then.dtype)
    return values.where(condition, then, otherwise)


def as_long_as(condition: Callable[[], Value]) -> Iterator[None]:
    """`for _ in as_long_as(lambda: ...):`, with no `break`."""
    builder = target.builder
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().raw, body, after)
    builder.position_at_end(body)
    yield
    # Kernels unroll by hand what pays; LLVM's own unrolling and vectorising would only lengthen compiling.
    hints = [
        builder.module.add_metadata([name]) for name in ("llvm.loop.unroll.disable", "llvm.loop.disable_nonforced")
    ]
    loop = builder.module.add_metadata([after.name + builder.function.name])
    loop.operands = (loop, *hints)
    builder.branch(test).set_metadata("llvm.loop", loop)
    builder.position_at_end(after)


def loop(start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Any]:
    """`for index in loop(start, stop, step):`, as with `range`."""
    index = Cell(start)
    for _ in as_long_as(lambda: index.value < stop if step > 0 else index.value > stop):
        yield index.value
        index.value += step


def call(function: Callable[..., None], *args: Pointer | Value | float) -> None:
    """Run a staged `function` out of line, so that a long one with many callers is compiled only once."""
    caller = target.builder
    raws = [
        arg.raw if isinstance(arg, Pointer | Value) else values.convert(arg, values.common_type(arg)) for arg in args
    ]
    kinds = [arg.dtype if isinstance(arg, Pointer) else str(raw.type) for arg, raw in zip(args, raws, strict=True)]
    name = ".".join([function.__qualname__, *kinds])
    callee = caller.module.globals.get(name)
    if callee is None:
        callee = ir.Function(caller.module, ir.FunctionType(ir.VoidType(), [raw.type for raw in raws]), name)
        callee.linkage = "internal"
        callee.attributes.add("noinline")
        target.builder = ir.IRBuilder(callee.append_basic_block())
        try:
            given = zip(args, callee.args, strict=True)
            function(*[Pointer(raw, arg.dtype) if isinstance(arg, Pointer) else Value(raw) for arg, raw in given])
            target.builder.ret_void()
        finally:
            target.builder = caller
    caller.call(callee, raws)
