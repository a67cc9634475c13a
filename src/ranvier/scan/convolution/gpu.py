"""The causal convolution's Triton kernel. The shifted tiles that it reads overlap, so most come from the cache."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ranvier.runtime import gpu
from ranvier.runtime.strides import ceil_div
from ranvier.scan import numbers
from ranvier.scan.arguments import strided

_silu, _silu_slope = gpu.lower(numbers.silu), gpu.lower(numbers.silu_slope)


@triton.jit
def _pointers(tensor, batch, steps, channels):
    pointer, strides = tensor
    return pointer + batch * strides[0] + steps[:, None] * strides[1] + channels[None, :] * strides[2]


@triton.jit
def _lagged(x, labels, batch, steps, channels, lag, seen, length, D: tl.constexpr):
    """The input `lag` steps earlier. `seen` is which steps could still see one lag less, and is narrowed."""
    earlier = steps - lag
    seen &= (earlier >= 0) & (earlier < length)
    if labels is not None:
        seen &= tl.load(labels + batch * length + earlier, seen) == tl.load(labels + batch * length + steps, seen)
    return tl.load(_pointers(x, batch, earlier, channels), seen[:, None] & (channels < D)[None, :], 0.0), seen


@triton.jit(do_not_specialize=["length"], do_not_specialize_on_alignment=["malformed"])
def _convolve_kernel(
    x,
    weight,
    bias,
    labels,
    malformed,
    grads,
    outputs,
    shares,
    length,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    DIRECTION: tl.constexpr,
    REAL: tl.constexpr,
    STEPS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    tiles_d: tl.constexpr = (D + CHANNELS - 1) // CHANNELS
    block, blocks = (tl.program_id(0) // tiles_d).to(tl.int64), tl.cdiv(length, STEPS)
    batch, steps = block // blocks, block % blocks * STEPS + tl.arange(0, STEPS)
    channels = (tl.program_id(0) % tiles_d * CHANNELS + tl.arange(0, CHANNELS)).to(tl.int64)
    inside = (steps < length)[:, None] & (channels < D)[None, :]

    total, seen = tl.zeros((STEPS, CHANNELS), REAL), steps < length
    if bias is not None:
        total += tl.load(bias[0] + channels * bias[1][0], channels < D, 0.0).to(REAL)[None, :]
    for lag in tl.static_range(WIDTH):
        tap = tl.load(weight[0] + channels * weight[1][0] + (WIDTH - 1 - lag) * weight[1][1], channels < D, 0.0)
        earlier, seen = _lagged(x, labels, batch, steps, channels, lag * DIRECTION, seen, length, D)
        total += tap.to(REAL)[None, :] * earlier.to(REAL)
    if grads is not None:
        grad = tl.load(_pointers(grads, batch, steps, channels), inside, 0.0).to(REAL)
        total = grad * _silu_slope(total) if SILU else grad
    elif SILU:
        total = _silu(total)
    if malformed is not None:
        total = tl.where(tl.load(malformed) != 0, float("nan"), total)
    if outputs is not None:
        tl.store(_pointers(outputs, batch, steps, channels), total, inside)
    if shares is not None:
        share, seen = shares + block * ((WIDTH + 1) * D) + channels, steps < length
        for lag in tl.static_range(WIDTH):
            earlier, seen = _lagged(x, labels, batch, steps, channels, lag, seen, length, D)
            tl.store(share + (WIDTH - 1 - lag) * D, tl.sum(total * earlier.to(REAL), 0), channels < D)
        tl.store(share + WIDTH * D, tl.sum(total, 0), channels < D)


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
    """Fill `outputs` with the convolution or, given its `grad`, with the gradient before the activation.

    With `sums`, returns shares (any, width + 1, d) of the gradients of the taps and the bias.
    """
    (batch, length, channels), width = x.shape, weight.shape[1]
    steps, lanes, warps = (128, 16, 2) if x.stride(1) == 1 else (16, 64, 1)
    blocks = batch * ceil_div(length, steps)
    shares = x.new_empty((blocks, width + 1, channels), dtype=dtype) if sums else None
    gpu.launch(
        _convolve_kernel,
        (blocks * ceil_div(channels, lanes),),
        *(*map(strided, (x, weight, bias)), labels, malformed, strided(grad), strided(outputs), shares, length),
        **{"D": channels, "WIDTH": width, "SILU": silu, "DIRECTION": -1 if reverse else 1},
        **{"REAL": gpu.DTYPES[dtype], "STEPS": steps, "CHANNELS": lanes, "num_warps": warps},
    )
    return shares
