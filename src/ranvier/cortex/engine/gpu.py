"""Responses and learning in Triton. A program takes one tile of units; see `layout`.

The kernels wait on chains of small loads more than on bandwidth. So each starts all the loads that it can before it
uses any, and reads the next stretch of source activity while the weights of this one are on their way.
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

SIDE, LANES, BIAS = map(tl.constexpr, (layout.SIDE, layout.LANES, layout.BIAS))
ROW, COL, ENTRIES = map(tl.constexpr, (layout.ROW, layout.COL, layout.ENTRIES))
FIRST_ENTRY, FIRST_WEIGHT = map(tl.constexpr, (layout.FIRST_ENTRY, layout.FIRST_WEIGHT))
SOURCE_ROWS, SOURCE_COLS, TILE_COLUMNS = map(
    tl.constexpr, (layout.SOURCE_ROWS, layout.SOURCE_COLS, layout.TILE_COLUMNS)
)
HELD, FRESH, GATED = map(tl.constexpr, (operations.HELD, operations.FRESH, operations.GATED))
ADD, DIVIDE, MULTIPLY, OPEN = map(
    tl.constexpr, (operations.ADD, operations.DIVIDE, operations.MULTIPLY, operations.OPEN)
)
CURVE_NUMBERS = tl.constexpr(operations.CURVE_NUMBERS)

TUNE: dict[str, Any] = {}


@triton.jit
def _divide(numerator, denominator):
    if numerator.dtype == tl.float32:
        return tl.div_rn(numerator, denominator)
    else:
        return numerator / denominator


@triton.jit
def _units(tile, rows, cols):
    """The flat index of each of a tile's units, and whether it is on the sheet."""
    lane, across = tl.arange(0, LANES), tl.cdiv(cols, SIDE)
    row, col = tile // across * SIDE + lane // SIDE, tile % across * SIDE + lane % SIDE
    return row * cols + col, (row < rows) & (col < cols)


@triton.jit
def _window(tables, tile, source, image):
    """Where a tile reads: source, its rows and columns, origin, offsets, lane bits, weights and number of entries."""
    tiles, offsets, lanes, packed = tables
    own = tiles + tile * TILE_COLUMNS
    rows, cols, first = tl.load(own + SOURCE_ROWS), tl.load(own + SOURCE_COLS), tl.load(own + FIRST_ENTRY)
    row, col = tl.load(own + ROW) - BIAS, tl.load(own + COL) - BIAS
    weights = packed + tl.load(own + FIRST_WEIGHT).to(tl.int64) * LANES
    return (
        source + image * rows * cols,
        rows,
        cols,
        row,
        col,
        offsets + first,
        lanes + first,
        weights,
        tl.load(own + ENTRIES),
    )


@triton.jit
def _entries(start, SPAN: tl.constexpr):
    return start + tl.arange(0, SPAN)[:, None]


@triton.jit
def _cells(window, start, PERIODIC: tl.constexpr, SPAN: tl.constexpr):
    """The flat source cell of each of `SPAN` entries, or -1 where there is none."""
    _, rows, cols, row, col, offsets, _, _, count = window
    entry = _entries(start, SPAN)
    offset = tl.load(offsets + entry, entry < count, 0)
    row, col = row + (offset >> 16), col + (offset & 0xFFFF)
    if PERIODIC:
        row += tl.where(row < 0, rows, tl.where(row < rows, 0, -rows))
        col += tl.where(col < 0, cols, tl.where(col < cols, 0, -cols))
    return tl.where((entry < count) & (col >= 0) & (col < cols), row * cols + col, -1)


@triton.jit
def _stretch(window, start, PERIODIC: tl.constexpr, SPAN: tl.constexpr, PARTS: tl.constexpr):
    cells = ()
    for part in tl.static_range(PARTS):
        cells += (_cells(window, start + part * SPAN, PERIODIC, SPAN),)
    return cells


@triton.jit
def _read(window, cells):
    values = ()
    for part in tl.static_range(len(cells)):
        values += (tl.load(window[0] + cells[part], cells[part] >= 0, 0.0),)
    return values


