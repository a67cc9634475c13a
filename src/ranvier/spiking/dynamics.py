"""One step of each built-in neuron, in the form that the engine traces and fuses."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ranvier.runtime.trace import Graph, trace, where, with_slope
from ranvier.spiking.engine.ops import Call
from ranvier.spiking.surrogates import Slope, Surrogate
from ranvier.spiking.types import Design


def fire(
    h: Any, theta: Any, slope: Any, max_spikes: int | None, strict: bool = False, detach_threshold: bool = False
) -> Any:
    fires = h > theta if strict else h >= theta
    count = 1.0 if max_spikes == 1 else (h / theta).floor().clamp(max=max_spikes)
    return with_slope(where(fires, count, 0.0), h - (theta.detach() if detach_threshold else theta), slope(h, theta))


def reported(spikes: Any, h: Any, theta: Any, undefined: float | None = None) -> Any:
    """The spikes as they are returned: NaN, or `undefined`, where the potential is NaN."""
    marked = where((h >= theta) | (h < theta), spikes, math.nan if undefined is None else undefined)
    return with_slope(marked, spikes, 1.0)


def step(design: Design, x: Any, state: Mapping[str, Any], p: Mapping[str, Any], slope: Callable[..., Any]) -> Any:
    """Returns the outputs and the next state. A parameter that is absent from `p` has no effect."""
    now = {}
    if "i" in state:
        x = now["i"] = p["synapse_decay"] * state["i"] + p.get("synapse_gain", 1.0) * x
    theta = p["threshold"] + p["adapt_gain"] * state["adaptation"] if "adaptation" in state else p["threshold"]
    drop = p.get("subtract", theta)

    def for_reset(spikes: Any) -> Any:
        return spikes.detach() if design.detach_reset else spikes

    def bound(potential: Any, place: str) -> Any:
        applies = "floor" in p and design.floor_at == place
        return where(potential <= p["floor"], p["floor"], potential) if applies else potential

    h = p["decay"] * state["v"] + p.get("gain", 1.0) * x
    if "bias" in p:
        h = h + p["bias"]
    if "refractory" in state:
        h = where(state["refractory"] > 0.0, state["v"], h)
    if design.reset == "delayed":
        h = h - drop * for_reset(state["spikes"])
    h = now["h"] = bound(h, "pre")

    now["threshold"] = theta
    spikes = fire(h, theta, slope, design.max_spikes, design.strict, design.detach_threshold)
    if "refractory" in state:
        spikes = where(state["refractory"] > 0.0, 0.0, spikes)
        now["refractory"] = where(spikes > 0.0, p["refractory_steps"], (state["refractory"] - 1.0).relu()).detach()

    v = h
    if design.reset == "subtract":
        v = h - drop * for_reset(spikes)
    elif design.reset == "value":
        fired = for_reset(spikes if design.max_spikes == 1 else with_slope(spikes > 0.0, spikes, 1.0))
        v = h * (1.0 - fired) + p["reset_value"] * fired
    now["v"] = bound(v, "post")
    now["spikes"] = spikes
    if "adaptation" in state:
        now["adaptation"] = p["adapt_decay"] * state["adaptation"] + (1.0 - p["adapt_decay"]) * spikes

    outputs = [reported(spikes, h, theta, design.undefined), *(now[name] for name in design.record)]
    return outputs, [now[name] for name in design.states]


def response_step(design: Design, u: Any, state: Mapping[str, Any], p: Mapping[str, Any], slope: Any) -> Any:
    """The spike-response form. With no state, the caller has added the refractory response to `u`."""
    h, theta = u + state["correction"] if state else u, p["threshold"]
    spikes = fire(h, theta, slope, design.max_spikes)
    outputs = [reported(spikes, h, theta), h]
    if not state:
        return outputs, []
    correction = state["correction"] - p.get("subtract", theta) * spikes
    if "floor" in p:
        correction = correction + where(h <= p["floor"], p["floor"] - h, 0.0)
    return outputs, [p["decay"] * correction]


def run(
    step: Callable[..., Any],
    design: Design,
    surrogate: Slope,
    loop: Callable[..., tuple[Tensor, ...]],
    call: Call,
    lengths: Tensor | None,
    x: Tensor,
    values: Sequence[Any],
) -> tuple[Tensor, ...]:
    """Trace `step` with its surrogate and hand it to `loop`, which is called as `engine.ops.run` is."""
    function, arguments = surrogate if isinstance(surrogate, Surrogate) else (surrogate, ())
    if arguments:
        text = program(step, function, len(arguments), *design)
    else:
        text, arguments = _program_with_callable(step, function, *design)
        if text and torch.compiler.is_compiling():
            # The result is dropped. The call makes torch.compile watch the values that the surrogate captures.
            function(x.new_ones(()), x.new_ones(()))
    if text:
        return loop(Call(text, *call[1:]), lengths, x, *values, *arguments)
    # The surrogate cannot be traced. A first pass finds the potentials, and the second reads their slopes as an input.
    slopes = x.detach()
    if torch.is_grad_enabled():
        with torch.no_grad():
            record = ("h", "threshold") if "adaptation" in design.states else ("h",)
            text = program(step, None, 0, *design._replace(record=record))
            wide = x.to(call.dtype)
            probe = Call(text, 2, call.time_dim, call.dtype, call.dtype, False, call.backend)
            h, *adaptive = [
                sequence.movedim(call.time_dim, 0) for sequence in loop(probe, lengths, wide, slopes, *values)[1:]
            ]
            fixed = values[len(design.states) + design.parameters.index("threshold")]
            theta = adaptive[0] if adaptive else h.new_zeros(()) + fixed
            slopes = torch.as_tensor(surrogate(h, theta)).to(h).expand_as(h).movedim(0, call.time_dim)
    return loop(Call(program(step, None, 0, *design), 2, *call[2:]), lengths, x, slopes, *values)


@lru_cache(maxsize=1024)
def _record(step: Callable[..., Any], design: Design, surrogate: Any, surrogate_arguments: int) -> str:
    """Trace a step whose parameters are the design's, then the surrogate's. With none, the slope is a second input."""
    named = len(design.parameters)

    def by_position(inputs: Any, state: Any, parameters: Any) -> Any:
        return step(
            design,
            inputs[0],
            dict(zip(design.states, state, strict=True)),
            dict(zip(design.parameters, parameters, strict=False)),
            lambda h, theta: inputs[1] if surrogate is None else surrogate(h, theta, *parameters[named:]),
        )

    return trace(by_position, 1 + (surrogate is None), len(design.states), named + surrogate_arguments)


@torch.compiler.assume_constant_result
def program(step: Callable[..., Any], surrogate: Any, surrogate_arguments: int, *design: Any) -> str:
    return _record(step, Design(*design), surrogate, surrogate_arguments)


@torch.compiler.assume_constant_result
def _program_with_callable(step: Callable[..., Any], surrogate: Any, *design: Any) -> tuple[str, tuple[float, ...]]:
    """The traced step ("" if the surrogate cannot be traced) and the numbers that the surrogate read.

    Those may change between calls, so it is traced each time, and they reach the kernel as arguments.
    """
    graph = Graph()
    try:
        result = graph.number(surrogate(*graph.leaves("input", 2)))
    except Exception:  # it will be called on tensors instead, where a real fault raises again
        return "", ()
    numbers = tuple(node[1] for node in graph.nodes if node[0] == "constant")
    outline = tuple(node[:1] if node[0] == "constant" else node for node in graph.nodes)
    return _record(step, Design(*design), _replay(outline, result.index), len(numbers)), numbers


@lru_cache(maxsize=1024)
def _replay(outline: tuple[tuple[Any, ...], ...], result: int) -> Callable[..., Any]:
    def slope(h: Any, theta: Any, *numbers: Any) -> Any:
        symbols, remaining = [h, theta], iter(numbers)
        for name, *operands in outline[2:]:
            indices = [symbols[operand].index for operand in operands]
            symbols.append(next(remaining) if name == "constant" else h.graph.add(name, *indices))
        return symbols[result]

    return slope
