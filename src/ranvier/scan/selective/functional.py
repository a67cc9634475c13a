"""`selective_scan`: checks and shapes the arguments."""

import math
from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import backends, checks, ops
from ranvier.runtime.sharding import shardable
from ranvier.scan import arguments, packing, reference, sharding
from ranvier.scan.general import routes
from ranvier.scan.selective.ops import SelectiveScan

# The fused GPU kernels keep a channel's states in registers.
_MOST_STATES = 256


@shardable(sharding.selective_scan)
def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    reverse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The scan of Mamba-1, with the arguments of mamba-ssm's `selective_scan_fn`.

    With `dt = softplus(delta + delta_bias)`, it is `s[t] = exp(dt A) s[t - 1] + dt u B` and
    `y = (sum over n of C s + D u) silu(z)`. Tensors may have any strides: pass `x.mT` for channels-last data.

    Args:
        u: (b, d, l), as are `delta` and `z`.
        A: (d, n), usually negative. If it is complex, the sum over n is replaced by twice its real part.
        B: (b, n, l); (b, G, n, l), where channel i reads group i // (d / G); or (d, n), constant in time. With a
            complex `A`, one that varies in time is complex, or real with 2l steps that interleave the two parts.
        C: As `B`.
        D: (d,), as is `delta_bias`.
        delta_softplus: Whether to apply the softplus.
        return_last_state: Whether to return the final state too.
        initial_state: (b, d, n), or None for zeros.
        cu_seqlens: N + 1 offsets that cut a batch of 1 into N sequences. The states then have a batch of N.
        reverse: Scan from the last step to the first.

    Returns:
        `y` (b, d, l) in the dtype of `u`, and if asked the differentiable final state (b, d, n) in at least float32.
    """
    checks.tensor("u", u, ndim=3)
    device, shape = u.device, u.shape
    batch, channels, _ = shape
    checks.tensor("delta", delta, device=device, shape=shape)
    checks.tensor("A", A, dtypes=arguments.NUMBERS, device=device, ndim=2)
    if A.shape[0] != channels:
        raise ValueError(f"A must have shape (d, n) with d = {channels}, got {tuple(A.shape)}")
    B, C = _projection("B", B, u, A), _projection("C", C, u, A)
    for name, tensor, own in (("D", D, (channels,)), ("z", z, shape), ("delta_bias", delta_bias, (channels,))):
        if tensor is not None:
            checks.tensor(name, tensor, device=device, shape=own)
    state_shape = (packing.count_sequences(cu_seqlens, batch, device), *A.shape)
    if initial_state is not None:
        allowed = arguments.NUMBERS if A.is_complex() else checks.FLOATS
        checks.tensor("initial_state", initial_state, dtypes=allowed, device=device, shape=state_shape)
    operands = (u, delta, A, B, C, D, z, delta_bias, initial_state)
    _, dtype = arguments.dtypes(*operands)
    backend = backends.choose(u)
    groups = math.lcm(*[M.shape[1] for M in (B, C) if M.ndim == 4])
    if (
        backend == "reference"
        or B.ndim == 2
        or C.ndim == 2
        or A.is_complex()
        or A.numel() == 0
        or A.shape[1] > _MOST_STATES
    ):
        y, state = _through_general_scan(operands, groups, delta_softplus, cu_seqlens, bool(reverse), dtype)
    else:
        if B.shape[1] != C.shape[1]:
            B, C = (M.repeat_interleave(groups // M.shape[1], 1) for M in (B, C))
            operands = (*operands[:3], B, C, *operands[5:])
        options = (bool(delta_softplus), bool(reverse), dtype, backend)
        y, state = ops.apply(SelectiveScan, options, ops.wants_gradient(*operands), cu_seqlens, *operands)
    return (y, state) if return_last_state else y


def _through_general_scan(
    operands: Any, groups: int, softplus: bool, cu_seqlens: Tensor | None, reverse: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The rarer forms, and the reference. Each group of channels is a head."""
    u, delta, A, B, C, D, z, bias, h0 = operands
    heads = (groups, u.shape[1] // groups)
    dt = reference.step_sizes(delta.mT, bias, softplus, dtype)
    A, B, C = (
        M.unflatten(0, heads)[None, None] if M.ndim == 2 else M.permute(0, 3, 1, 2)[:, :, :, None] for M in (A, B, C)
    )
    h0 = None if h0 is None else h0.unflatten(1, heads)[:, None]
    x = (dt * u.mT).unflatten(2, heads)
    y, state = routes.step_by_step(x, h0, A, B, C, A.shape[4], True, cu_seqlens, reverse, dt.unflatten(2, heads))
    y = (2 * y.real if y.is_complex() else y).flatten(2)
    return reference.skip_and_gate(y, u.mT, D, None if z is None else z.mT).mT, state.flatten(1, 3)


def _projection(name: str, given: Tensor, u: Tensor, A: Tensor) -> Tensor:
    """B or C as (d, n) or (b, G, n, l)."""
    checks.tensor(name, given, dtypes=arguments.NUMBERS if A.is_complex() else checks.FLOATS, device=u.device)
    (batch, channels, length), states = u.shape, A.shape[1]
    if given.shape == A.shape:
        return given
    interleaved = A.is_complex() and not given.is_complex()
    steps = 2 * length if interleaved else length
    tensor = given.unsqueeze(1) if given.ndim == 3 else given
    groups = tensor.shape[1] if tensor.ndim == 4 else 0
    if groups == 0 or channels % groups or tensor.shape != (batch, groups, states, steps):
        raise ValueError(
            f"{name} must have shape {(channels, states)}, {(batch, states, steps)} or ({batch}, G, {states}, {steps}) "
            f"with G dividing {channels}, got {tuple(given.shape)}"
        )
    if interleaved:
        tensor = tensor.to(checks.working_dtype(tensor))
        return torch.complex(tensor[..., 0::2], tensor[..., 1::2])
    return tensor
