"""Differentiates a traced step, and writes it and its backward as functions of `maths.xp`."""

import json
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from ranvier.runtime import maths
from ranvier.runtime.trace import LEAVES, Graph, Symbol, where

# The gradient of each operand, from the result's gradient g, the result y and the operands.
_RULES: dict[str, Callable[..., tuple[Any, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -(g / b) * y),
    "neg": lambda g, y, a: (-g,),
    "abs": lambda g, y, a: (g * a.sign(),),
    "exp": lambda g, y, a: (g * y,),
    "log": lambda g, y, a: (g / a,),
    "sqrt": lambda g, y, a: (0.5 * g / y,),
    "sin": lambda g, y, a: (g * a.cos(),),
    "cos": lambda g, y, a: (-g * a.sin(),),
    "sigmoid": lambda g, y, a: (g * (y * (1.0 - y)),),
    "where": lambda g, y, condition, a, b: (None, where(condition, g, 0.0), where(condition, 0.0, g)),
    "with_slope": lambda g, y, value, carrier, slope: (None, g * slope, None),
}

_SPELLINGS = {
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "neg": "{} * -1.0"},
    **{"lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}", "ne": "{} != {}"},
    **{"and": "{} & {}", "or": "{} | {}", "not": "~{}", "detach": "{}", "with_slope": "{}"},
}


class Program:
    """A traced step, ready to be compiled. `zero`, in the functions it writes, is a block of zeros."""

    def __init__(self, text: str) -> None:
        record = json.loads(text)
        self._nodes, self._outputs, self._state = record["nodes"], record["outputs"], record["state"]
        self.inputs: int = record["inputs"]
        self.parameters: int = record["parameters"]
        self.outputs, self.states = len(self._outputs), len(self._state)
        self.long = len(self._nodes) > 50
        #: `(input, state, parameter, zero) -> (outputs, next state)`
        self.forward = _write("step", Graph(self._nodes), LEAVES[1:4], (self._outputs, self._state))
        self._backwards: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def backward(self, outputs: tuple[int, ...], inputs: tuple[int, ...], parameters: tuple[int, ...]) -> Any:
        """`(input, state, parameter, output_grad, state_grad, zero) -> gradients of (inputs, state, parameters)`.

        The arguments list the outputs that have a gradient, and the inputs and parameters that want one.
        """
        key = (outputs, inputs, parameters)
        if key not in self._backwards:
            graph = Graph(self._nodes)
            results = [self._outputs[position] for position in outputs] + self._state
            seeds = graph.leaves("output_grad", len(outputs)) + graph.leaves("state_grad", self.states)
            grads = _pull_back(graph, list(zip(results, seeds, strict=True)))
            wanted = (("input", inputs), ("state", range(self.states)), ("parameter", parameters))
            zero = graph.lift(0.0)
            groups = [[grads.get(graph.add(kind, i).index, zero).index for i in chosen] for kind, chosen in wanted]
            self._backwards[key] = _write("step_back", graph, LEAVES[1:], groups)
        return self._backwards[key]


@lru_cache(maxsize=1024)
def load(text: str) -> Program:
    return Program(text)


def _pull_back(graph: Graph, seeds: Sequence[tuple[int, Symbol]]) -> dict[int, Symbol]:
    """Reverse-mode differentiation: add to `graph` the gradient of every node that has one."""
    grads: dict[int, Symbol] = {}

    def accumulate(index: int, grad: Symbol | None) -> None:
        if grad is not None:
            grads[index] = grads[index] + grad if index in grads else grad

    for index, seed in seeds:
        accumulate(index, seed)
    for index in reversed(range(len(graph.nodes))):
        name, *operands = graph.nodes[index]
        if index in grads and name in _RULES:
            parts = _RULES[name](grads[index], *(Symbol(graph, node) for node in (index, *operands)))
            for operand, part in zip(operands, parts, strict=True):
                accumulate(operand, part)
    return grads


def _write(name: str, graph: Graph, arguments: Sequence[str], groups: Sequence[Sequence[int]]) -> Any:
    lines: dict[int, str] = {}

    def expression(operation: str, operands: Sequence[Any]) -> str:
        if operation == "constant":
            number = operands[0]
            return f"zero + {number!r}" if math.isfinite(number) else f"zero + float('{number}')"
        if operation in LEAVES:
            return f"{operation}[{operands[0]}]"
        if operation == "floor" and (quotient := graph.nodes[operands[0]])[0] == "div":
            # A GPU's quick division can fall just short of a whole number, and so lose a spike.
            return f"xp.floor(DIVIDE({variable(quotient[1])}, {variable(quotient[2])}))"
        spelling = _SPELLINGS.get(operation) or f"xp.{operation}({', '.join(['{}'] * len(operands))})"
        return spelling.format(*map(variable, operands[: spelling.count("{}")]))

    def variable(index: int) -> str:
        if index not in lines:
            operation, *operands = graph.nodes[index]
            lines[index] = f"    n{index} = {expression(operation, operands)}\n"
        return f"n{index}"

    results = ", ".join("(" + "".join(f"{variable(index)}, " for index in group) + ")" for group in groups)
    source = f"def {name}({', '.join(arguments)}, zero):\n{''.join(lines.values())}    return {results}\n"
    return maths.staged(maths.define(source, name))
