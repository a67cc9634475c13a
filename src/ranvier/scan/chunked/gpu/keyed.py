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
from ranvier.scan.chunked.gpu.tiles import CHUNK, dot

LEVELS = tl.constexpr(problem.CHUNK.bit_length() - 1)
# Small enough for exp to give zero, and finite in float16, since it is multiplied by zeros.
FLOOR = tl.constexpr(-30000.0)


@triton.jit
def _load_gates(log_gates, batch, start, head, steps, columns, left, N: tl.constexpr, OPERAND: tl.constexpr):
    log_gate = tiles.load(log_gates, batch, start, head, steps, columns, left, N)
    log_gate = tl.where(log_gate < FLOOR, FLOOR, log_gate)
    return log_gate.to(tl.float16 if OPERAND.primitive_bitwidth == 16 else OPERAND)


@triton.jit
def _between(step, gate, half):
    """Whether a gate lies between a step and the cut through the middle of its run of 2 * `half` steps."""
    return ((step ^ gate) < half) & ((gate <= step) == ((step & half) != 0))


@triton.jit
def _parted(steps, half):
    apart = steps[:, None] ^ steps[None, :]
    return (apart >= half) & (apart < 2 * half)


@triton.jit
def _decay(chosen, log_gate, PRECISION: tl.constexpr):
    return tl.exp(dot(tl.where(chosen, 1.0, 0.0).to(log_gate.dtype), log_gate, None, PRECISION))


@triton.jit
def _spread(chosen, terms, total, OPERAND: tl.constexpr, PRECISION: tl.constexpr):
    return dot(tl.where(chosen, 1.0, 0.0).to(OPERAND), terms.to(OPERAND), total, PRECISION)


@triton.jit(do_not_specialize=["sequences", "length"])
def prepare_kernel(
    queries,
    keys,
    log_gates,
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
        log_gate = _load_gates(log_gates, batch, start, head, rows, columns, left, N, operand)
        reader = query.to(real) * _decay(column <= row, log_gate, PRECISION) * factor
        tiles.store(readers, reader, batch, start, head, rows, columns, left, N)
        writer = key.to(real) * _decay(column > row, log_gate, PRECISION)
        tiles.store(writers, writer, batch, start, head, rows, columns, left, N)
        decay = tl.exp(tl.sum(log_gate.to(real), 0))
        tl.store(decays + tl.program_id(0).to(tl.int64) * N + columns, decay, columns < N)

        weights += tl.where(row == column, dot(query, tl.trans(key), None, PRECISION), 0.0)
        for level in tl.range(LEVELS, num_stages=1):
            half = 1 << level
            sides = tl.where((row & half) != 0, query, key).to(real)
            sides = (sides * _decay(_between(row, column, half), log_gate, PRECISION)).to(operand)
            weights += tl.where(_parted(steps, half), dot(sides, tl.trans(sides), None, PRECISION), 0.0)
    tl.store(tiles.square(pairs, tl.program_id(0), steps), tl.where(row >= column, weights * factor, 0.0))


@triton.jit(do_not_specialize=["sequences", "length"])
def gradient_kernel(
    queries,
    keys,
    log_gates,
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
    matches, query_grad, key_grad, crossing = tiles.through_states(
        values, grads, states, state_grads, index, batch, start, head, rows, columns, left,
        D, N, PRECISION, TILE_D, STAGES,
    )  # fmt: skip
    crossing = tl.sum(crossing, 0) * tl.load(decays + index * N + columns, columns < N, 0.0)
    own = tl.sum(tl.where(row == column, matches, 0.0), 1)[:, None] * factor
    matches = tl.where(row > column, matches * factor, 0.0).to(operand)
    matches += tl.trans(matches)

    query = tiles.load(queries, batch, start, head, rows, columns, left, N).to(operand)
    key = tiles.load(keys, batch, start, head, rows, columns, left, N).to(operand)
    log_gate = _load_gates(log_gates, batch, start, head, rows, columns, left, N, operand)
    query_grad *= _decay(column <= row, log_gate, PRECISION) * factor
    key_grad *= _decay(column > row, log_gate, PRECISION)
    gate_grad = _spread(row <= column, query_grad * query.to(real), None, operand, PRECISION)
    gate_grad = _spread(row > column, key_grad * key.to(real), gate_grad, operand, PRECISION)
    query_grad += own * key.to(real)
    key_grad += own * query.to(real)
    for level in tl.range(LEVELS, num_stages=1):
        half = 1 << level
        is_later = (row & half) != 0
        decay = _decay(_between(row, column, half), log_gate, PRECISION)
        sides = tl.where(is_later, query, key).to(real)
        grad = dot(tl.where(_parted(steps, half), matches, 0.0), (sides * decay).to(operand), None, PRECISION) * decay
        query_grad += tl.where(is_later, grad, 0.0)
        key_grad += tl.where(is_later, 0.0, grad)
        gate_grad = _spread(_between(column, row, half), grad * sides, gate_grad, operand, PRECISION)

    if query_grads is not None:
        tiles.store(query_grads, query_grad, batch, start, head, rows, columns, left, N)
    if key_grads is not None:
        tiles.store(key_grads, key_grad, batch, start, head, rows, columns, left, N)
    if gate_grads is not None:
        tiles.store(gate_grads, gate_grad + crossing[None, :], batch, start, head, rows, columns, left, N)
