"""Filtering along time on the CPU.

A task takes a run of neurons through time, a chunk of steps at once. The recent past of each vector of neurons lies
in a ring in scratch memory, so the products read no strided memory.
"""

from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import control, cpu
from ranvier.runtime.maths import staged, xp
from ranvier.runtime.strides import ceil_div
from ranvier.spiking.engine.runs import LONGEST_RUN, WINDOW, Runs, fetch, flush, locate, read, seek, windows, write
from ranvier.spiking.engine.space import Space

# Set by each launch.
STEP: Any = None
MODE, REVERSE = "filter", False

CHUNK = 8
# A task's rings, in elements. They should fit the second-level cache.
_RING_BUDGET = 1 << 15


def _recall(pointer):
    return [xp.load(pointer + k * xp.LANES) for k in range(CHUNK)]


def _keep(pointer, vectors):
    for k, vector in enumerate(vectors):
        xp.store(pointer + k * xp.LANES, vector)


def _slots_before(slot, slots, count):
    """Yields 0, 1, ... with the ring's offset of the chunk that many before the one in `slot`."""
    for back in control.loop(0, count):
        yield back, xp.where(back > slot, slot - back + slots, slot - back) * (CHUNK * xp.LANES)


def _visit(x, dy, values, total, first_tap):
    """One step, given the weighted sum of its past: its outputs, what later steps weigh, and parameters' gradients."""
    if MODE == "filter":
        return [xp.fma(x[0], first_tap, total)], x[0], ()
    if MODE == "forward":
        results, _ = STEP([x[0] + total, *x[1:]], (), values, xp.full(0.0))
        return results, results[0], ()
    results, _, terms = STEP(x, (), values, [dy[0] + total, *dy[1:]], (), xp.full(0.0))
    return results, results[0], terms


def _weigh_past(ring, chunk, slots, taps):
    """For each step of a chunk, a `Cell` with the weighted sum of the chunks before it."""
    pending = [control.Cell(xp.full(0.0)) for _ in range(CHUNK)]
    for back, offset in _slots_before((chunk + slots - 1) % slots, slots, xp.minimum(chunk, slots - 1)):
        window = {lag: taps[(back + 1) * CHUNK + lag] for lag in range(1 - CHUNK, CHUNK)}
        for j, vector in enumerate(_recall(ring + offset)):
            for k, total in enumerate(pending):
                total.value = xp.fma(vector, window[k - j], total.value)
    return pending


