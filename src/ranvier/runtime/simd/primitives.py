"""What a CPU kernel sees as `xp`. It also has `xp.LANES`, the number of elements in a vector.

Element-wise functions take numbers and vectors alike, and return the launch's float type.
"""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from ranvier.runtime.simd.values import (
    DOUBLE,
    INT,
    LONG,
    Pointer,
    Value,
    call_intrinsic,
    common_type,
    convert,
    is_float,
    mangle,
    splat,
    target,
    where,
)

__all__ = [
    *("load", "store", "gather", "prefetch", "full", "arange", "real", "integer", "shuffle", "sum", "max", "min"),
    *("any", "where", "abs", "minimum", "maximum", "fma", "sqrt", "floor", "sin", "cos", "exp", "exp2", "log"),
    *("log2", "sigmoid"),
]

Count = Value | int | None


def real(x: Any) -> Value:
    """Convert to the launch's float type."""
    return Value(convert(x, common_type(x, real=True)))


def integer(x: Value) -> Value:
    """Truncate to int32. `x` must be in range: clamp it, NaN included, with `where` first."""
    return x.to(INT)


def full(x: Any) -> Value:
    """A float vector with `x` in every lane."""
    return Value(convert(x, ir.VectorType(target.real, target.lanes)))


def arange() -> Value:
    """The int32 vector 0, 1, 2, ..."""
    return Value(ir.Constant(ir.VectorType(INT, target.lanes), list(range(target.lanes))))


def shuffle(first: Value, second: Value, lanes: list[int]) -> Value:
    """Pick `lanes` from two vectors laid end to end. Only for staged functions, where `lanes` is a Python list."""
    return Value(target.builder.shuffle_vector(first.raw, second.raw, ir.VectorType(INT, len(lanes))(lanes)))


def _by_access(count: Count, stride: Count, whole: Callable[[], None], part: Callable[[Any], None], apart: Any) -> None:
    """Emit the branch between a whole vector, the masked start of one, and lanes that lie apart."""
    builder = target.builder
    if stride is not None:
        with builder.if_else(builder.icmp_signed("==", convert(stride, LONG), LONG(1))) as (adjacent, strided):
            with adjacent:
                _by_access(count, None, whole, part, apart)
            with strided:
                used = convert(target.lanes if count is None else minimum(count, target.lanes), LONG)
                apart(lambda: cgutils.for_range(builder, used))
    elif count is None:
        whole()
    else:
        enough = builder.icmp_signed(">=", convert(count, LONG), LONG(target.lanes))
        with builder.if_else(enough, likely=True) as (all_lanes, some_lanes):
            with all_lanes:
                whole()
            with some_lanes:
                part((arange() < count).raw)


def load(pointer: Pointer, count: Count = None, stride: Count = None) -> Value:
    """Read a vector. Lanes from `count` on are zero and touch no memory; `stride` (default 1) parts the lanes."""
    builder, kind = target.builder, ir.VectorType(pointer.element, target.lanes)
    result, lanes = cgutils.alloca_once(builder, kind), cgutils.alloca_once(builder, kind)

    def part(mask: Any) -> None:
        name = f"llvm.masked.load.{mangle(kind)}.p0"
        builder.store(call_intrinsic(name, kind, pointer.typed(kind), INT(1), mask, kind(None)), result)

    def apart(loop_over_lanes: Any) -> None:
        builder.store(kind(None), lanes)
        with loop_over_lanes() as loop:
            element = builder.load((pointer + Value(loop.index) * stride).typed(kind.element))
            builder.store(element, builder.gep(builder.bitcast(lanes, kind.element.as_pointer()), [loop.index]))
        builder.store(builder.load(lanes), result)

    _by_access(count, stride, lambda: builder.store(builder.load(pointer.typed(kind), align=1), result), part, apart)
    value = pointer.widen(builder.load(result))
    return real(value) if is_float(value.raw.type) else value


def store(pointer: Pointer, value: Any, count: Count = None, stride: Count = None) -> None:
    """Write a vector, rounded to the tensor's dtype. `count` and `stride` are as for `load`."""
    builder, kind = target.builder, ir.VectorType(pointer.element, target.lanes)
    bits = pointer.narrow(value)
    bits = bits if bits.type == kind else splat(bits, target.lanes)

    def part(mask: Any) -> None:
        call_intrinsic(f"llvm.masked.store.{mangle(kind)}.p0", ir.VoidType(), bits, pointer.typed(kind), INT(1), mask)

    def apart(loop_over_lanes: Any) -> None:
        lanes = cgutils.alloca_once(builder, kind)
        builder.store(bits, lanes)
        with loop_over_lanes() as loop:
            element = builder.load(builder.gep(builder.bitcast(lanes, kind.element.as_pointer()), [loop.index]))
            builder.store(element, (pointer + Value(loop.index) * stride).typed(kind.element))

    _by_access(count, stride, lambda: builder.store(bits, pointer.typed(kind), align=1), part, apart)


