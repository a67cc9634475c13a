"""The time loop on the CPU.

A task takes a run of neighbouring neurons through every step, sweeping the run once a step. Its state and
parameters stay in scratch rows that fit the first-level cache, and the sequences stream through.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import cpu
from ranvier.runtime.maths import staged, xp
from ranvier.runtime.strides import ceil_div, merge_axes
from ranvier.spiking.engine.space import Space, checkpoint_interval

# Set by each launch.
STEP: Any = None
STEP_BACK: Any = None
STATES = 0

_LONGEST_RUN = 1024


@staged
def _divide(numerator, denominator):
    return numerator / denominator


@staged
def _seek(operands, sizes, row, start):
    """Turn `(tensor, layout)` pairs into `(pointer to the run, time stride, lane stride)`. Others pass through."""
    indices = []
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
def _read(views, t, lane, count):
    return [xp.load(_at(v, t, lane), count - lane, v[2]) if isinstance(v, tuple) else xp.full(v) for v in views]


@staged
def _write(views, vectors, t, lane, count):
    for view, vector in zip(views, vectors, strict=False):
        if view is not None:
            xp.store(_at(view, t, lane), vector, count - lane, view[2])


@staged
def _get(scratch, lane, like):
    """A vector of each variable. Scratch holds the vectors of one group of lanes side by side."""
    return [xp.load(scratch + (lane * len(like) + index * xp.LANES)) for index in range(len(like))]


@staged
def _put(scratch, lane, vectors):
    for index, vector in enumerate(vectors):
        xp.store(scratch + (lane * len(vectors) + index * xp.LANES), vector)


@staged
def _parameters(held, lane, views):
    """Floats stay in registers; the loads that would have replaced them are dropped."""
    loaded = _get(held, lane, views)
    return [vector if isinstance(v, tuple) else xp.full(v) for v, vector in zip(views, loaded, strict=True)]


@staged
def _while_active(length, t, lane, count, vectors, others=None):
    if length[0] is None:
        return vectors
    active = _read(length, 0, lane, count)[0] > t
    return [xp.where(active, new, old) for new, old in zip(vectors, others or [0.0] * len(vectors), strict=True)]


@staged
def _checkpoint(checkpoints, chunk, neurons, first):
    return [(checkpoints + ((chunk - 1) * STATES + index) * neurons + first, 0, None) for index in range(STATES)]


@staged
def _advance(xs, initial, parameters, held, state, t, lane, count):
    return STEP(
        _read(xs, t, lane, count), _get(state, lane, initial), _parameters(held, lane, parameters), xp.full(0.0)
    )


def _forward_kernel(task, extent, sizes, inputs, initial, parameters, length, outputs, finals, checkpoints, scratch):
    steps, neurons, width, run, interval = extent
    runs = (width + run - 1) // run
    row, start = task // runs, task % runs * run
    count = min(run, width - start)
    xs, v0, ps = (
        _seek(inputs, sizes, row, start),
        _seek(initial, sizes, row, start),
        _seek(parameters, sizes, row, start),
    )
    ys, last, ends = (
        _seek(outputs, sizes, row, start),
        _seek(finals, sizes, row, start),
        _seek(length, sizes, row, start),
    )
    state, held = scratch, scratch + STATES * run
    for lane in range(0, count, xp.LANES):
        _put(state, lane, _read(v0, 0, lane, count))
        _put(held, lane, _read(ps, 0, lane, count))
    for t in range(steps):
        if checkpoints is not None and t > 0 and t % interval == 0:
            kept = _checkpoint(checkpoints, t // interval, neurons, row * width + start)
            for lane in range(0, count, xp.LANES):
                _write(kept, _get(state, lane, v0), 0, lane, count)
        for lane in range(0, count, xp.LANES):
            results, after = _advance(xs, v0, ps, held, state, t, lane, count)
            _write(ys, _while_active(ends, t, lane, count, results), t, lane, count)
            _put(state, lane, _while_active(ends, t, lane, count, after, _get(state, lane, v0)))
    for lane in range(0, count, xp.LANES):
        _write(last, _get(state, lane, v0), 0, lane, count)


@staged
def _retreat(xs, initial, parameters, held, state, carried, sums, output_grads, input_grads, partial, ends, t, lane, n):
    later = _get(carried, lane, initial)
    arguments = _read(xs, t, lane, n), _get(state, lane, initial), _parameters(held, lane, parameters)
    dxs, earlier, terms = STEP_BACK(*arguments, _read(output_grads, t, lane, n), later, xp.full(0.0))
    _write(input_grads, _while_active(ends, t, lane, n, dxs), t, lane, n)
    _put(carried, lane, _while_active(ends, t, lane, n, earlier, later))
    terms = _while_active(ends, t, lane, n, terms)
    _put(sums, lane, [total + term for total, term in zip(_get(sums, lane, partial), terms, strict=True)])


@staged
def _zeros(like):
    return [xp.full(0.0) for _ in like]


def _backward_kernel(
    task, extent, sizes, inputs, initial, parameters, length, incoming, outgoing, checkpoints, scratch
):
    steps, neurons, width, run, interval = extent
    runs = (width + run - 1) // run
    row, start = task // runs, task % runs * run
    count = min(run, width - start)
    xs, v0, ps = (
        _seek(inputs, sizes, row, start),
        _seek(initial, sizes, row, start),
        _seek(parameters, sizes, row, start),
    )
    dys, dlast = _seek(incoming[0], sizes, row, start), _seek(incoming[1], sizes, row, start)
    dxs, dv0 = _seek(outgoing[0], sizes, row, start), _seek(outgoing[1], sizes, row, start)
    partial, ends = _seek(outgoing[2], sizes, row, start), _seek(length, sizes, row, start)
    carried, states = scratch, scratch + STATES * run
    held = states + interval * STATES * run
    sums = held + len(ps) * run
    for lane in range(0, count, xp.LANES):
        _put(carried, lane, _read(dlast, 0, lane, count))
        _put(held, lane, _read(ps, 0, lane, count))
        _put(sums, lane, _zeros(partial))
    for chunk in range((steps + interval - 1) // interval - 1, -1, -1):
        first = chunk * interval
        stop = min(steps, first + interval)
        kept = _checkpoint(checkpoints, chunk, neurons, row * width + start)
        for lane in range(0, count, xp.LANES):
            _put(states, lane, _read(kept, 0, lane, count) if chunk else _read(v0, 0, lane, count))
        for t in range(first, stop - 1):
            state = states + (t - first) * STATES * run
            for lane in range(0, count, xp.LANES):
                _put(state + STATES * run, lane, _advance(xs, v0, ps, held, state, t, lane, count)[1])
        for t in range(stop - 1, first - 1, -1):
            state = states + (t - first) * STATES * run
            for lane in range(0, count, xp.LANES):
                _retreat(xs, v0, ps, held, state, carried, sums, dys, dxs, partial, ends, t, lane, count)
    for lane in range(0, count, xp.LANES):
        _write(dv0, _get(carried, lane, v0), 0, lane, count)
        _write(partial, _get(sums, lane, partial), 0, lane, count)


@lru_cache(maxsize=1024)
def _plan(space: Space, geometry: tuple[Any, ...], threads: int) -> tuple[int, int, tuple[int, ...], tuple[Any, ...]]:
    """View the neurons as rows that every tensor crosses at an even stride, and cut the rows into runs."""
    time_strides, strides = zip(*(space.strides(*tensor) for tensor in geometry), strict=True)
    (*sizes, width), merged = merge_axes(space.sizes, strides)
    padding = max(2 - len(sizes), 0)  # so that the usual ranks share one compiled variant
    layouts = tuple(
        (time_stride, None if lane == 1 and len(shape) == len(space.shape) else lane, *[0] * padding, *outer)
        for (shape, _), time_stride, (*outer, lane) in zip(geometry, time_strides, merged, strict=True)
    )
    runs = max(ceil_div(width, _LONGEST_RUN), ceil_div(threads * width, space.neurons))
    # Lanes that lie apart each hold a cache line, which later steps use again only if the run is short.
    run = cpu.LANES * (1 if layouts[0][1] else ceil_div(width, runs * cpu.LANES))
    return width, run, (*[1] * padding, *sizes), layouts


def _launch(
    kernel: Any, space: Space, dtype: torch.dtype, groups: Sequence[Any], checkpoints: Any, rows: int, **constants: Any
) -> None:
    if not space.neurons:
        return
    geometry: list[Any] = []

    def paired(item: Any, layouts: Any) -> Any:
        if isinstance(item, tuple):
            return tuple([paired(part, layouts) for part in item])
        return (item, layouts(item)) if isinstance(item, Tensor) else item

    paired(groups, lambda tensor: geometry.append((tensor.shape, tensor.stride())))
    parallel = space.steps * space.neurons >= cpu.PARALLEL_WORK
    width, run, sizes, layouts = _plan(space, tuple(geometry), cpu.thread_count() if parallel else 1)
    remaining = iter(layouts)
    cpu.launch(
        kernel,
        space.neurons // width * ceil_div(width, run),
        (space.steps, space.neurons, width, run, checkpoint_interval(space)),
        sizes,
        *paired(groups, lambda _: next(remaining)),
        checkpoints,
        cpu.Scratch(rows * run, dtype),
        dtype=dtype,
        parallel=parallel,
        # Unfused arithmetic lets backward recompute the very spikes that forward gave.
        contract=False,
        DIVIDE=_divide,
        **constants,
    )


def forward(
    step: Any,
    space: Space,
    dtype: torch.dtype,
    inputs: tuple[Tensor, ...],
    values: tuple[Tensor | float, ...],
    states: int,
    lengths: Tensor | None,
    outputs: tuple[Tensor, ...],
    finals: tuple[Tensor, ...],
    checkpoints: Tensor | None,
) -> None:
    groups = (inputs, values[:states], values[states:], (lengths,), outputs, finals)
    _launch(_forward_kernel, space, dtype, groups, checkpoints, len(values), STEP=step, STATES=states)


def backward(
    step: Any,
    step_back: Any,
    space: Space,
    inputs: tuple[Tensor, ...],
    values: tuple[Tensor | float, ...],
    lengths: Tensor | None,
    checkpoints: Tensor,
    output_grads: tuple[Tensor, ...],
    final_grads: tuple[Tensor | float, ...],
    input_grads: tuple[Tensor, ...],
    state_grads: tuple[Tensor | None, ...],
    wanted: int,
    shared: int,
) -> list[Tensor]:
    """Fill the gradients given, and return for each of the `wanted` parameters its sums over time."""
    states, dtype = len(state_grads), checkpoints.dtype
    partial = tuple([space.new_state(checkpoints, dtype) for _ in range(wanted)])
    incoming, outgoing = (output_grads, final_grads), (input_grads, state_grads, partial)
    groups = (inputs, values[:states], values[states:], (lengths,), incoming, outgoing)
    rows = len(values) + checkpoint_interval(space) * states + wanted
    _launch(_backward_kernel, space, dtype, groups, checkpoints, rows, STEP=step, STEP_BACK=step_back, STATES=states)
    return [sums.as_strided((space.neurons,), (1,)) for sums in partial]
