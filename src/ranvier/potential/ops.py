"""The registered operations and their derivatives."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ranvier.potential import reference
from ranvier.potential.layout import Layout, Wanted, arrange, channels_last, flattenable
from ranvier.runtime import backends
from ranvier.runtime.checks import working_dtype
from ranvier.runtime.ops import refuse_double_backward, register

#: Second derivatives in the parameters are taken in PyTorch, this many element-components at a time.
_BLOCK_TERMS = {"cpu": 1 << 17, "cuda": 1 << 22}


def _like(x: Tensor) -> Tensor:
    return torch.empty_like(
        x, memory_format=torch.channels_last if channels_last(x.stride()) else torch.contiguous_format
    )


def _fake_forward(x, weights, means, widths, for_potential, for_activation, backend):  # type: ignore[no-untyped-def]
    return _like(x) if for_potential else x.new_empty(0), _like(x) if for_activation else x.new_empty(0)


@register(_fake_forward)
def mixture_forward(
    x: Tensor, weights: Tensor, means: Tensor, widths: Tensor, for_potential: bool, for_activation: bool, backend: str
) -> tuple[Tensor, Tensor]:
    outputs = _fake_forward(x, weights, means, widths, for_potential, for_activation, backend)
    if x.numel():
        x, parameters, wanted = flattenable(x), (weights, means, widths), (for_potential, for_activation)
        backends.kernels(__package__, backend).forward(arrange(x, *parameters), x, parameters, outputs, wanted)
    return outputs


def _fake_backward(x, weights, means, widths, g_potential, g_activation, needs, backend):  # type: ignore[no-untyped-def]
    parameters = itertools.compress((weights, means, widths), needs[1:])
    return ([_like(x)] if needs[0] else []) + [parameter.new_zeros(parameter.shape) for parameter in parameters]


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
) -> list[Tensor]:
    """Those gradients of the first four arguments that `needs` asks for."""
    if not x.numel():
        return _fake_backward(x, weights, means, widths, g_potential, g_activation, needs, backend)
    gradients = [_like(x) if needs[0] else None]
    x, parameters = flattenable(x), (weights, means, widths)
    layout = arrange(x, *parameters)
    wanted, shapes, final = _room(layout, *needs)
    gradients += [None if shape is None else x.new_empty(shape, dtype=layout.dtype) for shape in shapes]
    incoming = [None if gradient is None else flattenable(gradient) for gradient in (g_potential, g_activation)]
    backends.kernels(__package__, backend).backward(layout, x, parameters, incoming, gradients, wanted)
    for index, parameter in enumerate(parameters):
        by_row = gradients[index + 1]
        if by_row is not None and not (final[index] and parameter.dtype == layout.dtype):
            gradients[index + 1] = _summed(layout, by_row, parameter, index)
    return [gradient for gradient in gradients if gradient is not None]


@lru_cache(1024)
def _room(layout: Layout, *needs: bool) -> tuple[Wanted, list[Any], list[bool]]:
    """The shape in which the kernels leave each parameter's gradient, and whether it is the parameter's own."""
    wanted = Wanted(*needs)
    own = list(zip(layout.parameter_shapes, layout.sum_counts(wanted), strict=True))
    final = [math.prod(shape) == layout.rows * count for shape, count in own]
    shapes: list[Any] = [
        tuple(shape) if whole else (*layout.row_shape, count) if count else None
        for (shape, count), whole in zip(own, final, strict=True)
    ]
    if wanted.widths and layout.width_per_element:
        shapes[2] = layout.sizes
    return wanted, shapes, final


def _summed(layout: Layout, by_row: Tensor, parameter: Tensor, index: int) -> Tensor:
    """Add up over the rows, or the elements, that share a parameter. The weights' gradient saturates in their dtype."""
    if index == 2 and layout.width_per_element:
        by_row = by_row.movedim((0, 1, 2), layout.order)
    if by_row.shape != parameter.shape:
        by_row = by_row.sum_to_size(with_components(parameter, index).shape).reshape(parameter.shape)
    if index == 0 and parameter.dtype != by_row.dtype:
        largest = min(torch.finfo(parameter.dtype).max, torch.finfo(by_row.dtype).max)
        by_row = by_row.clamp(-largest, largest)
    return by_row.to(parameter.dtype).contiguous()


def with_components(parameter: Tensor, index: int) -> Tensor:
    """One of the weights, means and widths, with an axis of components last, which 1-D widths lack."""
    return parameter[:, None] if index == 2 and parameter.ndim == 1 else parameter


class Mixture(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x, weights, means, widths, *options):  # type: ignore[no-untyped-def]
        ctx.save_for_backward(x, weights, means, widths)
        ctx.options = options
        ctx.set_materialize_grads(False)
        return mixture_forward(x, weights, means, widths, *options)

    @staticmethod
    def backward(ctx: Any, g_potential, g_activation):  # type: ignore[no-untyped-def]
        for_potential, for_activation, backend = ctx.options
        inputs, needs = ctx.saved_tensors, list(ctx.needs_input_grad[:4])
        g_potential, g_activation = g_potential if for_potential else None, g_activation if for_activation else None
        again = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        gradients: list[Tensor | None] = [None] * 7
        if needs[0] and g_activation is None and g_potential is not None and (again or not any(needs[1:])):
            # The operation is its own derivative, which keeps a loss on the score in the kernels.
            gradients[0] = g_potential * Mixture.apply(*inputs, False, True, backend)[1]
            needs[0] = False
        if any(needs):
            differentiate: Any = _Gradients.apply if again else mixture_backward
            found = differentiate(*inputs, g_potential, g_activation, needs, backend)
            for index, gradient in zip(_indices(needs), found, strict=True):
                gradients[index] = gradient
        return tuple(gradients)


def _indices(needs: Sequence[bool]) -> list[int]:
    return [index for index in range(4) if needs[index]]


class _Gradients(torch.autograd.Function):
    """The backward pass as a function that can be differentiated once more, block by block in bounded memory."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*arguments[:6])
        ctx.needs = arguments[6]
        ctx.set_materialize_grads(False)
        return tuple(mixture_backward(*arguments))

    @staticmethod
    def backward(ctx: Any, *directions: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward("the gradient of mixture_potential")
        saved = ctx.saved_tensors
        x = saved[0]
        is_parameter = (False, True, True, True, False, False)

        def three_axes(tensor: Tensor, index: int) -> Tensor:
            if is_parameter[index]:
                tensor = with_components(tensor, index - 1)
                return tensor[(None,) * (3 - tensor.ndim)]
            return tensor.reshape(*x.shape[:2], math.prod(x.shape[2:]))

        dtype = working_dtype(*saved)
        given = {index: three_axes(tensor, index) for index, tensor in enumerate(saved) if tensor is not None}
        along = {i: three_axes(v, i) for i, v in zip(_indices(ctx.needs), directions, strict=True) if v is not None}
        totals = {index: torch.zeros_like(given[index], dtype=dtype) for index in given if ctx.needs_input_grad[index]}
        components = max(given[index].shape[-1] for index in (1, 2, 3))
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
