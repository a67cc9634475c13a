"""Responses and learning on the CPU. A tile of units is one vector; see `layout`.

What a drive or a pupil does is data, not a constant, so that networks share compiled kernels.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ranvier.cortex.engine.layout import (
    BIAS,
    COL,
    ENTRIES,
    FIRST_ENTRY,
    FIRST_RUN,
    FIRST_WEIGHT,
    LANES,
    ROW,
    RUN,
    RUNS,
    SIDE,
    SOURCE_COLS,
    SOURCE_ROWS,
    TILE_COLUMNS,
)
from ranvier.cortex.engine.operations import (
    ADD,
    CURVE_NUMBERS,
    FRESH,
    GATED,
    HELD,
    MULTIPLY,
    OPEN,
    Activation,
    Launch,
    Learning,
    finite,
)
from ranvier.cortex.projections import BaseProjection
from ranvier.runtime import cpu
from ranvier.runtime.maths import divide, staged, xp

# Set by each launch.
ELEMENTWISE: Any = None
RULES: Any = None
ANY_PERIODIC = False

# Activity comes in patches. Taking tiles this far apart gives each thread its share of them.
_STRIDE = 37


@staged
def _load_tile(pointer, corner):
    """A tile of a sheet as a vector, with zeros beyond the sheet's edge."""
    start, cols, down, across = corner
    rows = [xp.load(pointer + start + row * cols, xp.where(down > row, across, 0)) for row in range(SIDE)]
    tile = rows[0]
    for row in range(1, SIDE):
        tile = xp.shuffle(tile, rows[row], [LANES + i % SIDE if i // SIDE == row else i for i in range(LANES)])
    return tile


@staged
def _store_tile(pointer, corner, tile):
    start, cols, down, across = corner
    for row in range(SIDE):
        moved = xp.shuffle(tile, tile, [row * SIDE + lane % SIDE for lane in range(LANES)])
        xp.store(pointer + start + row * cols, moved, xp.where(down > row, across, 0))


@staged
def _corner(tile, rows, cols):
    """A tile's first unit, the sheet's width, and how many of the tile's rows and columns are on the sheet."""
    tiles_across = (cols + SIDE - 1) // SIDE
    row, col = tile // tiles_across * SIDE, tile % tiles_across * SIDE
    return row * cols + col, cols, xp.minimum(rows - row, SIDE), xp.minimum(cols - col, SIDE)


@staged
def _present(corner):
    return (xp.arange() // SIDE < corner[2]) & (xp.arange() % SIDE < corner[3])


@staged
def _turns(own, run):
    """The first and last move by the source's width that brings some of a run onto it. Only periodic runs need any."""
    if not ANY_PERIODIC:
        return 0, 0
    col = own[COL] + (run[0] & 0xFFFF) - BIAS
    return xp.where(col + (run[1] & 15) > own[SOURCE_COLS], -1, 0), xp.where(col < 0, 1, 0)


@staged
def _on_sheet(own, run, turn):
    """The part of a run that is on the source after `turn` moves by its width: first cell, first entry and length."""
    rows, cols = own[SOURCE_ROWS], own[SOURCE_COLS]
    row, col = own[ROW] + (run[0] >> 16) - BIAS, own[COL] + (run[0] & 0xFFFF) - BIAS + turn * cols
    if not ANY_PERIODIC:
        return row * cols + col, run[1] >> 4, run[1] & 15
    row = row + xp.where(row < 0, rows, xp.where(row < rows, 0, -rows))
    skipped = xp.maximum(-col, 0)
    return row * cols + col + skipped, (run[1] >> 4) + skipped, xp.minimum(run[1] & 15, cols - col) - skipped


@staged
def _weights(own, packed):
    """Where the weights of template entry 0 would lie."""
    return packed + (own[FIRST_WEIGHT] - own[FIRST_ENTRY]) * LANES


@staged
def _weighted_sum(weights, values, length):
    """Always a whole run's products, as a branch costs more than one. Past `length` the values are zero."""
    terms = [xp.load(weights + xp.minimum(length - 1, part) * LANES) * values[part] for part in range(RUN)]
    return sum(terms[2::2], terms[0]) + sum(terms[3::2], terms[1])


def _respond(tables, source, tile, image):
    tiles, runs, _, packed = tables
    own = tiles + tile * TILE_COLUMNS
    source, weights = source + image * own[SOURCE_ROWS] * own[SOURCE_COLS], _weights(own, packed)
    total = xp.full(0.0)
    for run in range(own[FIRST_RUN], own[FIRST_RUN] + own[RUNS]):
        first, last = _turns(own, runs + 2 * run)
        for turn in range(first, last + 1):
            cell, entry, length = _on_sheet(own, runs + 2 * run, turn)
            values = xp.load(source + cell, length)
            if xp.any(values != 0.0):
                total += _weighted_sum(weights + entry * LANES, values, length)
    return total


def _activate_kernel(task, extent, drives, activity, mask, thresholds, numbers, flags):
    rows, cols, tiles, stride, batch = extent
    masked, has_threshold, homeostatic, adapt, record = flags
    tile, image = task // batch * stride % tiles, task % batch
    corner, start = _corner(tile, rows, cols), image * rows * cols
    live = _load_tile(mask + start, corner) != 0 if masked else _present(corner)
    level = _load_tile(thresholds[0], corner) if homeostatic else xp.full(numbers[0])
    if homeostatic and adapt:
        average = numbers[3] * _load_tile(thresholds[1], corner) + numbers[4] * finite(
            _load_tile(thresholds[2], corner)
        )
        level += numbers[5] * (average - numbers[6])
        _store_tile(thresholds[1], corner, average)
        _store_tile(thresholds[0], corner, level)
    result = total = zero = xp.full(0.0)
    for index in range(len(drives)):
        tables, source, responses, mode, kept, operator = drives[index]
        strength, constant = numbers[CURVE_NUMBERS + 2 * index], numbers[CURVE_NUMBERS + 2 * index + 1]
        if mode == HELD:
            total += _load_tile(responses + start, corner)
        elif mode == FRESH or (mode == GATED and xp.any(live & ~(result + total <= level))):
            response = xp.where(live, strength * _respond(tables, source, tile, image), 0.0)
            if kept:
                _store_tile(responses + start, corner, response)
            total += response
        if operator == OPEN:
            continue
        if operator == ADD:
            result += total
        elif operator == MULTIPLY:
            result *= xp.maximum(total + constant, 0.0)
        else:
            result /= constant + xp.maximum(total, 0.0)
        total = zero
    if has_threshold:
        result = xp.minimum(xp.maximum(result - level, 0.0) * numbers[1], numbers[2])
    if homeostatic and record:
        _store_tile(thresholds[2], corner, result)
    _store_tile(activity + start, corner, _finish(result))


@staged
def _finish(result):
    return result if ELEMENTWISE is None else ELEMENTWISE((result,), (), (), xp.full(0.0))[0][0]


@staged
def _learned(index, weight, pre, post, rate, lanes):
    """An entry's weights after pupil `index`'s rule, which changes only those connected to an active unit."""
    changed, *others = RULES((weight, finite(xp.full(pre)), post, xp.full(rate)), (), (), xp.full(0.0))[0]
    for other, candidate in enumerate(others, 1):
        changed = xp.where(index == other, candidate, changed)
    return xp.where((xp.where(post != 0.0, (xp.arange() * 0 + 1) << xp.arange(), 0) & lanes) != 0, changed, weight)


def _learn_kernel(task, extent, pupils, activity, mask, masked, normalise):
    rows, cols, tiles, stride, _ = extent
    tile = task * stride % tiles
    corner = _corner(tile, rows, cols)
    post = finite(_load_tile(activity, corner))
    if masked:
        post = xp.where(_load_tile(mask, corner) != 0, post, 0.0)
    if not xp.any(post != 0.0):
        return
    total = xp.full(0.0)
    for index in range(len(pupils)):
        (table, runs, lanes, packed), source, rate, _ = pupils[index]
        own = table + tile * TILE_COLUMNS
        weights = _weights(own, packed)
        for run in range(own[FIRST_RUN], own[FIRST_RUN] + own[RUNS]):
            first, last = _turns(own, runs + 2 * run)
            for turn in range(first, last + 1):
                cell, entry, length = _on_sheet(own, runs + 2 * run, turn)
                # Summing run by run keeps the rounding error of a large field small.
                part = xp.full(0.0)
                for i in range(length):
                    at = weights + (entry + i) * LANES
                    weight = _learned(index, xp.load(at), source[cell + i], post, rate, lanes[entry + i])
                    xp.store(at, weight)
                    part += xp.abs(weight)
                total += part
    if normalise:
        scale = xp.where((post != 0.0) & (total != 0.0), 1.0 / total, 1.0)
        for index in range(len(pupils)):
            (table, _, _, packed), _, _, frozen = pupils[index]
            own = table + tile * TILE_COLUMNS
            for entry in range(0 if frozen else own[ENTRIES]):
                at = packed + (own[FIRST_WEIGHT] + entry) * LANES
                xp.store(at, xp.load(at) * scale)


def _tables(projection: BaseProjection) -> tuple[Any, ...]:
    layout = projection.layout
    return layout.tiles, layout.runs, layout.lanes, projection.packed


def _launch(kernel: Any, parts: Any, activity: Tensor, *args: Any, **constants: Any) -> Launch:
    (batch, rows, cols), layouts = activity.shape, [part.projection.layout for part in parts]
    tiles = len(layouts[0].tiles)
    stride = next(step for step in range(_STRIDE, _STRIDE + tiles + 1) if math.gcd(step, tiles) == 1)
    parallel = batch * sum(sum(layout.entry_counts) for layout in layouts) >= cpu.PARALLEL_WORK
    extent = rows, cols, tiles, stride, batch
    options = {"dtype": activity.dtype, "lanes": LANES, "parallel": parallel, "DIVIDE": divide, **constants}
    options["ANY_PERIODIC"] = any(layout.source.periodic for layout in layouts)
    return cpu.prepare(kernel, tiles * batch, extent, *args, **options)


def _mask(mask: Tensor | None) -> Tensor:
    return torch.zeros(1, dtype=torch.uint8, device="cpu") if mask is None else mask


def activation(step: Activation) -> Launch:
    drives = tuple((_tables(d.projection), d.source, d.response, d.mode, d.kept, d.operator) for d in step.drives)
    thresholds, activity = step.thresholds(), step.activity
    flags = step.mask is not None, step.threshold is not None, thresholds is not None, step.adapt, step.record
    arguments = drives, activity, _mask(step.mask), thresholds or (activity,) * 3, activity.new_tensor(step.numbers())
    elementwise = step.elementwise and step.elementwise.fused
    return _launch(_activate_kernel, step.drives, activity, *arguments, flags, ELEMENTWISE=elementwise)


def learning(step: Learning) -> Launch:
    pupils = tuple((_tables(p.projection), p.source, float(p.rate), p.frozen) for p in step.pupils)
    arguments = pupils, step.activity, _mask(step.mask), step.mask is not None, bool(step.normalise)
    return _launch(_learn_kernel, step.pupils, step.activity, *arguments, RULES=step.rules())
