"""The five-axis scan on the GPU.

A program takes a (channel, state) block through time one step after another, so it never multiplies gates together.
It reads `STEPS` steps at once, as (channel, state, step) tiles whose broadcast axes have size 1. Backward replays a
tile from its checkpoint and then walks it back.

An operand's *form* has a bit for each of time, channel and state along which it varies.
"""

# mypy: disable-error-code="assignment"
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ranvier.runtime import gpu
from ranvier.runtime.strides import ceil_div
from ranvier.runtime.tiles import pin, stack, unstack
from ranvier.scan.general.problem import Operands, Problem, layout
from ranvier.scan.numbers_gpu import (
    add,
    argument,
    conjugate,
    constant,
    exponential,
    load,
    multiply,
    select,
    store,
    total,
    zeros,
)
from ranvier.scan.packing_gpu import extent, poison

_TIME, _CHANNEL, _STATE = tl.constexpr(1), tl.constexpr(2), tl.constexpr(4)
_FULL = 7


@triton.jit
def _locate(heads, channels, states, CHANNELS: tl.constexpr, STATES: tl.constexpr):
    """This program's sequence, and its place: head, both block indices, channels, states, and masks of the last two."""
    program = tl.program_id(0).to(tl.int64)
    state_block, rest = program % tl.cdiv(states, STATES), program // tl.cdiv(states, STATES)
    channel_block, rest = rest % tl.cdiv(channels, CHANNELS), rest // tl.cdiv(channels, CHANNELS)
    d = channel_block * CHANNELS + tl.arange(0, CHANNELS)[:, None, None]
    n = state_block * STATES + tl.arange(0, STATES)[None, :, None]
    return rest // heads, (rest % heads, channel_block, state_block, d, n, d < channels, n < states)


@triton.jit
def _address(strides, FORM: tl.constexpr, batch, place, t, valid):
    head, _, _, d, n, has_d, has_n = place
    offset = batch * strides[0] + head // strides[5] * strides[2] + tl.zeros((1, 1, 1), tl.int64)
    mask = tl.full((1, 1, 1), True, tl.int1)
    if _TIME & FORM:
        offset, mask = offset + t * strides[1], mask & valid
    if _CHANNEL & FORM:
        offset, mask = offset + d * strides[3], mask & has_d
    if _STATE & FORM:
        offset, mask = offset + n * strides[4], mask & has_n
    return offset, mask


@triton.jit
def _read(tensor, strides, FORM: tl.constexpr, batch, place, t, valid, like):
    offset, mask = _address(strides, FORM, batch, place, t, valid)
    return load(tensor, offset, mask, like[0].dtype, len(like) == 2)


@triton.jit
def _masked(mask, number):
    return select(mask, number, constant(0.0, number))


@triton.jit
def _block(number, pointer, like, STEPS: tl.constexpr, RUN: tl.constexpr):
    """`number` at the full size of a tile, in the layout that keeps each element's steps in one thread."""
    parts = ()
    for i in tl.static_range(len(number)):
        parts += (pin(tl.broadcast_to(number[i], (like[0].shape[0], like[0].shape[1], STEPS)), pointer, RUN),)
    return parts


@triton.jit
def _state(tensor, strides, sequence, place, offsets, sequences, zero):
    state = constant(poison(offsets, sequences, zero[0]), zero)
    if tensor is not None:
        state = add(state, _read(tensor, strides, _CHANNEL + _STATE, sequence, place, 0, True, zero))
    return state


@triton.jit
def _write(tensor, strides, FORM: tl.constexpr, batch, place, t, valid, number):
    """Sum a tile over the channels and states unless `FORM` has them, and store it."""
    _, channel_block, state_block, _, _, has_d, has_n = place
    offset, mask = _address(strides, FORM, batch, place, t, valid)
    if not _STATE & FORM:
        number, offset = total(_masked(has_n, number), 1), offset + state_block * strides[4]
    if not _CHANNEL & FORM:
        number, offset = total(_masked(has_d, number), 0), offset + channel_block * strides[3]
    store(tensor, offset, number, mask)


