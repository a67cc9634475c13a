"""What the forward and backward attention kernels share: which keys a tile holds, its terms, masks and dropout.

Scores are kept in units of `scale`, so that the product with the keys and that with the codes share one sum.
`sizes` is (queries, keys, prefix), and `grid` is the keys' (planes, height, width) followed by the first column
groups of the height and the width, and the number of groups.
"""

import math

import triton
import triton.language as tl

from ranvier.attention import dropout
from ranvier.attention.gpu import tiles

#: The "one" of the one-hot codes. Terms are stored divided by it, which keeps logits of 10^5 within float16.
HOT = tl.constexpr(16.0)
LOG2_E = tl.constexpr(math.log2(math.e))
_FIRST_MULTIPLIER = tl.constexpr(dropout.FIRST_MULTIPLIER)
_SECOND_MULTIPLIER = tl.constexpr(dropout.SECOND_MULTIPLIER)


@triton.jit
def locate(heads, tile_count, BACKWARDS: tl.constexpr):
    """This program's tile, its group (batch item times heads plus head), batch item and head.

    Kernels that follow one another go through the groups in opposite orders, to start on what is still in the cache.
    """
    group, tile = tiles.divide(tl.program_id(0), tile_count)
    if BACKWARDS:
        group = tiles.divide(tl.num_programs(0), tile_count)[0] - 1 - group
    batch, head = tiles.divide(group, heads)
    return tile, group, batch, head


@triton.jit
def padded(queries):
    """Buffers with an entry for each query are this long, so that every head's start is aligned."""
    return (queries + 15) // 16 * 16


@triton.jit
def statistics_of(statistics, group, queries, FORM: tl.constexpr):
    """Each query's log2 of the sum of weights. A float mask can dwarf that, so the largest score then follows apart."""
    return statistics + group.to(tl.int64) * padded(queries) * (2 if FORM.float_mask else 1)


@triton.jit
def terms_of(terms, group, batch, head, sizes, grid, FORM: tl.constexpr):
    """One head's terms. For bands, `terms` is two views: the queries as they meet the table, and the table."""
    if FORM.bands:
        own = tiles.head_of(terms[0], batch, head), tiles.head_of(terms[1], batch, head)
    else:
        own = terms + group.to(tl.int64) * padded(sizes[0]) * grid[5] * 8
    return own


@triton.jit
def run_rows(buffer, first, rows, FORM: tl.constexpr):
    """Rows of the terms, of their gradient or of the codes, where tiles are runs of keys."""
    return tiles.rows_of((buffer, FORM.columns.size, 1), tl.cast(first, tl.int64), rows)


@triton.jit
def run_codes(codes, first, rows, valid, FORM: tl.constexpr):
    pieces = tiles.load(run_rows(codes, first, rows, FORM), valid, FORM.columns)
    if FORM.parts > 1:  # they are exact in one part
        pieces = [piece.to(tl.bfloat16) for piece in pieces]
    return pieces


@triton.jit
def patch_count(grid, FORM: tl.constexpr):
    return grid[0] * tl.cdiv(grid[1], FORM.patch_height) * tl.cdiv(grid[2], 8)


@triton.jit
def patch_corner(patch, grid, FORM: tl.constexpr):
    row, column = tiles.divide(patch, tl.cdiv(grid[2], 8))
    plane = 0
    if FORM.axes == 3:
        plane, row = tiles.divide(row, tl.cdiv(grid[1], FORM.patch_height))
    return plane, row * FORM.patch_height, column * 8


@triton.jit
def patch_keys(corner, sizes, grid, FORM: tl.constexpr):
    """A patch's first key, the others' distances from it, and which of them are on the grid."""
    lanes = tl.arange(0, FORM.keys)
    y, x = lanes // 8, lanes % 8
    valid = tl.full((FORM.keys,), True, tl.int1)
    if FORM.ragged:
        valid = (y < grid[1] - corner[1]) & (x < grid[2] - corner[2])
    prefix, width = sizes[2], grid[2]
    if FORM.in_eights:  # this changes nothing, but lets Triton see that it can load a mask in vectors
        prefix, width = prefix // 8 * 8, width // 8 * 8
    return prefix + (corner[0] * grid[1] + corner[1]) * width + corner[2], y * width + x, valid


