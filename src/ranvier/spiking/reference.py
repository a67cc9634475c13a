"""The neuron in plain PyTorch, one step at a time."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ranvier.spiking.types import Design


class WithSlope(torch.autograd.Function):
    """Equals `value`, and sends its gradient, times `slope`, to `carrier` alone."""

    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, carrier: Tensor, slope: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:  # type: ignore[override]
        return None, grad * ctx.saved_tensors[0], None


def _fire(design: Design, h: Tensor, theta: Tensor, surrogate: Callable[..., Tensor]) -> Tensor:
    with torch.no_grad():
        count = torch.ones_like(h) if design.max_spikes == 1 else torch.floor(h / theta)
        count = count if design.max_spikes is None else count.clamp(max=design.max_spikes)
        count = torch.where(h > theta if design.strict else h >= theta, count, 0.0)
    return WithSlope.apply(count, h - (theta.detach() if design.detach_threshold else theta), surrogate(h, theta))


def _step(
    design: Design, x: Tensor, old: Mapping[str, Tensor], p: Mapping[str, Tensor], surrogate: Callable[..., Tensor]
) -> dict[str, Tensor]:
    new, floor = {}, p.get("floor")
    current = x
    if "i" in old:
        current = new["i"] = p["synapse_decay"] * old["i"] + p.get("synapse_gain", 1.0) * x
    theta = p["threshold"]
    if "adaptation" in old:
        theta = theta + p["adapt_gain"] * old["adaptation"]
    drop = p.get("subtract", theta)
    resting = old["refractory"] > 0 if "refractory" in old else None

    h = p["decay"] * old["v"] + p.get("gain", 1.0) * current + p.get("bias", 0.0)
    if resting is not None:
        h = torch.where(resting, old["v"], h)
    if design.reset == "delayed":
        h = h - drop * (old["spikes"].detach() if design.detach_reset else old["spikes"])
    if floor is not None and design.floor_at == "pre":
        h = torch.where(h <= floor, floor, h)

    spikes = _fire(design, h, theta, surrogate)
    if resting is not None:
        spikes = torch.where(resting, 0.0, spikes)
        new["refractory"] = torch.where(spikes > 0, p["refractory_steps"], (old["refractory"] - 1).relu()).detach()
    if "adaptation" in old:
        new["adaptation"] = p["adapt_decay"] * old["adaptation"] + (1 - p["adapt_decay"]) * spikes

    resetting = spikes.detach() if design.detach_reset else spikes
    v = h
    if design.reset == "subtract":
        v = h - drop * resetting
    if design.reset == "value":
        fired = (spikes > 0).to(h.dtype) + (resetting - resetting.detach())
        v = (1 - fired) * h + fired * p["reset_value"]
    if floor is not None and design.floor_at == "post":
        v = torch.where(v <= floor, floor, v)

    undefined = math.nan if design.undefined is None else design.undefined
    output = spikes + torch.where(h.isnan() | theta.isnan(), undefined, 0.0)
    return new | {"v": v, "h": h, "spikes": spikes, "output": output}


def neuron(
    design: Design,
    x: Tensor,
    state: Mapping[str, Tensor],
    parameters: Mapping[str, Tensor],
    surrogate: Callable[..., Tensor],
    lengths: Tensor | None,
) -> tuple[list[Tensor], list[Tensor]]:
    """Time is the first axis of `x`. Returns the spikes with the recorded sequences, and the final state."""
    names = ("output", *design.record)
    steps: list[list[Tensor]] = []
    for t, x_t in enumerate(x.unbind()):
        if lengths is None:
            state = now = _step(design, x_t, state, parameters, surrogate)
        else:
            active = lengths > t
            now = _step(design, torch.where(active, x_t, 0.0), state, parameters, surrogate)
            state = {name: torch.where(active, now[name], state[name]) for name in design.states}
            now = {name: torch.where(active, now[name], 0.0) for name in names}
        steps.append([now[name] for name in names])
    sequences = [torch.stack(sequence) for sequence in zip(*steps, strict=True)] or [x.clone() for _ in names]
    return sequences, [state[name].clone() for name in design.states]
