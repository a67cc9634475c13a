"""The general neuron: checks and shapes its arguments, then runs it."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import backends, checks, ops
from ranvier.spiking import dynamics, reference, surrogates
from ranvier.spiking.engine.ops import Call, run
from ranvier.spiking.surrogates import Surrogate
from ranvier.spiking.types import Design, Output, State

Parameter = Tensor | float

_DEFAULT_SURROGATE = surrogates.atan(2.0)
# For each one-byte dtype: the largest count that it holds, and what marks a NaN potential.
_ONE_BYTE = {torch.uint8: (254, 255.0), torch.int8: (127, -1.0), torch.bool: (1, 1.0)}


def neuron(
    x: Tensor,
    *,
    decay: Parameter = 1.0,
    gain: Parameter = 1.0,
    bias: Parameter = 0.0,
    synapse_decay: Parameter | None = None,
    synapse_gain: Parameter = 1.0,
    threshold: Parameter = 1.0,
    max_spikes: int | None = 1,
    strict: bool = False,
    reset: str = "subtract",
    subtract: Parameter | None = None,
    reset_value: Parameter = 0.0,
    detach_reset: bool = False,
    floor: Parameter | None = None,
    floor_at: str = "pre",
    adapt_decay: Parameter | None = None,
    adapt_gain: Parameter = 0.0,
    detach_threshold: bool = False,
    refractory_steps: int = 0,
    surrogate: Callable[..., Any] = _DEFAULT_SURROGATE,
    state: State | None = None,
    lengths: Tensor | None = None,
    time_dim: int = 0,
    record: Sequence[str] = (),
    spike_dtype: torch.dtype | None = None,
    return_state: bool = True,
) -> Output:
    """Run integrate-and-fire neurons over a whole sequence, in one kernel each way.

    At each step::

        i = synapse_decay * i + synapse_gain * x      (without synapse_decay, i = x)
        h = decay * v + gain * i + bias
        s = min(floor(h / threshold), max_spikes) where h >= threshold, else 0
        v = h - subtract * s

    Each parameter is a number or a tensor that broadcasts over the non-time axes; tensors get gradients.

    Args:
        x: The input, with time on `time_dim`.
        max_spikes: The most spikes in a step; None for no cap.
        strict: Fire on `h > threshold`.
        reset: "subtract"; "value" (v = `reset_value`); "delayed" (subtract in the next step, after the decay);
            or "none".
        subtract: What a spike takes from the potential. Defaults to the threshold.
        detach_reset: Send no gradient through the spike into the reset.
        floor: A lower bound on the potential, applied before firing (`floor_at="pre"`) or after the reset ("post").
        adapt_decay: Turns on adaptation: the threshold rises by `adapt_gain * z`, where
            `z = adapt_decay * z + (1 - adapt_decay) * s`.
        detach_threshold: Send the threshold no gradient through the surrogate.
        refractory_steps: After a spike, the potential is held and the neuron is silent for this many steps.
        surrogate: The slope of a spike: one of `surrogates`, or any function of `(h, threshold)`.
        state: Where to start, usually an earlier call's `.state`. Missing parts are 0.
        lengths: Integers along the first non-time axis. Past its length a sequence gives 0 and keeps its state.
        record: Which of the sequences "v", "h" and "i" to return as well.
        spike_dtype: Defaults to the input's. For inference it may be `torch.uint8` or `torch.int8`, where a NaN
            potential reads 255 or -1, or `torch.bool`, where it shows in the state alone.
        return_state: False saves writing the final state, which counts when there are only a few steps.
    """
    checks.tensor("x", x)
    time_dim = checks.axis("time_dim", time_dim, x.ndim)
    checks.one_of("reset", reset, ("subtract", "value", "delayed", "none"))
    checks.one_of("floor_at", floor_at, ("pre", "post"))
    _check_count("refractory_steps", refractory_steps)
    if max_spikes is not None:
        _check_count("max_spikes", max_spikes)
    if max_spikes != 1 and isinstance(threshold, int | float) and threshold <= 0:
        raise ValueError(f"threshold must be positive when max_spikes is not 1, got {threshold}")
    if not callable(surrogate):
        raise TypeError(f"surrogate must be callable, such as surrogates.atan(), got {type(surrogate).__name__}")

    states = ["v"]
    parameters: dict[str, Parameter] = {"decay": decay, "threshold": threshold}
    if not _equals(gain, 1):
        parameters["gain"] = gain
    if not _equals(bias, 0):
        parameters["bias"] = bias
    if synapse_decay is not None:
        states.append("i")
        parameters["synapse_decay"] = synapse_decay
        if not _equals(synapse_gain, 1):
            parameters["synapse_gain"] = synapse_gain
    elif not _equals(synapse_gain, 1):
        raise ValueError("synapse_gain needs a synapse, but synapse_decay is None")
    if reset == "value":
        parameters["reset_value"] = reset_value
    elif reset != "none" and subtract is not None:
        parameters["subtract"] = subtract
    if reset == "delayed":
        states.append("spikes")
    if floor is not None:
        parameters["floor"] = floor
    if adapt_decay is not None:
        states.append("adaptation")
        parameters["adapt_decay"], parameters["adapt_gain"] = adapt_decay, adapt_gain
    elif not _equals(adapt_gain, 0):
        raise ValueError("adapt_gain needs adaptation, but adapt_decay is None")
    if refractory_steps:
        states.append("refractory")
        parameters["refractory_steps"] = refractory_steps

    shape = (*x.shape[:time_dim], *x.shape[time_dim + 1 :])
    values = _initial_state(state, states, x, shape)
    values += [_operand(name, value, x, shape) for name, value in parameters.items()]
    lengths = None if lengths is None else _lengths(lengths, x, shape, x.shape[time_dim])
    record = (record,) if isinstance(record, str) else tuple(record)
    for name in record:
        checks.one_of("record", name, ("v", "h", "i") if "i" in states else ("v", "h"))
    spike_dtype = spike_dtype or x.dtype
    undefined = None if spike_dtype in checks.FLOATS else _nan_marker(spike_dtype, max_spikes, x, *values)
    design = Design(
        *(tuple(states), tuple(parameters), record, max_spikes, strict),
        *(reset, detach_reset, floor_at, detach_threshold, undefined),
    )

    dtype, backend = checks.working_dtype(x, *values), backends.choose(x)
    if backend == "reference":
        results = _run_reference(design, x, values, surrogate, lengths, time_dim, dtype, spike_dtype)
    else:
        function, arguments = surrogate if isinstance(surrogate, Surrogate) else (surrogate, ())
        program = dynamics.program(function, len(arguments), *design)
        call = Call(program, 1, time_dim, dtype, spike_dtype, return_state, backend)
        results = run(call, lengths, x, *values, *arguments)
    final = State(**dict(zip(states, results[1 + len(record) :], strict=True))) if return_state else None
    return Output(results[0], final, **dict(zip(record, results[1:], strict=False)))


def _equals(value: Any, number: int) -> bool:
    return isinstance(value, int | float) and value == number


def _check_count(name: str, value: Any) -> None:
    if not isinstance(value, int):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if value < 0:
        raise ValueError(f"{name} must not be negative, got {value}")


def _operand(name: str, value: Any, x: Tensor, shape: Sequence[int]) -> Parameter:
    if type(value) is float:
        return value
    if isinstance(value, Tensor):
        checks.tensor(name, value, device=x.device)
        checks.broadcasts_to(name, value, shape)
        return value
    if not isinstance(value, int | Real):
        raise TypeError(f"{name} must be a number or a tensor, got {type(value).__name__}")
    return float(value)


def _initial_state(state: State | None, names: Sequence[str], x: Tensor, shape: Sequence[int]) -> list[Parameter]:
    if state is None:
        return [0.0] * len(names)
    if not isinstance(state, State):
        raise TypeError(f"state must be a State, such as an earlier call's .state, got {type(state).__name__}")
    parts = dict(zip(State._fields, state, strict=True))
    for name, part in parts.items():
        if part is not None and name not in names:
            raise ValueError(f"state.{name} was given, but this neuron's state is only {tuple(names)}")
    return [0.0 if parts[name] is None else _operand(f"state.{name}", parts[name], x, shape) for name in names]


def _lengths(lengths: Tensor, x: Tensor, shape: Sequence[int], steps: int) -> Tensor:
    checks.tensor("lengths", lengths, dtypes=checks.INTEGERS, shape=shape[:1])
    # Reading a GPU tensor would stall; there the kernels clamp.
    if lengths.is_cpu and not torch.compiler.is_compiling() and ((lengths < 0) | (lengths.long() > steps)).any():
        raise ValueError(f"lengths must be from 0 to {steps}, got {lengths.min()} to {lengths.max()}")
    return lengths.to(x.device, non_blocking=not x.is_cpu).reshape(*shape[:1], *[1] * (len(shape) - 1))


def _nan_marker(spike_dtype: torch.dtype, max_spikes: int | None, *operands: Parameter) -> float:
    checks.one_of("spike_dtype", spike_dtype, (*checks.FLOATS, *_ONE_BYTE))
    largest, marker = _ONE_BYTE[spike_dtype]
    if max_spikes is None or max_spikes > largest:
        raise ValueError(f"spike_dtype {spike_dtype} needs max_spikes of at most {largest}, got {max_spikes}")
    if ops.wants_gradient(*operands):
        raise ValueError(f"spike_dtype {spike_dtype} cannot carry a gradient; call under torch.no_grad()")
    return marker


def _run_reference(
    design: Design,
    x: Tensor,
    values: Sequence[Parameter],
    surrogate: Callable[..., Any],
    lengths: Tensor | None,
    time_dim: int,
    dtype: torch.dtype,
    spike_dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    sequence = x.movedim(time_dim, 0).to(dtype)
    tensors = [value.to(dtype) if isinstance(value, Tensor) else sequence.new_full((), value) for value in values]
    state = {name: part.expand(sequence.shape[1:]) for name, part in zip(design.states, tensors, strict=False)}
    parameters = dict(zip(design.parameters, tensors[len(state) :], strict=True))
    outputs, final = reference.neuron(design, sequence, state, parameters, surrogate, lengths)
    outputs = [output.movedim(0, time_dim).to(x.dtype if i else spike_dtype) for i, output in enumerate(outputs)]
    return *outputs, *final
