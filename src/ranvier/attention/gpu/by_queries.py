"""The attention kernels in which a program holds a tile of queries and walks over the keys.

They are the forward pass, and the backward pass for the queries and their terms. The walk first takes the keys that
fill no tile (the prefix, or the end of the last run), so that its main loop needs no bounds.

`own` is the tile of q, its queries' numbers and whatever else a step needs. `head` is the matrices of k, v and the
mask, then the scale, `sizes` and the factor of a band's terms. `keys` is a first key, the others' distances from it
and which of them exist.
"""

import math

import triton
import triton.language as tl

from ranvier.attention.gpu import bands, scores, tiles

SIZES = ["heads", "queries", "keys", "prefix", "planes", "height", "width", "h_group", "w_group", "groups", "threshold"]


@triton.jit
def _visit(STEP: tl.constexpr, state, own, head, keys, terms, codes, FORM: tl.constexpr, BOUNDED: tl.constexpr):
    """Form a tile of scores and hand it to STEP. Its terms are `terms @ codes.T`, in pieces, or a band's `terms`."""
    q, i, extras = own
    k, v, mask, scale, sizes, _ = head
    first, offsets, valid = keys
    k_tile = tiles.load(tiles.rows_of(k, first, offsets), valid, FORM.head)
    v_tile = tiles.load(tiles.rows_of(v, first, offsets), valid, FORM.values)
    if FORM.bands:
        tile = tiles.add_inner(terms, q, k_tile, FORM)
    else:
        tile = tiles.add_inner(tl.zeros((FORM.queries, offsets.shape[0]), FORM.real), q, k_tile, FORM)
        tile = tiles.add_inner(tile, terms, codes, FORM)
    j = (first + offsets)[None, :]
    tile = scores.restrict(tile, i[:, None], j, mask, scale, sizes, FORM)
    if BOUNDED:
        tile = tl.where(valid[None, :], tile, -math.inf)
    return STEP(state, extras, tile, k_tile, v_tile, i[:, None], j, valid, scale, FORM)


@triton.jit
def _visit_run(STEP: tl.constexpr, state, own, head, keys, terms, codes, FORM: tl.constexpr, BOUNDED: tl.constexpr):
    first, offsets, valid = keys
    code_tile = ()
    if FORM.runs:
        code_tile = scores.run_codes(codes, first, offsets, valid, FORM)
    carried, grad_terms = state
    carried, result = _visit(STEP, carried, own, head, keys, terms, code_tile, FORM, BOUNDED)
    if len(grad_terms) > 0:
        if codes.dtype.element_ty != result.dtype:
            twin = codes.to(tl.pointer_type(result.dtype)) + head[4][1] * FORM.columns.size
            code_tile = scores.run_codes(twin, first, offsets, valid, FORM)
        grad_terms = tiles.add_weighted(grad_terms, result, code_tile, FORM)
    return carried, grad_terms


@triton.jit
def _visible_keys(first_query, sizes, FORM: tl.constexpr):
    return tl.minimum(sizes[1], first_query + FORM.queries + (sizes[1] - sizes[0])) if FORM.causal else sizes[1]


@triton.jit
def _walk_runs(STEP: tl.constexpr, carried, own, head, first_query, terms, grad_terms, codes, FORM: tl.constexpr):
    queries, keys, prefix = head[4]
    rows, lanes, odd_lanes = tl.arange(0, FORM.queries), tl.arange(0, FORM.keys), tl.arange(0, FORM.remainder)
    on_grid, term_tile, sums = (own[1] >= prefix) & (own[1] < queries), (), ()
    if FORM.runs:
        term_tile = tiles.load(scores.run_rows(terms, first_query, rows, FORM), on_grid, FORM.columns)
        if FORM.term_gradient:
            sums = tiles.zeros(FORM.queries, FORM.columns, FORM.real)
    stop = (keys - 1) // FORM.keys * FORM.keys
    odd = stop, odd_lanes, odd_lanes < keys - stop
    state = _visit_run(STEP, (carried, sums), own, head, odd, term_tile, codes, FORM, True)
    for first in range(0, tl.minimum(stop, _visible_keys(first_query, head[4], FORM)), FORM.keys):
        whole = first, lanes, tl.full((FORM.keys,), True, tl.int1)
        state = _visit_run(STEP, state, own, head, whole, term_tile, codes, FORM, False)
    carried, sums = state
    if len(sums) > 0:
        tiles.store(scores.run_rows(grad_terms, first_query, rows, FORM), on_grid, sums, FORM.columns)
    return carried


