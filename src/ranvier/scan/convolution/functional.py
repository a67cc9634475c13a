"""The causal convolution's arguments, and its history from earlier calls."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ranvier.runtime import backends, checks
from ranvier.runtime.sharding import shardable
from ranvier.scan import packing, sharding
from ranvier.scan.convolution import ops, reference

WIDEST = 32


@shardable(sharding.causal_conv1d)
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    *,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
) -> Any:
    """`y[t] = activation(bias + sum over j of weight[:, -1 - j] * x[t - j])`, as causal-conv1d's `causal_conv1d_fn`.

    Args:
        x: (batch, channels, length), with any strides: pass `x.mT` for channels-last data, which is the fastest.
        weight: (channels, width), with a width from 1 to 32.
        bias: (channels,).
        seq_idx: (batch, length) integers. No step sees past a change in them.
        initial_states: (sequences, channels, width - 1), the inputs before the first step. None is zeros.
        return_final_states: Also return the last `width - 1` inputs of each sequence.
        activation: None, or "silu" (also spelt "swish").
        cu_seqlens: In place of `seq_idx`, packs sequences into a batch of 1: their offsets, from 0 to the length.

    Returns:
        `y`, shaped and typed as `x`, and the final states if asked.
    """
    checks.tensor("x", x, ndim=3)
    device = x.device
    batch, channels, length = x.shape
    checks.tensor("weight", weight, device=device, ndim=2)
    if weight.shape[0] != channels or not 1 <= weight.shape[1] <= WIDEST:
        raise ValueError(f"weight must have shape ({channels}, a width from 1 to {WIDEST}), got {tuple(weight.shape)}")
    if bias is not None:
        checks.tensor("bias", bias, device=device, shape=(channels,))
    checks.one_of("activation", activation, (None, "silu", "swish"))
    if seq_idx is not None:
        checks.tensor("seq_idx", seq_idx, dtypes=checks.INTEGERS, device=device, shape=(batch, length))
        if cu_seqlens is not None:
            raise ValueError("pass seq_idx or cu_seqlens, not both")
    sequences, memory = packing.count_sequences(cu_seqlens, batch, device), weight.shape[1] - 1
    x, own_steps = x.mT, None
    if initial_states is not None:
        checks.tensor("initial_states", initial_states, device=device, shape=(sequences, channels, memory))
        x, seq_idx, cu_seqlens, own_steps = _prepend(initial_states.mT.to(x.dtype), x, seq_idx, cu_seqlens)

    backend = backends.choose(x)
    if backend == "reference":
        y = reference.convolve(x, weight, bias, seq_idx, cu_seqlens, activation is not None)
    else:
        y = ops.run(x, weight, bias, seq_idx, cu_seqlens, activation is not None, backend)
    y = (y if own_steps is None else y[:, own_steps]).mT
    return (y, _last_steps(x, memory, seq_idx, cu_seqlens).mT) if return_final_states else y


def _prepend(history: Tensor, x: Tensor, labels: Tensor | None, cu_seqlens: Tensor | None) -> tuple[Any, ...]:
    """Put each sequence's history before it. Returns the new input, labels and offsets, and where the old steps are."""
    sequences, memory, _ = history.shape
    length = x.shape[1]
    if cu_seqlens is None:
        if labels is not None:
            labels = torch.cat([labels[:, :1].expand(-1, memory), labels], 1) if length else None
        return torch.cat([history, x], 1), labels, None, slice(memory, None)
    steps, numbers = torch.arange(length, device=x.device), torch.arange(sequences + 1, device=x.device)
    # Malformed offsets must index safely here, and still be malformed for the convolution to report.
    safe = cu_seqlens.clamp(0, length).cummax(0).values
    offsets = torch.where((safe == cu_seqlens).all(), safe + memory * numbers, -1)
    own_steps = steps + memory * (1 + torch.searchsorted(safe[1:-1], steps, right=True))
    earlier = (safe + memory * numbers)[:-1, None] + torch.arange(memory, device=x.device)
    joined = x.new_zeros(1, length + sequences * memory, x.shape[2])
    joined[:, own_steps] = x
    joined[:, earlier.flatten()] = history.flatten(0, 1)
    return joined, None, offsets, own_steps


def _last_steps(x: Tensor, memory: int, labels: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
    length = x.shape[1]
    if cu_seqlens is not None:
        steps = cu_seqlens[1:, None] + torch.arange(-memory, 0, device=x.device)
        rows = (x if length else F.pad(x, (0, 0, 0, 1)))[0, steps.clamp(0, max(length - 1, 0))]
        return torch.where((steps >= cu_seqlens[:-1, None])[..., None], rows, 0)
    first = max(length - memory, 0)
    rows = x[:, first:]
    if labels is not None:
        is_last = (labels[:, first:] == labels[:, -1:]).flip(1).cumprod(1).flip(1).bool()
        rows = torch.where(is_last[..., None], rows, 0)
    return F.pad(rows, (0, 0, memory - rows.shape[1], 0))
