"""The scans in plain PyTorch, one step at a time. Arguments come checked, with time on axis 1."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ranvier.runtime import checks
from ranvier.scan import arguments, packing

Step = Callable[..., tuple[Tensor, Tensor]]


def widen(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor` at the precision of `dtype`, real or complex as it was."""
    real = torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32
    return tensor.to(torch.promote_types(real, torch.complex64) if tensor.is_complex() else real)


def scan(
    step: Step, inputs: Sequence[Tensor], h0: Tensor, cu_seqlens: Tensor | None = None, reverse: bool = False
) -> tuple[Tensor, Tensor]:
    """Run `y[t], state = step(state, *inputs[t])` from `h0`. The first input has the full length; others may have 1."""
    length = inputs[0].shape[1]
    inputs = [tensor.expand(-1, length, *tensor.shape[2:]) for tensor in inputs]
    if cu_seqlens is not None:
        bounds = pairwise(packing.read_offsets(cu_seqlens, length))
        calls = [
            scan(step, [tensor[:, start:stop] for tensor in inputs], h0[index : index + 1], None, reverse)
            for index, (start, stop) in enumerate(bounds)
        ]
        return torch.cat([y for y, _ in calls], 1), torch.cat([state for _, state in calls])
    if length == 0:
        return step(h0, *[tensor.sum(1) for tensor in inputs])[0].unsqueeze(1)[:, :0], h0.clone()
    order = slice(None, None, -1 if reverse else 1)
    state, outputs = h0, []
    for values in list(zip(*[tensor.unbind(1) for tensor in inputs], strict=True))[order]:
        y, state = step(state, *values)
        outputs.append(y)
    return torch.stack(outputs[order], 1), state


def linear_scan(
    x: Tensor, a: Tensor, h0: Tensor, log_decay: bool, cu_seqlens: Tensor | None, reverse: bool
) -> tuple[Tensor, Tensor]:
    """`h0` has the full shape and the dtype of the state."""

    def step(state: Tensor, x: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        state = (a.exp() if log_decay else a) * state + x
        return state, state

    return scan(step, [widen(x, h0.dtype), widen(a, h0.dtype)], h0, cu_seqlens, reverse)


def causal_scan(
    x: Tensor,
    h0: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    log_decay: bool = False,
    cu_seqlens: Tensor | None = None,
    reverse: bool = False,
    dt: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`x` is (b, l, h, d) and `h0` is (b, h, d, n), both in full. `h0` has the dtype of the results.

    With step sizes `dt`, which broadcast against `x`, the gate is exp(dt A).
    """
    heads = h0.shape[1]

    def step(state: Tensor, x: Tensor, A: Tensor, B: Tensor, C: Tensor, dt: Tensor | None = None) -> tuple[Tensor, ...]:
        B, C = (group.repeat_interleave(heads // max(group.shape[1], 1), 1) for group in (B, C))
        if dt is not None:
            A = dt[..., None] * A
        state = (A.exp() if log_decay else A) * state + B * x[..., None]
        return (C * state).sum(-1), state

    inputs = [widen(tensor, h0.dtype) for tensor in (x, A, B, C, dt) if tensor is not None]
    return scan(step, inputs, h0, cu_seqlens, reverse)  # type: ignore[arg-type]


def step_sizes(delta: Tensor, bias: Tensor | None, softplus: bool, dtype: torch.dtype) -> Tensor:
    """Mamba's dt. `bias` broadcasts against `delta`."""
    dt = widen(delta, dtype) if bias is None else widen(delta, dtype) + widen(bias, dtype)
    return F.softplus(dt) if softplus else dt


def skip_and_gate(y: Tensor, x: Tensor, D: Tensor | None, z: Tensor | None) -> Tensor:
    """Mamba's output, in the dtype of `x`. `D` broadcasts against `x`."""
    if D is not None:
        y = y + widen(D, y.dtype) * widen(x, y.dtype)
    if z is not None:
        y = y * F.silu(widen(z, y.dtype))
    return y.to(x.dtype)


def state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    bias: Tensor | None,
    softplus: bool,
    indices: Tensor | None,
) -> Tensor:
    """One decoding step, in place."""
    dtype = checks.working_dtype(state, x, dt, A, B, C, D, z, bias)
    if indices is not None and not indices.is_meta:
        arguments.check_indices(indices, state.shape[0])
    old = state if indices is None else state[indices.clamp(min=0)]
    B, C = (M.to(dtype)[:, None] if M.ndim == 2 else M.to(dtype) for M in (B, C))
    B, C = (M.repeat_interleave(x.shape[1] // M.shape[1], 1) for M in (B, C))
    if state.ndim == 4:
        B, C = B[:, :, None], C[:, :, None]
    size = step_sizes(dt, bias, softplus, dtype)[..., None]
    new = (size * A).exp() * old + size * x[..., None] * B
    y = skip_and_gate((new * C).sum(-1), x, D, z)
    if indices is None:
        state.copy_(new)
    elif not indices.is_meta:
        state[indices[indices >= 0]] = new[indices >= 0].to(state.dtype)
        y[indices < 0] = 0
    return y
