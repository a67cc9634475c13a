"""The kernels, parallel over chunks, for one gate a key (GLA).

The decay between two steps differs by key, so it must go into the queries and keys before they are multiplied. Where
a chunk decays mildly, it is split at the middle of its range, and one product does. Elsewhere that would overflow, so
the chunk is halved again and again. Each pair of steps is parted by exactly one cut; the later step takes the decay
since that cut and the earlier one the decay up to it. Sums of log gates are matrix products with masks, so there
nothing is subtracted, and any gate is exact.
"""

import triton
import triton.language as tl

from ranvier.scan.chunked import problem
from ranvier.scan.chunked.gpu import tiles
from ranvier.scan.chunked.gpu.tiles import CHUNK, LOG2_E, dot

LEVELS = tl.constexpr(problem.CHUNK.bit_length() - 1)
# Small enough for exp to give zero, and finite in float16, since it is multiplied by zeros.
FLOOR = tl.constexpr(-30000.0)


@triton.jit
def _masked_sum(chosen, terms, total, PRECISION: tl.constexpr):
    return dot(tl.where(chosen, 1.0, 0.0).to(terms.dtype), terms, total, PRECISION)


@triton.jit
def _decay(chosen, log_gate, PRECISION: tl.constexpr):
    return tl.exp2(_masked_sum(chosen, log_gate, None, PRECISION) * LOG2_E)


@triton.jit
def _between(step, gate, level):
    """Whether a gate lies between a step and the cut through the middle of its run of 2 ** (level + 1) steps."""
    return ((step ^ gate) >> level == 0) & ((gate <= step) == (step >> level & 1 != 0))


