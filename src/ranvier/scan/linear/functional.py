"""`linear_scan`: checks and shapes the arguments."""

import torch
from torch import Tensor

from ranvier.runtime import backends, checks, ops
from ranvier.runtime.sharding import shardable
from ranvier.scan import arguments, packing, reference, sharding
from ranvier.scan.linear.ops import LinearScan, state_shape


@shardable(sharding.linear_scan)
def linear_scan(
    x: Tensor,
    a: Tensor | float,
    h0: Tensor | None = None,
    *,
    dim: int = 1,
    log_decay: bool = False,
    cu_seqlens: Tensor | None = None,
    reverse: bool = False,
) -> tuple[Tensor, Tensor]:
    """The element-wise recurrence `y[t] = a[t] * y[t - 1] + x[t]`, as in minGRU, HGRN, RG-LRU, LRU and S5.

    Args:
        x: The inputs, real or complex, in any layout.
        a: The gates: a number, or a tensor that broadcasts against `x`. They may be negative, zero, above 1 or complex.
        h0: The state before the first step (zeros if None). It broadcasts against `x` without the time axis.
        dim: The time axis of `x`.
        log_decay: Whether `a` holds the gates' logarithms, which keeps gates near 1 apart in half precision.
        cu_seqlens: N + 1 offsets that cut time into N sequences, each with its own state. The states get a leading
            axis of N, in place of the batch axis, which must have size 1 (with `dim=0` there is none).
        reverse: Scan from the last step to the first.

    Returns:
        `y` in the dtype of `x` (complex if any operand is), and the final state in at least float32.
    """
    checks.tensor("x", x, dtypes=arguments.NUMBERS)
    device, shape = x.device, x.shape
    dim = checks.axis("dim", dim, len(shape))
    if isinstance(a, int | float):
        a = torch.full((), a, dtype=checks.working_dtype(x, h0), device=device)
    checks.tensor("a", a, dtypes=arguments.NUMBERS, device=device)
    if a.shape != shape:
        shape = arguments.broadcast(shape, "a", _aligned("a", a, len(shape)))  # type: ignore[assignment]
    packing.count_sequences(cu_seqlens, shape[0] if dim else 1, device)
    states = state_shape(shape, dim, cu_seqlens)
    if h0 is not None:
        checks.tensor("h0", h0, dtypes=arguments.NUMBERS, device=device)
        if cu_seqlens is not None:
            checks.broadcasts_to("h0", h0, states)
        elif h0.shape != states:
            states = arguments.broadcast(states, "h0", _aligned("h0", h0, len(states)))
            shape = (*states[:dim], shape[dim], *states[dim:])  # type: ignore[assignment]
    dtype, state_dtype = arguments.dtypes(x, a, h0)
    if x.shape != shape:
        x = x.expand(shape)
    backend = backends.choose(x)
    if backend != "reference":
        options = (dim, bool(log_decay), bool(reverse), dtype, state_dtype, backend)
        return ops.apply(LinearScan, *arguments.resolved(x, a, h0), cu_seqlens, options)

    # The reference wants (batch, time, ...).
    batched = dim > 0 or cu_seqlens is not None
    x, a = (tensor.movedim(dim, 1) if dim else tensor[None] for tensor in (x, a[(None,) * (x.ndim - a.ndim)]))
    h0 = arguments.initial_state(h0, states, state_dtype, device)
    y, state = reference.linear_scan(x, a, h0 if batched else h0[None], log_decay, cu_seqlens, reverse)
    return (y.movedim(1, dim) if dim else y[0]).to(dtype), state if batched else state[0]


def _aligned(name: str, tensor: Tensor, ndim: int) -> tuple[int, ...]:
    if tensor.ndim > ndim:
        raise ValueError(f"{name} must have at most {ndim} axes, got shape {tuple(tensor.shape)}")
    return (1,) * (ndim - tensor.ndim) + tuple(tensor.shape)
