"""What the element-wise scan's launchers are given, on either device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ranvier.runtime.strides import broadcast_strides


class Tensors(NamedTuple):
    """One pass over time, forward or backward. The first five have a time axis, and the others are states.

    Forward, `source` is x, `target` is y, and `entering` and `leaving` are the first and last state. Backward, they
    are the gradients of y, x, the last state and the first; `da` is then found from `y` and `h0`.
    """

    source: Tensor
    a: Tensor
    target: Tensor | None
    y: Tensor | None
    da: Tensor | None
    entering: Tensor | None
    leaving: Tensor | None
    h0: Tensor | None


class Options(NamedTuple):
    """`dtype` is the state's. `sequences` is 0 unless they are packed."""

    dim: int
    log_decay: bool
    reverse: bool
    backward: bool
    dtype: torch.dtype
    sequences: int


def geometry(tensors: Tensors) -> tuple[Any, ...]:
    """All that a launch plan depends on, as a key."""
    return tuple([None if x is None else (x.shape, x.stride(), x.dtype) for x in tensors])


def describe(shapes: tuple[Any, ...], options: Options) -> tuple[list[int], list[Any]]:
    """The sizes of the axes other than time, outermost first, and each tensor's (time stride, other strides).

    For a state, the stride from one packed sequence to the next stands in for that of time.
    """
    shape, dim, packed = shapes[0][0], options.dim, options.sequences > 0
    layouts: list[Any] = []
    for position, given in enumerate(shapes):
        if given is None:
            layouts.append(None)
        elif position < 5:
            strides = broadcast_strides(given[0], given[1], len(shape))
            layouts.append((strides[dim], strides[:dim] + strides[dim + 1 :]))
        else:
            strides = broadcast_strides(given[0], given[1], len(shape) - 1 + (packed and dim == 0))
            layouts.append((strides[0], (0,) * (dim > 0) + strides[1:]) if packed else (0, strides))
    sizes, leading = shape[:dim] + shape[dim + 1 :], (layouts[2] or layouts[3] or layouts[0])[1]
    order = sorted(range(len(sizes)), key=lambda axis: -leading[axis])
    reordered = [layout and (layout[0], [layout[1][axis] for axis in order]) for layout in layouts]
    return [sizes[axis] for axis in order], reordered


def sums_over_time(a_shape: Any, shape: Any, dim: int) -> bool:
    """Whether the gate is constant in time, so that the kernels add up its gradient."""
    axis = dim - (len(shape) - len(a_shape))
    return (axis < 0 or a_shape[axis] == 1) and shape[dim] != 1


def new_sums(source: Tensor, a: Tensor, options: Options, count: int) -> Tensor:
    """Room for `count` sums over time of the gate's gradient."""
    shape = (*source.shape[: options.dim], count, *source.shape[options.dim + 1 :])
    return source.new_empty(shape, dtype=options.dtype if a.is_complex() else options.dtype.to_real())
