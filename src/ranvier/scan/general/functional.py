"""`causal_scan`: checks the arguments, and sends each broadcast pattern to the fastest kernel for it."""

from torch import Tensor

from ranvier.runtime import backends, checks
from ranvier.runtime.sharding import shardable
from ranvier.scan import arguments, packing, sharding
from ranvier.scan.general import routes


@shardable(sharding.causal_scan)
def causal_scan(
    x: Tensor,
    h0: Tensor | None,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    log_decay: bool = False,
    cu_seqlens: Tensor | None = None,
    reverse: bool = False,
) -> tuple[Tensor, Tensor]:
    """The general recurrence `s[t] = A[t] * s[t - 1] + B[t] * x[t]`, `y[t] = sum over n of C[t] * s[t]`.

    The axes are batch, length, head, channel and state: (b, l, h, d, n). Any axis of any operand may have size 1.

    Args:
        x: (b, l, h, d).
        h0: (b, 1, h, d, n), the state before the first step, or None for zeros.
        A: (b, l, h, d, n). Gates may be negative, zero, above 1 or complex.
        B: (b, l, h, d, n). Its head axis may be any G that divides h: head i reads group i // (h / G).
        C: As `B`, with a G of its own.
        log_decay: Whether `A` holds the gates' logarithms.
        cu_seqlens: N + 1 offsets that cut a batch of 1 into N sequences. The states then have a batch of N.
        reverse: Scan from the last step to the first.

    Returns:
        `y` (b, l, h, d) in the dtype of `x` (complex if any operand is), and the final state (b, 1, h, d, n) in at
        least float32.
    """
    checks.tensor("x", x, dtypes=arguments.NUMBERS, ndim=4)
    for name, operand in (("A", A), ("B", B), ("C", C)) + (() if h0 is None else (("h0", h0),)):
        checks.tensor(name, operand, dtypes=arguments.NUMBERS, device=x.device, ndim=5)
    shape = _full_shape(x, h0, A, B, C, cu_seqlens is not None)
    state_shape = (packing.count_sequences(cu_seqlens, shape[0], x.device), *shape[2:])
    if h0 is not None:
        checks.broadcasts_to("h0", h0, (state_shape[0], 1, *state_shape[1:]))
    x, states, log_decay, reverse = x.expand(shape[:4]), shape[4], bool(log_decay), bool(reverse)
    if backends.choose(x) != "reference" and x.numel():
        if states == 1:
            return routes.element_wise(x, h0, A, B, C, log_decay=log_decay, cu_seqlens=cu_seqlens, reverse=reverse)
        if log_decay and routes.suits_matrices(x, h0, A, B, C, states):
            return routes.by_matrices(x, h0, A, B, C, cu_seqlens, reverse)
    return routes.step_by_step(x, h0, A, B, C, states, log_decay, cu_seqlens, reverse)


def _full_shape(x: Tensor, h0: Tensor | None, A: Tensor, B: Tensor, C: Tensor, packed: bool) -> tuple[int, ...]:
    shape = arguments.broadcast((*x.shape, 1), "A", A.shape)
    if h0 is not None:
        shape = arguments.broadcast(shape, "h0", (1, *h0.shape[1:]) if packed else h0.shape)
    heads = max(B.shape[2], C.shape[2]) if shape[2] == 1 else shape[2]
    for name, operand in (("B", B), ("C", C)):
        batch, length, groups, *rest = operand.shape
        if groups != heads and (groups == 0 or heads % groups):
            raise ValueError(f"{name} must have a number of groups that divides the {heads} heads, got {groups}")
        shape = arguments.broadcast(shape, name, (batch, length, heads, *rest))
    return shape
