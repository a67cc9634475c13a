"""Cuts neurons into runs of neighbours, one for each task of a CPU kernel, and reads and writes a run in any layout.

Kernels are staged whole. They see a tensor as a view `(pointer, time stride, lane stride)`, where a stride of None is
1 and one of `()` is 0. A sequence whose steps lie side by side has no use for vectors of neurons, so a window of its
steps is transposed into scratch memory: see `fetch` and `flush`.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import control, cpu
from ranvier.runtime.maths import divide, xp
from ranvier.runtime.strides import ceil_div, merge_axes
from ranvier.spiking.engine.space import Space

LONGEST_RUN = 1024
#: The most steps that `fetch` and `flush` take at once.
WINDOW = 32
# Each neuron of a transposed run holds a cache line or two.
_LONGEST_TRANSPOSED_RUN = 64


def locate(task, extent):
    """A task's place (for `seek`), its first neuron's number, and how many neurons it has."""
    width, run, sizes, spare = extent
    runs = (width + run - 1) // run
    row, start, indices = task // runs, task % runs * run, []
    first = row * width + start
    for size in sizes[::-1]:
        indices, row = [row % size, *indices], row // size
    return (indices, start, spare, run, []), first, xp.minimum(run, width - start)


def seek(operands, place):
    """Turn `(tensor, layout)` pairs into views of the task's run. Floats and None pass through."""
    indices, start, spare, run, taken = place
    views = []
    for operand in operands:
        if isinstance(operand, tuple):
            pointer, (time_stride, lane_stride, *strides) = operand
            for index, stride in zip(indices, strides, strict=True):
                pointer = pointer + index * stride
            operand = (pointer + _scaled(start, lane_stride), time_stride, lane_stride)
            if time_stride is None:
                operand += (spare + len(taken) * WINDOW * run, run)
                taken.append(operand)
        views.append(operand)
    return views


def _scaled(index, stride):
    return index if stride is None else 0 if isinstance(stride, tuple) else index * stride


def _at(view, t, lane):
    return view[0] + (_scaled(t, view[1]) + _scaled(lane, view[2]))


def read(views, t, lane, count):
    """A vector of each view. Its lanes from `count` on hold no neuron."""
    vectors = []
    for view in views:
        if not isinstance(view, tuple):
            vectors.append(xp.full(view))
        elif isinstance(view[2], tuple):
            vectors.append(xp.full(_at(view, t, lane)[0]))
        else:
            vectors.append(xp.load(_at(view, t, lane), count - lane, view[2]))
    return vectors


def write(views, vectors, t, lane, count):
    for view, vector in zip(views, vectors, strict=False):
        if view is not None:
            xp.store(_at(view, t, lane), vector, count - lane, view[2])


def look_ahead(views, t, lane):
    """The processor's own prefetching starts afresh with each step's run, too late for a short one."""
    for view in views:
        if view[2] is None:
            xp.prefetch(_at(view, t, lane))


def windows(views, first):
    """The views to use for the steps of the window that starts at `first`."""
    return [(view[3] - first * view[4], view[4], None) if view[1] is None else view for view in views]


def fetch(views, first, stop, count, ahead=1):
    """`windows`, filled with the steps before `stop`. `ahead` is -1 if the next window will be the one before."""
    for view in views:
        if view[1] is None:
            for t, lane, rows, whole in _squares(view, first, stop, count, ahead):
                with control.when(whole):
                    _store_transposed(rows, [xp.load(_at(view, t, lane + row)) for row in range(xp.LANES)])
                with control.when(~whole):
                    for row in control.loop(0, xp.minimum(count - lane, xp.LANES)):
                        xp.store(rows[0] + row * view[4], xp.load(_at(view, t, lane + row), stop - t))
                    _store_transposed(rows, [xp.load(row) for row in rows])
    return windows(views, first)


def flush(views, first, stop, count, ahead=1):
    """Complete the writes made through `windows`."""
    for view in views:
        if view[1] is None:
            for t, lane, rows, whole in _squares(view, first, stop, count, ahead):
                vectors = [xp.load(row) for row in rows]
                with control.when(whole):
                    _store_transposed([_at(view, t, lane + row) for row in range(xp.LANES)], vectors)
                with control.when(~whole):
                    _store_transposed(rows, vectors)
                    for row in control.loop(0, xp.minimum(count - lane, xp.LANES)):
                        xp.store(_at(view, t, lane + row), xp.load(rows[0] + row * view[4]), stop - t)


