"""Forms the axis terms from the tables, and takes their gradient back to the queries and the tables.

All the queries with one coordinate on an axis meet the same table rows. So a program gathers those rows once and
multiplies a tile of such queries by them, which serves any index map. A *sweep* does that for each of its `length`
coordinates. It covers one axis or, on a small grid, all the axes at once, and then a coordinate is a whole token.

An axis is (table, index, (queries, keys, table rows, first group of columns)), where `index` is () or a given
map with its strides. `sizes` is (batches, heads, tokens on the grid, prefix). Terms are addressed in groups of 8
columns, and `steps` holds the groups from one head, one query and one group of columns to the next.
"""

import math
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from ranvier.attention.gpu import tiles
from ranvier.attention.gpu.scores import HOT

_SIZES = ["batches", "heads", "tokens", "prefix", "head_step", "query_step", "group_step"]
_PER_AXIS = [
    f"{name}{axis}"
    for name in ("queries", "keys", "rows", "start", "inner", "width", "parts", "owners")
    for axis in range(3)
]


@dataclass(frozen=True)
class Form:
    """With `jointly`, one sweep covers all the axes, and its tiles mix the heads, which must share their tables."""

    head: tiles.Width
    real: Any
    parts: int
    ratio: bool
    queries: int
    columns: int
    jointly: bool


@triton.jit
def _table_row(index, p, r, valid, queries, keys, FORM: tl.constexpr):
    if len(index) > 0:
        row = tl.load(index[0] + p.to(tl.int64) * index[1] + r.to(tl.int64) * index[2], valid, other=0).to(tl.int64)
    elif FORM.ratio:
        stretched_p, stretched_r = tiles.divide(p * keys, queries)[0], tiles.divide((keys - 1 - r) * queries, keys)[0]
        row = tl.maximum(p, stretched_p) + tl.maximum(keys - 1 - r, stretched_r)
    else:
        row = r - p + (queries - 1)
    return row


@triton.jit
def _gather_axis(table, index, numbers, head, p, columns, FORM: tl.constexpr):
    """The table row behind each column: zero outside the axis's own, and NaN for a row outside the table."""
    queries, keys, rows, start = numbers
    r = columns - start * 8
    valid = (r >= 0) & (r < keys)
    row = _table_row(index, p, r, valid, queries, keys, FORM)
    inside = (row >= 0) & (row < rows)
    gathered = tiles.load(tiles.rows_of(tiles.head_of(table, head * 0, head), 0, row), inside & valid, FORM.head)[0]
    if len(index) > 0:
        gathered = tl.where((inside | ~valid)[:, None], gathered, math.nan).to(gathered.dtype)
    return gathered


@triton.jit
def _gather(tables, indices, numbers, head, coordinate, columns, FORM: tl.constexpr):
    LAST: tl.constexpr = len(tables) - 1
    rest, p = tiles.divide(coordinate, numbers[LAST][0])
    gathered = _gather_axis(tables[LAST], indices[LAST], numbers[LAST], head, p, columns, FORM)
    for axis in tl.static_range(LAST - 1, -1, -1):
        rest, p = tiles.divide(rest, numbers[axis][0])
        gathered += _gather_axis(tables[axis], indices[axis], numbers[axis], head, p, columns, FORM)
    return gathered


