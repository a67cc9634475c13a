"""Splits float32 operands into bfloat16 parts, which lie side by side in each row."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ranvier.attention.gpu import tiles
from ranvier.attention.layout import round_up
from ranvier.runtime import gpu
from ranvier.runtime.strides import ceil_div

_ELEMENTS = 2048


@triton.jit(do_not_specialize=["heads", "rows"])
def split_kernel(source, target, heads, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    group, tile = tiles.divide(tl.program_id(0), tl.cdiv(rows, ROWS))
    batch, head = tiles.divide(group, heads)
    i = tile * ROWS + tl.arange(0, ROWS)
    whole = tiles.load(tiles.rows_of(tiles.head_of(source, batch, head), 0, i), i < rows, WIDTH, SPLIT=False)[0]
    parts = tiles.split(whole, WIDTH.parts)
    STEP: tl.constexpr = (WIDTH.size + 15) // 16 * 16
    starts = target + (group.to(tl.int64) * rows + i) * (WIDTH.parts * STEP)
    for part in tl.static_range(WIDTH.parts):
        tiles.store((starts + part * STEP, 1), i < rows, (parts[part],), WIDTH)


def operand(tensor: Tensor, parts: int) -> tuple[Any, ...]:
    """A (batch, heads, rows, columns) tensor as the attention kernels take it. Repeats are split only once."""
    if parts == 1:
        return tiles.view(tensor)
    *outer, rows, size = tensor.shape
    outer = [count if stride else 1 for count, stride in zip(outer, tensor.stride(), strict=False)]
    target = tensor.new_empty((*outer, rows, parts * round_up(size, 16)), dtype=torch.bfloat16)
    width = tiles.Width(size, tiles.width(size, split=False).first, parts=parts)
    step = _ELEMENTS // width.first
    grid = (math.prod(outer) * ceil_div(rows, step),)
    gpu.launch(split_kernel, grid, tiles.view(tensor), target, outer[1], rows, WIDTH=tiles.constants(width), ROWS=step)
    return target, target.expand(*tensor.shape[:2], -1, -1).stride()
