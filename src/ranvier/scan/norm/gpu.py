"""The gated RMS norm's Triton kernel. A program holds one group of one row at a time."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ranvier.runtime import checks, gpu
from ranvier.runtime.strides import next_power_of_two
from ranvier.scan import numbers
from ranvier.scan.arguments import strided

WARPS_A_PROCESSOR = 48
_silu, _silu_slope = gpu.lower(numbers.silu), gpu.lower(numbers.silu_slope)


@triton.jit
def _load(tensor, row, length, channels, inside):
    pointer, strides = tensor
    return tl.load(
        pointer + row // length * strides[0] + row % length * strides[1] + channels * strides[2], inside, 0.0
    )


@triton.jit(do_not_specialize=["rows", "length"])
def _normalise_kernel(
    x,
    z,
    weight,
    grads,
    outputs,
    gate_grads,
    shares,
    eps: tl.float64,
    rows,
    length,
    D: tl.constexpr,
    SIZE: tl.constexpr,
    NORM_FIRST: tl.constexpr,
    REAL: tl.constexpr,
    TILE: tl.constexpr,
):
    inside = tl.arange(0, TILE) < SIZE
    channels = (tl.program_id(0) % (D // SIZE) * SIZE + tl.arange(0, TILE)).to(tl.int64)
    scales = tl.load(weight[0] + channels * weight[1][0], inside, 0.0).to(REAL)
    first, share = (tl.program_id(0) // (D // SIZE)).to(tl.int64), tl.zeros((TILE,), REAL)
    for row in range(first, rows, tl.num_programs(0) // (D // SIZE)):
        value, opener = (
            _load(x, row, length, channels, inside).to(REAL),
            _load(z, row, length, channels, inside).to(REAL),
        )
        if grads is not None:
            grad = _load(grads, row, length, channels, inside).to(REAL)
        gate = _silu(opener)
        inner = value if NORM_FIRST else value * gate
        factor = 1.0 / tl.sqrt(tl.sum(inner * inner) / SIZE + tl.full((), eps, REAL))
        normal = inner * factor
        if grads is None:
            result = normal * scales * gate if NORM_FIRST else normal * scales
        else:
            outer_grad = grad * gate if NORM_FIRST else grad
            share += outer_grad * normal
            inner_grad = (outer_grad * scales - normal * (tl.sum(outer_grad * scales * normal) / SIZE)) * factor
            result = inner_grad if NORM_FIRST else inner_grad * gate
            if gate_grads is not None:
                gate_grad = grad * normal * scales if NORM_FIRST else inner_grad * value
                tl.store(gate_grads + row * D + channels, gate_grad * _silu_slope(opener), inside)
        if outputs is not None:
            tl.store(outputs + row * D + channels, result, inside)
    if shares is not None:
        tl.store(shares + first * D + channels, share, inside)


def normalise(
    x: Tensor,
    z: Tensor,
    weight: Tensor,
    eps: float,
    size: int,
    norm_first: bool,
    *,
    outputs: Tensor | None,
    grad: Tensor | None = None,
    gate_grads: Tensor | None = None,
    sums: bool = False,
) -> Any:
    """Fill `outputs` with the result or, given its `grad`, with the gradient of `x`.

    With `sums`, returns shares (any, d) of the weight's gradient.
    """
    (batch, length, channels), dtype = x.shape, checks.working_dtype(x, z, weight)
    tile, groups, rows = next_power_of_two(size), channels // size, batch * length
    warps = min(max(tile // 256, 1), 16)
    programs = min(rows, max(WARPS_A_PROCESSOR * gpu.card(x).processors // (warps * groups), 1)) if sums else rows
    shares = x.new_empty((programs, channels), dtype=dtype) if sums else None
    gpu.launch(
        _normalise_kernel,
        (programs * groups,),
        *(*map(strided, (x, z, weight, grad)), outputs, gate_grads, shares, eps, rows, length),
        **{"D": channels, "SIZE": size, "NORM_FIRST": norm_first, "REAL": gpu.DTYPES[dtype], "TILE": tile},
        num_warps=warps,
    )
    return shares
