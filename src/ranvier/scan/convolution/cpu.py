"""The causal convolution's CPU kernel, with channels across the lanes."""

from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import control, cpu
from ranvier.runtime.maths import staged, xp
from ranvier.runtime.strides import ceil_div
from ranvier.scan.arguments import strided
from ranvier.scan.numbers import silu, silu_slope

STEPS = 64

# Set by each launch.
WIDTH, SILU, DIRECTION = 4, False, 1


@staged
def _kernel(task, x, taps, labels, grads, outputs, shares, length, channels):
    """`taps` has a row for each tap, then one for the bias; so does a task's part of `shares`."""
    blocks = (length + (STEPS - 1)) // STEPS
    batch, first = task // blocks, task % blocks * STEPS

    def row(tensor, step):
        return tensor[0] + (batch * tensor[1][0] + step * tensor[1][1])

    for step in control.loop(first, xp.minimum(first + STEPS, length)):
        seen, lagged = True, []
        for lag in range(WIDTH):
            earlier = xp.minimum(xp.maximum(step - lag * DIRECTION, 0), length - 1)
            seen &= earlier == step - lag * DIRECTION
            if labels is not None:
                seen &= labels[batch * length + earlier] == labels[batch * length + step]
            lagged.append((row(x, earlier), seen))
        for column in control.loop(0, channels, xp.LANES):
            count, stride = channels - column, x[1][2]
            inputs = [xp.where(seen, xp.load(own + column * stride, count, stride), 0.0) for own, seen in lagged[::-1]]
            total = xp.load(taps + (WIDTH * channels + column), count)
            for tap, value in enumerate(inputs):
                total = xp.fma(xp.load(taps + (tap * channels + column), count), value, total)
            if grads is not None:
                grad = xp.load(row(grads, step) + column * grads[1][2], count, grads[1][2])
                total = grad * silu_slope(total) if SILU else grad
            elif SILU:
                total = silu(total)
            if outputs is not None:
                xp.store(row(outputs, step) + column, total, count)
            for tap, value in enumerate([] if shares is None else [*inputs, 1.0]):
                share = shares + ((task * (WIDTH + 1) + tap) * channels + column)
                xp.store(share, xp.fma(total, value, xp.load(share, count)), count)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor | None,
    malformed: Tensor | None,
    outputs: Tensor | None,
    dtype: torch.dtype,
    *,
    silu: bool = False,
    reverse: bool = False,
    grad: Tensor | None = None,
    sums: bool = False,
) -> Any:
    """As `gpu.convolve`."""
    (batch, length, channels), width = x.shape, weight.shape[1]
    tasks = batch * ceil_div(length, STEPS)
    taps = torch.cat([weight.T.to(dtype), (weight.new_zeros(channels) if bias is None else bias).to(dtype)[None]])
    shares = taps.new_zeros((tasks, width + 1, channels)) if sums else None
    cpu.launch(
        _kernel,
        tasks,
        *(strided(x), taps.contiguous(), labels, strided(grad), strided(outputs), shares, length, channels),
        dtype=dtype,
        parallel=x.numel() >= cpu.PARALLEL_WORK,
        WIDTH=width,
        SILU=silu,
        DIRECTION=-1 if reverse else 1,
    )
    return shares
