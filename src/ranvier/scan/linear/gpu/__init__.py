"""Plans and launches the element-wise scan on the GPU."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from ranvier.runtime import gpu
from ranvier.runtime.strides import ceil_div, merge_axes
from ranvier.scan import packing
from ranvier.scan.linear.gpu import kernels
from ranvier.scan.linear.problem import Options, Tensors, describe, geometry, sums_over_time
from ranvier.scan.numbers_gpu import argument


class Tiles(NamedTuple):
    """A tile is `block` rows by `parts * steps` steps. Time is split to get about `programs` programs an SM."""

    block: int
    parts: int
    steps: int
    warps: int
    stages: int
    programs: int


def _tiles(rows: int, length: int, time_last: bool, aligned: bool, itemsize: int, card: gpu.Card) -> Tiles:
    vector = 16 // itemsize
    if time_last:
        parts = 8 if length <= 32 * vector else 128
        return Tiles(128 // parts, parts, max(vector, 2), 4, 3, 4)
    if length <= 32 or rows >= 512 * vector * card.processors:
        return Tiles(128 * vector, 1, 4, 4, 1, 0)
    if not aligned:  # each element then has an address of its own, so a thread can hold only one row
        return Tiles(32, 4, 8, 4, 3, 4)
    return Tiles(32, 4, 8, 1, 4, 4) if rows < 8 * card.processors else Tiles(32, 8, 8, 2, 3, 3)


def _cut(like: Any, options: Options, card: gpu.Card) -> tuple[Tiles, int, int]:
    """For a tensor's shape, strides and dtype: the tiles, how many of them make a piece, and the number of slots."""
    shape, strides, dtype = like
    length, sequences = shape[options.dim], max(options.sequences, 1)
    rows = math.prod(shape[: options.dim] + shape[options.dim + 1 :])
    time_last = all(
        size == 1 or not 0 < stride < strides[options.dim] for size, stride in zip(shape, strides, strict=True)
    )
    tiles = _tiles(
        rows, length // sequences, time_last, rows % 16 == strides[options.dim] % 16 == 0, dtype.itemsize, card
    )
    tile = tiles.parts * tiles.steps
    programs, count = max(ceil_div(rows, tiles.block), 1) * sequences, length // tile + 1
    # Splitting reads the inputs twice, so it pays only when much of the card would be idle for long.
    if tiles.programs and 3 * programs < 2 * card.processors and count > 8 * sequences:
        count = max(ceil_div(length, tile * sequences * (tiles.programs * card.processors // programs)), 2)
    if options.sequences:
        return tiles, count, packing.slot_count(sequences, length, count * tile)
    return tiles, count, max(ceil_div(length, count * tile), 1)


def slot_count(y: Tensor, options: Options) -> int:
    return _cut((y.shape, y.stride(), y.dtype), options, gpu.card(y))[2]


def _layout(sizes: list[int], layout: Any) -> Any:
    """(time stride,) and the rows as `offsets_of` reads them; either is empty where the tensor is constant."""
    if layout is None:
        return ()
    merged_sizes, (strides,) = merge_axes(sizes, [layout[1]])
    pairs = [number for pair in zip(strides[::-1], merged_sizes[::-1], strict=True) for number in pair]
    return (layout[0],) if layout[0] else (), tuple(pairs[:-1]) if any(strides) else ()


@lru_cache(maxsize=4096)
def _plan(shapes: tuple[Any, ...], options: Options, card: gpu.Card) -> tuple[gpu.Launch, gpu.Launch | None, int]:
    """The scan, the launch before it if time is split, and the size of the summaries."""
    sizes, strides = describe(shapes, options)
    leading = 3 if shapes[3] else 2 if shapes[2] else 0
    tiles, span, slots = _cut(shapes[leading], options, card)
    rows, length = math.prod(sizes), shapes[0][0][options.dim]
    # Wide loads along time need a length that the compiler knows to be a multiple of their width.
    unit = 16 if length % 16 == 0 and strides[leading][0] == 1 and not options.sequences else 1
    layouts = tuple(_layout(sizes, layout) for layout in strides)
    fixed = {
        **{"sequences": options.sequences, "units": length // unit, "span": span, "rows": rows},
        **{"LOG": options.log_decay, "BACKWARD": options.backward, "DOWN": options.reverse != options.backward},
        **{"DTYPE": gpu.DTYPES[options.dtype.to_real()], "COMPLEX": options.dtype.is_complex, "UNIT": unit},
        **{"BLOCK": tiles.block, "PARTS": tiles.parts, "STEPS": tiles.steps, "STAGES": tiles.stages},
        "num_warps": tiles.warps,
    }
    grid = (ceil_div(rows, tiles.block) * slots,)
    sums = shapes[4] is not None and sums_over_time(shapes[1][0], shapes[0][0], options.dim)
    scan = gpu.Launch(kernels.scan_kernel, grid, layouts=layouts, SUMS=sums, **fixed)
    if slots == max(options.sequences, 1):
        return scan, None, 0
    return scan, gpu.Launch(kernels.summary_kernel, grid, layouts=layouts[:2], **fixed), 2 * slots * rows


def run(tensors: Tensors, offsets: Tensor | None, options: Options) -> None:
    scan, summarise, size = _plan(geometry(tensors), options, gpu.card(tensors.source))
    arguments, summaries = [argument(tensor) for tensor in tensors], None
    if summarise is not None:
        summaries = argument(tensors.source.new_empty(size, dtype=options.dtype))
        summarise(arguments[0], arguments[1], summaries, offsets)
    scan(*arguments, summaries, offsets)
