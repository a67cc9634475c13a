"""Mamba-1's scan on the CPU.

A vector holds neighbouring channels. A task takes a share of one group's channels through one sequence, a block of
channels and a piece of time at once; within those it goes through the states one by one. Backward replays a piece
from its checkpoint, keeping the gates and states in the first-level cache, and then walks it back.
"""

from types import SimpleNamespace
from typing import Any

from torch import Tensor

from ranvier.runtime import control, cpu
from ranvier.runtime.maths import staged, xp
from ranvier.runtime.strides import ceil_div
from ranvier.scan import numbers_cpu
from ranvier.scan.numbers import LOG2_E, silu, silu_slope, softplus, softplus_slope
from ranvier.scan.numbers_cpu import drain, extent, fill, flushed, in_order, pieces, read, window, write
from ranvier.scan.selective.problem import CPU_SPAN, Gradients, Problem

# Set by each launch.
SOFTPLUS = False

_BLOCK = 128
# Scratch memory has a vector for each step of each of these, and of each sequence's window.
_BY_STEP = ("dt", "drive", "out", "dout", "ddrive", "ddt", "gates", "before", "db", "dc")
# It has a vector for each state and each vector of a block of each of these.
_BY_STATE = ("rates", "carried", "drates")
_SEQUENCES = 7


@staged
def _get(scratch, index):
    return xp.load(scratch + index * xp.LANES)


@staged
def _put(scratch, index, vector):
    xp.store(scratch + index * xp.LANES, vector)


@staged
def _add(scratch, index, vector):
    _put(scratch, index, _get(scratch, index) + vector)


