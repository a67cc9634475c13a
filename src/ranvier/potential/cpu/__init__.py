"""Numba kernels. A vector holds elements of one row or, `ACROSS`, one element of several rows."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ranvier.potential import mixture
from ranvier.potential.layout import Layout, Wanted
from ranvier.potential.mixture import (
    NARROWEST,
    component_gradients,
    derivatives,
    element_gradients,
    rate_of,
    summarise,
)
from ranvier.potential.table import CELL, cell_of, extent, fit, interpolate
from ranvier.runtime import cpu
from ranvier.runtime.maths import staged, xp
from ranvier.runtime.strides import ceil_div

SHORT_ROW = 8  # rows with fewer elements are vectorised across
TASK_TILES = 128

# Set for each kernel variant.
ACROSS = TABLE = FOR_COMPONENTS = False


@staged
def _fetch(packed, slot):
    start, step, count = packed
    return xp.load(start + slot * step, count) if ACROSS else start[slot]


@staged
def _anywhere(mask):
    return xp.any(mask)


@staged
def _deposit(sink, slot, terms):
    xp.store(sink + slot * xp.LANES, xp.load(sink + slot * xp.LANES) + terms)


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
        summed = derivatives(x, summarise(x, rate_of(xp.full(_fetch(own, NARROWEST))), own, count))
        potential, activation = xp.where(missed, summed[0], potential), xp.where(missed, summed[1], activation)
    return potential, activation


def _table_kernel(task, cubics, packed, slots, count, cells):
    index = task * xp.LANES
    cell = xp.real(xp.arange() + index % cells)
    cubic, edge, base = fit(cell, xp.real(cells), (packed + index // cells * slots, 1, 1), count)
    _store_cells(cubics + index * CELL, cubic, edge, base)


def _forward_kernel(task, xs, widths, packed, cubics, outputs, wanted, shape, slots, count, cells, work, spare):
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


def _backward_kernel(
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
            _deposit(sink, outputs - 1, grad_width)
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


def _by_row(layout: Layout, like: Tensor, parts: int, slots: int) -> Tensor:
    """Room for (part, batch, channel, slot), laid out as `_row_of` reads it."""
    if _is_across(layout):
        return like.new_empty(parts, slots, *layout.row_shape).permute(0, 2, 3, 1)
    return like.new_empty(parts, *layout.row_shape, slots)


def pack(layout: Layout, parameters: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Each row's mixture, as `mixture` describes it."""
    weights, means, widths = (parameter.detach().to(dtype) for parameter in parameters)
    packed = _by_row(layout, weights, 1, layout.slots)[0]
    fields = packed[..., mixture.HEADER :].unflatten(-1, (layout.components, -1))
    levels = weights.log2() + 0.0 * means
    if not layout.shared:
        fields[..., 2] = rates = rate_of(widths)
        levels = levels + rates.log2()
    fields[..., 0], fields[..., 1] = means, levels
    lowest = means.where(weights > 0, math.inf).amin(-1)
    highest = means.where(weights > 0, -math.inf).amax(-1)
    packed[..., mixture.LOWEST], packed[..., mixture.HIGHEST] = lowest.nan_to_num(0, 0, 0), highest.nan_to_num(0, 0, 0)
    packed[..., mixture.TOP_LEVEL] = levels.amax(-1)
    if not layout.width_per_element:
        packed[..., mixture.NARROWEST], packed[..., mixture.WIDEST] = widths.amin(-1), widths.amax(-1)
    return packed


def _is_across(layout: Layout) -> bool:
    return layout.elements < SHORT_ROW


def _work(layout: Layout) -> tuple[int, int, int]:
    """The groups of rows, the tasks in each and its tiles. Threads play no part, so sums keep their order."""
    if _is_across(layout):
        return ceil_div(layout.rows, cpu.LANES), 1, layout.elements
    tiles = ceil_div(layout.elements, cpu.LANES)
    return layout.rows, layout.parts(tiles, ceil_div(tiles, TASK_TILES)), tiles


