"""The decoding step's tensors as the kernels walk them."""

from typing import Any

import torch

# The axes that each tensor has, out of batch, head, channel and state. B and C have groups for heads.
_AXES = ("bhdn", "bhd", "bhd", "bhd", "hdn", "bhn", "bhn", "hd", "bhd", "hd")


def geometry(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    """For the state, y, x, dt, A, B, C, D, z and the bias: all that `describe` depends on, as a key."""
    dtypes = [tensor.dtype for tensor in tensors if tensor is not None]
    strides = [None if tensor is None else tensor.stride() for tensor in tensors]
    return tensors[0].shape, tensors[5].shape, torch.float64 in dtypes, *strides


def describe(key: tuple[Any, ...]) -> tuple[tuple[int, ...], tuple[Any, ...], torch.dtype]:
    """(pool, batch, heads, channels, states, heads in a group), each tensor's four strides, and the working dtype.

    Where there are no heads, the groups of channels stand in for them.
    """
    (pool, *sizes, states), b_shape, wide, *given = key
    groups = b_shape[1] if len(b_shape) == 3 else 1
    heads, channels = sizes if len(sizes) == 2 else (groups, sizes[0] // groups)
    layouts = []
    for axes, strides in zip(_AXES, given, strict=True):
        if strides is None:
            layouts.append((0,) * 4)
            continue
        own = dict(zip(axes if len(strides) == len(axes) else axes.replace("h", ""), strides, strict=True))
        own.setdefault("h", own.get("d", 0) * channels)
        layouts.append(tuple(own.get(axis, 0) for axis in "bhdn"))
    shape = (pool, b_shape[0], heads, channels, states, heads // groups)
    return shape, tuple(layouts), torch.float64 if wide else torch.float32
