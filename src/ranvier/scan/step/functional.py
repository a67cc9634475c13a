"""`selective_state_update`: checks the arguments, and joins its kernels to PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import backends, checks, ops
from ranvier.runtime.sharding import shardable
from ranvier.scan import reference, sharding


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
    """One decoding step of Mamba-1 or Mamba-2, with mamba-ssm's arguments. It updates `state` in place.

    It is one launch, safe in a CUDA graph, and has no gradient.

    Args:
        state: (b, d, n), or (b, h, d, n) with heads.
        x: As `state` without n; so are `dt` and `z`.
        A: As `state` without b.
        B: (b, n), or (b, G, n) for G groups of heads (with no heads, of channels); so is `C`.
        D: As `state` without b and n; so is `dt_bias`.
        dt_softplus: Whether to take the softplus of `dt + dt_bias`.
        state_batch_indices: (b,) distinct rows of `state`, which is then a pool of any size. A negative one marks
            padding, whose output is zero. One past the pool raises on the CPU, and gives NaN on a GPU.

    Returns:
        The output, shaped and typed as `x`.
    """
    checks.tensor("state", state)
    device, (pool, *sizes) = state.device, state.shape or (0,)
    if len(sizes) not in (2, 3):
        raise ValueError(f"state must have shape (b, d, n) or (b, h, d, n), got {tuple(state.shape)}")
    if 0 in state.stride() and any(
        size > 1 and not step for size, step in zip(state.shape, state.stride(), strict=True)
    ):
        raise ValueError(f"state is written in place, so it cannot be a broadcast; got strides {state.stride()}")
    batch, channels = pool, sizes[:-1]
    if state_batch_indices is not None:
        checks.tensor("state_batch_indices", state_batch_indices, dtypes=checks.INTEGERS[:2], device=device, ndim=1)
        batch = state_batch_indices.shape[0]
    shape = (batch, *channels)
    checks.tensor("x", x, device=device, shape=shape)
    checks.tensor("dt", dt, device=device, shape=shape)
    checks.tensor("A", A, device=device, shape=sizes)
    checks.tensor("B", B, device=device)
    groups = B.shape[1] if B.ndim == 3 else 1
    if (
        not groups
        or sizes[0] % groups
        or B.shape != ((batch, groups, sizes[-1]) if B.ndim == 3 else (batch, sizes[-1]))
    ):
        raise ValueError(
            f"B must have shape {(batch, sizes[-1])} or ({batch}, G, {sizes[-1]}) with G dividing {sizes[0]}, "
            f"got {tuple(B.shape)}"
        )
    checks.tensor("C", C, device=device, shape=B.shape)
    for name, tensor, own in (("D", D, channels), ("z", z, shape), ("dt_bias", dt_bias, channels)):
        if tensor is not None:
            checks.tensor(name, tensor, device=device, shape=own)
    operands = (x, dt, A, B, C, D, z, dt_bias)
    backend = backends.choose(x)
    if backend == "reference":
        with torch.no_grad():
            return reference.state_update(state, *operands, dt_softplus, state_batch_indices)
    if torch.compiler.is_compiling():
        with torch.no_grad():
            return state_update(state, operands, state_batch_indices, bool(dt_softplus), backend)
    return ops.apply(_Step, state, state_batch_indices, bool(dt_softplus), backend, *operands)


def _new_output(state: Tensor, operands: Any, *rest: Any) -> Tensor:
    return operands[0].new_empty(operands[0].shape)


@ops.register(_new_output, mutates=["state"])
def state_update(
    state: Tensor, operands: Sequence[Tensor | None], indices: Tensor | None, softplus: bool, backend: str
) -> Tensor:
    """`operands` are x, dt, A, B, C, D, z and the bias."""
    y = _new_output(state, operands)
    backends.kernels(__package__, backend).run((state, y, *operands), indices, softplus)
    return y


class _Step(torch.autograd.Function):
    """Makes asking for a gradient an error, where it would otherwise be a silent zero."""

    @staticmethod
    def forward(
        ctx: Any, state: Tensor, indices: Tensor | None, softplus: bool, backend: str, *operands: Any
    ) -> Tensor:
        if not state.is_inference():
            torch.autograd.graph.increment_version(state)
        return state_update(state, operands, indices, softplus, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise RuntimeError("selective_state_update has no gradient; use selective_scan or ssd with an initial state")
