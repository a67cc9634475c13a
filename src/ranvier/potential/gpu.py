"""Triton kernels. A program is one warp with a tile of one row's elements or, `ACROSS`, one element of many rows."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ranvier.potential import mixture, table
from ranvier.potential.layout import Layout, parameter_strides
from ranvier.runtime import gpu
from ranvier.runtime.strides import ceil_div

LOWEST, HIGHEST, NARROWEST, WIDEST, TOP_LEVEL, HEADER = map(tl.constexpr, range(mixture.HEADER + 1))
CELL = tl.constexpr(table.CELL)

SHORT_ROW = 12  # rows with fewer elements are tiled across
SMALL_TILE, FORWARD_TILE, BACKWARD_TILE, TABLE_TILE = 64, 256, 256, 256
TABLE_TERMS = 1 << 25  # below this many terms the table's launch costs more than it saves
WARPS_PER_PROCESSOR = 32

_rate_of = gpu.lower(mixture.rate_of)
_cell_of = gpu.lower(table.cell_of)
_interpolate = gpu.lower(table.interpolate)


@triton.jit
def _fetch(packed, slot):
    return tl.load(packed[0] + slot * packed[1])


@triton.jit
def _anywhere(mask):
    return tl.max(mask.to(tl.int32)) > 0


@triton.jit
def _deposit_along(sink, slot, terms):
    start, _, begun, _ = sink
    total = tl.sum(terms)
    tl.store(start + slot, total, not begun)
    # One thread owns this sum, so its order is fixed. An atomic spares the wait for a load.
    tl.atomic_add(start + slot, total, begun, sem="relaxed")


@triton.jit
def _deposit_across(sink, slot, terms):
    start, step, begun, live = sink
    tl.store(start + slot * step, tl.load(start + slot * step, live & begun, 0.0) + terms, live)


@triton.jit
def _locate(group, tile, rows, elements, middle, inner, TILE: tl.constexpr, ACROSS: tl.constexpr):
    """A tile's row, its indices along the three axes, and which lanes are live. The rest repeat a live one."""
    lane = tl.arange(0, TILE)
    if ACROSS:
        live = group * TILE + lane < rows
        row = tl.minimum(group * TILE + lane, rows - 1)
        flat = row * elements + tile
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


def _unspecialised(kernel: Any) -> Any:
    """Compile once for all sizes, strides and alignments: these kernels are bound by arithmetic."""
    code = kernel.__code__
    names = [name for name in code.co_varnames[: code.co_argcount] if not name.isupper()]
    return triton.jit(kernel, do_not_specialize=names)


jit = _unspecialised


