"""The kernels, parallel over chunks, for one gate a key (GLA).

The decay between two steps differs by key, so it must go into the queries and keys before they are multiplied, and
splitting it at one point of a chunk would overflow. So a chunk is halved again and again. Each pair of steps is parted
by exactly one cut; the later step takes the decay since that cut and the earlier one the decay up to it, and both are
at most 1. The sums of log gates are matrix products as well, so nothing is subtracted and any gate is exact.
"""

import triton
import triton.language as tl

from ranvier.scan.chunked import problem
from ranvier.scan.chunked.gpu import tiles
from ranvier.scan.chunked.gpu.tiles import CHUNK, LOG2_E, dot

LEVELS = tl.constexpr(problem.LEVELS)
# Small enough for exp to give zero, and finite in float16, since it is multiplied by zeros.
FLOOR = tl.constexpr(-30000.0)


@triton.jit
def masks_kernel(for_gates, for_terms):
    """Tables of 0 and 1, which are quicker to load than to work out. For each level of cuts, the gates (columns)
    between a step (row) and its cut, then the pairs of steps that the cut parts."""
    steps, half = tl.arange(0, CHUNK), 1 << tl.program_id(0)
    row, column = steps[:, None], steps[None, :]
    between = ((row ^ column) < half) & ((column <= row) == ((row & half) != 0))
    parted = ((row ^ column) >= half) & ((row ^ column) < 2 * half)
    tl.store(tiles.square(for_gates, tl.program_id(0), steps), between.to(tl.float32))
    tl.store(tiles.square(for_terms, tl.program_id(0), steps), between.to(tl.float32))
    tl.store(tiles.square(for_terms, tl.program_id(0) + LEVELS, steps), parted.to(tl.float32))


@triton.jit
def _load_gates(log_gates, batch, start, head, steps, columns, left, N: tl.constexpr, DTYPE: tl.constexpr):
    log_gate = tiles.load(log_gates, batch, start, head, steps, columns, left, N)
    return tl.where(log_gate < FLOOR, FLOOR, log_gate).to(DTYPE)


@triton.jit
def _ones(chosen, DTYPE: tl.constexpr):
    return tl.where(chosen, 1.0, 0.0).to(DTYPE)


@triton.jit
def _decay(chosen, log_gate, PRECISION: tl.constexpr):
    return tl.exp2(dot(chosen, log_gate, None, PRECISION) * LOG2_E)


