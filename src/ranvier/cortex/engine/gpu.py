# mypy: disable-error-code="assignment, var-annotated, misc"
"""Responses and learning in Triton. A program takes one tile of units; see `layout`.

A *stretch* is `SPAN` pieces of runs, each of `PARTS` entries, and is held as `PARTS` blocks. So a thread has the
entries of one piece, works out their place once, and has that many loads in flight.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ranvier.cortex.engine import layout, operations
from ranvier.cortex.engine.operations import Activation, Launch, Learning
from ranvier.cortex.projections import BaseProjection
from ranvier.runtime import gpu
from ranvier.runtime.gpu import divide

SIDE, LANES, BIAS, RUN = map(tl.constexpr, (layout.SIDE, layout.LANES, layout.BIAS, layout.RUN))
ROW, COL, FIRST_RUN, RUNS = map(tl.constexpr, (layout.ROW, layout.COL, layout.FIRST_RUN, layout.RUNS))
FIRST_ENTRY, FIRST_WEIGHT = map(tl.constexpr, (layout.FIRST_ENTRY, layout.FIRST_WEIGHT))
SOURCE_ROWS, SOURCE_COLS = map(tl.constexpr, (layout.SOURCE_ROWS, layout.SOURCE_COLS))
HELD, FRESH, GATED = map(tl.constexpr, (operations.HELD, operations.FRESH, operations.GATED))
ADD, DIVIDE, MULTIPLY = map(tl.constexpr, (operations.ADD, operations.DIVIDE, operations.MULTIPLY))
OPEN, CURVE_NUMBERS, TILE_COLUMNS = map(tl.constexpr, (operations.OPEN, operations.CURVE_NUMBERS, layout.TILE_COLUMNS))
# The last members of a window.
WEIGHTS, LANE_BITS, PIECES = map(tl.constexpr, (6, 7, 8))

_finite = gpu.lower(operations.finite)

# SPAN, PARTS and warps. Each thread has one piece. The interpreter is slow by the operation, whatever its size.
_ACTIVATION_TILE, _LEARNING_TILE, _INTERPRETED_TILE = (32, 8, 4), (64, 4, 8), (128, 2, 4)


@triton.jit
def _units(rows, cols):
    """This program's tile, the flat index of each of its units, and whether they are on the sheet."""
    lane, down, across = tl.arange(0, LANES), tl.program_id(2), tl.program_id(1)
    row, col = down * SIDE + lane // SIDE, across * SIDE + lane % SIDE
    return down * tl.num_programs(1) + across, row * cols + col, (row < rows) & (col < cols)


