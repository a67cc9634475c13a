"""The recurrent time loop on the GPU: one launch each way.

Programs on the grid's first axis take different rows and never meet. Those on its second share rows and split
the neurons; they are all resident (the launch is cooperative) and wait for each other once a step.
"""

# mypy: disable-error-code="assignment"
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ranvier.runtime import gpu
from ranvier.runtime.strides import ceil_div, next_power_of_two
from ranvier.spiking.engine.tiles import repeat, select


@triton.jit
def _arrive(counters):
    tl.debug_barrier()
    if tl.num_programs(1) > 1:
        tl.atomic_add(counters + tl.program_id(0) * 32, 1, sem="release")


@triton.jit
def _wait(counters, rounds):
    """Returns once every program that shares these rows has arrived `rounds` times."""
    if tl.num_programs(1) > 1:
        arrivals = tl.atomic_add(counters + tl.program_id(0) * 32, 0, sem="acquire")
        while arrivals < rounds * tl.num_programs(1):
            arrivals = tl.atomic_add(counters + tl.program_id(0) * 32, 0, sem="acquire")
        tl.debug_barrier()


@triton.jit
def _product(left, row_inside, matrix, column, neurons, total, DEPTH: tl.constexpr, PRECISION: tl.constexpr):
    """`total` plus the rows that start at the pointers `left`, times some columns of `matrix`."""
    for first in range(0, neurons, DEPTH):
        k = first + tl.arange(0, DEPTH)
        rows = tl.load(left + k[None, :], row_inside & (k < neurons)[None, :], 0.0)
        weights = tl.load(
            matrix + k[:, None].to(tl.int64) * neurons + column, (k < neurons)[:, None] & (column < neurons), 0.0
        )
        total = tl.dot(rows.to(total.dtype), weights, total, input_precision=PRECISION, out_dtype=total.dtype)
    return total


@triton.jit
def _load_planes(pointers, plane, inside, COUNT: tl.constexpr):
    tiles = ()
    for i in tl.static_range(COUNT):
        tiles += (tl.load(pointers + i * plane, inside),)
    return tiles


@triton.jit
def _store_planes(pointers, plane, inside, tiles):
    for i in tl.static_range(len(tiles)):
        tl.store(pointers + i * plane, tiles[i], inside)


@triton.jit
def _load_step(sequences, strides, t, row, column, inside, zero):
    tiles = ()
    for i in tl.static_range(len(sequences)):
        offsets = t * strides[i][0] + row * strides[i][1] + column.to(tl.int64) * strides[i][2]
        tiles += (tl.load(sequences[i] + offsets, inside).to(zero.dtype),)
    return tiles


