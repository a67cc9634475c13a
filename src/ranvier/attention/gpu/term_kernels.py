"""Forms the axis terms from the tables, and takes their gradient back to the queries and the tables.

All the queries with one coordinate on an axis meet the same table rows. So a program gathers those rows once and
multiplies a tile of such queries by them, which serves any index map. Terms are addressed in groups of 8 columns:
`steps` holds the groups from one head, one query and one group of columns to the next.
"""

import math
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from ranvier.attention.gpu import tiles
from ranvier.attention.gpu.scores import HOT


@dataclass(frozen=True)
class Form:
    head: tiles.Width
    real: Any
    precision: str
    ratio: bool
    queries: int
    columns: int


@triton.jit
def _table_row(index, p, r, queries, keys, FORM: tl.constexpr):
    """`index` is () or a given map with its strides. Pairs off the grid give some row, perhaps outside the table."""
    if len(index) > 0:
        offset = p.to(tl.int64) * index[1] + r.to(tl.int64) * index[2]
        row = tl.load(index[0] + offset, (p < queries) & (r < keys), other=0).to(tl.int64)
    elif FORM.ratio:
        stretched_p, stretched_r = tiles.divide(p * keys, queries)[0], tiles.divide((keys - 1 - r) * queries, keys)[0]
        row = tl.maximum(p, stretched_p) + tl.maximum(keys - 1 - r, stretched_r)
    else:
        row = r - p + (queries - 1)
    return row


@triton.jit
def _gather(table, index, rows, head, p, r, queries, keys, FORM: tl.constexpr):
    """The table rows of coordinate `p` against coordinates `r`: zero past the keys, NaN for a row outside the table."""
    row = _table_row(index, p, r, queries, keys, FORM)
    inside = (row >= 0) & (row < rows)
    matrix = tiles.head_of(table, head * 0, head)
    gathered = tiles.load(tiles.rows_of(matrix, 0, row), inside & (r < keys), FORM.head)[0]
    if len(index) > 0:
        gathered = tl.where((inside | (r >= keys))[:, None], gathered, math.nan).to(gathered.dtype)
    return gathered


