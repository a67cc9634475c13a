"""Filtering along time on the CPU.

A task takes a run of neurons through time, a chunk of steps at once. The recent past of each vector of neurons lies
in a ring in scratch memory, so the products read no strided memory.
"""

from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import cpu
from ranvier.runtime.maths import staged, xp
from ranvier.runtime.strides import ceil_div
from ranvier.spiking.engine.runs import LONGEST_RUN, Runs, locate, read, seek, write
from ranvier.spiking.engine.space import Space

# Set by each launch.
STEP: Any = None
MODE, REVERSE = "filter", False

CHUNK = 8
# A task's rings, in elements. They should fit the second-level cache.
_RING_BUDGET = 1 << 15


@staged
def _zeros():
    return [xp.full(0.0) for _ in range(CHUNK)]


@staged
def _recall(ring, slot):
    return [xp.load(ring + (slot * CHUNK + k) * xp.LANES) for k in range(CHUNK)]


@staged
def _add_chunk(pending, earlier, taps):
    """`taps` points at the lag between the two chunks' first steps."""
    window = {lag: taps[lag] for lag in range(1 - CHUNK, CHUNK)}
    for j, vector in enumerate(earlier):
        pending = [xp.fma(vector, window[k - j], total) for k, total in enumerate(pending)]
    return pending


@staged
def _keep(vectors, pointer):
    for k, vector in enumerate(vectors):
        xp.store(pointer + k * xp.LANES, vector)


@staged
def _visit(xs, dys, parameters, ys, sums, total, first_tap, t, lane, count):
    """One step, given the weighted sum of its past. Returns what later steps will weigh."""
    x, values = read(xs, t, lane, count), read(parameters, 0, lane, count)
    if MODE == "filter":
        write(ys, [xp.fma(x[0], first_tap, total)], t, lane, count)
        return x[0]
    if MODE == "forward":
        results, _ = STEP([x[0] + total, *x[1:]], (), values, xp.full(0.0))
    else:
        dy = read(dys, t, lane, count)
        results, _, terms = STEP(x, (), values, [dy[0] + total, *dy[1:]], (), xp.full(0.0))
        write(sums, [old + term for old, term in zip(read(sums, 0, lane, count), terms, strict=True)], 0, lane, count)
    write(ys, results, t, lane, count)
    return results[0]


def _convolve_kernel(task, extent, steps, inputs, grads, parameters, outputs, sums, extra, scratch):
    taps, slots = extra
    place, _, count = locate(task, extent)
    xs, dys, ps = seek(inputs, place), seek(grads, place), seek(parameters, place)
    ys, totals = seek(outputs, place), seek(sums, place)
    for lane in range(0, count, xp.LANES):
        write(totals, _zeros(), 0, lane, count)
    for chunk in range((steps + CHUNK - 1) // CHUNK):
        first, slot = chunk * CHUNK, chunk % slots
        for lane in range(0, count, xp.LANES):
            ring, pending, earlier = scratch + lane * slots * CHUNK, _zeros(), slot
            for back in range(1, min(chunk + 1, slots)):
                earlier = earlier - 1 if earlier else slots - 1
                pending = _add_chunk(pending, _recall(ring, earlier), taps + back * CHUNK)
            own = ring + slot * CHUNK * xp.LANES
            for k in range(min(CHUNK, steps - first)):
                t = steps - 1 - first - k if REVERSE else first + k
                latest = _visit(xs, dys, ps, ys, totals, pending[0], taps[0], t, lane, count)
                xp.store(own + k * xp.LANES, latest)
                pending = _shifted(pending, latest, taps)


@staged
def _shifted(pending, latest, taps):
    """The sums of the chunk's remaining steps, moved up by one, with the latest step added."""
    return [*(xp.fma(latest, taps[k], pending[k]) for k in range(1, CHUNK)), pending[-1]]


@staged
def _read_chunk(view, first, steps, lane, count):
    return [read([view], first + k, lane, xp.where(first + k < steps, count, lane))[0] for k in range(CHUNK)]


@staged
def _add_lags(totals, later, older, newer):
    window, sums = [*older, *newer], _recall(totals, 0)
    for k, vector in enumerate(later):
        sums = [xp.fma(vector, window[CHUNK + k - lag], total) for lag, total in enumerate(sums)]
    _keep(sums, totals)


def _correlate_kernel(task, extent, steps, sequences, extra, scratch):
    partial, slots, run = extra
    place, _, count = locate(task, extent)
    later, earlier = seek(sequences, place)
    totals, rings = scratch, scratch + slots * CHUNK * xp.LANES
    for offset in range(0, slots * CHUNK * (xp.LANES + run), xp.LANES):
        xp.store(scratch + offset, xp.full(0.0))
    for chunk in range((steps + CHUNK - 1) // CHUNK):
        for lane in range(0, count, xp.LANES):
            ring, slot = rings + lane * slots * CHUNK, chunk % slots
            now, newer = (
                _read_chunk(later, chunk * CHUNK, steps, lane, count),
                _read_chunk(earlier, chunk * CHUNK, steps, lane, count),
            )
            _keep(newer, ring + slot * CHUNK * xp.LANES)
            for back in range(min(chunk + 1, slots - 1)):
                slot = slot - 1 if slot else slots - 1
                older = _recall(ring, slot)
                _add_lags(totals + back * CHUNK * xp.LANES, now, older, newer)
                newer = older
    for lag in range((slots - 1) * CHUNK):
        partial[task * (slots - 1) * CHUNK + lag] = xp.sum(xp.load(totals + lag * xp.LANES))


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
