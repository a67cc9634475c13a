"""Sorts the elements of a call into rows, each of which shares one mixture."""

import math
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


class Layout(NamedTuple):
    """The axes (batch, channel, the rest) in `order`, with those that the mixture varies along first.

    In that order and with `sizes`, element `e` of row `r` has the flat index `r * elements + e`.
    """

    order: tuple[int, ...]
    sizes: tuple[int, ...]
    row_shape: tuple[int, int]  # the batch and channel sizes, or 1 where the mixture is the same throughout
    rows: int
    elements: int
    components: int
    shared: bool  # one width for all components
    width_per_element: bool

    @property
    def slots(self) -> int:
        """The length of a packed mixture."""
        return HEADER + (2 if self.shared else 3) * self.components

    def strides(self, tensor: Tensor) -> tuple[int, ...]:
        """Those of a tensor shaped like `x`, which `flattenable` has passed."""
        return _ordered_strides(tensor.shape, tensor.stride(), self.order)

    def width_strides(self, widths: Tensor) -> tuple[int, ...]:
        batch, channel, _ = parameter_strides(widths)
        return tuple((batch, channel, 0)[axis] for axis in self.order)

    def table_cells(self, dtype: torch.dtype) -> int:
        """How many cells a row's table has, or 0 where summing directly is as quick or a table too coarse."""
        pays = self.components >= _TABLE_COMPONENTS and self.elements >= _TABLE_ELEMENTS
        if not pays or self.width_per_element or dtype == torch.float64:
            return 0
        return min(_MOST_CELLS, self.elements // 8192 * 256)

    def parts(self, tiles: int, useful: int) -> int:
        """Among how many programs to share a row's tiles, each with its own sums, which must stay small."""
        affordable = max(self.elements // 8, _FREE_SUMS // self.rows) // self.components
        most = max(1, min(useful, tiles, affordable))
        return ceil_div(tiles, ceil_div(tiles, most))

    def sums(self, like: Tensor, parts: int, kinds: int, for_width: bool, across: bool) -> tuple[Tensor, Tensor]:
        """Room for the components' gradients as (part, batch, channel, kind, component), and for a shared width's.

        `across` puts the rows innermost. The width's is (part, batch, channel, 1), or every element's in `order`.
        """
        if across:
            sums = like.new_empty(parts, kinds, self.components, *self.row_shape).permute(0, 3, 4, 1, 2)
        else:
            sums = like.new_empty(parts, *self.row_shape, kinds, self.components)
        shape = self.sizes if self.width_per_element else (parts, *self.row_shape, 1)
        return sums, like.new_empty(shape if for_width else 0)


def arrange(x: Tensor, weights: Tensor, means: Tensor, widths: Tensor) -> Layout:
    return _arrange(x.shape, weights.shape, means.shape, widths.shape)


@lru_cache(1024)
def _arrange(shape: torch.Size, *parameters: torch.Size) -> Layout:
    sizes = (shape[0], shape[1], math.prod(shape[2:]))
    weights, means, widths = ((1,) * (3 - len(own)) + tuple(own) for own in parameters)
    shared = widths[2] == 1
    varies = [weights[axis] > 1 or means[axis] > 1 or (widths[axis] > 1 and not shared) for axis in (0, 1)]
    for axis in (1, 0):
        left = math.prod(size for other, size in enumerate(sizes) if other == 2 or not (other == axis or varies[other]))
        varies[axis] |= widths[axis] > 1 and left >= _ROW_FOR_A_WIDTH
    row_axes = [axis for axis in (0, 1) if varies[axis]]
    order = (*row_axes, *sorted((axis for axis in range(3) if axis not in row_axes), key=lambda axis: sizes[axis] > 1))
    rows = math.prod(sizes[axis] for axis in row_axes)
    return Layout(
        order,
        tuple(sizes[axis] for axis in order),
        (sizes[0] if varies[0] else 1, sizes[1] if varies[1] else 1),
        rows,
        math.prod(sizes) // rows,
        max(weights[2], means[2], widths[2]),
        shared,
        any(widths[axis] > 1 and not varies[axis] for axis in (0, 1)),
    )


def parameter_strides(parameter: Tensor) -> tuple[int, ...]:
    return _parameter_strides(parameter.shape, parameter.stride())


_parameter_strides = lru_cache(1024)(lambda shape, strides: broadcast_strides(shape, strides, 3))


@lru_cache(1024)
def _ordered_strides(shape: torch.Size, strides: tuple[int, ...], order: tuple[int, ...]) -> tuple[int, ...]:
    """Empty if the axes after the channel's are not evenly spaced as one."""
    _, (rest,) = merge_axes(shape[2:], [strides[2:]])
    return tuple((*strides[:2], *rest)[axis] for axis in order) if len(rest) == 1 else ()


def flattenable(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if it cannot be walked as (batch, channel, the rest). Broadcast axes stay so."""
    if _ordered_strides(tensor.shape, tensor.stride(), (0,)):
        return tensor
    distinct = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride()[:2])]
    return distinct.contiguous().expand_as(tensor)
