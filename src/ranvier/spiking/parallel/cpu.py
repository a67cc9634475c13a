"""Parallel spiking neurons on the CPU. A task copies a panel of its neurons' steps to scratch, and multiplies there."""

from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import control, cpu
from ranvier.runtime.maths import staged, xp
from ranvier.runtime.strides import ceil_div
from ranvier.spiking.engine.runs import Runs, fetch, flush, locate, look_ahead, read, seek, windows, write
from ranvier.spiking.engine.space import Space
from ranvier.spiking.recurrent.products import PANEL, ROWS, VECTORS, multiply

# Set by each launch.
STEP: Any = None


def _cells(steps, start, count):
    """Yields each step and lane of the panel that begins at `start`, with its offset in a panel."""
    for t in control.loop(0, steps):
        for lane in control.loop(start, xp.minimum(count, start + PANEL), xp.LANES):
            yield t, lane, t * PANEL + lane - start


def _times(matrix, steps, panel, products):
    for row in control.loop(0, steps, ROWS):
        multiply(matrix + row * steps, steps, steps, panel, products + row * PANEL)


def _potentials(xs, weight, steps, start, count, inputs, products):
    for t, lane, cell in _cells(steps, start, count):
        look_ahead(xs, t, lane + PANEL)
        xp.store(inputs + cell, read(xs, t, lane, count)[0])
    _times(weight, steps, inputs, products)


def _clear(pointer, size):
    for offset in control.loop(0, size, xp.LANES):
        xp.store(pointer + offset, xp.full(0.0))


@staged
def _forward_kernel(task, extent, steps, x, spikes, extra, scratch):
    values, weight, bias, size = extra
    place, _, count = locate(task, extent)
    xs, spikes = fetch(seek(x, place), 0, steps, count), seek(spikes, place)
    _clear(scratch, size)
    for start in control.loop(0, count, PANEL):
        _potentials(xs, weight, steps, start, count, scratch, scratch + size)
        for t, lane, cell in _cells(steps, start, count):
            h = xp.load(scratch + size + cell) + (bias[t] + 1.0)
            look_ahead(spikes, t, lane + PANEL)
            write(windows(spikes, 0), STEP([h], (), read(values, 0, 0, 0), xp.full(0.0))[0], t, lane, count)
    flush(spikes, 0, steps, count)


def _add_products(sums, slopes, inputs, steps):
    """The row of `inputs` after its last step holds ones, whose products are the bias's gradient."""
    for t in control.loop(0, steps):
        row = [xp.load(slopes + (t * PANEL + j * xp.LANES)) for j in range(VECTORS)]
        for k in control.loop(0, steps + 1):
            total = xp.load(sums + (t * (steps + 1) + k) * xp.LANES)
            for j, vector in enumerate(row):
                total = xp.fma(vector, xp.load(inputs + (k * PANEL + j * xp.LANES)), total)
            xp.store(sums + (t * (steps + 1) + k) * xp.LANES, total)


@staged
def _backward_kernel(task, extent, steps, x, grad, x_grad, extra, scratch):
    values, weight, bias, size, transposed, partial = extra
    place, _, count = locate(task, extent)
    xs, dys = (fetch(seek(sequence, place), 0, steps, count) for sequence in (x, grad))
    inputs, products, slopes, sums = (scratch + part * size for part in range(4))
    x_grad, entries = seek(x_grad, place), steps * (steps + 1)
    _clear(sums, entries * xp.LANES)
    for j in range(VECTORS):
        xp.store(inputs + (steps * PANEL + j * xp.LANES), xp.full(1.0))
    for start in control.loop(0, count, PANEL):
        for panel in (inputs, slopes):
            _clear(panel, xp.where(count - start < PANEL, steps * PANEL, 0))
        _potentials(xs, weight, steps, start, count, inputs, products)
        for t, lane, cell in _cells(steps, start, count):
            h = xp.load(products + cell) + (bias[t] + 1.0)
            look_ahead(dys + x_grad, t, lane + PANEL)
            (slope,), _, _ = STEP([h], (), read(values, 0, 0, 0), read(dys, t, lane, count), (), xp.full(0.0))
            xp.store(slopes + cell, xp.where(xp.arange() < count - lane, slope, 0.0))
        if x_grad:
            _times(transposed, steps, slopes, products)
            for t, lane, cell in _cells(steps, start, count):
                write(windows(x_grad, 0), [xp.load(products + cell)], t, lane, count)
        if partial is not None:
            _add_products(sums, slopes, inputs, steps)
    flush(x_grad, 0, steps, count)
    if partial is not None:
        for entry in control.loop(0, entries):
            partial[task * entries + entry] = xp.sum(xp.load(sums + entry * xp.LANES))


def _whole_rows(matrix: Tensor) -> Tensor:
    """`multiply` reads ROWS rows at a time."""
    return torch.nn.functional.pad(matrix, (0, 0, 0, -len(matrix) % ROWS)).contiguous()


def _panel_size(space: Space) -> int:
    return ceil_div(space.steps + 1, ROWS) * ROWS * PANEL


def forward(
    step: Any, space: Space, values: tuple[float, ...], x: Tensor, weight: Tensor, bias: Tensor, spikes: Tensor
) -> None:
    size = _panel_size(space)
    extra = (values, _whole_rows(weight), bias, size)
    Runs(space, ((x,), (spikes,))).launch(_forward_kernel, extra, 2 * size, weight.dtype, STEP=step)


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
    runs, size, steps = (
        Runs(space, ((x,), (grad,), () if x_grad is None else (x_grad,)), 4096),
        _panel_size(space),
        space.steps,
    )
    partial = weight.new_empty(runs.tasks, steps, steps + 1) if wants_weights else None
    extra = (values, _whole_rows(weight), bias, size, _whole_rows(weight.T), partial)
    runs.launch(_backward_kernel, extra, 3 * size + steps * (steps + 1) * cpu.LANES, weight.dtype, STEP=step_back)
    return partial
