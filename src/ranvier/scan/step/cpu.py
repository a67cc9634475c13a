"""The decoding step on the CPU: a task updates a block of channels, with neighbouring states in a vector."""

from functools import lru_cache
from typing import Any

from torch import Tensor

from ranvier.runtime import control, cpu
from ranvier.runtime.maths import staged, xp
from ranvier.runtime.strides import ceil_div
from ranvier.scan import arguments, numbers_cpu
from ranvier.scan.numbers import exp, silu, softplus
from ranvier.scan.numbers_cpu import flushed, load_number, store_number
from ranvier.scan.step.problem import describe, geometry

# Set by each launch.
SOFTPLUS = False


@staged
def _kernel(task, tensors, strides, lanes, indices, sizes):
    _, _, heads, channels, states, per_group = sizes
    blocks = (channels + xp.LANES - 1) // xp.LANES
    batch, head, first = task // blocks // heads, task // blocks % heads, task % blocks * xp.LANES
    count, slot = xp.minimum(channels - first, xp.LANES), batch if indices is None else indices[0][batch * indices[1]]

    def at(position, row=batch, group=head, d=first):
        return tensors[position] + (
            row * strides[position][0] + group * strides[position][1] + d * strides[position][2]
        )

    def column(position):
        return xp.load(at(position), count, strides[position][2])

    def row(pointer, position, n):
        stride = lanes[position]
        return load_number((pointer,), n * strides[position][3], states - n, stride)[0]

    x, size = column(2), column(3) if tensors[9] is None else column(3) + column(9)
    size = softplus(size) if SOFTPLUS else size
    out, drive = control.Cell(xp.full(0.0)), size * x
    for d in control.loop(0, xp.where(slot < 0, 0, count)):
        held, total = at(0, row=slot, d=first + d), control.Cell(xp.full(0.0))
        for n in control.loop(0, states, xp.LANES):
            b, c = (row(at(position, group=head // per_group), position, n) for position in (5, 6))
            new = exp(size[d] * row(at(4, d=first + d), 4, n)) * row(held, 0, n) + drive[d] * b
            store_number((held,), n * strides[0][3], flushed((new,)), states - n, lanes[0])
            total.value += xp.where(xp.arange() < states - n, new * c, 0.0)
        out.value = xp.where(xp.arange() == d, xp.sum(total.value), out.value)
    y = out.value if tensors[7] is None else out.value + column(7) * x
    y = y if tensors[8] is None else y * silu(column(8))
    xp.store(at(1), xp.where(slot < 0, 0.0, y), count, strides[1][2])


@lru_cache(maxsize=1024)
def _plan(key: tuple[Any, ...]) -> tuple[Any, ...]:
    sizes, strides, dtype = describe(key)
    _, batch, heads, channels, states, _ = sizes
    options = numbers_cpu.constants(dtype) | {"parallel": batch * heads * channels * states >= cpu.PARALLEL_WORK}
    lanes = [numbers_cpu.lanes_of(own[3]) for own in strides[:7]]
    return batch * heads * ceil_div(channels, cpu.LANES), strides, lanes, sizes, options


def run(tensors: tuple[Any, ...], indices: Tensor | None, softplus: bool) -> None:
    tasks, strides, lanes, sizes, options = _plan(geometry(tensors))
    if indices is not None:
        arguments.check_indices(indices, sizes[0])
    rows = None if indices is None else (indices, indices.stride(0))
    cpu.launch(_kernel, tasks, tensors, strides, lanes, rows, sizes, SOFTPLUS=softplus, **options)