def _squares(view, first, stop, count, ahead):
    """Yields each square's first step and lane, its rows in the window, and whether the sequence fills it."""
    _, _, lane_stride, window, run = view
    # What is needed next: these neurons' next window or, if their sequence is short, the next run.
    later = xp.where(lane_stride > WINDOW, ahead * WINDOW, run * lane_stride)
    for lane in control.loop(0, count, xp.LANES):
        for t in control.loop(first, stop, xp.LANES):
            for row in range(xp.LANES):
                xp.prefetch(_at(view, t + later, lane + row))
            rows = [window + ((t - first + row) * run + lane) for row in range(xp.LANES)]
            yield t, lane, rows, (count - lane >= xp.LANES) & (stop - t >= xp.LANES)


def _store_transposed(pointers, rows):
    """Interleaving the upper rows with the lower, once for each bit of their number, transposes a square."""
    half = xp.LANES // 2
    picks = [[start + i + side for i in range(half) for side in (0, xp.LANES)] for start in (0, half)]
    for _ in range(half.bit_length()):
        rows = [xp.shuffle(rows[row], rows[row + half], lanes) for row in range(half) for lanes in picks]
    for pointer, vector in zip(pointers, rows, strict=True):
        xp.store(pointer, vector)


@lru_cache(maxsize=1024)
def _plan(
    space: Space, geometry: tuple[Any, ...], threads: int, longest: int
) -> tuple[int, int, tuple[int, ...], tuple[Any, ...], int]:
    """View the neurons as rows that every tensor crosses at an even stride, and cut the rows into runs."""
    time_strides, strides = zip(*(space.strides(*tensor) for tensor in geometry), strict=True)
    (*sizes, width), merged = merge_axes(space.sizes, strides)
    padding = max(2 - len(sizes), 0)  # so that the usual ranks share one compiled variant
    layouts = []
    for (shape, _), time_stride, (*outer, lane) in zip(geometry, time_strides, merged, strict=True):
        steps: tuple[Any, Any] = (time_stride, lane)
        if len(shape) == len(space.shape):  # only a sequence's strides are worth a variant of the kernel
            steps = (
                (time_stride, (None if lane else ())) if lane < 2 else (None if time_stride == 1 else time_stride, lane)
            )
        layouts.append((*steps, *[0] * padding, *outer))
    if transposed := sum(layout[0] is None for layout in layouts):
        longest = min(longest, _LONGEST_TRANSPOSED_RUN)
    runs = max(ceil_div(width, longest), ceil_div(threads * width, space.neurons))
    run = cpu.LANES * ceil_div(width, runs * cpu.LANES)
    return width, run, (*[1] * padding, *sizes), tuple(layouts), transposed * WINDOW * run


class Runs:
    """The tasks for a space that has neurons. `groups` are nested tuples; each tensor in them gets its layout."""

    def __init__(self, space: Space, groups: tuple[Any, ...], longest: int = LONGEST_RUN) -> None:
        geometry: list[Any] = []
        _paired(groups, lambda tensor: geometry.append((tensor.shape, tensor.stride())))
        self.parallel = space.steps * space.neurons >= cpu.PARALLEL_WORK
        width, self.run, sizes, layouts, self._spare = _plan(
            space, tuple(geometry), cpu.thread_count() if self.parallel else 1, longest
        )
        remaining = iter(layouts)
        self._extent = (width, self.run, sizes)
        self._arguments = (space.steps, *_paired(groups, lambda _: next(remaining)))
        self.tasks = space.neurons // width * ceil_div(width, self.run)

    def launch(self, kernel: Any, extra: tuple[Any, ...], scratch: int, dtype: torch.dtype, **constants: Any) -> None:
        """Run `kernel(task, extent, steps, *groups, extra, scratch)`."""
        cpu.launch(
            kernel,
            self.tasks,
            *((*self._extent, cpu.Scratch(self._spare, dtype)), *self._arguments, extra, cpu.Scratch(scratch, dtype)),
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