@triton.jit
def _window(tables, tile, source, PARTS: tl.constexpr):
    """What a tile reads: source, its rows and columns, origin, runs, weights, lane bits and the number of pieces."""
    tiles, runs, lanes, packed = tables
    own = tiles + tile * TILE_COLUMNS
    rows, cols = tl.load(own + SOURCE_ROWS), tl.load(own + SOURCE_COLS)
    row, col = tl.load(own + ROW) - BIAS, tl.load(own + COL) - BIAS
    source += tl.program_id(0).to(tl.int64) * (rows * cols)
    weights = packed + (tl.load(own + FIRST_WEIGHT) - tl.load(own + FIRST_ENTRY)).to(tl.int64) * LANES
    pieces = tl.load(own + RUNS) * (RUN // PARTS)
    return source, rows, cols, row, col, runs + tl.load(own + FIRST_RUN), weights, lanes, pieces


@triton.jit
def _runs(window, start, SPAN: tl.constexpr, PARTS: tl.constexpr):
    """The run of each piece of a stretch. Past the end they are empty."""
    piece = start + tl.arange(0, SPAN)[:, None]
    return tl.load(window[5] + piece // (RUN // PARTS), (piece >= 0) & (piece < window[PIECES]), 0)


@triton.jit
def _sources(window, runs, PERIODIC: tl.constexpr, PARTS: tl.constexpr):
    """Each piece's first template entry; then, part by part, whether there is a source cell, and its activity."""
    source, rows, cols, row, col, _, _, _, _ = window
    offset, entry = runs.to(tl.int32), (runs >> 32).to(tl.int32)
    skipped = tl.arange(0, runs.shape[0])[:, None] % (RUN // PARTS) * PARTS
    row, col, length = row + (offset >> 16), col + (offset & 0xFFFF) + skipped, (entry & 15) - skipped
    if PERIODIC:
        row += tl.where(row < 0, rows, tl.where(row < rows, 0, -rows))
    first, exists, values = source + (row * cols + col), (), ()
    for part in tl.static_range(PARTS):
        wrap = 0
        if PERIODIC:
            wrap = tl.where(col + part < 0, cols, tl.where(col + part < cols, 0, -cols))
        exists += (part < length,)
        values += (tl.load(first + (part + wrap), exists[part], 0.0),)
    return (entry >> 4) + skipped, exists, values


@triton.jit
def _weights_at(window, entry):
    return window[WEIGHTS] + (entry * LANES + tl.arange(0, LANES)[None, :])


@triton.jit
def _active_weights(window, entry, values):
    pointers, weights = _weights_at(window, entry), ()
    for part in tl.static_range(len(values)):
        weights += (tl.load(pointers + part * LANES, values[part] != 0, 0.0, cache_modifier=".cg"),)
    return weights


@triton.jit
def _respond(window, entry, values, runs, PERIODIC: tl.constexpr, SPAN: tl.constexpr, PARTS: tl.constexpr):
    """The weighted sum for each of a tile's units, given the first stretch's sources and the second's runs.

    Runs lead to sources, and sources to weights. A pass of the loop takes each from a different stretch, so that it
    waits for memory once and not three times.
    """
    total = tl.zeros((SPAN, LANES), values[0].dtype)
    for start in range(0, window[PIECES], SPAN):
        weights, factors = _active_weights(window, entry, values), values
        entry, _, values = _sources(window, runs, PERIODIC, PARTS)
        runs = _runs(window, start + 2 * SPAN, SPAN, PARTS)
        # Last first: otherwise the assembler saves registers by waiting for each load before it starts the next.
        for part in tl.static_range(PARTS - 1, -1, -1):
            total += weights[part] * factors[part]
    return tl.sum(total, 0)


@triton.jit
def _await_earlier_kernels(OVERLAPPED: tl.constexpr):
    """Only tables that never change may be read before this."""
    if OVERLAPPED:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit(do_not_specialize=["rows", "cols", "adapt", "record"])
def _activate_kernel(
    tables, sources, responses, activity, mask, thresholds, starts, numbers, rows, cols, adapt, record,
    MODES: tl.constexpr, KEPT: tl.constexpr, OPERATORS: tl.constexpr, PERIODIC: tl.constexpr,
    THRESHOLD: tl.constexpr, ELEMENTWISE: tl.constexpr,
    SPAN: tl.constexpr, PARTS: tl.constexpr, OVERLAPPED: tl.constexpr,
):  # fmt: skip
    tile, unit, present = _units(rows, cols)
    image = tl.program_id(0).to(tl.int64) * (rows * cols)
    windows, runs = (), ()
    for index in tl.static_range(len(MODES)):
        if MODES[index] >= FRESH:
            window = _window(tables[index], tile, sources[index] + tl.load(starts + 1 + index), PARTS)
            windows += (window,)
            runs += ((_runs(window, 0, SPAN, PARTS), _runs(window, SPAN, SPAN, PARTS)),)
        else:
            windows += (0,)
            runs += (0,)
    level = tl.load(numbers)
    _await_earlier_kernels(OVERLAPPED)

    # Loads start before any of them is needed.
    loaded = ()
    for index in tl.static_range(len(MODES)):
        if MODES[index] == FRESH:
            loaded += (_sources(windows[index], runs[index][0], PERIODIC[index], PARTS),)
        elif MODES[index] == HELD:
            loaded += (tl.load(responses[index] + image + unit, present, 0.0),)
        else:
            loaded += (0,)
    live = present
    if mask is not None:
        live = tl.load(mask + image + unit, present, 0) != 0
    zero = tl.zeros((LANES,), level.dtype)
    level += zero
    if thresholds is not None:
        level = tl.load(thresholds[0] + unit, present, 0.0)
        if adapt:
            average = tl.load(numbers + 3) * tl.load(thresholds[1] + unit, present, 0.0)
            average += tl.load(numbers + 4) * _finite(tl.load(thresholds[2] + unit, present, 0.0))
            level += tl.load(numbers + 5) * (average - tl.load(numbers + 6))
            # Each warp has its own copy of these, and must have read them before any is replaced.
            tl.debug_barrier()
            tl.store(thresholds[1] + unit, average, present)
            tl.store(thresholds[0] + unit, level, present)

    result, total = zero, zero
    for index in tl.static_range(len(MODES)):
        own = numbers + CURVE_NUMBERS + 2 * index
        if MODES[index] == HELD:
            total += loaded[index]
        elif MODES[index] >= FRESH:
            needed = True
            if MODES[index] == GATED:
                needed = tl.max((live & ~(result + total <= level)).to(tl.int32)) != 0
            if needed:
                if MODES[index] == GATED:
                    first = _sources(windows[index], runs[index][0], PERIODIC[index], PARTS)
                else:
                    first = loaded[index]
                response = _respond(windows[index], first[0], first[2], runs[index][1], PERIODIC[index], SPAN, PARTS)
                response = tl.where(live, tl.load(own) * response, 0.0)
                if KEPT[index]:
                    tl.store(responses[index] + image + unit, response, present)
                total += response
        if OPERATORS[index] == ADD:
            result += total
        elif OPERATORS[index] == DIVIDE:
            result = divide(result, tl.load(own + 1) + tl.where(total < 0, 0.0, total))
        elif OPERATORS[index] == MULTIPLY:
            total += tl.load(own + 1)
            result *= tl.where(total < 0, 0.0, total)
        if OPERATORS[index] != OPEN:
            total = zero
    if THRESHOLD:
        result, ceiling = tl.where(result < level, 0.0, result - level) * tl.load(numbers + 1), tl.load(numbers + 2)
        result = tl.where(result > ceiling, ceiling, result)
    if thresholds is not None:
        tl.store(thresholds[2] + unit, result, present & (record != 0))
    if ELEMENTWISE is not None:
        result = ELEMENTWISE((result,), (), (), zero)[0][0]
    tl.store(activity + tl.load(starts) + image + unit, result, present)


@triton.jit
def _learned(
    window, runs, post, rate, RULES: tl.constexpr, INDEX: tl.constexpr, PERIODIC: tl.constexpr, PARTS: tl.constexpr
):
    """Where a stretch's weights are, which exist, and what the rule makes of those connected to an active unit."""
    entry, exists, values = _sources(window, runs, PERIODIC, PARTS)
    pointers, loaded = _weights_at(window, entry), ()
    for part in tl.static_range(PARTS):
        weight = tl.load(pointers + part * LANES, exists[part], 0.0)
        loaded += ((weight, tl.load(window[LANE_BITS] + entry + part, exists[part], 0)),)
    zero, active = tl.zeros_like(loaded[0][0]), tl.where(post != 0, 1 << tl.arange(0, LANES), 0)[None, :]
    weights = ()
    for part in tl.static_range(PARTS):
        weight, lanes = loaded[part]
        changed = RULES((weight, _finite(values[part]) + zero, post[None, :] + zero, rate + zero), (), (), zero)[0][
            INDEX
        ]
        weights += (tl.where(lanes & active != 0, changed, weight),)
    return pointers, exists, weights


@triton.jit(do_not_specialize=["rows", "cols"])
def _learn_kernel(
    tables, sources, activity, mask, starts, rates, rows, cols,
    RULES: tl.constexpr, FROZEN: tl.constexpr, PERIODIC: tl.constexpr, NORMALISE: tl.constexpr,
    SPAN: tl.constexpr, PARTS: tl.constexpr, OVERLAPPED: tl.constexpr,
):  # fmt: skip
    tile, unit, present = _units(rows, cols)
    windows = ()
    for index in tl.static_range(len(FROZEN)):
        windows += (_window(tables[index], tile, sources[index] + tl.load(starts + 1 + index), PARTS),)
    activity += tl.load(starts)
    _await_earlier_kernels(OVERLAPPED)
    if mask is not None:
        present = tl.load(mask + unit, present, 0) != 0
    post = _finite(tl.load(activity + unit, present, 0.0))
    if tl.max((post != 0).to(tl.int32)) != 0:
        scale = tl.full((LANES,), 1.0, post.dtype)
        if NORMALISE:
            sums = tl.zeros((SPAN, LANES), post.dtype)
            for index in tl.static_range(len(FROZEN)):
                rate, runs = tl.load(rates + index), _runs(windows[index], 0, SPAN, PARTS)
                for start in range(0, windows[index][PIECES], SPAN):
                    _, _, weights = _learned(windows[index], runs, post, rate, RULES, index, PERIODIC[index], PARTS)
                    runs = _runs(windows[index], start + SPAN, SPAN, PARTS)
                    for part in tl.static_range(PARTS - 1, -1, -1):
                        sums += tl.abs(weights[part])
            total = tl.sum(sums, 0)
            scale = tl.where((post != 0) & (total != 0), divide(scale, tl.where(total != 0, total, 1.0)), 1.0)
        for index in tl.static_range(len(FROZEN)):
            if not FROZEN[index]:
                # Backwards, so that what the sum read last is still in the cache.
                last = (windows[index][PIECES] - 1) // SPAN * SPAN
                rate, runs = tl.load(rates + index), _runs(windows[index], last, SPAN, PARTS)
                for done in range(0, windows[index][PIECES], SPAN):
                    pointers, exists, weights = _learned(
                        windows[index], runs, post, rate, RULES, index, PERIODIC[index], PARTS
                    )
                    runs = _runs(windows[index], last - done - SPAN, SPAN, PARTS)
                    for part in tl.static_range(PARTS):
                        tl.store(pointers + part * LANES, weights[part] * scale[None, :], exists[part])


def _tables(projections: Sequence[BaseProjection]) -> tuple[tuple[Tensor, ...], ...]:
    return tuple((p.layout.tiles, p.layout.runs.view(torch.int64), p.layout.lanes, p.packed) for p in projections)


def _starts(views: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
    """Views as their storages and a table of offsets, so that their alignment asks for no further kernel."""
    offsets = torch.tensor([view.storage_offset() for view in views], device=views[0].device)
    return [view.as_strided((1,), (1,), 0) for view in views], offsets


def _launch(kernel: Any, activity: Tensor, projections: Sequence[BaseProjection], tile: Any, **fixed: Any) -> Any:
    (batch, rows, cols), card = activity.shape, gpu.card(activity)
    down, across = layout.tile_counts((rows, cols))
    span, parts, warps = _INTERPRETED_TILE if gpu.INTERPRETED else tile
    # From Hopper on, a kernel may start, and read its tables, while the one before it is finishing.
    overlapped = card.vendor == "cuda" and card.capability >= 90 and not gpu.INTERPRETED
    fixed |= {"OVERLAPPED": overlapped, **({"launch_pdl": True} if overlapped else {})}
    fixed |= {"PERIODIC": tuple(projection.layout.source.periodic for projection in projections)}
    fixed |= {"rows": rows, "cols": cols, "SPAN": span, "PARTS": parts, "num_warps": warps, "num_stages": 1}
    return functools.partial(gpu.Launch(kernel, (batch, across, down), **fixed), _tables(projections))


def activation(step: Activation) -> Launch:
    drives = step.drives
    launch = _launch(
        _activate_kernel,
        step.activity,
        [drive.projection for drive in drives],
        _ACTIVATION_TILE,
        adapt=int(step.adapt),
        record=int(step.record),
        MODES=tuple(drive.mode for drive in drives),
        KEPT=tuple(drive.kept for drive in drives),
        OPERATORS=tuple(drive.operator for drive in drives),
        THRESHOLD=step.threshold is not None,
        ELEMENTWISE=step.elementwise and gpu.lower(step.elementwise.fused, DIVIDE=divide),
    )
    (activity, *sources), starts = _starts([step.activity, *(drive.source for drive in drives)])
    responses, numbers = tuple(drive.response for drive in drives), activity.new_tensor(step.numbers())
    return functools.partial(launch, tuple(sources), responses, activity, step.mask, step.thresholds(), starts, numbers)


def learning(step: Learning) -> Launch:
    pupils = step.pupils
    launch = _launch(
        _learn_kernel,
        step.activity,
        [pupil.projection for pupil in pupils],
        _LEARNING_TILE,
        RULES=gpu.lower(step.rules(), DIVIDE=divide),
        FROZEN=tuple(pupil.frozen for pupil in pupils),
        NORMALISE=step.normalise,
    )
    (activity, *sources), starts = _starts([step.activity, *(pupil.source for pupil in pupils)])
    rates = activity.new_tensor([pupil.rate for pupil in pupils])
    return functools.partial(launch, tuple(sources), activity, step.mask, starts, rates)
