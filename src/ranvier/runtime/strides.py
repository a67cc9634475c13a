"""Stride arithmetic that lets kernels walk tensors of any layout without copying them."""

from collections.abc import Sequence


def broadcast_strides(shape: Sequence[int], strides: Sequence[int], ndim: int) -> tuple[int, ...]:
    """The strides of a tensor expanded to `ndim` axes: 0 wherever it is repeated."""
    own = tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
    return (0,) * (ndim - len(own)) + own


def merge_axes(sizes: Sequence[int], operands: Sequence[Sequence[int]]) -> tuple[list[int], list[list[int]]]:
    """Fuse neighbouring axes that every operand steps through evenly. At least one axis is left.

    `operands` holds one stride an axis for each tensor. Returns the new sizes and strides, outermost first.
    """
    merged_sizes: list[int] = []
    merged: list[list[int]] = [[] for _ in operands]
    for axis, size in enumerate(sizes):
        if size == 1:
            continue
        if merged_sizes and all(new[-1] == old[axis] * size for new, old in zip(merged, operands, strict=True)):
            size *= merged_sizes.pop()
            for new in merged:
                new.pop()
        merged_sizes.append(size)
        for new, old in zip(merged, operands, strict=True):
            new.append(old[axis])
    return (merged_sizes, merged) if merged_sizes else ([1], [[1] for _ in operands])


def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + denominator - 1) // denominator


def next_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()