@triton.jit
def _weights_at(window, start, SPAN: tl.constexpr):
    return window[7] + start * LANES + (_entries(0, SPAN) * LANES + tl.arange(0, LANES)[None, :])


@triton.jit
def _respond(window, values, PERIODIC: tl.constexpr, SPAN: tl.constexpr, PARTS: tl.constexpr):
    """The weighted sum for each of a tile's units. `values` is the source activity of the first stretch."""
    total = tl.zeros((SPAN, LANES), values[0].dtype)
    for start in range(0, window[8], PARTS * SPAN):
        weights = ()
        for part in tl.static_range(PARTS):
            weights += (tl.load(_weights_at(window, start + part * SPAN, SPAN), values[part] != 0, 0.0),)
        following = _read(window, _stretch(window, start + PARTS * SPAN, PERIODIC, SPAN, PARTS))
        for part in tl.static_range(PARTS):
            total += weights[part] * values[part]
        values = following
    return tl.sum(total, 0)


@triton.jit
def _await_earlier_kernels(OVERLAPPED: tl.constexpr):
    """Only tables that never change may be read before this."""
    if OVERLAPPED:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit(do_not_specialize=["rows", "cols", "batch", "adapt", "record"])
def _activate_kernel(
    tables, sources, responses, activity, mask, thresholds, starts, numbers, rows, cols, batch, adapt, record,
    MODES: tl.constexpr, KEPT: tl.constexpr, OPERATORS: tl.constexpr, PERIODIC: tl.constexpr,
    THRESHOLD: tl.constexpr, ELEMENTWISE: tl.constexpr,
    SPAN: tl.constexpr, PARTS: tl.constexpr, OVERLAPPED: tl.constexpr,
):  # fmt: skip
    tile, image = tl.program_id(0) // batch, (tl.program_id(0) % batch).to(tl.int64)
    unit, present = _units(tile, rows, cols)
    place = image * rows * cols + unit
    windows, cells, factors = (), (), ()
    for index in tl.static_range(len(MODES)):
        factors += ((tl.load(numbers + CURVE_NUMBERS + 2 * index), tl.load(numbers + CURVE_NUMBERS + 2 * index + 1)),)
        if MODES[index] >= FRESH:
            window = _window(tables[index], tile, sources[index] + tl.load(starts + 1 + index), image)
            windows += (window,)
            cells += (_stretch(window, 0, PERIODIC[index], SPAN, PARTS),)
        else:
            windows += (0,)
            cells += (0,)
    level, gain, ceiling = tl.load(numbers), tl.load(numbers + 1), tl.load(numbers + 2)
    activity += tl.load(starts)
    _await_earlier_kernels(OVERLAPPED)

    loaded = ()
    for index in tl.static_range(len(MODES)):
        if MODES[index] >= FRESH:
            loaded += (_read(windows[index], cells[index]),)
        elif MODES[index] == HELD:
            loaded += (tl.load(responses[index] + place, present, 0.0),)
        else:
            loaded += (0,)
    live = present
    if mask is not None:
        live = tl.load(mask + place, present, 0) != 0
    zero = tl.zeros((LANES,), gain.dtype)
    level += zero
    if thresholds is not None:
        level = tl.load(thresholds[0] + unit, present, 0.0)
        if adapt:
            average = tl.load(numbers + 3) * tl.load(thresholds[1] + unit, present, 0.0)
            average += tl.load(numbers + 4) * tl.load(thresholds[2] + unit, present, 0.0)
            level += tl.load(numbers + 5) * (average - tl.load(numbers + 6))
            # Each warp has its own copy of these, and must have read them before any is replaced.
            tl.debug_barrier()
            tl.store(thresholds[1] + unit, average, present)
            tl.store(thresholds[0] + unit, level, present)

    result, total = zero, zero
    for index in tl.static_range(len(MODES)):
        if MODES[index] == HELD:
            total += loaded[index]
        elif MODES[index] >= FRESH:
            needed = True
            if MODES[index] == GATED:
                needed = tl.max((live & ~(result + total <= level)).to(tl.int32)) != 0
            if needed:
                response = factors[index][0] * _respond(windows[index], loaded[index], PERIODIC[index], SPAN, PARTS)
                response = tl.where(live, response, 0.0)
                if KEPT[index]:
                    tl.store(responses[index] + place, response, present)
                total += response
        if OPERATORS[index] == ADD:
            result += total
        elif OPERATORS[index] == DIVIDE:
            result = _divide(result, factors[index][1] + tl.where(total < 0, 0.0, total))
        elif OPERATORS[index] == MULTIPLY:
            result *= tl.where(total + factors[index][1] < 0, 0.0, total + factors[index][1])
        if OPERATORS[index] != OPEN:
            total = zero
    if THRESHOLD:
        result = tl.where(result < level, 0.0, result - level) * gain
        result = tl.where(result > ceiling, ceiling, result)
    if thresholds is not None:
        tl.store(thresholds[2] + unit, result, present & (record != 0))
    if ELEMENTWISE is not None:
        result = ELEMENTWISE((result,), (), (), zero)[0][0]
    tl.store(activity + place, result, present)


