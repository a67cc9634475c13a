"""Packed sequences: one batch row that holds several sequences end to end, cut at `cu_seqlens`."""

from itertools import pairwise

import torch
from torch import Tensor

from ranvier.runtime import checks

_OFFSET_TYPES = (torch.int32, torch.int64)


def count_sequences(cu_seqlens: Tensor | None, batch: int, device: torch.device) -> int:
    """Check what can be checked without reading the offsets, and return the leading size of the states."""
    if cu_seqlens is None:
        return batch
    checks.tensor("cu_seqlens", cu_seqlens, dtypes=_OFFSET_TYPES, device=device, ndim=1)
    if cu_seqlens.shape[0] < 2:
        raise ValueError(f"cu_seqlens must hold at least two offsets, got {cu_seqlens.shape[0]}")
    if batch != 1:
        raise ValueError(f"cu_seqlens needs a batch of 1, with the sequences end to end; got a batch of {batch}")
    return cu_seqlens.shape[0] - 1


def read_offsets(cu_seqlens: Tensor, length: int) -> list[int]:
    """The offsets on the host, checked. This waits for the device."""
    if cu_seqlens.is_meta:
        return [0] * (len(cu_seqlens) - 1) + [length]
    offsets = cu_seqlens.tolist()
    if offsets[0] != 0 or offsets[-1] != length:
        raise ValueError(f"cu_seqlens must run from 0 to the length {length}, got {offsets[0]} to {offsets[-1]}")
    for start, stop in pairwise(offsets):
        if stop < start:
            raise ValueError(f"cu_seqlens must not decrease, got {stop} after {start}")
    return offsets


def safe_offsets(cu_seqlens: Tensor, length: int, backend: str) -> Tensor:
    """For launchers: N + 1 contiguous int64 offsets that are safe to index with, then a flag.

    Malformed offsets raise on the CPU. On a GPU, where raising would mean waiting, they are replaced by one sequence
    that covers everything and the flag is 1: kernels must then start from a state of NaN, in both directions.
    """
    if backend == "numba":
        return torch.tensor([*read_offsets(cu_seqlens, length), 0], dtype=torch.int64, device=cu_seqlens.device)
    from ranvier.scan import packing_gpu

    return packing_gpu.safe_offsets(cu_seqlens, length)


def slot_count(sequences: int, length: int, span: int) -> int:
    """How many slots hold all pieces of `span` steps of the packed sequences.

    Piece j of sequence i has slot `offsets[i] // span + i + j`, which needs no table. Some slots stay unused.
    """
    return length // span + sequences


def piece_count(batch: int, cu_seqlens: Tensor | None, length: int, span: int) -> int:
    """The slots for all pieces of `span` steps. Unpacked, piece j of row i has slot `i * ceil(length / span) + j`."""
    if cu_seqlens is None:
        return batch * ((length + span - 1) // span)
    return slot_count(cu_seqlens.shape[0] - 1, length, span)
