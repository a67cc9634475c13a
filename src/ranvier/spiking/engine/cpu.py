"""The time loop on the CPU.

A task takes a run of neighbouring neurons through every step, sweeping the run once a step. Its state and
parameters stay in scratch rows that fit the first-level cache, and the sequences stream through.
"""

from typing import Any

import torch
from torch import Tensor

from ranvier.runtime.maths import staged, xp
from ranvier.spiking.engine.runs import Runs, locate, read, seek, write
from ranvier.spiking.engine.space import Space, checkpoint_interval

# Set by each launch.
STEP: Any = None
STEP_BACK: Any = None
STATES = 0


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
    active = read(length, 0, lane, count)[0] > t
    return [xp.where(active, new, old) for new, old in zip(vectors, others or [0.0] * len(vectors), strict=True)]


@staged
def _checkpoint(checkpoints, chunk, neurons, first):
    if checkpoints is None:
        return []
    return [(checkpoints + ((chunk - 1) * STATES + index) * neurons + first, 0, None) for index in range(STATES)]


@staged
def _advance(xs, initial, parameters, held, state, t, lane, count):
    return STEP(read(xs, t, lane, count), _get(state, lane, initial), _parameters(held, lane, parameters), xp.full(0.0))


def _forward_kernel(task, extent, steps, inputs, initial, parameters, length, outputs, finals, extra, scratch):
    checkpoints, neurons, run, interval = extra
    place, own, count = locate(task, extent)
    xs, v0, ps = (
        seek(inputs, place),
        seek(initial, place),
        seek(parameters, place),
    )
    ys, last, ends = (
        seek(outputs, place),
        seek(finals, place),
        seek(length, place),
    )
    state, held = scratch, scratch + STATES * run
    for lane in range(0, count, xp.LANES):
        _put(state, lane, read(v0, 0, lane, count))
        _put(held, lane, read(ps, 0, lane, count))
    for t in range(steps):
        if checkpoints is not None and t > 0 and t % interval == 0:
            kept = _checkpoint(checkpoints, t // interval, neurons, own)
            for lane in range(0, count, xp.LANES):
                write(kept, _get(state, lane, v0), 0, lane, count)
        for lane in range(0, count, xp.LANES):
            results, after = _advance(xs, v0, ps, held, state, t, lane, count)
            write(ys, _while_active(ends, t, lane, count, results), t, lane, count)
            _put(state, lane, _while_active(ends, t, lane, count, after, _get(state, lane, v0)))
    for lane in range(0, count, xp.LANES):
        write(last, _get(state, lane, v0), 0, lane, count)


@staged
def _retreat(xs, initial, parameters, held, state, carried, sums, output_grads, input_grads, partial, ends, t, lane, n):
    later = _get(carried, lane, initial)
    arguments = read(xs, t, lane, n), _get(state, lane, initial), _parameters(held, lane, parameters)
    dxs, earlier, terms = STEP_BACK(*arguments, read(output_grads, t, lane, n), later, xp.full(0.0))
    write(input_grads, _while_active(ends, t, lane, n, dxs), t, lane, n)
    _put(carried, lane, _while_active(ends, t, lane, n, earlier, later))
    terms = _while_active(ends, t, lane, n, terms)
    _put(sums, lane, [total + term for total, term in zip(_get(sums, lane, partial), terms, strict=True)])


@staged
def _zeros(like):
    return [xp.full(0.0) for _ in like]


def _backward_kernel(task, extent, steps, inputs, initial, parameters, length, incoming, outgoing, extra, scratch):
    checkpoints, neurons, run, interval = extra
    place, own, count = locate(task, extent)
    xs, v0, ps = (
        seek(inputs, place),
        seek(initial, place),
        seek(parameters, place),
    )
    dys, dlast = seek(incoming[0], place), seek(incoming[1], place)
    dxs, dv0 = seek(outgoing[0], place), seek(outgoing[1], place)
    partial, ends = seek(outgoing[2], place), seek(length, place)
    carried, states = scratch, scratch + STATES * run
    held = states + interval * STATES * run
    sums = held + len(ps) * run
    for lane in range(0, count, xp.LANES):
        _put(carried, lane, read(dlast, 0, lane, count))
        _put(held, lane, read(ps, 0, lane, count))
        _put(sums, lane, _zeros(partial))
    for chunk in range((steps + interval - 1) // interval - 1, -1, -1):
        first = chunk * interval
        stop = min(steps, first + interval)
        kept = _checkpoint(checkpoints, chunk, neurons, own)
        for lane in range(0, count, xp.LANES):
            _put(states, lane, read(kept, 0, lane, count) if chunk else read(v0, 0, lane, count))
        for t in range(first, stop - 1):
            state = states + (t - first) * STATES * run
            for lane in range(0, count, xp.LANES):
                _put(state + STATES * run, lane, _advance(xs, v0, ps, held, state, t, lane, count)[1])
        for t in range(stop - 1, first - 1, -1):
            state = states + (t - first) * STATES * run
            for lane in range(0, count, xp.LANES):
                _retreat(xs, v0, ps, held, state, carried, sums, dys, dxs, partial, ends, t, lane, count)
    for lane in range(0, count, xp.LANES):
        write(dv0, _get(carried, lane, v0), 0, lane, count)
        write(partial, _get(sums, lane, partial), 0, lane, count)


def _launch(
    kernel: Any,
    space: Space,
    dtype: torch.dtype,
    groups: tuple[Any, ...],
    checkpoints: Any,
    rows: int,
    **constants: Any,
) -> None:
    if space.neurons:
        runs = Runs(space, groups)
        extra = (checkpoints, space.neurons, runs.run, checkpoint_interval(space))
        runs.launch(kernel, extra, rows * runs.run, dtype, **constants)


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
