"""The element-wise scan on the CPU. A task takes a run of neighbouring rows through one sequence."""

import math
from functools import lru_cache, partial
from typing import Any

from torch import Tensor

from ranvier.runtime import control, cpu
from ranvier.runtime.maths import staged, xp
from ranvier.runtime.strides import ceil_div, merge_axes
from ranvier.scan import numbers_cpu
from ranvier.scan.linear.problem import Options, Tensors, describe, geometry, sums_over_time
from ranvier.scan.numbers import add, conjugate, exponential, multiply
from ranvier.scan.numbers_cpu import (
    constant,
    drain,
    extent,
    fill,
    flushed,
    get,
    in_order,
    pieces,
    put,
    read,
    window,
    write,
)

# Set by each launch.
LOG = BACKWARD = SUMS = False
PARTS = 1

_STEPS = 64
_LONGEST_RUN = 2048


@staged
def _windows(tensors, layouts, sizes, row, down, scratch):
    indices = []
    for size in sizes[::-1]:
        indices, row = [row % size, *indices], row // size
    views = []
    for position, (tensor, layout) in enumerate(zip(tensors, layouts, strict=True)):
        if tensor is not None:
            offset = sum(index * stride for index, stride in zip(indices, layout[2:], strict=True))
            tensor = window(tensor, offset, *layout[:2], scratch + position * _STEPS * PARTS * xp.LANES, down)
        views.append(tensor)
    return views


@staged
def _kernel(task, tensors, layouts, sizes, offsets, extents, down, scratch):
    """See `problem.Tensors`. `down` goes from the last step to the first."""
    length, width, run, sequences = extents
    runs = (width + run - 1) // run
    sequence, lowest, row = task % sequences, task // sequences % runs * run, task // sequences // runs
    highest = xp.minimum(width, lowest + run)
    _, start, stop, _ = extent(offsets, sequence, length, 1)
    source, a, target, y, da, entering, leaving, h0 = _windows(tensors, layouts, sizes, row, down, scratch)
    states = scratch + 6 * _STEPS * PARTS * xp.LANES
    sums = states + run * PARTS

    def vectors():
        for lane in control.loop(lowest, highest, xp.LANES):
            yield (lane - lowest) // xp.LANES, lane, highest - lane

    def state_of(view, lane, count):
        return constant(0.0) if view is None else read(view, sequence, 0, lane, count)

    for index, lane, count in vectors():
        put(states, index, state_of(entering, lane, count))
        put(sums, index, constant(0.0))

    def step(first, k, read_before=None):
        for index, lane, count in vectors():
            gate, value = read(a, first, k, lane, count), read(source, first, k, lane, count)
            gate = exponential(gate) if LOG else gate
            if BACKWARD:
                result = add(get(states, index), value)
                state = multiply(conjugate(gate), result)
            else:
                state = result = add(multiply(gate, get(states, index)), value)
            if da is not None:
                term = multiply(state if LOG else result, conjugate(read_before(lane, count)))
                if SUMS:
                    put(sums, index, add(get(sums, index), term))
                else:
                    write(da, first, k, lane, count, term)
            put(states, index, state)
            write(target, first, k, lane, count, result)

    # The forward pass read h0 at this step, and y of the step `shift` further on at the others.
    origin, shift = xp.where(down, start, stop - 1), xp.where(down, -1, 1)
    for _, first, steps in pieces(start, stop, _STEPS, down):
        earliest = xp.maximum(first + shift, start)
        for view in (source, a):
            fill(view, first, steps, lowest, highest - lowest)
        fill(y, earliest, xp.minimum(first + steps + shift, stop) - earliest, lowest, highest - lowest)
        for k in in_order(steps, down):
            with control.when(da is None or first + k != origin):
                step(first, k, partial(read, y, earliest, first + k + shift - earliest))
            if da is not None:
                with control.when(first + k == origin):
                    step(first, k, partial(state_of, h0))
        for view in (target, None if SUMS else da):
            drain(view, first, steps, lowest, highest - lowest)
        for index, _, _ in vectors():
            put(states, index, flushed(get(states, index)))
    for index, lane, count in vectors():
        write(leaving, sequence, 0, lane, count, get(states, index))
        write(da if SUMS else None, sequence, 0, lane, count, get(sums, index))


def slot_count(y: Tensor, options: Options) -> int:
    return max(options.sequences, 1)


@lru_cache(maxsize=1024)
def _plan(shapes: tuple[Any, ...], options: Options, threads: int) -> tuple[Any, ...]:
    """View the other axes as rows that every tensor crosses at an even stride, and cut the rows into runs."""
    all_sizes, strides = describe(shapes, options)
    (*sizes, width), merged = merge_axes(all_sizes, [own[1] for own in strides if own])
    sums = shapes[4] is not None and sums_over_time(shapes[1][0], shapes[0][0], options.dim)
    padding = max(2 - len(sizes), 0)  # so that the usual ranks share one compiled variant
    layouts: list[Any] = []
    remaining = iter(merged)
    for position, own in enumerate(strides):
        if own is None:
            layouts.append(())
            continue
        *outer, stride = next(remaining)
        # States and sums are touched once, so they take any stride at run time.
        lanes = numbers_cpu.lanes_of(stride, own[0]) if position < 5 - sums else stride
        layouts.append((own[0], lanes, *[0] * padding, *outer))
    sequences, rows, length = max(options.sequences, 1), math.prod(sizes), shapes[0][0][options.dim]
    parallel = length * rows * width >= cpu.PARALLEL_WORK
    runs = max(ceil_div(width, _LONGEST_RUN), ceil_div(threads if parallel else 1, max(rows, 1)))
    apart = any(layout[1] not in (None, ()) and layout[0] for layout in layouts[: 5 - sums] if layout)
    run = cpu.LANES * (1 if apart else max(ceil_div(width, runs * cpu.LANES), 1))
    scratch = cpu.Scratch(2 * (6 * _STEPS * cpu.LANES + 2 * run), options.dtype.to_real())
    flags = {"LOG": options.log_decay, "BACKWARD": options.backward, "SUMS": sums, "parallel": parallel}
    tasks = sequences * rows * ceil_div(width, run)
    geometry = (tuple(layouts), (*[1] * padding, *sizes))
    return tasks, geometry, (length, width, run, sequences), scratch, flags | numbers_cpu.constants(options.dtype)


def run(tensors: Tensors, offsets: Tensor | None, options: Options) -> None:
    tasks, layouts, extents, scratch, constants = _plan(geometry(tensors), options, cpu.thread_count())
    arguments = [None if tensor is None else numbers_cpu.argument(tensor) for tensor in tensors]
    down = options.reverse != options.backward
    cpu.launch(_kernel, tasks, arguments, *layouts, offsets, extents, down, scratch, **constants)