@triton.jit
def _members(tile, head, coordinate, length, inner, sizes, FORM: tl.constexpr):
    """The batch items, heads and tokens of a tile of the queries at one coordinate, and which of them exist."""
    batches, heads, tokens, prefix = sizes
    first, lanes = tl.cast(tile, tl.int64) * FORM.queries, tl.arange(0, FORM.queries)
    if FORM.jointly:
        batch, own_head = tiles.divide(first.to(tl.int32) + lanes, heads)
        token = tl.full((FORM.queries,), coordinate, tl.int32)
    else:
        others = tokens // length
        extra, other = tiles.divide((first % others).to(tl.int32) + lanes, others)
        outer, within = tiles.divide(other, inner)
        batch, own_head = (first // others).to(tl.int32) + extra, head
        token = (outer * length + coordinate) * inner + within
    return batch, own_head, prefix + token, batch < batches


@triton.jit
def _query_rows(q, batch, head, token):
    base, row_stride, column_stride = tiles.head_of(q, batch, head)
    return base + token * row_stride, column_stride


@triton.jit
def _term_addresses(terms, group, token, columns, steps):
    rows = group.to(tl.int64) * steps[0] + token.to(tl.int64) * steps[1]
    return terms + (rows[:, None] + (columns // 8).to(tl.int64)[None, :] * steps[2]) * 8 + (columns % 8)[None, :]


@triton.jit
def _bias_row(bias, head, FORM: tl.constexpr):
    channels = tl.arange(0, FORM.head.first).to(tl.int64)[None, :]
    return tl.load(bias[0] + head.to(tl.int64) * bias[1] + channels * bias[2], channels < FORM.head.size, other=0.0)


@triton.jit
def _write_codes(codes, dtype, prefix, numbers, width, AXES: tl.constexpr):
    """The one-hot codes of the keys. If the inputs' dtype is another, a copy in it follows for the backward pass."""
    columns, keys = tl.arange(0, 64)[None, :], numbers[0][1] * numbers[1][1] * numbers[2][1] + prefix
    for first in range(tl.program_id(0) * 8, keys, tl.num_programs(0) * 8):
        j = first + tl.arange(0, 8)[:, None]
        rest, hot = tl.maximum(j - prefix, 0), tl.zeros((8, 64), tl.int1)
        for axis in tl.static_range(AXES - 1, -1, -1):
            rest, coordinate = tiles.divide(rest, numbers[axis][1])
            hot |= columns == numbers[axis][3] * 8 + coordinate
        values, used = tl.where(hot & (j >= prefix), HOT, 0.0), (j < keys) & (columns < width)
        tl.store(codes + j * width + columns, values, used)
        if dtype != codes.dtype.element_ty:
            tl.store(codes.to(tl.pointer_type(dtype)) + (keys + j) * width + columns, values, used)


@triton.jit
def _form_tile(q, tables, indices, numbers, bias, terms, program, sweep, sizes, steps, factor, FORM: tl.constexpr):
    """`sweep` is its length, the tokens from one coordinate to the next, and its first and last column groups."""
    length, inner, start, stop = sweep
    rest, coordinate = tiles.divide(program, length)
    tile, owner = tiles.divide(rest, 1 if FORM.jointly else sizes[1])
    batch, head, token, valid = _members(tile, owner, coordinate, length, inner, sizes, FORM)
    q_tile = tiles.load(_query_rows(q, batch, head, token), valid, FORM.head)[0]
    for first in tl.range(start * 8, stop * 8, FORM.columns, num_stages=1):
        columns = tl.multiple_of(first, 8) + tl.arange(0, FORM.columns)
        rows = _gather(tables, indices, numbers, owner, coordinate, columns, FORM)
        rounded = rows.to(q_tile.dtype)
        total = tiles.dot(q_tile, tl.trans(rounded), tl.zeros((FORM.queries, FORM.columns), FORM.real), FORM)
        if rows.dtype != q_tile.dtype and q_tile.dtype.primitive_bitwidth == 16:
            residue = rows.to(tl.float32) - rounded.to(tl.float32)
            total = tiles.dot(q_tile, tl.trans(residue.to(q_tile.dtype)), total, FORM)
        if len(bias) > 0:
            total += tl.sum(rows.to(FORM.real) * _bias_row(bias, owner, FORM).to(FORM.real), 1)[None, :]
        addresses = _term_addresses(terms, batch * sizes[1] + head, token, columns, steps)
        tl.store(addresses, total * factor, valid[:, None] & (columns < stop * 8)[None, :])


@triton.jit(do_not_specialize=[*_SIZES, *_PER_AXIS, "groups"])
def terms_kernel(
    q, tables, indices, biases, terms, codes, batches, heads, tokens, prefix, head_step, query_step, group_step,
    queries0, queries1, queries2, keys0, keys1, keys2, rows0, rows1, rows2, start0, start1, start2, groups,
    factor: tl.float64, FORM: tl.constexpr,
):  # fmt: skip
    AXES: tl.constexpr = len(tables)
    numbers = (queries0, keys0, rows0, start0), (queries1, keys1, rows1, start1), (queries2, keys2, rows2, start2)
    sizes, steps = (batches, heads, tokens, prefix), (head_step, query_step, group_step)
    rate = tl.full((), factor, FORM.real)
    if codes is not None:
        _write_codes(codes, q[0].dtype.element_ty, prefix, numbers, groups * 8, AXES)
    if FORM.jointly:
        sweep = tokens, 1, 0, groups
        _form_tile(q, tables, indices, numbers, (), terms, tl.program_id(0), sweep, sizes, steps, rate, FORM)
    else:
        # The axes take turns, so that the later ones find the queries in the cache.
        program, inners = tl.program_id(0) // AXES, (queries1 * queries2, queries2, 1)
        for axis in tl.static_range(AXES):
            if tl.program_id(0) % AXES == axis:
                stop = groups if axis == AXES - 1 else numbers[axis + 1][3]
                _form_tile(
                    q, (tables[axis],), (indices[axis],), (numbers[axis],), biases[axis], terms, program,
                    (numbers[axis][0], inners[axis], numbers[axis][3], stop), sizes, steps, rate, FORM,
                )  # fmt: skip


@triton.jit(do_not_specialize=[*_SIZES, *_PER_AXIS, "length", "inner", "groups", "block", "splits", "backwards"])
def term_gradient_kernel(
    q, tables, indices, bias, grad_terms, grad_q, pair_sums, bias_sums,
    batches, heads, tokens, prefix, head_step, query_step, group_step,
    queries0, queries1, queries2, keys0, keys1, keys2, rows0, rows1, rows2, start0, start1, start2,
    length, inner, groups, block, splits, backwards, factor: tl.float64, FORM: tl.constexpr,
):  # fmt: skip
    """For one block of a sweep's `groups` of columns: adds to `grad_q`, and leaves sums for the tables and the bias.

    `pair_sums` is (owners, splits, length, columns, d), where an owner is a head or all of them.
    """
    numbers = (queries0, keys0, rows0, start0), (queries1, keys1, rows1, start1), (queries2, keys2, rows2, start2)
    sizes, steps = (batches, heads, tokens, prefix), (head_step, query_step, group_step)
    rest, coordinate = tiles.divide(tl.program_id(0), length)
    owner, split = tiles.divide(rest, splits)
    own, rate = block * FORM.columns + tl.arange(0, FORM.columns), tl.full((), factor, FORM.real)
    columns, exist = start0 * 8 + own, own < groups * 8
    dtype: tl.constexpr = q[0].dtype.element_ty
    table_rows = _gather(tables, indices, numbers, owner, coordinate, columns, FORM).to(dtype)
    pair_total = tl.zeros((FORM.columns, FORM.head.first), FORM.real)
    bias_total = tl.zeros((FORM.head.first,), FORM.real)
    members = batches.to(tl.int64) * (heads if FORM.jointly else 1) * (tokens // length)
    count = tl.cdiv(members, FORM.queries).to(tl.int32)
    for step in range(split, count, splits):
        tile = tl.where(backwards != 0, count - 1 - step, step)
        batch, head, token, valid = _members(tile, owner, coordinate, length, inner, sizes, FORM)
        addresses = _term_addresses(grad_terms, batch * heads + head, token, columns, steps)
        grad = tl.load(addresses, valid[:, None] & exist[None, :], other=0.0).to(dtype)
        if len(grad_q) > 0 or bias_sums is not None:
            through = tiles.dot(grad, table_rows, tl.zeros((FORM.queries, FORM.head.first), FORM.real), FORM) * rate
            if bias_sums is not None:
                bias_total += tl.sum(through, 0)
            if len(grad_q) > 0:
                targets = _query_rows(grad_q, batch, head, token)
                tiles.store(targets, valid, (tiles.load(targets, valid, FORM.head)[0] + through,), FORM.head)
        if pair_sums is not None:
            q_tile = tiles.load(_query_rows(q, batch, head, token), valid, FORM.head)[0]
            if len(bias) > 0:
                q_tile = (q_tile + _bias_row(bias, owner, FORM)).to(dtype)
            pair_total = tiles.dot(tl.trans(grad), q_tile, pair_total, FORM)
    program = tl.program_id(0).to(tl.int64)
    if pair_sums is not None:
        pairs = pair_sums + (program * groups * 8 + own) * FORM.head.size, 1
        tiles.store(pairs, exist, (pair_total * rate,), FORM.head)
    if bias_sums is not None:
        channels = tl.arange(0, FORM.head.first)
        target = bias_sums + (block * tl.num_programs(0) + program) * FORM.head.size
        tl.store(target + channels, bias_total, channels < FORM.head.size)


@triton.jit
def _sum_table_row(pair_sums, index, grad_table, numbers, FORM: tl.constexpr):
    queries, keys, rows, start, inner, width, parts = numbers[:7]
    owner, row = tiles.divide(tl.program_id(0), rows)
    channels = tl.program_id(1) * 16 + tl.arange(0, 16)
    total = tl.zeros((8, 16, 16), FORM.real)
    for first_p in range(0, queries, 16):
        p = first_p + tl.arange(0, 16)
        for first_r in range(0, keys, 64):
            r = first_r + tl.arange(0, 64)[None, :]
            hits = (p < queries)[:, None] & (r < keys)
            hits &= _table_row(index, p[:, None], r, hits, queries, keys, FORM) == row
            for _ in range(tl.max(tl.sum(hits.to(tl.int32), 1))):
                nearest = tl.min(tl.where(hits, r, keys), 1)
                hits &= r != nearest[:, None]
                used = (nearest < keys)[:, None] & (channels < FORM.head.size)[None, :]
                pairs = p.to(tl.int64) * inner * width + start * 8 + nearest
                addresses = pair_sums + pairs[:, None] * FORM.head.size + channels[None, :]
                for first in range(0, parts, 8):
                    part = first + tl.arange(0, 8)[:, None, None]
                    outer, within = tiles.divide(owner * parts + part, inner)
                    offsets = (outer.to(tl.int64) * queries * inner + within) * width * FORM.head.size
                    total += tl.load(addresses[None, :, :] + offsets, used[None, :, :] & (part < parts), other=0.0)
    target = grad_table + tl.program_id(0).to(tl.int64) * FORM.head.size + channels
    tl.store(target, tl.sum(tl.sum(total, 0), 0), channels < FORM.head.size)


@triton.jit(do_not_specialize=_PER_AXIS)
def table_gradient_kernel(
    axes, queries0, queries1, queries2, keys0, keys1, keys2, rows0, rows1, rows2, start0, start1, start2,
    inner0, inner1, inner2, width0, width1, width2, parts0, parts1, parts2, owners0, owners1, owners2,
    FORM: tl.constexpr,
):  # fmt: skip
    """Adds up, in a fixed order, the sums of the pairs with one table row.

    Here an axis is (sums, index, the table's gradient). Its sums are (any, queries, inner, width, d), and each of the
    table's `owners` has `parts` of them for a pair.
    """
    numbers = (
        (queries0, keys0, rows0, start0, inner0, width0, parts0, owners0),
        (queries1, keys1, rows1, start1, inner1, width1, parts1, owners1),
        (queries2, keys2, rows2, start2, inner2, width2, parts2, owners2),
    )
    for axis in tl.static_range(len(axes)):
        if (tl.program_id(2) == axis) & (tl.program_id(0) < numbers[axis][7] * numbers[axis][2]):
            _sum_table_row(axes[axis][0], axes[axis][1], axes[axis][2], numbers[axis], FORM)
