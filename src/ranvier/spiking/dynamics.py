"""One step of the general neuron, in the form that the engine traces and fuses."""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import torch

from ranvier.spiking.engine.trace import trace, where, with_slope
from ranvier.spiking.types import Design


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

    fires = h > theta if design.strict else h >= theta
    count = 1.0 if design.max_spikes == 1 else (h / theta).floor().clamp(max=design.max_spikes)
    spikes = with_slope(
        where(fires, count, 0.0), h - (theta.detach() if design.detach_threshold else theta), slope(h, theta)
    )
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

    undefined = math.nan if design.undefined is None else design.undefined
    reported = with_slope(where((h >= theta) | (h < theta), spikes, undefined), spikes, 1.0)
    return [reported, *(now[name] for name in design.record)], [now[name] for name in design.states]


def _record(design: Design, surrogate: Callable[..., Any], surrogate_arguments: int) -> str:
    """Trace the step. Its parameters are the design's, then the surrogate's arguments."""
    named = len(design.parameters)

    def by_position(inputs: Any, state: Any, parameters: Any) -> Any:
        return step(
            design,
            inputs[0],
            dict(zip(design.states, state, strict=True)),
            dict(zip(design.parameters, parameters, strict=False)),
            lambda h, theta: surrogate(h, theta, *parameters[named:]),
        )

    return trace(by_position, 1, len(design.states), named + surrogate_arguments)


_record_once = lru_cache(maxsize=1024)(_record)


@torch.compiler.assume_constant_result
def program(surrogate: Callable[..., Any], surrogate_arguments: int, *design: Any) -> str:
    # A user's own callable may read values that change between calls, so it is traced each time.
    return (_record_once if surrogate_arguments else _record)(Design(*design), surrogate, surrogate_arguments)
