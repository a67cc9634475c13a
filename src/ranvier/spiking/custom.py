"""Users' own neurons: a plain step function becomes one fused kernel each way."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from numbers import Real
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import backends, checks, maths
from ranvier.runtime.trace import Symbol, trace
from ranvier.spiking import arguments, dynamics, reference, surrogates
from ranvier.spiking.engine.ops import Call, run

_DEFAULT_SURROGATE = surrogates.atan(2.0)
_OPTIONS = ("state", "lengths", "time_dim", "return_state")
_STEADY_PACKAGES = ("torch", "math", "numpy", "ranvier")


def spike(
    h: Any,
    threshold: Any = 1.0,
    surrogate: surrogates.Slope = _DEFAULT_SURROGATE,
    *,
    max_spikes: int | None = 1,
    strict: bool = False,
) -> Any:
    """The spikes of a potential `h`, with `surrogate(h, threshold)` as their slope. NaN where `h` is NaN.

    Use it in a step function for `fuse`. It works on plain tensors too. The options are those of `neuron`.
    """
    arguments.firing(threshold, max_spikes, surrogate)
    if isinstance(h, Symbol):
        symbol = h.graph.number(threshold)
        return dynamics.reported(dynamics.fire(h, symbol, surrogate, max_spikes, strict), h, symbol)
    theta = threshold if isinstance(threshold, Tensor) else h.new_full((), threshold)
    return reference.reported(reference.fire(h, theta, surrogate, max_spikes, strict), h, theta)


def fuse(step: Callable[..., Any] | None = None, *, inputs: int = 1) -> Any:
    """Turn a function that takes one step of one neuron into a `FusedStep`, which runs whole sequences.

    The positional arguments of `step` are its `inputs`, then its state variables, whose defaults are their initial
    values (or else 0). Its keyword-only arguments are its parameters. It returns its outputs, then the new state::

        @fuse
        def lif(x, v, *, decay=0.9):
            h = decay * v + x
            s = spike(h)
            return s, h - s

        spikes, state = lif(x, decay=decay)

    It may use Python's arithmetic, comparisons and PyTorch's element-wise functions; any other operation raises a
    `TypeError` that names it. The backward pass is derived.
    """
    return functools.partial(FusedStep, inputs=inputs) if step is None else FusedStep(step, inputs)


class FusedStep:
    """A step function, run over time. See `fuse`.

    Attributes:
        step: The plain function.
        states: Each state variable's initial value, by name.
        parameters: Each parameter's default, by name.
    """

    def __init__(self, step: Callable[..., Any], inputs: int = 1) -> None:
        declared = inspect.signature(step).parameters.values()
        positional = [p for p in declared if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        keywords = [p for p in declared if p.kind == p.KEYWORD_ONLY]
        if len(positional) + len(keywords) < len(declared) or any(p.name in _OPTIONS for p in keywords):
            raise TypeError(f"step must take no *args or **kwargs, and no parameter named one of {_OPTIONS}")
        if not isinstance(inputs, int) or not 1 <= inputs <= len(positional):
            raise ValueError(
                f"inputs must be from 1 to the step's {len(positional)} positional arguments, got {inputs}"
            )
        functools.update_wrapper(self, step, updated=())
        self.step, self.inputs = step, tuple(p.name for p in positional[:inputs])
        self.states = {p.name: 0.0 if p.default is p.empty else p.default for p in positional[inputs:]}
        self.parameters = {p.name: p.default for p in keywords if p.default is not p.empty}
        self.parameter_names = tuple(p.name for p in keywords)

    def __call__(
        self,
        *inputs: Tensor,
        state: Mapping[str, Any] | None = None,
        lengths: Tensor | None = None,
        time_dim: int = 0,
        return_state: bool = True,
        **parameters: Any,
    ) -> tuple[Any, ...]:
        """Returns each output's sequence, then the final state as a dict (None without `return_state`).

        Parameters and the parts of `state` are numbers, or tensors that broadcast over the non-time axes and get
        gradients. Any other parameter (a bool, a string, None, a surrogate) reaches the step as it is, and may steer
        Python's control flow. `lengths` is as for `neuron`.
        """
        if len(inputs) != len(self.inputs):
            raise TypeError(f"the step takes the inputs {self.inputs}, got {len(inputs)} positional arguments")
        x = inputs[0]
        time_dim, shape = arguments.sequence(self.inputs[0], x, time_dim)
        for name, other in zip(self.inputs[1:], inputs[1:], strict=True):
            checks.tensor(name, other, device=x.device, shape=x.shape)
        if state is not None and (not isinstance(state, Mapping) or any(name not in self.states for name in state)):
            got = tuple(state) if isinstance(state, Mapping) else type(state).__name__
            raise ValueError(f"state must be a dict with keys out of {tuple(self.states)}, got {got}")
        given = {**self.parameters, **parameters}
        if len(given) != len(self.parameter_names) or any(name not in given for name in self.parameter_names):
            raise TypeError(f"the step takes the parameters {self.parameter_names}, got {tuple(given)}")

        initial = self.states if state is None else {**self.states, **state}
        values = [arguments.operand(f"state[{name!r}]", value, x, shape) for name, value in initial.items()]
        traced: list[str] = []
        fixed: list[Any] = []
        for name, value in given.items():
            if isinstance(value, float | Tensor | int | Real) and not isinstance(value, bool):
                traced.append(name)
                values.append(arguments.operand(name, value, x, shape))
            elif isinstance(value, surrogates.Surrogate):
                # Its arguments are parameters too, so that annealing them compiles nothing.
                traced += [name] * len(value.arguments)
                values += value.arguments
                fixed += (name, value.function)
            else:
                fixed += (name, value)
        lengths = None if lengths is None else arguments.lengths(lengths, x, shape, x.shape[time_dim])
        form: Any = (self.step, len(inputs), len(self.states), tuple(traced), *fixed)
        dtype, backend = checks.working_dtype(*inputs, *values), backends.choose(x)
        text = "" if backend == "reference" else _program(*form)
        call = Call(text, len(inputs), time_dim, dtype, x.dtype, return_state, backend)
        if backend == "reference":
            results = reference.run(_by_position(*form), len(self.states), call, lengths, (*inputs, *values))
        else:
            if torch.compiler.is_compiling():
                # The result is dropped. The call makes torch.compile watch the values that the step captures.
                one = x.new_ones(())
                _by_position(*form)([one] * len(inputs), [one] * len(self.states), [one] * len(traced))
            results = run(call, lengths, *inputs, *values)
        if not return_state:
            return *results, None
        outputs = len(results) - len(self.states)
        return *results[:outputs], dict(zip(self.states, results[outputs:], strict=True))

    def __reduce__(self) -> Any:
        # Used as a decorator, this has taken the function's name, so pickle could not find the function.
        name = getattr(self, "__qualname__", "")
        decorated = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if decorated else (FusedStep, (self.step, len(self.inputs)))


def _by_position(step: Callable[..., Any], _: int, states: int, traced: tuple[str, ...], *fixed: Any) -> Any:
    """`step` in the engine's form. `fixed` holds names and values in turn; a name also in `traced` is a surrogate's."""

    def advance(inputs: Any, state: Any, parameters: Any) -> Any:
        keywords = dict(zip(traced, parameters, strict=True))
        for name, value in zip(fixed[::2], fixed[1::2], strict=True):
            own = tuple(parameter for key, parameter in zip(traced, parameters, strict=True) if key == name)
            keywords[name] = surrogates.Surrogate(value, own) if own else value
        results = step(*inputs, *state, **keywords)
        results = results if isinstance(results, tuple | list) else (results,)
        if len(results) <= states or any(result is None for result in results):
            raise ValueError(f"the step must return at least one output and then its {states} state variables")
        return results[: len(results) - states], results[len(results) - states :]

    return advance


def _record(_: Any, step: Callable[..., Any], inputs: int, states: int, traced: tuple[str, ...], *fixed: Any) -> str:
    return trace(_by_position(step, inputs, states, traced, *fixed), inputs, states, len(traced))


_record_once = functools.lru_cache(maxsize=1024)(_record)


@torch.compiler.assume_constant_result
def _program(*form: Any) -> str:
    captured: list[Any] = []
    return _record_once(tuple(captured), *form) if _settled(form, captured) else _record(None, *form)


def _settled(value: Any, captured: list[Any]) -> bool:
    """Collects the constants that a step reads. False if it reads something else, which may have changed unseen."""
    if value is None or isinstance(value, int | float | str | torch.dtype):
        captured.append(value)
        return True
    if isinstance(value, tuple):
        return all(_settled(part, captured) for part in value)
    if isinstance(value, FusedStep):
        return _settled(value.step, captured)
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or ""
    if home.partition(".")[0] in _STEADY_PACKAGES and (isinstance(value, ModuleType) or inspect.isroutine(value)):
        captured.append(value)
        return True
    if not isinstance(value, FunctionType):
        return False
    if value in captured:
        return True
    captured.append(value)
    scope = value.__globals__
    read = [scope[name] for name in maths._names(value.__code__) if name in scope]
    read += [cell.cell_contents for cell in value.__closure__ or ()]
    return _settled((*read, *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()), captured)