@staged
def _convolve_kernel(task, extent, steps, inputs, grads, parameters, outputs, sums, extra, scratch):
    """Steps are counted in the order of their visit; `t` is where one lies."""
    taps, slots = extra
    place, _, count = locate(task, extent)
    inputs, grads, parameters, outputs, sums = (
        seek(group, place) for group in (inputs, grads, parameters, outputs, sums)
    )
    for lane in control.loop(0, count, xp.LANES):
        write(sums, [xp.full(0.0)] * len(sums), 0, lane, count)
    for start in control.loop(0, steps, WINDOW):
        end = xp.minimum(steps, start + WINDOW)
        span = (steps - end, steps - start) if REVERSE else (start, end)
        xs, dys, ys = fetch(inputs, *span, count), fetch(grads, *span, count), windows(outputs, span[0])
        for first in control.loop(start, end, CHUNK):
            for lane in control.loop(0, count, xp.LANES):
                ring, values = scratch + lane * slots * CHUNK, read(parameters, 0, lane, count)
                pending = _weigh_past(ring, first // CHUNK, slots, taps)
                own = ring + first // CHUNK % slots * (CHUNK * xp.LANES)
                for step in control.loop(first, xp.minimum(end, first + CHUNK)):
                    t = steps - 1 - step if REVERSE else step
                    x, dy = read(xs, t, lane, count), read(dys, t, lane, count)
                    results, latest, terms = _visit(x, dy, values, pending[0].value, taps[0])
                    write(ys, results, t, lane, count)
                    write(sums, [a + b for a, b in zip(read(sums, 0, lane, count), terms, strict=True)], 0, lane, count)
                    xp.store(own + (step - first) * xp.LANES, latest)
                    for k in range(1, CHUNK):
                        pending[k - 1].value = xp.fma(latest, taps[k], pending[k].value)
        flush(outputs, *span, count)


def _read_chunk(view, first, end, lane, count):
    """Zero outside the sequence and the run."""
    inside = xp.arange() < count - lane
    vectors = [read([view], xp.minimum(first + k, end - 1), lane, count)[0] for k in range(CHUNK)]
    return [xp.where(inside & (first + k < end), vector, 0.0) for k, vector in enumerate(vectors)]


@staged
def _correlate_kernel(task, extent, steps, sequences, extra, scratch):
    partial, slots, run = extra
    place, _, count = locate(task, extent)
    sequences, lags = seek(sequences, place), (slots - 1) * CHUNK
    totals, rings = scratch, scratch + slots * CHUNK * xp.LANES
    for offset in control.loop(0, slots * CHUNK * (xp.LANES + run), xp.LANES):
        xp.store(scratch + offset, xp.full(0.0))
    for start in control.loop(0, steps, WINDOW):
        end = xp.minimum(steps, start + WINDOW)
        views = fetch(sequences, start, end, count)
        for first in control.loop(start, end, CHUNK):
            chunk = first // CHUNK
            for lane in control.loop(0, count, xp.LANES):
                later, earlier = (_read_chunk(view, first, end, lane, count) for view in views)
                ring, newer = rings + lane * slots * CHUNK, [control.Cell(vector) for vector in earlier]
                _keep(ring + chunk % slots * (CHUNK * xp.LANES), earlier)
                for back, offset in _slots_before((chunk + slots - 1) % slots, slots, xp.minimum(chunk + 1, slots - 1)):
                    window = [*_recall(ring + offset), *(cell.value for cell in newer)]
                    sums = _recall(totals + back * (CHUNK * xp.LANES))
                    for k, vector in enumerate(later):
                        sums = [xp.fma(vector, window[CHUNK + k - lag], total) for lag, total in enumerate(sums)]
                    _keep(totals + back * (CHUNK * xp.LANES), sums)
                    for cell, vector in zip(newer, window, strict=False):
                        cell.value = vector
    for lag in control.loop(0, lags):
        partial[task * lags + lag] = xp.sum(xp.load(totals + lag * xp.LANES))


def _runs(space: Space, groups: tuple[Any, ...], slots: int) -> Runs:
    return Runs(space, groups, min(LONGEST_RUN, max(cpu.LANES, _RING_BUDGET // (slots * CHUNK))))


def convolve(
    mode: str,
    step: Any,
    space: Space,
    taps: Tensor,
    length: int,
    reverse: bool,
    inputs: tuple[Tensor, ...],
    grads: tuple[Tensor, ...],
    values: tuple[Tensor | float, ...],
    outputs: tuple[Tensor, ...],
    sums: tuple[Tensor, ...],
) -> None:
    if space.neurons:
        slots = 1 + ceil_div(min(length, space.steps + 1) - 1, CHUNK)
        runs = _runs(space, (inputs, grads, values, outputs, sums), slots)
        scratch = slots * CHUNK * runs.run
        runs.launch(_convolve_kernel, (taps, slots), scratch, taps.dtype, MODE=mode, STEP=step, REVERSE=reverse)


def correlate(space: Space, later: Tensor, earlier: Tensor, length: int, dtype: torch.dtype) -> Tensor:
    """Rows of partial sums, each with a column for every lag."""
    slots = 1 + ceil_div(length, CHUNK)
    runs = _runs(space, ((later, earlier),), slots)
    partial = later.new_empty(runs.tasks, (slots - 1) * CHUNK, dtype=dtype)
    runs.launch(_correlate_kernel, (partial, slots, runs.run), slots * CHUNK * (cpu.LANES + runs.run), dtype)
    return partial
