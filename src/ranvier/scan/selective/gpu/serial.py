"""Mamba-1's forward scan with time in series: threads hold a (channel, state) block, and nothing is joined.

Where there are too few channels to fill the card, time is cut into stretches. A first launch then finds the state
that each stretch leaves from zero, and its elapsed time, from which the second finds the state that enters each.
"""

import triton
import triton.language as tl

from ranvier.runtime.tiles import flipped, pin, stack, unstack
from ranvier.scan.packing_gpu import extent, poison, sequence_of
from ranvier.scan.selective.gpu.kernels import _LOG2_E, _column, _fetch, _silu, _write
from ranvier.scan.selective.gpu.lanes import address


@triton.jit
def _steps(first, second, AXIS: tl.constexpr, pointer, like, RUN: tl.constexpr, REVERSE: tl.constexpr):
    """Two tiles that lack `AXIS` of (channel, state, step), each as a block for each step. `second` may be None."""
    STEPS: tl.constexpr = first.shape[1]
    # Together they pass through shared memory once. Pinned, they are computed once and not by all who read them.
    both = (
        first
        if second is None
        else tl.reshape(tl.permute(tl.join(first, second), (0, 2, 1)), (first.shape[0], 2 * STEPS))
    )
    both = tl.expand_dims(pin(both, pointer, 1), AXIS)
    full = pin(tl.broadcast_to(both, (like.shape[0], like.shape[1], both.shape[2])), pointer, RUN)
    steps = unstack(tl.reshape(full, (like.shape[0], like.shape[1], 1, both.shape[2])))
    return flipped(steps[:STEPS], REVERSE), flipped(steps[len(steps) - STEPS :], REVERSE)


@triton.jit
def _block(tile, pointer, RUN: tl.constexpr):
    return pin(tile[:, :, None], pointer, RUN)


@triton.jit
def _projection(tensor, strides, batch, group, n, t, mask, DTYPE: tl.constexpr):
    tile = tl.load(
        tensor + batch * strides[0] + group * strides[1] + n[:, None] * strides[2] + t * strides[3], mask, 0.0
    )
    return pin(tile.to(DTYPE), tensor, 1)


