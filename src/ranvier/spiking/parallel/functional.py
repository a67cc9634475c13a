"""Parallel spiking neurons: checks the arguments and chooses how to run them."""

import math

import torch
from torch import Tensor

from ranvier.runtime import backends, checks, ops
from ranvier.runtime.sharding import shardable
from ranvier.spiking import arguments, dynamics, sharding, surrogates
from ranvier.spiking.engine.ops import Call
from ranvier.spiking.functional import neuron
from ranvier.spiking.parallel.ops import MOST_STEPS, Parallel
from ranvier.spiking.types import Design

_DEFAULT_SURROGATE = surrogates.atan(2.0)
_FIRING = Design((), ("threshold",), ("h",), 1)


@shardable(sharding.parallel)
def psn(
    x: Tensor, weight: Tensor, bias: Tensor, *, surrogate: surrogates.Slope = _DEFAULT_SURROGATE, time_dim: int = 0
) -> Tensor:
    """Parallel spiking neurons: step t fires where `sum(weight[t, k] * x[k]) + bias[t]` reaches 0. There is no reset.

    `weight` is (steps, steps) and `bias` is (steps,); all neurons share them. The surrogate sees that sum plus 1,
    against a threshold of 1. Up to 32 steps take one kernel each way; more take a matrix product and then a kernel.
    """
    time_dim, _ = arguments.sequence("x", x, time_dim)
    arguments.firing(1.0, 1, surrogate)
    steps = x.shape[time_dim]
    checks.tensor("weight", weight, device=x.device, shape=(steps, steps))
    checks.tensor("bias", bias, device=x.device, shape=(steps,))
    dtype, backend = checks.working_dtype(x, weight, bias), backends.choose(x)
    weight, bias = weight.to(dtype), bias.to(dtype)
    if backend == "reference" or steps > MOST_STEPS or not isinstance(surrogate, surrogates.Surrogate):
        return fire_at_zero(potential(x, weight, bias, time_dim), 0.0, surrogate, time_dim).to(x.dtype)
    text = dynamics.program(dynamics.response_step, surrogate.function, len(surrogate.arguments), *_FIRING)
    call = Call(text, 1, time_dim, dtype, x.dtype, False, backend)
    return ops.apply(Parallel, call, (1.0, *surrogate.arguments), x, weight.contiguous(), bias.contiguous())


def potential(x: Tensor, weight: Tensor, bias: Tensor, time_dim: int) -> Tensor:
    """`weight @ x + bias` along time, in the dtype of `weight`."""
    outer, inner = math.prod(x.shape[:time_dim]), math.prod(x.shape[time_dim + 1 :])
    blocks = x.reshape(outer, len(weight), inner).to(weight.dtype)
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        if inner == 1:
            return torch.nn.functional.linear(blocks[..., 0], weight, bias).view(x.shape)
        return torch.baddbmm(bias[:, None], weight.expand(outer, -1, -1), blocks).view(x.shape)


def fire_at_zero(h: Tensor, bias: Tensor | float, surrogate: surrogates.Slope, time_dim: int) -> Tensor:
    # Some surrogates scale with the threshold, so it is moved to 1.
    options = {"surrogate": surrogate, "time_dim": time_dim, "return_state": False}
    return neuron(h, decay=0.0, bias=bias + 1.0, reset="none", **options).spikes  # type: ignore[arg-type]
