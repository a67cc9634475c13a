"""What Mamba-1's launchers are given, on either device."""

from typing import NamedTuple

import torch
from torch import Tensor

CPU_SPAN, SHORT_SPAN, LONG_SPAN = 32, 64, 256


class Problem(NamedTuple):
    """Checked arguments. B and C are (b, G, n, l), `offsets` is from `packing.safe_offsets`, `dtype` is the state's.

    Time is cut into pieces of `span` steps, each of which has one of `slots` checkpoints.
    """

    u: Tensor
    delta: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor | None
    z: Tensor | None
    bias: Tensor | None
    offsets: Tensor | None
    softplus: bool
    reverse: bool
    dtype: torch.dtype
    sequences: int
    span: int
    slots: int


class Gradients(NamedTuple):
    """Tensors to fill, or None. Those of A, D and the bias have a leading axis over sequences; `h0` is always there."""

    u: Tensor | None
    delta: Tensor | None
    A: Tensor | None
    B: Tensor | None
    C: Tensor | None
    D: Tensor | None
    z: Tensor | None
    bias: Tensor | None
    h0: Tensor


def checkpoint_span(backend: str, length: int, sequences: int) -> int:
    """The steps between checkpoints, when `length` steps hold `sequences` sequences."""
    if backend == "numba":
        return CPU_SPAN
    return SHORT_SPAN if length <= 2 * SHORT_SPAN * sequences else LONG_SPAN
