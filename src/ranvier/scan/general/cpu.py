"""The five-axis scan on the CPU.

A vector holds neighbouring states. A task takes a block of one head's channels through one sequence, sweeping the
block once a step. Backward replays a piece from its checkpoint, keeping its states, and then walks it back.
"""

from types import SimpleNamespace
from typing import Any

from torch import Tensor

from ranvier.runtime import control, cpu
from ranvier.runtime.maths import staged, xp
from ranvier.runtime.strides import ceil_div
from ranvier.scan import numbers_cpu
from ranvier.scan.general.problem import Operands, Problem, layout
from ranvier.scan.numbers import add, conjugate, exponential, multiply
from ranvier.scan.numbers_cpu import constant, extent, flushed, get, in_order, load_number, pieces, put, store_number

# Set by each launch.
LOG = False
PARTS = 1


@staged
def _locate(task, offsets, sizes):
    sequences, length, heads, channels, states, block, span = sizes
    job = SimpleNamespace(sequence=task % sequences, head=task // sequences % heads, block=task // sequences // heads)
    job.batch, job.start, job.stop, job.first_slot = extent(offsets, job.sequence, length, span)
    job.lowest, job.highest = job.block * block, xp.minimum(job.block * block + block, channels)
    job.states, job.vectors, job.span = states, (states + xp.LANES - 1) // xp.LANES, span
    job.size = block * job.vectors
    return job


@staged
def _seek(job, given, row):
    """A tensor's view of this task's head: (pointers, offset, time and channel strides, lanes, if it streams)."""
    if given is None:
        return None
    tensor, (row_stride, time_stride, head_stride, channel_stride, _, per_group), lanes, streams = given[:4]
    return tensor, row * row_stride + job.head // per_group * head_stride, time_stride, channel_stride, lanes, streams


@staged
def _at(view, t, d, n):
    lanes = view[4]
    return view[1] + t * view[2] + d * view[3] + (0 if isinstance(lanes, tuple) else n if lanes is None else n * lanes)


@staged
def _read(job, view, t, d, n):
    return constant(0.0) if view is None else load_number(view[0], _at(view, t, d, n), job.states - n, view[4])


@staged
def _prefetch(views, t, d, n):
    """Hardware prefetchers lose the short runs in which a task reads tensors that have every axis."""
    for view in views:
        if view is not None and view[5] is not None:
            xp.prefetch(view[0][0] + _at(view, t, d, n) * len(view[0]))


@staged
def _vectors(job, d):
    """Yields the first state of each of a channel's vectors, and the vector's index in the block."""
    for n in control.loop(0, job.states, xp.LANES):
        yield n, (d - job.lowest) * job.vectors + n // xp.LANES


@staged
def _load_block(job, scratch, given, row):
    view = _seek(job, given, row)
    for d in control.loop(job.lowest, job.highest):
        for n, index in _vectors(job, d):
            put(scratch, index, _read(job, view, 0, d, n))


@staged
def _store_block(job, scratch, given, row):
    """It also flushes the block."""
    view = _seek(job, given, row)
    for d in control.loop(job.lowest, job.highest):
        for n, index in _vectors(job, d):
            put(scratch, index, flushed(get(scratch, index)))
            if view is not None:
                store_number(view[0], _at(view, 0, d, n), get(scratch, index), job.states - n, view[4])


@staged
def _result(job, given):
    """Where to `_emit`. `given` ends with whether to add to what is there, and with how its rows and blocks lie."""
    if given is None:
        return None
    adds, (by_sequence, block_stride) = given[4:]
    tensor, offset, *rest = _seek(job, given, xp.where(by_sequence, job.sequence, job.batch))
    view = (tensor, offset + job.block * block_stride, *rest)
    summed = isinstance(view[4], tuple)
    return SimpleNamespace(view=view, adds=adds is not None, sums=[control.Cell(x) for x in constant(0.0)] * summed)


@staged
def _deposit(job, result, t, d, n, number):
    number = add(number, _read(job, result.view, t, d, n)) if result.adds else number
    store_number(result.view[0], _at(result.view, t, d, n), number, job.states - n, result.view[4])


@staged
def _emit(job, result, t, d, n, number):
    if result is not None and result.sums:
        for cell, part in zip(result.sums, number, strict=True):
            cell.value += xp.where(xp.arange() < job.states - n, part, 0.0)
    elif result is not None:
        _deposit(job, result, t, d, n, number)


@staged
def _end_channel(job, results, t, d):
    for result in results:
        if result is not None and result.sums:
            _deposit(job, result, t, d, 0, [xp.full(xp.sum(cell.value)) for cell in result.sums])
            for cell in result.sums:
                cell.value = 0.0


@staged
def _step(job, views, t, d, n, state):
    """The gate and the next state."""
    x, gate, b = (_read(job, view, t, d, n) for view in views[:3])
    gate = gate if views[4] is None else multiply(_read(job, views[4], t, d, n), gate)
    gate = exponential(gate) if LOG else gate
    return gate, add(multiply(gate, state), multiply(b, x))


@staged
def _forward_kernel(task, operands, results, states, offsets, sizes, reverse, scratch):
    job, (h0, final, checkpoints) = _locate(task, offsets, sizes), states
    views, y = [_seek(job, given, job.batch) for given in operands], _result(job, results[0])
    _load_block(job, scratch, h0, job.sequence)
    for piece, first, steps in pieces(job.start, job.stop, job.span, reverse):
        _store_block(job, scratch, checkpoints, job.first_slot + piece)
        for k in in_order(steps, reverse):
            for d in control.loop(job.lowest, job.highest):
                for n, index in _vectors(job, d):
                    _prefetch(views, first + k + xp.where(reverse, -1, 1), d, n)
                    state = _step(job, views, first + k, d, n, get(scratch, index))[1]
                    put(scratch, index, state)
                    _emit(job, y, first + k, d, n, multiply(_read(job, views[3], first + k, d, n), state))
                _end_channel(job, [y], first + k, d)
    _store_block(job, scratch, final, job.sequence)


@staged
def _backward_kernel(task, operands, results, states, offsets, sizes, reverse, scratch):
    job, (dfinal, dh0, checkpoints) = _locate(task, offsets, sizes), states
    views, results = [_seek(job, given, job.batch) for given in operands], [_result(job, given) for given in results]
    carried, history = scratch, scratch + job.size * PARTS * xp.LANES
    back = xp.where(reverse, 1, -1)
    _load_block(job, carried, dfinal, job.sequence)
    for piece, first, steps in pieces(job.start, job.stop, job.span, ~reverse):
        _load_block(job, history, checkpoints, job.first_slot + piece)
        for done in control.loop(0, steps - 1):
            t = first + xp.where(reverse, steps - 1 - done, done)
            for d in control.loop(job.lowest, job.highest):
                for n, index in _vectors(job, d):
                    state = _step(job, views, t, d, n, get(history, done * job.size + index))[1]
                    put(history, (done + 1) * job.size + index, state)
        for done in control.loop(steps - 1, -1, -1):
            t = first + xp.where(reverse, steps - 1 - done, done)
            for d in control.loop(job.lowest, job.highest):
                for n, index in _vectors(job, d):
                    x, A, b, c, dt, dy = (_read(job, view, t, d, n) for view in views)
                    _prefetch(views, t + back * job.span, d, n)
                    _prefetch([result.view for result in results if result is not None], t + back, d, n)
                    before = get(history, done * job.size + index)
                    gate, after = _step(job, views, t, d, n, before)
                    dstate = add(get(carried, index), multiply(conjugate(c), dy))
                    passed = multiply(conjugate(gate), dstate)
                    put(carried, index, passed)
                    dgate = multiply(passed if LOG else dstate, conjugate(before))
                    dA = dgate if views[4] is None else multiply(dgate, dt)
                    pairs = (dstate, b), (dstate, x), (dy, after), (dgate, A)
                    dx, dB, dC, ddt = (multiply(grad, conjugate(factor)) for grad, factor in pairs)
                    for result, number in zip(results, (dx, dA, dB, dC, ddt), strict=True):
                        _emit(job, result, t, d, n, number)
                _end_channel(job, results, t, d)
        _store_block(job, carried, None, 0)
    _store_block(job, carried, dh0, job.sequence)


def _given(tensor: Tensor | None, heads: int) -> Any:
    if tensor is None:
        return None
    strides = layout(tensor, heads)
    return (
        numbers_cpu.argument(tensor),
        strides,
        numbers_cpu.lanes_of(strides[4]),
        all((strides[1], *strides[3:5])) or None,
    )


def _sums(tensor: Tensor | None, operand: Tensor, problem: Problem) -> Any:
    if tensor is None:
        return None
    pointers, strides, lanes, streams = _given(tensor, problem.shape[2])
    constant_in_time, by_block = operand.shape[1] != problem.shape[1], operand.shape[3] != problem.shape[3]
    if constant_in_time or by_block:
        tensor.zero_()
    own = (*strides[:3], 0 if by_block else strides[3], *strides[4:])
    return (
        pointers,
        own,
        lanes,
        streams,
        (constant_in_time or by_block) or None,
        (constant_in_time, strides[3] * by_block),
    )


def _launch(kernel: Any, problem: Problem, inputs: Any, results: Any, states: Any, offsets: Any, blocks: int) -> None:
    batch, length, heads, channels, size = problem.shape
    numbers = blocks * problem.channel_block * ceil_div(size, cpu.LANES) * cpu.LANES
    cpu.launch(
        kernel,
        problem.sequences * heads * ceil_div(channels, problem.channel_block),
        [_given(tensor, heads) for tensor in inputs],
        [_sums(tensor, operand, problem) for tensor, operand in zip(results, inputs, strict=False)],
        [_given(tensor, heads) for tensor in states],
        offsets,
        (problem.sequences, length, heads, channels, size, problem.channel_block, problem.span),
        problem.reverse,
        cpu.Scratch(numbers * (1 + problem.dtype.is_complex), problem.dtype.to_real()),
        parallel=batch * length * heads * channels * size >= cpu.PARALLEL_WORK,
        LOG=problem.log_decay,
        **numbers_cpu.constants(problem.dtype),
    )


def forward(
    problem: Problem, operands: Operands, offsets: Any, h0: Any, y: Tensor, final: Tensor, checkpoints: Any
) -> None:
    _launch(_forward_kernel, problem, operands, [y], (h0, final, checkpoints), offsets, 1)


def backward(
    problem: Problem,
    operands: Operands,
    offsets: Any,
    checkpoints: Tensor,
    dy: Tensor,
    dfinal: Any,
    sums: Operands,
    dh0: Any,
) -> None:
    _launch(_backward_kernel, problem, (*operands, dy), sums, (dfinal, dh0, checkpoints), offsets, 1 + problem.span)