@triton.jit
def _members(tile, p, queries, inner, batches, tokens, prefix, FORM: tl.constexpr):
    """The batch items and tokens of a tile of the queries that have coordinate `p`, and which of them exist."""
    others = tokens // queries
    first = tl.cast(tile, tl.int64) * FORM.queries
    extra, other = tiles.divide((first % others).to(tl.int32) + tl.arange(0, FORM.queries), others)
    batch = (first // others).to(tl.int32) + extra
    outer, within = tiles.divide(other, inner)
    return batch, prefix + (outer * queries + p) * inner + within, batch < batches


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
def _write_codes(codes, dtype, keys, prefix, k_grid, starts, AXES: tl.constexpr):
    """The one-hot codes of the keys. If the inputs' dtype is another, a copy in it follows for the backward pass."""
    columns, width = tl.arange(0, 64)[None, :], starts[AXES] * 8
    for first in range(tl.program_id(0) * 32, keys, tl.num_programs(0) * 32):
        j = first + tl.arange(0, 32)[:, None]
        rest, hot = tl.maximum(j - prefix, 0), tl.zeros((32, 64), tl.int1)
        for axis in tl.static_range(AXES - 1, -1, -1):
            rest, coordinate = tiles.divide(rest, k_grid[axis])
            hot |= columns == starts[axis] * 8 + coordinate
        values, used = tl.where(hot & (j >= prefix), HOT, 0.0), (j < keys) & (columns < width)
        tl.store(codes + j * width + columns, values, used)
        if dtype != codes.dtype.element_ty:
            tl.store(codes.to(tl.pointer_type(dtype)) + (keys + j) * width + columns, values, used)


_SIZES = ["batches", "heads", "tokens", "prefix", "head_step", "query_step", "group_step"]
_PER_AXIS = [f"{name}{axis}" for name in ("queries", "keys", "rows", "end", "parts") for axis in range(3)]


@triton.jit(do_not_specialize=[*_SIZES, *_PER_AXIS])
def terms_kernel(
    q, tables, indices, biases, terms, codes, batches, heads, tokens, prefix, head_step, query_step, group_step,
    queries0, queries1, queries2, keys0, keys1, keys2, rows0, rows1, rows2, end0, end1, end2,
    factor: tl.float64, FORM: tl.constexpr,
):  # fmt: skip
    q_grid, k_grid, table_rows = (queries0, queries1, queries2), (keys0, keys1, keys2), (rows0, rows1, rows2)
    starts, inners = (0, end0, end1, end2), (queries1 * queries2, queries2, 1)
    AXES: tl.constexpr = len(tables)
    if codes is not None:
        _write_codes(codes, q[0].dtype.element_ty, keys0 * keys1 * keys2 + prefix, prefix, k_grid, starts, AXES)
    # The axes take turns, so that the later ones find the queries in the cache.
    program = tl.program_id(0) // AXES
    for axis in tl.static_range(AXES):
        if tl.program_id(0) % AXES == axis:
            rest, p = tiles.divide(program, q_grid[axis])
            tile, head = tiles.divide(rest, heads)
            batch, token, valid = _members(tile, p, q_grid[axis], inners[axis], batches, tokens, prefix, FORM)
            q_tile = tiles.load(_query_rows(q, batch, head, token), valid, FORM.head)[0]
            width = (starts[axis + 1] - starts[axis]) * 8
            for first in tl.range(0, width, FORM.columns, num_stages=1):
                r = first + tl.arange(0, FORM.columns)
                rows = _gather(
                    tables[axis], indices[axis], table_rows[axis], head, p, r, q_grid[axis], k_grid[axis], FORM
                )
                rounded = rows.to(q_tile.dtype)
                total = tiles.dot(q_tile, tl.trans(rounded), tl.zeros((FORM.queries, FORM.columns), FORM.real), FORM)
                if rows.dtype != q_tile.dtype and q_tile.dtype.primitive_bitwidth == 16:
                    residue = rows.to(tl.float32) - rounded.to(tl.float32)
                    total = tiles.dot(q_tile, tl.trans(residue.to(q_tile.dtype)), total, FORM)
                if len(biases[axis]) > 0:
                    total += tl.sum(rows.to(FORM.real) * _bias_row(biases[axis], head, FORM).to(FORM.real), 1)[None, :]
                steps = head_step, query_step, group_step
                addresses = _term_addresses(terms, batch * heads + head, token, starts[axis] * 8 + r, steps)
                tl.store(addresses, total * tl.full((), factor, FORM.real), valid[:, None] & (r < width)[None, :])


@triton.jit(do_not_specialize=[*_SIZES, "queries", "keys", "rows", "inner", "start", "block", "splits", "backwards"])
def term_gradient_kernel(
    q, table, index, bias, grad_terms, grad_q, pair_sums, bias_sums,
    batches, heads, tokens, prefix, head_step, query_step, group_step, queries, keys, rows, inner, start, block, splits,
    backwards, factor: tl.float64, FORM: tl.constexpr,
):  # fmt: skip
    """For one block of one axis's columns: adds to `grad_q`, and leaves partial sums for the table and the bias."""
    rest, p = tiles.divide(tl.program_id(0), queries)
    head, split = tiles.divide(rest, splits)
    r, rate = block * FORM.columns + tl.arange(0, FORM.columns), tl.full((), factor, FORM.real)
    dtype: tl.constexpr = q[0].dtype.element_ty
    table_rows = _gather(table, index, rows, head, p, r, queries, keys, FORM).to(dtype)
    pair_total = tl.zeros((FORM.columns, FORM.head.first), FORM.real)
    bias_total = tl.zeros((FORM.head.first,), FORM.real)
    count = tl.cdiv(batches.to(tl.int64) * (tokens // queries), FORM.queries).to(tl.int32)
    for step in range(split, count, splits):
        tile = tl.where(backwards != 0, count - 1 - step, step)
        batch, token, valid = _members(tile, p, queries, inner, batches, tokens, prefix, FORM)
        steps = head_step, query_step, group_step
        addresses = _term_addresses(grad_terms, batch * heads + head, token, start * 8 + r, steps)
        grad = tl.load(addresses, valid[:, None] & (r < (keys + 7) // 8 * 8)[None, :], other=0.0).to(dtype)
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
                q_tile = (q_tile + _bias_row(bias, head, FORM)).to(dtype)
            pair_total = tiles.dot(tl.trans(grad), q_tile, pair_total, FORM)
    program = tl.program_id(0).to(tl.int64)
    if pair_sums is not None:
        pairs = pair_sums + (program * keys + r) * FORM.head.size, 1
        tiles.store(pairs, r < keys, (pair_total * rate,), FORM.head)
    if bias_sums is not None:
        channels = tl.arange(0, FORM.head.first)
        tl.store(
            bias_sums + (block * tl.num_programs(0) + program) * FORM.head.size + channels,
            bias_total,
            channels < FORM.head.size,
        )


@triton.jit
def _sum_table_row(pair_sums, index, grad_table, queries, keys, rows, parts, FORM: tl.constexpr):
    head, row = tiles.divide(tl.program_id(0), rows)
    channels, part = tl.program_id(1) * 16 + tl.arange(0, 16), tl.arange(0, 8)[:, None, None]
    step = queries.to(tl.int64) * keys * FORM.head.size
    total = tl.zeros((8, 16, 16), FORM.real)
    for first_p in range(0, queries, 16):
        p = first_p + tl.arange(0, 16)
        for first_r in range(0, keys, 64):
            r = first_r + tl.arange(0, 64)[None, :]
            hits = (_table_row(index, p[:, None], r, queries, keys, FORM) == row) & (p < queries)[:, None] & (r < keys)
            for _ in range(tl.max(tl.sum(hits.to(tl.int32), 1))):
                nearest = tl.min(tl.where(hits, r, keys), 1)
                hits &= r != nearest[:, None]
                used = (nearest < keys)[:, None] & (channels < FORM.head.size)[None, :]
                offsets = (p * keys + nearest).to(tl.int64)[:, None] * FORM.head.size + channels[None, :]
                addresses = pair_sums + (head * parts + part) * step + offsets[None, :, :]
                for first in range(0, parts, 8):
                    total += tl.load(addresses + first * step, used[None, :, :] & (part < parts - first), other=0.0)
    target = grad_table + tl.program_id(0).to(tl.int64) * FORM.head.size + channels
    tl.store(target, tl.sum(tl.sum(total, 0), 0), channels < FORM.head.size)


@triton.jit(do_not_specialize=[*_PER_AXIS, "all_parts0", "all_parts1", "all_parts2"])
def table_gradient_kernel(
    axes, queries0, queries1, queries2, keys0, keys1, keys2, rows0, rows1, rows2,
    parts0, parts1, parts2, all_parts0, all_parts1, all_parts2, FORM: tl.constexpr,
):  # fmt: skip
    """Adds up, in a fixed order, the sums of the pairs with one table row.

    An axis is (sums, index, the table's gradient). Its sums are (all_parts, queries, keys, d), `parts` to a table head.
    """
    queries, keys, rows = (queries0, queries1, queries2), (keys0, keys1, keys2), (rows0, rows1, rows2)
    parts, all_parts = (parts0, parts1, parts2), (all_parts0, all_parts1, all_parts2)
    for axis in tl.static_range(len(axes)):
        if (tl.program_id(2) == axis) & (tl.program_id(0) < all_parts[axis] // parts[axis] * rows[axis]):
            _sum_table_row(*axes[axis], queries[axis], keys[axis], rows[axis], parts[axis], FORM)
