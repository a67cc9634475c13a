"""The kernels for one gate a head and step (Mamba-2, RetNet, simple GLA): its tables, and its gradient.

These work on *spans* of two chunks. Backward keeps one state a span, which halves its memory and its traffic.
"""

import triton
import triton.language as tl

from ranvier.runtime import gpu
from ranvier.scan import numbers
from ranvier.scan.chunked import problem
from ranvier.scan.chunked.gpu import tiles
from ranvier.scan.chunked.gpu.tiles import CHUNK, LOG2_E, SPAN

# A span's table, for each head: the base-2 log of the decay so far, and the step size. Then, within each chunk: the
# weight with which a query reads the incoming state, that with which a key writes to the outgoing one, and the decay.
LOG_DECAY, STEP, READ, WRITE, DECAY = (tl.constexpr(row) for row in range(problem.TABLE_ROWS))
ROWS = tl.constexpr(problem.TABLE_ROWS)

# The loss is a sum of terms, one for each pair of steps, and a log gate's gradient is the sum of those that cross it.
# For each span and head, the gradient kernels leave their shares of these sums. From pairs of steps in the span: what
# each step takes, the output's gradient times the value, and what each step gives, for each of three blocks.
PAIR_TERMS = tl.constexpr(3 * 3 * problem.CHUNK)
# From the states: what each step takes from earlier spans and passes to later ones, then what crosses the span.
STATE_TERMS = tl.constexpr(2 * problem.SPAN + 16)

_softplus, _wide_softplus = (gpu.lower(numbers.softplus, WIDE=wide) for wide in (False, True))
_UNSPECIALISED = ["sequences", "length", "spans", *(f"stride_{axis}" for axis in range(7))]


@triton.jit
def _gates(
    log_gates, step_sizes, rates, biases, labels, strides, batch, start, left, place, heads, lower, upper,
    H: tl.constexpr, SOFTPLUS: tl.constexpr, REAL: tl.constexpr,
):  # fmt: skip
    """For a tile of heads x steps: the log gate, the step size, its slope, the rate, and where the gate is open."""
    steps = tl.arange(0, SPAN)[None, :]
    time, row, inside = (start + steps).to(tl.int64), batch.to(tl.int64), (heads < H) & (steps < left)
    step, slope = tl.full(inside.shape, 1.0, REAL), tl.full(inside.shape, 1.0, REAL)
    where = row * strides[0] + time * strides[1] + heads.to(tl.int64) * strides[2]
    if step_sizes is not None:
        step = tl.load(step_sizes + where, inside, 0.0).to(REAL)
        if biases is not None:
            step += tl.load(biases + heads * strides[4], heads < H, 0.0).to(REAL)
        if SOFTPLUS:
            slope, step = tl.sigmoid(step), _wide_softplus(step) if tl.float64 == REAL else _softplus(step)
        low, high = tl.full((), lower, REAL), tl.full((), upper, REAL)
        slope = tl.where((step < low) | (step > high), 0.0, slope)
        step = tl.where(step < low, low, tl.where(step > high, high, step))
    log_gate, rate = tl.zeros(inside.shape, REAL), tl.zeros(heads.shape, REAL)
    if rates is not None:
        rate = tl.load(rates + heads * strides[3], heads < H, 0.0).to(REAL)
        log_gate = step * rate
    if log_gates is not None:
        log_gate = tl.load(log_gates + where, inside, 0.0).to(REAL)
    # Below this a gate is exactly zero. Stopping here keeps differences of running sums finite and precise.
    floor: tl.constexpr = -750.0 if tl.float64 == REAL else -105.0
    shut = log_gate < floor
    if labels is not None:
        label, follows = labels + row * strides[5] + time * strides[6], (steps < left) & (place + steps > 0)
        shut |= tl.load(label, follows, 0) != tl.load(label - strides[6], follows, 0)
    log_gate = tl.where(inside, tl.where(shut, floor, log_gate), 0.0)
    return log_gate, tl.where(inside, step, 0.0), tl.where(inside, slope, 0.0), rate, inside & ~shut


