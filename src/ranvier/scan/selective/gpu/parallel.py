"""Mamba-1's scan with time in parallel across a warp.

A warp takes one channel through time, a piece of `32 * STEPS` steps at once, and through the states one by one. Each
lane runs its own steps from zero, the lanes' results are joined by a scan over the warp, and each lane runs its steps
again from the right state. The gates stay in registers in between, so each is computed once. Backward replays a piece
from the checkpoint at its start in the same way.
"""

# mypy: disable-error-code="assignment"
import triton
import triton.language as tl

from ranvier.scan.packing_gpu import extent
from ranvier.scan.selective.gpu import lanes, projections
from ranvier.scan.selective.gpu.common import LOG2_E, column, locate, prefetch, read, region, silu, silu_slope, write
from ranvier.scan.selective.gpu.lanes import entered, from_steps, load_table, look_up, store_table, to_steps, total_of


@triton.jit
def _from_zero(rate, dt, elapsed, drive, b):
    """One state's gates and inputs, and what each lane's steps do to it: their gain, and what they leave from zero."""
    rate *= LOG2_E
    gates, inputs = (), ()
    for k in tl.static_range(len(dt)):
        gates += (tl.exp2(rate * dt[k]),)
        inputs += (b[k] * drive[k],)
    total = inputs[0]
    for k in tl.static_range(1, len(dt)):
        total = gates[k] * total + inputs[k]
    return gates, inputs, tl.exp2(rate * elapsed), total


@triton.jit
def _replay(entering, gates, inputs, c, out):
    """The states from the one before the first step on, and `out` with their share added."""
    states, added = (entering,), ()
    for k in tl.static_range(len(gates)):
        states += (gates[k] * states[k] + inputs[k],)
        added += (c[k] * states[k + 1] + out[k],)
    return states, added


