"""Rules for shapes and dtypes that the scans share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import checks

NUMBERS = checks.FLOATS + checks.COMPLEX


def dtypes(x: Tensor, *others: Any) -> tuple[torch.dtype, torch.dtype]:
    """The dtype of the output, which is that of `x` made complex if any operand is, and the dtype of the state."""
    state = checks.working_dtype(x, *others)
    for operand in (x, *others):
        if isinstance(operand, Tensor) and operand.is_complex():
            return torch.promote_types(checks.working_dtype(x), torch.complex64), torch.promote_types(
                state, operand.dtype
            )
    return x.dtype, state


def broadcast(shape: Sequence[int], name: str, own: Sequence[int]) -> tuple[int, ...]:
    """Widen `shape` by the shape of the operand `name`, which has as many axes."""
    sizes = []
    for size, other in zip(shape, own, strict=True):
        if other != 1 and size != 1 and other != size:
            raise ValueError(f"{name} must broadcast against shape {tuple(shape)}, got {tuple(own)}")
        sizes.append(other if size == 1 else size)
    return tuple(sizes)


def initial_state(h0: Tensor | None, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`h0` as the reference takes it."""
    return torch.zeros(shape, dtype=dtype, device=device) if h0 is None else h0.to(dtype).expand(shape)


def resolved(*tensors: Tensor | None) -> Sequence[Tensor | None]:
    """Kernels read memory, so they would miss a lazy conjugation or negation."""
    if torch.compiler.is_compiling():
        return tensors  # the dispatcher resolves them
    return [x.resolve_conj().resolve_neg() if x is not None and (x.is_conj() or x.is_neg()) else x for x in tensors]


def check_indices(indices: Tensor, pool: int) -> None:
    """Require distinct rows of a pool of states, or negative numbers. This waits for the device."""
    rows = [row for row in indices.tolist() if row >= 0]
    if rows and max(rows) >= pool:
        raise ValueError(f"state_batch_indices must be below the {pool} rows of state, got {max(rows)}")
    if len(set(rows)) < len(rows):
        raise ValueError("state_batch_indices must not name a row twice")


def strided(tensor: Tensor | None) -> Any:
    """A tensor as kernels take it: with its strides."""
    return None if tensor is None else (tensor, tensor.stride())