@triton.jit
def _walk_patches(STEP: tl.constexpr, carried, own, head, first_query, terms, grad_terms, grid, FORM: tl.constexpr):
    sizes = head[4]
    queries, _, prefix = sizes
    rows, odd_lanes = tl.arange(0, FORM.queries), tl.arange(0, FORM.remainder)
    on_grid = (own[1] >= prefix) & (own[1] < queries)
    if FORM.term_gradient:
        for group in range(grid[5]):
            start = (tl.cast(group, tl.int64) * scores.padded(queries) + first_query) * 8
            tl.store(grad_terms + start + rows[:, None] * 8 + tl.arange(0, 8)[None, :], 0.0, on_grid[:, None])
        tl.debug_barrier()
    if FORM.prefixed:
        for first in tl.range(0, prefix, FORM.remainder, num_stages=1):
            odd = first, odd_lanes, odd_lanes < prefix - first
            carried = _visit(STEP, carried, own, head, odd, (), (), FORM, True)[0]
    for patch in range(scores.patch_count(grid, FORM)):
        corner = scores.patch_corner(patch, grid, FORM)
        addresses, used = scores.patch_terms(terms, corner, first_query, rows, on_grid, sizes, grid, FORM)
        term_tile = tl.load(addresses, used, other=0.0)
        keys = scores.patch_keys(corner, sizes, grid, FORM)
        code_tile = scores.patch_codes(corner, term_tile.dtype, FORM)
        carried, result = _visit(STEP, carried, own, head, keys, (term_tile,), (code_tile,), FORM, FORM.ragged)
        if FORM.term_gradient:
            sums = tl.zeros(term_tile.shape, FORM.real)
            sums = tiles.dot(result, scores.patch_codes(corner, result.dtype, FORM), sums, FORM)
            # Only this program adds to these rows, and each address from one thread, so the order is fixed.
            addresses, used = scores.patch_terms(grad_terms, corner, first_query, rows, on_grid, sizes, grid, FORM)
            tl.atomic_add(addresses, sums, used, sem="relaxed")
    return carried


@triton.jit
def _walk_bands(STEP: tl.constexpr, carried, own, head, first_query, terms, grad_terms, FORM: tl.constexpr):
    """Tiles go in order, as each one's upper block of table rows is the next one's lower."""
    sizes, lanes, shifted_q, table = head[4], tl.arange(0, FORM.queries), terms[0], terms[1]
    valid = own[1] < sizes[0]
    stop = tl.cdiv(tl.maximum(_visible_keys(first_query, sizes, FORM), 0), FORM.keys) * FORM.keys
    q = tiles.load(tiles.rows_of(shifted_q, first_query, lanes), valid, FORM.head)
    lower = bands.products(q, bands.block(table, first_query, 0, sizes, FORM), FORM)
    sums, earlier = tiles.zeros(FORM.queries, FORM.head, FORM.real), tl.zeros(lower.shape, FORM.dtype)
    for first in range(0, stop, FORM.keys):
        upper = bands.products(q, bands.block(table, first_query, first + FORM.keys, sizes, FORM), FORM)
        tile = bands.terms(lower, upper, first_query, first, sizes, 1, FORM) * head[5]
        keys = first, lanes, lanes < sizes[1] - first
        carried, result = _visit(STEP, carried, own, head, keys, tile, (), FORM, True)
        lower = upper
        if FORM.term_gradient:
            grad = bands.rotate_back(result, first_query, first, sizes, FORM)
            whole = bands.merge(grad, earlier, 1, FORM)
            sums, earlier = bands.pass_back(sums, whole, q, table, grad_terms[1], first_query, first, sizes, FORM), grad
    if FORM.term_gradient:
        last = bands.merge(tl.zeros_like(earlier), earlier, 1, FORM)
        sums = bands.pass_back(sums, last, q, table, grad_terms[1], first_query, stop, sizes, FORM)
        tiles.store(tiles.rows_of(grad_terms[0], first_query, lanes), valid, sums, FORM.head)
    return carried


@triton.jit
def _walk(STEP: tl.constexpr, carried, own, head, first_query, terms, grad_terms, codes, grid, FORM: tl.constexpr):
    """Fold STEP over the tiles of keys. With FORM.term_gradient, its second result is summed into `grad_terms`."""
    if FORM.patches:
        carried = _walk_patches(STEP, carried, own, head, first_query, terms, grad_terms, grid, FORM)
    elif FORM.bands:
        carried = _walk_bands(STEP, carried, own, head, first_query, terms, grad_terms, FORM)
    else:
        carried = _walk_runs(STEP, carried, own, head, first_query, terms, grad_terms, codes, FORM)
    return carried


