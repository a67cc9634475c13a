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
    CHANNELS: tl.constexpr, STEPS: tl.constexpr, RUN: tl.constexpr, SECTOR: tl.constexpr, WARM: tl.constexpr,
    EARLY: tl.constexpr,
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
        if EARLY:
            gate = read(z, z_strides, tile)
        else:
            prefetch(z, z_strides, tile, count, first, start, stop, SECTOR)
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
            b, c, ahead = projections.advance(ahead, source + n * (2 * SPAN), DTYPE, REVERSE, STEPS, RUN, WARM)
            gates, inputs, gain, total = _from_zero(look_up(rates, n), dt, elapsed, drive, b)
            carry = look_up(at_start, n)
            scan = lanes.begin_scan(gain, total, carry, lane, REVERSE)
            for level in tl.static_range(5):
                scan = lanes.scan_level(scan, lanes.earlier_lane(lane, 1 << level, REVERSE))
            entering, leaving = lanes.end_scan(scan, carry, lane, REVERSE)
            out, carries = _replay(entering, gates, inputs, c, out)[1], entered(carries, n, leaving, lane)
            if checkpoints is not None:
                halfway = entered(halfway, n, lanes.from_lane(scan[1], 16 if REVERSE else 15), lane)
        result = from_steps(out, REVERSE)
        if z is not None:
            if not EARLY:
                gate = read(z, z_strides, tile)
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
def _lane_sum(block):
    return tl.broadcast_to(tl.sum(block, 1, keep_dims=True), block.shape)


