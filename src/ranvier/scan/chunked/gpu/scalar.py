"""The kernels, parallel over chunks, for one gate a head and step (Mamba-2, RetNet, simple GLA)."""

import triton
import triton.language as tl

from ranvier.runtime import gpu
from ranvier.scan import numbers
from ranvier.scan.chunked import problem
from ranvier.scan.chunked.gpu import tiles
from ranvier.scan.chunked.gpu.tiles import CHUNK, LOG2_E, dot

# A chunk's table, for each head: the base-2 log of the decay so far, the step size, the weight with which a query
# reads the incoming state, and that with which a key writes to the outgoing one.
LOG_DECAY, STEP, READ, WRITE = (tl.constexpr(row) for row in range(problem.TABLE_ROWS))
ROWS = tl.constexpr(problem.TABLE_ROWS)
# What `gradient_kernel` leaves for `gate_gradient_kernel`, for each step: the loss's terms that it takes from itself
# and earlier steps, that it passes to later chunks and that it gives within its chunk; and its output's gradient times
# its value. The last row holds one number, the terms that cross the whole chunk.
TAKEN, PASSED, GIVEN, SKIPPED, CROSSING = (tl.constexpr(row) for row in range(5))
TERMS = tl.constexpr(5)

_softplus = gpu.lower(numbers.softplus, WIDE=False)
_wide_softplus = gpu.lower(numbers.softplus, WIDE=True)


@triton.jit
def _gates(
    log_gates, step_sizes, rates, biases, labels, strides,
    batch, start, place, heads, steps, inside, lower, upper, SOFTPLUS: tl.constexpr, REAL: tl.constexpr,
):  # fmt: skip
    """For a tile of heads x steps: the log gate, the step size, its slope, the rate, and where the gate is shut."""
    time = (start + steps).to(tl.int64)[None, :]
    used = tl.max(inside.to(tl.int32), 1) > 0
    step, slope = tl.full(inside.shape, 1.0, REAL), tl.full(inside.shape, 1.0, REAL)
    where = batch * strides[0].to(tl.int64) + time * strides[1] + heads[:, None].to(tl.int64) * strides[2]
    if step_sizes is not None:
        step = tl.load(step_sizes + where, inside, 0.0).to(REAL)
        if biases is not None:
            step += tl.load(biases + heads * strides[4], used, 0.0).to(REAL)[:, None]
        if SOFTPLUS:
            slope, step = tl.sigmoid(step), _wide_softplus(step) if REAL == tl.float64 else _softplus(step)
        low, high = tl.full((), lower, REAL), tl.full((), upper, REAL)
        slope = tl.where((step < low) | (step > high), 0.0, slope)
        step = tl.where(step < low, low, tl.where(step > high, high, step))
    log_gate, rate = tl.zeros(inside.shape, REAL), tl.zeros((heads.shape[0], 1), REAL)
    if rates is not None:
        rate = tl.load(rates + heads * strides[3], used, 0.0).to(REAL)[:, None]
        log_gate = step * rate
    if log_gates is not None:
        log_gate = tl.load(log_gates + where, inside, 0.0).to(REAL)
    # Below this a gate is exactly zero. Stopping here keeps differences of running sums finite and precise.
    floor: tl.constexpr = -750.0 if REAL == tl.float64 else -105.0
    shut = log_gate < floor
    if labels is not None:
        label = labels + batch * strides[5].to(tl.int64) + time * strides[6]
        follows = inside & ((place > 0) | (steps > 0))[None, :]
        label += tl.zeros(inside.shape, tl.int32)
        shut |= tl.load(label, follows, 0) != tl.load(label - strides[6], follows, 0)
    log_gate = tl.where(inside, tl.where(shut, floor, log_gate), 0.0)
    return log_gate, tl.where(inside, step, 0.0), slope, rate, shut


_UNSPECIALISED = ["sequences", "length", *(f"stride_{axis}" for axis in range(7))]