@triton.jit
def _absorb(state, words, tile, k, v, i, j, valid, scale, FORM: tl.constexpr):
    """One step of the running softmax."""
    out, largest, total = state
    new_largest = tl.maximum(largest, tl.max(tile, 1))
    shift = new_largest
    if FORM.float_mask or FORM.bool_mask or FORM.causal:
        shift = tl.where(shift == -math.inf, 0.0, shift)
    if FORM.float_mask:
        weights = tl.exp2((tile - shift[:, None]) * scores.LOG2_E)
        fade = tl.exp2((largest - shift) * scores.LOG2_E)
    else:
        rate = scale * scores.LOG2_E
        weights = tl.exp2(tile * rate - (shift * rate)[:, None])
        fade = tl.exp2((largest - shift) * rate)
    total = total * fade + tl.sum(weights, 1)
    if FORM.dropout:
        weights = tl.where(scores.kept(words, i, j), weights, 0.0)
    return (tiles.add_weighted(tiles.scaled(out, fade[:, None]), weights, v, FORM), new_largest, total), weights


@triton.jit
def _absorb_unshifted(state, words, tile, k, v, i, j, valid, scale, FORM: tl.constexpr):
    """One step of a softmax that subtracts nothing from the scores, and so has no maximum to find or sums to fade."""
    out, total = state
    weights = tl.exp2(tile * (scale * scores.LOG2_E))
    total += tl.sum(weights, 1)
    if FORM.dropout:
        weights = tl.where(scores.kept(words, i, j), weights, 0.0)
    return (tiles.add_weighted(out, weights, v, FORM), total), weights


@triton.jit
def _out_of_range(sums, total, valid):
    """Whether a softmax with no shift came near either end of float32's range, for any query of the tile."""
    size = total
    for piece in tl.static_range(len(sums)):
        size += tl.sum(tl.abs(sums[piece]), 1)
    return tl.max((valid & ~((total > 1e-24) & (size < 1e37))).to(tl.int32)) > 0


@triton.jit
def _query_tile(heads, queries, FORM: tl.constexpr, BACKWARDS: tl.constexpr):
    count = tl.cdiv(queries, FORM.queries)
    tile, group, batch, head = scores.locate(heads, count, BACKWARDS)
    if FORM.causal:
        tile = count - 1 - tile  # the longest walks start first
    return tile * FORM.queries, group, batch, head


@triton.jit(do_not_specialize=SIZES)
def attention_kernel(
    q, k, v, mask, terms, codes, seed, out, statistics,
    heads, queries, keys, prefix, planes, height, width, h_group, w_group, groups, threshold,
    scale: tl.float64, band_scale: tl.float64, gain: tl.float64, FORM: tl.constexpr,
):  # fmt: skip
    first, group, batch, head = _query_tile(heads, queries, FORM, True)
    sizes, grid = (queries, keys, prefix), (planes, height, width, h_group, w_group, groups)
    rows, rate = tl.arange(0, FORM.queries), tl.full((), scale, FORM.real)
    i = first + rows
    valid = i < queries
    if FORM.prefetch:  # a head's programs start together, and so fetch all its keys at once
        tiles.prefetch(k, batch, head, i, keys, FORM.head)
        tiles.prefetch(v, batch, head, i, keys, FORM.values)
    q_tile = tiles.load(tiles.rows_of(tiles.head_of(q, batch, head), first, rows), valid, FORM.head)
    if FORM.held > 0:
        q_tile = tiles.in_registers(q_tile)
    own = q_tile, i, scores.dropout_words(seed, threshold, group, FORM)
    shared = (
        tiles.head_of(k, batch, head),
        tiles.head_of(v, batch, head),
        tiles.head_of(mask, batch, head),
        rate,
        sizes,
        tl.full((), band_scale, FORM.real),
    )
    terms = scores.terms_of(terms, group, batch, head, sizes, grid, FORM)
    sums, total = tiles.zeros(FORM.queries, FORM.values, FORM.real), tl.zeros((FORM.queries,), FORM.real)
    largest, shifting = tl.zeros((FORM.queries,), FORM.real), True
    if FORM.unshifted:
        # Right for queries whose largest score lies between about -55 and 75. Other tiles are done again.
        sums, total = _walk(_absorb_unshifted, (sums, total), own, shared, first, terms, terms, codes, grid, FORM)
        shifting = _out_of_range(sums, total, valid)
    if shifting:
        lowest = tl.full((FORM.queries,), -math.inf, FORM.real)
        state = tiles.zeros(FORM.queries, FORM.values, FORM.real), lowest, tl.zeros((FORM.queries,), FORM.real)
        sums, largest, total = _walk(_absorb, state, own, shared, first, terms, terms, codes, grid, FORM)

    blind = total == 0
    total, largest = tl.where(blind, 1.0, total), tl.where(blind, 0.0, largest)
    result = tiles.scaled(sums, (tl.full((), gain, FORM.real) / total)[:, None])
    tiles.store(tiles.rows_of(tiles.head_of(out, batch, head), first, rows), valid, result, FORM.values)
    statistics = scores.statistics_of(statistics, group, queries, FORM)
    if FORM.float_mask:
        tl.store(statistics + i, tl.log2(total), valid)
        tl.store(statistics + scores.padded(queries) + i, largest, valid)
    else:
        tl.store(statistics + i, largest * (rate * scores.LOG2_E) + tl.log2(total), valid)


