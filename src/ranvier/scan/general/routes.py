"""The kernels that can take a five-axis scan. Arguments come checked, with `x` at its full shape."""

import math
from typing import Any

from torch import Tensor

from ranvier.runtime import backends, ops
from ranvier.scan import arguments, reference
from ranvier.scan.chunked.functional import chunked_scan
from ranvier.scan.chunked.problem import Operands, Options
from ranvier.scan.general.ops import CausalScan, RedoIfGrowing
from ranvier.scan.linear.functional import linear_scan

# Matrix products pay from the first number of states on. The step-by-step check must hold the second on chip.
_FEWEST_STATES, _MOST_STATES = 32, 512


def step_by_step(
    x: Tensor,
    h0: Tensor | None,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    states: int,
    log_decay: bool,
    cu_seqlens: Tensor | None,
    reverse: bool,
    dt: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Takes any pattern. With `dt`, shaped as `x`, the gate is exp(dt A)."""
    dtype, state_dtype = arguments.dtypes(x, h0, A, B, C, dt)
    backend = backends.choose(x)
    if backend == "reference" or states == 0:
        shape = (x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1, 1, *x.shape[2:], states)
        h0 = arguments.initial_state(h0, shape, state_dtype, x.device)[:, 0]
        y, state = reference.causal_scan(x, h0, A, B, C, log_decay, cu_seqlens, reverse, dt)
        return y.to(dtype), state[:, None]
    inputs = arguments.resolved(x[..., None], A, B, C, None if dt is None else dt[..., None], h0)
    options = (states, log_decay, reverse, dtype, state_dtype, backend)
    y, state = ops.apply(CausalScan, options, ops.wants_gradient(*inputs), cu_seqlens, *inputs)
    return y.squeeze(4), state


def element_wise(
    x: Tensor, h0: Tensor | None, A: Tensor, B: Tensor, C: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    """For one state, where time can run in parallel."""
    dtype, state_dtype = arguments.dtypes(x, h0, A, B, C)

    def times(sequence: Tensor, factor: Tensor) -> Tensor:
        grouped = sequence.unflatten(2, (factor.shape[2], -1))
        return (grouped * reference.widen(factor, state_dtype).transpose(3, 4)).flatten(2, 3)

    y, state = linear_scan(times(x, B), A[..., 0], None if h0 is None else h0[:, 0, :, :, 0], **options)
    return times(y, C).to(dtype), state[:, None, :, :, None].to(state_dtype)


def suits_matrices(x: Tensor, h0: Tensor | None, A: Tensor, B: Tensor, C: Tensor, states: int) -> bool:
    """Whether log gates `A` make the pattern of Mamba-2 or of gated linear attention."""
    shared = A.shape[3] == B.shape[3] == C.shape[3] == 1 and B.shape[4] == C.shape[4] == states
    real = not arguments.dtypes(x, h0, A, B, C)[1].is_complex
    return shared and real and x.shape[3] >= 16 and _FEWEST_STATES <= states <= _MOST_STATES


def by_matrices(
    x: Tensor, h0: Tensor | None, A: Tensor, B: Tensor, C: Tensor, cu_seqlens: Tensor | None, reverse: bool
) -> tuple[Tensor, Tensor]:
    """For what `suits_matrices`: the chunked kernels, which only run forwards."""
    (batch, length, heads, channels), states = x.shape, B.shape[4]
    sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    groups = math.lcm(B.shape[2], C.shape[2])
    keys, queries = (M if M.shape[2] in (1, groups) else M.repeat_interleave(groups // M.shape[2], 2) for M in (B, C))
    keys, queries, gates = (
        M.expand(batch, length, size, -1, -1).squeeze(3) for M, size in ((keys, groups), (queries, groups), (A, heads))
    )
    inputs = [queries, keys, x, gates.squeeze(3) if A.shape[4] == 1 else gates]
    initial = None if h0 is None else h0.expand(sequences, 1, heads, channels, states).squeeze(1)
    offsets = cu_seqlens
    if reverse:
        inputs = [tensor.flip(1) for tensor in inputs]
        if cu_seqlens is not None:
            offsets, initial = length - cu_seqlens.flip(0), None if initial is None else initial.flip(0)
    y, state = chunked_scan(Operands(*inputs)._replace(initial=initial), Options(), offsets)
    if reverse:
        y, state = y.flip(1), state if cu_seqlens is None else state.flip(0)
    operands = [None if tensor is None else tensor.detach() for tensor in (x[..., None], A, B, C, None, h0)]
    return ops.apply(RedoIfGrowing, y, state[:, None], cu_seqlens, reverse, backends.choose(x), *operands)
