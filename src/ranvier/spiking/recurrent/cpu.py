"""The recurrent time loop on the CPU.

A task takes some rows through every step. The product with the weights is summed in registers, a panel of columns
at a time, and the step is applied before it leaves the first-level cache. Forward reads only the weights of the
neurons that fired, unless many did.
"""

from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import control, cpu
from ranvier.runtime.maths import divide, staged, xp
from ranvier.runtime.strides import ceil_div
from ranvier.spiking.recurrent.products import (
    DENSE_ABOVE,
    PANEL,
    ROWS,
    list_nonzero,
    multiply,
    multiply_listed,
    weight_product,
)

__all__ = ["backward", "forward", "weight_product"]

# Set by each launch.
STEP: Any = None
VISIT: Any = None
BACKWARD, STATES, PARAMETERS = False, 0, 0

_MOST_ROWS = 32


def _at(sequence, t, row, column):
    pointer, (time_stride, row_stride, stride) = sequence
    return pointer + (t * time_stride + row * row_stride + column * stride)


def _read_step(sequences, t, row, column, count):
    return [xp.load(_at(sequence, t, row, column), count, sequence[1][2]) for sequence in sequences]


def _read_planes(pointer, plane, planes, count):
    return [xp.load(pointer + index * plane, count) for index in range(planes)]


def _write_planes(pointer, plane, vectors, count):
    for index, vector in enumerate(vectors):
        xp.store(pointer + index * plane, vector, count)


def _while_active(lengths, t, row, vectors, others=None):
    if lengths is None:
        return vectors
    active = lengths[row] > t
    return [xp.where(active, new, old) for new, old in zip(vectors, others or [0.0] * len(vectors), strict=True)]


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


@staged
def _kernel(task, steps, rows, neurons, share, width, panels, most_listed, operands, scratch, lists):
    """`fed` holds what this step's product reads, and `feeding` what the next one will."""
    first = task * share
    own = xp.minimum(share, rows - first)
    products, halves = scratch, scratch + ROWS * PANEL
    for offset in control.loop(0, 2 * share * width, xp.LANES):
        xp.store(halves + offset, xp.full(0.0))
    for done in control.loop(0, steps):
        t = steps - 1 - done if BACKWARD else done
        fed, feeding = (halves + turn % 2 * share * width for turn in (done, done + 1))
        listed = control.Cell(0)
        if not BACKWARD:
            for row in control.loop(0, own):
                listed.value += list_nonzero(fed + row * width, neurons, lists + row * width)
        dense = BACKWARD or listed.value > own * most_listed
        for start in control.loop(0, neurons, PANEL):
            panel = panels + start * neurons
            for group in control.loop(0, own, ROWS):
                with control.when(dense):
                    multiply(fed + group * width, width, neurons, panel, products)
                for row in control.loop(group, xp.minimum(group + ROWS, own)):
                    product = products + (row - group) * PANEL
                    with control.when(not BACKWARD and ~dense):
                        for j, vector in enumerate(multiply_listed(fed + row * width, 1, lists + row * width, panel)):
                            xp.store(product + j * xp.LANES, vector)
                    for column in control.loop(start, xp.minimum(start + PANEL, neurons), xp.LANES):
                        feedback = xp.load(product + (column - start))
                        result = VISIT(operands, t, first + row, column, rows, neurons, feedback)
                        xp.store(feeding + (row * width + column), result)


def _launch(step: Any, matrix: Tensor, shape: torch.Size, operands: tuple[Any, ...], **constants: Any) -> None:
    steps, rows, neurons = shape
    padded = ceil_div(neurons, PANEL) * PANEL
    panels = torch.nn.functional.pad(matrix, (0, padded - neurons)).unflatten(1, (-1, PANEL)).transpose(0, 1)
    parallel = steps * rows * neurons >= cpu.PARALLEL_WORK
    threads = cpu.thread_count() if parallel else 1
    tasks = threads * ceil_div(rows, threads * _MOST_ROWS)
    share = ROWS * ceil_div(rows, tasks * ROWS)
    width = padded + cpu.LANES  # rows a power of two apart would share cache sets
    # A NaN among the weights must show even where no spike reads it.
    most_listed = int(DENSE_ABOVE * neurons) if panels.sum().isfinite() else -1
    cpu.launch(
        _kernel,
        ceil_div(rows, share),
        *(steps, rows, neurons, share, width, panels.contiguous(), most_listed, operands),
        cpu.Scratch(ROWS * PANEL + 2 * share * width, matrix.dtype),
        cpu.Scratch(share * width, torch.int32),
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