@triton.jit(do_not_specialize=["sequences", "units"])
def forward_kernel(
    u, delta, z, y, A, staged, D, bias, h0, final, checkpoints, offsets,
    u_strides, delta_strides, z_strides, y_strides, A_strides, D_strides, bias_strides, h0_strides,
    sequences, units, channels, groups,
    SOFTPLUS: tl.constexpr, REVERSE: tl.constexpr, STATES: tl.constexpr, UNIT: tl.constexpr, INDEX: tl.constexpr,
    CHANNELS: tl.constexpr, STEPS: tl.constexpr, RUN: tl.constexpr, SECTOR: tl.constexpr,
):  # fmt: skip
    """A piece holds two spans between checkpoints."""
    DTYPE: tl.constexpr = final.dtype.element_ty
    SPAN: tl.constexpr = 32 * STEPS
    sequence, group, _, channel, count = locate(channels, groups, CHANNELS)
    batch, start, stop, first_slot = extent(offsets, sequence, units * UNIT, SPAN)
    lane, owner, owned = lanes.coordinates(channel, count, CHANNELS)
    rates = load_table(A, owner * A_strides[0], A_strides[1], owned, lane, STATES, DTYPE)
    carries = load_table(
        h0, sequence * h0_strides[0] + owner * h0_strides[1], h0_strides[2], owned, lane, STATES, DTYPE
    )
    carries = lanes.poisoned(carries, offsets, sequences)
    shift = column(bias, bias_strides[0], channel, count, CHANNELS, DTYPE)
    skip = column(D, D_strides[0], channel, count, CHANNELS, DTYPE)

    pieces = tl.cdiv(stop - start, SPAN).to(tl.int32)
    for done in range(pieces):
        piece = tl.cast(pieces - 1 - done if REVERSE else done, tl.int64)
        first = start + piece * SPAN
        tile = region(batch, channel, count, first, stop - first, CHANNELS, SPAN, INDEX)
        source = staged + ((first_slot + piece) * groups + group) * (STATES * 2 * SPAN)
        x, sizes = read(u, u_strides, tile), read(delta, delta_strides, tile)
        ahead = projections.fetch(source, CHANNELS, STEPS, RUN)
        if z is not None:
            gate = read(z, z_strides, tile)
        following = first - SPAN if REVERSE else first + SPAN
        prefetch(u, u_strides, tile, count, following, start, stop, SECTOR)
        prefetch(delta, delta_strides, tile, count, following, start, stop, SECTOR)
        x, sizes = lanes.spread(x, u).to(DTYPE), lanes.spread(sizes, u).to(DTYPE) + shift
        sizes = tl.where(tile[5], sizes if SOFTPLUS is None else SOFTPLUS(sizes), 0.0)
        dt, drive = to_steps(sizes, REVERSE), to_steps(sizes * x, REVERSE)
        out = to_steps(tl.zeros_like(x) if D is None else x * skip, REVERSE)
        elapsed, at_start = total_of(dt), carries
        halfway = load_table(None, owner, 0, owned, lane, STATES, DTYPE)
        for n in range(STATES):
            b, c, ahead = projections.advance(ahead, source + n * (2 * SPAN), DTYPE, REVERSE, STEPS, RUN)
            gates, inputs, gain, total = _from_zero(look_up(rates, n), dt, elapsed, drive, b)
            entering, leaving = lanes.scan(gain, total, look_up(at_start, n), lane, REVERSE)
            out, carries = (
                _replay(entering, gates, inputs, c, out)[1],
                entered(carries, n, lanes.from_lane(leaving, 31 - 31 * REVERSE), lane),
            )
            if checkpoints is not None:
                halfway = entered(halfway, n, lanes.from_lane(leaving, 16 if REVERSE else 15), lane)
        result = from_steps(out, REVERSE)
        if z is not None:
            result *= silu(lanes.spread(gate, u).to(DTYPE))
        write(y, y_strides, tile, result)
        if checkpoints is not None:
            slot = extent(offsets, sequence, units * UNIT, SPAN // 2)[3] + 2 * piece
            kept = checkpoints + (slot * channels + owner) * STATES
            store_table(kept, halfway if REVERSE else at_start, owned, lane, STATES)
            exists = owned & (first + SPAN // 2 < stop)
            store_table(kept + channels * STATES, at_start if REVERSE else halfway, exists, lane, STATES)
    store_table(final + (sequence * channels + owner) * STATES, carries, owned, lane, STATES)


@triton.jit
def _sum_of_lanes(block):
    return tl.reshape(tl.broadcast_to(tl.sum(block, 1, keep_dims=True), block.shape), (block.numel,))


@triton.jit
def _after(value, other, zero):
    """`value`, but not before `other` is known. The compiler must not know that `zero` is."""
    if value.dtype == tl.float32:
        value = (value.to(tl.int32, bitcast=True) | other.to(tl.int32, bitcast=True) & zero).to(
            tl.float32, bitcast=True
        )
    return value


@triton.jit
def _fetch_state(n, rates, stride, kept, dcarries, first_lane, last_lane):
    """A state's rate, checkpoint and carried gradient, flat."""
    rate = tl.load(rates + tl.cast(n, tl.int64) * stride)
    return rate, tl.load(kept + n, first_lane, 0.0), tl.load(dcarries + n, last_lane, 0.0)


@triton.jit
def _inputs(u, delta, z, dy, strides, tile, DTYPE: tl.constexpr, TIME_LAST: tl.constexpr):
    x, sizes, seed = read(u, strides[0], tile), read(delta, strides[1], tile), read(dy, strides[3], tile)
    return lanes.spread_all((x, sizes, seed if z is None else read(z, strides[2], tile), seed), u, DTYPE, TIME_LAST)


@triton.jit(do_not_specialize=["sequences", "units", "copy_stride"])
def backward_kernel(
    u, delta, z, dy, du, ddelta, dz, A, staged, D, bias, checkpoints, dfinal, dh0, dA, dD, dbias, sums, offsets,
    u_strides, delta_strides, z_strides, dy_strides, du_strides, ddelta_strides, dz_strides,
    A_strides, D_strides, bias_strides, dfinal_strides, sequences, units, channels, groups, copy_stride,
    SOFTPLUS: tl.constexpr, SLOPE: tl.constexpr, REVERSE: tl.constexpr, SHARED: tl.constexpr, STATES: tl.constexpr,
    UNIT: tl.constexpr, INDEX: tl.constexpr, CHANNELS: tl.constexpr, STEPS: tl.constexpr, RUN: tl.constexpr,
    SECTOR: tl.constexpr, TIME_LAST: tl.constexpr,
):  # fmt: skip
    """`dA`, `dD` and `dbias` have a leading axis over sequences. Unless `SHARED`, each block has a copy of `sums`.

    Registers are scarce here: the carried gradients stay in `dh0` and `dA`, and where it is cheap, with
    `TIME_LAST`, a piece's inputs are read again at its end.
    """
    DTYPE: tl.constexpr = dh0.dtype.element_ty
    SPAN: tl.constexpr = 32 * STEPS
    sequence, group, block, channel, count = locate(channels, groups, CHANNELS)
    batch, start, stop, first_slot = extent(offsets, sequence, units * UNIT, SPAN)
    lane, owner, owned = lanes.coordinates(channel, count, CHANNELS)
    flat_lane, own = tl.reshape(lane, owner.shape), sequence * channels + owner
    first_lane, last_lane = owned & (flat_lane == 31 * REVERSE), owned & (flat_lane == 31 - 31 * REVERSE)
    rates = A + tl.minimum(owner, channel + count - 1) * A_strides[0]
    entry = sequence * dfinal_strides[0] + owner * dfinal_strides[1]
    table = load_table(dfinal, entry, dfinal_strides[2], owned, lane, STATES, DTYPE)
    dcarries = dh0 + own * STATES
    store_table(dcarries, lanes.poisoned(table, offsets, sequences), owned, lane, STATES)
    if dA is not None:
        drates = dA + own * STATES
        store_table(drates, load_table(None, owner, 0, owned, lane, STATES, DTYPE), owned, lane, STATES)
    shift = column(bias, bias_strides[0], channel, count, CHANNELS, DTYPE)
    skip = column(D, D_strides[0], channel, count, CHANNELS, DTYPE)
    skip_sum, shift_sum = tl.zeros(lane.shape, DTYPE), tl.zeros(lane.shape, DTYPE)
    strides = u_strides, delta_strides, z_strides, dy_strides

    pieces = tl.cdiv(stop - start, SPAN).to(tl.int32)
    for done in tl.range(pieces, disable_licm=True):
        piece = tl.cast(done if REVERSE else pieces - 1 - done, tl.int64)
        first, slot = start + piece * SPAN, first_slot + piece
        tile = region(batch, channel, count, first, stop - first, CHANNELS, SPAN, INDEX)
        place, kept = (slot * groups + group) * (STATES * 2 * SPAN), checkpoints + (slot * channels + owner) * STATES
        tl.debug_barrier()  # other lanes wrote the carried gradients
        fetched = _fetch_state(0, rates, A_strides[1], kept, dcarries, first_lane, last_lane)
        ahead = projections.fetch(staged + place, CHANNELS, STEPS, RUN)
        x, sizes, gate, seed = _inputs(u, delta, z, dy, strides, tile, DTYPE, TIME_LAST)
        following = first + SPAN if REVERSE else first - SPAN
        prefetch(u, u_strides, tile, count, following, start, stop, SECTOR)
        prefetch(delta, delta_strides, tile, count, following, start, stop, SECTOR)
        prefetch(z, z_strides, tile, count, following, start, stop, SECTOR)
        prefetch(dy, dy_strides, tile, count, following, start, stop, SECTOR)
        dt = tl.where(tile[5], sizes + shift if SOFTPLUS is None else SOFTPLUS(sizes + shift), 0.0)
        dout = seed if z is None else seed * silu(gate)
        skip_sum += total_of(to_steps(dout * x, REVERSE))
        dt, drive, dout = to_steps(dt, REVERSE), to_steps(dt * x, REVERSE), to_steps(dout, REVERSE)
        out = to_steps(x * skip, REVERSE)
        ddrive, ddt = to_steps(tl.zeros_like(x), REVERSE), to_steps(tl.zeros_like(x), REVERSE)
        elapsed, drate = total_of(dt), tl.zeros(lane.shape, DTYPE)
        for n in range(STATES):
            rate = tl.reshape(fetched[0], lane.shape).to(DTYPE)
            carry, dcarry = tl.reshape(fetched[1], lane.shape), tl.reshape(fetched[2], lane.shape)
            fetched = _fetch_state(
                tl.minimum(n + 1, STATES - 1), rates, A_strides[1], kept, dcarries, first_lane, last_lane
            )
            b, c, ahead = projections.advance(ahead, staged + place + n * (2 * SPAN), DTYPE, REVERSE, STEPS, RUN)
            if dA is not None:
                # Summed a turn late, it overlaps with other work.
                tl.store(drates + n - 1, _sum_of_lanes(drate), first_lane & (n > 0))
                so_far = tl.reshape(tl.load(drates + n, first_lane, 0.0), lane.shape)
            gates, inputs, gain, total = _from_zero(rate, dt, elapsed, drive, b)
            # `passed` is the gradient that a step hands to the state before it.
            passed = gates[STEPS - 1] * (c[STEPS - 1] * dout[STEPS - 1])
            for k in tl.static_range(STEPS - 2, -1, -1):
                passed = gates[k] * (c[k] * dout[k] + passed)
            # Left alone, the compiler runs one scan after the other; tied together, their waits overlap.
            carry, dcarry = _after(carry, passed, copy_stride & 1), _after(dcarry, total, copy_stride & 1)
            states, out = _replay(lanes.scan(gain, total, carry, lane, REVERSE)[0], gates, inputs, c, out)
            passed, leaving = lanes.scan(gain, passed, dcarry, lane, not REVERSE)
            tl.store(dcarries + n, tl.reshape(leaving, owner.shape), first_lane)
            drate, new_ddrive, new_ddt, db, dc = tl.zeros(lane.shape, DTYPE), (), (), (), ()
            for k in tl.static_range(STEPS - 1, -1, -1):
                dstate = c[k] * dout[k] + passed
                passed = gates[k] * dstate
                dexponent = passed * states[k]
                drate += dexponent * dt[k]
                new_ddrive, new_ddt = (dstate * b[k] + ddrive[k],) + new_ddrive, (dexponent * rate + ddt[k],) + new_ddt
                db, dc = (dstate * drive[k],) + db, (dout[k] * states[k + 1],) + dc
            ddrive, ddt = new_ddrive, new_ddt
            if dA is not None:
                drate += so_far
            if sums is not None:
                target = sums + block.to(tl.int64) * copy_stride * SPAN + place + n * 2 * SPAN
                projections.add_gradients(target, db, dc, REVERSE, SHARED)
        if dA is not None:
            tl.store(drates + STATES - 1, _sum_of_lanes(drate), first_lane)

        if TIME_LAST:
            x, sizes, gate, seed = _inputs(u, delta, z, dy, strides, tile, DTYPE, TIME_LAST)
        dproduct = from_steps(ddrive, REVERSE)
        dsizes = (from_steps(ddt, REVERSE) + x * dproduct) * (1.0 if SLOPE is None else SLOPE(sizes + shift))
        shift_sum += total_of(to_steps(tl.where(tile[5], dsizes, 0.0), REVERSE))
        write(dz, dz_strides, tile, seed * silu_slope(gate) * from_steps(out, REVERSE))
        write(du, du_strides, tile, from_steps(dt, REVERSE) * dproduct + from_steps(dout, REVERSE) * skip)
        write(ddelta, ddelta_strides, tile, dsizes)
    if dD is not None:
        tl.store(dD + own, _sum_of_lanes(skip_sum), first_lane)
    if dbias is not None:
        tl.store(dbias + own, _sum_of_lanes(shift_sum), first_lane)