@triton.jit
def _emit(tensor, strides, FORM: tl.constexpr, batch, place, t, valid, number, sums):
    """Store a tile of a gradient, or add it to `sums` if the operand is constant in time."""
    if tensor is not None:
        if _TIME & FORM:
            _write(tensor, strides, FORM, batch, place, t, valid, number)
        else:
            sums = add(sums, total(_masked(valid, number), 2))
    return sums


@triton.jit
def _flush(tensor, strides, FORM: tl.constexpr, sequence, place, sums):
    if tensor is not None and not _TIME & FORM:
        _write(tensor, strides, FORM, sequence, place, 0, True, sums)


@triton.jit
def _steps(part):
    return unstack(tl.reshape(part, (part.shape[0], part.shape[1], 1, part.shape[2])))


@triton.jit
def _tile(steps):
    return tl.reshape(stack(steps), (steps[0].shape[0], steps[0].shape[1], len(steps)))


@triton.jit
def _recur(gates, inputs, state, BACKWARD: tl.constexpr):
    """Forward: tiles of the states before and after each step. Backward, from the last step to the first: tiles of
    each state's gradient, and of what it hands to the state before. Then what leaves the tile."""
    STEPS: tl.constexpr = gates[0].shape[2]
    LAST: tl.constexpr = len(state) - 1
    gate0, gate1, input0, input1 = _steps(gates[0]), _steps(gates[LAST]), _steps(inputs[0]), _steps(inputs[LAST])
    early0, early1, late0, late1 = (), (), (), ()
    for k in tl.static_range(STEPS - 1 if BACKWARD else 0, -1 if BACKWARD else STEPS, -1 if BACKWARD else 1):
        gate, value = (gate0[k], gate1[k])[: LAST + 1], (input0[k], input1[k])[: LAST + 1]
        if BACKWARD:
            early = add(state, value)
            state = multiply(gate, early)
            early0, early1 = (early[0],) + early0, (early[LAST],) + early1
            late0, late1 = (state[0],) + late0, (state[LAST],) + late1
        else:
            early0, early1 = early0 + (state[0],), early1 + (state[LAST],)
            state = add(multiply(gate, state), value)
            late0, late1 = late0 + (state[0],), late1 + (state[LAST],)
    return (_tile(early0), _tile(early1))[: LAST + 1], (_tile(late0), _tile(late1))[: LAST + 1], state


@triton.jit
def _operands(
    x, A, B, C, dt, strides, FORMS: tl.constexpr, batch, place, t, valid, zero, LOG: tl.constexpr, RUN: tl.constexpr
):  # fmt: skip
    """Full tiles of the gates, x, B and C. Steps that are not `valid` leave the state as it is."""
    STEPS: tl.constexpr = t.shape[2]
    gates = _read(A, strides[1], FORMS[1], batch, place, t, valid, zero)
    values = _masked(valid, _read(x, strides[0], FORMS[0], batch, place, t, valid, zero))
    b = _read(B, strides[2], FORMS[2], batch, place, t, valid, zero)
    c = _read(C, strides[3], FORMS[3], batch, place, t, valid, zero)
    if dt is not None:
        sizes = _read(dt, strides[4], FORMS[4], batch, place, t, valid, zero)
        gates = multiply(_block(sizes, x[0], zero, STEPS, RUN), _block(gates, x[0], zero, STEPS, RUN))
    if LOG:
        gates = exponential(gates)
    gates = _block(select(valid, gates, constant(1.0, gates)), x[0], zero, STEPS, RUN)
    return (
        gates,
        _block(values, x[0], zero, STEPS, RUN),
        _block(b, x[0], zero, STEPS, RUN),
        _block(c, x[0], zero, STEPS, RUN),
    )


@triton.jit
def _times(start, stop, piece, REVERSE: tl.constexpr, STEPS: tl.constexpr):
    """A tile's steps in the order of the scan, and which of them exist."""
    count = piece * STEPS + tl.arange(0, STEPS)[None, None, :]
    return stop - 1 - count if REVERSE else start + count, count < stop - start