@triton.jit
def _differentiate(grad_q, extras, tile, k, v, i, j, valid, scale, FORM: tl.constexpr):
    """The gradient of one tile of scores, and its share of the queries'."""
    grad_out, log_sum, largest, mean, words, gain, grad_mask, queries = extras
    grad_weights = tiles.add_inner(tl.zeros(tile.shape, FORM.real), grad_out, v, FORM)
    if FORM.dropout:
        grad_weights = tl.where(scores.kept(words, i, j), grad_weights * gain, 0.0)
    weights = scores.weights_again(tile, log_sum[:, None], largest[:, None], scale, FORM)
    grad_scores = weights * (grad_weights - mean[:, None])
    if FORM.mask_gradient:
        addresses = grad_mask[0] + i * grad_mask[1] + j * grad_mask[2]
        tl.atomic_add(addresses, grad_scores, (i < queries) & valid[None, :], sem="relaxed")
    grad_scores = grad_scores.to(FORM.dtype)
    return tiles.add_weighted(grad_q, grad_scores, k, FORM), grad_scores


@triton.jit(do_not_specialize=SIZES)
def query_gradient_kernel(
    q, k, v, mask, terms, codes, seed, out, statistics, grad_out, means, grad_q, grad_terms, grad_mask,
    heads, queries, keys, prefix, planes, height, width, h_group, w_group, groups, threshold,
    scale: tl.float64, band_scale: tl.float64, gain: tl.float64, FORM: tl.constexpr,
):  # fmt: skip
    """Writes `means`, each query's weighted mean of its weights' gradients, and then the gradients, if any are asked.

    `grad_q` lacks what reaches the queries through their terms. `grad_terms` is HOT times too large.
    """
    first, group, batch, head = _query_tile(heads, queries, FORM, False)
    sizes, grid = (queries, keys, prefix), (planes, height, width, h_group, w_group, groups)
    rows, rate = tl.arange(0, FORM.queries), tl.full((), scale, FORM.real)
    i = first + rows
    valid = i < queries
    grad_tile = tiles.load(tiles.rows_of(tiles.head_of(grad_out, batch, head), first, rows), valid, FORM.values)
    out_tile = tiles.load(tiles.rows_of(tiles.head_of(out, batch, head), first, rows), valid, FORM.values, SPLIT=False)
    q_tile = tiles.load(tiles.rows_of(tiles.head_of(q, batch, head), first, rows), valid, FORM.head)
    mean = tl.zeros((FORM.queries,), FORM.real)
    for piece in tl.static_range(len(out_tile)):
        mean += tl.sum(tiles.widen(grad_tile[piece], FORM.real) * out_tile[piece].to(FORM.real), 1)
    tl.store(means + group.to(tl.int64) * scores.padded(queries) + i, mean, valid)
    if FORM.term_gradient or FORM.mask_gradient:
        statistics = scores.statistics_of(statistics, group, queries, FORM)
        log_sum, largest = scores.load_statistics(statistics, i, valid, queries, FORM)
        words, mask_sums = scores.dropout_words(seed, threshold, group, FORM), tiles.head_of(grad_mask, batch, head)
        if FORM.held > 0:
            q_tile = tiles.in_registers(q_tile)
        if FORM.held > 1:
            grad_tile = tiles.in_registers(grad_tile)
        extras = grad_tile, log_sum, largest, mean, words, tl.full((), gain, FORM.real), mask_sums, queries
        k, v, mask = tiles.head_of(k, batch, head), tiles.head_of(v, batch, head), tiles.head_of(mask, batch, head)
        terms = scores.terms_of(terms, group, batch, head, sizes, grid, FORM)
        grad_terms = scores.terms_of(grad_terms, group, batch, head, sizes, grid, FORM)
        sums = tiles.zeros(FORM.queries, FORM.head, FORM.real)
        own, shared = (q_tile, i, extras), (k, v, mask, rate, sizes, tl.full((), band_scale, FORM.real))
        sums = _walk(_differentiate, sums, own, shared, first, terms, grad_terms, codes, grid, FORM)
        addresses = tiles.rows_of(tiles.head_of(grad_q, batch, head), first, rows)
        tiles.store(addresses, valid, tiles.scaled(sums, rate), FORM.head)