@staged
def _locate(task, sequences, offsets, sizes, down, scratch):
    """A task's place, the windows of its `sequences`, and its scratch memory by name."""
    count, length, channels, groups, states, shares = sizes
    job = SimpleNamespace(sequence=task % count, group=task // count % groups, share=task // count // groups)
    job.batch, job.start, job.stop, job.first_slot = extent(offsets, job.sequence, length, CPU_SPAN)
    job.channels, job.states, width = channels, states, channels // groups
    vectors = (width + xp.LANES - 1) // xp.LANES
    edges = [xp.minimum(vectors * edge // shares * xp.LANES, width) for edge in (job.share, job.share + 1)]
    job.lowest, job.highest = (job.group * width + edge for edge in edges)
    job.views = []
    for given in sequences:
        if given is not None:
            tensor, batch_stride, lanes, time_stride = given
            given = window((tensor,), job.batch * batch_stride, time_stride, lanes, scratch, down)
        job.views.append(given)
        scratch += CPU_SPAN * xp.LANES
    for names, size in ((_BY_STEP, CPU_SPAN * xp.LANES), (_BY_STATE, states * _BLOCK), (("b", "c"), states * CPU_SPAN)):
        for name in names:
            setattr(job, name, scratch)
            scratch += size
    job.skip_sums, job.shift_sums = scratch, scratch + _BLOCK
    return job


@staged
def _vectors(job, block):
    """Yields each vector of a block: its index there, its first channel, and how many channels are left."""
    for channel in control.loop(block, xp.minimum(block + _BLOCK, job.highest), xp.LANES):
        yield (channel - block) // xp.LANES, channel, job.highest - channel


@staged
def _column(operand, row, n, channel, count):
    """State `n` of a (row, channel, state) tensor, which may be None for zeros."""
    if operand is None:
        return xp.full(0.0)
    tensor, strides = operand
    return xp.load(tensor + (row * strides[0] + channel * strides[1] + n * strides[2]), count, strides[1])


@staged
def _begin_block(job, block, A, carried):
    for index, channel, count in _vectors(job, block):
        _put(job.skip_sums, index, 0.0)
        _put(job.shift_sums, index, 0.0)
        for n in control.loop(0, job.states):
            _put(job.rates, index * job.states + n, _column(A, 0, n, channel, count))
            _put(job.carried, index * job.states + n, _column(carried, job.sequence, n, channel, count))
            _put(job.drates, index * job.states + n, 0.0)


@staged
def _store_states(job, block, tensor, scratch, states):
    """Scratch memory by state, to this sequence's part of a contiguous tensor."""
    if tensor is not None:
        for index, channel, count in _vectors(job, block):
            for n in control.loop(0, states):
                place = (job.sequence * job.channels + channel) * states + n
                xp.store(tensor + place, _get(scratch, index * states + n), count, states)


@staged
def _begin_piece(job, projections, first, steps):
    for scratch, (tensor, strides) in zip((job.b, job.c), projections, strict=True):
        for n in control.loop(0, job.states):
            row = tensor + (job.batch * strides[0] + job.group * strides[1] + n * strides[2])
            for k in control.loop(0, steps, xp.LANES):
                xp.store(scratch + (n * CPU_SPAN + k), xp.load(row + (first + k) * strides[3], steps - k, strides[3]))


@staged
def _begin_tile(job, first, steps, channel, count, shift, skip):
    """Fills `dt`, `drive` and `out`, and yields each step for whatever else needs doing."""
    for view in job.views[:4]:
        fill(view, first, steps, channel, count)
    for k in control.loop(0, steps):
        x, size = (
            read(job.views[0], first, k, channel, count)[0],
            read(job.views[1], first, k, channel, count)[0] + shift,
        )
        size = softplus(size) if SOFTPLUS else size
        _put(job.dt, k, size)
        _put(job.drive, k, size * x)
        _put(job.out, k, 0.0 if skip is None else skip * x)
        yield k


@staged
def _checkpoint(job, checkpoints, piece, n, channel):
    return checkpoints + (((job.first_slot + piece) * job.states + n) * job.channels + channel)


@staged
def _run(job, n, rate, entering, steps, reverse, keep):
    """Take one state over a tile, adding to `out`. With `keep`, leave each step's gate and the state that it read."""
    state, rate = control.Cell(entering), rate * LOG2_E
    for k in in_order(steps, reverse):
        gate = xp.exp2(rate * _get(job.dt, k))
        if keep:
            _put(job.gates, k, gate)
            _put(job.before, k, state.value)
        state.value = gate * state.value + job.b[n * CPU_SPAN + k] * _get(job.drive, k)
        _add(job.out, k, job.c[n * CPU_SPAN + k] * state.value)
        if keep:
            _put(job.dc, k, _get(job.dout, k) * state.value)
    return state.value


@staged
def _forward_kernel(task, sequences, projections, parameters, h0, final, checkpoints, offsets, sizes, reverse, scratch):
    job, (A, D, bias) = _locate(task, sequences, offsets, sizes, reverse, scratch), parameters
    z, y = job.views[2], job.views[4]
    for block in control.loop(job.lowest, job.highest, _BLOCK):
        _begin_block(job, block, A, h0)
        for piece, first, steps in pieces(job.start, job.stop, CPU_SPAN, reverse):
            _begin_piece(job, projections, first, steps)
            for index, channel, count in _vectors(job, block):
                skip = None if D is None else _column(D, 0, 0, channel, count)
                for _ in _begin_tile(job, first, steps, channel, count, _column(bias, 0, 0, channel, count), skip):
                    pass
                for n in control.loop(0, job.states):
                    own = index * job.states + n
                    if checkpoints is not None:
                        xp.store(_checkpoint(job, checkpoints, piece, n, channel), _get(job.carried, own), count)
                    state = _run(job, n, _get(job.rates, own), _get(job.carried, own), steps, reverse, False)
                    _put(job.carried, own, flushed((state,))[0])
                for k in control.loop(0, steps):
                    out = _get(job.out, k)
                    out = out if z is None else out * silu(read(z, first, k, channel, count)[0])
                    write(y, first, k, channel, count, (out,))
                drain(y, first, steps, channel, count)
        _store_states(job, block, final, job.carried, job.states)


@staged
def _sums_of_vectors(scratch, count):
    """A vector whose lane k is the sum of the first `count` lanes of vector k."""
    rows = [xp.where(xp.arange() < count, _get(scratch, k), 0.0) for k in range(xp.LANES)]
    evens, odds = (list(range(start, 2 * xp.LANES, 2)) for start in (0, 1))
    while len(rows) > 1:
        rows = [
            xp.shuffle(*rows[k : k + 2], evens) + xp.shuffle(*rows[k : k + 2], odds) for k in range(0, len(rows), 2)
        ]
    return rows[0]


@staged
def _walk_back(job, n, own, steps, reverse):
    rate, passed, drate = _get(job.rates, own), control.Cell(_get(job.carried, own)), control.Cell(xp.full(0.0))
    for k in in_order(steps, ~reverse):
        dstate = job.c[n * CPU_SPAN + k] * _get(job.dout, k) + passed.value
        passed.value = _get(job.gates, k) * dstate
        dexponent = passed.value * _get(job.before, k)
        drate.value += dexponent * _get(job.dt, k)
        _add(job.ddt, k, dexponent * rate)
        _add(job.ddrive, k, dstate * job.b[n * CPU_SPAN + k])
        _put(job.db, k, dstate * _get(job.drive, k))
    _put(job.carried, own, flushed((passed.value,))[0])
    _add(job.drates, own, drate.value)


@staged
def _end_tile(job, index, first, steps, channel, count, shift, skip):
    """From the sums over the states, the gradients of u, delta, z, D and the bias."""
    u, delta, z, dy, du, ddelta, dz = job.views
    for k in control.loop(0, steps):
        at = first, k, channel, count
        x, dout, ddrive = read(u, *at)[0], _get(job.dout, k), _get(job.ddrive, k)
        dsize = _get(job.ddt, k) + x * ddrive
        dsize = dsize * softplus_slope(read(delta, *at)[0] + shift) if SOFTPLUS else dsize
        _add(job.skip_sums, index, dout * x)
        _add(job.shift_sums, index, dsize)
        write(ddelta, *at, (dsize,))
        write(du, *at, (_get(job.dt, k) * ddrive + (0.0 if skip is None else skip * dout),))
        if dz is not None:
            write(dz, *at, (read(dy, *at)[0] * _get(job.out, k) * silu_slope(read(z, *at)[0]),))
    for view in (du, ddelta, dz):
        drain(view, first, steps, channel, count)


@staged
def _backward_kernel(
    task, sequences, projections, parameters, dfinal, grads, checkpoints, offsets, sizes, reverse, scratch
):
    job, (A, D, bias) = _locate(task, sequences, offsets, sizes, ~reverse, scratch), parameters
    (dh0, dA, dD, dbias, dB, dC), (z, dy), length = grads, job.views[2:4], sizes[1]
    first_row = ((job.batch * sizes[5] + job.share) * sizes[3] + job.group) * job.states
    for block in control.loop(job.lowest, job.highest, _BLOCK):
        _begin_block(job, block, A, dfinal)
        for piece, first, steps in pieces(job.start, job.stop, CPU_SPAN, ~reverse):
            _begin_piece(job, projections, first, steps)
            for index, channel, count in _vectors(job, block):
                shift, skip = (
                    _column(bias, 0, 0, channel, count),
                    None if D is None else _column(D, 0, 0, channel, count),
                )
                for k in _begin_tile(job, first, steps, channel, count, shift, skip):
                    dout = read(dy, first, k, channel, count)[0]
                    _put(job.dout, k, dout if z is None else dout * silu(read(z, first, k, channel, count)[0]))
                    _put(job.ddrive, k, 0.0)
                    _put(job.ddt, k, 0.0)
                for n in control.loop(0, job.states):
                    own, kept = index * job.states + n, xp.load(_checkpoint(job, checkpoints, piece, n, channel), count)
                    _run(job, n, _get(job.rates, own), kept, steps, reverse, True)
                    _walk_back(job, n, own, steps, reverse)
                    for sums, terms in ((dB, job.db), (dC, job.dc)):
                        for k in control.loop(0, steps, xp.LANES) if sums is not None else ():
                            target = sums + ((first_row + n) * length + first + k)
                            total = _sums_of_vectors(terms + k * xp.LANES, count)
                            xp.store(target, xp.load(target, steps - k) + total, steps - k)
                _end_tile(job, index, first, steps, channel, count, shift, skip)
        for tensor, source in ((dh0, job.carried), (dA, job.drates)):
            _store_states(job, block, tensor, source, job.states)
        for tensor, source in ((dD, job.skip_sums), (dbias, job.shift_sums)):
            _store_states(job, block, tensor, source, 1)


def _shares(problem: Problem) -> int:
    """Into how many tasks a group's channels are cut."""
    u, groups = problem.u, problem.B.shape[1]
    threads = cpu.thread_count() if u.numel() * problem.A.shape[1] >= cpu.PARALLEL_WORK else 1
    even = problem.offsets is None and u.shape[0] * groups % threads == 0
    return 1 if even else min(threads, ceil_div(u.shape[1] // groups, cpu.LANES))


def _by_channel(tensor: Tensor | None) -> Any:
    """As (row, channel, state)."""
    if tensor is None:
        return None
    strides = tensor.stride()
    return tensor, (0, strides[0], 0) if tensor.ndim == 1 else (0, *strides)[-3:]


def _by_step(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    batch_stride, channel_stride, time_stride = tensor.stride()
    return tensor, batch_stride, numbers_cpu.lanes_of(channel_stride, time_stride), time_stride


def _launch(kernel: Any, problem: Problem, sequences: Any, carried: Any, results: Any, checkpoints: Any) -> None:
    (_, channels, length), (_, groups, states, _), shares = problem.u.shape, problem.B.shape, _shares(problem)
    vectors = (_SEQUENCES + len(_BY_STEP)) * CPU_SPAN
    cpu.launch(
        kernel,
        problem.sequences * groups * shares,
        [_by_step(tensor) for tensor in (problem.u, problem.delta, problem.z, *sequences)],
        [(tensor, tensor.stride()) for tensor in (problem.B, problem.C)],
        [_by_channel(tensor) for tensor in (problem.A, problem.D, problem.bias)],
        *(_by_channel(carried), results, checkpoints, problem.offsets),
        (problem.sequences, length, channels, groups, states, shares),
        problem.reverse,
        cpu.Scratch(
            vectors * cpu.LANES + (len(_BY_STATE) * states + 2) * _BLOCK + 2 * states * CPU_SPAN, problem.dtype
        ),
        parallel=problem.u.numel() * states >= cpu.PARALLEL_WORK,
        SOFTPLUS=problem.softplus,
        **numbers_cpu.constants(problem.dtype),
    )


def forward(problem: Problem, h0: Tensor | None, y: Tensor, final: Tensor, checkpoints: Tensor | None) -> None:
    _launch(_forward_kernel, problem, (None, y), h0, final, checkpoints)


def backward(problem: Problem, checkpoints: Tensor, dy: Tensor, dfinal: Tensor | None, grads: Gradients) -> None:
    shape = (problem.B.shape[0], _shares(problem), *problem.B.shape[1:])
    sums = [None if grad is None else checkpoints.new_zeros(shape) for grad in (grads.B, grads.C)]
    results = (grads.h0, grads.A, grads.D, grads.bias, *sums)
    _launch(_backward_kernel, problem, (dy, grads.u, grads.delta, grads.z), dfinal, results, checkpoints)
    for grad, own in zip((grads.B, grads.C), sums, strict=True):
        if grad is not None and own is not None:
            grad.copy_(own.sum(1))
