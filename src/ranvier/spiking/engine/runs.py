"""Cuts neurons into runs of neighbours, one for each task of a CPU kernel, and reads and writes a run in any layout."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import cpu
from ranvier.runtime.maths import staged, xp
from ranvier.runtime.strides import ceil_div, merge_axes
from ranvier.spiking.engine.space import Space

LONGEST_RUN = 1024


@staged
def divide(numerator, denominator):
    return numerator / denominator


@staged
def locate(task, extent):
    """A task's place (for `seek`), its first neuron's number, and how many neurons it has."""
    width, run, sizes = extent
    runs = (width + run - 1) // run
    row, start = task // runs, task % runs * run
    return (sizes, row, start), row * width + start, xp.minimum(run, width - start)


@staged
def seek(operands, place):
    """Turn `(tensor, layout)` pairs into `(pointer to the run, time stride, lane stride)`. Others pass through."""
    (sizes, row, start), indices = place, []
    for size in sizes[::-1]:
        indices, row = [row % size, *indices], row // size
    views = []
    for operand in operands:
        if isinstance(operand, tuple):
            pointer, (time_stride, lane_stride, *strides) = operand
            for index, stride in zip(indices, strides, strict=True):
                pointer = pointer + index * stride
            operand = (pointer + (start if lane_stride is None else start * lane_stride), time_stride, lane_stride)
        views.append(operand)
    return views


@staged
def _at(view, t, lane):
    return view[0] + (t * view[1] + (lane if view[2] is None else lane * view[2]))


@staged
def read(views, t, lane, count):
    return [xp.load(_at(v, t, lane), count - lane, v[2]) if isinstance(v, tuple) else xp.full(v) for v in views]


@staged
def write(views, vectors, t, lane, count):
    for view, vector in zip(views, vectors, strict=False):
        if view is not None:
            xp.store(_at(view, t, lane), vector, count - lane, view[2])


@lru_cache(maxsize=1024)
def _plan(
    space: Space, geometry: tuple[Any, ...], threads: int, longest: int
) -> tuple[int, int, tuple[int, ...], tuple[Any, ...]]:
    """View the neurons as rows that every tensor crosses at an even stride, and cut the rows into runs."""
    time_strides, strides = zip(*(space.strides(*tensor) for tensor in geometry), strict=True)
    (*sizes, width), merged = merge_axes(space.sizes, strides)
    padding = max(2 - len(sizes), 0)  # so that the usual ranks share one compiled variant
    layouts = tuple(
        (time_stride, None if lane == 1 and len(shape) == len(space.shape) else lane, *[0] * padding, *outer)
        for (shape, _), time_stride, (*outer, lane) in zip(geometry, time_strides, merged, strict=True)
    )
    runs = max(ceil_div(width, longest), ceil_div(threads * width, space.neurons))
    # Lanes that lie apart each hold a cache line, which later steps use again only if the run is short.
    run = cpu.LANES * (1 if layouts[0][1] else ceil_div(width, runs * cpu.LANES))
    return width, run, (*[1] * padding, *sizes), layouts


class Runs:
    """The tasks for a space that has neurons. `groups` are nested tuples; each tensor in them gets its layout."""

    def __init__(self, space: Space, groups: tuple[Any, ...], longest: int = LONGEST_RUN) -> None:
        geometry: list[Any] = []
        _paired(groups, lambda tensor: geometry.append((tensor.shape, tensor.stride())))
        self.parallel = space.steps * space.neurons >= cpu.PARALLEL_WORK
        width, self.run, sizes, layouts = _plan(
            space, tuple(geometry), cpu.thread_count() if self.parallel else 1, longest
        )
        remaining = iter(layouts)
        self.arguments = ((width, self.run, sizes), space.steps, *_paired(groups, lambda _: next(remaining)))
        self.tasks = space.neurons // width * ceil_div(width, self.run)

    def launch(self, kernel: Any, extra: tuple[Any, ...], scratch: int, dtype: torch.dtype, **constants: Any) -> None:
        """Run `kernel(task, extent, steps, *groups, extra, scratch)`."""
        cpu.launch(
            kernel,
            self.tasks,
            *(*self.arguments, extra, cpu.Scratch(scratch, dtype)),
            dtype=dtype,
            parallel=self.parallel,
            # Unfused arithmetic lets backward recompute the very spikes that forward gave.
            contract=False,
            DIVIDE=divide,
            **constants,
        )


def _paired(item: Any, layouts: Any) -> Any:
    if isinstance(item, tuple):
        return tuple([_paired(part, layouts) for part in item])
    return (item, layouts(item)) if isinstance(item, Tensor) else item
