"""What Mamba-1's GPU kernels share: reading and writing (channel, time) tiles, and activations."""

import triton
import triton.language as tl

from ranvier.runtime import gpu
from ranvier.scan import numbers

LOG2_E = tl.constexpr(numbers.LOG2_E)


@triton.jit
def sigmoid(x):
    if x.dtype == tl.float32:
        root = tl.rsqrt(1.0 + tl.exp2(x * -LOG2_E))  # cheaper than a division
        return root * root
    else:
        return tl.sigmoid(x)


silu, silu_slope = gpu.lower(numbers.silu, SIGMOID=sigmoid), gpu.lower(numbers.silu_slope, SIGMOID=sigmoid)


@triton.jit
def locate(channels, groups, CHANNELS: tl.constexpr):
    """This program's row of the grid, group and block; its first channel, and how many of the group's are left."""
    width = channels // groups
    blocks, program = tl.cdiv(width, CHANNELS), tl.program_id(0)
    block, group = program % blocks, program // blocks % groups
    first = block * CHANNELS
    return (program // blocks // groups).to(tl.int64), group, block, (group * width + first).to(tl.int64), width - first


@triton.jit
def column(vector, stride, channel, count, CHANNELS: tl.constexpr, DTYPE: tl.constexpr):
    """A value for each channel, or zero if `vector` is None."""
    if vector is None:
        return 0.0
    else:
        rows = tl.arange(0, CHANNELS)
        return tl.load(vector + (channel + rows) * stride, rows < count, 0.0).to(DTYPE)[:, None]


@triton.jit
def region(batch, channel, count, step, steps, CHANNELS: tl.constexpr, STEPS: tl.constexpr, INDEX: tl.constexpr):
    """A tile from `channel` and `step` on, of which `count` and `steps` exist: its corner, indices and mask."""
    rows, columns = tl.arange(0, CHANNELS)[:, None], tl.arange(0, STEPS)[None, :]
    mask = (rows < count) & (columns < tl.cast(tl.minimum(steps, STEPS), tl.int32))
    return batch, channel, step, rows.to(INDEX), columns.to(INDEX), mask


@triton.jit
def _address(tensor, strides, tile):
    batch, channel, step, rows, columns, _ = tile
    corner = tensor + (batch * strides[0] + channel * strides[1] + step * strides[2])
    return corner + (rows * strides[1] + columns * strides[2])


@triton.jit
def read(tensor, strides, tile):
    return tl.load(_address(tensor, strides, tile), tile[5], 0.0)


@triton.jit
def write(tensor, strides, tile, values):
    if tensor is not None:
        tl.store(_address(tensor, strides, tile), values.to(tensor.dtype.element_ty), tile[5])


@triton.jit
def prefetch(tensor, strides, tile, count, first, start, stop, SECTOR: tl.constexpr):
    """Ask an NVIDIA card's second-level cache for a tile from step `first` on, if a sector holds `SECTOR` steps."""
    if tensor is not None and SECTOR is not None:
        batch, channel, _, rows, columns, _ = tile
        t = tl.maximum(tl.minimum(first + tl.arange(0, columns.shape[1] // SECTOR) * SECTOR, stop - 1), start)
        pointers = tensor + batch * strides[0] + (channel + tl.minimum(rows, count - 1)) * strides[1] + t * strides[2]
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, False, 1)
