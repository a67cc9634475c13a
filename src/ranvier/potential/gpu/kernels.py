"""Triton kernels. A program is one warp with a tile of one row's elements or, `ACROSS`, of many rows."""

from typing import Any

import triton
import triton.language as tl

from ranvier.potential import mixture, table
from ranvier.runtime import gpu

LOWEST, HIGHEST, NARROWEST, WIDEST, TOP_LEVEL, HEADER = map(tl.constexpr, range(mixture.HEADER + 1))
CELL, SHRINK = tl.constexpr(table.CELL), tl.constexpr(mixture.SHRINK)

_rate_of = gpu.lower(mixture.rate_of)
_cell_of = gpu.lower(table.cell_of)
_interpolate = gpu.lower(table.interpolate)


def unspecialised_jit(kernel: Any) -> Any:
    """Compile once for all sizes, strides and alignments: these kernels are bound by arithmetic."""
    code = kernel.__code__
    names = [name for name in code.co_varnames[: code.co_argcount] if not name.isupper()]
    return triton.jit(kernel, do_not_specialize=names)


@triton.jit
def fetch(packed, slot):
    return tl.load(packed[0] + slot * packed[1])


@triton.jit
def anywhere(mask):
    return tl.max(mask.to(tl.int32)) > 0


@triton.jit
def deposit_along(sink, slot, terms):
    start, _, begun, _ = sink
    total = tl.sum(terms)
    tl.store(start + slot, total, not begun)
    # One thread owns this sum, so its order is fixed. An atomic spares the wait for a load.
    tl.atomic_add(start + slot, total, begun, sem="relaxed")


@triton.jit
def deposit_across(sink, slot, terms):
    start, step, begun, live = sink
    tl.store(start + slot * step, tl.load(start + slot * step, live & begun, 0.0) + terms, live)


@triton.jit
def _locate(group, tile, span, rows, elements, middle, inner, TILE: tl.constexpr, ACROSS: tl.constexpr):
    """A tile's row, its indices along the three axes, and which lanes are live. The rest repeat a live one.

    `ACROSS`, the groups cover `span` places: one element of every row, then the next element, and so on.
    """
    lane = tl.arange(0, TILE)
    if ACROSS:
        live = group * TILE + lane < span
        place = tl.minimum(group * TILE + lane, span - 1)
        row = place % rows
        flat = row * elements + tile + place // rows
        outer, last = flat // inner, flat % inner
        first, second = outer // middle, outer % middle
    else:
        row = group
        used = tl.minimum(elements - tile * TILE, TILE).to(tl.int32)
        live = lane < used
        start = row * elements + tile * TILE
        line = start // inner
        last = start - line * inner + tl.minimum(lane, used - 1)
        first, second = 0 * lane + line // middle, 0 * lane + line % middle
        if start - line * inner + used > inner:
            outer = line + last // inner
            first, second, last = outer // middle, outer % middle, last % inner
    return row, (first, second, last), live


@triton.jit
def _packed_row(packed, row, rows, slots, ACROSS: tl.constexpr):
    """Where a row's slots start, and the step between them."""
    if ACROSS:
        result = packed + row, rows.to(tl.int64)
    else:
        result = packed + row.to(tl.int64) * slots, 1
    return result


@triton.jit
def _at(index, stride0, stride1, stride2):
    return index[0] * stride0 + index[1] * stride1 + index[2] * stride2


