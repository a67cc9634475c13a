"""Numbers, vectors and pointers of a kernel being compiled. Using one emits LLVM instructions."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

BOOL, BYTE, SHORT, INT, LONG = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
FLOAT, DOUBLE = ir.FloatType(), ir.DoubleType()
ADDRESS = BYTE.as_pointer()


class _Target:
    """Where instructions go, and the kernel's float type and vector width. Numba compiles under one lock."""

    builder: Any = None
    real: Any = FLOAT
    lanes = 16


target = _Target()


def element_of(kind: Any) -> Any:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def shaped_like(element: Any, kind: Any) -> Any:
    return ir.VectorType(element, kind.count) if isinstance(kind, ir.VectorType) else element


def is_float(kind: Any) -> bool:
    return not isinstance(element_of(kind), ir.IntType)


def mangle(kind: Any) -> str:
    count = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
    return count + element_of(kind).intrinsic_name


def call_intrinsic(name: str, result: Any, *operands: Any) -> Any:
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return target.builder.call(cgutils.get_or_insert_function(target.builder.module, signature, name), operands)


def splat(scalar: Any, lanes: int) -> Any:
    blank = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    first = target.builder.insert_element(blank, scalar, INT(0))
    return target.builder.shuffle_vector(first, blank, ir.Constant(ir.VectorType(INT, lanes), None))


def convert(value: "Value | float", kind: Any) -> Any:
    """`value` as an LLVM value of type `kind`; a number fills a vector."""
    builder, element = target.builder, element_of(kind)
    if not isinstance(value, Value):
        raw = element(float(value) if is_float(kind) else int(value))
    else:
        raw, own = value.raw, element_of(value.raw.type)
        wanted = shaped_like(element, raw.type)
        if own == element:
            pass
        elif element == BOOL:
            raw = (value != 0).raw
        elif is_float(own) and is_float(element):
            raw = (builder.fpext if element == DOUBLE else builder.fptrunc)(raw, wanted)
        elif is_float(own):
            raw = builder.fptosi(raw, wanted)
        elif is_float(element):
            raw = (builder.uitofp if own == BOOL else builder.sitofp)(raw, wanted)
        else:
            resize = builder.trunc if own.width > element.width else builder.zext if own == BOOL else builder.sext
            raw = resize(raw, wanted)
    return raw if raw.type == kind else splat(raw, kind.count)


def common_type(*values: "Value | float", real: bool = False) -> Any:
    """Floats take the kernel's float type, and integers the type of the widest vector among them."""
    kinds = [
        value.raw.type if isinstance(value, Value) else {bool: BOOL, int: LONG}.get(type(value), DOUBLE)
        for value in values
    ]
    vectors = [kind for kind in kinds if isinstance(kind, ir.VectorType)]
    if real or any(map(is_float, kinds)):
        element = target.real
    else:
        numeric = [kind for kind in vectors if kind.element != BOOL] or kinds
        element = max(map(element_of, numeric), key=lambda kind: kind.width)
    return shaped_like(element, vectors[0]) if vectors else element


def _binary(on_floats: str | None, on_integers: str | None, swap: bool = False) -> Callable[[Any, Any], "Value"]:
    def apply(left: Any, right: Any) -> "Value":
        if isinstance(right, Pointer):
            return NotImplemented
        kind = common_type(left, right, real=on_integers is None)
        instruction = on_floats if is_float(kind) else on_integers
        if instruction is None:
            raise TypeError(f"{on_integers} needs integers")
        operands = convert(left, kind), convert(right, kind)
        return Value(getattr(target.builder, instruction)(*(operands[::-1] if swap else operands)))

    return apply


def _comparison(symbol: str) -> Callable[[Any, Any], Any]:
    def apply(left: Any, right: Any) -> "Value":
        kind, builder = common_type(left, right), target.builder
        on_floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        compare = on_floats if is_float(kind) else builder.icmp_signed
        return Value(compare(symbol, convert(left, kind), convert(right, kind)))

    return apply


