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
def spread_together(tiles, pointer, DTYPE: tl.constexpr):
    """`spread` and widen four tiles. Their loads overlap only so: Triton puts an exchange right after its load."""
    alike: tl.constexpr = tiles[0].dtype == tiles[1].dtype and tiles[2].dtype == tiles[3].dtype
    common = ()
    for i in tl.static_range(4):
        common += (tiles[i] if alike and tiles[0].dtype == tiles[2].dtype else tiles[i].to(DTYPE),)
    return unstack(spread(stack(common), pointer).to(DTYPE))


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
def entered(table, n, block, lane, ADD: tl.constexpr = False):
    """`table` with `block`, which is alike in all lanes, as state `n` or added to it."""
    blocks = ()
    for i in tl.static_range(len(table)):
        blocks += (tl.where(32 * i + lane == n, table[i] + block if ADD else block, table[i]),)
    return blocks


# In a scan over the lanes, each maps a state s to `gain * s + total`. A warp's exchanges stay in the order written,
# so scans that should overlap take their levels in turn.
@triton.jit
def earlier_lane(lane, distance, REVERSE: tl.constexpr):
    return tl.minimum(lane + distance, 31) if REVERSE else tl.maximum(lane - distance, 0)


@triton.jit
def begin_scan(gain, total, carry, lane, REVERSE: tl.constexpr):
    """With no gain in the first lane, lanes that are done have none either, and so need no mask."""
    first = lane == (31 if REVERSE else 0)
    return tl.where(first, 0.0, gain), tl.where(first, gain * carry + total, total)


@triton.jit
def scan_level(scan, source):
    """One of five, at distances of 1, 2, 4, 8 and 16 lanes."""
    gain, total = scan
    return gain * tl.gather(gain, source, 1), gain * tl.gather(total, source, 1) + total


@triton.jit
def end_scan(scan, carry, lane, REVERSE: tl.constexpr):
    """The state that enters each lane, and the one that leaves the last."""
    entering = tl.where(lane == (31 if REVERSE else 0), carry, tl.gather(scan[1], earlier_lane(lane, 1, REVERSE), 1))
    return entering, from_lane(scan[1], 0 if REVERSE else 31)
