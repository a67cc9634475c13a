"""The gated RMS norm's registered ops, their fakes, and autograd. `x` and `z` are (b, l, d)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import backends, ops


def run(x: Tensor, z: Tensor, weight: Tensor, eps: float, size: int, norm_first: bool, backend: str) -> Tensor:
    return ops.apply(_Norm, x, z, weight, eps, size, norm_first, backend)


@ops.register(lambda x, *_: x.new_empty(x.shape))
def gated_rms_norm_forward(
    x: Tensor, z: Tensor, weight: Tensor, eps: float, size: int, norm_first: bool, backend: str
) -> Tensor:
    y = x.new_empty(x.shape)
    backends.kernels(__package__, backend).normalise(x, z, weight, eps, size, norm_first, outputs=y)
    return y


def _new_grads(x: Tensor, z: Tensor, weight: Tensor, grad: Tensor, needs: Sequence[bool], *_: Any) -> list[Tensor]:
    return [own.new_empty(own.shape) for own, needed in zip((x, z, weight), needs, strict=True) if needed]


@ops.register(_new_grads)
def gated_rms_norm_backward(
    x: Tensor,
    z: Tensor,
    weight: Tensor,
    grad: Tensor,
    needs: Sequence[bool],
    eps: float,
    size: int,
    norm_first: bool,
    backend: str,
) -> list[Tensor]:
    grads = _new_grads(x, z, weight, grad, needs)
    x_grad, z_grad = grads[0] if needs[0] else None, grads[needs[0]] if needs[1] else None
    shares = backends.kernels(__package__, backend).normalise(
        x, z, weight, eps, size, norm_first, grad=grad, outputs=x_grad, gate_grads=z_grad, sums=needs[2]
    )
    if needs[2]:
        grads[-1].copy_(shares.sum(0))
    return grads


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, z: Tensor, weight: Tensor, *options: Any) -> Tensor:
        ctx.save_for_backward(x, z, weight)
        ctx.options = options
        return gated_rms_norm_forward(x, z, weight, *options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ops.refuse_double_backward("gated_rms_norm")
        needs = ctx.needs_input_grad[:3]
        x, z, weight = ctx.saved_tensors
        remaining = iter(gated_rms_norm_backward(x, z, weight, grad, needs, *ctx.options))
        return *[next(remaining) if needed else None for needed in needs], None, None, None, None
