"""The logit add and its transpose on a CPU. A task is one query; grids are padded in front to three axes."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ranvier.attention.cpu.blocks import accumulate, fill, matrix_of, vectors, write_rows
from ranvier.attention.cpu.launch import strided
from ranvier.attention.positions import HIDDEN, Setting
from ranvier.runtime import checks, control, cpu
from ranvier.runtime.maths import staged, xp

#: Set by each launch.
AXES, MASKED = 3, False


def _locate(task, heads, q_grid):
    """The task's batch item, head and query, and on each axis the column of the term for key coordinate 0."""
    queries = q_grid[0] * q_grid[1] * q_grid[2]
    group, query = task // queries, task % queries
    rest = queries - 1 - query
    return (
        group // heads,
        group % heads,
        query,
        (rest // q_grid[2] // q_grid[1], rest // q_grid[2] % q_grid[1], rest % q_grid[2]),
    )


@staged
def add_kernel(task, logits, plane_terms, row_terms, column_terms, hidden, out, heads, q_grid, k_grid):
    batch, head, query, shifts = _locate(task, heads, q_grid)
    source, _, step = matrix_of(logits, batch, head, query, 0)
    by_plane, _, plane_step = matrix_of(plane_terms, batch, head, query, shifts[0])
    by_row, _, row_step = matrix_of(row_terms, batch, head, query, shifts[1])
    by_column, _, column_step = matrix_of(column_terms, batch, head, query, shifts[2])
    mask, _, mask_step = matrix_of(hidden, batch, head, query, 0)
    target = out + task * k_grid[0] * k_grid[1] * k_grid[2]
    for plane in control.loop(0, k_grid[0]):
        for row in control.loop(0, k_grid[1]):
            outer = xp.full(0.0)
            if AXES > 2:
                outer += by_plane[plane * plane_step]
            if AXES > 1:
                outer += by_row[row * row_step]
            for column in vectors(k_grid[2]):
                key, count = (plane * k_grid[1] + row) * k_grid[2] + column, k_grid[2] - column
                total = xp.load(source + key * step, count, step) + outer
                total += xp.load(by_column + column * column_step, count, column_step)
                if MASKED:
                    total = xp.where(xp.load(mask + key * mask_step, count, mask_step), total + HIDDEN, total)
                xp.store(target + key, total, count)


@staged
def sums_kernel(task, grad, targets, lengths, heads, q_grid, k_grid, sums, room):
    """`sums` holds a whole row of each axis's terms, `room` apart. An axis of length 0 is not wanted."""
    batch, head, query, shifts = _locate(task, heads, q_grid)
    source, _, step = matrix_of(grad, batch, head, query, 0)
    fill(sums, 3 * room)
    by_plane, by_row, by_column = sums + shifts[0], sums + (room + shifts[1]), sums + (2 * room + shifts[2])
    for plane in control.loop(0, k_grid[0]):
        for row in control.loop(0, k_grid[1]):
            total = control.Cell(xp.full(0.0))
            for column in vectors(k_grid[2]):
                key = (plane * k_grid[1] + row) * k_grid[2] + column
                values = xp.load(source + key * step, k_grid[2] - column, step)
                accumulate(by_column + column, values)
                total.value += values
            by_row[row] += xp.sum(total.value)
            by_plane[plane] += xp.sum(total.value)
    for axis, (target, length) in enumerate(zip(targets, lengths, strict=True)):
        write_rows((target + task * length, 0), sums + axis * room, 1, length)


def _launch(kernel: Any, scores: Tensor, setting: Setting, before: Any, after: Any, **constants: Any) -> None:
    grids = [(1, 1, *grid)[-3:] for grid in (setting.q_grid, setting.k_grid)]
    cpu.launch(
        kernel,
        math.prod(scores.shape[:-1]),
        *(strided(scores), *before, scores.shape[-3], *grids, *after),
        dtype=checks.working_dtype(scores),
        parallel=scores.numel() >= cpu.PARALLEL_WORK,
        **constants,
    )


def add_terms(logits: Tensor, terms: Sequence[Tensor], hidden: Tensor | None, setting: Setting, out: Tensor) -> None:
    tensors = *(terms[0], terms[0], *terms)[-3:], logits if hidden is None else hidden
    _launch(add_kernel, logits, setting, (*map(strided, tensors), out), (), AXES=len(terms), MASKED=hidden is not None)


def sum_terms(grad: Tensor, sums: Sequence[Tensor | None], setting: Setting) -> None:
    sums = (None, None, *sums)[-3:]
    lengths = tuple([0 if target is None else target.shape[-1] for target in sums])
    room = (max(setting.q_grid) + max(setting.k_grid)) // cpu.LANES * cpu.LANES + 2 * cpu.LANES
    targets = tuple([grad if target is None else target for target in sums])
    scratch = cpu.Scratch(3 * room, checks.working_dtype(grad))
    _launch(sums_kernel, grad, setting, (targets, lengths), (scratch, room))
