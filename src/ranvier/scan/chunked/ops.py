"""The registered ops of the chunked scan, their fakes, and autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import backends, checks, ops
from ranvier.scan.chunked.problem import Operands, Options, operand_dtype, workspace


def run(
    operands: Operands, options: Options, labels: Tensor | None, cu_seqlens: Tensor | None, backend: str
) -> tuple[Tensor, ...]:
    """The output, then the final state if asked. The state restarts wherever `labels` (b, l) changes."""
    keep = ops.wants_gradient(*operands)
    return ops.apply(_Chunked, options, backend, keep, labels, cu_seqlens, *operands)


def _forward_results(
    tensors: Any,
    labels: Any,
    cu_seqlens: Any,
    numbers: Any,
    softplus: bool,
    return_final: bool,
    keys_first: bool,
    keep: bool,
    backend: str,
) -> list[Tensor]:
    operands = Operands(*tensors)
    new, keys_shape, shape = operands.values.new_empty, operands.keys.shape, operands.values.shape
    batch, _, heads, channels = shape
    packed = None if cu_seqlens is None else cu_seqlens.shape[0] - 1
    results = [new(shape)]
    if return_final:
        state = (keys_shape[3], channels) if keys_first else (channels, keys_shape[3])
        results.append(new((batch if packed is None else packed, heads, *state), dtype=checks.working_dtype(*tensors)))
    if keep and operands.gates is not None:
        results.append(new(shape))
    if backend == "triton":
        buffers = workspace(keys_shape, heads, channels, packed, operands.keyed, operand_dtype(operands))
        results += [new(size, dtype=dtype) for size, dtype in buffers[: len(buffers) - (not keep)]]
    return results


@ops.register(_forward_results)
def chunked_scan_forward(
    tensors: Sequence[Tensor | None],
    labels: Tensor | None,
    cu_seqlens: Tensor | None,
    numbers: Sequence[float],
    softplus: bool,
    return_final: bool,
    keys_first: bool,
    keep: bool,
    backend: str,
) -> list[Tensor]:
    """Returns the output, the final state if asked, the output before its gate if `keep`, and the workspace."""
    results = _forward_results(tensors, labels, cu_seqlens, numbers, softplus, return_final, keys_first, keep, backend)
    final = (results[1].mT if keys_first else results[1]) if return_final else None
    operands = Operands(*tensors)  # type: ignore[arg-type]
    keep_ungated = keep and operands.gates is not None
    ungated = results[1 + return_final] if keep_ungated else None
    backends.kernels(__package__, backend).forward(
        operands,
        Options(numbers[0], softplus, numbers[1], numbers[2]),
        *(labels, cu_seqlens, results[1 + return_final + keep_ungated :], results[0], final, ungated),
    )
    return results


def _new_grads(tensors: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
    return [tensor.new_empty(tensor.shape) if needed else None for tensor, needed in zip(tensors, needs, strict=True)]


def _backward_fake(tensors: Any, *rest: Any) -> list[Tensor]:
    return [grad for grad in _new_grads(tensors, rest[-2]) if grad is not None]


@ops.register(_backward_fake)
def chunked_scan_backward(
    tensors: Sequence[Tensor | None],
    labels: Tensor | None,
    cu_seqlens: Tensor | None,
    numbers: Sequence[float],
    softplus: bool,
    kept: Sequence[Tensor],
    ungated: Tensor | None,
    grad: Tensor,
    final_grad: Tensor | None,
    needs: Sequence[bool],
    backend: str,
) -> list[Tensor]:
    """The gradients of the operands that `needs` marks."""
    grads = _new_grads(tensors, needs)
    backends.kernels(__package__, backend).backward(
        Operands(*tensors),  # type: ignore[arg-type]
        Options(numbers[0], softplus, numbers[1], numbers[2]),
        *(labels, cu_seqlens, kept, ungated, grad, final_grad, Operands(*grads)),
    )
    return [grad for grad in grads if grad is not None]


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, options: Options, backend: str, keep: bool, labels: Any, cu_seqlens: Any, *tensors: Any
    ) -> tuple[Tensor, ...]:
        numbers, returned = (options.scale, options.lower, options.upper), 1 + options.return_final
        results = chunked_scan_forward(
            *(tensors, labels, cu_seqlens, numbers, options.softplus),
            *(options.return_final, options.keys_first, keep, backend),
        )
        if keep:
            keep_ungated = Operands(*tensors).gates is not None
            ungated = results[returned] if keep_ungated else None
            ctx.save_for_backward(labels, cu_seqlens, ungated, *tensors, *results[returned + keep_ungated :])
            ctx.options, ctx.numbers, ctx.backend = options, numbers, backend
            if not torch.compiler.is_compiling():
                ctx.set_materialize_grads(False)
        return tuple(results[:returned])

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, final_grad: Tensor | None = None) -> tuple[Tensor | None, ...]:
        ops.refuse_double_backward("a chunked scan")
        options, needs = ctx.options, ctx.needs_input_grad[5:]
        labels, cu_seqlens, ungated, *saved = ctx.saved_tensors
        tensors, kept = saved[: len(needs)], saved[len(needs) :]
        if grad is None:
            values = Operands(*tensors).values
            grad = values.new_zeros(()).expand(values.shape)
        if final_grad is not None and options.keys_first:
            final_grad = final_grad.mT
        forward = (tensors, labels, cu_seqlens, ctx.numbers, options.softplus, kept, ungated)
        remaining = iter(chunked_scan_backward(*forward, grad, final_grad, needs, ctx.backend))
        return None, None, None, None, None, *[next(remaining) if needed else None for needed in needs]