def gather(pointer: Pointer, offsets: Value) -> Value:
    """Read `pointer[offsets]` for an integer vector of offsets, all of which must be in range."""
    builder, bits = target.builder, ir.VectorType(pointer.element, target.lanes)(None)
    for lane in range(target.lanes):
        bits = builder.insert_element(bits, builder.load((pointer + offsets[lane]).typed(pointer.element)), INT(lane))
    value = pointer.widen(bits)
    return real(value) if is_float(value.raw.type) else value


def prefetch(pointer: Pointer) -> None:
    """Ask for a cache line early. Any address is safe."""
    call_intrinsic("llvm.prefetch.p0", ir.VoidType(), pointer.raw, INT(0), INT(3), INT(1))


def _reduce(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    while (count := vector.raw.type.count) > 1:
        lanes = list(range(count))
        vector = combine(shuffle(vector, vector, lanes[: count // 2]), shuffle(vector, vector, lanes[count // 2 :]))
    return vector[0]


def sum(vector: Value) -> Value:
    """Add the lanes, in a fixed order."""
    return _reduce(vector, lambda left, right: left + right)


def max(vector: Value) -> Value:
    return _reduce(vector, maximum)


def min(vector: Value) -> Value:
    return _reduce(vector, minimum)


def any(mask: Value) -> Value:
    return Value(target.builder.bitcast(mask.raw, ir.IntType(mask.raw.type.count))) != 0


def maximum(left: Any, right: Any) -> Value:
    """The larger; `left` if either is NaN."""
    return where(right > left, right, left)


def minimum(left: Any, right: Any) -> Value:
    """The smaller; `left` if either is NaN."""
    return where(right < left, right, left)


def _llvm(name: str, *operands: Any) -> Value:
    kind = common_type(*operands, real=True)
    return Value(call_intrinsic(f"llvm.{name}.{mangle(kind)}", kind, *(convert(x, kind) for x in operands)))


def fma(left: Any, right: Any, addend: Any) -> Value:
    return _llvm("fmuladd", left, right, addend)


def abs(x: Any) -> Value:
    return _llvm("fabs", x)


def sqrt(x: Any) -> Value:
    return _llvm("sqrt", x)


def floor(x: Any) -> Value:
    return _llvm("floor", x)


def sin(x: Any) -> Value:
    """Lane by lane through the C library, so slow; `cos` too."""
    return _llvm("sin", x)


def cos(x: Any) -> Value:
    return _llvm("cos", x)


def _float_format() -> tuple[Any, int, int]:
    """The integer type of the same width, the bits of mantissa and the exponent's bias."""
    return (LONG, 52, 1023) if target.real == DOUBLE else (INT, 23, 127)


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = fma(total, x, coefficient)
    return total


def _power(x: Value, log2_base: float, remainder: Callable[[Value, Value], Value]) -> Value:
    """base ** x as 2 ** n times a series. Results below the normal range are flushed to zero."""
    whole_type, mantissa, bias = _float_format()
    x = minimum(maximum(real(x), (1 - bias) / log2_base), (bias + 2) / log2_base)
    # Adding this rounds to a whole number n and leaves the exponent field of 2 ** (n - 1) in the low bits.
    shifter = 1.5 * 2.0**mantissa + bias - 1
    shifted = fma(x, log2_base, shifter)
    half_scale = (shifted.bitcast(whole_type) << mantissa).to(whole_type).bitcast(target.real)
    terms = 14 if target.real == DOUBLE else 8
    series = [2 * (log2_base * math.log(2)) ** k / math.factorial(k) for k in range(terms)]
    return _polynomial(remainder(x, shifted - shifter), series) * half_scale


def exp2(x: Any) -> Value:
    return _power(x, 1.0, lambda x, n: x - n)


def exp(x: Any) -> Value:
    # log(2) in two parts, the first short enough that its product with n is exact.
    return _power(x, 1 / math.log(2), lambda x, n: fma(n, 2.1219444005469058e-4, fma(n, -0.693359375, x)))


def log(x: Any) -> Value:
    whole_type, mantissa, bias = _float_format()
    x = real(x)
    subnormal = x < 2.0 ** (1 - bias)
    bits = where(subnormal, x * 2.0**mantissa, x).bitcast(whole_type)
    # Split as 2 ** n * m with m between sqrt(1/2) and sqrt(2), where the series of atanh is short.
    n = (bits - real(math.sqrt(0.5)).bitcast(whole_type)) >> mantissa
    m = (bits - (n << mantissa)).to(whole_type).bitcast(target.real)
    s = (m - 1.0) / (m + 1.0)
    series = [2 / (2 * k + 1) for k in range(11 if target.real == DOUBLE else 5)]
    result = fma(real(n) - where(subnormal, float(mantissa), 0.0), math.log(2), s * _polynomial(s * s, series))
    return where(x > 0.0, where(x < math.inf, result, x), where(x == 0.0, -math.inf, math.nan))


def log2(x: Any) -> Value:
    return log(x) * (1 / math.log(2))


def sigmoid(x: Any) -> Value:
    return 1.0 / (1.0 + exp(-real(x)))
