"""Loads and stores real and complex numbers (see `numbers`) in Triton, which has no complex type."""

# mypy: disable-error-code="assignment"
import torch
import triton
import triton.language as tl
from torch import Tensor

from ranvier.runtime import gpu
from ranvier.scan import numbers

add, multiply, conjugate, select, exponential = map(
    gpu.lower, (numbers.add, numbers.multiply, numbers.conjugate, numbers.select, numbers.exponential)
)


def argument(tensor: Tensor | None) -> tuple[Tensor, ...] | None:
    """A tensor as `load` and `store` take it. A complex64 travels as an int64, so that it takes one access."""
    if tensor is None:
        return None
    if not tensor.is_complex():
        return (tensor,)
    return (tensor.view(torch.int64),) if tensor.dtype == torch.complex64 else (torch.view_as_real(tensor),) * 2


@triton.jit
def constant(value, like):
    """The real `value` as a number of the kind and shape of `like`."""
    zero = tl.zeros_like(like[0])
    if len(like) == 1:
        return (zero + value,)
    else:
        return (zero + value, zero)


@triton.jit
def zeros(shape, DTYPE: tl.constexpr, COMPLEX: tl.constexpr):
    if COMPLEX:
        return (tl.zeros(shape, DTYPE), tl.zeros(shape, DTYPE))
    else:
        return (tl.zeros(shape, DTYPE),)


@triton.jit
def load(tensor, offset, mask, DTYPE: tl.constexpr, COMPLEX: tl.constexpr):
    """Zero outside `mask`. Offsets count whole numbers."""
    if len(tensor) == 2:
        return tl.load(tensor[0] + 2 * offset, mask, 0.0), tl.load(tensor[0] + 2 * offset + 1, mask, 0.0)
    elif tensor[0].dtype.element_ty == tl.int64:
        bits = tl.load(tensor[0] + offset, mask, 0)
        real, imaginary = bits.to(tl.int32), (bits >> 32).to(tl.int32)
        return real.to(tl.float32, bitcast=True).to(DTYPE), imaginary.to(tl.float32, bitcast=True).to(DTYPE)
    else:
        real = tl.load(tensor[0] + offset, mask, 0.0).to(DTYPE)
        if COMPLEX:
            return real, tl.zeros_like(real)
        else:
            return (real,)


@triton.jit
def store(tensor, offset, number, mask):
    """A real tensor takes the real part."""
    if len(tensor) == 2:
        tl.store(tensor[0] + 2 * offset, number[0], mask)
        tl.store(tensor[0] + 2 * offset + 1, number[1], mask)
    elif tensor[0].dtype.element_ty == tl.int64:
        real = number[0].to(tl.float32).to(tl.uint32, bitcast=True).to(tl.int64)
        imaginary = number[1].to(tl.float32).to(tl.int32, bitcast=True).to(tl.int64)
        tl.store(tensor[0] + offset, real | imaginary << 32, mask)
    else:
        tl.store(tensor[0] + offset, number[0].to(tensor[0].dtype.element_ty), mask)


@triton.jit
def total(number, AXIS: tl.constexpr):
    """The sum along an axis, which is kept."""
    parts = ()
    for i in tl.static_range(len(number)):
        parts += (tl.sum(number[i], AXIS, keep_dims=True),)
    return parts
