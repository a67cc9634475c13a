"""The neuron in plain PyTorch, one step at a time."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ranvier.spiking.engine.ops import Call
from ranvier.spiking.surrogates import Slope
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


def fire(
    h: Tensor,
    theta: Tensor,
    surrogate: Slope,
    max_spikes: int | None,
    strict: bool = False,
    detach_threshold: bool = False,
) -> Tensor:
    with torch.no_grad():
        count = torch.ones_like(h) if max_spikes == 1 else torch.floor(h / theta)
        count = count if max_spikes is None else count.clamp(max=max_spikes)
        count = torch.where(h > theta if strict else h >= theta, count, 0.0)
    slope = surrogate(h, theta)
    slope = slope if isinstance(slope, Tensor) else h.new_full((), slope)
    return WithSlope.apply(count, h - (theta.detach() if detach_threshold else theta), slope)


def reported(spikes: Tensor, h: Tensor, theta: Tensor, undefined: float | None = None) -> Tensor:
    """The spikes as they are returned: NaN, or `undefined`, where the potential is NaN."""
    return spikes + torch.where(h.isnan() | theta.isnan(), math.nan if undefined is None else undefined, 0.0)


def step(
    design: Design, x: Tensor, old: Mapping[str, Tensor], p: Mapping[str, Tensor], surrogate: Slope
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

    spikes = fire(h, theta, surrogate, design.max_spikes, design.strict, design.detach_threshold)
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

    return new | {"v": v, "h": h, "spikes": spikes, "output": reported(spikes, h, theta, design.undefined)}


def run(
    advance: Callable[..., Any],
    states: int,
    call: Call,
    lengths: Tensor | None,
    operands: Sequence[Any],
    weight: Tensor | None = None,
    previous: Tensor | float | None = None,
) -> tuple[Tensor, ...]:
    """The plain loop over `advance(inputs, state, parameters) -> (outputs, state)`. See `engine.ops.run`."""
    sequences = [x.movedim(call.time_dim, 0).to(call.dtype) for x in operands[: call.inputs]]
    zero = sequences[0].new_zeros(sequences[0].shape[1:])

    def tensor(value: Any) -> Tensor:
        return value.to(call.dtype) if isinstance(value, Tensor) else zero.new_full((), value)

    values = [tensor(value) for value in operands[call.inputs :]]
    state, parameters = [value + zero for value in values[:states]], values[states:]
    spikes, history = zero + (0.0 if previous is None else previous), []
    for t, (x, *others) in enumerate(zip(*sequences, strict=True)):
        if weight is not None:
            with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
                x = x + spikes @ weight.to(call.dtype).T
        inputs = [x, *others] if lengths is None else [torch.where(lengths > t, own, 0.0) for own in (x, *others)]
        outputs, after = (
            [tensor(value).expand_as(zero) for value in part] for part in advance(inputs, state, parameters)
        )
        if lengths is not None:
            outputs = [torch.where(lengths > t, output, 0.0) for output in outputs]
            after = [torch.where(lengths > t, new, old) for new, old in zip(after, state, strict=True)]
        spikes, state = outputs[0], after
        history.append(outputs)
    stacked = [torch.stack(sequence) for sequence in zip(*history, strict=True)]
    if not history:
        stacked = [sequences[0].clone() for _ in advance([zero] * call.inputs, state, parameters)[0]]
    dtypes = [call.first_output_dtype] + [operands[0].dtype] * (len(stacked) - 1)
    results = [output.movedim(0, call.time_dim).to(dtype) for output, dtype in zip(stacked, dtypes, strict=True)]
    return (*results, *state) if call.return_state else tuple(results)
