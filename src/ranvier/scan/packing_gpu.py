"""Reads the offsets of packed sequences on the GPU, with no help from the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ranvier.runtime import gpu


@triton.jit(do_not_specialize=["stride", "sequences", "length"], do_not_specialize_on_alignment=["given"])
def _offsets_kernel(given, safe, stride, sequences, length, BLOCK: tl.constexpr):
    faults = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, sequences, BLOCK):
        index = first + tl.arange(0, BLOCK).to(tl.int64)
        inside = index < sequences
        start, stop = tl.load(given + index * stride, inside), tl.load(given + (index + 1) * stride, inside)
        wrong = (stop < start) | ((index == 0) & (start != 0)) | ((index == sequences - 1) & (stop != length))
        faults |= (wrong & inside).to(tl.int32)
    malformed = tl.max(faults)
    for first in range(0, sequences + 1, BLOCK):
        index = first + tl.arange(0, BLOCK).to(tl.int64)
        offset = tl.load(given + index * stride, index <= sequences)
        tl.store(safe + index, tl.where(malformed > 0, tl.where(index > 0, length, 0), offset), index <= sequences)
    tl.store(safe + sequences + 1, malformed)


def safe_offsets(cu_seqlens: Tensor, length: int) -> Tensor:
    """See `packing.safe_offsets`."""
    sequences = cu_seqlens.shape[0] - 1
    safe = cu_seqlens.new_empty(sequences + 2, dtype=torch.int64)
    gpu.launch(_offsets_kernel, (1,), cu_seqlens, safe, cu_seqlens.stride(0), sequences, length, BLOCK=256)
    return safe


@triton.jit
def owner_of_slot(offsets, sequences, slot, span):
    """The sequence that owns a slot (see `packing.slot_count`), by bisection. The piece may lie past its end."""
    low = slot * 0
    high = low + sequences
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(offsets + middle) // span + middle <= slot
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low


@triton.jit
def poison(offsets, sequences, state):
    """`state`, or NaN if the offsets were malformed. `offsets` may be None."""
    if offsets is not None:
        state = tl.where(tl.load(offsets + sequences + 1) != 0, float("nan"), state)
    return state


@triton.jit
def extent(offsets, sequence, length, span):
    """A sequence's batch row, first step, end and first slot (see `packing.piece_count`). `offsets` may be None."""
    if offsets is None:
        return sequence, 0, length, sequence * tl.cdiv(length, span)
    else:
        start = tl.load(offsets + sequence)
        return sequence * 0, start, tl.load(offsets + sequence + 1), start // span + sequence


@triton.jit
def sequence_of(offsets, sequences, slot, length, span):
    """As `owner_of_slot`, but `offsets` may be None."""
    if offsets is None:
        return slot // tl.cdiv(length, span)
    else:
        return owner_of_slot(offsets, sequences, slot, span)
