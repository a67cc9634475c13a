"""The time loop on the CPU.

A task takes a run of neighbouring neurons through every step, sweeping the run once a step. Its state and
parameters stay in scratch rows that fit the first-level cache, and the sequences stream through.
"""

from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import control
from ranvier.runtime.maths import staged, xp
from ranvier.spiking.engine.runs import Runs, fetch, flush, locate, look_ahead, read, seek, windows, write
from ranvier.spiking.engine.space import Space, checkpoint_interval

# Set by each launch.
STEP: Any = None
STEP_BACK: Any = None
STATES = 0


def _get(scratch, lane, like):
    """A vector of each variable. Scratch holds the vectors of one group of lanes side by side."""
    return [xp.load(scratch + (lane * len(like) + index * xp.LANES)) for index in range(len(like))]


def _put(scratch, lane, vectors):
    for index, vector in enumerate(vectors):
        xp.store(scratch + (lane * len(vectors) + index * xp.LANES), vector)


def _parameters(held, lane, views):
    """Floats stay in registers; the loads that would have replaced them are dropped."""
    loaded = _get(held, lane, views)
    return [vector if isinstance(v, tuple) else xp.full(v) for v, vector in zip(views, loaded, strict=True)]


def _while_active(length, t, lane, count, vectors, others=None):
    if length[0] is None:
        return vectors
    active = read(length, 0, lane, count)[0] > t
    return [xp.where(active, new, old) for new, old in zip(vectors, others or [0.0] * len(vectors), strict=True)]


def _checkpoint(checkpoints, chunk, neurons, own):
    return [(checkpoints + ((chunk - 1) * STATES + index) * neurons + own, 0, None) for index in range(STATES)]


def _lanes(count):
    return control.loop(0, count, xp.LANES)


@staged
def _forward_kernel(task, extent, steps, inputs, initial, parameters, length, outputs, finals, extra, scratch):
    checkpoints, neurons, run, interval = extra
    place, own, count = locate(task, extent)
    inputs, initial, parameters = seek(inputs, place), seek(initial, place), seek(parameters, place)
    length, outputs, finals = seek(length, place), seek(outputs, place), seek(finals, place)
    state, held, zero = scratch, scratch + STATES * run, xp.full(0.0)
    for lane in _lanes(count):
        _put(state, lane, read(initial, 0, lane, count))
        _put(held, lane, read(parameters, 0, lane, count))
    for chunk in control.loop(0, (steps + interval - 1) // interval):
        first, stop = chunk * interval, xp.minimum(steps, (chunk + 1) * interval)
        if checkpoints is not None:
            for lane in _lanes(xp.where(chunk > 0, count, 0)):
                write(_checkpoint(checkpoints, chunk, neurons, own), _get(state, lane, initial), 0, lane, count)
        xs, ys = fetch(inputs, first, stop, count), windows(outputs, first)
        for t in control.loop(first, stop):
            for lane in _lanes(count):
                look_ahead(inputs + outputs, t + 1, lane)
                before = _get(state, lane, initial)
                results, after = STEP(read(xs, t, lane, count), before, _parameters(held, lane, parameters), zero)
                write(ys, _while_active(length, t, lane, count, results), t, lane, count)
                _put(state, lane, _while_active(length, t, lane, count, after, before))
        flush(outputs, first, stop, count)
    for lane in _lanes(count):
        write(finals, _get(state, lane, initial), 0, lane, count)


@staged
def _backward_kernel(task, extent, steps, inputs, initial, parameters, length, incoming, outgoing, extra, scratch):
    checkpoints, neurons, run, interval = extra
    place, own, count = locate(task, extent)
    inputs, initial, parameters, length = (seek(group, place) for group in (inputs, initial, parameters, length))
    output_grads, final_grads, input_grads, state_grads, partial = (seek(group, place) for group in incoming + outgoing)
    carried, states, zero = scratch, scratch + STATES * run, xp.full(0.0)
    held = states + interval * STATES * run
    sums = held + len(parameters) * run
    for lane in _lanes(count):
        _put(carried, lane, read(final_grads, 0, lane, count))
        _put(held, lane, read(parameters, 0, lane, count))
        _put(sums, lane, [zero] * len(partial))
    for chunk in control.loop((steps + interval - 1) // interval - 1, -1, -1):
        first, stop = chunk * interval, xp.minimum(steps, (chunk + 1) * interval)
        for start, applies in ((initial, chunk == 0), (_checkpoint(checkpoints, chunk, neurons, own), chunk > 0)):
            for lane in _lanes(xp.where(applies, count, 0)):
                _put(states, lane, read(start, 0, lane, count))
        xs, dys = fetch(inputs, first, stop, count, -1), fetch(output_grads, first, stop, count, -1)

        def arguments(t, lane, xs=xs, first=first):
            state = _get(states + (t - first) * STATES * run, lane, initial)
            return read(xs, t, lane, count), state, _parameters(held, lane, parameters)

        for t in control.loop(first, stop - 1):
            for lane in _lanes(count):
                look_ahead(inputs, t + 1, lane)
                _put(states + (t + 1 - first) * STATES * run, lane, STEP(*arguments(t, lane), zero)[1])
        for t in control.loop(stop - 1, first - 1, -1):
            for lane in _lanes(count):
                look_ahead(inputs + output_grads + input_grads, t - 1, lane)
                later = _get(carried, lane, initial)
                dxs, earlier, terms = STEP_BACK(*arguments(t, lane), read(dys, t, lane, count), later, zero)
                write(windows(input_grads, first), _while_active(length, t, lane, count, dxs), t, lane, count)
                _put(carried, lane, _while_active(length, t, lane, count, earlier, later))
                terms = _while_active(length, t, lane, count, terms)
                _put(sums, lane, [total + term for total, term in zip(_get(sums, lane, partial), terms, strict=True)])
        flush(input_grads, first, stop, count, -1)
    for lane in _lanes(count):
        write(state_grads, _get(carried, lane, initial), 0, lane, count)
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
