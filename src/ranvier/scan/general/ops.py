"""The registered ops of the five-axis scan, their fakes, and autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import backends, ops
from ranvier.runtime.strides import ceil_div, next_power_of_two
from ranvier.scan import arguments, packing
from ranvier.scan.general.problem import Operands, Problem, blocking


def _problem(
    x: Tensor, cu_seqlens: Any, states: int, log_decay: bool, reverse: bool, dtype: Any, backend: str
) -> Problem:
    batch, length, _, channels, _ = x.shape
    sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    span, *blocks = blocking(backend, int(channels), int(states), dtype)
    slots = packing.piece_count(batch, cu_seqlens, length, span)
    return Problem((*x.shape[:4], states), sequences, log_decay, reverse, dtype, span, slots, *blocks)


def _new_state(x: Tensor, problem: Problem, count: int) -> Tensor:
    return x.new_empty((count, 1, *problem.shape[2:]), dtype=problem.dtype)


def _new_sums(like: Tensor, dtype: torch.dtype, problem: Problem) -> Tensor:
    """Room for a result that is to be shaped as `like`: that result itself, or partial sums (see `Operands`)."""
    batch, length, heads, channels, states = problem.shape
    shape = (
        *((batch, length) if like.shape[1] == length else (problem.sequences, 1)),
        heads,
        channels if like.shape[3] == channels else ceil_div(channels, problem.channel_block),
        states if like.shape[4] == states else ceil_div(states, problem.state_block),
    )
    # The CPU adds to its sums where they lie, which would round each term in half precision.
    exact = shape == like.shape and (like.is_cuda or like.shape[1:4] == (length, heads, channels))
    return like.new_empty(
        shape, dtype=dtype if exact else problem.dtype if dtype.is_complex else problem.dtype.to_real()
    )


def _finish(sums: Tensor, like: Tensor, dtype: torch.dtype) -> Tensor:
    groups = like.shape[2]
    if 1 < groups < sums.shape[2]:
        sums = sums.unflatten(2, (groups, -1)).sum_to_size(*like.shape[:3], 1, *like.shape[3:]).squeeze(3)
    return sums.sum_to_size(like.shape).to(dtype).contiguous()


def _forward_fake(operands: Any, h0: Any, cu_seqlens: Any, states: int, *rest: Any) -> list[Tensor]:
    x, (log_decay, reverse, y_dtype, dtype, keep, backend) = operands[0], rest
    problem = _problem(x, cu_seqlens, states, log_decay, reverse, dtype, backend)
    results = [x.new_empty(x.shape, dtype=y_dtype), _new_state(x, problem, problem.sequences)]
    return [*results, _new_state(x, problem, problem.slots)] if keep else results


@ops.register(_forward_fake)
def causal_scan_forward(
    operands: Sequence[Tensor | None],
    h0: Tensor | None,
    cu_seqlens: Tensor | None,
    states: int,
    log_decay: bool,
    reverse: bool,
    y_dtype: torch.dtype,
    dtype: torch.dtype,
    keep: bool,
    backend: str,
) -> list[Tensor]:
    """`operands` are `Operands`, with x of shape (b, l, h, d, 1). Returns y, the final state and the checkpoints."""
    given = Operands(*operands)
    x = given.x
    problem = _problem(x, cu_seqlens, states, log_decay, reverse, dtype, backend)
    offsets = None if cu_seqlens is None else packing.safe_offsets(cu_seqlens, x.shape[1], backend)
    y, final = _new_sums(x, y_dtype, problem), _new_state(x, problem, problem.sequences)
    checkpoints = _new_state(x, problem, problem.slots) if keep else None
    backends.kernels(__package__, backend).forward(problem, given, offsets, h0, y, final, checkpoints)
    return [result for result in (_finish(y, x, y_dtype), final, checkpoints) if result is not None]


def _backward_fake(operands: Any, cu_seqlens: Any, checkpoints: Tensor, *rest: Any) -> list[Tensor]:
    needs, x = rest[-2], operands[0]
    sequences = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    grads = [operand.new_empty(operand.shape) for operand, need in zip(operands, needs, strict=False) if need]
    return [*grads, checkpoints.new_empty((sequences, *checkpoints.shape[1:]))] if needs[5] else grads


@ops.register(_backward_fake)
def causal_scan_backward(
    operands: Sequence[Tensor | None],
    cu_seqlens: Tensor | None,
    checkpoints: Tensor,
    dy: Tensor,
    dfinal: Tensor | None,
    log_decay: bool,
    reverse: bool,
    needs: Sequence[bool],
    backend: str,
) -> list[Tensor]:
    """The gradients that `needs` marks, among those of the operands and of the full h0."""
    given = Operands(*operands)
    x = given.x
    problem = _problem(x, cu_seqlens, checkpoints.shape[4], log_decay, reverse, checkpoints.dtype, backend)
    offsets = None if cu_seqlens is None else packing.safe_offsets(cu_seqlens, x.shape[1], backend)
    sums = Operands(*[_new_sums(t, t.dtype, problem) if need else None for t, need in zip(given, needs, strict=False)])
    dh0 = _new_state(x, problem, problem.sequences) if needs[5] else None
    dy, dfinal = arguments.resolved(dy, dfinal)  # type: ignore[assignment]
    backends.kernels(__package__, backend).backward(problem, given, offsets, checkpoints, dy, dfinal, sums, dh0)
    grads = [_finish(own, t, t.dtype) for own, t in zip(sums, given, strict=True) if own is not None]
    return grads if dh0 is None else [*grads, dh0]


def _copies(y: Tensor, final: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return y.clone(), final.clone()


@ops.register(_copies)
def causal_scan_redo(
    y: Tensor, final: Tensor, inputs: Sequence[Tensor | None], cu_seqlens: Tensor | None, reverse: bool, backend: str
) -> tuple[Tensor, Tensor]:
    """`y` and `final`, found again step by step if any log gate is positive. `inputs` are `Operands`, then h0."""
    given, (y, final) = Operands(*inputs[:5]), _copies(y, final)
    growth, states = given.A.amax(), final.shape[4]
    if backend == "triton" or growth > 0:
        problem = _problem(given.x, cu_seqlens, states, True, reverse, final.dtype, backend)
        if backend == "triton":
            # With all states in one block, y needs no partial sums.
            problem = problem._replace(channel_block=1, state_block=next_power_of_two(states))
        offsets = None if cu_seqlens is None else packing.safe_offsets(cu_seqlens, y.shape[1], backend)
        condition = {"only_if": growth} if backend == "triton" else {}
        backends.kernels(__package__, backend).forward(
            problem, given, offsets, inputs[5], y[..., None], final, None, **condition
        )
    return y, final


class RedoIfGrowing(torch.autograd.Function):
    """Matrix forms multiply gates together, and with gates above 1 the product can overflow while the state does not.

    On a GPU the kernel decides whether to run, so that the host need not wait. Gradients pass through unchanged.
    """

    @staticmethod
    def forward(ctx: Any, y: Tensor, final: Tensor, cu_seqlens: Any, reverse: bool, backend: str, *inputs: Any) -> Any:
        return causal_scan_redo(y, final, inputs, cu_seqlens, reverse, backend)

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dfinal: Tensor) -> tuple[Tensor | None, ...]:
        return dy, dfinal, *[None] * 9


class CausalScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Any, keep: bool, cu_seqlens: Tensor | None, *inputs: Any) -> tuple[Tensor, Tensor]:
        """`inputs` are `Operands`, then h0."""
        operands, h0 = inputs[:5], inputs[5]
        states, log_decay, reverse, y_dtype, dtype, backend = options
        results = causal_scan_forward(
            operands, h0, cu_seqlens, states, log_decay, reverse, y_dtype, dtype, keep, backend
        )
        if keep:
            ctx.save_for_backward(cu_seqlens, results[2], *operands)
            ctx.options, ctx.real_h0 = options, h0 is not None and not h0.is_complex()
            if not torch.compiler.is_compiling():
                ctx.set_materialize_grads(False)
        return results[0], results[1]

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
        ops.refuse_double_backward("causal_scan")
        (_, log_decay, reverse, y_dtype, _, backend), needs = ctx.options, ctx.needs_input_grad[3:]
        cu_seqlens, checkpoints, *operands = ctx.saved_tensors
        if dy is None:
            dy = operands[0].new_zeros((), dtype=y_dtype).expand(operands[0].shape)
        found = iter(
            causal_scan_backward(operands, cu_seqlens, checkpoints, dy, dfinal, log_decay, reverse, needs, backend)
        )
        *grads, dh0 = [next(found) if need else None for need in needs]
        return None, None, None, *grads, dh0.real if dh0 is not None and ctx.real_h0 else dh0