@triton.jit(do_not_specialize=["sequences", "units", "copy_stride"])
def backward_kernel(
    u, delta, z, dy, du, ddelta, dz, A, staged, D, bias, checkpoints, dfinal, dh0, dA, dD, dbias, sums, offsets,
    u_strides, delta_strides, z_strides, dy_strides, du_strides, ddelta_strides, dz_strides,
    A_strides, D_strides, bias_strides, dfinal_strides, sequences, units, channels, groups, copy_stride,
    SOFTPLUS: tl.constexpr, SLOPE: tl.constexpr, REVERSE: tl.constexpr, SHARED: tl.constexpr, STATES: tl.constexpr,
    UNIT: tl.constexpr, INDEX: tl.constexpr, CHANNELS: tl.constexpr, STEPS: tl.constexpr, RUN: tl.constexpr,
    SECTOR: tl.constexpr, WARM: tl.constexpr, EARLY: tl.constexpr, MODE: tl.constexpr,
):  # fmt: skip
    """`dA`, `dD` and `dbias` have a leading axis over sequences. Unless `SHARED`, each block has a copy of `sums`."""
    DTYPE: tl.constexpr = dh0.dtype.element_ty
    SPAN: tl.constexpr = 32 * STEPS
    sequence, group, block, channel, count = locate(channels, groups, CHANNELS)
    batch, start, stop, first_slot = extent(offsets, sequence, units * UNIT, SPAN)
    lane, owner, owned = lanes.coordinates(channel, count, CHANNELS)
    rates = load_table(A, owner * A_strides[0], A_strides[1], owned, lane, STATES, DTYPE)
    entry = sequence * dfinal_strides[0] + owner * dfinal_strides[1]
    dcarries = lanes.poisoned(
        load_table(dfinal, entry, dfinal_strides[2], owned, lane, STATES, DTYPE), offsets, sequences
    )
    drates = load_table(None, owner, 0, owned, lane, STATES, DTYPE)
    shift = column(bias, bias_strides[0], channel, count, CHANNELS, DTYPE)
    skip = column(D, D_strides[0], channel, count, CHANNELS, DTYPE)
    zero = sequences >> 31
    skip_sum, shift_sum = tl.zeros(lane.shape, DTYPE), tl.zeros(lane.shape, DTYPE)

    pieces = tl.cdiv(stop - start, SPAN).to(tl.int32)
    for done in range(pieces):
        piece = tl.cast(done if REVERSE else pieces - 1 - done, tl.int64)
        first, slot = start + piece * SPAN, first_slot + piece
        tile = region(batch, channel, count, first, stop - first, CHANNELS, SPAN, INDEX)
        place = (slot * groups + group) * (STATES * 2 * SPAN)
        carries = load_table(checkpoints, (slot * channels + owner) * STATES, 1, owned, lane, STATES, DTYPE)
        ahead = projections.fetch(staged + place, CHANNELS, STEPS, RUN)
        x, sizes, seed = read(u, u_strides, tile), read(delta, delta_strides, tile), read(dy, dy_strides, tile)
        gate = seed if z is None else read(z, z_strides, tile)
        following = first + SPAN if REVERSE else first - SPAN
        prefetch(u, u_strides, tile, count, following, start, stop, SECTOR)
        prefetch(delta, delta_strides, tile, count, following, start, stop, SECTOR)
        prefetch(z, z_strides, tile, count, following, start, stop, SECTOR)
        prefetch(dy, dy_strides, tile, count, following, start, stop, SECTOR)
        x, sizes, seed, gate = lanes.spread_together((x, sizes, seed, gate), u, DTYPE)
        slope = 1.0 if SLOPE is None else SLOPE(sizes + shift)
        sizes = tl.where(tile[5], sizes + shift if SOFTPLUS is None else SOFTPLUS(sizes + shift), 0.0)
        if z is not None:
            seed, gate = seed * silu(gate), seed * silu_slope(gate)
        dt, drive, dout = to_steps(sizes, REVERSE), to_steps(sizes * x, REVERSE), to_steps(seed, REVERSE)
        out = to_steps(x * skip, REVERSE)
        ddrive, ddt = to_steps(tl.zeros_like(x), REVERSE), to_steps(tl.zeros_like(x), REVERSE)
        skip_sum += total_of(to_steps(seed * x, REVERSE))
        elapsed, drate, at_start = total_of(dt), tl.zeros(lane.shape, DTYPE), dcarries
        for n in range(STATES):
            b, c, ahead = projections.advance(ahead, staged + place + n * (2 * SPAN), DTYPE, REVERSE, STEPS, RUN, WARM)
            rate, carry, dcarry = look_up(rates, n), look_up(carries, n), look_up(at_start, n)
            gates, inputs, gain, total = _from_zero(rate, dt, elapsed, drive, b)
            # `passed` is the gradient that a step hands to the state before it.
            passed = gates[STEPS - 1] * (c[STEPS - 1] * dout[STEPS - 1])
            for k in tl.static_range(STEPS - 2, -1, -1):
                passed = gates[k] * (c[k] * dout[k] + passed)
            scan = lanes.begin_scan(gain, total, carry, lane, REVERSE)
            scan_back = lanes.begin_scan(gain, passed, dcarry, lane, not REVERSE)
            if MODE == 2:
                for level in range(5 + zero):
                    scan = lanes.scan_level(scan, lanes.earlier_lane(lane, 1 << level, REVERSE))
                    scan_back = lanes.scan_level(scan_back, lanes.earlier_lane(lane, 1 << level, not REVERSE))
                    drate += tl.gather(drate, lane ^ 1 << level, 1)
            else:
                for level in tl.static_range(5):
                    below, above = (
                        lanes.earlier_lane(lane, 1 << level, REVERSE),
                        lanes.earlier_lane(lane, 1 << level, not REVERSE),
                    )
                    across = lane ^ 1 << level
                    if MODE >= 1:
                        below |= scan_back[1].to(tl.float32).to(tl.int32, bitcast=True) & zero
                        above |= scan[1].to(tl.float32).to(tl.int32, bitcast=True) & zero
                    if MODE == 3:
                        above |= drate.to(tl.float32).to(tl.int32, bitcast=True) & zero
                        across |= scan[1].to(tl.float32).to(tl.int32, bitcast=True) & zero
                    scan, scan_back = lanes.scan_level(scan, below), lanes.scan_level(scan_back, above)
                    drate += tl.gather(drate, across, 1)
            entering = lanes.end_scan(scan, carry, lane, REVERSE)[0]
            passed, leaving = lanes.end_scan(scan_back, dcarry, lane, not REVERSE)
            dcarries, drates = entered(dcarries, n, leaving, lane), entered(drates, n - 1, drate, lane, True)
            states, out = _replay(entering, gates, inputs, c, out)

            drate, new_ddrive, new_ddt, db, dc = tl.zeros(lane.shape, DTYPE), (), (), (), ()
            for k in tl.static_range(STEPS - 1, -1, -1):
                dstate = c[k] * dout[k] + passed
                passed = gates[k] * dstate
                dexponent = passed * states[k]
                drate += dexponent * dt[k]
                new_ddrive, new_ddt = (dstate * b[k] + ddrive[k],) + new_ddrive, (dexponent * rate + ddt[k],) + new_ddt
                db, dc = (dstate * drive[k],) + db, (dout[k] * states[k + 1],) + dc
            ddrive, ddt = new_ddrive, new_ddt
            if sums is not None:
                target = sums + block.to(tl.int64) * copy_stride * SPAN + place + n * 2 * SPAN
                projections.add_gradients(target, db, dc, REVERSE, SHARED)
        drates = entered(drates, STATES - 1, _lane_sum(drate), lane, True)

        if EARLY:
            x, sizes, seed = read(u, u_strides, tile), read(delta, delta_strides, tile), read(dy, dy_strides, tile)
            gate = seed if z is None else read(z, z_strides, tile)
            x, sizes, seed, gate = lanes.spread_together((x, sizes, seed, gate), u, DTYPE)
            slope = 1.0 if SLOPE is None else SLOPE(sizes + shift)
            gate = seed * silu_slope(gate)
        dproduct = from_steps(ddrive, REVERSE)
        dsizes = (from_steps(ddt, REVERSE) + x * dproduct) * slope
        shift_sum += total_of(to_steps(tl.where(tile[5], dsizes, 0.0), REVERSE))
        write(dz, dz_strides, tile, gate * from_steps(out, REVERSE))
        write(du, du_strides, tile, from_steps(dt, REVERSE) * dproduct + from_steps(dout, REVERSE) * skip)
        write(ddelta, ddelta_strides, tile, dsizes)
    own = sequence * channels + owner
    store_table(dh0 + own * STATES, dcarries, owned, lane, STATES)
    if dA is not None:
        store_table(dA + own * STATES, drates, owned, lane, STATES)
    if dD is not None:
        store_table(dD + own, (_lane_sum(skip_sum),), owned, lane, 1)
    if dbias is not None:
        store_table(dbias + own, (_lane_sum(shift_sum),), owned, lane, 1)