@triton.jit
def _learned(
    window, start, post, rate,
    RULES: tl.constexpr, INDEX: tl.constexpr, PERIODIC: tl.constexpr, SPAN: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """The weights of a stretch after the rule, which changes only those that are connected to an active unit."""
    loaded = ()
    for part in tl.static_range(PARTS):
        entry = _entries(start + part * SPAN, SPAN)
        weight = tl.load(_weights_at(window, start + part * SPAN, SPAN), entry < window[8], 0.0)
        loaded += ((weight, tl.load(window[6] + entry, entry < window[8], 0)),)
    cells = _stretch(window, start, PERIODIC, SPAN, PARTS)
    values = _read(window, cells)
    zero, active = tl.zeros((SPAN, LANES), post.dtype), tl.where(post != 0, 1 << tl.arange(0, LANES)[None, :], 0)
    weights = ()
    for part in tl.static_range(PARTS):
        weight, lanes = loaded[part]
        changed = RULES((weight, values[part] + zero, post + zero, rate + zero), (), (), zero)[0][INDEX]
        weights += (tl.where(tl.where(cells[part] >= 0, lanes, 0) & active != 0, changed, weight),)
    return weights


@triton.jit(do_not_specialize=["rows", "cols"])
def _learn_kernel(
    tables, sources, activity, mask, starts, rates, rows, cols,
    RULES: tl.constexpr, FROZEN: tl.constexpr, PERIODIC: tl.constexpr, NORMALISE: tl.constexpr,
    SPAN: tl.constexpr, PARTS: tl.constexpr, OVERLAPPED: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0)
    unit, present = _units(tile, rows, cols)
    windows = ()
    for index in tl.static_range(len(FROZEN)):
        windows += (_window(tables[index], tile, sources[index] + tl.load(starts + 1 + index), 0),)
    activity += tl.load(starts)
    _await_earlier_kernels(OVERLAPPED)
    if mask is not None:
        present = tl.load(mask + unit, present, 0) != 0
    post = tl.load(activity + unit, present, 0.0)
    if tl.max((post != 0).to(tl.int32)) != 0:
        scale = tl.full((LANES,), 1.0, post.dtype)
        if NORMALISE:
            sums = tl.zeros((SPAN, LANES), post.dtype)
            for index in tl.static_range(len(FROZEN)):
                rate = tl.load(rates + index)
                for start in range(0, windows[index][8], PARTS * SPAN):
                    weights = _learned(
                        windows[index], start, post[None, :], rate, RULES, index, PERIODIC[index], SPAN, PARTS
                    )
                    for part in tl.static_range(PARTS):
                        sums += tl.abs(weights[part])
            total = tl.sum(sums, 0)
            scale = tl.where((post != 0) & (total != 0), _divide(scale, tl.where(total != 0, total, 1.0)), 1.0)
        for index in tl.static_range(len(FROZEN)):
            if not FROZEN[index]:
                rate, count = tl.load(rates + index), windows[index][8]
                # Backwards, so that what the sum read last is still in the cache.
                for done in range(0, count, PARTS * SPAN):
                    start = (count - 1) // (PARTS * SPAN) * (PARTS * SPAN) - done
                    weights = _learned(
                        windows[index], start, post[None, :], rate, RULES, index, PERIODIC[index], SPAN, PARTS
                    )
                    for part in tl.static_range(PARTS):
                        first = start + part * SPAN
                        scaled = weights[part] * scale[None, :]
                        tl.store(_weights_at(windows[index], first, SPAN), scaled, _entries(first, SPAN) < count)


def _tables(projections: Sequence[BaseProjection]) -> tuple[tuple[Tensor, ...], ...]:
    return tuple((p.layout.tiles, p.layout.offsets, p.layout.lanes, p.packed) for p in projections)


def _starts(views: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
    """Views as their storages and a table of offsets, so that their alignment asks for no further kernel."""
    offsets = torch.tensor([view.storage_offset() for view in views], device=views[0].device)
    return [view.as_strided((1,), (1,), 0) for view in views], offsets


def _overlap(like: Tensor) -> dict[str, bool]:
    """From Hopper on, a kernel may start, and read its tables, while the one before it is finishing."""
    card = gpu.card(like)
    able = card.vendor == "cuda" and card.capability >= 90 and not gpu.INTERPRETED and TUNE.get("pdl", True)
    return {"OVERLAPPED": True, "launch_pdl": True} if able else {"OVERLAPPED": False}


def activation(step: Activation) -> Launch:
    drives, (batch, rows, cols) = step.drives, step.activity.shape
    (activity, *sources), starts = _starts([step.activity, *(drive.source for drive in drives)])
    span, parts, warps = (
        (512, 1, 4) if gpu.INTERPRETED else TUNE.get("act" if any(d.mode == 3 for d in drives) else "first", (64, 4, 8))
    )
    launch = gpu.Launch(
        _activate_kernel,
        (len(drives[0].projection.layout.tiles) * batch,),
        rows=rows,
        cols=cols,
        batch=batch,
        adapt=int(step.adapt),
        record=int(step.record),
        MODES=tuple(drive.mode for drive in drives),
        KEPT=tuple(drive.kept for drive in drives),
        OPERATORS=tuple(drive.operator for drive in drives),
        PERIODIC=tuple(drive.projection.layout.source.periodic for drive in drives),
        THRESHOLD=step.threshold is not None,
        ELEMENTWISE=step.elementwise and gpu.lower(step.elementwise.fused, DIVIDE=_divide),
        SPAN=span,
        PARTS=parts,
        num_warps=warps,
        num_stages=1,
        **(TUNE.get("opt", {}) if any(d.mode == 3 for d in drives) else {}),
        **_overlap(activity),
    )
    tables, responses = _tables([drive.projection for drive in drives]), tuple(drive.response for drive in drives)
    numbers = activity.new_tensor(step.numbers())
    return functools.partial(
        launch, tables, tuple(sources), responses, activity, step.mask, step.thresholds(), starts, numbers
    )


def learning(step: Learning) -> Launch:
    pupils, (_, rows, cols) = step.pupils, step.activity.shape
    (activity, *sources), starts = _starts([step.activity, *(pupil.source for pupil in pupils)])
    span, parts, warps = (512, 1, 4) if gpu.INTERPRETED else TUNE.get("learn", (64, 4, 8))
    launch = gpu.Launch(
        _learn_kernel,
        (len(pupils[0].projection.layout.tiles),),
        rows=rows,
        cols=cols,
        RULES=gpu.lower(step.rules(), DIVIDE=_divide),
        FROZEN=tuple(pupil.frozen for pupil in pupils),
        PERIODIC=tuple(pupil.projection.layout.source.periodic for pupil in pupils),
        NORMALISE=step.normalise,
        SPAN=span,
        PARTS=parts,
        num_warps=warps,
        num_stages=1,
        **_overlap(activity),
    )
    tables, rates = _tables([pupil.projection for pupil in pupils]), activity.new_tensor([p.rate for p in pupils])
    return functools.partial(launch, tables, tuple(sources), activity, step.mask, starts, rates)
