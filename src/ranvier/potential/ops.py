"""The registered operations and their derivatives."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ranvier.potential import reference
from ranvier.potential.layout import Layout, Wanted, arrange, flattenable
from ranvier.runtime import backends
from ranvier.runtime.checks import FLOATS, working_dtype
from ranvier.runtime.ops import refuse_double_backward, register

#: Second derivatives in the parameters are taken in PyTorch, this many element-components at a time.
_BLOCK_TERMS = {"cpu": 1 << 17, "cuda": 1 << 22}
_LARGEST = {dtype: torch.finfo(dtype).max for dtype in FLOATS}


def _like(x: Tensor, wanted: bool) -> Tensor:
    if not wanted:
        return x.new_empty(0)
    channels_last = x.ndim == 4 and x.stride(1) == 1 and x.stride(3) > 1
    return torch.empty_like(x, memory_format=torch.channels_last if channels_last else torch.contiguous_format)


def _fake_forward(x, weights, means, widths, for_potential, for_activation, backend):  # type: ignore[no-untyped-def]
    return _like(x, for_potential), _like(x, for_activation)


@register(_fake_forward)
def mixture_forward(
    x: Tensor, weights: Tensor, means: Tensor, widths: Tensor, for_potential: bool, for_activation: bool, backend: str
) -> tuple[Tensor, Tensor]:
    outputs = _like(x, for_potential), _like(x, for_activation)
    if x.numel():
        parameters = weights, means, widths
        kernels = backends.kernels(__package__, backend)
        kernels.forward(arrange(x, *parameters), flattenable(x), parameters, outputs, working_dtype(x, *parameters))
    return outputs


def _fake_backward(x, weights, means, widths, g_potential, g_activation, needs, backend):  # type: ignore[no-untyped-def]
    parameters = zip((weights, means, widths), needs[1:], strict=True)
    return _like(x, needs[0]), *(tensor.new_zeros(tensor.shape if need else 0) for tensor, need in parameters)


@register(_fake_backward)
def mixture_backward(
    x: Tensor,
    weights: Tensor,
    means: Tensor,
    widths: Tensor,
    g_potential: Tensor | None,
    g_activation: Tensor | None,
    needs: Sequence[bool],
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the first four arguments, each empty unless `needs` asks for it."""
    if not x.numel():
        return _fake_backward(x, weights, means, widths, g_potential, g_activation, needs, backend)
    parameters, wanted = (weights, means, widths), Wanted(*needs)
    layout, dtype = arrange(x, *parameters), working_dtype(x, *parameters)
    grad_x, *by_row = gradients = [
        _like(x, wanted.x),
        *(
            x.new_empty(_room(layout, parameter, count) if count else 0, dtype=dtype)
            for parameter, count in zip(parameters, layout.sum_counts(wanted), strict=True)
        ),
    ]
    if wanted.widths and layout.width_per_element:
        gradients[3] = x.new_empty(layout.sizes, dtype=dtype)
        by_row[2] = gradients[3].movedim((0, 1, 2), layout.order)
    incoming = [None if gradient is None else flattenable(gradient) for gradient in (g_potential, g_activation)]
    # The weights' gradient saturates, at a size that the rows which share them can still add up.
    limit = _LARGEST[dtype] / (2 * layout.rows)
    backends.kernels(__package__, backend).backward(
        layout, flattenable(x), parameters, incoming, gradients, wanted, limit
    )
    return grad_x, _summed(by_row[0], weights, saturate=True), _summed(by_row[1], means), _summed(by_row[2], widths)


def _room(layout: Layout, parameter: Tensor, count: int) -> Sequence[int]:
    """The shape that holds `count` sums for each row: the parameter's own, unless rows share it."""
    return parameter.shape if parameter.numel() == layout.rows * count else (*layout.row_shape, count)


def _summed(by_row: Tensor, parameter: Tensor, saturate: bool = False) -> Tensor:
    if by_row.numel() and by_row.shape != parameter.shape:
        by_row = by_row.sum_to_size(parameter.shape)
    if by_row.dtype != parameter.dtype:
        largest = _LARGEST[parameter.dtype]
        by_row = (by_row.clamp_(-largest, largest) if saturate else by_row).to(parameter.dtype)
    return by_row.contiguous()


