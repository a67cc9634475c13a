"""How a call's neurons are numbered, and where each lies in a tensor of any layout."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ranvier.runtime.strides import broadcast_strides

MANY_NEURONS = 1 << 16


class Space(NamedTuple):
    """Neurons are numbered in the input's order in memory, and results are dense in that order."""

    shape: tuple[int, ...]
    time_dim: int
    steps: int
    neurons: int
    #: The non-time axes, outermost first, as positions among the non-time axes; and their sizes.
    order: tuple[int, ...]
    sizes: tuple[int, ...]
    sequence_strides: tuple[int, ...]
    state_shape: tuple[int, ...]
    state_strides: tuple[int, ...]
    #: Whether the step is so long that unrolling it far would compile slowly.
    long_step: bool

    @property
    def time_last(self) -> bool:
        return self.steps > 1 and self.sequence_strides[self.time_dim] == 1

    @property
    def checkpoints(self) -> int:
        """The first stretch starts from the initial state, so it has none."""
        return (self.steps - 1) // checkpoint_interval(self) if self.steps else 0

    def new_sequence(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(self.shape, self.sequence_strides, dtype=dtype, device=like.device)

    def new_state(self, like: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(self.state_shape, self.state_strides, dtype=dtype, device=like.device)

    def strides(self, shape: Sequence[int], strides: Sequence[int]) -> tuple[int, tuple[int, ...]]:
        """The stride in time, and along each of `sizes`, of a sequence or of a tensor with no time axis."""
        timed = len(shape) == len(self.shape)
        spread = list(broadcast_strides(shape, strides, len(self.order) + timed))
        time_stride = spread.pop(self.time_dim) if timed else 0
        return time_stride, tuple(spread[axis] for axis in self.order)

    def shared_rows(self, shapes: Sequence[Sequence[int]]) -> int:
        """How many of the outermost axes all parameters of these shapes are constant along."""
        padded = [(1,) * (len(self.order) - len(shape)) + tuple(shape) for shape in shapes]
        varying = (rank for rank, axis in enumerate(self.order) if any(shape[axis] != 1 for shape in padded))
        return next(varying, len(self.order))


def _dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = stride
        stride = stride * torch.sym_max(shape[axis], 1)
    return tuple(strides)


def describe(shape: Sequence[int], strides: Sequence[int], time_dim: int, long_step: bool = False) -> Space:
    # Axes that are repeated or of size 1 say nothing about the layout, so they stay where they are.
    telling = [axis for axis in range(len(shape)) if shape[axis] > 1 and strides[axis] > 0]
    by_stride = iter(sorted(telling, key=lambda axis: -strides[axis]))
    axes = [next(by_stride) if axis in telling else axis for axis in range(len(shape))]
    order = tuple(axis - (axis > time_dim) for axis in axes if axis != time_dim)
    state_shape = (*shape[:time_dim], *shape[time_dim + 1 :])
    return Space(
        shape=tuple(shape),
        time_dim=time_dim,
        steps=shape[time_dim],
        neurons=math.prod(state_shape),
        order=order,
        sizes=tuple(state_shape[axis] for axis in order),
        sequence_strides=_dense_strides(shape, axes),
        state_shape=state_shape,
        state_strides=_dense_strides(state_shape, order),
        long_step=long_step,
    )


describe_cached = lru_cache(maxsize=1024)(describe)


def space_of(x: Tensor, time_dim: int) -> Space:
    """A fake tensor's symbolic sizes cannot be keys of the cache."""
    return (describe_cached if type(x) is Tensor else describe)(x.shape, x.stride(), time_dim)


def checkpoint_interval(space: Space) -> int:
    """Forward keeps the state every this many steps; backward recomputes the steps between.

    It is also the number of steps that the GPU unrolls. Few steps get a shorter one only where there are enough
    neurons to make the idle steps cost something, so small calls share one kernel at every length.
    """
    if space.neurons >= MANY_NEURONS and space.steps <= 8:
        return 4 if space.steps <= 4 else 8
    if space.long_step:
        return 8
    # With time innermost, a chunk should span a whole cache line.
    return 32 if space.time_last and space.neurons >= MANY_NEURONS // 4 else 16
