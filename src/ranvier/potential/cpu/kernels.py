"""Numba kernels. A vector holds elements of one row or, `ACROSS`, one element of several rows."""

import math

from ranvier.potential.mixture import (
    HEADER,
    HIGHEST,
    LOWEST,
    NARROWEST,
    TOP_LEVEL,
    WIDEST,
    component_gradients,
    derivatives,
    element_gradients,
    rate_of,
    summarise,
)
from ranvier.potential.table import CELL, cell_of, extent, fit, interpolate
from ranvier.runtime.maths import staged, xp
from ranvier.runtime.simd.values import FLOAT, INT

ROUNDER = 1.5 * 2.0**23 + 127  # adding it leaves the nearest whole number, as a float32's exponent, in the low bits
POWER_SERIES = (
    1.0,
    0.693146978,
    0.240222421,
    0.0555073374,
    0.00967151264,
    0.00132647291,
)  # 2**x on [-1/2, 1/2] to 1e-7

# Set for each kernel variant.
SHARED = ACROSS = TABLE = FOR_COMPONENTS = False


@staged
def fetch(packed, slot):
    start, step, count = packed
    return xp.load(start + slot * step, count) if ACROSS else start[slot]


@staged
def anywhere(mask):
    return xp.any(mask)


@staged
def deposit(sink, slot, terms):
    xp.store(sink + slot * xp.LANES, xp.load(sink + slot * xp.LANES) + terms)


@staged
def power_of_two(exponent):
    """As `xp.exp2`, less its upper bound and two of its terms."""
    exponent = xp.maximum(exponent, -127.0)
    shifted = exponent + ROUNDER
    fraction, total = exponent - (shifted - ROUNDER), POWER_SERIES[-1]
    for coefficient in POWER_SERIES[-2::-1]:
        total = xp.fma(total, fraction, coefficient)
    return total * (shifted.bitcast(INT) << 23).bitcast(FLOAT)


@staged
def _row_of(packed, group, shape, slots):
    rows = shape[0]
    if ACROSS:
        return packed + group * xp.LANES, rows, rows - group * xp.LANES
    return packed + group * slots, 1, 1


@staged
def _locate(group, tile, shape):
    """A tile's first flat index, its indices along the three axes, its live lanes, and whether they lie on one line."""
    rows, elements, middle, inner = shape
    if ACROSS:
        flat, count = group * xp.LANES * elements + tile, xp.minimum(rows - group * xp.LANES, xp.LANES)
    else:
        flat, count = group * elements + tile * xp.LANES, xp.minimum(elements - tile * xp.LANES, xp.LANES)
    line = flat // inner
    index = line // middle, line % middle, flat - line * inner
    return flat, index, count, (index[2] + count <= inner) & ((elements == 1) if ACROSS else True)


@staged
def _offset(index, strides):
    return index[0] * strides[0] + index[1] * strides[1] + index[2] * strides[2]


