"""The element-wise scan on the GPU.

A program takes a block of rows through a piece of time, a tile of `PARTS * STEPS` steps at once. Each thread runs
`STEPS` steps from zero, a scan joins the parts, and each thread runs its steps again from the right state. Where
time is split into several pieces, a first kernel finds what each piece does to a state.

Joining multiplies gates, and with gates above 1 the product can overflow or cancel while the state does not. A
program that sees a large product does its work again, one step at a time.

A *view* is a tensor with its time stride and its rows' offsets, each of which is in a tuple that may be empty.
"""

# mypy: disable-error-code="assignment,misc"
import triton
import triton.language as tl

from ranvier.runtime.tiles import flipped, offsets_of, stack, unstack
from ranvier.scan.numbers_gpu import add, conjugate, constant, exponential, load, multiply, select, store, total, zeros
from ranvier.scan.packing_gpu import extent, owner_of_slot, poison

_LARGEST_SAFE_GAIN = tl.constexpr(2.0**20)


@triton.jit
def _view(tensor, layouts, POSITION: tl.constexpr, row):
    # Triton tells calls apart by their flattened arguments, which a layout alone would leave ambiguous.
    layout = layouts[POSITION]
    if tensor is None:
        return ()
    elif len(layout[1]) == 0:
        return tensor, layout[0], ()
    else:
        return tensor, layout[0], (offsets_of(layout[1], row),)


@triton.jit
def _offset(view, first, t):
    offset = tl.zeros((1, 1, 1), tl.int64)
    if len(view[2]) > 0:
        offset += view[2][0]
    if len(view[1]) > 0:
        # Only the last term changes from tile to tile.
        offset = (offset + tl.cast(t, tl.int64) * view[1][0]) + first * view[1][0]
    return offset


@triton.jit
def _read(view, first, t, valid, present, like):
    """The steps `first + t`. Axes along which the tensor is constant have size 1."""
    mask = tl.full((1, 1, 1), True, tl.int1)
    if len(view[1]) > 0:
        mask &= valid
    if len(view[2]) > 0:
        mask &= present
    return load(view[0], _offset(view, first, t), mask, like[0].dtype, len(like) == 2)


@triton.jit
def _write(view, first, t, number, mask):
    store(view[0], _offset(view, first, t) + tl.zeros(mask.shape, tl.int64), number, mask)


@triton.jit
def _state(view, sequence, present, like):
    if len(view) == 0:
        return like
    else:
        return add(like, _read(view, sequence, 0, True, present, like))


@triton.jit
def _to_steps(number, DOWN: tl.constexpr):
    """A number for each step, in the order of the scan, with a last axis of size 1."""
    parts, steps = (), ()
    for i in tl.static_range(len(number)):
        tile = number[i]
        parts += (flipped(unstack(tl.reshape(tile, (tile.shape[0], tile.shape[1], 1, tile.shape[2]))), DOWN),)
    for k in tl.static_range(len(parts[0])):
        step = ()
        for i in tl.static_range(len(number)):
            step += (parts[i][k],)
        steps += (step,)
    return steps


@triton.jit
def _from_steps(steps, DOWN: tl.constexpr):
    number = ()
    for i in tl.static_range(len(steps[0])):
        part = ()
        for k in tl.static_range(len(steps)):
            part += (steps[k][i],)
        number += (tl.reshape(stack(flipped(part, DOWN)), (part[0].shape[0], part[0].shape[1], len(steps))),)
    return number


@triton.jit
def _times(DOWN: tl.constexpr, PARTS: tl.constexpr, STEPS: tl.constexpr):
    """The steps within a tile, and the earliest of each part. Parts are in scan order, steps in memory order."""
    part = tl.arange(0, PARTS)[:, None, None]
    earliest = (PARTS - 1 - part if DOWN else part) * STEPS
    return earliest + tl.arange(0, STEPS)[None, None, :], earliest