class Value:
    """A number or a vector, with Python's operators. `//` and `%` are for non-negative integers."""

    def __init__(self, raw: Any) -> None:
        self.raw = raw

    __add__ = __radd__ = _binary("fadd", "add")
    __mul__ = __rmul__ = _binary("fmul", "mul")
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", swap=True)
    __truediv__, __rtruediv__ = _binary("fdiv", None), _binary("fdiv", None, swap=True)
    __floordiv__, __mod__ = _binary(None, "udiv"), _binary(None, "urem")
    __lshift__, __rshift__ = _binary(None, "shl"), _binary(None, "ashr")
    __and__ = __rand__ = _binary(None, "and_")
    __or__ = __ror__ = _binary(None, "or_")
    __xor__ = __rxor__ = _binary(None, "xor")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_comparison, ("==", "!="))

    def __neg__(self) -> "Value":
        return Value(target.builder.fneg(self.raw)) if is_float(self.raw.type) else self * -1

    def __invert__(self) -> "Value":
        return self ^ (True if element_of(self.raw.type) == BOOL else -1)

    def __bool__(self) -> bool:
        raise TypeError("a staged function cannot branch on data; use xp.where")

    def __getitem__(self, lane: "Value | int") -> "Value":
        return Value(target.builder.extract_element(self.raw, convert(lane, INT)))

    def to(self, element: Any) -> "Value":
        return Value(convert(self, shaped_like(element, self.raw.type)))

    def bitcast(self, element: Any) -> "Value":
        return Value(target.builder.bitcast(self.raw, shaped_like(element, self.raw.type)))


def where(condition: Value | bool, then: Any, otherwise: Any) -> Value:
    kind = common_type(condition, then, otherwise)
    test = convert(condition, shaped_like(BOOL, kind))
    return Value(target.builder.select(test, convert(then, kind), convert(otherwise, kind)))


_STORED_AS = {
    **{"float64": DOUBLE, "float32": FLOAT, "float16": SHORT, "bfloat16": SHORT},
    **{"int64": LONG, "int32": INT, "int16": SHORT, "int8": BYTE, "uint8": BYTE, "bool": BYTE},
}


class Pointer:
    """The address of an element of a tensor. `p + n` moves it, and `p[n]` reads or writes one number."""

    def __init__(self, raw: Any, dtype: str) -> None:
        self.raw, self.dtype, self.element = raw, dtype, _STORED_AS[dtype]

    def typed(self, kind: Any) -> Any:
        return target.builder.bitcast(self.raw, kind.as_pointer())

    def __add__(self, offset: Value | int) -> "Pointer":
        moved = target.builder.gep(self.typed(self.element), [convert(offset, LONG)])
        return Pointer(target.builder.bitcast(moved, ADDRESS), self.dtype)

    __radd__ = __add__

    def __sub__(self, offset: Value | int) -> "Pointer":
        return self + -offset

    def __getitem__(self, offset: Value | int) -> Value:
        return self.widen(target.builder.load((self + offset).typed(self.element)))

    def __setitem__(self, offset: Value | int, value: Value | float) -> None:
        target.builder.store(self.narrow(value), (self + offset).typed(self.element))

    def widen(self, stored: Any) -> Value:
        """Stored bits as a value: half precision becomes float32, and small integers int32."""
        builder, value = target.builder, Value(stored)
        if self.dtype == "float16":
            return Value(builder.fpext(value.bitcast(ir.HalfType()).raw, shaped_like(FLOAT, stored.type)))
        if self.dtype in ("bfloat16", "uint8"):
            whole = builder.zext(stored, shaped_like(INT, stored.type))
            if self.dtype == "uint8":
                return Value(whole)
            return Value(builder.shl(whole, convert(16, whole.type))).bitcast(FLOAT)
        if self.dtype == "bool":
            return value != 0
        return value.to(INT) if self.dtype in ("int8", "int16") else value

    def narrow(self, value: Value | float) -> Any:
        """A value as the bits to store, rounded to nearest even."""
        if not isinstance(value, Value):
            value = Value(convert(value, DOUBLE if isinstance(value, float) else LONG))
        if self.dtype == "float16":
            half = target.builder.fptrunc(value.to(FLOAT).raw, shaped_like(ir.HalfType(), value.raw.type))
            return Value(half).bitcast(SHORT).raw
        if self.dtype == "bfloat16":
            bits = value.to(FLOAT).bitcast(INT)
            return where(value != value, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(SHORT).raw
        if self.dtype == "bool":
            value = value.to(BOOL)
        elif self.element == BYTE:
            value = value.to(INT)
        return value.to(self.element).raw
