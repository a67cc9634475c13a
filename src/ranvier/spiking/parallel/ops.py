"""The registered ops of parallel spiking neurons, their fakes, and autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import backends, ops
from ranvier.runtime import program as programs
from ranvier.spiking.engine.ops import Call
from ranvier.spiking.engine.space import space_of

MOST_STEPS = 32


def _like_input(text: str, values: Any, x: Tensor, weight: Tensor, bias: Tensor, time_dim: int, *_: Any) -> Tensor:
    return space_of(x, time_dim).new_sequence(x, x.dtype)


@ops.register(_like_input)
def parallel_forward(
    text: str, values: Sequence[float], x: Tensor, weight: Tensor, bias: Tensor, time_dim: int, backend: str
) -> Tensor:
    """`text` is a traced step with no state that fires at 1, and `values` are its parameters."""
    space = space_of(x, time_dim)
    spikes = space.new_sequence(x, x.dtype)
    if spikes.numel():
        step = programs.load(text).forward
        backends.kernels(__package__, backend).forward(step, space, tuple(values), x, weight, bias, spikes)
    return spikes


def _backward_fake(text: str, values: Any, x: Tensor, weight: Tensor, bias: Tensor, time_dim: int, *rest: Any) -> Any:
    _, wants_input, wants_weights, _ = rest
    grads = [_like_input(text, values, x, weight, bias, time_dim)] * wants_input
    return grads + [weight.new_empty(len(weight), len(weight) + 1)] * wants_weights


@ops.register(_backward_fake)
def parallel_backward(
    text: str,
    values: Sequence[float],
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    time_dim: int,
    grad: Tensor,
    wants_input: bool,
    wants_weights: bool,
    backend: str,
) -> list[Tensor]:
    """The gradients wanted: the input's, and the weight's with the bias's as a last column."""
    space, steps = space_of(x, time_dim), len(weight)
    x_grad = space.new_sequence(x, x.dtype) if wants_input else None
    if x.numel():
        step_back = programs.load(text).backward((0,), (0,), ())
        kernels = backends.kernels(__package__, backend)
        partial = kernels.backward(step_back, space, tuple(values), x, weight, bias, grad, x_grad, wants_weights)
    else:
        partial = weight.new_empty(0, steps, steps + 1)
    return ([] if x_grad is None else [x_grad]) + ([partial.sum(0)] if wants_weights else [])


class Parallel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, values: tuple[float, ...], x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.call, ctx.values = call, values
        return parallel_forward(call.program, values, x, weight, bias, call.time_dim, call.backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        ops.refuse_double_backward("psn")
        call, (wants_input, wants_weight, wants_bias) = ctx.call, ctx.needs_input_grad[2:]
        (x, weight, bias), wants_either = ctx.saved_tensors, wants_weight or wants_bias
        grads = parallel_backward(
            call.program, ctx.values, x, weight, bias, call.time_dim, grad, wants_input, wants_either, call.backend
        )
        weights = grads[-1][:, :-1] if wants_weight else None, grads[-1][:, -1] if wants_bias else None
        return None, None, grads[0] if wants_input else None, *weights