@triton.jit(do_not_specialize=_UNSPECIALISED)
def prepare_kernel(
    queries,
    keys,
    pairs,
    tables,
    log_gates,
    step_sizes,
    rates,
    biases,
    labels,
    stride_0,
    stride_1,
    stride_2,
    stride_3,
    stride_4,
    stride_5,
    stride_6,
    offsets,
    sequences,
    length,
    scale: tl.float64,
    lower: tl.float64,
    upper: tl.float64,
    H: tl.constexpr,
    G: tl.constexpr,
    N: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_H: tl.constexpr,
    TILE_N: tl.constexpr,
):
    """For a chunk and a group: the products of its queries and keys, which its heads share, and their tables."""
    operand: tl.constexpr = pairs.dtype.element_ty
    real: tl.constexpr = tl.float64 if operand == tl.float64 else tl.float32
    slot, group = tl.program_id(0) // G, tl.program_id(0) % G
    batch, start, left, place = tiles.locate_chunk(slot, offsets, sequences, length)
    if left <= 0:
        return
    steps, factor = tl.arange(0, CHUNK).to(INDEX), tl.full((), scale, real)
    products = tl.zeros((CHUNK, CHUNK), real)
    for first in range(0, N, TILE_N):
        columns = (first + tl.arange(0, TILE_N)).to(INDEX)
        query = tiles.load(queries, batch, start, group, steps, columns, left, N).to(operand)
        key = tiles.load(keys, batch, start, group, steps, columns, left, N).to(operand)
        products = dot(query, tl.trans(key), products, PRECISION)
    tl.store(tiles.square(pairs, tl.program_id(0), steps), products * factor)

    strides = (stride_0, stride_1, stride_2, stride_3, stride_4, stride_5, stride_6)
    for first in range(0, H // G, TILE_H):
        members = first + tl.arange(0, TILE_H)
        heads, used = group * (H // G) + members, (members < H // G)[:, None]
        log_gate, step, _, _, _ = _gates(
            log_gates, step_sizes, rates, biases, labels, strides,
            batch, start, place, heads, steps, used & (steps < left)[None, :], lower, upper, SOFTPLUS, real,
        )  # fmt: skip
        log_gate = log_gate.to(tables.dtype.element_ty) * LOG2_E
        so_far = tl.cumsum(log_gate, 1)
        to_come = tl.sum(tl.where(steps[None, :] == CHUNK - 1, so_far, 0.0), 1)[:, None] - so_far
        table = tables + (slot.to(tl.int64) * H + heads[:, None]) * (ROWS * CHUNK) + steps[None, :]
        tl.store(table + LOG_DECAY * CHUNK, so_far, used)
        tl.store(table + STEP * CHUNK, step, used)
        tl.store(table + READ * CHUNK, tl.exp2(so_far.to(real)) * factor, used)
        tl.store(table + WRITE * CHUNK, tl.exp2(to_come.to(real)) * step, used)


@triton.jit(do_not_specialize=["sequences", "length"])
def gradient_kernel(
    queries,
    keys,
    values,
    grads,
    tables,
    states,
    state_grads,
    query_grads,
    key_grads,
    terms,
    offsets,
    sequences,
    length,
    scale: tl.float64,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    N: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_D: tl.constexpr,
    TILE_N: tl.constexpr,
    STAGES: tl.constexpr,
    NO_LICM: tl.constexpr = True,
):
    """For a chunk, a group and a tile of keys: the gradients of queries and keys, summed over heads on chip."""
    operand: tl.constexpr = states.dtype.element_ty
    real: tl.constexpr = tl.float64 if operand == tl.float64 else tl.float32
    tiles_n: tl.constexpr = (N + TILE_N - 1) // TILE_N
    tiles_d: tl.constexpr = (D + TILE_D - 1) // TILE_D
    program = tl.program_id(0)
    part, group, slot = program % tiles_n, program // tiles_n % G, program // (tiles_n * G)
    batch, start, left, _ = tiles.locate_chunk(slot, offsets, sequences, length)
    if left <= 0:
        return
    steps, columns = tl.arange(0, CHUNK).to(INDEX), (part * TILE_N + tl.arange(0, TILE_N)).to(INDEX)
    factor = tl.full((), scale, real)
    query = tiles.load(queries, batch, start, group, steps, columns, left, N).to(operand)
    key = tiles.load(keys, batch, start, group, steps, columns, left, N).to(operand)
    products = (dot(query, tl.trans(key), None, PRECISION) * factor).to(operand)

    query_grad, key_grad = tl.zeros((CHUNK, TILE_N), real), tl.zeros((CHUNK, TILE_N), real)
    product_grad = tl.zeros((CHUNK, CHUNK), real)
    # Everything is a sum over channels, so each tile of them is taken as a head of its own.
    for member in tl.range(H // G * tiles_d, num_stages=STAGES, disable_licm=NO_LICM):
        head = group * (H // G) + member // tiles_d
        channels = (member % tiles_d * TILE_D + tl.arange(0, TILE_D)).to(INDEX)
        index = slot.to(tl.int64) * H + head
        value = tiles.load(values, batch, start, head, steps, channels, left, D).to(operand)
        grad = tiles.load(grads, batch, start, head, steps, channels, left, D).to(operand)
        state = tiles.load_state(states, index, channels, columns, D, N)
        state_grad = tiles.load_state(state_grads, index, channels, columns, D, N)
        table = tables + index * (ROWS * CHUNK) + steps
        if terms is not None:
            term = terms + ((index * tiles_d + member % tiles_d) * tiles_n + part) * (TERMS * CHUNK)
            tl.store(term + CROSSING * CHUNK, tl.sum(state.to(real) * state_grad.to(real)))

        read = dot(grad, state, None, PRECISION)
        read_weight = tl.load(table + READ * CHUNK).to(real)
        query_grad += read * read_weight[:, None]
        taken = tl.sum(read * query.to(real), 1) * read_weight
        written = dot(value, state_grad, None, PRECISION)
        key_grad += written * tl.load(table + WRITE * CHUNK).to(real)[:, None]
        passed = tl.sum(written * key.to(real), 1)

        matches = dot(grad, tl.trans(value), None, PRECISION)
        skipped = tl.sum(tl.where(steps[:, None] == steps[None, :], matches, 0.0), 1)
        log_decay, step = tl.load(table + LOG_DECAY * CHUNK), tl.load(table + STEP * CHUNK).to(real)
        matches *= tl.exp2((log_decay[:, None] - log_decay[None, :]).to(real))
        matches = tl.where(steps[:, None] >= steps[None, :], matches, 0.0)
        product_grad += matches * step[None, :]
        if terms is not None:
            pair_terms = matches * products.to(real)
            taken += tl.sum(pair_terms * step[None, :], 1)
            tl.store(term + TAKEN * CHUNK + steps, taken)
            tl.store(term + PASSED * CHUNK + steps, passed)
            tl.store(term + SKIPPED * CHUNK + steps, skipped)
            tl.store(term + GIVEN * CHUNK + steps, tl.sum(pair_terms, 0))

    product_grad = (product_grad * factor).to(operand)
    if query_grads is not None:
        query_grad = dot(product_grad, key, query_grad, PRECISION)
        tiles.store(query_grads, query_grad, batch, start, group, steps, columns, left, N)
    if key_grads is not None:
        key_grad = dot(tl.trans(product_grad), query, key_grad, PRECISION)
        tiles.store(key_grads, key_grad, batch, start, group, steps, columns, left, N)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def gate_gradient_kernel(
    terms,
    tables,
    gate_grads,
    sums,
    log_gates,
    step_sizes,
    rates,
    biases,
    labels,
    stride_0,
    stride_1,
    stride_2,
    stride_3,
    stride_4,
    stride_5,
    stride_6,
    offsets,
    sequences,
    length,
    lower: tl.float64,
    upper: tl.float64,
    H: tl.constexpr,
    PARTS: tl.constexpr,
    KEY_TILES: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    TILE_H: tl.constexpr,
):
    """A gate's gradient is the sum of the loss's terms that cross it. `sums` are for the rate, bias and skip."""
    real: tl.constexpr = terms.dtype.element_ty
    tiles_h: tl.constexpr = (H + TILE_H - 1) // TILE_H
    slot, heads = tl.program_id(0) // tiles_h, tl.program_id(0) % tiles_h * TILE_H + tl.arange(0, TILE_H)
    batch, start, left, place = tiles.locate_chunk(slot, offsets, sequences, length)
    steps, used = tl.arange(0, CHUNK), ((heads < H) & (left > 0))[:, None]
    inside = used & (steps < left)[None, :]
    strides = (stride_0, stride_1, stride_2, stride_3, stride_4, stride_5, stride_6)
    _, step, slope, rate, shut = _gates(
        log_gates, step_sizes, rates, biases, labels, strides,
        batch, start, place, heads, steps, inside, lower, upper, SOFTPLUS, real,
    )  # fmt: skip

    index = slot.to(tl.int64) * H + heads[:, None]
    term = terms + index * (PARTS * TERMS * CHUNK)
    log_decay = tables + index * (ROWS * CHUNK) + LOG_DECAY * CHUNK
    whole = tl.load(log_decay + CHUNK - 1, used, 0.0)
    to_come = tl.exp2((whole - tl.load(log_decay + steps[None, :], used, 0.0)).to(real))
    given, passed = _term(term + steps[None, :], GIVEN, used, PARTS), _term(term + steps[None, :], PASSED, used, PARTS)
    passed *= to_come
    gate_grad = tl.cumsum(_term(term + steps[None, :], TAKEN, used, PARTS) - given * step, 1, reverse=True)
    # Shifted by a step, since subtracting each step's own term would drown the earlier, decayed ones.
    earlier = tl.gather(passed * step, tl.broadcast_to(tl.maximum(steps - 1, 0)[None, :], passed.shape), 1)
    gate_grad += tl.cumsum(tl.where(steps[None, :] > 0, earlier, 0.0), 1)
    gate_grad += _term(term, CROSSING, used, PARTS) * tl.exp2(whole.to(real))
    live = inside & ~shut
    gate_grad = tl.where(live, gate_grad, 0.0)

    result = gate_grad
    if step_sizes is not None:
        result = given + passed + tl.where(live, gate_grad * rate, 0.0)
        result = tl.where(inside, result * slope, 0.0)
    if gate_grads is not None:
        time = tl.cast(batch, tl.int64) * length + start + steps[None, :]
        tl.store(gate_grads + time * H + heads[:, None], result, inside)
    if sums is not None:
        sums += slot.to(tl.int64) * (3 * H) + heads
        tl.store(sums, tl.sum(gate_grad * step, 1), heads < H)
        tl.store(sums + H, tl.sum(result, 1), heads < H)
        tl.store(sums + 2 * H, tl.sum(_term(term + steps[None, :], SKIPPED, used, PARTS), 1) / KEY_TILES, heads < H)


@triton.jit
def _term(pointers, ROW: tl.constexpr, used, PARTS: tl.constexpr):
    total = tl.load(pointers + ROW * CHUNK, used, 0.0)
    for part in range(1, PARTS):
        total += tl.load(pointers + (part * TERMS + ROW) * CHUNK, used, 0.0)
    return total


@triton.jit(do_not_specialize=["slots"])
def total_kernel(sums, rate_grads, bias_grads, skip_grads, slots, H: tl.constexpr):
    """Adds up, in a fixed order, the chunks' shares of one head's gradient for one parameter."""
    shares = tl.zeros((512,), sums.dtype.element_ty)
    for first in range(0, slots, 512):
        slot = first + tl.arange(0, 512).to(tl.int64)
        shares += tl.load(sums + slot * (3 * H) + tl.program_id(0), slot < slots, 0.0)
    parameter, head, total = tl.program_id(0) // H, tl.program_id(0) % H, tl.sum(shares)
    if rate_grads is not None:
        tl.store(rate_grads + head, total, parameter == 0)
    if bias_grads is not None:
        tl.store(bias_grads + head, total, parameter == 1)
    if skip_grads is not None:
        tl.store(skip_grads + head, total, parameter == 2)
