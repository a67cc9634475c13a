"""The gradient of a patch prior's energy over a whole image, with the filters' responses kept in the cache."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ranvier.potential.cpu import options, pack, tabulate
from ranvier.potential.cpu.kernels import through_table
from ranvier.potential.layout import arrange
from ranvier.potential.table import CELL, extent
from ranvier.runtime import cpu
from ranvier.runtime.maths import staged, xp
from ranvier.runtime.strides import ceil_div

BLOCK, SPAN = 8, 2 * cpu.LANES  # a product keeps this many rows and columns of its result in registers
CHUNK = 16 * SPAN  # patches taken at once along a row
PITCH = CHUNK + 3 * SPAN + cpu.LANES  # a row of responses with zeros on either side, which reach past the widest filter
BAND = 32  # rows of patches in a task, no fewer than the widest filter has
MOST_CELLS = 2048  # all the filters' tables take turns in the cache


@staged
def _zeros():
    return (xp.full(0.0),) * (2 * BLOCK)


@staged
def _accumulate(sums, column, source):
    halves = xp.load(source), xp.load(source + xp.LANES)
    return tuple(xp.fma(column[index // 2], halves[index % 2], total) for index, total in enumerate(sums))


@staged
def _put(target, pitch, sums, add):
    for index, total in enumerate(sums):
        place = target + (index // 2) * pitch + (index % 2) * xp.LANES
        xp.store(place, total + xp.where(add, xp.load(place), 0.0))


def _product(target, pitch, factor, source, add):
    """Multiply the rows of `source` that lie at the factor's offsets by its matrix, SPAN columns of them."""
    matrix, offsets, blocks, depth = factor
    for block in range(blocks):
        sums = _zeros()
        for row in range(depth):
            sums = _accumulate(sums, matrix + (block * depth + row) * BLOCK, source + offsets[row])
        _put(target + block * BLOCK * pitch, pitch, sums, add)


def _gradient_kernel(task, parity, image, total, pitch, patches, factors, tables, channels, size, scratch):
    rows, columns = patches
    packed, slots, count, cubics, cells = tables
    responses, first = scratch + SPAN, (2 * task + parity) * BAND
    for y in range(first, min(first + BAND, rows)):
        for left in range(0, columns, CHUNK):
            used = min(CHUNK, columns - left)
            for x in range(0, used, SPAN):
                _product(responses + x, PITCH, factors[0], image + (y * pitch + left + x), False)
            for channel in range(channels):
                own, line = (packed + channel * slots, 1, 1), responses + channel * PITCH
                table = cubics + channel * cells * CELL, cells, extent(own)
                xp.store(line - SPAN, 0.0)
                xp.store(line - xp.LANES, 0.0)
                for x in range(0, used, xp.LANES):
                    xp.store(line + x, through_table(xp.load(line + x, used - x), table, own, count)[1])
                for x in range(used, used + 2 * SPAN, xp.LANES):
                    xp.store(line + x, 0.0)
            for x in range(0, used + size - 1, SPAN):
                _product(total + (y * pitch + left + x), pitch, factors[1], responses + x, True)


def _factor(matrix: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, int, int]:
    blocks = F.pad(matrix, (0, 0, 0, -len(matrix) % BLOCK)).unflatten(0, (-1, BLOCK)).mT.contiguous()
    return blocks, offsets.flatten(), *blocks.shape[:2]  # type: ignore[return-value]


def energy_gradient(image: Tensor, filters: Tensor, mixture: Sequence[Tensor]) -> Tensor:
    """For a float32 `image` (H, W), `filters` (J, b, b) with b up to 32, and one mixture for each filter."""
    (height, width), (channels, size, _) = image.shape, filters.shape
    patches, pitch, steps = (height - size + 1, width - size + 1), width + SPAN, torch.arange(size)
    mixture = [parameter.float() for parameter in mixture]
    layout = arrange(image[0, 0].expand(1, channels, patches[0] * patches[1]), *mixture)
    packed, cells = pack(layout, mixture), min(MOST_CELLS, max(256, layout.table_cells()))
    tables = packed, layout.slots, layout.components, tabulate(layout, packed, cells), cells
    factors = (
        _factor(filters.flatten(1), steps[:, None] * pitch + steps),
        _factor(filters.transpose(0, 1).flatten(1), torch.arange(channels)[:, None] * PITCH - steps),
    )
    padded, total = F.pad(image, (0, SPAN)).contiguous(), image.new_zeros(height + BLOCK, pitch)
    scratch = cpu.Scratch((channels + BLOCK) * PITCH, image.dtype)
    for parity in (0, 1):  # neighbouring bands add to the same rows
        tasks = (ceil_div(patches[0], BAND) + 1 - parity) // 2
        arguments = parity, padded, total, pitch, patches, factors, tables, channels, size, scratch
        cpu.launch(_gradient_kernel, tasks, *arguments, **options(layout))
    return total[:height, :width]
