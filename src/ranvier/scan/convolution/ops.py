"""The causal convolution's registered ops, their fakes, and autograd. `x` is (b, l, d)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import backends, checks, ops
from ranvier.scan import packing


def run(x: Tensor, weight: Tensor, bias: Any, labels: Any, cu_seqlens: Any, silu: bool, backend: str) -> Tensor:
    return ops.apply(_Convolution, x, weight, bias, labels, cu_seqlens, silu, backend)


def _new_like(x: Tensor, backend: str) -> Tensor:
    if backend == "triton" and x.stride(1) == 1 and x.stride(2) > 1:
        return x.new_empty(x.mT.shape).mT
    return x.new_empty(x.shape)


def _sequences(x: Tensor, labels: Tensor | None, cu_seqlens: Tensor | None, backend: str) -> tuple[Any, Any]:
    """Contiguous int64 labels, and on a GPU a flag that is set if the offsets are malformed. Either may be None."""
    if cu_seqlens is None:
        return None if labels is None else labels.long().contiguous(), None
    offsets = packing.safe_offsets(cu_seqlens, x.shape[1], backend)
    return torch.searchsorted(offsets[:-1], torch.arange(x.shape[1], device=x.device), right=True), offsets[-1:]


@ops.register(lambda x, *rest: _new_like(x, rest[-1]))
def causal_conv1d_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor | None,
    cu_seqlens: Tensor | None,
    silu: bool,
    backend: str,
) -> Tensor:
    y, dtype = _new_like(x, backend), checks.working_dtype(x, weight, bias)
    sequences = _sequences(x, labels, cu_seqlens, backend)
    backends.kernels(__package__, backend).convolve(x, weight, bias, *sequences, y, dtype, silu=silu)
    return y


def _new_grads(x: Tensor, weight: Tensor, bias: Any, *rest: Any) -> list[Tensor]:
    needs, backend = rest[-2:]
    grads = [_new_like(x, backend)] if needs[0] else []
    return grads + [own.new_empty(own.shape) for own, needed in zip((weight, bias), needs[1:], strict=True) if needed]


@ops.register(_new_grads)
def causal_conv1d_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor | None,
    cu_seqlens: Tensor | None,
    grad: Tensor,
    silu: bool,
    needs: Sequence[bool],
    backend: str,
) -> list[Tensor]:
    """Take the gradient back through the activation, summing those of the parameters, then convolve it backwards."""
    grads, dtype = _new_grads(x, weight, bias, needs, backend), checks.working_dtype(x, weight, bias)
    convolve, sequences = backends.kernels(__package__, backend).convolve, _sequences(x, labels, cu_seqlens, backend)
    inner_grad, wants_sums = _new_like(x, backend) if silu and needs[0] else None, needs[1] or needs[2]
    if wants_sums or inner_grad is not None:
        shares = convolve(x, weight, bias, *sequences, inner_grad, dtype, silu=silu, grad=grad, sums=wants_sums)
        if wants_sums:
            sums = shares.sum(0)
            if needs[1]:
                grads[needs[0]].copy_(sums[:-1].T)
            if needs[2]:
                grads[-1].copy_(sums[-1])
    if needs[0]:
        convolve(grad if inner_grad is None else inner_grad, weight, None, *sequences, grads[0], dtype, reverse=True)
    return grads


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        ctx.save_for_backward(*arguments[:5])
        ctx.silu, ctx.backend = arguments[5:]
        return causal_conv1d_forward(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ops.refuse_double_backward("causal_conv1d")
        needs = ctx.needs_input_grad[:3]
        x, weight, bias, labels, offsets = ctx.saved_tensors
        remaining = iter(causal_conv1d_backward(x, weight, bias, labels, offsets, grad, ctx.silu, needs, ctx.backend))
        return *[next(remaining) if needed else None for needed in needs], None, None, None, None
