"""Launches the Numba kernels."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ranvier.potential import mixture
from ranvier.potential.cpu import kernels
from ranvier.potential.layout import Layout, Wanted
from ranvier.potential.table import CELL
from ranvier.runtime import cpu
from ranvier.runtime.strides import ceil_div

SHORT_ROW = 8  # rows with fewer elements are vectorised across
SUMMING_LANES = 2 * cpu.LANES  # two vectors at once hide the latency of exp2's polynomial
TASK_TILES = 64


def _by_row(layout: Layout, like: Tensor, parts: int, slots: int) -> Tensor:
    """Room for (part, batch, channel, slot), laid out as the kernels read it."""
    if _is_across(layout):
        return like.new_empty(parts, slots, *layout.row_shape).permute(0, 2, 3, 1)
    return like.new_empty(parts, *layout.row_shape, slots)


def pack(layout: Layout, parameters: Sequence[Tensor]) -> Tensor:
    """Each row's mixture, as `mixture` describes it."""
    packed = parameters[0].new_empty(layout.rows * layout.slots, dtype=layout.dtype)
    steps = (1, layout.rows) if _is_across(layout) else (layout.slots, 1)
    operands = list(zip(parameters, layout.parameter_strides, strict=True))
    cpu.launch(
        kernels.pack_kernel, layout.rows, packed, steps, operands, layout.row_shape[1], layout.components,
        dtype=layout.dtype, parallel=packed.numel() >= cpu.PARALLEL_WORK, SHARED=layout.shared,
    )  # fmt: skip
    return packed


@lru_cache(1024)
def _is_across(layout: Layout) -> bool:
    """Whether vectors run across rows: for short rows, and for those that would leave many more lanes idle."""
    filled = [size / (ceil_div(size, SUMMING_LANES) * SUMMING_LANES) for size in (layout.rows, layout.elements)]
    return layout.elements < SHORT_ROW or (filled[0] > 1.2 * filled[1] and layout.elements < 4 * SUMMING_LANES)


def _work(layout: Layout, lanes: int) -> tuple[int, int, int]:
    """The groups of rows, the tasks in each and its tiles. Threads play no part, so sums keep their order."""
    if _is_across(layout):
        return ceil_div(layout.rows, lanes), 1, layout.elements
    tiles = ceil_div(layout.elements, lanes)
    return layout.rows, layout.parts(tiles, ceil_div(tiles, TASK_TILES)), tiles


@lru_cache(1024)
def options(layout: Layout, wanted: tuple[bool, ...] = ()) -> dict[str, Any]:
    """The keywords of `cpu.launch` for a kernel that sums over this layout's mixtures."""
    return {
        "dtype": layout.dtype,
        "parallel": layout.rows * layout.elements * layout.components >= 4 * cpu.PARALLEL_WORK,
        "fetch": kernels.fetch,
        "anywhere": kernels.anywhere,
        "deposit": kernels.deposit,
        "power_of_two": kernels.power_of_two if layout.dtype == torch.float32 else mixture.power_of_two,
        "ACROSS": _is_across(layout),
        **mixture.constants(layout.shared, layout.dtype, wanted),
    }


def tabulate(layout: Layout, packed: Tensor, cells: int) -> Tensor:
    """Each row's table, (row, cell, `CELL`)."""
    # A vector that is loaded at the last cell reaches one cell further.
    cubics = packed.new_empty(layout.rows * cells + 1, CELL)[:-1].view(layout.rows, cells, CELL)
    tasks = layout.rows * cells // cpu.LANES
    sizes = layout.slots, layout.components, cells
    cpu.launch(kernels.table_kernel, tasks, cubics, packed, *sizes, **options(layout))
    return cubics


def forward(
    layout: Layout, x: Tensor, parameters: Sequence[Tensor], outputs: Sequence[Tensor], wanted: Sequence[bool]
) -> None:
    """Fill the potential and the activation, where wanted."""
    packed, cells = pack(layout, parameters), layout.table_cells()
    lanes = cpu.LANES if cells else SUMMING_LANES
    work, cubics = _work(layout, lanes), tabulate(layout, packed, cells) if cells else packed
    cpu.launch(
        kernels.forward_kernel, work[0] * work[1], (x, layout.x_strides), (parameters[2], layout.width_strides),
        packed, cubics, [(output, layout.out_strides) for output in outputs], wanted,
        (layout.rows, layout.elements, *layout.sizes[1:]), layout.slots, layout.components, cells, work,
        cpu.Scratch(lanes, layout.dtype), lanes=lanes, TABLE=cells > 0, **options(layout),
    )  # fmt: skip


def backward(
    layout: Layout,
    x: Tensor,
    parameters: Sequence[Tensor],
    incoming: Sequence[Tensor | None],
    gradients: Sequence[Tensor | None],
    wanted: Wanted,
) -> None:
    """Fill the wanted gradients: that of `x`, then each row's of its parameters."""
    work, counts, each = _work(layout, SUMMING_LANES), layout.sum_counts(wanted), layout.per_component(wanted)
    packed, (grad_x, grad_weights, _, grad_widths) = pack(layout, parameters), gradients
    sums = _by_row(layout, packed, work[1], sum(counts))
    widths = wanted.widths and layout.width_per_element, layout.shared and counts[2] > 0
    cpu.launch(
        kernels.backward_kernel, work[0] * work[1], (x, layout.x_strides), (parameters[2], layout.width_strides),
        packed, [(x if tensor is None else tensor, layout.strides(tensor) or (0, 0, 0)) for tensor in incoming],
        (x if grad_x is None else grad_x, layout.out_strides), packed if grad_widths is None else grad_widths, sums,
        (incoming[0] is not None, incoming[1] is not None, wanted.x, *widths),
        (layout.rows, layout.elements, *layout.sizes[1:]), layout.slots, layout.components, sum(counts), work,
        cpu.Scratch(SUMMING_LANES, layout.dtype), cpu.Scratch(sum(counts) * SUMMING_LANES, layout.dtype),
        lanes=SUMMING_LANES, FOR_COMPONENTS=any(each), **options(layout, each),
    )  # fmt: skip
    for gradient, parts in zip(gradients[1:], sums.split_with_sizes(counts, -1), strict=True):
        if gradient is not None and parts.numel():
            torch.sum(parts, 0, out=gradient.view(parts.shape[1:]))
    if grad_weights is not None:
        grad_weights.mul_(1 / mixture.SHRINK).clamp_(-layout.largest_weight_gradient, layout.largest_weight_gradient)