@triton.jit
def _survey(log_gate, OPERAND: tl.constexpr, PRECISION: tl.constexpr):
    """The gates ready for products, the base-2 logs of the whole decay and of the decay so far over its square root,
    and whether that is mild: within the range of a 16-bit operand, or small enough to keep a wider one's digits."""
    log_gate = tl.where(log_gate < FLOOR, FLOOR, log_gate).to(tl.float16 if OPERAND == tl.bfloat16 else OPERAND)
    steps = tl.arange(0, CHUNK)
    so_far = _masked_sum(steps[None, :] <= steps[:, None], log_gate, None, PRECISION) * LOG2_E
    whole = tl.sum(log_gate.to(so_far.dtype), 0) * LOG2_E
    centred = so_far - 0.5 * whole[None, :]
    limit: tl.constexpr = 56.0 if OPERAND == tl.bfloat16 else 4.0 if OPERAND == tl.float16 else 12.0
    return log_gate, whole, centred, tl.max(tl.abs(centred)) <= limit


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
    scale: tl.float64,
    sequences,
    length,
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
    batch, start, left, _ = tiles.locate_run(tl.program_id(0) // H, offsets, sequences, length, CHUNK)
    if left <= 0:
        return
    steps, factor = tl.arange(0, CHUNK), tl.full((), scale, real)
    rows, row, column = steps.to(INDEX), steps[:, None], steps[None, :]
    weights = tl.zeros((CHUNK, CHUNK), real)
    for first in tl.range(0, N, TILE_N, num_stages=1):
        columns = (first + tl.arange(0, TILE_N)).to(INDEX)
        log_gate = tiles.load(log_gates, batch, start, head, rows, columns, left, N)
        query = tiles.load(queries, batch, start, head, rows, columns, left, N).to(operand)
        key = tiles.load(keys, batch, start, head, rows, columns, left, N).to(operand)
        log_gate, whole, centred, is_mild = _survey(log_gate, operand, PRECISION)
        tl.store(decays + tl.program_id(0).to(tl.int64) * N + columns, tl.exp2(whole), columns < N)
        if is_mild:
            later, earlier = query.to(real) * tl.exp2(centred), key.to(real) * tl.exp2(-centred)
            root = tl.exp2(0.5 * whole)[None, :]
            reader, writer = (later * (root * factor)).to(operand), (earlier * root).to(operand)
            weights = dot(later.to(operand), tl.trans(earlier.to(operand)), weights, PRECISION)
        else:
            weights += tl.where(row == column, dot(query, tl.trans(key), None, PRECISION), 0.0)
            for level in tl.range(LEVELS, num_stages=1, disable_licm=True):
                sides = tl.where(row >> level & 1 != 0, query, key).to(real)
                sides = (sides * _decay(_between(row, column, level), log_gate, PRECISION)).to(operand)
                weights += tl.where((row ^ column) >> level == 1, dot(sides, tl.trans(sides), None, PRECISION), 0.0)
            reader = (query.to(real) * _decay(column <= row, log_gate, PRECISION) * factor).to(operand)
            writer = (key.to(real) * _decay(column > row, log_gate, PRECISION)).to(operand)
        tiles.store(readers, reader, batch, start, head, rows, columns, left, N)
        tiles.store(writers, writer, batch, start, head, rows, columns, left, N)
    tl.store(tiles.square(pairs, tl.program_id(0), steps), tl.where(row >= column, weights * factor, 0.0))


@triton.jit
def _mild_grads(query, key, matches, query_grad, key_grad, whole, centred, PRECISION: tl.constexpr):
    operand: tl.constexpr = query.dtype
    real: tl.constexpr = centred.dtype
    steps, root = tl.arange(0, CHUNK), tl.exp2(0.5 * whole)[None, :]
    later, earlier = (query.to(real) * tl.exp2(centred)).to(operand), (key.to(real) * tl.exp2(-centred)).to(operand)
    key_grad *= root
    passed = tl.sum(key_grad * earlier.to(real), 0)
    query_grad = dot(matches, earlier, query_grad * root, PRECISION)
    key_grad = dot(tl.trans(matches), later, key_grad, PRECISION)
    # Terms within the chunk are added at one end and taken away at the other, so they must not be rounded apart.
    terms = query_grad * later.to(real) - key_grad * earlier.to(real)
    rounded, from_here = terms.to(operand), steps[:, None] <= steps[None, :]
    gate_grad = _masked_sum(from_here, rounded, None, PRECISION)
    if operand != real:
        gate_grad = _masked_sum(from_here, (terms - rounded.to(real)).to(operand), gate_grad, PRECISION)
    return query_grad * tl.exp2(centred), key_grad * tl.exp2(-centred), gate_grad + passed[None, :]


@triton.jit
def _exact_grads(query, key, matches, query_grad, key_grad, log_gate, PRECISION: tl.constexpr):
    operand: tl.constexpr = query.dtype
    real: tl.constexpr = query_grad.dtype
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    query_grad *= _decay(column <= row, log_gate, PRECISION)
    key_grad *= _decay(column > row, log_gate, PRECISION)
    gate_grad = _masked_sum(row <= column, (query_grad * query.to(real)).to(operand), None, PRECISION)
    gate_grad = _masked_sum(row > column, (key_grad * key.to(real)).to(operand), gate_grad, PRECISION)
    own = tl.sum(tl.where(row == column, matches.to(real), 0.0), 1)[:, None]
    query_grad += own * key.to(real)
    key_grad += own * query.to(real)
    matches += tl.trans(matches)
    for level in tl.range(LEVELS, num_stages=1, disable_licm=True):
        is_later = row >> level & 1 != 0
        decay = _decay(_between(row, column, level), log_gate, PRECISION)
        sides = tl.where(is_later, query, key).to(real)
        parted = tl.where((row ^ column) >> level == 1, matches, 0.0)
        side_grad = dot(parted, (sides * decay).to(operand), None, PRECISION) * decay
        query_grad += tl.where(is_later, side_grad, 0.0)
        key_grad += tl.where(is_later, 0.0, side_grad)
        gate_grad = _masked_sum(_between(column, row, level), (side_grad * sides).to(operand), gate_grad, PRECISION)
    return query_grad, key_grad, gate_grad


@triton.jit(do_not_specialize=["sequences", "length"])
def gradient_kernel(
    queries,
    keys,
    log_gates,
    values,
    grads,
    states,
    state_grads,
    query_grads,
    key_grads,
    gate_grads,
    offsets,
    scale: tl.float64,
    sequences,
    length,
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
    real: tl.constexpr = tl.float64 if operand == tl.float64 else tl.float32
    tiles_n: tl.constexpr = (N + TILE_N - 1) // TILE_N
    index = tl.program_id(0) // tiles_n
    head, columns = index % H, (tl.program_id(0) % tiles_n * TILE_N + tl.arange(0, TILE_N)).to(INDEX)
    batch, start, left, _ = tiles.locate_run(index // H, offsets, sequences, length, CHUNK)
    if left <= 0:
        return
    steps, factor = tl.arange(0, CHUNK).to(INDEX), tl.full((), scale, real)
    matches = tl.zeros((CHUNK, CHUNK), real)
    query_grad, key_grad = tl.zeros((CHUNK, TILE_N), real), tl.zeros((CHUNK, TILE_N), real)
    for first in tl.range(0, D, TILE_D, num_stages=STAGES):
        channels = (first + tl.arange(0, TILE_D)).to(INDEX)
        value = tiles.load(values, batch, start, head, steps, channels, left, D).to(operand)
        grad = tiles.load(grads, batch, start, head, steps, channels, left, D).to(operand)
        matches = dot(grad, tl.trans(value), matches, PRECISION)
        query_grad = dot(grad, tiles.load_state(states, index, channels, columns, D, N), query_grad, PRECISION)
        key_grad = dot(value, tiles.load_state(state_grads, index, channels, columns, D, N), key_grad, PRECISION)
    matches = tl.where(steps[:, None] >= steps[None, :], matches * factor, 0.0).to(operand)
    # Not in the loop above: on Hopper, Triton 3.6 lets the next load overwrite a tile that a product is still reading
    # if element-wise code reads that tile too.
    crossing = tl.zeros((TILE_D, TILE_N), real)
    for first in tl.range(0, D, TILE_D, num_stages=1, loop_unroll_factor=2):
        channels = (first + tl.arange(0, TILE_D)).to(INDEX)
        state = tiles.load_state(states, index, channels, columns, D, N).to(real)
        crossing += state * tiles.load_state(state_grads, index, channels, columns, D, N).to(real)
    crossed = tl.sum(crossing, 0)

    log_gate = tiles.load(log_gates, batch, start, head, steps, columns, left, N)
    query = tiles.load(queries, batch, start, head, steps, columns, left, N).to(operand)
    key = tiles.load(keys, batch, start, head, steps, columns, left, N).to(operand)
    log_gate, whole, centred, is_mild = _survey(log_gate, operand, PRECISION)
    query_grad *= factor
    if is_mild:
        query_grad, key_grad, gate_grad = _mild_grads(
            query, key, matches, query_grad, key_grad, whole, centred, PRECISION
        )
    else:
        query_grad, key_grad, gate_grad = _exact_grads(query, key, matches, query_grad, key_grad, log_gate, PRECISION)
    if query_grads is not None:
        tiles.store(query_grads, query_grad, batch, start, head, steps, columns, left, N)
    if key_grads is not None:
        tiles.store(key_grads, key_grad, batch, start, head, steps, columns, left, N)
    if gate_grads is not None:
        gate_grad += (crossed * tl.exp2(whole))[None, :]
        tiles.store(gate_grads, gate_grad, batch, start, head, steps, columns, left, N)
