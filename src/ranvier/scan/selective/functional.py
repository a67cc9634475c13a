"""`selective_scan` and `selective_state_update`: check and shape the arguments."""

import math

import torch
from torch import Tensor

from ranvier.runtime import backends, checks, ops
from ranvier.runtime.sharding import shardable
from ranvier.scan import arguments, packing, reference, sharding
from ranvier.scan.selective.ops import SelectiveScan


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
    _, dtype = arguments.dtypes(u, delta, A, B, C, D, z, delta_bias, initial_state)
    backend = backends.choose(u)
    if backend == "triton" and B.ndim == C.ndim == 4 and not A.is_complex() and A.numel():
        if B.shape[1] != C.shape[1]:
            groups = math.lcm(B.shape[1], C.shape[1])
            B, C = (M.repeat_interleave(groups // M.shape[1], 1) for M in (B, C))
        operands = (u, delta, A, B, C, D, z, delta_bias, initial_state)
        options = (bool(delta_softplus), bool(reverse), dtype, backend)
        y, state = ops.apply(SelectiveScan, options, ops.wants_gradient(*operands), cu_seqlens, *operands)
        return (y, state) if return_last_state else y

    # To the general scan, each channel is a head.
    dt = reference.step_sizes(delta.mT, delta_bias, delta_softplus, dtype)
    B, C = (M[None, None, :, None] if M.ndim == 2 else M.permute(0, 3, 1, 2)[:, :, :, None] for M in (B, C))
    h0 = arguments.initial_state(initial_state, state_shape, dtype, device)[:, :, None]
    y, state = reference.causal_scan(
        u.mT[..., None], h0, A[None, None, :, None], B, C, True, cu_seqlens, reverse, dt[..., None]
    )
    y = 2 * y[..., 0].real if A.is_complex() else y[..., 0]
    y, state = reference.skip_and_gate(y, u.mT, D, None if z is None else z.mT).mT, state[:, :, 0]
    return (y, state) if return_last_state else y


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


@shardable(sharding.selective_state_update)
def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """One decoding step of Mamba-1 or Mamba-2, with mamba-ssm's arguments. It updates `state` in place."""
    with torch.no_grad():
        rows = slice(None) if state_batch_indices is None else state_batch_indices
        dtype = checks.working_dtype(state, x)
        B, C = (M[:, None] if M.ndim == 2 else M for M in (B, C))
        B, C = (M.repeat_interleave(x.shape[1] // M.shape[1], 1).to(dtype) for M in (B, C))
        if state.ndim == 4:
            B, C = B[:, :, None], C[:, :, None]
        step = reference.step_sizes(dt, dt_bias, dt_softplus, dtype)[..., None]
        new = (step * A).exp() * state[rows] + step * x[..., None] * B
        state[rows] = new.to(state.dtype)
        return reference.skip_and_gate((new * C).sum(-1), x, D, z)
