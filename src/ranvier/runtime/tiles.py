"""Triton helpers that turn a tile's last axis into a tuple and back, and that pin a tile's layout."""

import triton
import triton.language as tl


@triton.constexpr_function
def _log2(size):
    return size.bit_length() - 1


@triton.constexpr_function
def _with_last(shape, *sizes):
    return [*shape[:-1], *sizes]


@triton.constexpr_function
def _extended(shape):
    return [*shape, 1]


@triton.jit
def unstack(tile):
    """The slices of `tile` along its last axis. It is free where each thread holds that axis whole."""
    COUNT: tl.constexpr = tile.shape[len(tile.shape) - 1]
    parts = (tile,)
    # After each halving, part j holds the slices that leave remainder j.
    for level in tl.static_range(1, _log2(COUNT) + 1):
        evens, odds = (), ()
        for j in tl.static_range(len(parts)):
            even, odd = tl.split(tl.reshape(parts[j], _with_last(tile.shape, COUNT >> level, 2)))
            evens += (even,)
            odds += (odd,)
        parts = evens + odds
    slices = ()
    for j in tl.static_range(COUNT):
        slices += (tl.reshape(parts[j], _with_last(tile.shape)),)
    return slices


@triton.jit
def stack(slices):
    """The inverse of `unstack`."""
    parts = ()
    for j in tl.static_range(len(slices)):
        parts += (tl.reshape(slices[j], _extended(slices[j].shape)),)
    for level in tl.static_range(1, _log2(len(slices)) + 1):
        joined = ()
        for j in tl.static_range(len(parts) // 2):
            pair = tl.join(parts[j], parts[j + len(parts) // 2])
            joined += (tl.reshape(pair, _with_last(parts[j].shape, 1 << level)),)
        parts = joined
    return parts[0]


@triton.jit
def flipped(items, FLIP: tl.constexpr):
    """A tuple, backwards if `FLIP`."""
    result = ()
    for j in tl.static_range(len(items)):
        result += (items[len(items) - 1 - j if FLIP else j],)  # type: ignore[assignment]
    return result


@triton.jit
def pin(tile, pointer, RUN: tl.constexpr):
    """A 2-D or 3-D `tile`, laid out so that threads hold runs of `RUN` along axis 1, and spread over axes 1, 0 and 2.

    Triton takes layouts from loads, so this makes a load of that layout from any `pointer`. It reads nothing, and
    LLVM removes it. The values never depend on whether the hint is taken.
    """
    index = tl.arange(0, tile.shape[1])
    runs = index // RUN * 32 + index % RUN
    columns = (runs[None, :] if len(tile.shape) == 2 else runs[None, :, None]) + tl.zeros(tile.shape, tl.int32)
    base = tl.multiple_of(pointer.to(tl.pointer_type(tl.int8)), 16)
    never = (columns & 1) > 1  # Triton takes it to change at each byte, and so leaves the load out of its pipelines
    return tl.where(never, tl.load(base + columns, never).to(tile.dtype), tile)


@triton.jit
def offsets_of(layout, index):
    """Where a flat `index` lies. `layout` is (stride, size, stride, size, ..., stride), innermost axis first."""
    total = tl.zeros_like(index)
    for axis in tl.static_range(0, len(layout) - 1, 2):
        total += index % layout[axis + 1] * layout[axis]
        index = index // layout[axis + 1]
    return total + index * layout[len(layout) - 1]
