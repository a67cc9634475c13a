"""Argument checks. They read metadata only, so they never wait for the device."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
COMPLEX = (torch.complex64, torch.complex128)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def tensor(
    name: str,
    value: Any,
    *,
    dtypes: Collection[torch.dtype] = FLOATS,
    device: torch.device | None = None,
    ndim: int | None = None,
    shape: Sequence[int] | None = None,
) -> None:
    """Require a dense tensor of one of `dtypes` and, where given, of that device, rank and shape."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have one of the dtypes {', '.join(map(str, dtypes))}, got {value.dtype}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {value.layout}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device} with the other arguments, got {value.device}")
    if ndim is not None and value.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} axes, got shape {tuple(value.shape)}")
    if shape is not None and value.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(value.shape)}")


def broadcasts_to(name: str, value: Tensor, shape: Sequence[int]) -> None:
    """Require that `value.expand(shape)` would work."""
    shape_broadcasts_to(name, value.shape, shape)


def shape_broadcasts_to(name: str, own: Sequence[int], shape: Sequence[int]) -> None:
    """The same for a shape alone, so that a caller can cache its checks."""
    extra = len(shape) - len(own)
    fits = extra >= 0
    for axis in range(len(own) if fits else 0):
        fits = fits and (own[axis] == 1 or own[axis] == shape[extra + axis])
    if not fits:
        raise ValueError(f"{name} must broadcast to shape {tuple(shape)}, got {tuple(own)}")


def axis(name: str, value: Any, ndim: int) -> int:
    """Return `value` as an axis in [0, ndim)."""
    if not isinstance(value, int):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if not -ndim <= value < ndim:
        raise ValueError(f"{name} must be an axis of a tensor with {ndim} axes, got {value}")
    return value % ndim


def one_of(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, got {value!r}")


def working_dtype(*values: Any) -> torch.dtype:
    """The real dtype of state and sums: float64 if any tensor among `values` is double, else float32."""
    for value in values:
        if isinstance(value, Tensor) and value.dtype in (torch.float64, torch.complex128):
            return torch.float64
    return torch.float32