@triton.jit
def _split(groups, parts, rows_first, INDEX: tl.constexpr):
    """This program's rows and part. Neighbouring programs take whichever lie nearer in memory."""
    program = tl.program_id(0)
    group = tl.where(rows_first != 0, program % groups, program // parts)
    return group.to(INDEX), tl.where(rows_first != 0, program // groups, program % parts).to(INDEX)


@triton.jit
def _pack(packed, row, steps, parameters, strides, channels, count, SHARED: tl.constexpr, BLOCK: tl.constexpr):
    """Write the mixtures of a column of rows."""
    real = packed.dtype.element_ty
    weights, means, widths = parameters
    w0, w1, w2, m0, m1, m2, d0, d1, d2 = strides
    start, step = packed + row * steps[0], steps[1]
    lowest = tl.full((row.shape[0], BLOCK), float("inf"), real)
    narrowest, highest, widest, top = lowest, -lowest, -lowest, -lowest
    for block in range(0, count, BLOCK):
        k = tl.minimum(block + tl.arange(0, BLOCK), count - 1).to(tl.int64)[None, :]
        index = (row // channels, row % channels, k)
        weight = tl.load(weights + _at(index, w0, w1, w2)).to(real)
        mean = tl.load(means + _at(index, m0, m1, m2)).to(real)
        width = tl.load(widths + _at(index, d0, d1, d2)).to(real)
        level = tl.log2(weight) + 0.0 * mean
        slot = start + (HEADER + (2 if SHARED else 3) * k) * step
        if not SHARED:
            level += tl.log2(_rate_of(width))
            tl.store(slot + 2 * step, _rate_of(width))
        tl.store(slot, mean)
        tl.store(slot + step, level)
        counts = weight > 0.0
        lowest = tl.where(counts & (mean < lowest), mean, lowest)
        highest = tl.where(counts & (mean > highest), mean, highest)
        narrowest, widest = tl.minimum(narrowest, width), tl.maximum(widest, width)
        top = tl.maximum(top, level)
    lowest, highest = tl.min(lowest, 1, keep_dims=True), tl.max(highest, 1, keep_dims=True)
    tl.store(start + LOWEST * step, tl.where(lowest <= highest, lowest, 0.0))
    tl.store(start + HIGHEST * step, tl.where(lowest <= highest, highest, 0.0))
    tl.store(start + NARROWEST * step, tl.min(narrowest, 1, keep_dims=True))
    tl.store(start + WIDEST * step, tl.max(widest, 1, keep_dims=True))
    tl.store(start + TOP_LEVEL * step, tl.max(top, 1, keep_dims=True))


@unspecialised_jit
def pack_kernel(
    packed, weights, means, widths, rows, channels, count, row_step, slot_step, w0, w1, w2, m0, m1, m2, d0, d1, d2,
    SHARED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), rows - 1)[:, None]
    steps, strides = (row_step, slot_step.to(tl.int64)), (w0, w1, w2, m0, m1, m2, d0, d1, d2)
    _pack(packed, row, steps, (weights, means, widths), strides, channels, count, SHARED, BLOCK)


@triton.jit
def _pack_own(packed, row, slots, parameters, strides, channels, count, SHARED: tl.constexpr):
    """Spares a small call a launch. The programs of a row all write the same values."""
    _pack(packed, tl.zeros((1, 1), tl.int64) + row, (slots, 1), parameters, strides, channels, count, SHARED, 64)
    tl.debug_barrier()


@unspecialised_jit
def table_kernel(cubics, packed, row_step, slot_step, count, cells, FIT: tl.constexpr, TILE: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * TILE
    cell = (index % cells + tl.arange(0, TILE)).to(tl.float32)
    cubic, edge, base = FIT(
        cell, cells.to(tl.float32), (packed + index // cells * row_step, slot_step), count.to(tl.int64)
    )
    start = cubics + (index + tl.arange(0, TILE)) * CELL
    for power in tl.static_range(4):
        tl.store(start + power, cubic[power])
    tl.store(start + 4, edge)
    tl.store(start + 5, base)


@triton.jit
def _look_up(x, cubics, row, cells, middle, reach):
    start = cubics + (row * cells + _cell_of(x, middle, reach, cells.to(tl.float32)).to(tl.int32))[:, None] * CELL
    four = tl.multiple_of(start + tl.arange(0, 4)[None, :], (4, 16))
    even, odd = tl.split(tl.load(four).reshape(x.shape[0], 2, 2))
    c0, c2 = tl.split(even)
    c1, c3 = tl.split(odd)
    edge, base = tl.split(tl.load(tl.multiple_of(start + 4 + tl.arange(0, 2)[None, :], (4, 16))))
    return _interpolate(x, (c0, c1, c2, c3), edge, base)


@unspecialised_jit
def forward_kernel(
    xs, weights, means, widths, packed, cubics, potentials, activations, for_potential, for_activation, span,
    rows, channels, elements, middle, inner, slots, count, cells, groups, parts, rows_first,
    x0, x1, x2, s0, s1, s2, o0, o1, o2, w0, w1, w2, m0, m1, m2, d0, d1, d2,
    SUMMARISE: tl.constexpr, DERIVATIVES: tl.constexpr, EXTENT: tl.constexpr,
    TILE: tl.constexpr, ACROSS: tl.constexpr, INDEX: tl.constexpr, PACKS: tl.constexpr, SHARED: tl.constexpr,
):  # fmt: skip
    real = packed.dtype.element_ty
    count = count.to(tl.int64)
    group, tile = _split(groups, parts, rows_first, INDEX)
    if PACKS:
        strides = w0, w1, w2, m0, m1, m2, d0, d1, d2
        _pack_own(packed, group, slots, (weights, means, widths), strides, channels, count, SHARED)
    row, index, live = _locate(group, tile, span, rows, elements, middle, inner, TILE, ACROSS)
    own = _packed_row(packed, row, rows, slots, ACROSS)
    x = tl.load(xs + _at(index, x0, x1, x2)).to(real)
    out = _at(index, o0, o1, o2)
    if cubics is None:
        rate = _rate_of(tl.load(widths + _at(index, s0, s1, s2)).to(real))
        potential, activation, _ = DERIVATIVES(x, SUMMARISE(x, rate, own, count))
    else:
        centre, reach = EXTENT(own)
        potential, activation = _look_up(x, cubics, row, cells, centre, reach)
        missed = activation != activation
        if anywhere(missed):
            rate = tl.zeros_like(x) + _rate_of(fetch(own, NARROWEST))
            summed = DERIVATIVES(x, SUMMARISE(x, rate, own, count))
            potential, activation = tl.where(missed, summed[0], potential), tl.where(missed, summed[1], activation)
    tl.store(potentials + out, potential, live & (for_potential != 0))
    tl.store(activations + out, activation, live & (for_activation != 0))


@unspecialised_jit
def backward_kernel(
    xs, weights, means, widths, packed, g_potentials, g_activations, grad_xs, grad_widths,
    has_g_potential, has_g_activation, for_x, for_each_width, for_row_width, outputs, tiles,
    rows, channels, elements, middle, inner, slots, count, groups, parts, rows_first,
    x0, x1, x2, s0, s1, s2, o0, o1, o2, p0, p1, p2, a0, a1, a2, w0, w1, w2, m0, m1, m2, d0, d1, d2,
    SUMMARISE: tl.constexpr, ELEMENTS: tl.constexpr, COMPONENTS: tl.constexpr, DEPOSIT: tl.constexpr,
    TILE: tl.constexpr, ACROSS: tl.constexpr, INDEX: tl.constexpr, PACKS: tl.constexpr, SHARED: tl.constexpr,
):  # fmt: skip
    real = packed.dtype.element_ty
    count = count.to(tl.int64)
    group, part = _split(groups, parts, rows_first, INDEX)
    if PACKS:
        strides = w0, w1, w2, m0, m1, m2, d0, d1, d2
        _pack_own(packed, group, slots, (weights, means, widths), strides, channels, count, SHARED)
    sums = packed + rows.to(tl.int64) * slots
    for tile in range(part, tiles, parts):
        row, index, live = _locate(group, tile, rows, rows, elements, middle, inner, TILE, ACROSS)
        own = _packed_row(packed, row, rows, slots, ACROSS)
        x = tl.load(xs + _at(index, x0, x1, x2)).to(real)
        summary = SUMMARISE(x, _rate_of(tl.load(widths + _at(index, s0, s1, s2)).to(real)), own, count)
        g_potential = tl.load(g_potentials + _at(index, p0, p1, p2), live & (has_g_potential != 0), 0.0).to(real)
        g_activation = tl.load(g_activations + _at(index, a0, a1, a2), live & (has_g_activation != 0), 0.0).to(real)
        grad_x, grad_width = ELEMENTS(x, summary, g_potential, g_activation)
        tl.store(grad_xs + _at(index, o0, o1, o2), grad_x, live & (for_x != 0))
        if for_each_width != 0:
            tl.store(grad_widths + (index[0] * middle + index[1]) * inner + index[2], grad_width, live)
        start, step = _packed_row(sums + part.to(tl.int64) * rows * outputs, row, rows, outputs, ACROSS)
        if for_row_width != 0:
            DEPOSIT((start, step, tile > part, live), outputs - 1, grad_width)
        if COMPONENTS is not None:
            COMPONENTS(x, summary, g_potential, g_activation, own, count, (start, step, tile > part, live))


@triton.jit
def _add_parts(totals, sums, count, shape, limit, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    rows, parts, outputs, row_step, slot_step = shape
    start = tl.program_id(0).to(tl.int64) * BLOCK
    if start < rows.to(tl.int64) * count:
        index = start + tl.arange(0, BLOCK)
        live = index // count < rows
        total = tl.zeros((PARTS, BLOCK), sums.dtype.element_ty)
        own = sums + (index // count * row_step + index % count * slot_step)[None, :]
        for first in range(0, parts, PARTS):
            part = (first + tl.arange(0, PARTS).to(tl.int64))[:, None]
            total += tl.load(own + part * rows * outputs, live[None, :] & (part < parts), 0.0)
        result = tl.sum(total, 0)
        if limit is not None:
            result = tl.where(result > limit, limit, tl.where(result < -limit, -limit, result)) * (1.0 / SHRINK)
        tl.store(totals + index, result, live)


@unspecialised_jit
def total_kernel(
    grad_weights, grad_means, grad_widths, packed, limit: tl.float64, of_weights, of_means, of_widths,
    rows, slots, parts, row_step, slot_step, PARTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Adds up each row's partial sums, which follow the packed mixtures, and brings the weights' back to scale."""
    sums = packed + rows.to(tl.int64) * slots
    shape = rows, parts, of_weights + of_means + of_widths, row_step, slot_step
    step = slot_step.to(tl.int64)
    _add_parts(grad_weights, sums, of_weights, shape, tl.full((), limit, sums.dtype.element_ty), PARTS, BLOCK)
    _add_parts(grad_means, sums + of_weights * step, of_means, shape, None, PARTS, BLOCK)
    _add_parts(grad_widths, sums + (of_weights + of_means) * step, of_widths, shape, None, PARTS, BLOCK)