def options(layout: Layout, dtype: torch.dtype, wanted: tuple[bool, ...] = ()) -> dict[str, Any]:
    """The keywords of `cpu.launch` for a kernel that sums over this layout's mixtures."""
    return {
        "dtype": dtype,
        "parallel": layout.rows * layout.elements * layout.components >= 4 * cpu.PARALLEL_WORK,
        "fetch": _fetch,
        "anywhere": _anywhere,
        "deposit": _deposit,
        "ACROSS": _is_across(layout),
        **mixture.constants(layout.shared, dtype, wanted),
    }


def tabulate(layout: Layout, packed: Tensor, cells: int) -> Tensor:
    """Each row's table, (row, cell, `CELL`)."""
    # A vector that is loaded at the last cell reaches one cell further.
    cubics = packed.new_empty(layout.rows * cells + 1, CELL)[:-1].view(layout.rows, cells, CELL)
    tasks = layout.rows * cells // cpu.LANES
    sizes = layout.slots, layout.components, cells
    cpu.launch(_table_kernel, tasks, cubics, packed, *sizes, **options(layout, packed.dtype))
    return cubics


def forward(
    layout: Layout, x: Tensor, parameters: Sequence[Tensor], outputs: Sequence[Tensor], dtype: torch.dtype
) -> None:
    """Fill the potential and the activation; an empty one is skipped."""
    packed, cells, work = pack(layout, parameters, dtype), layout.table_cells(dtype), _work(layout)
    wanted = [output.numel() > 0 for output in outputs]
    strides = layout.strides(outputs[wanted[1]])
    cpu.launch(
        _forward_kernel, work[0] * work[1], (x, layout.strides(x)), (parameters[2], layout.width_strides), packed,
        tabulate(layout, packed, cells) if cells else packed, [(output, strides) for output in outputs], wanted,
        (layout.rows, layout.elements, *layout.sizes[1:]), layout.slots, layout.components, cells, work,
        cpu.Scratch(cpu.LANES, dtype), TABLE=cells > 0, **options(layout, dtype),
    )  # fmt: skip


def backward(
    layout: Layout,
    x: Tensor,
    parameters: Sequence[Tensor],
    incoming: Sequence[Tensor | None],
    gradients: Sequence[Tensor],
    wanted: Wanted,
    limit: float,
) -> None:
    """Fill the wanted gradients: that of `x`, then each row's of its parameters, the weights' within `limit`."""
    dtype, work, counts, each = (
        gradients[1].dtype,
        _work(layout),
        layout.sum_counts(wanted),
        layout.per_component(wanted),
    )
    packed = pack(layout, parameters, dtype)
    sums = _by_row(layout, packed, work[1], sum(counts))
    widths = wanted.widths and layout.width_per_element, layout.shared and counts[2] > 0
    cpu.launch(
        _backward_kernel, work[0] * work[1], (x, layout.strides(x)), (parameters[2], layout.width_strides), packed,
        [(x if gradient is None else gradient, layout.strides(gradient)) for gradient in incoming],
        (gradients[0], layout.strides(gradients[0] if wanted.x else None)), gradients[3], sums,
        (incoming[0] is not None, incoming[1] is not None, wanted.x, *widths),
        (layout.rows, layout.elements, *layout.sizes[1:]), layout.slots, layout.components, sum(counts), work,
        cpu.Scratch(cpu.LANES, dtype), cpu.Scratch(sum(counts) * cpu.LANES, dtype),
        FOR_COMPONENTS=any(each), **options(layout, dtype, each),
    )  # fmt: skip
    for gradient, parts in zip(gradients[1:], sums.split(counts, -1), strict=True):
        if parts.numel():
            torch.sum(parts, 0, out=gradient.view(parts.shape[1:]))
    gradients[1].mul_(1 / mixture.SHRINK).clamp_(-limit, limit)
