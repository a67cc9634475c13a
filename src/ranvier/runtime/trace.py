"""Records a step function, written with PyTorch's element-wise operations, as a graph."""

import json
import math
import operator
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NoReturn

import torch

CONDITIONS = ("lt", "le", "eq", "ne", "and", "or", "not")
LEAVES = ("constant", "input", "state", "parameter", "output_grad", "state_grad")


class Graph:
    """Nodes in order of evaluation, each `(operation, *operands)`. Equal nodes are stored once."""

    def __init__(self, nodes: Sequence[Sequence[Any]] = ()) -> None:
        self.nodes = [tuple(node) for node in nodes]
        self._indices = {node: index for index, node in enumerate(self.nodes)}

    def add(self, *node: Any) -> "Symbol":
        if node not in self._indices:
            self._indices[node] = len(self.nodes)
            self.nodes.append(node)
        return Symbol(self, self._indices[node])

    def leaves(self, kind: str, count: int) -> tuple["Symbol", ...]:
        return tuple(self.add(kind, position) for position in range(count))

    def lift(self, value: Any) -> "Symbol":
        if isinstance(value, Symbol):
            return value
        if not isinstance(value, Real):
            raise UnsupportedOperation(f"a captured {type(value).__name__} (pass it as a parameter)")
        return self.add("constant", float(value))

    def number(self, value: Any) -> "Symbol":
        symbol = self.lift(value)
        return where(symbol, 1.0, 0.0) if symbol.node[0] in CONDITIONS else symbol

    def condition(self, value: Any) -> "Symbol":
        symbol = self.lift(value)
        return symbol if symbol.node[0] in CONDITIONS else symbol != 0.0


class UnsupportedOperation(TypeError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"cannot fuse {what}; a fused function may use arithmetic, comparisons and {', '.join(FUNCTIONS)}"
        )


def _graph_of(operands: Sequence[Any]) -> Graph:
    return next(operand.graph for operand in operands if isinstance(operand, Symbol))


def _operation(name: str, swap: bool = False) -> Callable[..., "Symbol"]:
    def apply(*operands: Any) -> "Symbol":
        graph = _graph_of(operands)
        cast = graph.condition if name in ("and", "or", "not") else graph.number
        symbols = [cast(operand) for operand in (operands[::-1] if swap else operands)]
        if name == "mul":
            symbols = [symbol for symbol in symbols if symbol.node != ("constant", 1.0)] or symbols[:1]
            if len(symbols) == 1:
                return symbols[0]
        return graph.add(name, *(symbol.index for symbol in symbols))

    return apply


def where(condition: Any, then: Any, otherwise: Any) -> "Symbol":
    graph = _graph_of((condition, then, otherwise))
    return graph.add("where", graph.condition(condition).index, graph.number(then).index, graph.number(otherwise).index)


def _power(base: Any, exponent: Any) -> "Symbol":
    if not isinstance(base, Symbol) and base > 0:
        return (exponent * math.log(base)).exp()
    if isinstance(exponent, int | float) and float(2 * exponent).is_integer():
        factors = [base] * int(abs(exponent)) + ([base.sqrt()] if exponent % 1 else [])
        product = math.prod(factors, start=base.graph.lift(1.0))
        return 1.0 / product if exponent < 0 else product
    if not isinstance(base, Symbol):
        raise UnsupportedOperation(f"a power of {base}")
    return where(base == 0.0, exponent == 0.0, (exponent * where(base == 0.0, 1.0, base).log()).exp())


def _clamp(x: "Symbol", min: Any = None, max: Any = None) -> "Symbol":
    x = x if min is None else where(x < min, min, x)
    return x if max is None else where(x > max, max, x)


def _extreme(sign: float) -> Callable[[Any, Any], "Symbol"]:
    # As in PyTorch, a tie shares the gradient and a NaN gets through.
    return lambda a, b: where(sign * a > sign * b, a, where(sign * a < sign * b, b, (a + b) * 0.5))


def _cast(x: "Symbol", *dtype: Any) -> "Symbol":
    if dtype and isinstance(dtype[0], torch.dtype) and not dtype[0].is_floating_point:
        raise UnsupportedOperation(f"a cast to {dtype[0]}")
    return x.graph.number(x)


def _log1p(x: "Symbol") -> "Symbol":
    # The second term gives back what the sum rounded away.
    total = 1.0 + x
    return total.log() + where(x.abs() < 0.5, x - (total - 1.0), 0.0).detach()


def _expm1(x: "Symbol") -> "Symbol":
    series = x * (1.0 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x / 720)))))
    return where(x.abs() < 0.05, series, x.exp() - 1.0)


def _softplus(x: "Symbol", beta: float = 1.0, threshold: float = 20.0) -> "Symbol":
    return where(x * beta > threshold, x, _log1p(_clamp(x * beta, max=threshold).exp()) / beta)


