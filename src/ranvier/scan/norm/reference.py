"""The gated RMS norm in plain PyTorch."""

import torch.nn.functional as F
from torch import Tensor

from ranvier.runtime import checks


def gated_rms_norm(x: Tensor, z: Tensor, weight: Tensor, eps: float, group_size: int, norm_first: bool) -> Tensor:
    dtype = checks.working_dtype(x, z, weight)
    gate = F.silu(z.to(dtype))
    groups = (x.to(dtype) if norm_first else x * gate).unflatten(-1, (x.shape[-1] // group_size, group_size))
    y = (groups * (groups.square().mean(-1, keepdim=True) + eps).rsqrt()).flatten(-2) * weight
    return (y * gate if norm_first else y).to(x.dtype)