@triton.jit(do_not_specialize=["sequences", "length"])
def prepare_kernel(
    queries,
    keys,
    log_gates,
    gate_masks,
    masks,
    pairs,
    decays,
    readers,
    writers,
    offsets,
    sequences,
    length,
    scale: tl.float64,
    H: tl.constexpr,
    N: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_N: tl.constexpr,
    LEVEL_STAGES: tl.constexpr = 1,
):
    """For a chunk and a head: what each step gives to each later one, and the queries and keys that meet the state."""
    operand: tl.constexpr = pairs.dtype.element_ty
    real: tl.constexpr = decays.dtype.element_ty
    head = tl.program_id(0) % H
    batch, start, left, _ = tiles.locate_chunk(tl.program_id(0) // H, offsets, sequences, length)
    if left <= 0:
        return
    steps, factor = tl.arange(0, CHUNK), tl.full((), scale, real)
    rows, row, column = steps.to(INDEX), steps[:, None], steps[None, :]
    weights = tl.zeros((CHUNK, CHUNK), real)
    for first in tl.range(0, N, TILE_N, num_stages=1):
        columns = (first + tl.arange(0, TILE_N)).to(INDEX)
        query = tiles.load(queries, batch, start, head, rows, columns, left, N).to(operand)
        key = tiles.load(keys, batch, start, head, rows, columns, left, N).to(operand)
        log_gate = _load_gates(log_gates, batch, start, head, rows, columns, left, N, gate_masks.dtype.element_ty)
        reader = query.to(real) * _decay(_ones(column <= row, log_gate.dtype), log_gate, PRECISION) * factor
        tiles.store(readers, reader, batch, start, head, rows, columns, left, N)
        writer = key.to(real) * _decay(_ones(column > row, log_gate.dtype), log_gate, PRECISION)
        tiles.store(writers, writer, batch, start, head, rows, columns, left, N)
        whole = tl.exp(tl.sum(log_gate.to(real), 0))
        tl.store(decays + tl.program_id(0).to(tl.int64) * N + columns, whole, columns < N)

        weights += tl.where(row == column, dot(query, tl.trans(key), None, PRECISION), 0.0)
        for level in tl.range(LEVELS, num_stages=LEVEL_STAGES, disable_licm=True):
            decay = _decay(tl.load(tiles.square(gate_masks, level, steps)), log_gate, PRECISION)
            sides = (tl.where((row >> level & 1) != 0, query, key).to(real) * decay).to(operand)
            weights += tl.where((row ^ column) >> level == 1, dot(sides, tl.trans(sides), None, PRECISION), 0.0)
    tl.store(tiles.square(pairs, tl.program_id(0), steps), tl.where(row >= column, weights * factor, 0.0))


@triton.jit(do_not_specialize=["sequences", "length"])
def gradient_kernel(
    queries,
    keys,
    log_gates,
    gate_masks,
    masks,
    values,
    grads,
    decays,
    states,
    state_grads,
    query_grads,
    key_grads,
    gate_grads,
    offsets,
    sequences,
    length,
    scale: tl.float64,
    H: tl.constexpr,
    D: tl.constexpr,
    N: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_D: tl.constexpr,
    TILE_N: tl.constexpr,
    STAGES: tl.constexpr,
    LEVEL_STAGES: tl.constexpr = 1,
):
    """For a chunk, a head and a tile of keys: the gradients of queries, keys and gates."""
    operand: tl.constexpr = states.dtype.element_ty
    real: tl.constexpr = decays.dtype.element_ty
    tiles_n: tl.constexpr = (N + TILE_N - 1) // TILE_N
    index = (tl.program_id(0) // tiles_n).to(tl.int64)
    head, columns = index % H, (tl.program_id(0) % tiles_n * TILE_N + tl.arange(0, TILE_N)).to(INDEX)
    batch, start, left, _ = tiles.locate_chunk(tl.program_id(0) // (tiles_n * H), offsets, sequences, length)
    if left <= 0:
        return
    steps, factor = tl.arange(0, CHUNK), tl.full((), scale, real)
    rows, row, column = steps.to(INDEX), steps[:, None], steps[None, :]
    matches, crossing = tl.zeros((CHUNK, CHUNK), real), tl.zeros((TILE_D, TILE_N), real)
    query_grad, key_grad = tl.zeros((CHUNK, TILE_N), real), tl.zeros((CHUNK, TILE_N), real)
    for first in tl.range(0, D, TILE_D, num_stages=STAGES):
        channels = (first + tl.arange(0, TILE_D)).to(INDEX)
        value = tiles.load(values, batch, start, head, rows, channels, left, D).to(operand)
        grad = tiles.load(grads, batch, start, head, rows, channels, left, D).to(operand)
        state = tiles.load_state(states, index, channels, columns, D, N)
        state_grad = tiles.load_state(state_grads, index, channels, columns, D, N)
        crossing += state.to(real) * state_grad.to(real)
        matches = dot(grad, tl.trans(value), matches, PRECISION)
        query_grad = dot(grad, state, query_grad, PRECISION)
        key_grad = dot(value, state_grad, key_grad, PRECISION)
    crossing = tl.sum(crossing, 0) * tl.load(decays + index * N + columns, columns < N, 0.0)
    own = tl.sum(tl.where(row == column, matches, 0.0), 1)[:, None] * factor
    matches = tl.where(row > column, matches * factor, 0.0).to(operand)
    matches += tl.trans(matches)

    query = tiles.load(queries, batch, start, head, rows, columns, left, N).to(operand)
    key = tiles.load(keys, batch, start, head, rows, columns, left, N).to(operand)
    log_gate = _load_gates(log_gates, batch, start, head, rows, columns, left, N, gate_masks.dtype.element_ty)
    query_grad *= _decay(_ones(column <= row, log_gate.dtype), log_gate, PRECISION) * factor
    key_grad *= _decay(_ones(column > row, log_gate.dtype), log_gate, PRECISION)
    gate_grad = dot(_ones(row <= column, operand), (query_grad * query.to(real)).to(operand), None, PRECISION)
    gate_grad = dot(_ones(row > column, operand), (key_grad * key.to(real)).to(operand), gate_grad, PRECISION)
    query_grad += own * key.to(real)
    key_grad += own * query.to(real)
    for level in tl.range(LEVELS, num_stages=LEVEL_STAGES, disable_licm=True):
        is_later = (row >> level & 1) != 0
        decay = _decay(tl.load(tiles.square(gate_masks, level, steps)), log_gate, PRECISION)
        sides = tl.where(is_later, query, key).to(real)
        parted = matches * tl.load(tiles.square(masks, level + LEVELS, steps))
        side_grad = dot(parted, (sides * decay).to(operand), None, PRECISION) * decay
        query_grad += tl.where(is_later, side_grad, 0.0)
        key_grad += tl.where(is_later, 0.0, side_grad)
        between = tl.load(tiles.square(masks, level, steps))
        gate_grad = dot(tl.trans(between), (side_grad * sides).to(operand), gate_grad, PRECISION)

    if query_grads is not None:
        tiles.store(query_grads, query_grad, batch, start, head, rows, columns, left, N)
    if key_grads is not None:
        tiles.store(key_grads, key_grad, batch, start, head, rows, columns, left, N)
    if gate_grads is not None:
        tiles.store(gate_grads, gate_grad + crossing[None, :], batch, start, head, rows, columns, left, N)