@triton.jit
def patch_codes(corner, dtype, FORM: tl.constexpr):
    """Columns 0 to 7 stand for the patch's rows, 8 to 15 for its columns and 16 to 23 for the plane."""
    lanes, columns = tl.arange(0, FORM.keys)[:, None], tl.arange(0, FORM.columns.size)[None, :]
    y = lanes // 8
    if FORM.patch_height < 8:
        y += corner[1] % 8
    hot = (columns == y) | (columns == 8 + lanes % 8)
    if FORM.axes == 3:
        hot |= columns == 16 + corner[0] % 8
    return tl.where(hot, HOT, 0.0).to(tl.bfloat16 if FORM.parts > 1 else dtype)


@triton.jit
def patch_terms(terms, corner, first, rows, valid, sizes, grid, FORM: tl.constexpr):
    """The addresses of the terms of queries `first + rows` that go with `patch_codes`, and which of them exist.

    Here each group of columns has all its queries together, so that a tile is a few whole runs of memory.
    """
    columns = tl.arange(0, FORM.columns.size)[None, :]
    slot = columns // 8
    group = tl.where(slot == 0, grid[3] + corner[1] // 8, grid[4] + corner[2] // 8)
    used = valid[:, None]
    if FORM.axes == 3:
        group, used = tl.where(slot == 2, corner[0] // 8, group), used & (slot < 3)
    start = (group.to(tl.int64) * padded(sizes[0]) + first) * 8
    return terms + start + (rows[:, None] * 8 + columns % 8), used


@triton.jit
def restrict(scores, i, j, mask, scale, sizes, FORM: tl.constexpr):
    """Apply the masks to the scores of queries `i` and keys `j`. With a float mask, scores leave in natural units."""
    if FORM.padding_mask:
        scores = tl.where(tl.load(mask[0] + j * mask[2], j < sizes[1], other=0) != 0, scores, -math.inf)
    elif FORM.float_mask or FORM.bool_mask:
        keys = sizes[1] // 8 * 8 if FORM.in_eights else sizes[1]
        entries = tl.load(mask[0] + i * mask[1] + j * mask[2], (i < sizes[0]) & (j < keys), other=0)
        if FORM.float_mask:
            scores = scores * scale + entries.to(scores.dtype)
        else:
            scores = tl.where(entries != 0, scores, -math.inf)
    if FORM.causal:
        scores = tl.where(j <= i + (sizes[1] - sizes[0]), scores, -math.inf)
    return scores


@triton.jit
def _mix(x):
    x = x.to(tl.uint32)
    x = (x ^ (x >> 16)) * _FIRST_MULTIPLIER
    x = (x ^ (x >> 15)) * _SECOND_MULTIPLIER
    return x ^ (x >> 16)


@triton.jit
def dropout_words(seed, threshold, group, FORM: tl.constexpr):
    words = 0, 0, 0
    if FORM.dropout:
        first_query = _mix(tl.load(seed).to(tl.uint32) + group.to(tl.uint32)) + tl.load(seed + 2).to(tl.uint32)
        words = first_query, tl.load(seed + 1).to(tl.uint32), threshold
    return words


@triton.jit
def kept(words, i, j):
    word = _mix(_mix(words[0] + i.to(tl.uint32)) ^ _mix(words[1] + j.to(tl.uint32)))
    return (word >> 8).to(tl.int32) >= words[2]


@triton.jit
def load_statistics(statistics, i, valid, queries, FORM: tl.constexpr):
    log_sum = tl.load(statistics + i, valid, other=0.0)
    largest = log_sum
    if FORM.float_mask:
        largest = tl.load(statistics + padded(queries) + i, valid, other=0.0)
    return log_sum, largest


@triton.jit
def weights_again(scores, log_sum, largest, scale, FORM: tl.constexpr):
    """The softmax's weights, from what `restrict` returned and the forward pass's statistics."""
    if FORM.float_mask:
        exponent = (scores - largest) * LOG2_E - log_sum
    else:
        exponent = scores * (scale * LOG2_E) - log_sum
    return tl.exp2(exponent)
