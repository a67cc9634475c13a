"""Mamba-1's scan on the GPU.

A warp takes a few channels through time, a piece of `32 * STEPS` steps at once, and through the states one by one.
Each lane runs its own steps from zero, the lanes' results are joined by a scan over the warp, and each lane runs its
steps again from the right state. The gates stay in registers in between, so each is computed once. Backward replays
a piece from the checkpoint at its start in the same way.
"""

import triton
import triton.language as tl

from ranvier.runtime import gpu
from ranvier.scan import numbers
from ranvier.scan.packing_gpu import extent, poison
from ranvier.scan.selective.gpu import projections
from ranvier.scan.selective.gpu.lanes import address, from_steps, prefetch, rank, scan_lanes, spread, to_steps

_LOG2_E = tl.constexpr(numbers.LOG2_E)


@triton.jit
def _sigmoid(x):
    if x.dtype == tl.float32:
        root = tl.rsqrt(1.0 + tl.exp2(x * -_LOG2_E))  # cheaper than a division
        return root * root
    else:
        return tl.sigmoid(x)


_silu, _silu_slope = gpu.lower(numbers.silu, SIGMOID=_sigmoid), gpu.lower(numbers.silu_slope, SIGMOID=_sigmoid)


@triton.jit
def _locate(channels, groups, ROWS: tl.constexpr, WARPS: tl.constexpr):
    """This program's sequence, group, and place in the group; its first channel, and how many exist from there on."""
    width = channels // groups
    blocks = tl.cdiv(width, ROWS * WARPS)
    program = tl.program_id(0)
    block, group = program % blocks, program // blocks % groups
    first = block * (ROWS * WARPS)
    return (program // blocks // groups).to(tl.int64), group, block, (group * width + first).to(tl.int64), width - first


@triton.jit
def _coordinates(count, REVERSE: tl.constexpr, ROWS: tl.constexpr, WARPS: tl.constexpr):
    """A block's lanes. Then, flat because loads of that shape get the block's own layout: its rows, and masks of the
    lanes that come first and last in the scan."""
    index = tl.arange(0, ROWS * WARPS * 32)
    row, before = index // 32, rank(index % 32, REVERSE)
    lane = tl.arange(0, 32)[None, None, :] + tl.zeros((ROWS, WARPS, 32), tl.int32)
    return lane, row, (row < count) & (before == 0), (row < count) & (before == 31)


@triton.jit
def _get(pointers, mask, lane):
    return tl.reshape(tl.load(pointers, mask, 0.0), lane.shape)


@triton.jit
def _put(pointers, block, mask):
    tl.store(pointers, tl.reshape(block, mask.shape), mask)


@triton.jit
def _row_sums(block):
    return tl.reshape(tl.broadcast_to(tl.sum(block, 2, keep_dims=True), block.shape), (block.numel,))


@triton.jit
def _start(target, source, strides, sequence, channel, present, offsets, sequences, STATES: tl.constexpr):
    """Copy a state, which may be None for zeros, to where the scan carries it."""
    for first in range(0, STATES, 16):
        n = first + tl.arange(0, 16)
        mask = present[:, None] & (n < STATES)[None, :]
        state = tl.zeros(mask.shape, target.dtype.element_ty)
        if source is not None:
            state = tl.load(address(source, strides, sequence, channel, n.to(tl.int64)), mask).to(state.dtype)
        tl.store(target + tl.arange(0, channel.shape[0])[:, None] * STATES + n, poison(offsets, sequences, state), mask)


@triton.jit
def _column(vector, stride, channel, present, DTYPE: tl.constexpr):
    if vector is None:
        return 0.0
    else:
        return tl.load(vector + channel * stride, present, 0.0).to(DTYPE)[:, None]


@triton.jit
def _fetch(tensor, strides, batch, channel, t, mask):
    return tl.load(address(tensor, strides, batch, channel, t), mask, 0.0)


@triton.jit
def _read(tensor, strides, batch, channel, t, mask, DTYPE: tl.constexpr):
    return spread(_fetch(tensor, strides, batch, channel, t, mask), tensor).to(DTYPE)


@triton.jit
def _fetch_state(n, rates, stride, carries, mask, source, WARPS: tl.constexpr, STEPS: tl.constexpr, RUN: tl.constexpr):
    """What the turn of state `n` reads. It is asked for a turn ahead, which hides the wait."""
    rate = tl.load(rates + tl.cast(n, tl.int64) * stride)
    return rate, tl.load(carries + n, mask, 0.0), projections.fetch(source + n * (64 * STEPS), WARPS, STEPS, RUN)


@triton.jit
def _write(tensor, strides, batch, channel, t, mask, tile):
    tl.store(address(tensor, strides, batch, channel, t), tile.to(tensor.dtype.element_ty), mask)


@triton.jit
def _total(steps):
    total = steps[0]
    for k in tl.static_range(1, len(steps)):
        total += steps[k]
    return total


@triton.jit
def _run(rate, dt, elapsed, drive, b, carry, lane, REVERSE: tl.constexpr):
    """One state over a piece: the gates, their product in each lane, the states from the one before the first step on,
    and what leaves each lane."""
    rate *= _LOG2_E
    gates, inputs = (), ()
    for k in tl.static_range(len(dt)):
        gates += (tl.exp2(rate * dt[k]),)
        inputs += (b[k] * drive[k],)
    total = inputs[0]
    for k in tl.static_range(1, len(dt)):
        total = gates[k] * total + inputs[k]
    gain = tl.exp2(rate * elapsed)
    entering, leaving = scan_lanes(gain, total, carry, lane, REVERSE)
    states = (entering,)
    for k in tl.static_range(len(dt)):
        states += (gates[k] * states[k] + inputs[k],)
    return gates, gain, states, leaving


@triton.jit(do_not_specialize=["sequences", "units"])
def forward_kernel(
    u, delta, z, y, A, staged, D, bias, h0, final, checkpoints, offsets,
    u_strides, delta_strides, z_strides, y_strides, A_strides, D_stride, bias_stride, h0_strides,
    sequences, units, channels, groups,
    SOFTPLUS: tl.constexpr, REVERSE: tl.constexpr, STATES: tl.constexpr, UNIT: tl.constexpr,
    STEPS: tl.constexpr, RUN: tl.constexpr, ROWS: tl.constexpr, WARPS: tl.constexpr,
    HINT_T: tl.constexpr, HINT_D: tl.constexpr, UNROLL: tl.constexpr, FENCE: tl.constexpr, WARM: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = final.dtype.element_ty
    SPAN: tl.constexpr = 32 * STEPS
    sequence, group, _, first_channel, count = _locate(channels, groups, ROWS, WARPS)
    batch, start, stop, first_slot = extent(offsets, sequence, units * UNIT, SPAN)
    channel, present = first_channel + tl.arange(0, ROWS * WARPS), tl.arange(0, ROWS * WARPS) < count
    lane, row, first_lane, last_lane = _coordinates(count, REVERSE, ROWS, WARPS)
    rates = A + (first_channel + tl.minimum(row, count - 1)) * A_strides[0]
    final += (sequence * channels + first_channel) * STATES
    _start(final, h0, h0_strides, sequence, channel, present, offsets, sequences, STATES)
    shift, skip = _column(bias, bias_stride, channel, present, DTYPE), _column(D, D_stride, channel, present, DTYPE)

    pieces = tl.cdiv(stop - start, SPAN).to(tl.int32)
    for done in range(pieces):
        piece = pieces - 1 - done if REVERSE else done
        t = start + piece.to(tl.int64) * SPAN + tl.arange(0, SPAN)
        mask = present[:, None] & (t < stop)[None, :]
        slot = first_slot + piece
        source = staged + (slot * groups + group) * (STATES * 2 * SPAN)
        x, sizes = _fetch(u, u_strides, batch, channel, t, mask), _fetch(delta, delta_strides, batch, channel, t, mask)
        tl.debug_barrier()  # other threads wrote the carried state
        ahead = _fetch_state(0, rates, A_strides[1], final + row * STATES, first_lane, source, WARPS, STEPS, RUN)
        if HINT_T > 0:
            some = first_channel + tl.minimum(tl.arange(0, max(ROWS * WARPS // HINT_D, 1)) * HINT_D, count - 1)
            soon = start + piece.to(tl.int64) * SPAN + tl.arange(0, SPAN // HINT_T) * HINT_T
            prefetch(z, z_strides, batch, some, soon, stop)
            soon += -SPAN if REVERSE else SPAN
            prefetch(u, u_strides, batch, some, soon, stop)
            prefetch(delta, delta_strides, batch, some, soon, stop)
        x, sizes = spread(x, u).to(DTYPE), spread(sizes, delta).to(DTYPE) + shift
        sizes = tl.where(mask, sizes if SOFTPLUS is None else SOFTPLUS(sizes), 0.0)
        dt, drive = to_steps(sizes, WARPS, REVERSE), to_steps(sizes * x, WARPS, REVERSE)
        out = to_steps(x * skip if D is not None else tl.zeros_like(x), WARPS, REVERSE)
        elapsed = _total(dt)
        for n in tl.range(STATES, loop_unroll_factor=UNROLL):
            rate, carry = tl.reshape(ahead[0], lane.shape).to(DTYPE), tl.reshape(ahead[1], lane.shape)
            b, c = projections.decode(ahead[2], staged.dtype.element_ty, DTYPE, REVERSE)
            then = tl.minimum(n + 1, STATES - 1)
            ahead = _fetch_state(then, rates, A_strides[1], final + row * STATES, first_lane, source, WARPS, STEPS, RUN)
            if WARM > 0:
                row_ahead = tl.minimum(n + WARM, STATES - 1) * (2 * SPAN)
                line = tl.arange(0, 32 * WARPS) % (SPAN // 8) * 16
                tl.inline_asm_elementwise(
                    "prefetch.global.L1 [$1];", "=r,l", [source + row_ahead + line], tl.int32, False, 1
                )
            if FENCE:
                tl.inline_asm_elementwise("bar.warp.sync -1;", "=r", [], tl.int32, False, 1)
            states, leaving = _run(rate, dt, elapsed, drive, b, carry, lane, REVERSE)[2:]
            added = ()
            for k in tl.static_range(STEPS):
                added += (c[k] * states[k + 1] + out[k],)
            out = added
            _put(final + n + row * STATES, leaving, last_lane)
            if checkpoints is not None:
                _put(checkpoints + (slot * channels + first_channel) * STATES + n + row * STATES, carry, first_lane)
        result = from_steps(out, REVERSE)
        if z is not None:
            result *= _silu(_read(z, z_strides, batch, channel, t, mask, DTYPE))
        _write(y, y_strides, batch, channel, t, mask, result)


@triton.jit(do_not_specialize=["sequences", "units", "copy_stride"])
def backward_kernel(
    u, delta, z, dy, du, ddelta, dz, A, staged, D, bias, checkpoints, dfinal, dh0, dA, dD, dbias, sums, offsets,
    u_strides, delta_strides, z_strides, dy_strides, du_strides, ddelta_strides, dz_strides,
    A_strides, D_stride, bias_stride, dfinal_strides, sequences, units, channels, groups, copy_stride,
    SOFTPLUS: tl.constexpr, SLOPE: tl.constexpr, REVERSE: tl.constexpr, SHARED: tl.constexpr, STATES: tl.constexpr,
    UNIT: tl.constexpr, STEPS: tl.constexpr, RUN: tl.constexpr, ROWS: tl.constexpr, WARPS: tl.constexpr,
    HINT_T: tl.constexpr, HINT_D: tl.constexpr, UNROLL: tl.constexpr, FENCE: tl.constexpr, WARM: tl.constexpr,
):  # fmt: skip
    """`dA`, `dD` and `dbias` have a leading axis over sequences. Unless `SHARED`, each block has a copy of `sums`."""
    DTYPE: tl.constexpr = dh0.dtype.element_ty
    SPAN: tl.constexpr = 32 * STEPS
    sequence, group, block, first_channel, count = _locate(channels, groups, ROWS, WARPS)
    batch, start, stop, first_slot = extent(offsets, sequence, units * UNIT, SPAN)
    channel, present = first_channel + tl.arange(0, ROWS * WARPS), tl.arange(0, ROWS * WARPS) < count
    lane, row, first_lane, last_lane = _coordinates(count, REVERSE, ROWS, WARPS)
    rates = A + (first_channel + tl.minimum(row, count - 1)) * A_strides[0]
    own = (sequence * channels + first_channel) * STATES
    _start(dh0 + own, dfinal, dfinal_strides, sequence, channel, present, offsets, sequences, STATES)
    if dA is not None:
        _start(dA + own, None, None, sequence, channel, present, None, sequences, STATES)
    shift, skip = _column(bias, bias_stride, channel, present, DTYPE), _column(D, D_stride, channel, present, DTYPE)
    skip_sum, shift_sum = tl.zeros(lane.shape, DTYPE), tl.zeros(lane.shape, DTYPE)

    pieces = tl.cdiv(stop - start, SPAN).to(tl.int32)
    for done in range(pieces):
        piece = done if REVERSE else pieces - 1 - done
        t = start + piece.to(tl.int64) * SPAN + tl.arange(0, SPAN)
        mask = present[:, None] & (t < stop)[None, :]
        slot = first_slot + piece
        place = (slot * groups + group) * (STATES * 2 * SPAN)
        source = staged + place
        kept = checkpoints + (slot * channels + first_channel) * STATES + row * STATES
        x, sizes = _fetch(u, u_strides, batch, channel, t, mask), _fetch(delta, delta_strides, batch, channel, t, mask)
        seed = _fetch(dy, dy_strides, batch, channel, t, mask)
        gate = seed if z is None else _fetch(z, z_strides, batch, channel, t, mask)
        tl.debug_barrier()  # other threads wrote the carried gradient
        ahead = _fetch_state(0, rates, A_strides[1], kept, first_lane, staged + place, WARPS, STEPS, RUN)
        dahead = _get(dh0 + own + row * STATES, last_lane, lane)
        if HINT_T > 0:
            some = first_channel + tl.minimum(tl.arange(0, max(ROWS * WARPS // HINT_D, 1)) * HINT_D, count - 1)
            soon = start + (piece + (1 if REVERSE else -1)).to(tl.int64) * SPAN + tl.arange(0, SPAN // HINT_T) * HINT_T
            prefetch(z, z_strides, batch, some, soon, stop)
            prefetch(u, u_strides, batch, some, soon, stop)
            prefetch(delta, delta_strides, batch, some, soon, stop)
            prefetch(dy, dy_strides, batch, some, soon, stop)
        x, sizes, seed = spread(x, u).to(DTYPE), spread(sizes, delta).to(DTYPE) + shift, spread(seed, dy).to(DTYPE)
        sizes = tl.where(mask, sizes if SOFTPLUS is None else SOFTPLUS(sizes), 0.0)
        if z is not None:
            seed *= _silu(spread(gate, z).to(DTYPE))
        dt, drive = to_steps(sizes, WARPS, REVERSE), to_steps(sizes * x, WARPS, REVERSE)
        dout = to_steps(seed, WARPS, REVERSE)
        out = to_steps(tl.zeros_like(x), WARPS, REVERSE)
        ddrive, ddt = out, out
        elapsed = _total(dt)
        drate = tl.zeros(lane.shape, DTYPE)
        for n in range(STATES):
            rate, carry = tl.reshape(ahead[0], lane.shape).to(DTYPE), tl.reshape(ahead[1], lane.shape)
            b, c = projections.decode(ahead[2], staged.dtype.element_ty, DTYPE, REVERSE)
            then, dcarry = tl.minimum(n + 1, STATES - 1), dahead
            ahead = _fetch_state(then, rates, A_strides[1], kept, first_lane, staged + place, WARPS, STEPS, RUN)
            dahead = _get(dh0 + own + then + row * STATES, last_lane, lane)
            if dA is not None:
                # Summed a turn late, it overlaps with other work.
                tl.store(dA + own + n - 1 + row * STATES, _row_sums(drate), first_lane & (n > 0))
            drate = tl.zeros_like(rate)
            earlier = drate if dA is None else _get(dA + own + n + row * STATES, first_lane, lane)
            if WARM > 0:
                row_ahead = tl.minimum(n + WARM, STATES - 1) * (2 * SPAN)
                line = tl.arange(0, 32 * WARPS) % (SPAN // 8) * 16
                tl.inline_asm_elementwise(
                    "prefetch.global.L1 [$1];", "=r,l", [source + row_ahead + line], tl.int32, False, 1
                )
            if FENCE:
                tl.inline_asm_elementwise("bar.warp.sync -1;", "=r", [], tl.int32, False, 1)
            gates, gain, states = _run(rate, dt, elapsed, drive, b, carry, lane, REVERSE)[:3]

            # `passed` is what a step hands back to the state before it.
            passed = gates[STEPS - 1] * (c[STEPS - 1] * dout[STEPS - 1])
            for k in tl.static_range(STEPS - 2, -1, -1):
                passed = gates[k] * (c[k] * dout[k] + passed)
            passed, leaving = scan_lanes(gain, passed, dcarry, lane, not REVERSE)
            _put(dh0 + own + n + row * STATES, leaving, first_lane)
            new_out, new_ddrive, new_ddt, db, dc = (), (), (), (), ()
            for k in tl.static_range(STEPS - 1, -1, -1):
                dstate = c[k] * dout[k] + passed
                passed = gates[k] * dstate
                dexponent = passed * states[k]
                drate += dexponent * dt[k]
                new_out = (c[k] * states[k + 1] + out[k],) + new_out
                new_ddrive = (dstate * b[k] + ddrive[k],) + new_ddrive
                new_ddt = (dexponent * rate + ddt[k],) + new_ddt
                db = (tl.sum(dstate * drive[k], 0),) + db
                dc = (tl.sum(dout[k] * states[k + 1], 0),) + dc
            out, ddrive, ddt = new_out, new_ddrive, new_ddt
            drate += earlier
            if sums is not None:
                target = sums + block.to(tl.int64) * copy_stride * SPAN + place + n * 2 * SPAN
                projections.add_gradients(target, db, dc, REVERSE, SHARED)
        if dA is not None:
            tl.store(dA + own + STATES - 1 + row * STATES, _row_sums(drate), first_lane)

        # Reading these again costs less than the registers that would hold them.
        x = _read(u, u_strides, batch, channel, t, mask, DTYPE)
        seed, dproduct = from_steps(dout, REVERSE), from_steps(ddrive, REVERSE)
        skip_sum += _total(to_steps(seed * x, WARPS, REVERSE))
        dsizes = from_steps(ddt, REVERSE) + x * dproduct
        if SLOPE is not None:
            dsizes *= SLOPE(_read(delta, delta_strides, batch, channel, t, mask, DTYPE) + shift)
        shift_sum += _total(to_steps(tl.where(mask, dsizes, 0.0), WARPS, REVERSE))
        if dz is not None:
            slope = _silu_slope(_read(z, z_strides, batch, channel, t, mask, DTYPE))
            slope *= _read(dy, dy_strides, batch, channel, t, mask, DTYPE)
            _write(dz, dz_strides, batch, channel, t, mask, slope * (from_steps(out, REVERSE) + x * skip))
        if du is not None:
            _write(du, du_strides, batch, channel, t, mask, from_steps(dt, REVERSE) * dproduct + seed * skip)
        if ddelta is not None:
            _write(ddelta, ddelta_strides, batch, channel, t, mask, dsizes)
    if dD is not None:
        tl.store(dD + sequence * channels + first_channel + row, _row_sums(skip_sum), first_lane)
    if dbias is not None:
        tl.store(dbias + sequence * channels + first_channel + row, _row_sums(shift_sum), first_lane)
