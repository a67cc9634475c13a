"""Moves B and C to the order in which the scans read them, and their gradients back.

For time in parallel they are (piece, group, state, B or C, time). Within a piece, time is cut into `STEPS / RUN` rows,
in which each lane has `RUN` neighbouring steps: one 16-byte load. For time in series they are (group, piece, time,
B or C, state), with `WIDTH` states. Steps past a sequence's end are zero.
"""

# mypy: disable-error-code="assignment"
import triton
import triton.language as tl

from ranvier.runtime.tiles import flipped, pin, stack, unstack
from ranvier.scan.packing_gpu import extent, sequence_of

_STRIDES = [f"{name}_{axis}" for name in "bc" for axis in ("batch", "group", "state", "time")]


@triton.jit
def _locate(offsets, sequences, length, groups, states, SPAN: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    slot = row // states // groups
    batch, start, stop, first_slot = extent(offsets, sequence_of(offsets, sequences, slot, length, SPAN), length, SPAN)
    t = start + (slot - first_slot) * SPAN + tl.arange(0, SPAN)
    return row, batch, row // states % groups, row % states, t, t < stop


@triton.jit(do_not_specialize=["sequences", "length", "groups", *_STRIDES], do_not_specialize_on_alignment=["B", "C"])
def stage_kernel(
    B, C, staged, cleared, offsets, b_batch, b_group, b_state, b_time, c_batch, c_group, c_state, c_time,
    sequences, length, groups, STATES: tl.constexpr, WIDTH: tl.constexpr, STEPS: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """Also zeroes `cleared`, which has the shape of `staged`."""
    SPAN: tl.constexpr = 32 * STEPS
    row, batch, group, n, t, inside = _locate(
        offsets, sequences, length, groups, STATES if WIDTH is None else WIDTH, SPAN
    )
    step, inside = tl.arange(0, SPAN), inside & (n < STATES)
    if WIDTH is None:
        place = row * 2 * SPAN + step % STEPS // RUN * (32 * RUN) + step // STEPS * RUN + step % RUN
    else:
        slots = tl.num_programs(0) // (groups * WIDTH)
        place = ((group * slots + row // (groups * WIDTH)) * SPAN + step) * (2 * WIDTH) + n
    b = tl.load(B + batch * b_batch + group * b_group + n * b_state + t * b_time, inside, 0.0)
    c = tl.load(C + batch * c_batch + group * c_group + n * c_state + t * c_time, inside, 0.0)
    tl.store(staged + place, b)
    tl.store(staged + place + (SPAN if WIDTH is None else WIDTH), c)
    if cleared is not None:
        tl.store(cleared + row * 2 * SPAN + tl.arange(0, 2 * SPAN), 0.0)


@triton.jit(do_not_specialize=["sequences", "length", "groups", "copies"])
def collect_kernel(
    sums, dB, dC, offsets, sequences, length, groups, copies, STATES: tl.constexpr, STEPS: tl.constexpr
):  # fmt: skip
    """Adds up the `copies` of what `add_gradients` wrote."""
    SPAN: tl.constexpr = 32 * STEPS
    row, batch, group, n, t, inside = _locate(offsets, sequences, length, groups, STATES, SPAN)
    step = tl.arange(0, SPAN)
    source = sums + row * 2 * SPAN + step % STEPS * 32 + step // STEPS
    total_b, total_c = tl.load(source), tl.load(source + SPAN)
    for _ in range(1, copies):
        source += tl.num_programs(0).to(tl.int64) * (2 * SPAN)
        total_b += tl.load(source)
        total_c += tl.load(source + SPAN)
    place = ((batch * groups + group) * STATES + n) * length + t
    if dB is not None:
        tl.store(dB + place, total_b, inside)
    if dC is not None:
        tl.store(dC + place, total_c, inside)


@triton.jit
def fetch(row, WARPS: tl.constexpr, STEPS: tl.constexpr, RUN: tl.constexpr):
    """A staged row of B and C as it lies, two 16-bit steps to a register. Every warp reads all of it."""
    PER_WORD: tl.constexpr = 2 if row.dtype.element_ty.primitive_bitwidth == 16 else 1
    if PER_WORD == 2:
        words = tl.multiple_of(row.to(tl.pointer_type(tl.int32)), 16)
    else:
        words = row
    WIDTH: tl.constexpr = 32 * RUN // PER_WORD
    place = tl.arange(0, WIDTH)[None, :] + tl.zeros((WARPS, 1), tl.int32)
    tiles = ()
    for part in tl.static_range(2 * STEPS // RUN):
        tiles += (tl.load(words + part * WIDTH + place),)
    return tiles


@triton.jit
def _decode(tiles, STORED: tl.constexpr, DTYPE: tl.constexpr, REVERSE: tl.constexpr):
    """What `fetch` gave, as the steps of B and those of C."""
    steps = ()
    for part in tl.static_range(len(tiles)):
        words = unstack(tl.reshape(tiles[part], (tiles[part].shape[0], 32, tiles[part].shape[1] // 32)))
        for k in tl.static_range(len(words)):
            if STORED == tl.bfloat16:
                pair = (words[k] << 16).to(tl.float32, bitcast=True), (words[k] & -65536).to(tl.float32, bitcast=True)
            elif STORED == tl.float16:
                low, high = words[k].to(tl.int16), (words[k] >> 16).to(tl.int16)
                pair = low.to(STORED, bitcast=True), high.to(STORED, bitcast=True)
            else:
                pair = (words[k],)
            for half in tl.static_range(len(pair)):
                steps += (pair[half].to(DTYPE),)
    return flipped(steps[: len(steps) // 2], REVERSE), flipped(steps[len(steps) // 2 :], REVERSE)


@triton.jit
def advance(fetched, row, DTYPE: tl.constexpr, REVERSE: tl.constexpr, STEPS: tl.constexpr, RUN: tl.constexpr):
    """The steps of B and C that were `fetched` from `row`, and the next row, whose wait they hide."""
    b, c = _decode(fetched, row.dtype.element_ty, DTYPE, REVERSE)
    return b, c, fetch(row + 64 * STEPS, fetched[0].shape[0], STEPS, RUN)


@triton.jit
def add_gradients(row, dB, dC, REVERSE: tl.constexpr, SHARED: tl.constexpr):
    """Sum steps of shape (warps, 32) over the warps, into a row of (B or C, step, lane)."""
    WARPS: tl.constexpr = dB[0].shape[0]
    WIDTH: tl.constexpr = 64 * len(dB)
    tile = stack(flipped(dB, REVERSE) + flipped(dC, REVERSE))
    tile = tl.reshape(tl.permute(tile, (0, 2, 1)), (WARPS, WIDTH))
    # Triton sums over warps slowly. Exchanged first, the terms of each sum lie in one thread.
    total = tl.sum(pin(tile[:, :, None], row, max(1, min(4, WIDTH // (32 * WARPS)))), 0, keep_dims=True)
    if SHARED:
        tl.atomic_add(row + tl.arange(0, WIDTH)[None, :, None], total, sem="relaxed")
    else:
        tl.store(row + tl.arange(0, WIDTH)[None, :, None], total)