@triton.jit
def _at_step(rows, STEP: tl.constexpr):
    return tl.sum(tl.where(tl.arange(0, SPAN)[None, :] == STEP, rows, 0.0), 1, keep_dims=True)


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
    offsets,
    scale: tl.float64,
    lower: tl.float64,
    upper: tl.float64,
    stride_0,
    stride_1,
    stride_2,
    stride_3,
    stride_4,
    stride_5,
    stride_6,
    sequences,
    length,
    H: tl.constexpr,
    G: tl.constexpr,
    N: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_H: tl.constexpr,
    TILE_N: tl.constexpr,
):
    """A span's programs multiply the queries and keys of a chunk and group, or else fill a tile of heads' tables."""
    operand: tl.constexpr = pairs.dtype.element_ty
    real: tl.constexpr = tl.float64 if operand == tl.float64 else tl.float32
    jobs: tl.constexpr = 2 * G + (H + TILE_H - 1) // TILE_H
    slot, job, factor = tl.program_id(0) // jobs, tl.program_id(0) % jobs, tl.full((), scale, real)
    batch, start, left, place = tiles.locate_run(slot, offsets, sequences, length, SPAN)
    if left <= 0:
        return
    if job < 2 * G:
        steps, skipped = tl.arange(0, CHUNK).to(INDEX), job // G * CHUNK
        products = tiles.products(
            queries, keys, batch, start, job % G, steps, skipped, skipped, left, N, operand, PRECISION, TILE_N
        )
        tl.store(tiles.square(pairs, slot * (2 * G) + job, steps), products * factor)
    else:
        heads = ((job - 2 * G) * TILE_H + tl.arange(0, TILE_H))[:, None]
        strides = (stride_0, stride_1, stride_2, stride_3, stride_4, stride_5, stride_6)
        log_gate, step, _, _, _ = _gates(
            log_gates, step_sizes, rates, biases, labels, strides, batch, start, left, place, heads, lower, upper,
            H, SOFTPLUS, real,
        )  # fmt: skip
        so_far, columns = tl.cumsum(log_gate.to(tables.dtype.element_ty) * LOG2_E, 1), tl.arange(0, SPAN)[None, :]
        middle, end = _at_step(so_far, CHUNK - 1), _at_step(so_far, SPAN - 1)
        before, after = tl.where(columns < CHUNK, 0.0, middle), tl.where(columns < CHUNK, middle, end)
        table = tables + (slot.to(tl.int64) * H + heads) * (ROWS * SPAN) + columns
        tl.store(table + LOG_DECAY * SPAN, so_far, heads < H)
        tl.store(table + STEP * SPAN, step, heads < H)
        tl.store(table + READ * SPAN, tl.exp2((so_far - before).to(real)) * factor, heads < H)
        tl.store(table + WRITE * SPAN, tl.exp2((after - so_far).to(real)) * step, heads < H)
        tl.store(table + DECAY * SPAN, tl.exp2((after - before).to(real)), heads < H)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def gradient_kernel(
    pair_terms,
    state_terms,
    gate_grads,
    sums,
    log_gates,
    step_sizes,
    rates,
    biases,
    labels,
    offsets,
    lower: tl.float64,
    upper: tl.float64,
    stride_0,
    stride_1,
    stride_2,
    stride_3,
    stride_4,
    stride_5,
    stride_6,
    sequences,
    length,
    H: tl.constexpr,
    PAIR_SHARES: tl.constexpr,
    STATE_SHARES: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    TILE_H: tl.constexpr,
):
    """The gradient of the log gates or step sizes, and a span's share of those of the rate, the bias and the skip."""
    real: tl.constexpr = state_terms.dtype.element_ty
    tiles_h: tl.constexpr = (H + TILE_H - 1) // TILE_H
    slot, heads = tl.program_id(0) // tiles_h, (tl.program_id(0) % tiles_h * TILE_H + tl.arange(0, TILE_H))[:, None]
    batch, start, left, place = tiles.locate_run(slot, offsets, sequences, length, SPAN)
    strides = (stride_0, stride_1, stride_2, stride_3, stride_4, stride_5, stride_6)
    _, step, slope, rate, is_open = _gates(
        log_gates, step_sizes, rates, biases, labels, strides, batch, start, left, place, heads, lower, upper,
        H, SOFTPLUS, real,
    )  # fmt: skip
    steps, index = tl.arange(0, SPAN)[None, :], slot.to(tl.int64) * H + heads
    used, inside = (heads < H) & (left > 0), (heads < H) & (steps < left)

    step = step.to(pair_terms.dtype.element_ty)
    taken, skipped, given = tl.zeros_like(step), tl.zeros_like(step), tl.zeros_like(step)
    for share in range(PAIR_SHARES):
        # The blocks: the first chunk with itself, the second with itself, and the second with the first.
        terms = pair_terms + (index * PAIR_SHARES + share) * PAIR_TERMS
        own, across = terms + steps // CHUNK * (3 * CHUNK), terms + 2 * (3 * CHUNK)
        taken += tl.load(own + steps % CHUNK * 2, inside, 0.0)
        taken += tl.load(across + steps % CHUNK * 2, inside & (steps >= CHUNK), 0.0)
        skipped += tl.load(own + steps % CHUNK * 2 + 1, inside, 0.0)
        given += tl.load(own + 2 * CHUNK + steps % CHUNK, inside, 0.0)
        given += tl.load(across + 2 * CHUNK + steps, used & (steps < CHUNK) & (left > CHUNK), 0.0)
    passed, crossing = tl.zeros_like(step), tl.zeros_like(rate)
    for share in range(STATE_SHARES):
        terms = state_terms + (index * STATE_SHARES + share) * STATE_TERMS
        taken += tl.load(terms + 2 * steps, inside, 0.0)
        passed += tl.load(terms + 2 * steps + 1, inside, 0.0)
        crossing += tl.load(terms + 2 * SPAN, used, 0.0)

    # Shifted by a step, since subtracting each step's own term would drown the earlier, decayed ones.
    earlier = tl.gather(passed * step, tl.broadcast_to(tl.maximum(steps - 1, 0), step.shape), 1)
    gate_grad = tl.cumsum(taken - given * step, 1, reverse=True) + tl.cumsum(tl.where(steps > 0, earlier, 0.0), 1)
    gate_grad = tl.where(is_open, gate_grad + crossing, 0.0)
    result = gate_grad
    if step_sizes is not None:
        result = (given + passed + tl.where(is_open, gate_grad * rate, 0.0)) * slope
    if gate_grads is not None:
        tl.store(gate_grads + (batch.to(tl.int64) * length + start + steps) * H + heads, result, inside)
    if sums is not None:
        sums += slot.to(tl.int64) * (3 * H) + heads
        tl.store(sums, tl.sum(gate_grad * step, 1, keep_dims=True), heads < H)
        tl.store(sums + H, tl.sum(result, 1, keep_dims=True), heads < H)
        tl.store(sums + 2 * H, tl.sum(skipped, 1, keep_dims=True), heads < H)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def total_kernel(sums, rate_grads, bias_grads, skip_grads, spans, H: tl.constexpr):
    """Adds up, in a fixed order, the spans' shares of one head's gradient for one parameter."""
    shares = tl.zeros((512,), sums.dtype.element_ty)
    for first in range(0, spans, 512):
        slot = first + tl.arange(0, 512).to(tl.int64)
        shares += tl.load(sums + slot * (3 * H) + tl.program_id(0), slot < spans, 0.0)
    parameter, head, total = tl.program_id(0) // H, tl.program_id(0) % H, tl.sum(shares)
    if rate_grads is not None:
        tl.store(rate_grads + head, total, parameter == 0)
    if bias_grads is not None:
        tl.store(bias_grads + head, total, parameter == 1)
    if skip_grads is not None:
        tl.store(skip_grads + head, total, parameter == 2)