@triton.jit(do_not_specialize=["sequences", "length"])
def _forward_kernel(
    x, A, B, C, dt, y, h0, final, checkpoints, only_if, offsets,
    strides, sequences, length, heads, channels, states,
    FORMS: tl.constexpr, LOG: tl.constexpr, REVERSE: tl.constexpr, DTYPE: tl.constexpr, COMPLEX: tl.constexpr,
    CHANNELS: tl.constexpr, STATES: tl.constexpr, STEPS: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """`strides` and `FORMS` follow the order of the tensors. Nothing is done unless `only_if` is None or positive."""
    if only_if is not None:
        if not tl.load(only_if[0]) > 0:
            return
    sequence, place = _locate(heads, channels, states, CHANNELS, STATES)
    batch, start, stop, first_slot = extent(offsets, sequence, length.to(tl.int64), STEPS)
    zero = zeros((CHANNELS, STATES, 1), DTYPE, COMPLEX)
    state = _block(_state(h0, strides[6], sequence, place, offsets, sequences, zero), x[0], zero, 1, RUN)
    for piece in tl.range(0, tl.cdiv(stop - start, STEPS), num_stages=3):
        t, valid = _times(start, stop, piece, REVERSE, STEPS)
        gates, values, b, c = _operands(x, A, B, C, dt, strides, FORMS, batch, place, t, valid, zero, LOG, RUN)
        if checkpoints is not None:
            _write(checkpoints, strides[8], _CHANNEL + _STATE, first_slot + piece, place, 0, True, state)
        _, after, state = _recur(gates, multiply(b, values), state, False)
        _write(y, strides[5], FORMS[5], batch, place, t, valid, multiply(c, after))
    _write(final, strides[7], _CHANNEL + _STATE, sequence, place, 0, True, state)


@triton.jit(do_not_specialize=["sequences", "length"])
def _backward_kernel(
    x, A, B, C, dt, dx, dA, dB, dC, ddt, dy, dfinal, dh0, checkpoints, offsets,
    strides, sequences, length, heads, channels, states,
    FORMS: tl.constexpr, LOG: tl.constexpr, REVERSE: tl.constexpr, DTYPE: tl.constexpr, COMPLEX: tl.constexpr,
    CHANNELS: tl.constexpr, STATES: tl.constexpr, STEPS: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    sequence, place = _locate(heads, channels, states, CHANNELS, STATES)
    batch, start, stop, first_slot = extent(offsets, sequence, length.to(tl.int64), STEPS)
    zero = zeros((CHANNELS, STATES, 1), DTYPE, COMPLEX)
    carried = _block(_state(dfinal, strides[11], sequence, place, offsets, sequences, zero), x[0], zero, 1, RUN)
    a_sums, b_sums, c_sums = zero, zero, zero
    pieces = tl.cdiv(stop - start, STEPS)
    for done in tl.range(0, pieces, num_stages=3):
        piece = pieces - 1 - done
        t, valid = _times(start, stop, piece, REVERSE, STEPS)
        kept = _read(checkpoints, strides[13], _CHANNEL + _STATE, first_slot + piece, place, 0, True, zero)
        seed = _masked(valid, _read(dy, strides[10], FORMS[10], batch, place, t, valid, zero))
        gates, values, b, c = _operands(x, A, B, C, dt, strides, FORMS, batch, place, t, valid, zero, LOG, RUN)
        seed = _block(seed, x[0], zero, STEPS, RUN)
        before, after, _ = _recur(gates, multiply(b, values), _block(kept, x[0], zero, 1, RUN), False)
        c_sums = _emit(dC, strides[8], FORMS[8], batch, place, t, valid, multiply(seed, conjugate(after)), c_sums)
        dstates, passed, carried = _recur(conjugate(gates), multiply(conjugate(c), seed), carried, True)
        _emit(dx, strides[5], FORMS[5], batch, place, t, valid, multiply(dstates, conjugate(b)), zero)
        b_sums = _emit(dB, strides[7], FORMS[7], batch, place, t, valid, multiply(dstates, conjugate(values)), b_sums)
        dgates = multiply(passed if LOG else dstates, conjugate(before))
        if dt is not None:
            rates = _block(_read(A, strides[1], FORMS[1], batch, place, t, valid, zero), x[0], zero, STEPS, RUN)
            _emit(ddt, strides[9], FORMS[9], batch, place, t, valid, multiply(dgates, conjugate(rates)), zero)
            sizes = _block(_read(dt, strides[4], FORMS[4], batch, place, t, valid, zero), x[0], zero, STEPS, RUN)
            dgates = multiply(dgates, sizes)
        a_sums = _emit(dA, strides[6], FORMS[6], batch, place, t, valid, dgates, a_sums)
    _flush(dA, strides[6], FORMS[6], sequence, place, a_sums)
    _flush(dB, strides[7], FORMS[7], sequence, place, b_sums)
    _flush(dC, strides[8], FORMS[8], sequence, place, c_sums)
    if dh0 is not None:
        _write(dh0, strides[12], _CHANNEL + _STATE, sequence, place, 0, True, carried)


def _read_form(tensor: Tensor | None, shape: tuple[int, ...]) -> int:
    if tensor is None:
        return 0
    # An axis of size 1 counts as varying, so that it needs no kernel of its own.
    varies = [shape[axis] == 1 or (tensor.shape[axis] != 1 and tensor.stride(axis) != 0) for axis in (1, 3, 4)]
    return varies[0] + 2 * varies[1] + 4 * varies[2]


def _written_form(operand: Tensor | None, shape: tuple[int, ...]) -> int:
    return (
        0
        if operand is None
        else sum(bit for bit, axis in ((1, 1), (2, 3), (4, 4)) if operand.shape[axis] == shape[axis])
    )


def _launch(kernel: Any, problem: Problem, tensors: tuple[Any, ...], forms: list[int], offsets: Tensor | None) -> None:
    _, length, heads, channels, states = problem.shape
    blocks = ceil_div(channels, problem.channel_block) * ceil_div(states, problem.state_block)
    area = problem.channel_block * problem.state_block
    # Operands of full size take most of the registers, and without them more elements a thread spare exchanges.
    crowded = problem.dtype != torch.float32 or tensors[4] is not None or _FULL in forms[1:4]
    warps = max(1, area * problem.dtype.itemsize // (512 if crowded else 1024))
    gpu.launch(
        kernel,
        (problem.sequences * heads * blocks,),
        *map(argument, tensors),
        offsets,
        strides=tuple([layout(tensor, heads) for tensor in tensors if tensor is None or tensor.ndim]),
        **{"sequences": problem.sequences, "length": length, "heads": heads, "channels": channels, "states": states},
        FORMS=tuple(forms),
        LOG=problem.log_decay,
        REVERSE=problem.reverse,
        DTYPE=gpu.DTYPES[problem.dtype.to_real()],
        COMPLEX=problem.dtype.is_complex,
        CHANNELS=problem.channel_block,
        STATES=problem.state_block,
        STEPS=problem.span,
        RUN=min(area // (32 * warps), problem.state_block, 16 // problem.dtype.itemsize),
        num_warps=warps,
    )


def forward(
    problem: Problem,
    operands: Operands,
    offsets: Any,
    h0: Any,
    y: Tensor,
    final: Tensor,
    checkpoints: Any,
    only_if: Any = None,
) -> None:
    forms = [*[_read_form(tensor, problem.shape) for tensor in operands], _written_form(operands.x, problem.shape)]
    _launch(_forward_kernel, problem, (*operands, y, h0, final, checkpoints, only_if), forms, offsets)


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
    forms = [form(tensor, problem.shape) for form in (_read_form, _written_form) for tensor in operands]
    forms.append(_read_form(dy, problem.shape))
    _launch(_backward_kernel, problem, (*operands, *sums, dy, dfinal, dh0, checkpoints), forms, offsets)
