"""The registered ops of the element-wise scan, their fakes, and autograd."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import backends, ops
from ranvier.scan import packing
from ranvier.scan.linear.problem import Options, Tensors, new_sums, sums_over_time


def state_shape(shape: Sequence[int], dim: int, cu_seqlens: Tensor | None) -> tuple[int, ...]:
    rest = (*shape[:dim], *shape[dim + 1 :])
    return rest if cu_seqlens is None else (cu_seqlens.shape[0] - 1, *rest[1 if dim else 0 :])


def _offsets(cu_seqlens: Tensor | None, length: int, backend: str) -> tuple[Tensor | None, int]:
    if cu_seqlens is None:
        return None, 0
    return packing.safe_offsets(cu_seqlens, length, backend), cu_seqlens.shape[0] - 1


def _like(x: Tensor, other: Tensor, dtype: torch.dtype) -> Tensor:
    """A dense tensor in the layout of `x`, or of `other` where `x` is a broadcast and has none."""
    return torch.empty_like(other if 0 in x.stride() and other.shape == x.shape else x, dtype=dtype)


def _forward_results(x: Tensor, a: Tensor, h0: Any, cu_seqlens: Any, dim: int, *rest: Any) -> tuple[Tensor, Tensor]:
    y_dtype, dtype = rest[2:4]
    return _like(x, a, y_dtype), x.new_empty(state_shape(x.shape, dim, cu_seqlens), dtype=dtype)


@ops.register(_forward_results)
def linear_scan_forward(
    x: Tensor,
    a: Tensor,
    h0: Tensor | None,
    cu_seqlens: Tensor | None,
    dim: int,
    log_decay: bool,
    reverse: bool,
    y_dtype: torch.dtype,
    dtype: torch.dtype,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """`x` has the full shape. Returns y and the final state."""
    offsets, sequences = _offsets(cu_seqlens, x.shape[dim], backend)
    y, final = _forward_results(x, a, h0, cu_seqlens, dim, log_decay, reverse, y_dtype, dtype)
    options = Options(dim, log_decay, reverse, False, dtype, sequences)
    backends.kernels(__package__, backend).run(Tensors(x, a, y, None, None, h0, final, None), offsets, options)
    return y, final


def _backward_fake(dy: Tensor, dfinal: Any, a: Tensor, y: Any, h0: Any, cu_seqlens: Any, dim: int, *rest: Any) -> Any:
    _, _, x_dtype, dtype, needs, _ = rest
    grads = (
        _like(dy if y is None else y, a, x_dtype),
        torch.empty_like(a) if a.shape == dy.shape else a.new_empty(a.shape),
        dy.new_empty(state_shape(dy.shape, dim, cu_seqlens), dtype=dtype),
    )
    return [grad for grad, need in zip(grads, needs, strict=True) if need]


@ops.register(_backward_fake)
def linear_scan_backward(
    dy: Tensor,
    dfinal: Tensor | None,
    a: Tensor,
    y: Tensor | None,
    h0: Tensor | None,
    cu_seqlens: Tensor | None,
    dim: int,
    log_decay: bool,
    reverse: bool,
    x_dtype: torch.dtype,
    dtype: torch.dtype,
    needs: Sequence[bool],
    backend: str,
) -> list[Tensor]:
    """The gradients of x, a and the full h0 that `needs` marks. Only that of a needs `y` and `h0`."""
    shape, kernels = dy.shape, backends.kernels(__package__, backend)
    offsets, sequences = _offsets(cu_seqlens, shape[dim], backend)
    options = Options(dim, log_decay, reverse, True, dtype, sequences)
    dx = _like(dy if y is None else y, a, x_dtype) if needs[0] else None
    dh0 = dy.new_empty(state_shape(shape, dim, cu_seqlens), dtype=dtype) if needs[2] else None
    if y is None:
        da = None
    elif a.shape == shape:
        da = torch.empty_like(a)
    elif sums_over_time(a.shape, shape, dim):
        da = new_sums(dy, a, options, kernels.slot_count(y, options))
    else:
        da = torch.empty_like(y, dtype=dtype if a.is_complex() else dtype.to_real())
    dfinal = None if dfinal is None else dfinal.resolve_conj().resolve_neg()
    kernels.run(Tensors(dy.resolve_conj().resolve_neg(), a, dx, y, da, dfinal, dh0, h0), offsets, options)
    if da is not None and a.shape != shape:
        da = da.sum_to_size(a.shape).to(a.dtype).contiguous()
    return [grad for grad in (dx, da, dh0) if grad is not None]


class LinearScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, h0: Any, cu_seqlens: Any, options: Any) -> tuple[Tensor, Tensor]:
        y, final = linear_scan_forward(x, a, h0, cu_seqlens, *options)
        needs_a = ctx.needs_input_grad[1]
        ctx.save_for_backward(a, y if needs_a else None, h0 if needs_a else None, cu_seqlens)
        ctx.options, ctx.x_dtype, ctx.shape = options, x.dtype, x.shape
        ctx.real_h0 = h0 is not None and not h0.is_complex()
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return y, final

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
        ops.refuse_double_backward("linear_scan")
        (dim, log_decay, reverse, y_dtype, dtype, backend), needs = ctx.options, ctx.needs_input_grad[:3]
        a, y, h0, cu_seqlens = ctx.saved_tensors
        if dy is None:
            dy = a.new_zeros((), dtype=y_dtype).expand(ctx.shape)
        found = linear_scan_backward(
            dy, dfinal, a, y, h0, cu_seqlens, dim, log_decay, reverse, ctx.x_dtype, dtype, needs, backend
        )
        remaining = iter(found)
        dx, da, dh0 = [next(remaining) if need else None for need in needs]
        return dx, da, dh0.real if dh0 is not None and ctx.real_h0 else dh0, None, None
