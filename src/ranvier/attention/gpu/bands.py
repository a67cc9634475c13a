"""The terms of one long axis under the offset map, where a tile of scores meets a band of the table's rows.

A square tile of side n spans 2n - 1 rows: a lower and an upper block. Query i needs the last i + 1 rows of the lower
and the first n - 1 - i of the upper, so its products with both fit one row of a tile, which is then rotated into place.
"""

import triton
import triton.language as tl

from ranvier.attention.gpu import tiles


@triton.jit
def block_rows(table, first_query, first_key, sizes, FORM: tl.constexpr):
    """The addresses of the lower block of a tile, and which of its rows exist. The next tile's is this one's upper."""
    queries, keys, prefix = sizes
    first, lanes = first_key - first_query - FORM.queries + queries - prefix, tl.arange(0, FORM.queries)
    return tiles.rows_of(table, first, lanes), (first + lanes >= 0) & (first + lanes < queries + keys - 2 * prefix - 1)


@triton.jit
def block(table, first_query, first_key, sizes, FORM: tl.constexpr):
    rows, exist = block_rows(table, first_query, first_key, sizes, FORM)
    return tiles.load(rows, exist, FORM.head)


@triton.jit
def products(left, right, FORM: tl.constexpr):
    return tiles.add_inner(tl.zeros((FORM.queries, FORM.queries), FORM.real), left, right, FORM)


@triton.jit
def _lanes(KEY_AXIS: tl.constexpr, FORM: tl.constexpr):
    lanes = tl.arange(0, FORM.queries)
    return tl.expand_dims(lanes, KEY_AXIS), tl.expand_dims(lanes, 1 - KEY_AXIS)


@triton.jit
def merge(lower, upper, KEY_AXIS: tl.constexpr, FORM: tl.constexpr):
    """Each query's entries of `lower` where they belong to a tile's lower block, and of `upper` elsewhere."""
    query, row = _lanes(KEY_AXIS, FORM)
    return tl.where(row + query >= FORM.queries - 1, lower, upper)


@triton.jit
def _on_grid(tile, first_query, first_key, sizes, KEY_AXIS: tl.constexpr, FORM: tl.constexpr):
    if FORM.prefixed:
        query, key = _lanes(KEY_AXIS, FORM)
        tile = tl.where((first_query + query >= sizes[2]) & (first_key + key >= sizes[2]), tile, tl.zeros_like(tile))
    return tile


@triton.jit
def terms(lower, upper, first_query, first_key, sizes, KEY_AXIS: tl.constexpr, FORM: tl.constexpr):
    """A tile's terms, from its queries' products with its two blocks."""
    query, key = _lanes(KEY_AXIS, FORM)
    rotated = tl.gather(merge(lower, upper, KEY_AXIS, FORM), (key - query + FORM.queries - 1) % FORM.queries, KEY_AXIS)
    return _on_grid(rotated, first_query, first_key, sizes, KEY_AXIS, FORM)


@triton.jit
def rotate_back(grad_scores, first_query, first_key, sizes, FORM: tl.constexpr):
    """The gradient of the merged products."""
    query, row = _lanes(1, FORM)
    return tl.gather(_on_grid(grad_scores, first_query, first_key, sizes, 1, FORM), (row + query + 1) % FORM.queries, 1)


@triton.jit
def pass_back(sums, grad, q, table, grad_table, first_query, first_key, sizes, FORM: tl.constexpr):
    """From the gradient of the products with a tile's lower block, add to the table's and return the queries'."""
    if FORM.table_gradient:
        rows, exist = block_rows(grad_table, first_query, first_key, sizes, FORM)
        shares = tiles.add_weighted(tiles.zeros(FORM.queries, FORM.head, FORM.real), tl.trans(grad), q, FORM)
        tiles.store(rows, exist, shares, FORM.head, ADD=True)
    return tiles.add_weighted(sums, grad, block(table, first_query, first_key, sizes, FORM), FORM)
