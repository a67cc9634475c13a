"""The general neuron: checks and shapes its arguments, then runs it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import backends, checks, ops
from ranvier.runtime.sharding import shardable
from ranvier.spiking import arguments, dynamics, reference, sharding, surrogates
from ranvier.spiking.arguments import Parameter
from ranvier.spiking.engine.ops import Call, run
from ranvier.spiking.recurrent import ops as recurrence
from ranvier.spiking.types import Design, Output, State

_DEFAULT_SURROGATE = surrogates.atan(2.0)
# For each one-byte dtype: the largest count that it holds, and what marks a NaN potential.
_ONE_BYTE = {torch.uint8: (254, 255.0), torch.int8: (127, -1.0), torch.bool: (1, 1.0)}


@shardable(sharding.neuron)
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
    recurrent: Tensor | None = None,
    surrogate: surrogates.Slope = _DEFAULT_SURROGATE,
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
        recurrent: Weights W over the last non-time axis, laid out as `nn.Linear.weight`: x gains W times the last
            step's spikes. The products are in float32 or float64, under autocast too.
        surrogate: The slope of a spike: one of `surrogates`, or any element-wise function of `(h, threshold)`. One
            that cannot be traced into the kernel is called once on the whole sequence, with time first.
        state: Where to start, usually an earlier call's `.state`. Missing parts are 0.
        lengths: Integers along the first non-time axis. Past its length a sequence gives 0 and keeps its state.
        record: Which of the sequences "v", "h" and "i" to return as well.
        spike_dtype: Defaults to the input's. For inference it may be `torch.uint8` or `torch.int8`, where a NaN
            potential reads 255 or -1, or `torch.bool`, where it shows in the state alone.
        return_state: False saves writing the final state, which counts when there are only a few steps.
    """
    time_dim, shape = arguments.sequence("x", x, time_dim)
    checks.one_of("reset", reset, ("subtract", "value", "delayed", "none"))
    checks.one_of("floor_at", floor_at, ("pre", "post"))
    arguments.count("refractory_steps", refractory_steps)
    arguments.firing(threshold, max_spikes, surrogate)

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

    previous = None
    if recurrent is not None:
        _check_recurrent(recurrent, x, shape, lengths)
        if isinstance(state, State) and state.spikes is not None:
            previous = arguments.operand("state.spikes", state.spikes, x, shape)
            state = state if reset == "delayed" else state._replace(spikes=None)
    values = _initial_state(state, states, x, shape)
    values += [arguments.operand(name, value, x, shape) for name, value in parameters.items()]
    lengths = None if lengths is None else arguments.lengths(lengths, x, shape, x.shape[time_dim])
    record = (record,) if isinstance(record, str) else tuple(record)
    for name in record:
        checks.one_of("record", name, ("v", "h", "i") if "i" in states else ("v", "h"))
    spike_dtype = spike_dtype or x.dtype
    undefined = (
        None if spike_dtype in checks.FLOATS else _nan_marker(spike_dtype, max_spikes, x, recurrent, previous, *values)
    )
    design = Design(
        *(tuple(states), tuple(parameters), record, max_spikes, strict),
        *(reset, detach_reset, floor_at, detach_threshold, undefined if recurrent is None else None),
    )

    first_dtype = spike_dtype if recurrent is None else x.dtype
    call = Call(
        "", 1, time_dim, checks.working_dtype(x, recurrent, *values), first_dtype, return_state, backends.choose(x)
    )
    if call.backend == "reference":
        results = _run_reference(design, call, x, values, surrogate, lengths, recurrent, previous)
    else:
        loop = run if recurrent is None else partial(recurrence.run, len(states), recurrent, previous)
        results = dynamics.run(dynamics.step, design, surrogate, loop, call, lengths, x, values)
    spikes, final = results[0], dict(zip(states, results[1 + len(record) :], strict=return_state))
    if recurrent is not None:
        if return_state:
            final["spikes"] = _last_step(spikes, previous, lengths, time_dim, call.dtype)
        spikes = (spikes if undefined is None else spikes.nan_to_num(undefined)).to(spike_dtype)
    return Output(spikes, State(**final) if return_state else None, **dict(zip(record, results[1:], strict=False)))


def _check_recurrent(weight: Tensor, x: Tensor, shape: Sequence[int], lengths: Tensor | None) -> None:
    if len(shape) < (1 if lengths is None else 2):
        raise ValueError(f"recurrent needs an axis of neurons in x (and lengths a batch axis), got {tuple(x.shape)}")
    checks.tensor("recurrent", weight, device=x.device, shape=(shape[-1], shape[-1]))


def _last_step(spikes: Tensor, before: Any, lengths: Tensor | None, time_dim: int, dtype: torch.dtype) -> Tensor:
    """Each sequence's last spikes; `before`, or zeros, for one with no steps."""
    spikes = spikes.movedim(time_dim, 0)
    steps, shape = spikes.shape[0], spikes.shape[1:]
    if steps and lengths is None:
        return spikes[-1].to(dtype, copy=True)
    before = spikes.new_zeros(shape, dtype=dtype) + (0.0 if before is None else before)
    if not steps or lengths is None:
        return before
    last = (lengths.long().clamp(1, steps) - 1).expand(1, *shape)
    return torch.where(lengths > 0, spikes.gather(0, last)[0], before)


def _equals(value: Any, number: int) -> bool:
    return isinstance(value, int | float) and value == number


def _initial_state(state: State | None, names: Sequence[str], x: Tensor, shape: Sequence[int]) -> list[Parameter]:
    if state is None:
        return [0.0] * len(names)
    if not isinstance(state, State):
        raise TypeError(f"state must be a State, such as an earlier call's .state, got {type(state).__name__}")
    parts = dict(zip(State._fields, state, strict=True))
    for name, part in parts.items():
        if part is not None and name not in names:
            raise ValueError(f"state.{name} was given, but this neuron's state is only {tuple(names)}")
    return [0.0 if parts[name] is None else arguments.operand(f"state.{name}", parts[name], x, shape) for name in names]


def _nan_marker(spike_dtype: torch.dtype, max_spikes: int | None, *operands: Any) -> float:
    checks.one_of("spike_dtype", spike_dtype, (*checks.FLOATS, *_ONE_BYTE))
    largest, marker = _ONE_BYTE[spike_dtype]
    if max_spikes is None or max_spikes > largest:
        raise ValueError(f"spike_dtype {spike_dtype} needs max_spikes of at most {largest}, got {max_spikes}")
    if ops.wants_gradient(*operands):
        raise ValueError(f"spike_dtype {spike_dtype} cannot carry a gradient; call under torch.no_grad()")
    return marker


def _run_reference(
    design: Design,
    call: Call,
    x: Tensor,
    values: Sequence[Parameter],
    surrogate: Any,
    lengths: Tensor | None,
    recurrent: Tensor | None,
    previous: Parameter | None,
) -> tuple[Tensor, ...]:
    def advance(inputs: Any, state: Any, parameters: Any) -> Any:
        old, named = dict(zip(design.states, state, strict=True)), dict(zip(design.parameters, parameters, strict=True))
        now = reference.step(design, inputs[0], old, named, surrogate)
        return [now[name] for name in ("output", *design.record)], [now[name] for name in design.states]

    return reference.run(advance, len(design.states), call, lengths, (x, *values), recurrent, previous)