@triton.jit(do_not_specialize=["steps", "rows", "slots"])
def _forward_kernel(
    inputs, parameters, matrix, opening, lengths, outputs, trail, drive, counters,
    input_strides, time_stride, row_stride, steps, rows, neurons, slots,
    STEP: tl.constexpr, STATES: tl.constexpr, PARAMETERS: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    plane = rows.to(tl.int64) * neurons
    zero = tl.zeros((ROWS, COLUMNS), trail.dtype.element_ty)
    if lengths is not None:
        end = tl.load(lengths + row, row < rows)
    for step in range(steps):
        t = tl.cast(step, tl.int64)
        for tile in range(tl.program_id(1), tl.cdiv(neurons, COLUMNS), tl.num_programs(1)):
            column = (tile * COLUMNS + tl.arange(0, COLUMNS))[None, :]
            inside, cell = (row < rows) & (column < neurons), row * neurons + column
            # These loads are in flight during the wait.
            x = _load_step(inputs, input_strides, t, row, column, inside, zero)
            state = _load_planes(trail + step % slots * STATES * plane + cell, plane, inside, STATES)
            values = _load_planes(parameters + cell, plane, inside, PARAMETERS)
            feedback = tl.load(opening + cell, inside & (step == 0), 0.0)
            if tile == tl.program_id(1):
                _wait(counters, t)
            spikes = outputs[0] + (t - 1) * time_stride + row * row_stride
            feedback += _product(spikes, (row < rows) & (step > 0), matrix, column, neurons, zero, DEPTH, PRECISION)
            driven = (x[0] + feedback,) + x[1:]
            results, after = STEP(driven, state, values, zero)
            if lengths is not None:
                results, after = select(t < end, results, repeat(zero, len(results))), select(t < end, after, state)
            for i in tl.static_range(len(outputs)):
                tl.store(outputs[i] + t * time_stride + row * row_stride + column, results[i], inside)
            _store_planes(trail + (step + 1) % slots * STATES * plane + cell, plane, inside, after)
            if drive is not None:
                tl.store(drive + t * plane + cell, driven[0], inside)
        _arrive(counters)


@triton.jit(do_not_specialize=["steps", "rows"])
def _backward_kernel(
    inputs, parameters, matrix, lengths, trail, output_grads, carried, drive_grad, sums, counters,
    input_strides, grad_strides, time_stride, row_stride, steps, rows, neurons,
    STEP_BACK: tl.constexpr, STATES: tl.constexpr, PARAMETERS: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    plane = rows.to(tl.int64) * neurons
    zero = tl.zeros((ROWS, COLUMNS), trail.dtype.element_ty)
    if lengths is not None:
        end = tl.load(lengths + row, row < rows)
    for done in range(steps):
        t = tl.cast(steps - 1 - done, tl.int64)
        for tile in range(tl.program_id(1), tl.cdiv(neurons, COLUMNS), tl.num_programs(1)):
            column = (tile * COLUMNS + tl.arange(0, COLUMNS))[None, :]
            inside, cell = (row < rows) & (column < neurons), row * neurons + column
            x = _load_step(inputs, input_strides, t, row, column, inside, zero)
            dy = _load_step(output_grads, grad_strides, t, row, column, inside, zero)
            state = _load_planes(trail + t * STATES * plane + cell, plane, inside, STATES)
            later = _load_planes(carried + (t + 1) % 2 * STATES * plane + cell, plane, inside, STATES)
            values = _load_planes(parameters + cell, plane, inside, PARAMETERS)
            totals = ()
            for i in tl.static_range(len(sums)):
                totals += (tl.load(sums[i] + cell, inside),)
            if tile == tl.program_id(1):
                _wait(counters, tl.cast(done, tl.int64))
            ahead = drive_grad + (t + 1) * time_stride + row * row_stride
            feedback = _product(ahead, (row < rows) & (done > 0), matrix, column, neurons, zero, DEPTH, PRECISION)
            dx, earlier, terms = STEP_BACK(x, state, values, (dy[0] + feedback,) + dy[1:], later, zero)
            if lengths is not None:
                dx, earlier = select(t < end, dx, (zero,)), select(t < end, earlier, later)
                terms = select(t < end, terms, repeat(zero, len(terms)))
            tl.store(drive_grad + t * time_stride + row * row_stride + column, dx[0], inside)
            _store_planes(carried + t % 2 * STATES * plane + cell, plane, inside, earlier)
            for i in tl.static_range(len(sums)):
                tl.store(sums[i] + cell, totals[i] + terms[i], inside)
        _arrive(counters)


class Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def _tiles(rows: int, neurons: int, dtype: torch.dtype, card: gpu.Card) -> Tiles:
    depth = max(16, next_power_of_two(neurons))
    if rows * neurons > 1024 * card.processors and dtype == torch.float32:
        return Tiles(32, 64, min(depth, 32), 8, 3)
    if neurons > 512 and dtype == torch.float32:
        return Tiles(16, 32, 64, 4, 4)
    return Tiles(16, 16, min(depth, 512 // dtype.itemsize), 8, 2)


def _plan(parameters: Tensor, trail: Tensor) -> tuple[tuple[int, int], Tensor, dict[str, Any]]:
    """The grid, a counter for each group of rows (on a cache line of its own), and the kernels' constants."""
    card, (_, states, rows, neurons) = gpu.card(trail), trail.shape
    tiles = _tiles(rows, neurons, trail.dtype, card)
    groups = ceil_div(rows, tiles.rows)
    # The interpreter runs programs one after another, so they could not wait for each other.
    sharing = 1 if gpu.INTERPRETED else max(1, min(ceil_div(neurons, tiles.columns), card.processors // groups))
    precision = "ieee" if trail.dtype == torch.float64 else gpu.dot_precision()
    constants = {
        "STATES": states,
        "PARAMETERS": len(parameters),
        "PRECISION": precision,
        "ROWS": tiles.rows,
        "COLUMNS": tiles.columns,
        "DEPTH": tiles.depth,
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
        "launch_cooperative_grid": groups <= card.processors,
        # Unfused arithmetic lets backward recompute the very spikes that forward gave.
        "enable_fp_fusion": False,
    }
    return (groups, sharing), trail.new_zeros(32 * groups if sharing > 1 else 1, dtype=torch.int64), constants


def forward(
    step: Any,
    inputs: tuple[Tensor, ...],
    parameters: Tensor,
    matrix: Tensor,
    opening: Tensor,
    lengths: Tensor | None,
    outputs: tuple[Tensor, ...],
    trail: Tensor,
    drive: Tensor | None,
) -> None:
    grid, counters, constants = _plan(parameters, trail)
    gpu.launch(
        _forward_kernel,
        grid,
        *(inputs, parameters, matrix.contiguous(), opening, lengths, outputs, trail, drive, counters),
        *(tuple(x.stride() for x in inputs), *outputs[0].stride()[:2], *inputs[0].shape, len(trail)),
        STEP=gpu.lower(step, DIVIDE=gpu.divide),
        **constants,
    )


def backward(
    step_back: Any,
    inputs: tuple[Tensor, ...],
    parameters: Tensor,
    matrix: Tensor,
    lengths: Tensor | None,
    trail: Tensor,
    output_grads: tuple[Tensor, ...],
    carried: Tensor,
    drive_grad: Tensor,
    sums: tuple[Tensor, ...],
) -> None:
    grid, counters, constants = _plan(parameters, trail)
    strides = (tuple(x.stride() for x in group) for group in (inputs, output_grads))
    gpu.launch(
        _backward_kernel,
        grid,
        *(inputs, parameters, matrix.contiguous(), lengths, trail, output_grads, carried, drive_grad, sums, counters),
        *(*strides, *drive_grad.stride()[:2], *drive_grad.shape),
        STEP_BACK=gpu.lower(step_back, DIVIDE=gpu.divide),
        **constants,
    )


def weight_product(grads: Tensor, spikes: Tensor, out: Tensor) -> None:
    torch.mm(grads.T, spikes.to(out.dtype), out=out)