class Mixture(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x, weights, means, widths, for_potential, for_activation, backend):  # type: ignore[no-untyped-def]
        potential, activation = mixture_forward(x, weights, means, widths, for_potential, for_activation, backend)
        ctx.save_for_backward(x, weights, means, widths)
        ctx.options = for_potential, for_activation, backend
        ctx.set_materialize_grads(False)
        return potential, activation

    @staticmethod
    def backward(ctx: Any, g_potential, g_activation):  # type: ignore[no-untyped-def]
        for_potential, for_activation, backend = ctx.options
        inputs, needs = ctx.saved_tensors, list(ctx.needs_input_grad[:4])
        g_potential, g_activation = g_potential if for_potential else None, g_activation if for_activation else None
        again = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        grad_x = None
        if needs[0] and g_activation is None and g_potential is not None and (again or not any(needs[1:])):
            # The operation is its own derivative, which keeps a loss on the score in the kernels.
            grad_x = g_potential * Mixture.apply(*inputs, False, True, backend)[1]
            needs[0] = False
        if not any(needs):
            return grad_x, *(None,) * 6
        differentiate: Any = _Gradients.apply if again else mixture_backward
        found = differentiate(*inputs, g_potential, g_activation, needs, backend)
        rest = [gradient if need else None for gradient, need in zip(found[1:], needs[1:], strict=True)]
        return found[0] if needs[0] else grad_x, *rest, None, None, None


class _Gradients(torch.autograd.Function):
    """The backward pass as a function that can be differentiated once more, block by block in bounded memory."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*arguments[:6])
        ctx.needs = arguments[6]
        ctx.set_materialize_grads(False)
        return mixture_backward(*arguments)

    @staticmethod
    def backward(ctx: Any, *directions: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward("the gradient of mixture_potential")
        saved = ctx.saved_tensors
        x = saved[0]
        is_parameter = (False, True, True, True, False, False)

        def three_axes(tensor: Tensor, index: int) -> Tensor:
            if is_parameter[index]:
                return tensor[(None,) * (3 - tensor.ndim)]
            return tensor.reshape(*x.shape[:2], math.prod(x.shape[2:]))

        dtype = working_dtype(*saved)
        given = {index: three_axes(tensor, index) for index, tensor in enumerate(saved) if tensor is not None}
        along = {i: three_axes(v, i) for i, v in enumerate(directions) if v is not None and ctx.needs[i]}
        totals = {index: torch.zeros_like(given[index], dtype=dtype) for index in given if ctx.needs_input_grad[index]}
        components = max(tensor.shape[-1] for tensor in saved[1:4])
        for block in _blocks(given[0].shape, _BLOCK_TERMS.get(x.device.type, 1 << 20) // components) if along else ():

            def cut(tensor: Tensor, index: int, block: tuple[slice, ...] = block) -> Tensor:
                axes = zip(block[: 2 if is_parameter[index] else 3], tensor.shape, strict=False)
                return tensor[tuple(part if size > 1 else slice(None) for part, size in axes)]

            leaves = {index: cut(tensor, index).detach().to(dtype).requires_grad_() for index, tensor in given.items()}
            with torch.enable_grad():
                results = reference.mixture_potential(*(leaves[index] for index in range(4)))
                loss = [(result * leaves[i]).sum() for i, result in enumerate(results, 4) if i in leaves]
                first = torch.autograd.grad(loss, [leaves[index] for index in along], create_graph=True)
                vectors = [cut(direction, index).to(dtype) for index, direction in along.items()]
                second = torch.autograd.grad(first, [leaves[i] for i in totals], vectors, materialize_grads=True)
            for (index, total), part in zip(totals.items(), second, strict=True):
                cut(total, index).add_(part)
        return tuple(totals[i].reshape(saved[i].shape).to(saved[i].dtype) if i in totals else None for i in range(8))


def _blocks(shape: Sequence[int], elements: int) -> Iterator[tuple[slice, ...]]:
    """Slices that cover `shape` with at most about `elements` in each."""
    slices: list[list[slice]] = []
    for size in reversed(shape):
        step = max(1, min(size, elements))
        elements //= step
        slices.insert(0, [slice(start, start + step) for start in range(0, size, step)])
    return itertools.product(*slices)
