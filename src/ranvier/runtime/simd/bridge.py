"""Teaches Numba about vectors and pointers, and lets its kernels call staged functions."""

import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from ranvier.runtime.simd import primitives, values
from ranvier.runtime.simd.values import Pointer, Value, target

_SCALARS = {
    **{values.BOOL: types.boolean, values.INT: types.int32, values.LONG: types.int64},
    **{values.FLOAT: types.float32, values.DOUBLE: types.float64},
}


class VectorType(types.Type):
    def __init__(self, kind: Any) -> None:
        self.kind = kind
        super().__init__(f"vector_{values.mangle(kind)}")


class PointerType(types.Type):
    def __init__(self, stored: str) -> None:
        self.stored = stored
        super().__init__(f"pointer_{stored}")


@register_model(VectorType)
@register_model(PointerType)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, own: Any) -> None:
        super().__init__(manager, own, own.kind if isinstance(own, VectorType) else values.ADDRESS)


@contextmanager
def _emitting(builder: Any, real: Any, lanes: int) -> Iterator[None]:
    previous = target.builder, target.real, target.lanes
    target.builder, target.real, target.lanes = builder, real, lanes
    try:
        yield
    finally:
        target.builder, target.real, target.lanes = previous


def _wrap(kind: Any, raw: Any) -> Any:
    if isinstance(kind, types.Tuple | types.UniTuple | types.NamedTuple | types.NamedUniTuple):
        return tuple(_wrap(part, target.builder.extract_value(raw, index)) for index, part in enumerate(kind.types))
    if isinstance(kind, PointerType):
        return Pointer(raw, kind.stored)
    return None if isinstance(kind, types.NoneType) else Value(raw)


def _unwrap(result: Any) -> tuple[Any, Any]:
    """The Numba type and the LLVM value of what a staged function returned."""
    context = cpu_target.target_context
    if result is None:
        return types.none, context.get_dummy_value()
    if isinstance(result, tuple | list):
        parts = [_unwrap(part) for part in result]
        kind = types.Tuple([kind for kind, _ in parts])
        return kind, context.make_tuple(target.builder, kind, [raw for _, raw in parts])
    if isinstance(result, Pointer):
        return PointerType(result.dtype), result.raw
    raw = result.raw if isinstance(result, Value) else values.convert(result, values.common_type(result))
    return (VectorType(raw.type) if isinstance(raw.type, ir.VectorType) else _SCALARS[raw.type]), raw


def _emit(function: Any, real: Any, lanes: int, builder: Any, kinds: Sequence[Any], raws: Sequence[Any]) -> Any:
    with _emitting(builder, real, lanes):
        return _unwrap(function(*map(_wrap, kinds, raws)))


@cache
def _signature(function: Any, real: Any, lanes: int, kinds: tuple[Any, ...]) -> Any:
    """Find the result's type by staging the call into a function that is thrown away."""
    shapes = [cpu_target.target_context.get_value_type(kind) for kind in kinds]
    trial = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), shapes), "trial")
    return _emit(function, real, lanes, ir.IRBuilder(trial.append_basic_block()), kinds, trial.args)[0](*kinds)


def stage(function: Callable[..., Any], real: Any, lanes: int) -> Any:
    """Make a function of `Value`s callable from Numba code. Arguments that are left out must default to None."""
    signature = inspect.signature(function)

    def generate(context: Any, builder: Any, typed: Any, raws: Sequence[Any]) -> Any:
        return _emit(function, real, lanes, builder, typed.args, raws)[1]

    def infer(context: Any, *args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        kinds = tuple(types.unliteral(given.get(name, types.none)) for name in signature.parameters)
        return _signature(function, real, lanes, kinds), generate

    context = inspect.Parameter("_context", inspect.Parameter.POSITIONAL_ONLY)
    infer.__signature__ = signature.replace(parameters=[context, *signature.parameters.values()])  # type: ignore[attr-defined]
    infer.__name__ = function.__name__
    return intrinsic(infer)


@cache
def namespace(real: Any, lanes: int, staging: bool) -> ModuleType:
    """`xp` for a kernel of this float type and vector width: as staged functions see it, or as Numba code does."""
    module = ModuleType(f"xp_{real}_{lanes}")
    for name in primitives.__all__:
        function = getattr(primitives, name)
        setattr(module, name, function if staging else stage(function, real, lanes))
    vars(module)["LANES"] = lanes
    return module


def _real_of(kinds: Sequence[Any]) -> Any:
    """An operator has no launch to ask, so its float type is that of its vectors."""
    doubles = [kind for kind in kinds if isinstance(kind, VectorType) and kind.kind.element == values.DOUBLE]
    return values.DOUBLE if doubles else values.FLOAT


def _overload(symbol: Any, function: Any, patterns: Sequence[tuple[Any, ...]]) -> None:
    def generate(context: Any, builder: Any, typed: Any, raws: Sequence[Any]) -> Any:
        return _emit(function, _real_of(typed.args), 0, builder, typed.args, raws)[1]

    class Template(AbstractTemplate):
        def generic(self, args: Sequence[Any], kwargs: Any) -> Any:
            kinds = tuple(map(types.unliteral, args))
            if any(all(map(isinstance, kinds, pattern)) for pattern in patterns):
                return _signature(function, _real_of(kinds), 0, kinds)
            return None

    infer_global(symbol)(Template)
    for pattern in patterns:
        lower_builtin(symbol, *pattern)(generate)


def _overload_operators() -> None:
    operands = (types.Number, types.Boolean)
    mixed = [(VectorType, VectorType), *((VectorType, x) for x in operands), *((x, VectorType) for x in operands)]
    moves = [(PointerType, types.Integer)]
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "lshift", "rshift", "and", "or", "xor"):
        function = getattr(operator, f"__{name}__")
        for symbol in (function, getattr(operator, f"i{name}")):
            _overload(symbol, function, mixed + moves if name in ("add", "sub") else mixed)
    for function in (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne):
        _overload(function, function, mixed)
    for function in (operator.neg, operator.invert):
        _overload(function, function, [(VectorType,)])
    _overload(operator.getitem, operator.getitem, [*moves, (VectorType, types.Integer)])
    _overload(operator.setitem, operator.setitem, [(PointerType, types.Integer, x) for x in operands])


_overload_operators()