def _refuse(what: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise UnsupportedOperation(what)

    return refuse


FUNCTIONS: dict[str, Callable[..., "Symbol"]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge", "eq", "ne")},
    **{f"logical_{name}": _operation(name) for name in ("and", "or", "not")},
    "div": operator.truediv,
    "remainder": lambda x, divisor: x - divisor * (x / divisor).floor(),
    **{name: _operation(name) for name in ("abs", "exp", "log", "sqrt", "floor", "sin", "cos", "sigmoid", "detach")},
    "tanh": lambda x: 2.0 * (2.0 * x).sigmoid() - 1.0,
    "relu": lambda x, inplace=False: where(x <= 0.0, 0.0, x),
    "sign": lambda x: where(x > 0.0, 1.0, where(x < 0.0, -1.0, 0.0)),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1.0 / x,
    "rsqrt": lambda x: 1.0 / x.sqrt(),
    "ceil": lambda x: -(-x).floor(),
    "log1p": _log1p,
    "expm1": _expm1,
    "softplus": _softplus,
    "silu": lambda x, inplace=False: x * x.sigmoid(),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: where(x > 0.0, x, x * negative_slope),
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "clamp_min": lambda x, min: _clamp(x, min=min),
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "clone": lambda x: x,
    "pow": _power,
    "where": where,
    "clamp": _clamp,
    "clip": _clamp,
    "maximum": _extreme(1.0),
    "minimum": _extreme(-1.0),
    "zeros_like": lambda x: x.graph.lift(0.0),
    "ones_like": lambda x: x.graph.lift(1.0),
    "full_like": lambda x, value: x.graph.lift(value),
    **dict.fromkeys(("to", "type_as", "float", "double"), _cast),
}


class Symbol:
    """Stands for one value a neuron while a step is traced."""

    dtype = torch.float32

    def __init__(self, graph: Graph, index: int) -> None:
        self.graph, self.index, self.node = graph, index, graph.nodes[index]

    __add__ = __radd__ = _operation("add")
    __mul__ = __rmul__ = _operation("mul")
    __sub__, __rsub__ = _operation("sub"), _operation("sub", swap=True)
    __truediv__, __rtruediv__ = _operation("div"), _operation("div", swap=True)
    __lt__, __gt__ = _operation("lt"), _operation("lt", swap=True)
    __le__, __ge__ = _operation("le"), _operation("le", swap=True)
    __eq__, __ne__ = _operation("eq"), _operation("ne")  # type: ignore[assignment]
    __and__, __or__, __invert__ = _operation("and"), _operation("or"), _operation("not")
    __neg__, __abs__, __pow__ = _operation("neg"), _operation("abs"), _power

    def __rpow__(self, base: float) -> "Symbol":
        return _power(base, self)

    __mod__ = FUNCTIONS["remainder"]
    __bool__ = _refuse("a Python branch on a tensor's value (use torch.where)")
    __float__ = __int__ = _refuse("a conversion to a Python number, as in math's functions (use torch's)")
    __getitem__ = __setitem__ = _refuse("indexing, since a fused function sees one element")
    __matmul__ = __rmatmul__ = _refuse("a matrix product, since a fused function sees one element")
    __floordiv__ = __rfloordiv__ = _refuse("// (use torch.floor)")
    __array__ = _refuse("NumPy's functions (use torch's)")
    __array_priority__ = 1.0  # so that a NumPy scalar on the left defers to the operators here

    def __getattr__(self, name: str) -> Callable[..., "Symbol"]:
        if name.startswith("__"):
            raise AttributeError(name)
        if name not in FUNCTIONS:
            raise UnsupportedOperation(f"Tensor.{name}")
        if name == "where":
            return lambda condition, otherwise: where(condition, self, otherwise)
        return lambda *args, **kwargs: _apply(f"Tensor.{name}", FUNCTIONS[name], (self, *args), kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Symbol":
        if isinstance(captured := next((x for x in args if isinstance(x, torch.Tensor)), None), torch.Tensor):
            _graph_of(args).lift(captured)
        if function.__name__ not in FUNCTIONS:
            raise UnsupportedOperation(f"torch.{function.__name__}")
        return _apply(f"torch.{function.__name__}", FUNCTIONS[function.__name__], args, kwargs or {})


def _apply(name: str, function: Callable[..., Symbol], args: Sequence[Any], kwargs: dict[str, Any]) -> Symbol:
    try:
        return function(*args, **kwargs)
    except UnsupportedOperation:
        raise
    except TypeError as error:
        raise UnsupportedOperation(f"{name} with these arguments ({error})") from error


#: `with_slope(value, carrier, slope)` equals `value`, and sends its gradient, times `slope`, to `carrier` alone.
with_slope = _operation("with_slope")

Step = Callable[[tuple[Symbol, ...], tuple[Symbol, ...], tuple[Symbol, ...]], tuple[Sequence[Any], Sequence[Any]]]


def trace(step: Step, inputs: int, states: int, parameters: int) -> str:
    """Record `step(inputs, state, parameters) -> (outputs, next state)`.

    The record is JSON, so that it can be an argument of a registered op and a key of compilers' caches.
    """
    graph = Graph()
    arguments = graph.leaves("input", inputs), graph.leaves("state", states), graph.leaves("parameter", parameters)
    outputs, state = ([graph.number(value).index for value in part] for part in step(*arguments))
    if len(state) != states:
        raise ValueError(f"the step took {states} state variables and returned {len(state)}")
    counts = {"inputs": inputs, "parameters": parameters}
    return json.dumps({**counts, "nodes": graph.nodes, "outputs": outputs, "state": state}, separators=(",", ":"))
