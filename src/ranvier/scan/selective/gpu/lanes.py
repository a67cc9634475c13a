"""Helpers for tiles whose time axis runs across the 32 lanes of a warp, `STEPS` neighbouring steps to a lane.

In memory such a tile is (channel, time). In registers it is a tuple of `STEPS` blocks of shape (rows, warps, 32), in
the order of the scan.
"""

import triton
import triton.language as tl

from ranvier.runtime.tiles import flipped, pin, stack, unstack


@triton.jit
def address(tensor, strides, batch, channel, t):
    return tensor + batch * strides[0] + channel[:, None] * strides[1] + t[None, :] * strides[2]


@triton.jit
def prefetch(tensor, strides, batch, channel, t, stop):
    """Ask the second-level cache of an NVIDIA card for the sectors of a tile."""
    if tensor is not None:
        pointers = address(tensor, strides, batch, channel, tl.maximum(tl.minimum(t, stop - 1), 0))
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def spread(tile, pointer):
    """A (channel, time) tile in the layout that makes `to_steps` and `from_steps` free."""
    return pin(tile, pointer, tile.shape[1] // 32)


@triton.jit
def to_steps(tile, WARPS: tl.constexpr, REVERSE: tl.constexpr):
    return flipped(unstack(tl.reshape(tile, (tile.shape[0] // WARPS, WARPS, 32, tile.shape[1] // 32))), REVERSE)


@triton.jit
def from_steps(steps, REVERSE: tl.constexpr):
    return tl.reshape(stack(flipped(steps, REVERSE)), (steps[0].shape[0] * steps[0].shape[1], 32 * len(steps)))


@triton.jit
def rank(lane, REVERSE: tl.constexpr):
    """How many lanes come before each in the scan."""
    return 31 - lane if REVERSE else lane


@triton.jit
def _earlier(block, lane, DISTANCE: tl.constexpr, REVERSE: tl.constexpr):
    return tl.gather(block, (lane + DISTANCE if REVERSE else lane - DISTANCE) & 31, 2)


@triton.jit
def scan_lanes(gain, total, carry, lane, REVERSE: tl.constexpr):
    """Each lane maps a state s to `gain * s + total`. Returns the states that enter and leave each, from `carry`."""
    before = rank(lane, REVERSE)
    total = tl.where(before == 0, gain * carry + total, total)
    for level in tl.static_range(5):
        total = tl.where(before >= 1 << level, gain * _earlier(total, lane, 1 << level, REVERSE) + total, total)
        if level < 4:
            gain *= _earlier(gain, lane, 1 << level, REVERSE)
    return tl.where(before == 0, carry, _earlier(total, lane, 1, REVERSE)), total
