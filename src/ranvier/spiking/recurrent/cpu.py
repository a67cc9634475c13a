"""The recurrent time loop on the CPU.

A task takes some rows through every step. The product with the weights is summed in registers, four rows by four
vectors at a time, and the step is applied before it leaves the first-level cache.
"""

from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import cpu
from ranvier.runtime.maths import staged, xp
from ranvier.runtime.strides import ceil_div
from ranvier.spiking.engine.runs import divide

# Set by each launch.
STEP: Any = None
STATES = PARAMETERS = 0

ROWS, VECTORS = 4, 4
PANEL = VECTORS * cpu.LANES
_MOST_ROWS = 32


@staged
def _zeros():
    return [xp.full(0.0) for _ in range(ROWS * VECTORS)]


@staged
def _add_outer_product(sums, left, width, weights):
    right = [xp.load(weights + j * xp.LANES) for j in range(VECTORS)]
    return [xp.fma(left[i * width], right[j], sums[i * VECTORS + j]) for i in range(ROWS) for j in range(VECTORS)]


@staged
def _spill(sums, products):
    for index, vector in enumerate(sums):
        xp.store(products + index * xp.LANES, vector)


def _multiply(left, width, neurons, panel, products):
    sums = _zeros()
    for k in range(neurons):
        sums = _add_outer_product(sums, left + k, width, panel + k * PANEL)
    _spill(sums, products)


@staged
def _at(sequence, t, row, column):
    pointer, (time_stride, row_stride, stride) = sequence
    return pointer + (t * time_stride + row * row_stride + column * stride)


@staged
def _read_step(sequences, t, row, column, count):
    return [xp.load(_at(sequence, t, row, column), count, sequence[1][2]) for sequence in sequences]


@staged
def _read_planes(pointer, plane, planes, count):
    return [xp.load(pointer + index * plane, count) for index in range(planes)]


@staged
def _write_planes(pointer, plane, vectors, count):
    for index, vector in enumerate(vectors):
        xp.store(pointer + index * plane, vector, count)


@staged
def _while_active(lengths, t, row, vectors, others=None):
    if lengths is None:
        return vectors
    active = lengths[row] > t
    return [xp.where(active, new, old) for new, old in zip(vectors, others or [0.0] * len(vectors), strict=True)]


@staged
def _advance(operands, t, row, column, rows, neurons, feedback):
    inputs, parameters, opening, lengths, outputs, trail, slots, drive = operands
    plane, cell, count = rows * neurons, row * neurons + column, neurons - column
    x = _read_step(inputs, t, row, column, count)
    x[0] = x[0] + xp.where(t == 0, xp.load(opening + cell, xp.where(t == 0, count, 0)), feedback)
    state = _read_planes(trail + (t % slots * STATES * plane + cell), plane, STATES, count)
    results, after = STEP(x, state, _read_planes(parameters + cell, plane, PARAMETERS, count), xp.full(0.0))
    results = _while_active(lengths, t, row, results)
    for output, result in zip(outputs, results, strict=True):
        xp.store(_at(output, t, row, column), result, count)
    after = _while_active(lengths, t, row, after, state)
    _write_planes(trail + ((t + 1) % slots * STATES * plane + cell), plane, after, count)
    if drive is not None:
        xp.store(drive + (t * plane + cell), x[0], count)
    return results[0]


@staged
def _retreat(operands, t, row, column, rows, neurons, feedback):
    inputs, parameters, lengths, trail, output_grads, carried, drive_grad, sums = operands
    plane, cell, count = rows * neurons, row * neurons + column, neurons - column
    x, dy = _read_step(inputs, t, row, column, count), _read_step(output_grads, t, row, column, count)
    state = _read_planes(trail + (t * STATES * plane + cell), plane, STATES, count)
    later = _read_planes(carried + ((t + 1) % 2 * STATES * plane + cell), plane, STATES, count)
    values = _read_planes(parameters + cell, plane, PARAMETERS, count)
    dx, earlier, terms = STEP(x, state, values, [dy[0] + feedback, *dy[1:]], later, xp.full(0.0))
    (dx,) = _while_active(lengths, t, row, dx)
    xp.store(_at(drive_grad, t, row, column), dx, count)
    _write_planes(
        carried + (t % 2 * STATES * plane + cell), plane, _while_active(lengths, t, row, earlier, later), count
    )
    for total, term in zip(sums, _while_active(lengths, t, row, terms), strict=True):
        xp.store(total + cell, xp.load(total + cell, count) + term, count)
    return dx


BACKWARD = False
VISIT: Any = None


def _kernel(task, steps, rows, neurons, share, width, panels, operands, scratch):
    """`fed` holds what this step's product reads, and `feeding` what the next one will."""
    first = task * share
    own = min(share, rows - first)
    products, fed, feeding = scratch, scratch + ROWS * PANEL, scratch + (ROWS * PANEL + share * width)
    for offset in range(0, 2 * share * width, xp.LANES):
        xp.store(fed + offset, xp.full(0.0))
    for done in range(steps):
        t = steps - 1 - done if BACKWARD else done
        for start in range(0, neurons, PANEL):
            for group in range(0, own, ROWS):
                _multiply(fed + group * width, width, neurons, panels + start * neurons, products)
                for row in range(group, min(group + ROWS, own)):
                    for column in range(start, min(start + PANEL, neurons), xp.LANES):
                        feedback = xp.load(products + ((row - group) * PANEL + column - start))
                        result = VISIT(operands, t, first + row, column, rows, neurons, feedback)
                        xp.store(feeding + (row * width + column), result)
        fed, feeding = feeding, fed


def _launch(step: Any, matrix: Tensor, shape: torch.Size, operands: tuple[Any, ...], **constants: Any) -> None:
    steps, rows, neurons = shape
    padded = ceil_div(neurons, PANEL) * PANEL
    panels = torch.nn.functional.pad(matrix, (0, padded - neurons)).unflatten(1, (-1, PANEL)).transpose(0, 1)
    parallel = steps * rows * neurons >= cpu.PARALLEL_WORK
    threads = cpu.thread_count() if parallel else 1
    tasks = threads * ceil_div(rows, threads * _MOST_ROWS)
    share = ROWS * ceil_div(rows, tasks * ROWS)
    width = padded + cpu.LANES  # rows a power of two apart would share cache sets
    cpu.launch(
        _kernel,
        ceil_div(rows, share),
        *(steps, rows, neurons, share, width, panels.contiguous(), operands),
        cpu.Scratch(ROWS * PANEL + 2 * share * width, matrix.dtype),
        dtype=matrix.dtype,
        parallel=parallel,
        contract=False,
        STEP=step,
        DIVIDE=divide,
        **constants,
    )


def _strided(sequences: tuple[Tensor, ...]) -> tuple[Any, ...]:
    return tuple((sequence, sequence.stride()) for sequence in sequences)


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
    operands = (_strided(inputs), parameters, opening, lengths, _strided(outputs), trail, len(trail), drive)
    _launch(step, matrix, inputs[0].shape, operands, VISIT=_advance, STATES=trail.shape[1], PARAMETERS=len(parameters))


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
    operands = (
        _strided(inputs),
        parameters,
        lengths,
        trail,
        _strided(output_grads),
        carried,
        *_strided((drive_grad,)),
        sums,
    )
    counts = {"STATES": trail.shape[1], "PARAMETERS": len(parameters)}
    _launch(step_back, matrix, drive_grad.shape, operands, VISIT=_retreat, BACKWARD=True, **counts)
