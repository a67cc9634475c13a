"""The registered ops of Mamba-1's scan, their fakes, and autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import backends, ops
from ranvier.scan import packing
from ranvier.scan.selective.problem import Gradients, Problem, checkpoint_span


def _pieces(u: Tensor, cu_seqlens: Tensor | None, backend: str) -> tuple[int, int, int]:
    """`Problem`'s last three fields."""
    batch, _, length = u.shape
    in_a_row = 1 if cu_seqlens is None else cu_seqlens.shape[0] - 1
    span = checkpoint_span(backend, length, in_a_row)
    return batch * in_a_row, span, packing.piece_count(batch, cu_seqlens, length, span)


def _problem(
    operands: Any, cu_seqlens: Tensor | None, softplus: bool, reverse: bool, dtype: Any, backend: str
) -> Problem:
    u = operands[0]
    offsets = None if cu_seqlens is None else packing.safe_offsets(cu_seqlens, u.shape[2], backend)
    return Problem._make((*operands[:8], offsets, softplus, reverse, dtype, *_pieces(u, cu_seqlens, backend)))


def _forward_results(
    operands: Any, cu_seqlens: Tensor | None, softplus: bool, reverse: bool, dtype: Any, keep: bool, backend: str
) -> list[Tensor]:
    u, A = operands[0], operands[2]
    sequences, _, slots = _pieces(u, cu_seqlens, backend)
    results = [torch.empty_like(u), u.new_empty((sequences, *A.shape), dtype=dtype)]
    return [*results, u.new_empty((slots, *A.shape), dtype=dtype)] if keep else results


@ops.register(_forward_results)
def selective_scan_forward(
    operands: Sequence[Tensor | None],
    cu_seqlens: Tensor | None,
    softplus: bool,
    reverse: bool,
    dtype: torch.dtype,
    keep: bool,
    backend: str,
) -> list[Tensor]:
    """From u, delta, A, B, C, D, z, the bias and h0: y, the final state and, if `keep`, the checkpoints."""
    problem = _problem(operands, cu_seqlens, softplus, reverse, dtype, backend)
    results = _forward_results(operands, cu_seqlens, softplus, reverse, dtype, keep, backend)
    backends.kernels(__package__, backend).forward(problem, operands[8], *results[:2], results[2] if keep else None)
    return results


def _new_gradients(operands: Any, cu_seqlens: Tensor | None, dtype: torch.dtype, needs: Sequence[bool]) -> Gradients:
    u, A = operands[0], operands[2]
    sequences = u.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1

    def new(name: str, operand: Tensor) -> Tensor:
        if name in ("A", "D", "bias"):
            return operand.new_empty((sequences, *operand.shape), dtype=dtype)
        return operand.new_empty(operand.shape) if name in ("B", "C") else torch.empty_like(operand)

    grads = [
        new(name, x) if need else None for name, x, need in zip(Gradients._fields, operands, needs[:8], strict=False)
    ]
    return Gradients._make((*grads, u.new_empty((sequences, *A.shape), dtype=dtype)))


def _backward_fake(operands: Any, cu_seqlens: Any, checkpoints: Tensor, *rest: Any) -> list[Tensor]:
    return [grad for grad in _new_gradients(operands, cu_seqlens, checkpoints.dtype, rest[-2]) if grad is not None]


@ops.register(_backward_fake)
def selective_scan_backward(
    operands: Sequence[Tensor | None],
    cu_seqlens: Tensor | None,
    checkpoints: Tensor,
    dy: Tensor,
    dfinal: Tensor | None,
    softplus: bool,
    reverse: bool,
    needs: Sequence[bool],
    backend: str,
) -> list[Tensor]:
    """Those of `Gradients` that `needs` marks, and that of h0 in any case."""
    problem = _problem(operands, cu_seqlens, softplus, reverse, checkpoints.dtype, backend)
    grads = _new_gradients(operands, cu_seqlens, checkpoints.dtype, needs)
    backends.kernels(__package__, backend).backward(problem, checkpoints, dy, dfinal, grads)
    return [grad for grad in grads if grad is not None]


class SelectiveScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Any, keep: bool, cu_seqlens: Tensor | None, *operands: Any) -> tuple[Tensor, Tensor]:
        softplus, reverse, dtype, backend = ctx.options = options
        results = selective_scan_forward(operands, cu_seqlens, softplus, reverse, dtype, keep, backend)
        if keep:
            ctx.save_for_backward(cu_seqlens, results[2], *operands[:8])
            if not torch.compiler.is_compiling():
                ctx.set_materialize_grads(False)
        return results[0], results[1]

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
        ops.refuse_double_backward("selective_scan")
        (softplus, reverse, _, backend), needs = ctx.options, ctx.needs_input_grad[3:]
        cu_seqlens, checkpoints, *operands = ctx.saved_tensors
        if dy is None:
            dy = operands[0].new_zeros(()).expand_as(operands[0])
        found = selective_scan_backward(
            operands, cu_seqlens, checkpoints, dy, dfinal, softplus, reverse, needs, backend
        )
        remaining = iter(found)
        du, ddelta, dA, dB, dC, dD, dz, dbias = [next(remaining) if need else None for need in needs[:8]]
        dA, dD, dbias = [None if g is None else g[0] if g.shape[0] == 1 else g.sum(0) for g in (dA, dD, dbias)]
        return None, None, None, du, ddelta, dA, dB, dC, dD, dz, dbias, found[-1] if needs[8] else None
