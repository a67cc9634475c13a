"""The registered ops that filter along time, their fakes, and autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import backends, ops
from ranvier.runtime import program as programs
from ranvier.spiking.engine.ops import _join, _sum_to
from ranvier.spiking.engine.space import space_of

# Kernels read taps a block at a time, up to this many past the last.
_PADDING = 32


def _padded(taps: Tensor) -> Tensor:
    return torch.nn.functional.pad(taps, (0, _PADDING))


def _filter_result(x: Tensor, taps: Tensor, time_dim: int, *_: Any) -> Tensor:
    return space_of(x, time_dim).new_sequence(x, x.dtype)


@ops.register(_filter_result)
def filter_in_time(x: Tensor, taps: Tensor, time_dim: int, reverse: bool, backend: str) -> Tensor:
    """y[t] is the sum over k of taps[k] x[t - k], or of taps[k] x[t + k] with `reverse`."""
    y = _filter_result(x, taps, time_dim)
    backends.kernels(__package__, backend).convolve(
        "filter", None, space_of(x, time_dim), _padded(taps), len(taps), reverse, (x,), (), (), (y,), ()
    )
    return y


@ops.register(lambda later, earlier, taps, *_: taps.new_empty(taps.shape))
def correlate_in_time(later: Tensor, earlier: Tensor, taps: Tensor, time_dim: int, backend: str) -> Tensor:
    """For each k of `taps`, the sum over neurons and steps of later[t] earlier[t - k]."""
    if not later.numel():
        return taps.new_zeros(taps.shape)
    space = space_of(earlier, time_dim)
    partial_sums = backends.kernels(__package__, backend).correlate(space, later, earlier, len(taps), taps.dtype)
    return partial_sums[:, : len(taps)].sum(0)


class Filter(torch.autograd.Function):
    """`taps` has the working dtype."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, time_dim: int, backend: str) -> Tensor:
        ctx.save_for_backward(x if taps.requires_grad else None, taps)
        ctx.time_dim, ctx.backend = time_dim, backend
        return filter_in_time(x, taps, time_dim, False, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        ops.refuse_double_backward("psp")
        (x, taps), needs = ctx.saved_tensors, ctx.needs_input_grad
        x_grad = filter_in_time(grad, taps, ctx.time_dim, True, ctx.backend) if needs[0] else None
        return x_grad, correlate_in_time(grad, x, taps, ctx.time_dim, ctx.backend) if needs[1] else None, None, None


def _forward_results(text: str, inputs: Any, tensors: Any, scalars: Any, taps: Tensor, time_dim: int, _: str) -> Any:
    x, space = inputs[0], space_of(inputs[0], time_dim)
    return [space.new_sequence(x, x.dtype), space.new_sequence(x, taps.dtype)]


@ops.register(_forward_results)
def response_forward(
    text: str,
    inputs: Sequence[Tensor],
    tensors: Sequence[Tensor | None],
    scalars: Sequence[float],
    taps: Tensor,
    time_dim: int,
    backend: str,
) -> list[Tensor]:
    """Runs a traced step with no state. Its outputs are the spikes, whose past is added to its input, and that sum."""
    outputs = _forward_results(text, inputs, tensors, scalars, taps, time_dim, backend)
    backends.kernels(__package__, backend).convolve(
        *("forward", programs.load(text).forward, space_of(inputs[0], time_dim), _padded(taps), len(taps), False),
        *(tuple(inputs), (), _join(tensors, scalars), tuple(outputs), ()),
    )
    return outputs


def _backward_fake(text: str, inputs: Any, tensors: Any, scalars: Any, taps: Tensor, time_dim: int, *rest: Any) -> Any:
    grads = [tensors[i].new_empty(tensors[i].shape) for i in rest[1]]
    return [space_of(inputs[0], time_dim).new_sequence(taps, taps.dtype), *grads]


@ops.register(_backward_fake)
def response_backward(
    text: str,
    inputs: Sequence[Tensor],
    tensors: Sequence[Tensor | None],
    scalars: Sequence[float],
    taps: Tensor,
    time_dim: int,
    grads: Sequence[Tensor],
    wanted: Sequence[int],
    backend: str,
) -> list[Tensor]:
    """The gradients of the input and the `wanted` parameters. The first of `inputs` is the forward's potential."""
    space, values = space_of(inputs[0], time_dim), _join(tensors, scalars)
    x_grad, sums = space.new_sequence(taps, taps.dtype), tuple(space.new_state(taps, taps.dtype) for _ in wanted)
    step_back = programs.load(text).backward(tuple(range(len(grads))), (0,), tuple(wanted))
    backends.kernels(__package__, backend).convolve(
        "backward",
        step_back,
        space,
        _padded(taps),
        len(taps),
        True,
        tuple(inputs),
        tuple(grads),
        values,
        (x_grad,),
        sums,
    )
    return [x_grad, *(_sum_to(total, values[i]) for total, i in zip(sums, wanted, strict=True))]  # type: ignore[arg-type]


class Response(torch.autograd.Function):
    """`operands` are the inputs and then the parameters. `taps` and the returned potential have the working dtype."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        # Unpacked here for the reason given in `engine.ops`.
        call, taps, *operands = arguments
        inputs, values = operands[: call.inputs], operands[call.inputs :]
        tensors = [value if isinstance(value, Tensor) else None for value in values]
        scalars = [0.0 if isinstance(value, Tensor) else value for value in values]
        spikes, potential = response_forward(call.program, inputs, tensors, scalars, taps, call.time_dim, call.backend)
        ctx.save_for_backward(taps, spikes, potential, *inputs[1:], *tensors)
        ctx.call, ctx.scalars = call, scalars
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return spikes, potential

    @staticmethod
    def backward(ctx: Any, spike_grad: Any, potential_grad: Any) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        ops.refuse_double_backward("spike_response")
        call, (taps, spikes, *operands) = ctx.call, ctx.saved_tensors
        inputs, tensors, needs = (
            operands[: call.inputs],
            operands[call.inputs :],
            ctx.needs_input_grad[2 + call.inputs :],
        )
        grads = [spikes.new_zeros(()).expand_as(spikes) if spike_grad is None else spike_grad]
        grads += [] if potential_grad is None else [potential_grad]
        wanted = [i for i, needed in enumerate(needs) if needed]
        x_grad, *found = response_backward(
            call.program, inputs, tensors, ctx.scalars, taps, call.time_dim, grads, wanted, call.backend
        )
        taps_grad = None
        if ctx.needs_input_grad[1]:
            lags = correlate_in_time(x_grad, spikes, taps, call.time_dim, call.backend)
            taps_grad = torch.nn.functional.pad(lags[1:], (1, 0))
        value_grads = [found[wanted.index(i)] if needed else None for i, needed in enumerate(needs)]
        return None, taps_grad, x_grad.to(spikes.dtype), *[None] * (call.inputs - 1), *value_grads