@staged
def _lane_offset(flat, lane, shape, strides):
    _, elements, middle, inner = shape
    flat = flat + lane * (elements if ACROSS else 1)
    return _offset((flat // inner // middle, flat // inner % middle, flat % inner), strides)


def _read(operand, place, shape, spare):
    start, strides = operand
    flat, index, count, straight = place
    if straight:
        return xp.load(start + _offset(index, strides), count, strides[2])
    for lane in range(count):
        spare[lane] = start[_lane_offset(flat, lane, shape, strides)]
    return xp.load(spare, count)


def _write(operand, value, place, shape):
    start, strides = operand
    flat, index, count, straight = place
    if straight:
        xp.store(start + _offset(index, strides), value, count, strides[2])
    else:
        for lane in range(count):
            start[_lane_offset(flat, lane, shape, strides)] = value[lane]


@staged
def _rates(width, count):
    return rate_of(xp.where(xp.arange() < count, width, 1.0))


@staged
def _store_cells(start, cubic, edge, base):
    for field, value in enumerate((*cubic, edge, base)):
        xp.store(start + field, value, None, CELL)


@staged
def _look_up(x, table):
    cubics, cells, (middle, reach) = table
    index = xp.integer(cell_of(x, middle, reach, xp.real(cells))) * CELL
    # Whole cells are loaded and then transposed, in a quarter of the instructions of a gather for each field.
    vectors = [xp.load(cubics + index[lane]) for lane in range(xp.LANES)]
    first_halves = [*range(CELL), *range(xp.LANES, xp.LANES + CELL)]
    vectors = [xp.shuffle(*vectors[lane : lane + 2], first_halves) for lane in range(0, xp.LANES, 2)]
    for _ in range(3):
        pairs = [vectors[lane : lane + 2] for lane in range(0, CELL, 2)]
        vectors = [xp.shuffle(*pair, list(range(odd, 2 * xp.LANES, 2))) for odd in (0, 1) for pair in pairs]
    c0, c1, c2, c3, edge, base = vectors[:6]
    return interpolate(x, (c0, c1, c2, c3), edge, base)


def through_table(x, table, own, count):
    """The potential and the activation, summed directly for the lanes whose cells failed."""
    potential, activation = _look_up(x, table)
    missed = activation != activation
    if xp.any(missed):
        summed = derivatives(x, summarise(x, rate_of(xp.full(fetch(own, NARROWEST))), own, count))
        potential, activation = xp.where(missed, summed[0], potential), xp.where(missed, summed[1], activation)
    return potential, activation


@staged
def _parameters(operands, index, count):
    return tuple(xp.load(start + _offset(index, strides), count, strides[2]) for start, strides in operands)


def pack_kernel(row, packed, steps, operands, channels, count):
    start, step, fields = packed + row * steps[0], steps[1], 2 if SHARED else 3
    lowest, narrowest = xp.full(math.inf), xp.full(math.inf)
    highest, widest, top = -lowest, -lowest, -lowest
    for k in range(0, count, xp.LANES):
        weight, mean, width = _parameters(operands, (row // channels, row % channels, k), count - k)
        level, slot = xp.log2(weight) + 0.0 * mean, start + (HEADER + fields * k) * step
        if not SHARED:
            level += xp.log2(rate_of(width))
            xp.store(slot + 2 * step, rate_of(width), count - k, fields * step)
        xp.store(slot, mean, count - k, fields * step)
        xp.store(slot + step, level, count - k, fields * step)
        lowest = xp.where((weight > 0.0) & (mean < lowest), mean, lowest)
        highest = xp.where((weight > 0.0) & (mean > highest), mean, highest)
        narrowest = xp.where((xp.arange() < count - k) & (width < narrowest), width, narrowest)
        widest, top = xp.maximum(widest, width), xp.maximum(top, level)
    weighted = xp.min(lowest) <= xp.max(highest)
    start[LOWEST * step] = xp.where(weighted, xp.min(lowest), 0.0)
    start[HIGHEST * step] = xp.where(weighted, xp.max(highest), 0.0)
    start[NARROWEST * step] = xp.min(narrowest)
    start[WIDEST * step] = xp.max(widest)
    start[TOP_LEVEL * step] = xp.max(top)


def table_kernel(task, cubics, packed, slots, count, cells):
    index = task * xp.LANES
    cell = xp.real(xp.arange() + index % cells)
    cubic, edge, base = fit(cell, xp.real(cells), (packed + index // cells * slots, 1, 1), count)
    _store_cells(cubics + index * CELL, cubic, edge, base)


def forward_kernel(task, xs, widths, packed, cubics, outputs, wanted, shape, slots, count, cells, work, spare):
    _, parts, tiles = work
    group, part = task // parts, task % parts
    own = _row_of(packed, group, shape, slots)
    table = cubics + group * cells * CELL, cells, extent(own)
    for tile in range(tiles * part // parts, tiles * (part + 1) // parts):
        place = _locate(group, tile, shape)
        x = _read(xs, place, shape, spare)
        if TABLE:
            potential, activation = through_table(x, table, own, count)
        else:
            rate = _rates(_read(widths, place, shape, spare), place[2])
            potential, activation, _ = derivatives(x, summarise(x, rate, own, count))
        if wanted[0]:
            _write(outputs[0], potential, place, shape)
        if wanted[1]:
            _write(outputs[1], activation, place, shape)


def backward_kernel(
    task,
    xs,
    widths,
    packed,
    incoming,
    grad_xs,
    grad_widths,
    sums,
    flags,
    shape,
    slots,
    count,
    outputs,
    work,
    spare,
    sink,
):
    _, parts, tiles = work
    has_g_potential, has_g_activation, for_x, for_each_width, for_row_width = flags
    rows, _, middle, inner = shape
    group, part = task // parts, task % parts
    own = _row_of(packed, group, shape, slots)
    for slot in range(outputs):
        xp.store(sink + slot * xp.LANES, 0.0)
    for tile in range(tiles * part // parts, tiles * (part + 1) // parts):
        place = _locate(group, tile, shape)
        x = _read(xs, place, shape, spare)
        summary = summarise(x, _rates(_read(widths, place, shape, spare), place[2]), own, count)
        g_potential = _read(incoming[0], place, shape, spare) if has_g_potential else xp.full(0.0)
        g_activation = _read(incoming[1], place, shape, spare) if has_g_activation else xp.full(0.0)
        grad_x, grad_width = element_gradients(x, summary, g_potential, g_activation)
        if for_x:
            _write(grad_xs, grad_x, place, shape)
        if for_each_width:
            _write((grad_widths, (middle * inner, inner, 1)), grad_width, place, shape)
        if for_row_width:
            deposit(sink, outputs - 1, grad_width)
        if FOR_COMPONENTS:
            component_gradients(x, summary, g_potential, g_activation, own, count, sink)
    for slot in range(outputs):
        _hand_in(sums + part * rows * outputs, group, shape, outputs, slot, xp.load(sink + slot * xp.LANES))


@staged
def _hand_in(sums, group, shape, slots, slot, lanes):
    start, step, count = _row_of(sums, group, shape, slots)
    if ACROSS:
        xp.store(start + slot * step, lanes, count)
    else:
        start[slot] = xp.sum(lanes)
