"""The causal convolution in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ranvier.runtime import checks
from ranvier.scan import packing


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor | None, cu_seqlens: Tensor | None, silu: bool
) -> Tensor:
    """`x` is (b, l, d)."""
    dtype, length = checks.working_dtype(x, weight, bias), x.shape[1]
    steps = torch.arange(length, device=x.device)
    if cu_seqlens is not None:
        labels = (steps[:, None] >= steps.new_tensor(packing.read_offsets(cu_seqlens, length))).sum(1)[None]
    y = x.new_zeros(x.shape, dtype=dtype) + (0 if bias is None else bias)
    seen = torch.ones_like(steps, dtype=torch.bool)
    for lag, tap in enumerate(weight.to(dtype).flip(1).unbind(1)):
        seen = seen & (steps >= lag) & (True if labels is None else labels.roll(lag, 1) == labels)
        y = y + tap * torch.where(seen[..., None], x.roll(lag, 1), 0)
    return (F.silu(y) if silu else y).to(x.dtype)
