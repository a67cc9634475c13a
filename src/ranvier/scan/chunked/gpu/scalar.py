"""The gradients of queries and keys under one gate a head and step. A group's heads are summed on chip.

Everything here is a sum over channels, so each tile of them is taken as a head of its own.
"""

import triton
import triton.language as tl

from ranvier.scan.chunked.gpu import tiles
from ranvier.scan.chunked.gpu.gates import LOG_DECAY, PAIR_TERMS, ROWS, STATE_TERMS, STEP
from ranvier.scan.chunked.gpu.tiles import CHUNK, SPAN, dot


@triton.jit(do_not_specialize=["sequences", "length"])
def pairs_kernel(
    queries,
    keys,
    values,
    grads,
    tables,
    pair_grads,
    terms,
    offsets,
    scale: tl.float64,
    sequences,
    length,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    N: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_D: tl.constexpr,
    TILE_N: tl.constexpr,
    STAGES: tl.constexpr,
):
    """The gradient of query @ key for the pairs of steps in one of the three blocks of a span's lower triangle."""
    operand: tl.constexpr = pair_grads.dtype.element_ty
    real: tl.constexpr = tl.float64 if operand == tl.float64 else tl.float32
    tiles_d: tl.constexpr = (D + TILE_D - 1) // TILE_D
    block, group, slot = tl.program_id(0) % 3, tl.program_id(0) // 3 % G, tl.program_id(0) // (3 * G)
    top, side = tl.where(block > 0, CHUNK, 0), tl.where(block == 1, CHUNK, 0)
    batch, start, left, _ = tiles.locate_run(slot, offsets, sequences, length, SPAN)
    if left <= top:
        return
    steps, factor = tl.arange(0, CHUNK).to(INDEX), tl.full((), scale, real)
    lead = tl.arange(0, CHUNK)[:, None] - tl.arange(0, CHUNK)[None, :]
    if terms is not None:
        products = tiles.products(
            queries, keys, batch, start, group, steps, top, side, left, N, operand, PRECISION, TILE_N
        )
        products *= factor

    pair_grad = tl.zeros((CHUNK, CHUNK), real)
    for member in tl.range(H // G * tiles_d, num_stages=STAGES):
        head = group * (H // G) + member // tiles_d
        index, channels = slot.to(tl.int64) * H + head, (member % tiles_d * TILE_D + tl.arange(0, TILE_D)).to(INDEX)
        grad = tiles.load(grads, batch, start + top, head, steps, channels, left - top, D).to(operand)
        value = tiles.load(values, batch, start + side, head, steps, channels, left - side, D).to(operand)
        table = tables + index * (ROWS * SPAN) + steps
        log_decays = (
            tl.load(table + LOG_DECAY * SPAN + top)[:, None] - tl.load(table + LOG_DECAY * SPAN + side)[None, :]
        )
        step = tl.load(table + STEP * SPAN + side).to(real)[None, :]
        matches = dot(grad, tl.trans(value), None, PRECISION)
        skipped = tl.sum(tl.where(lead == 0, matches, 0.0), 1)
        matches = tl.where(lead >= side - top, matches * tl.exp2(log_decays.to(real)), 0.0)
        pair_grad += matches * step
        if terms is not None:
            term = terms + (index * tiles_d + member % tiles_d) * PAIR_TERMS + block * (3 * CHUNK)
            # Each term is taken by one step and given by another. The two must cancel, so their sums need more digits.
            pair_terms = (matches * products).to(terms.dtype.element_ty)
            taken = tl.sum(pair_terms * step, 1)
            tl.store(term + 2 * steps[:, None] + tl.arange(0, 2)[None, :], tl.join(taken, skipped.to(taken.dtype)))
            tl.store(term + 2 * CHUNK + steps, tl.sum(pair_terms, 0))
    corner = pair_grads + (tl.program_id(0) // 3).to(tl.int64) * (SPAN * SPAN) + top * SPAN + side
    tl.store(corner + (steps[:, None] * SPAN + steps[None, :]), pair_grad * factor)


@triton.jit(do_not_specialize=["sequences", "length"])
def keys_kernel(
    queries,
    keys,
    values,
    grads,
    tables,
    pair_grads,
    states,
    state_grads,
    query_grads,
    key_grads,
    terms,
    offsets,
    scale: tl.float64,
    sequences,
    length,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    N: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_D: tl.constexpr,
    TILE_N: tl.constexpr,
    STAGES: tl.constexpr,
):
    """For a span, a group and a tile of keys: the gradients through the states, plus those through the pairs."""
    operand: tl.constexpr = states.dtype.element_ty
    real: tl.constexpr = tl.float64 if operand == tl.float64 else tl.float32
    tiles_d: tl.constexpr = (D + TILE_D - 1) // TILE_D
    tiles_n: tl.constexpr = (N + TILE_N - 1) // TILE_N
    part, group, slot = tl.program_id(0) % tiles_n, tl.program_id(0) // tiles_n % G, tl.program_id(0) // (tiles_n * G)
    batch, start, left, _ = tiles.locate_run(slot, offsets, sequences, length, SPAN)
    if left <= 0:
        return
    steps, columns = tl.arange(0, SPAN).to(INDEX), (part * TILE_N + tl.arange(0, TILE_N)).to(INDEX)
    factor = tl.full((), scale, real)
    if terms is not None:
        query = tiles.load(queries, batch, start, group, steps, columns, left, N).to(operand)
        key = tiles.load(keys, batch, start, group, steps, columns, left, N).to(operand)

    query_grad, key_grad = tl.zeros((SPAN, TILE_N), real), tl.zeros((SPAN, TILE_N), real)
    for member in tl.range(H // G * tiles_d, num_stages=STAGES):
        head = group * (H // G) + member // tiles_d
        index, channels = slot.to(tl.int64) * H + head, (member % tiles_d * TILE_D + tl.arange(0, TILE_D)).to(INDEX)
        value = tiles.load(values, batch, start, head, steps, channels, left, D).to(operand)
        grad = tiles.load(grads, batch, start, head, steps, channels, left, D).to(operand)
        state = tiles.load_state(states, index, channels, columns, D, N)
        state_grad = tiles.load_state(state_grads, index, channels, columns, D, N)
        table = tables + index * (ROWS * SPAN)
        so_far, whole = tl.load(table + LOG_DECAY * SPAN + steps), tl.load(table + LOG_DECAY * SPAN + SPAN - 1)
        read_weight, to_come = tl.exp2(so_far.to(real)) * factor, tl.exp2((whole - so_far).to(real))
        if terms is not None:
            term = terms + ((index * tiles_d + member % tiles_d) * tiles_n + part) * STATE_TERMS
            tl.store(term + 2 * SPAN, tl.sum(state.to(real) * state_grad.to(real)) * tl.exp2(whole.to(real)))

        read = dot(grad, state, None, PRECISION)
        query_grad += read * read_weight[:, None]
        if terms is not None:
            taken = tl.sum(read * query.to(real), 1) * read_weight
        written = dot(value, state_grad, None, PRECISION)
        key_grad += written * (to_come * tl.load(table + STEP * SPAN + steps).to(real))[:, None]
        if terms is not None:
            passed = tl.sum(written * key.to(real), 1) * to_come
            tl.store(term + 2 * steps[:, None] + tl.arange(0, 2)[None, :], tl.join(taken, passed))

    pair_grads += (tl.program_id(0) // tiles_n).to(tl.int64) * (SPAN * SPAN)
    for first in tl.range(0, SPAN, TILE_D, num_stages=STAGES):
        others = (first + tl.arange(0, TILE_D)).to(INDEX)
        if query_grads is not None:
            to_keys = _pair_grads(pair_grads, steps, others, left)
            other_keys = tiles.load(keys, batch, start, group, others, columns, left, N).to(operand)
            query_grad = dot(to_keys, other_keys, query_grad, PRECISION)
        if key_grads is not None:
            from_queries = tl.trans(_pair_grads(pair_grads, others, steps, left))
            other_queries = tiles.load(queries, batch, start, group, others, columns, left, N).to(operand)
            key_grad = dot(from_queries, other_queries, key_grad, PRECISION)
    if query_grads is not None:
        tiles.store(query_grads, query_grad, batch, start, group, steps, columns, left, N)
    if key_grads is not None:
        tiles.store(key_grads, key_grad, batch, start, group, steps, columns, left, N)


@triton.jit
def _pair_grads(pair_grads, rows, columns, left):
    written = (rows < left)[:, None] & ((rows >= CHUNK)[:, None] | (columns < CHUNK)[None, :])
    return tl.load(pair_grads + (rows[:, None] * SPAN + columns[None, :]), written, 0.0)