@jit
def _pack_kernel(
    packed, weights, means, widths, rows, channels, count, row_step, slot_step,
    w0, w1, w2, m0, m1, m2, s0, s1, s2,
    SHARED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    real = packed.dtype.element_ty
    row = tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), rows - 1)[:, None]
    start = packed + row * row_step
    step = slot_step.to(tl.int64)
    lowest = tl.full((ROWS, BLOCK), float("inf"), real)
    narrowest, highest, widest, top = lowest, -lowest, -lowest, -lowest
    for block in range(0, count, BLOCK):
        k = tl.minimum(block + tl.arange(0, BLOCK), count - 1).to(tl.int64)[None, :]
        index = (row // channels, row % channels, k)
        weight = tl.load(weights + _at(index, w0, w1, w2)).to(real)
        mean = tl.load(means + _at(index, m0, m1, m2)).to(real)
        width = tl.load(widths + _at(index, s0, s1, s2)).to(real)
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


@jit
def _table_kernel(cubics, packed, slots, count, cells, FIT: tl.constexpr, TILE: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * TILE
    cell = (index % cells + tl.arange(0, TILE)).to(tl.float32)
    cubic, edge, base = FIT(cell, cells.to(tl.float32), (packed + index // cells * slots, 1), count.to(tl.int64))
    start = cubics + (index + tl.arange(0, TILE)) * CELL
    for power in tl.static_range(4):
        tl.store(start + power, cubic[power])
    tl.store(start + 4, edge)
    tl.store(start + 5, base)


@triton.jit
def _look_up(x, cubics, cells, middle, reach):
    start = cubics + _cell_of(x, middle, reach, cells.to(tl.float32)).to(tl.int32)[:, None] * CELL
    four = tl.multiple_of(start + tl.arange(0, 4)[None, :], (4, 16))
    even, odd = tl.split(tl.load(four).reshape(x.shape[0], 2, 2))
    c0, c2 = tl.split(even)
    c1, c3 = tl.split(odd)
    edge, base = tl.split(tl.load(tl.multiple_of(start + 4 + tl.arange(0, 2)[None, :], (4, 16))))
    return _interpolate(x, (c0, c1, c2, c3), edge, base)


@jit
def _forward_kernel(
    xs, widths, packed, cubics, potentials, activations, for_potential, for_activation,
    rows, elements, middle, inner, slots, count, cells, groups, parts, rows_first,
    x0, x1, x2, s0, s1, s2, o0, o1, o2,
    SUMMARISE: tl.constexpr, DERIVATIVES: tl.constexpr, EXTENT: tl.constexpr, TILE: tl.constexpr,
    ACROSS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    real = packed.dtype.element_ty
    count = count.to(tl.int64)
    group, tile = _split(groups, parts, rows_first, INDEX)
    row, index, live = _locate(group, tile, rows, elements, middle, inner, TILE, ACROSS)
    own = _packed_row(packed, row, rows, slots, ACROSS)
    x = tl.load(xs + _at(index, x0, x1, x2)).to(real)
    out = _at(index, o0, o1, o2)
    if cubics is None:
        rate = _rate_of(tl.load(widths + _at(index, s0, s1, s2)).to(real))
        potential, activation, _ = DERIVATIVES(x, SUMMARISE(x, rate, own, count))
    else:
        centre, reach = EXTENT(own)
        potential, activation = _look_up(x, cubics + row * cells * CELL, cells, centre, reach)
        missed = activation != activation
        if _anywhere(missed):
            rate = tl.zeros_like(x) + _rate_of(_fetch(own, NARROWEST))
            summed = DERIVATIVES(x, SUMMARISE(x, rate, own, count))
            potential, activation = tl.where(missed, summed[0], potential), tl.where(missed, summed[1], activation)
    tl.store(potentials + out, potential, live & (for_potential != 0))
    tl.store(activations + out, activation, live & (for_activation != 0))


@jit
def _backward_kernel(
    xs, widths, packed, g_potentials, g_activations, grad_xs, sums, width_sums, has_g_potential, has_g_activation,
    for_x, for_width, width_per_element, rows, elements, middle, inner, slots, count, outputs, groups, parts, tiles,
    rows_first, x0, x1, x2, s0, s1, s2, o0, o1, o2, p0, p1, p2, a0, a1, a2,
    SUMMARISE: tl.constexpr, ELEMENTS: tl.constexpr, COMPONENTS: tl.constexpr, TILE: tl.constexpr,
    ACROSS: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    real = packed.dtype.element_ty
    count = count.to(tl.int64)
    group, part = _split(groups, parts, rows_first, INDEX)
    for tile in range(part, tiles, parts):
        row, index, live = _locate(group, tile, rows, elements, middle, inner, TILE, ACROSS)
        own = _packed_row(packed, row, rows, slots, ACROSS)
        x = tl.load(xs + _at(index, x0, x1, x2)).to(real)
        summary = SUMMARISE(x, _rate_of(tl.load(widths + _at(index, s0, s1, s2)).to(real)), own, count)
        g_potential = tl.load(g_potentials + _at(index, p0, p1, p2), live & (has_g_potential != 0), 0.0).to(real)
        g_activation = tl.load(g_activations + _at(index, a0, a1, a2), live & (has_g_activation != 0), 0.0).to(real)
        grad_x, grad_width = ELEMENTS(x, summary, g_potential, g_activation)
        tl.store(grad_xs + _at(index, o0, o1, o2), grad_x, live & (for_x != 0))
        if for_width != 0:
            if width_per_element != 0:
                tl.store(width_sums + (index[0] * middle + index[1]) * inner + index[2], grad_width, live)
            elif ACROSS:
                _deposit_across((width_sums + part * rows + row, 0, tile > part, live), 0, grad_width)
            else:
                _deposit_along((width_sums + part * rows + row, 0, tile > part, live), 0, grad_width)
        if COMPONENTS is not None:
            start, step = _packed_row(sums + part.to(tl.int64) * rows * outputs, row, rows, outputs, ACROSS)
            COMPONENTS(x, summary, g_potential, g_activation, own, count, (start, step, tile > part, live))


@cache
def _lowered(
    function: Any, shared: bool, dtype: torch.dtype, across: bool = False, wanted: tuple[bool, ...] = ()
) -> Any:
    hooks = {"fetch": _fetch, "anywhere": _anywhere, "deposit": _deposit_across if across else _deposit_along}
    return gpu.lower(function, **hooks, **mixture.constants(shared, dtype, wanted))


def _is_across(layout: Layout) -> bool:
    return layout.elements < SHORT_ROW


def _index_type(x: Tensor, *others: Tensor) -> Any:
    """Narrow offsets, which save a third of the registers, unless a tensor is too large for them."""
    reach = max(x.numel(), *(tensor.untyped_storage().nbytes() // tensor.element_size() for tensor in (x, *others)))
    return tl.int32 if reach < 2**31 - 2**20 else tl.int64


def _pack(layout: Layout, weights: Tensor, means: Tensor, widths: Tensor, dtype: torch.dtype) -> Tensor:
    packed = torch.empty(layout.rows * layout.slots, dtype=dtype, device=weights.device)
    across = _is_across(layout)
    rows, block = (32, 8) if across else (1, 128)
    gpu.launch(
        _pack_kernel, (ceil_div(layout.rows, rows),), packed, weights, means, widths,
        layout.rows, layout.row_shape[1], layout.components, *((1, layout.rows) if across else (layout.slots, 1)),
        *parameter_strides(weights), *parameter_strides(means), *parameter_strides(widths),
        SHARED=layout.shared, ROWS=rows, BLOCK=block, num_warps=1,
    )  # fmt: skip
    return packed


def _tiling(layout: Layout, x: Tensor, large: int) -> tuple[int, int, int, int]:
    """The tile, the groups of rows, the tiles in each, and whether rows lie nearer in memory than tiles."""
    if _is_across(layout):
        return SMALL_TILE, ceil_div(layout.rows, SMALL_TILE), layout.elements, 1
    fills_card = layout.rows * layout.elements >= 8 * large * gpu.card(x).processors
    wastes_little = 4 * (-layout.elements % large) <= layout.elements
    tile = large if fills_card and wastes_little else SMALL_TILE
    return tile, layout.rows, ceil_div(layout.elements, tile), int(layout.strides(x)[2] > 1)


def forward(
    layout: Layout, x: Tensor, parameters: tuple[Tensor, Tensor, Tensor], outputs: list[Tensor], dtype: torch.dtype
) -> None:
    """Fill the potential and the activation; an empty one is skipped."""
    packed, widths, shared = _pack(layout, *parameters, dtype), parameters[2], layout.shared
    cells = layout.table_cells(dtype) if layout.rows * layout.elements * layout.components >= TABLE_TERMS else 0
    cubics = None
    if cells:
        cubics = packed.new_empty(layout.rows * cells * table.CELL)
        gpu.launch(
            _table_kernel, (layout.rows * cells // SMALL_TILE,), cubics, packed, layout.slots, layout.components, cells,
            FIT=_lowered(table.fit, shared, dtype), TILE=SMALL_TILE, num_warps=1,
        )  # fmt: skip
    tile, groups, tiles, rows_first = _tiling(layout, x, TABLE_TILE if cells else FORWARD_TILE)
    wanted = [int(output.numel() > 0) for output in outputs]
    gpu.launch(
        _forward_kernel, (groups * tiles,), x, widths, packed, cubics, *outputs, *wanted,
        layout.rows, layout.elements, *layout.sizes[1:], layout.slots, layout.components, cells, groups, tiles,
        rows_first, *layout.strides(x), *layout.width_strides(widths), *layout.strides(outputs[wanted[1]]),
        SUMMARISE=_lowered(mixture.summarise, shared, dtype), DERIVATIVES=_lowered(mixture.derivatives, shared, dtype),
        EXTENT=_lowered(table.extent, shared, dtype), TILE=tile, ACROSS=_is_across(layout),
        INDEX=_index_type(x, widths), num_warps=1,
    )  # fmt: skip


def backward(
    layout: Layout,
    x: Tensor,
    parameters: tuple[Tensor, Tensor, Tensor],
    incoming: list[Tensor | None],
    grad_x: Tensor,
    wanted: tuple[bool, bool, bool],
    for_width: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Fill `grad_x` unless it is empty, and return the parts of the other gradients, as `Layout.sums` makes them."""
    packed, widths, shared, across = _pack(layout, *parameters, dtype), parameters[2], layout.shared, _is_across(layout)
    tile, groups, tiles, rows_first = _tiling(layout, x, BACKWARD_TILE)
    parts = layout.parts(tiles, ceil_div(4 * WARPS_PER_PROCESSOR * gpu.card(x).processors, groups))
    sums, width_sums = layout.sums(packed, parts, sum(wanted), for_width, across)
    g_potential, g_activation = (x if gradient is None else gradient for gradient in incoming)
    for_x = grad_x.numel() > 0
    gpu.launch(
        _backward_kernel, (groups * parts,), x, widths, packed, g_potential, g_activation, grad_x, sums, width_sums,
        int(incoming[0] is not None), int(incoming[1] is not None), int(for_x), int(for_width),
        int(layout.width_per_element), layout.rows, layout.elements, *layout.sizes[1:], layout.slots,
        layout.components, sum(wanted) * layout.components, groups, parts, tiles, rows_first,
        *layout.strides(x), *layout.width_strides(widths), *layout.strides(grad_x if for_x else x),
        *layout.strides(g_potential), *layout.strides(g_activation),
        SUMMARISE=_lowered(mixture.summarise, shared, dtype),
        ELEMENTS=_lowered(mixture.element_gradients, shared, dtype),
        COMPONENTS=_lowered(mixture.component_gradients, shared, dtype, across, wanted) if any(wanted) else None,
        TILE=tile, ACROSS=across, INDEX=_index_type(x, widths, g_potential, g_activation), num_warps=1,
    )  # fmt: skip
    return sums, width_sums
