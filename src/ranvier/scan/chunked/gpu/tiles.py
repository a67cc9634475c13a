"""What the chunked kernels share: where a program's steps lie, and tiles of (batch, time, head, channel) tensors."""

import triton
import triton.language as tl

from ranvier.scan.chunked import problem
from ranvier.scan.packing_gpu import owner_of_slot

CHUNK, SPAN = tl.constexpr(problem.CHUNK), tl.constexpr(problem.SPAN)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def first_slot(sequence, begin, offsets, length, size):
    """The number of a sequence's first run of `size` steps."""
    if offsets is None:
        return sequence * tl.maximum(tl.cdiv(length, size), 1)
    else:
        return begin // size + sequence


@triton.jit
def locate(slot, offsets, sequences, length, size):
    """For a run of `size` steps: its sequence, that sequence's batch row, start and end, and its place there."""
    if offsets is None:
        sequence = slot // tl.maximum(tl.cdiv(length, size), 1)
        batch, begin, end = sequence, length * 0, length
    else:
        sequence = owner_of_slot(offsets, sequences, slot, size)
        batch = slot * 0
        begin, end = tl.load(offsets + sequence).to(length.dtype), tl.load(offsets + sequence + 1).to(length.dtype)
    return sequence, batch, begin, end, slot - first_slot(sequence, begin, offsets, length, size)


@triton.jit
def locate_run(slot, offsets, sequences, length, size):
    """A run's batch row, its first step, how many steps its sequence has from there, and its place."""
    _, batch, begin, end, place = locate(slot, offsets, sequences, length, size)
    start = begin + place * size
    return batch, start, end - start, place


@triton.jit
def tile(tensor, batch, start, head, steps, columns):
    """`tensor` is a pointer and its four strides."""
    pointer, strides = tensor
    corner = batch.to(tl.int64) * strides[0] + tl.cast(start, tl.int64) * strides[1] + head.to(tl.int64) * strides[2]
    return pointer + corner + (steps[:, None] * strides[1] + columns[None, :] * strides[3])


@triton.jit
def load(tensor, batch, start, head, steps, columns, count, width):
    inside = (steps < count)[:, None] & (columns < width)[None, :]
    return tl.load(tile(tensor, batch, start, head, steps, columns), inside, 0.0)


@triton.jit
def store(tensor, value, batch, start, head, steps, columns, count, width):
    inside = (steps < count)[:, None] & (columns < width)[None, :]
    tl.store(tile(tensor, batch, start, head, steps, columns), value, inside)


@triton.jit
def square(pairs, index, steps):
    """The `index`th of a run of CHUNK x CHUNK matrices."""
    return pairs + tl.cast(index, tl.int64) * (CHUNK * CHUNK) + (steps[:, None] * CHUNK + steps[None, :])


@triton.jit
def state_tile(states, index, channels, keys, D: tl.constexpr, N: tl.constexpr):
    """Pointers into the `index`th of a run of states, whose rows are padded to multiples of 16, and their mask."""
    pitch: tl.constexpr = (N + 15) // 16 * 16
    pointers = states + index.to(tl.int64) * (D * pitch) + (channels[:, None] * pitch + keys[None, :])
    return pointers, (channels < D)[:, None] & (keys < pitch)[None, :]


@triton.jit
def load_state(states, index, channels, keys, D: tl.constexpr, N: tl.constexpr):
    pointers, inside = state_tile(states, index, channels, keys, D, N)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def dot(left, right, total, PRECISION: tl.constexpr):
    """`total + left @ right`, where `total` may be None."""
    real: tl.constexpr = tl.float64 if left.dtype == tl.float64 else tl.float32
    return tl.dot(left, right, total, input_precision=PRECISION, out_dtype=real)


@triton.jit
def prefetch(tensor, batch, start, head, steps, first, count, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """Ask for rows of a tile to be brought to the L2 cache. NVIDIA only."""
    columns = tl.minimum(first + tl.arange(0, 2) * (TILE // 2), WIDTH - 1).to(steps.dtype)
    pointers = tile(tensor, batch, start, head, tl.minimum(steps, count - 1), columns)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def products(
    queries, keys, batch, start, group, steps, top, side, left,
    N: tl.constexpr, OPERAND: tl.constexpr, PRECISION: tl.constexpr, TILE_N: tl.constexpr,
):  # fmt: skip
    """query @ key for a chunk of queries `top` steps after `start`, and one of keys `side` steps after it."""
    total = tl.zeros((CHUNK, CHUNK), tl.float64 if tl.float64 == OPERAND else tl.float32)
    for first in tl.range(0, N, TILE_N, num_stages=1):
        columns = (first + tl.arange(0, TILE_N)).to(steps.dtype)
        query = load(queries, batch, start + top, group, steps, columns, left - top, N).to(OPERAND)
        key = load(keys, batch, start + side, group, steps, columns, left - side, N).to(OPERAND)
        total = dot(query, tl.trans(key), total, PRECISION)
    return total
