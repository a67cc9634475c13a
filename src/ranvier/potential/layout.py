"""Sorts the elements of a call into rows, each of which shares one mixture."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ranvier.potential.mixture import HEADER
from ranvier.runtime.strides import broadcast_strides, ceil_div, merge_axes

#: A sample's own width makes rows of its own from this many elements on; below, it goes with each element.
_ROW_FOR_A_WIDTH = 256
_FREE_SUMS = 1 << 17  # partial sums that any call may have; a larger call's are held to an eighth of its elements
_TABLE_COMPONENTS, _TABLE_ELEMENTS, _MOST_CELLS = 12, 1 << 14, 4096

Triple = tuple[int, ...]


class Wanted(NamedTuple):
    """Which gradients a backward pass computes."""

    x: bool
    weights: bool
    means: bool
    widths: bool


@dataclass(frozen=True, eq=False)
class Layout:
    """The axes (batch, channel, the rest) in `order`, with those that the mixture varies along first.

    In that order and with `sizes`, element `e` of row `r` has the flat index `r * elements + e`. Layouts are cached,
    and so serve as the keys of launch plans.
    """

    order: Triple
    sizes: Triple
    row_shape: tuple[int, int]  # the batch and channel sizes, or 1 where the mixture is the same throughout
    rows: int
    elements: int
    components: int
    shared: bool  # one width for all components
    width_per_element: bool
    parameter_strides: tuple[Triple, ...]  # of the weights, means and widths, along (batch, channel, component)
    parameter_shapes: tuple[Sequence[int], ...]
    x_strides: Triple
    out_strides: Triple  # of the results and the gradient of x
    dtype: torch.dtype  # of the arithmetic

    @property
    def slots(self) -> int:
        """The length of a packed mixture."""
        return HEADER + (2 if self.shared else 3) * self.components

    @property
    def width_strides(self) -> Triple:
        return tuple((*self.parameter_strides[2][:2], 0)[axis] for axis in self.order)

    @property
    def largest_weight_gradient(self) -> float:
        """Where a row's saturates: at a size that the rows which share their weights can still add up."""
        return torch.finfo(self.dtype).max / (2 * self.rows)

    def strides(self, tensor: Tensor | None) -> Triple | None:
        """Those of a tensor shaped like `x`, which `flattenable` has passed."""
        return None if tensor is None else _ordered_strides(tensor.shape, tensor.stride(), self.order)

    def table_cells(self) -> int:
        """How many cells a row's table has, or 0 where summing directly is as quick or a table too coarse."""
        pays = self.components >= _TABLE_COMPONENTS and self.elements >= _TABLE_ELEMENTS
        if not pays or self.width_per_element or self.dtype == torch.float64:
            return 0
        return min(_MOST_CELLS, self.elements // 8192 * 256)

    def parts(self, tiles: int, useful: int) -> int:
        """Among how many programs to share a row's tiles, each with its own sums, which must stay small."""
        affordable = max(self.elements // 8, _FREE_SUMS // self.rows) // self.components
        return ceil_div(tiles, ceil_div(tiles, max(1, min(useful, tiles, affordable))))

    def per_component(self, wanted: Wanted) -> tuple[bool, bool, bool]:
        """Whether the weights, the means and the widths get a gradient for each component."""
        return wanted.weights, wanted.means, wanted.widths and not self.shared

    def sum_counts(self, wanted: Wanted) -> tuple[int, int, int]:
        """How many of a row's sums belong to each of those three gradients, in that order."""
        widths = self.components if not self.shared else 0 if self.width_per_element else 1
        return wanted.weights * self.components, wanted.means * self.components, wanted.widths * widths


def arrange(x: Tensor, weights: Tensor, means: Tensor, widths: Tensor) -> Layout:
    """For an `x` that `flattenable` has passed. 1-D `widths` are per channel."""
    shapes, strides = (weights.shape, means.shape, widths.shape), (weights.stride(), means.stride(), widths.stride())
    return _arrange(x.shape, x.stride(), shapes, strides, (x.dtype, weights.dtype, means.dtype, widths.dtype))


def channels_last(strides: Sequence[int]) -> bool:
    """Whether the results for an `x` with these strides are laid out with channels last."""
    return len(strides) == 4 and strides[1] == 1 and strides[3] > 1


@lru_cache(1024)
def _arrange(
    shape: torch.Size,
    x_strides: Triple,
    given_shapes: tuple[Sequence[int], ...],
    strides: tuple[Triple, ...],
    dtypes: Sequence[torch.dtype],
) -> Layout:
    shapes = given_shapes
    if len(shapes[2]) == 1:
        shapes, strides = (*shapes[:2], (*shapes[2], 1)), (*strides[:2], (*strides[2], 0))
    sizes = (shape[0], shape[1], math.prod(shape[2:]))
    weights, means, widths = ((1,) * (3 - len(own)) + tuple(own) for own in shapes)
    shared = widths[2] == 1
    varies = [weights[axis] > 1 or means[axis] > 1 or (widths[axis] > 1 and not shared) for axis in (0, 1)]
    for axis in (1, 0):
        left = math.prod(size for other, size in enumerate(sizes) if other == 2 or not (other == axis or varies[other]))
        varies[axis] |= widths[axis] > 1 and left >= _ROW_FOR_A_WIDTH
    row_axes = [axis for axis in (0, 1) if varies[axis]]
    order = (*row_axes, *sorted((axis for axis in range(3) if axis not in row_axes), key=lambda axis: sizes[axis] > 1))
    rows = math.prod(sizes[axis] for axis in row_axes)
    dense = (sizes[1] * sizes[2], *((1, sizes[1]) if channels_last(x_strides) else (sizes[2], 1)))
    return Layout(
        order,
        tuple(sizes[axis] for axis in order),
        (sizes[0] if varies[0] else 1, sizes[1] if varies[1] else 1),
        rows,
        math.prod(sizes) // rows,
        max(weights[2], means[2], widths[2]),
        shared,
        any(widths[axis] > 1 and not varies[axis] for axis in (0, 1)),
        tuple(broadcast_strides(*own, 3) for own in zip(shapes, strides, strict=True)),
        given_shapes,
        _ordered_strides(shape, x_strides, order),
        tuple(dense[axis] for axis in order),
        torch.float64 if torch.float64 in dtypes else torch.float32,
    )


@lru_cache(1024)
def _ordered_strides(shape: torch.Size, strides: tuple[int, ...], order: Triple) -> Triple:
    """Empty if the axes after the channel's are not evenly spaced as one."""
    _, (rest,) = merge_axes(shape[2:], [strides[2:]])
    return tuple((*strides[:2], *rest)[axis] for axis in order) if len(rest) == 1 else ()


def flattenable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if it cannot be walked as (batch, channel, the rest). Broadcast axes stay so."""
    if tensor.is_contiguous() or _ordered_strides(tensor.shape, tensor.stride(), (0,)):
        return tensor
    distinct = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride()[:2])]
    order = torch.channels_last if channels_last(tensor.stride()) else torch.contiguous_format
    return distinct.clone(memory_format=order).expand_as(tensor)
