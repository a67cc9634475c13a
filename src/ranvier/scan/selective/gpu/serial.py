"""Mamba-1's forward scan with time in series: a thread holds states of one channel, and nothing is joined.

Where there are too few channels to fill the card, time is cut into stretches. A first launch then finds the state
that each stretch leaves from zero, and its elapsed time, from which the second finds the state that enters each.
"""

# mypy: disable-error-code="assignment"
import triton
import triton.language as tl

from ranvier.runtime.tiles import flipped, pin, stack, unstack
from ranvier.scan.packing_gpu import extent, poison, sequence_of
from ranvier.scan.selective.gpu.common import LOG2_E, column, locate, read, region, silu, write


@triton.jit
def _steps(tile, pointer, like, RUN: tl.constexpr, REVERSE: tl.constexpr):
    """A tile that broadcasts to (channel, state, step), as a block for each step."""
    full = pin(tl.broadcast_to(tile, (like.shape[0], like.shape[1], tile.shape[2])), pointer, RUN)
    return flipped(unstack(tl.reshape(full, (like.shape[0], like.shape[1], 1, tile.shape[2]))), REVERSE)


@triton.jit
def _by_channel(tile, pointer):
    """A (channel, step) tile with channels across the lanes."""
    return tl.reshape(pin(tile[:, None, :], pointer, 1), tile.shape)


@triton.jit(do_not_specialize=["sequences", "units", "spans", "all_spans"])
def serial_kernel(
    u, delta, z, y, A, staged, D, bias, h0, final, checkpoints, summaries, offsets,
    u_strides, delta_strides, z_strides, y_strides, A_strides, D_strides, bias_strides, h0_strides,
    sequences, units, spans, all_spans, channels, groups,
    SOFTPLUS: tl.constexpr, REVERSE: tl.constexpr, STATES: tl.constexpr, UNIT: tl.constexpr, INDEX: tl.constexpr,
    SPAN: tl.constexpr, CHANNELS: tl.constexpr, WIDTH: tl.constexpr, STEPS: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """With no `y`, this is the first launch. A stretch is `spans` spans between checkpoints, out of `all_spans`."""
    DTYPE: tl.constexpr = final.dtype.element_ty
    length, stretch = units * UNIT, spans.to(tl.int64) * SPAN
    slot, group, _, first_channel, count = locate(channels, groups, CHANNELS)
    # An empty sequence has a slot too.
    sequence = sequence_of(offsets, sequences, slot, tl.maximum(length, 1), stretch)
    first_slot = extent(offsets, sequence, tl.maximum(length, 1), stretch)[3]
    batch, start, stop, first_span = extent(offsets, sequence, length, SPAN)
    end_slot = first_slot + tl.maximum(tl.cdiv(stop - start, stretch), 1)
    is_last = slot == (first_slot if REVERSE else end_slot - 1)
    channel, present = first_channel + tl.arange(0, CHANNELS)[:, None], tl.arange(0, CHANNELS)[:, None] < count
    n = tl.arange(0, WIDTH)[None, :].to(tl.int64)
    own, held = channel * STATES + n, present & (n < STATES)
    rate = tl.load(A + channel * A_strides[0] + n * A_strides[1], held, 0.0).to(DTYPE) * LOG2_E
    shift = column(bias, bias_strides[0], first_channel, count, CHANNELS, DTYPE)
    skip = column(D, D_strides[0], first_channel, count, CHANNELS, DTYPE)

    state, lowest = tl.zeros((CHANNELS, WIDTH), DTYPE), (slot - first_slot) * stretch
    tiles = tl.cdiv(tl.minimum(stop - start - lowest, stretch), STEPS).to(tl.int32)
    if y is None:
        tiles = tl.where(is_last, 0, tiles)
    else:
        if h0 is not None:
            state = tl.load(h0 + sequence * h0_strides[0] + channel * h0_strides[1] + n * h0_strides[2], held, 0.0)
        state = poison(offsets, sequences, state.to(DTYPE))
        if summaries is not None:
            earlier = end_slot - 1 - slot if REVERSE else tl.where(slot < end_slot, slot - first_slot, 0)
            for done in tl.range(0, earlier, num_stages=4):
                summary = summaries + (end_slot - 1 - done if REVERSE else first_slot + done) * channels * (STATES + 1)
                elapsed = tl.load(summary + channels * STATES + channel, present, 0.0)
                state = tl.exp2(rate * elapsed) * state + tl.load(summary + own, held, 0.0)
    state, rate = pin(state[:, :, None], u, RUN), pin(rate[:, :, None], u, RUN)
    total = tl.zeros((CHANNELS, STEPS), DTYPE)
    own_steps = staged + (group.to(tl.int64) * all_spans + first_span) * (SPAN * 2 * WIDTH)
    within = tl.arange(0, WIDTH)[None, :, None] + tl.arange(0, STEPS)[None, None, :] * (2 * WIDTH)

    for done in tl.range(0, tiles, num_stages=3):
        first = lowest + tl.cast(tiles - 1 - done if REVERSE else done, tl.int64) * STEPS
        left = STEPS if UNIT >= STEPS else stop - start - first
        tile = region(batch, first_channel, count, start + first, left, CHANNELS, STEPS, INDEX)
        source = own_steps + first * (2 * WIDTH) + within
        x = _by_channel(read(u, u_strides, tile), u).to(DTYPE)
        sizes = _by_channel(read(delta, delta_strides, tile), u).to(DTYPE) + shift
        if y is not None and z is not None:
            gate = _by_channel(read(z, z_strides, tile), u).to(DTYPE)
        b, c = _steps(tl.load(source), u, state, RUN, REVERSE), _steps(tl.load(source + WIDTH), u, state, RUN, REVERSE)
        sizes = sizes if SOFTPLUS is None else SOFTPLUS(sizes)
        if UNIT < STEPS:
            sizes = tl.where(tile[5], sizes, 0.0)
        total += sizes
        dt, drive = _steps(sizes[:, None], u, state, RUN, REVERSE), _steps((sizes * x)[:, None], u, state, RUN, REVERSE)
        entering, outputs = state, ()
        for k in tl.static_range(STEPS):
            state = tl.exp2(rate * dt[k]) * state + b[k] * drive[k]
            outputs += (tl.sum(c[k] * state, 1),)
        if y is not None:
            result = _by_channel(tl.reshape(stack(flipped(outputs, REVERSE)), (CHANNELS, STEPS)), u)
            if D is not None:
                result += x * skip
            write(y, y_strides, tile, result if z is None else result * silu(gate))
        if checkpoints is not None:
            if (((first + STEPS) % SPAN == 0) | (done == 0)) if REVERSE else first % SPAN == 0:
                kept = checkpoints + (first_span + first // SPAN) * channels * STATES
                tl.store(kept + own, tl.reshape(entering, own.shape), held)
    if y is None:
        summary = summaries + slot * channels * (STATES + 1)
        tl.store(summary + own, tl.reshape(state, own.shape), held)
        tl.store(summary + channels * STATES + channel, tl.sum(total, 1, keep_dims=True), present)
    elif is_last:
        tl.store(final + sequence * channels * STATES + own, tl.reshape(state, own.shape), held)
