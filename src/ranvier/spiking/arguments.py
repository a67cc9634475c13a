"""Checks of the arguments that the spiking functions share."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import checks

Parameter = Tensor | float


def sequence(name: str, x: Tensor, time_dim: int) -> tuple[int, tuple[int, ...]]:
    """Returns `time_dim` counted from the front, and the shape of one step."""
    checks.tensor(name, x)
    time_dim = checks.axis("time_dim", time_dim, x.ndim)
    return time_dim, (*x.shape[:time_dim], *x.shape[time_dim + 1 :])


def count(name: str, value: Any) -> None:
    if not isinstance(value, int):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if value < 0:
        raise ValueError(f"{name} must not be negative, got {value}")


def operand(name: str, value: Any, x: Tensor, shape: Sequence[int]) -> Parameter:
    if type(value) is float:
        return value
    if isinstance(value, Tensor):
        checks.tensor(name, value, device=x.device)
        checks.broadcasts_to(name, value, shape)
        return value
    if not isinstance(value, int | Real):
        raise TypeError(f"{name} must be a number or a tensor, got {type(value).__name__}")
    return float(value)


def lengths(lengths: Tensor, x: Tensor, shape: Sequence[int], steps: int) -> Tensor:
    checks.tensor("lengths", lengths, dtypes=checks.INTEGERS, shape=shape[:1])
    # Reading a GPU tensor would stall; there the kernels clamp.
    if lengths.is_cpu and not torch.compiler.is_compiling() and ((lengths < 0) | (lengths.long() > steps)).any():
        raise ValueError(f"lengths must be from 0 to {steps}, got {lengths.min()} to {lengths.max()}")
    return lengths.to(x.device, non_blocking=not x.is_cpu).reshape(*shape[:1], *[1] * (len(shape) - 1))


def firing(threshold: Any, max_spikes: int | None, surrogate: Any) -> None:
    if max_spikes is not None:
        count("max_spikes", max_spikes)
    if max_spikes != 1 and isinstance(threshold, int | float) and threshold <= 0:
        raise ValueError(f"threshold must be positive when max_spikes is not 1, got {threshold}")
    if not callable(surrogate):
        raise TypeError(f"surrogate must be callable, such as surrogates.atan(), got {type(surrogate).__name__}")
