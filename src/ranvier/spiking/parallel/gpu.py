"""Parallel spiking neurons on the GPU.

A tile's rows are steps. A product needs 16 rows, so where there are fewer steps a tile stacks several groups of
neurons, and the weights repeat along the diagonal.
"""

# mypy: disable-error-code="assignment"
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ranvier.runtime import gpu
from ranvier.runtime.strides import ceil_div, next_power_of_two
from ranvier.spiking.engine.gpu import describe_layouts, exact_floats
from ranvier.spiking.engine.space import Space
from ranvier.spiking.engine.tiles import offsets


@triton.jit
def _operands(values, weight, bias, zero, STEPS: tl.constexpr, PADDED: tl.constexpr):
    """The step's parameters, the block-diagonal weights, and the bias moved to a threshold of 1."""
    row = tl.arange(0, zero.shape[0])
    t, group = row % PADDED, row // PADDED
    present = (t < STEPS)[:, None] & (t < STEPS)[None, :] & (group[:, None] == group[None, :])
    parameters = ()
    for i in tl.static_range(len(values)):
        parameters += (zero + (tl.load(values[i]) if zero.dtype == tl.float64 else values[i]),)
    matrix = tl.load(weight + t[:, None] * STEPS + t[None, :], present, 0.0)
    return parameters, matrix, tl.load(bias + t, t < STEPS, 0.0)[:, None] + 1.0


@triton.jit
def _cells(tile, neurons, zero, STEPS: tl.constexpr, PADDED: tl.constexpr):
    row = tl.arange(0, zero.shape[0]).to(tile.dtype)[:, None]
    neuron = (tile * (zero.shape[0] // PADDED) + row // PADDED) * zero.shape[1] + tl.arange(0, zero.shape[1])[None, :]
    return row % PADDED, neuron, (row % PADDED < STEPS) & (neuron < neurons)


@triton.jit
def _at(tensor, layout, t, neuron):
    return tensor + (t * layout[0] + offsets(layout, neuron))


@triton.jit
def _forward_kernel(
    values, x, weight, bias, spikes, layouts, neurons,
    STEP: tl.constexpr, INDEX: tl.constexpr, PRECISION: tl.constexpr,
    STEPS: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    zero = tl.zeros((ROWS, BLOCK), weight.dtype.element_ty)
    parameters, matrix, shift = _operands(values, weight, bias, zero, STEPS, PADDED)
    t, neuron, inside = _cells(tl.program_id(0).to(INDEX), neurons, zero, STEPS, PADDED)
    inputs = tl.load(_at(x, layouts[0], t, neuron), inside, 0.0).to(zero.dtype)
    h = tl.dot(matrix, inputs, input_precision=PRECISION, out_dtype=zero.dtype) + shift
    tl.store(_at(spikes, layouts[1], t, neuron), STEP((h,), (), parameters, zero)[0][0], inside)


@triton.jit(do_not_specialize=["tiles"])
def _backward_kernel(
    values, x, weight, bias, grad, x_grad, partial, layouts, neurons, tiles,
    STEP_BACK: tl.constexpr, INDEX: tl.constexpr, PRECISION: tl.constexpr,
    STEPS: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    zero = tl.zeros((ROWS, BLOCK), weight.dtype.element_ty)
    parameters, matrix, shift = _operands(values, weight, bias, zero, STEPS, PADDED)
    weight_sums, bias_sums = tl.zeros((ROWS, ROWS), zero.dtype), tl.zeros((ROWS, BLOCK), zero.dtype)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        t, neuron, inside = _cells(tl.cast(tile, INDEX), neurons, zero, STEPS, PADDED)
        inputs = tl.load(_at(x, layouts[0], t, neuron), inside, 0.0).to(zero.dtype)
        incoming = tl.load(_at(grad, layouts[1], t, neuron), inside, 0.0).to(zero.dtype)
        h = tl.dot(matrix, inputs, input_precision=PRECISION, out_dtype=zero.dtype) + shift
        dh = STEP_BACK((h,), (), parameters, (incoming,), (), zero)[0][0]
        if x_grad is not None:
            dx = tl.dot(tl.trans(matrix), dh, input_precision=PRECISION, out_dtype=zero.dtype)
            tl.store(_at(x_grad, layouts[2], t, neuron), dx, inside)
        if partial is not None:
            weight_sums = tl.dot(dh, tl.trans(inputs), weight_sums, input_precision=PRECISION, out_dtype=zero.dtype)
            bias_sums += dh
    if partial is not None:
        row = tl.arange(0, ROWS)
        step, group = row % PADDED, row // PADDED
        own = partial + ((tl.program_id(0) * (ROWS // PADDED) + group) * STEPS + step) * (STEPS + 1)
        present = (step < STEPS)[:, None] & (step < STEPS)[None, :] & (group[:, None] == group[None, :])
        tl.store(own[:, None] + step[None, :], weight_sums, present)
        tl.store(own + STEPS, tl.sum(bias_sums, 1), step < STEPS)


def _constants(space: Space, weight: Tensor, backward: bool) -> tuple[int, dict[str, Any]]:
    """The number of tiles, and the kernels' constants."""
    padded = next_power_of_two(space.steps)
    rows, block = max(16, padded), 32 if backward else 64
    precision = gpu.dot_precision() if weight.dtype == torch.float32 else "ieee"
    if precision == "ieee" and weight.dtype == torch.float32 and gpu.card(weight).vendor == "cuda":
        precision = "tf32x3"  # as exact as float32, on the matrix units
    constants = {"STEPS": space.steps, "PADDED": padded, "ROWS": rows, "BLOCK": block, "PRECISION": precision}
    options = {"num_warps": rows // 16 if backward else 2, "num_stages": 3}
    return ceil_div(space.neurons, rows // padded * block), constants | options


def forward(
    step: Any, space: Space, values: tuple[float, ...], x: Tensor, weight: Tensor, bias: Tensor, spikes: Tensor
) -> None:
    (layouts,), index = describe_layouts(space, ((x, spikes),))
    tiles, constants = _constants(space, weight, False)
    gpu.launch(
        _forward_kernel,
        (tiles,),
        *(exact_floats(values, x, weight.dtype), x, weight, bias, spikes, layouts, space.neurons),
        STEP=gpu.lower(step, DIVIDE=gpu.divide),
        INDEX=index,
        **constants,
    )


def backward(
    step_back: Any,
    space: Space,
    values: tuple[float, ...],
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    grad: Tensor,
    x_grad: Tensor | None,
    wants_weights: bool,
) -> Tensor | None:
    """Fills `x_grad`, and returns partial sums (parts, steps, steps + 1)."""
    (layouts,), index = describe_layouts(space, ((x, grad, x if x_grad is None else x_grad),))
    tiles, constants = _constants(space, weight, True)
    programs = min(tiles, 16 // constants["num_warps"] * gpu.card(x).processors)
    parts = programs * constants["ROWS"] // constants["PADDED"]
    partial = weight.new_empty(parts, space.steps, space.steps + 1) if wants_weights else None
    gpu.launch(
        _backward_kernel,
        (programs,),
        *(exact_floats(values, x, weight.dtype), x, weight, bias, grad, x_grad, partial, layouts, space.neurons, tiles),
        STEP_BACK=gpu.lower(step_back, DIVIDE=gpu.divide),
        INDEX=index,
        **constants,
    )
    return partial
