# mypy: disable-error-code="assignment"
"""The backward kernel in which a program holds a tile of keys and walks over the queries. Its tiles are transposed."""

import triton
import triton.language as tl

from ranvier.attention.gpu import bands, scores, tiles
from ranvier.attention.gpu.by_queries import SIZES


@triton.jit
def _visit(grads, own, head, first, rows, valid, FORM: tl.constexpr):
    k, v, j, first_key, code_tile, corner = own
    q, grad_out, mask, terms, statistics, means, words, scale, band_scale, gain, sizes, grid = head
    i = first + rows
    q_tile = tiles.load(tiles.rows_of(q, first, rows), valid, FORM.head)
    grad_tile = tiles.load(tiles.rows_of(grad_out, first, rows), valid, FORM.values)
    tile = tl.zeros((FORM.keys, rows.shape[0]), FORM.real)
    if FORM.bands:
        shifted_q = tiles.load(tiles.rows_of(terms[0], first, rows), valid, FORM.head)
        lower = bands.products(bands.block(terms[1], first, first_key, sizes, FORM), shifted_q, FORM)
        upper = bands.products(bands.block(terms[1], first, first_key + FORM.keys, sizes, FORM), shifted_q, FORM)
        tile = bands.terms(lower, upper, first, first_key, sizes, 0, FORM) * band_scale
    tile = tiles.add_inner(tile, k, q_tile, FORM)
    on_grid = valid
    if FORM.prefixed:
        on_grid &= i >= sizes[2]
    if FORM.patches:
        addresses, used = scores.patch_terms(terms, corner, first, rows, on_grid, sizes, grid, FORM)
        tile = tiles.add_inner(tile, code_tile, (tl.load(addresses, used, other=0.0),), FORM)
    elif FORM.runs:
        term_tile = tiles.load(scores.run_rows(terms, first, rows, FORM), on_grid, FORM.columns)
        tile = tiles.add_inner(tile, code_tile, term_tile, FORM)
    grad_weights = tiles.add_inner(tl.zeros(tile.shape, FORM.real), v, grad_tile, FORM)
    tile = scores.restrict(tile, i[None, :], j[:, None], mask, scale, sizes, FORM)
    # A query past the end has weights of 1, which meet its zero rows of q and grad_out.
    log_sum, largest = scores.load_statistics(statistics, i, valid, sizes[0], FORM)
    weights = scores.weights_again(tile, log_sum[None, :], largest[None, :], scale, FORM)
    surviving = weights
    if FORM.dropout:
        kept = scores.kept(words, i[None, :], j[:, None])
        surviving, grad_weights = tl.where(kept, weights, 0.0), tl.where(kept, grad_weights * gain, 0.0)
    grad_k, grad_v = grads
    if FORM.value_gradient:
        grad_v = tiles.add_weighted(grad_v, surviving, grad_tile, FORM)
    if FORM.key_gradient:
        mean = tl.load(means + i, valid, other=0.0)
        grad_k = tiles.add_weighted(grad_k, weights * (grad_weights - mean[None, :]), q_tile, FORM)
    return grad_k, grad_v


@triton.jit(do_not_specialize=SIZES)
def key_gradient_kernel(
    q, k, v, mask, terms, codes, seed, statistics, grad_out, means, grad_k, grad_v,
    heads, queries, keys, prefix, planes, height, width, h_group, w_group, groups, threshold,
    scale: tl.float64, band_scale: tl.float64, gain: tl.float64, FORM: tl.constexpr,
):  # fmt: skip
    sizes, grid = (queries, keys, prefix), (planes, height, width, h_group, w_group, groups)
    lanes, rate, boost = tl.arange(0, FORM.keys), tl.full((), scale, FORM.real), tl.full((), gain, FORM.real)
    corner, code_tile = (0, 0, 0), ()
    if FORM.patches:
        patches = scores.patch_count(grid, FORM)
        tile, group, batch, head = scores.locate(heads, patches + tl.cdiv(prefix, FORM.keys), True)
        corner = scores.patch_corner(tl.minimum(tile, patches - 1), grid, FORM)
        first_key, offsets, valid = scores.patch_keys(corner, sizes, grid, FORM)
        codes_here = scores.patch_codes(corner, terms.dtype.element_ty, FORM)
        if FORM.prefixed:  # its tiles follow the patches
            is_patch = tile < patches
            first_key = tl.where(is_patch, first_key, (tile - patches) * FORM.keys)
            offsets, valid = tl.where(is_patch, offsets, lanes), tl.where(is_patch, valid, lanes < prefix - first_key)
            codes_here = tl.where(is_patch, codes_here, tl.zeros_like(codes_here))
        code_tile = (codes_here,)
    else:
        tile, group, batch, head = scores.locate(heads, tl.cdiv(keys, FORM.keys), True)
        first_key, offsets = tile * FORM.keys, lanes
        valid = lanes < keys - first_key
        if FORM.runs:
            code_tile = scores.run_codes(codes, first_key, lanes, valid, FORM)
    k_tile = tiles.load(tiles.rows_of(tiles.head_of(k, batch, head), first_key, offsets), valid, FORM.head)
    v_tile = tiles.load(tiles.rows_of(tiles.head_of(v, batch, head), first_key, offsets), valid, FORM.values)
    if FORM.held > 0:
        k_tile = tiles.in_registers(k_tile)
    if FORM.held > 1:
        v_tile = tiles.in_registers(v_tile)
    own = k_tile, v_tile, first_key + offsets, first_key, code_tile, corner
    shared = (
        tiles.head_of(q, batch, head),
        tiles.head_of(grad_out, batch, head),
        tiles.head_of(mask, batch, head),
        scores.terms_of(terms, group, batch, head, sizes, grid, FORM),
        scores.statistics_of(statistics, group, queries, FORM),
        means + group.to(tl.int64) * scores.padded(queries),
        scores.dropout_words(seed, threshold, group, FORM),
        rate,
        tl.full((), band_scale, FORM.real),
        boost,
        sizes,
        grid,
    )
    grads = tiles.zeros(FORM.keys, FORM.head, FORM.real), tiles.zeros(FORM.keys, FORM.values, FORM.real)
    rows, odd_rows = tl.arange(0, FORM.queries), tl.arange(0, FORM.remainder)
    start, stop = 0, (queries - 1) // FORM.queries * FORM.queries
    grads = _visit(grads, own, shared, stop, odd_rows, odd_rows < queries - stop, FORM)
    if FORM.causal:
        start = tl.maximum(first_key - (keys - queries), 0) // FORM.queries * FORM.queries
    for first in range(start, stop, FORM.queries):
        grads = _visit(grads, own, shared, first, rows, tl.full((FORM.queries,), True, tl.int1), FORM)
    if FORM.key_gradient:
        addresses = tiles.rows_of(tiles.head_of(grad_k, batch, head), first_key, offsets)
        tiles.store(addresses, valid, tiles.scaled(grads[0], rate), FORM.head)
    if FORM.value_gradient:
        addresses = tiles.rows_of(tiles.head_of(grad_v, batch, head), first_key, offsets)
        tiles.store(addresses, valid, tiles.scaled(grads[1], boost), FORM.values)