@triton.jit(do_not_specialize=["sequences", "units", "stretch"])
def serial_kernel(
    u, delta, z, y, A, B, C, D, bias, h0, final, checkpoints, summaries, offsets,
    u_strides, delta_strides, z_strides, y_strides, A_strides, B_strides, C_strides, D_stride, bias_stride, h0_strides,
    sequences, units, stretch, channels, groups,
    SOFTPLUS: tl.constexpr, REVERSE: tl.constexpr, STATES: tl.constexpr, UNIT: tl.constexpr, SPAN: tl.constexpr,
    CHANNELS: tl.constexpr, WIDTH: tl.constexpr, STEPS: tl.constexpr, RUN: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """With no `y`, this is the first launch. `stretch` counts spans between checkpoints."""
    DTYPE: tl.constexpr = final.dtype.element_ty
    width, length, stretch = channels // groups, units * UNIT, stretch.to(tl.int64) * SPAN
    blocks, program = tl.cdiv(width, CHANNELS), tl.program_id(0)
    group, slot = (program // blocks % groups).to(tl.int64), (program // blocks // groups).to(tl.int64)
    member = program % blocks * CHANNELS + tl.arange(0, CHANNELS)
    channel, present = group * width + member, member < width
    sequence = sequence_of(offsets, sequences, slot, tl.maximum(length, 1), stretch)
    batch, start, stop, first_slot = extent(offsets, sequence, tl.maximum(length, 1), stretch)
    stop = tl.minimum(stop, length) if UNIT == 1 else length if offsets is None else stop
    first_checkpoint = extent(offsets, sequence, length, SPAN)[3]
    end_slot = first_slot + tl.maximum(tl.cdiv(stop - start, stretch), 1)
    n = tl.arange(0, WIDTH).to(tl.int64)
    held = present[:, None] & (n < STATES)[None, :]
    own = channel[:, None] * STATES + n
    rate = _block(
        tl.load(A + channel[:, None] * A_strides[0] + n * A_strides[1], held, 0.0).to(DTYPE) * _LOG2_E, u, RUN
    )
    shift, skip = _column(bias, bias_stride, channel, present, DTYPE), _column(D, D_stride, channel, present, DTYPE)

    state = tl.zeros((CHANNELS, WIDTH), DTYPE)
    if y is not None:
        if h0 is not None:
            state = tl.load(address(h0, h0_strides, sequence, channel, n), held, 0.0).to(DTYPE)
        state = poison(offsets, sequences, state)
        if summaries is not None:
            rates = tl.reshape(rate, state.shape)
            for done in tl.range(
                0, end_slot - 1 - slot if REVERSE else tl.minimum(slot, end_slot) - first_slot, num_stages=4
            ):
                summary = summaries + (end_slot - 1 - done if REVERSE else first_slot + done) * channels * (STATES + 1)
                elapsed = tl.load(summary + channels * STATES + channel, present, 0.0)
                state = tl.exp2(rates * elapsed[:, None]) * state + tl.load(summary + own, held, 0.0)
    state = _block(state, u, RUN)
    total = tl.zeros((CHANNELS, STEPS), DTYPE)

    lowest = (slot - first_slot) * stretch
    tiles = tl.cdiv(tl.minimum(stop - start - lowest, stretch), STEPS).to(tl.int32)
    for done in tl.range(0, tiles, num_stages=STAGES):
        first = lowest + (tiles - 1 - done if REVERSE else done).to(tl.int64) * STEPS
        t = start + first + tl.arange(0, STEPS)
        mask = present[:, None] & (t < stop)[None, :]
        readable = (n < STATES)[:, None] & (t < stop)[None, :]
        x = _fetch(u, u_strides, batch, channel, t, mask).to(DTYPE)
        sizes = _fetch(delta, delta_strides, batch, channel, t, mask).to(DTYPE) + shift
        b = _projection(B, B_strides, batch, group, n, t, readable, DTYPE)
        c = None if y is None else _projection(C, C_strides, batch, group, n, t, readable, DTYPE)
        sizes = tl.where(mask, sizes if SOFTPLUS is None else SOFTPLUS(sizes), 0.0)
        total += sizes
        if checkpoints is not None:
            if (((first + STEPS) % SPAN == 0) | (done == 0)) if REVERSE else first % SPAN == 0:
                kept = checkpoints + (first_checkpoint + first // SPAN) * channels * STATES
                tl.store(kept + own, tl.reshape(state, own.shape), held)
        dt, drive = _steps(sizes, sizes * x, 1, u, state, RUN, REVERSE)
        b, c = _steps(b, c, 0, u, state, RUN, REVERSE)
        outputs = ()
        for k in tl.static_range(STEPS):
            state = tl.exp2(rate * dt[k]) * state + b[k] * drive[k]
            if y is not None:
                outputs += (tl.sum(c[k] * state, 1),)
        if y is not None:
            result = pin(tl.reshape(stack(flipped(outputs, REVERSE)), (CHANNELS, STEPS)), u, 1)
            if D is not None:
                result += x * skip
            if z is not None:
                result *= _silu(_fetch(z, z_strides, batch, channel, t, mask).to(DTYPE))
            _write(y, y_strides, batch, channel, t, mask, result)
    if y is None:
        summary = summaries + slot * channels * (STATES + 1)
        tl.store(summary + own, tl.reshape(state, own.shape), held)
        tl.store(summary + channels * STATES + channel, tl.sum(total, 1), present)
    elif slot == (first_slot if REVERSE else end_slot - 1):
        tl.store(final + sequence * channels * STATES + own, tl.reshape(state, own.shape), held)
