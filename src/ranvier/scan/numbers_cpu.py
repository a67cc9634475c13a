"""Loads and stores vectors of real and complex numbers (see `numbers`) in staged CPU kernels.

A tensor arrives as a tuple with a pointer for each part of a number. How a vector's lanes lie in it is fixed at
compile time, by `lanes`: None if side by side, () if all are one element, else their stride. A *window* may also have
(stride,), for lanes that lie apart while steps lie side by side: those pass through a transposed buffer.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import control
from ranvier.runtime.maths import staged, xp

# Set by each launch: the parts of a number, and whether they are float64.
PARTS = 1
WIDE = False


def argument(tensor: Tensor) -> tuple[Tensor, ...]:
    return (torch.view_as_real(tensor),) * 2 if tensor.is_complex() else (tensor,)


def lanes_of(stride: int, time_stride: int = 0) -> Any:
    return None if stride == 1 else () if stride == 0 else (stride,) if time_stride == 1 else stride


def constants(dtype: torch.dtype) -> dict[str, Any]:
    """The options of a launch whose state has `dtype`."""
    return {"dtype": dtype.to_real(), "PARTS": 1 + dtype.is_complex, "WIDE": dtype.to_real() == torch.float64}


@staged
def constant(value):
    return (xp.full(value), xp.full(0.0))[:PARTS]


@staged
def flushed(number):
    """Zero in place of a subnormal state, which can otherwise linger and is slow on many CPUs."""
    return tuple(xp.where(xp.abs(part) < 2.0 ** (-1022 if WIDE else -126), 0.0, part) for part in number)


@staged
def load_number(tensor, offset, count, lanes):
    """Offsets count whole numbers. Lanes from `count` on touch no memory."""
    parts, pointer = len(tensor), tensor[0] + offset * len(tensor)
    if isinstance(lanes, tuple):
        number = [xp.full(pointer[part]) for part in range(parts)]
    elif lanes is None and parts == 2:
        halves = xp.load(pointer, 2 * count), xp.load(pointer + xp.LANES, 2 * count - xp.LANES)
        number = [xp.shuffle(*halves, list(range(part, 2 * xp.LANES, 2))) for part in range(2)]
    else:
        number = [xp.load(pointer + part, count, None if lanes is None else lanes * parts) for part in range(parts)]
    return (*number, xp.full(0.0))[:PARTS]


@staged
def store_number(tensor, offset, number, count, lanes):
    """A real tensor takes the real part. Where the lanes are one element, the first is stored."""
    parts, pointer = len(tensor), tensor[0] + offset * len(tensor)
    if lanes is None and parts == 2:
        for half, picks in enumerate(_interleavings()):
            xp.store(pointer + half * xp.LANES, xp.shuffle(*number, picks), 2 * count - half * xp.LANES)
        return
    for part in range(parts):
        if isinstance(lanes, tuple):
            pointer[part] = number[part][0]
        else:
            xp.store(pointer + part, number[part], count, None if lanes is None else lanes * parts)


@staged
def get(scratch, index):
    """Number `index` in scratch memory."""
    return tuple(xp.load(scratch + (index * PARTS + part) * xp.LANES) for part in range(PARTS))


@staged
def put(scratch, index, number):
    for part in range(PARTS):
        xp.store(scratch + (index * PARTS + part) * xp.LANES, number[part])


@staged
def _interleavings():
    half = xp.LANES // 2
    return [[start + lane + side for lane in range(half) for side in (0, xp.LANES)] for start in (0, half)]


@staged
def _transpose(square):
    half, rows = xp.LANES // 2, [xp.load(square + row * xp.LANES) for row in range(xp.LANES)]
    for _ in range(half.bit_length()):
        rows = [xp.shuffle(rows[row], rows[row + half], picks) for row in range(half) for picks in _interleavings()]
    for row, vector in enumerate(rows):
        xp.store(square + row * xp.LANES, vector)


@staged
def window(tensor, offset, time_stride, lanes, buffer, down):
    """Steps of one vector's worth of lanes. `buffer` needs a number for each step of a tile, in whole squares."""
    turned = isinstance(lanes, tuple) and len(lanes) == 1
    view = SimpleNamespace(tensor=tensor, offset=offset, step=time_stride, lanes=lanes, buffer=buffer, turned=turned)
    # Hardware prefetchers lose rows that lie far apart, so each square asks for one later in the scan.
    view.ahead = xp.where(down, -1, 1) * 4 * xp.LANES * len(tensor)
    return view


@staged
def _position(view, t, lane):
    stride = view.lanes[0] if view.turned else 0 if isinstance(view.lanes, tuple) else view.lanes
    return view.offset + t * view.step + (lane if stride is None else lane * stride)


@staged
def _squares(view, first, steps, lane):
    """Each square of a turned tile: its place in the buffer and in the tensor, its width, and its rows' stride."""
    parts = len(view.tensor)
    for done in control.loop(0, steps * parts, xp.LANES):
        pointer = view.tensor[0] + (_position(view, first, lane) * parts + done)
        yield view.buffer + done * xp.LANES, pointer, steps * parts - done, view.lanes[0] * parts


@staged
def fill(view, first, steps, lane, count):
    """Get ready to `read` a tile of `steps` steps from `first`, and `count` lanes from `lane`."""
    if view is not None and view.turned:
        for square, pointer, width, stride in _squares(view, first, steps, lane):
            for row in control.loop(0, xp.LANES):
                xp.store(square + row * xp.LANES, xp.load(pointer + row * stride, xp.where(row < count, width, 0)))
                xp.prefetch(pointer + (row * stride + view.ahead))
            _transpose(square)


@staged
def drain(view, first, steps, lane, count):
    """Finish what `write` did to a tile."""
    if view is not None and view.turned:
        for square, pointer, width, stride in _squares(view, first, steps, lane):
            _transpose(square)
            for row in control.loop(0, xp.minimum(count, xp.LANES)):
                xp.store(pointer + row * stride, xp.load(square + row * xp.LANES), width)
                xp.prefetch(pointer + (row * stride + view.ahead))


@staged
def read(view, first, k, lane, count):
    if not view.turned:
        return load_number(view.tensor, _position(view, first + k, lane), count, view.lanes)
    parts = len(view.tensor)
    return (*[xp.load(view.buffer + (k * parts + part) * xp.LANES) for part in range(parts)], xp.full(0.0))[:PARTS]


@staged
def write(view, first, k, lane, count, number):
    if view is None:
        return
    if not view.turned:
        store_number(view.tensor, _position(view, first + k, lane), number, count, view.lanes)
        return
    for part in range(len(view.tensor)):
        xp.store(view.buffer + (k * len(view.tensor) + part) * xp.LANES, number[part])


@staged
def extent(offsets, sequence, length, span):
    """As `packing_gpu.extent`."""
    if offsets is None:
        return sequence, 0, length, sequence * ((length + span - 1) // span)
    return 0, offsets[sequence], offsets[sequence + 1], offsets[sequence] // span + sequence


@staged
def pieces(start, stop, span, down):
    """Yields the index, first step and size of each piece of `span` steps, from the last to the first if `down`."""
    count = (stop - start + span - 1) // span
    for done in control.loop(0, count):
        piece = xp.where(down, count - 1 - done, done)
        yield piece, start + piece * span, xp.minimum(stop - start - piece * span, span)


@staged
def in_order(steps, down):
    for done in control.loop(0, steps):
        yield xp.where(down, steps - 1 - done, done)
