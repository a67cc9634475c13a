"""Helpers for tiles whose time axis runs across the 32 lanes of a warp, with neighbouring steps in each lane.

In memory such a tile is (channel, time). In registers it is a tuple of *steps*, in the order of the scan, each a
*block* of shape (channel, lane) with a warp for each channel. A *table* holds a value for each state of each channel:
it has a block for each 32 states, with one state in each lane.
"""

# mypy: disable-error-code="assignment"
import triton
import triton.language as tl

from ranvier.runtime.tiles import flipped, pin, stack, unstack
from ranvier.scan.packing_gpu import poison


@triton.jit
def spread(tile, pointer):
    """A tile, or a stack of them, in the layout that makes `to_steps` and `from_steps` free."""
    return pin(tile, pointer, tile.shape[1] // 32)


@triton.jit
def spread_all(tiles, pointer, DTYPE: tl.constexpr, TIME_LAST: tl.constexpr):
    """`spread` and widen four tiles. Unless time is last they pass through shared memory, and then go as one stack:
    Triton puts an exchange right after its load, which would keep the loads from overlapping."""
    alike: tl.constexpr = tiles[0].dtype == tiles[1].dtype and tiles[2].dtype == tiles[3].dtype
    results = ()
    for i in tl.static_range(4):
        if TIME_LAST:
            results += (spread(tiles[i], pointer).to(DTYPE),)
        else:
            results += (tiles[i] if alike and tiles[0].dtype == tiles[2].dtype else tiles[i].to(DTYPE),)
    return results if TIME_LAST else unstack(spread(stack(results), pointer).to(DTYPE))


@triton.jit
def to_steps(tile, REVERSE: tl.constexpr):
    return flipped(unstack(tl.reshape(tile, (tile.shape[0], 32, tile.shape[1] // 32))), REVERSE)


@triton.jit
def from_steps(steps, REVERSE: tl.constexpr):
    return tl.reshape(stack(flipped(steps, REVERSE)), (steps[0].shape[0], 32 * len(steps)))


@triton.jit
def total_of(steps):
    total = steps[0]
    for k in tl.static_range(1, len(steps)):
        total += steps[k]
    return total


@triton.jit
def coordinates(first_channel, count, CHANNELS: tl.constexpr):
    """A block's lanes. Then its channels and which exist: flat, as only a load of that shape gets a block's layout."""
    row = tl.arange(0, CHANNELS * 32) // 32
    return tl.arange(0, 32)[None, :] + tl.zeros((CHANNELS, 32), tl.int32), first_channel + row, row < count


@triton.jit
def load_table(tensor, offset, stride, present, lane, STATES: tl.constexpr, DTYPE: tl.constexpr):
    """`tensor` may be None for zeros."""
    table = ()
    for first in tl.static_range(0, STATES, 32):
        if tensor is None:
            table += (tl.zeros(lane.shape, DTYPE),)
        else:
            n = first + tl.reshape(lane, offset.shape).to(tl.int64)
            flat = tl.load(tensor + offset + n * stride, present & (n < STATES), 0.0)
            table += (tl.reshape(flat, lane.shape).to(DTYPE),)
    return table


@triton.jit
def store_table(pointers, table, present, lane, STATES: tl.constexpr):
    for i in tl.static_range(len(table)):
        n = 32 * i + tl.reshape(lane, pointers.shape)
        tl.store(pointers + n, tl.reshape(table[i], pointers.shape), present & (n < STATES))


@triton.jit
def poisoned(table, offsets, sequences):
    blocks = ()
    for i in tl.static_range(len(table)):
        blocks += (poison(offsets, sequences, table[i]),)
    return blocks


@triton.jit
def from_lane(block, source):
    return tl.gather(block, tl.zeros(block.shape, tl.int32) + source, 1)


@triton.jit
def look_up(table, n):
    block = table[0]
    for i in tl.static_range(1, len(table)):
        block = tl.where(n >= 32 * i, table[i], block)
    return from_lane(block, n & 31)


@triton.jit
def entered(table, n, block, lane):
    """`table` with `block`, which is alike in all lanes, as state `n`."""
    blocks = ()
    for i in tl.static_range(len(table)):
        blocks += (tl.where(32 * i + lane == n, block, table[i]),)
    return blocks


@triton.jit
def _earlier(block, lane, DISTANCE: tl.constexpr, REVERSE: tl.constexpr):
    return tl.gather(block, tl.minimum(lane + DISTANCE, 31) if REVERSE else tl.maximum(lane - DISTANCE, 0), 1)


@triton.jit
def scan(gain, total, carry, lane, REVERSE: tl.constexpr):
    """Each lane maps a state s to `gain * s + total`. From `carry`: the states that enter and leave each."""
    first = lane == 31 * REVERSE
    # With no gain in the first lane, lanes that are done have none either, and so need no mask.
    gain, total = tl.where(first, 0.0, gain), tl.where(first, gain * carry + total, total)
    for level in tl.static_range(5):
        total = gain * _earlier(total, lane, 1 << level, REVERSE) + total
        gain *= _earlier(gain, lane, 1 << level, REVERSE)
    return tl.where(first, carry, _earlier(total, lane, 1, REVERSE)), total
