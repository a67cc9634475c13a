"""The decoding step on the GPU: a program updates a block of channels."""

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ranvier.runtime import gpu
from ranvier.runtime.strides import ceil_div, next_power_of_two
from ranvier.scan import numbers
from ranvier.scan.step.problem import describe, geometry

_exp, _silu = gpu.lower(numbers.exp), gpu.lower(numbers.silu)


@triton.jit
def _column(tensor, strides, batch, head, d, mask, DTYPE: tl.constexpr):
    return tl.load(tensor + batch * strides[0] + head * strides[1] + d * strides[2], mask, 0.0).to(DTYPE)


@triton.jit
def _row(tensor, strides, batch, group, n, mask, DTYPE: tl.constexpr):
    return tl.load(tensor + batch * strides[0] + group * strides[1] + n * strides[3], mask, 0.0).to(DTYPE)


@triton.jit(do_not_specialize=["pool"])
def _step_kernel(
    state, y, x, dt, A, B, C, D, z, bias, indices, index_stride, strides, pool, heads, channels, states, per_group,
    SOFTPLUS: tl.constexpr, DTYPE: tl.constexpr, CHANNELS: tl.constexpr, STATES: tl.constexpr,
):  # fmt: skip
    blocks, program = tl.cdiv(channels, CHANNELS), tl.program_id(0)
    batch, head = (program // blocks // heads).to(tl.int64), (program // blocks % heads).to(tl.int64)
    d = (program % blocks).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    has_d = d < channels
    slot = batch if indices is None else tl.load(indices + batch * index_stride).to(tl.int64)
    value = _column(x, strides[2], batch, head, d, has_d, DTYPE)
    size = _column(dt, strides[3], batch, head, d, has_d, DTYPE)
    if bias is not None:
        size += _column(bias, strides[9], batch, head, d, has_d, DTYPE)
    if SOFTPLUS is not None:
        size = SOFTPLUS(size)
    out = tl.zeros((CHANNELS, 1), DTYPE)
    for first in tl.range(0, states, STATES, num_stages=1):
        n = first + tl.arange(0, STATES)[None, :].to(tl.int64)
        mask = has_d & (n < states) & (slot >= 0) & (slot < pool)
        held = state + slot * strides[0][0] + head * strides[0][1] + d * strides[0][2] + n * strides[0][3]
        old = tl.load(held, mask, 0.0).to(DTYPE)
        rate = _row(A + d * strides[4][2], strides[4], batch, head, n, mask, DTYPE)
        b = _row(B, strides[5], batch, head // per_group, n, n < states, DTYPE)
        c = _row(C, strides[6], batch, head // per_group, n, n < states, DTYPE)
        new = _exp(size * rate) * old + size * value * b
        tl.store(held, new, mask)
        out += tl.sum(new * c, 1, keep_dims=True)
    if D is not None:
        out += _column(D, strides[7], batch, head, d, has_d, DTYPE) * value
    if z is not None:
        out *= _silu(_column(z, strides[8], batch, head, d, has_d, DTYPE))
    out = tl.where(slot < 0, 0.0, tl.where(slot < pool, out, float("nan")))
    tl.store(y + batch * strides[1][0] + head * strides[1][1] + d * strides[1][2], out, has_d)


@lru_cache(maxsize=1024)
def _plan(key: tuple[Any, ...], softplus: bool) -> gpu.Launch:
    (pool, batch, heads, channels, states, per_group), strides, dtype = describe(key)
    state_block = min(next_power_of_two(states), 256)
    channel_block = min(1024 // state_block, next_power_of_two(channels))
    return gpu.Launch(
        _step_kernel,
        (batch * heads * ceil_div(channels, channel_block),),
        **{"strides": strides, "pool": pool, "heads": heads, "channels": channels, "states": states},
        per_group=per_group,
        SOFTPLUS=gpu.lower(numbers.softplus, WIDE=dtype == torch.float64) if softplus else None,
        DTYPE=gpu.DTYPES[dtype],
        CHANNELS=channel_block,
        STATES=state_block,
        num_warps=4,
    )


def run(tensors: tuple[Any, ...], indices: Tensor | None, softplus: bool) -> None:
    _plan(geometry(tensors), softplus)(*tensors, indices, None if indices is None else indices.stride(0))
