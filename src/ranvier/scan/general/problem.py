"""What the five-axis scan's launchers are given, on either device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ranvier.runtime.strides import broadcast_strides, next_power_of_two


class Operands(NamedTuple):
    """Tensors of five axes that broadcast, or their gradients. With `dt`, the log of the gate is `dt * A`.

    A gradient has the operand's size along time, and along d and n where the operand varies. Along those two it
    otherwise has a partial sum for each block. It has every head and every row of the batch, or with one step, every
    sequence.
    """

    x: Any
    A: Any
    B: Any
    C: Any
    dt: Any


class Problem(NamedTuple):
    """`shape` is (b, l, h, d, n) and `dtype` is the state's. A checkpoint is kept each `span` steps, in `slots`."""

    shape: tuple[int, ...]
    sequences: int
    log_decay: bool
    reverse: bool
    dtype: torch.dtype
    span: int
    slots: int
    channel_block: int
    state_block: int


def blocking(backend: str, channels: int, states: int, dtype: torch.dtype) -> tuple[int, int, int]:
    """The steps between checkpoints, and how many channels and states a task takes."""
    if backend == "numba":
        return 16, max(1, min(64, 1024 // max(states, 1))), max(states, 1)
    area = (256 if states <= 16 else 512) // (dtype.itemsize // 4)
    # Square blocks leave the fewest partial sums.
    state_block = min(next_power_of_two(states), max(32, area // next_power_of_two(channels)))
    channel_block = max(min(area // state_block, next_power_of_two(channels)), 32 // state_block)
    return 8, channel_block, state_block


def layout(tensor: Tensor | None, heads: int) -> tuple[int, ...]:
    """A tensor's five strides, 0 where it is broadcast, and the number of heads that read each of its groups."""
    if tensor is None:
        return (0,) * 5 + (1,)
    groups = tensor.shape[2]
    return *broadcast_strides(tensor.shape, tensor.stride(), 5), heads // groups if groups > 1 else 1