@triton.jit
def _within(step, first, TILE: tl.constexpr, UNIT: tl.constexpr):
    """`step - first`, which `UNIT` divides, clamped so that a tile's masks need only 32 bits."""
    return tl.maximum(tl.minimum((step - first) // UNIT, TILE + 1), -2).to(tl.int32) * UNIT


@triton.jit
def _inputs(source, a, first, t, valid, present, like, LOG: tl.constexpr, BACKWARD: tl.constexpr):
    """A tile of gates and one of inputs. Steps that are not `valid` leave the state as it is."""
    gates, inputs = _read(a, first, t, valid, present, like), _read(source, first, t, valid, present, like)
    if LOG:
        gates = exponential(gates)
    if BACKWARD:
        gates = conjugate(gates)
    if len(source[1]) == 0 or len(source[2]) == 0:
        inputs = select(valid, inputs, constant(0.0, like))
    return select(valid, gates, constant(1.0, like)), inputs


@triton.jit
def _advance(state, gate, value, BACKWARD: tl.constexpr):
    """The next state, and the step's output. Backward, the state is the gradient handed to the step before."""
    if BACKWARD:
        result = add(state, value)
        return multiply(gate, result), result
    else:
        result = add(multiply(gate, state), value)
        return result, result


@triton.jit
def _join(gain, offset, next_gain, next_offset):
    """Compose two maps `s -> gain * s + offset`."""
    return multiply(next_gain, gain), add(multiply(next_gain, offset), next_offset)


# Each part carries two maps: of all its steps, and of all but those of its last thread.
@triton.jit
def _join_real(p, s, _p, _s, q, t, q_before, t_before):
    return q * p, q * s + t, q_before * p, q_before * s + t_before


@triton.jit
def _join_complex(p0, p1, s0, s1, _p0, _p1, _s0, _s1, q0, q1, t0, t1, u0, u1, v0, v1):
    gain, offset = _join((p0, p1), (s0, s1), (q0, q1), (t0, t1))
    gain_before, offset_before = _join((p0, p1), (s0, s1), (u0, u1), (v0, v1))
    return gain + offset + gain_before + offset_before


@triton.jit
def _compose(gates, inputs, BACKWARD: tl.constexpr):
    """For each part, the map from the tile's start through the part, and the map up to it."""
    gain = gates[0]
    offset = multiply(gates[0], inputs[0]) if BACKWARD else inputs[0]
    for k in tl.static_range(1, len(gates)):
        gain, offset = multiply(gain, gates[k]), _advance(offset, gates[k], inputs[k], BACKWARD)[0]
    maps = gain + offset + constant(1.0, gain) + constant(0.0, gain)
    if gain[0].shape[0] > 1:
        if len(gain) == 1:
            maps = tl.associative_scan(maps, 0, _join_real)
        else:
            maps = tl.associative_scan(maps, 0, _join_complex)
    if len(gain) == 1:
        return (maps[0],), (maps[1],), (maps[2],), (maps[3],)
    else:
        return (maps[0], maps[1]), (maps[2], maps[3]), (maps[4], maps[5]), (maps[6], maps[7])


@triton.jit
def _last(number):
    PARTS: tl.constexpr = number[0].shape[0]
    if PARTS == 1:
        return number
    else:
        return total(select(tl.arange(0, PARTS)[:, None, None] == PARTS - 1, number, constant(0.0, number)), 0)


@triton.jit
def _unsafe(gain):
    size = tl.abs(gain[0]) if len(gain) == 1 else tl.abs(gain[0]) + tl.abs(gain[len(gain) - 1])
    return ~(size < _LARGEST_SAFE_GAIN)


@triton.jit
def _sweep(
    views, state, h0, start, stop, lowest, highest, origin, present,
    LOG: tl.constexpr, BACKWARD: tl.constexpr, DOWN: tl.constexpr, SUMS: tl.constexpr,
    PARTS: tl.constexpr, STEPS: tl.constexpr, STAGES: tl.constexpr, UNIT: tl.constexpr = 1,
):  # fmt: skip
    """Take `state` over the steps from `start` to `stop`, and write the results of those from `lowest` to `highest`.

    `origin` is the step that read `h0`. Returns the state, the sum of `da` if `SUMS`, and whether to distrust both.
    """
    source, a, target, y, da = views
    zero = constant(0.0, state)
    sums = zeros((PARTS, present.shape[1], 1), state[0].dtype, len(state) == 2)
    unsafe = tl.zeros((PARTS, present.shape[1], 1), tl.int1)
    tiles = tl.cdiv(stop - start, PARTS * STEPS)
    t, earliest = _times(DOWN, PARTS, STEPS)
    for done in tl.range(0, tiles, num_stages=STAGES):
        first = start + (tiles - 1 - done if DOWN else done) * (PARTS * STEPS)
        left, read_h0 = _within(stop, first, PARTS * STEPS, UNIT), _within(origin, first, PARTS * STEPS, 1)
        valid, wanted = t < left, (first >= lowest) & (first < highest)
        gate_tile, input_tile = _inputs(source, a, first, t, valid, present, zero, LOG, BACKWARD)
        gates, inputs = _to_steps(gate_tile, DOWN), _to_steps(input_tile, DOWN)
        if len(da) > 0:
            # The forward pass went the other way, so the state that a step read is the y of the next in this scan.
            beyond = earliest - 1 if DOWN else earliest + STEPS
            readable = (beyond >= read_h0 if DOWN else beyond <= read_h0) & (earliest < left)
            outputs = _to_steps(select(valid, _read(y, first, t, valid, present, zero), zero), DOWN)
            outputs += (_read(y, first, beyond, readable, present, zero),)
        if PARTS > 1:
            gain, _, gain_before, offset_before = _compose(gates, inputs, BACKWARD)
            unsafe |= _unsafe(gain)
            current = add(multiply(gain_before, state), offset_before)
        else:
            current = state
        results, terms = (), ()
        for k in tl.static_range(STEPS):
            current, result = _advance(current, gates[k], inputs[k], BACKWARD)
            results += (result,)
            if len(da) > 0:
                now = earliest + (STEPS - 1 - k if DOWN else k)
                term = multiply(current if LOG else result, conjugate(select(now == read_h0, h0, outputs[k + 1])))
                if SUMS:
                    sums = select((now < left) & wanted, add(sums, term), sums)
                terms += (term,)
        state = _last(current)
        mask = valid & present & wanted if STEPS == 1 else valid & present
        if len(target) > 0:
            _write(target, first, t, _from_steps(results, DOWN), mask)
        if len(da) > 0 and not SUMS:
            _write(da, first, t, _from_steps(terms, DOWN), mask)
    return state, total(sums, 0), tl.max(unsafe.to(tl.int32))


@triton.jit
def _locate(offsets, sequences, length, span, rows, BLOCK: tl.constexpr, TILE: tl.constexpr):
    """This program's rows, slot and sequence; that sequence's steps and slots; and the steps of the slot's piece."""
    blocks = tl.cdiv(rows, BLOCK)
    row = ((tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK))[None, :, None]
    slot = (tl.program_id(0) // blocks).to(tl.int64)
    span = span.to(tl.int64) * TILE
    sequence = slot * 0 if offsets is None else owner_of_slot(offsets, sequences, slot, span)
    _, start, stop, first_slot = extent(offsets, sequence, length.to(tl.int64), span)
    end_slot = first_slot + tl.maximum(tl.cdiv(stop - start, span), 1)
    lowest = start + (slot - first_slot) * span
    return (
        row,
        slot,
        sequence,
        sequence * 0 + start,
        stop,
        first_slot,
        end_slot,
        lowest,
        tl.minimum(lowest + span, stop),
    )


@triton.jit
def _summary_views(summaries, row, rows):
    return (summaries, (2 * rows,), (row,)), (summaries, (2 * rows,), (row + rows,))


@triton.jit(do_not_specialize=["sequences", "units", "span"])
def summary_kernel(
    source, a, summaries, offsets, layouts, sequences, units, span, rows,
    LOG: tl.constexpr, BACKWARD: tl.constexpr, DOWN: tl.constexpr, DTYPE: tl.constexpr, COMPLEX: tl.constexpr,
    UNIT: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr, STEPS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Writes each piece's map as (slot, offset or gain, row). An unsafe one gets an infinite gain."""
    row, slot, _, _, _, _, _, lowest, highest = _locate(
        offsets, sequences, units * UNIT, span, rows, BLOCK, PARTS * STEPS
    )
    present = row < rows
    inputs, gates = _view(source, layouts, 0, row), _view(a, layouts, 1, row)
    zero = zeros((1, BLOCK, 1), DTYPE, COMPLEX)
    gain, offset = constant(1.0, zero), zero
    unsafe = tl.zeros((PARTS, BLOCK, 1), tl.int1)
    tiles = tl.cdiv(highest - lowest, PARTS * STEPS)
    # Going against the scan leaves in the cache the tiles that the scan reads first.
    for done in tl.range(0, tiles, num_stages=STAGES):
        first, t = lowest + (done if DOWN else tiles - 1 - done) * (PARTS * STEPS), _times(DOWN, PARTS, STEPS)[0]
        valid = t < _within(highest, first, PARTS * STEPS, UNIT)
        gate_tile, input_tile = _inputs(inputs, gates, first, t, valid, present, zero, LOG, BACKWARD)
        maps = _compose(_to_steps(gate_tile, DOWN), _to_steps(input_tile, DOWN), BACKWARD)
        gain, offset = _join(_last(maps[0]), _last(maps[1]), gain, offset)
        unsafe |= _unsafe(maps[0]) | _unsafe(gain)
    gain = select(tl.max(unsafe.to(tl.int32), 0, keep_dims=True) > 0, constant(float("inf"), zero), gain)
    offset_view, gain_view = _summary_views(summaries, row, rows)
    _write(offset_view, slot, 0, offset, present)
    _write(gain_view, slot, 0, gain, present)


@triton.jit(do_not_specialize=["sequences", "units", "span"])
def scan_kernel(
    source, a, target, y, da, entering, leaving, h0, summaries, offsets, layouts, sequences, units, span, rows,
    LOG: tl.constexpr, BACKWARD: tl.constexpr, DOWN: tl.constexpr, DTYPE: tl.constexpr, COMPLEX: tl.constexpr,
    SUMS: tl.constexpr, UNIT: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr, STEPS: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """See `problem.Tensors`. `DOWN` goes from the last step to the first. With `SUMS`, `da` has a step a slot."""
    row, slot, sequence, start, stop, first_slot, end_slot, lowest, highest = _locate(
        offsets, sequences, units * UNIT, span, rows, BLOCK, PARTS * STEPS
    )
    present = row < rows
    views = _view(source, layouts, 0, row), _view(a, layouts, 1, row), _view(target, layouts, 2, row)
    views += _view(y, layouts, 3, row), _view(da, layouts, 4, row)
    zero = zeros((1, BLOCK, 1), DTYPE, COMPLEX)
    first = _state(_view(entering, layouts, 5, row), sequence, present, zero)
    first = add(first, constant(poison(offsets, sequences, zero[0]), zero))
    before = _state(_view(h0, layouts, 7, row), sequence, present, zero)
    origin = start if DOWN else stop - 1

    state, unsafe = first, 0
    if summaries is not None:
        begin, end = (slot + 1, end_slot) if DOWN else (first_slot, tl.minimum(slot, end_slot))
        earlier = _summary_views(summaries, row, rows) + ((), (), ())
        state, _no_sums, unsafe = _sweep(
            earlier, state, zero, begin, end, begin, end, origin, present, False, False, DOWN, False, PARTS, STEPS, 1
        )
    state, sums, unsafe_here = _sweep(
        views, state, before, lowest, highest, lowest, highest, origin, present,
        LOG, BACKWARD, DOWN, SUMS, PARTS, STEPS, STAGES, UNIT,
    )  # fmt: skip
    if PARTS > 1:
        if unsafe + unsafe_here > 0:
            tl.debug_barrier()
            begin, end = (lowest, stop) if DOWN else (start, highest)
            state, sums, _ = _sweep(
                views, first, before, begin, end, lowest, highest, origin, present, LOG, BACKWARD, DOWN, SUMS, 1, 1, 1
            )
    if leaving is not None:
        is_last = slot == (first_slot if DOWN else end_slot - 1)
        _write(_view(leaving, layouts, 6, row), sequence, 0, state, present & is_last)
    if SUMS:
        _write(views[4], slot, 0, sums, present)
