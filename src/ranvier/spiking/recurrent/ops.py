"""The registered ops of a recurrent layer, their fakes, and autograd."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import backends, ops
from ranvier.runtime import program as programs
from ranvier.spiking.engine.ops import Call


def run(
    states: int, weight: Tensor, previous: Any, call: Call, lengths: Tensor | None, *operands: Any
) -> tuple[Tensor, ...]:
    """As `engine.ops.run`, with `weight` times the last step's first output (or `previous`) added to the input."""
    x = operands[0]
    moved = x.movedim(call.time_dim, 0).shape
    shape, flat = moved[1:], (math.prod(moved[1:-1]), moved[-1])

    def per_neuron(value: Tensor | float) -> Tensor:
        value = value.to(call.dtype) if isinstance(value, Tensor) else x.new_full((), value, dtype=call.dtype)
        return value.expand(shape).reshape(flat)

    inputs = [sequence.movedim(call.time_dim, 0).reshape(moved[0], *flat) for sequence in operands[: call.inputs]]
    values = operands[call.inputs :]
    wanted = tuple(i for i, value in enumerate(values[states:]) if ops.wants_gradient(value))
    *outputs, final = ops.apply(
        _Recurrence,
        call,
        wanted if ops.wants_gradient(weight, previous, *operands) else None,
        None if lengths is None else lengths.expand(*shape[:-1], 1).reshape(flat[0]).long().contiguous(),
        weight.to(call.dtype),
        None if previous is None else per_neuron(previous),
        torch.stack([per_neuron(value) for value in values]),
        *inputs,
    )
    results = [output.view(moved).movedim(0, call.time_dim) for output in outputs]
    return (*results, *final.view(states, *shape).unbind()) if call.return_state else tuple(results)


def _new_sequence(x: Tensor, dtype: torch.dtype, rows_first: bool) -> Tensor:
    steps, rows, neurons = x.shape
    if rows_first:
        return x.new_empty((rows, steps, neurons), dtype=dtype).transpose(0, 1)
    return x.new_empty(x.shape, dtype=dtype)


def _forward_results(text: str, inputs: Any, values: Tensor, *rest: Any) -> list[Tensor]:
    """The outputs, the final state, the trail of states, and the input with its feedback."""
    x, program, (rows_first, keep, _) = inputs[0], programs.load(text), rest[-3:]
    steps, *flat = x.shape
    return [
        *(_new_sequence(x, x.dtype, rows_first) for _ in range(program.outputs)),
        values.new_empty(program.states, *flat),
        values.new_empty(steps + 1 if keep else 2, program.states, *flat),
        values.new_empty(steps if keep else 0, *flat),
    ]


@ops.register(_forward_results)
def recurrent_forward(
    text: str,
    inputs: Sequence[Tensor],
    values: Tensor,
    weight: Tensor,
    previous: Tensor | None,
    lengths: Tensor | None,
    rows_first: bool,
    keep: bool,
    backend: str,
) -> list[Tensor]:
    """`values` holds the initial state and then the parameters, each (row, neuron)."""
    program = programs.load(text)
    *outputs, final, trail, drive = results = _forward_results(text, inputs, values, rows_first, keep, backend)
    trail[0] = values[: program.states]
    # With `out`, autocast leaves the product alone.
    opening = torch.zeros_like(values[0])
    if previous is not None:
        torch.mm(previous, weight.T, out=opening)
    if inputs[0].numel():
        backends.kernels(__package__, backend).forward(
            *(program.forward, tuple(inputs), values[program.states :], weight.T, opening, lengths),
            *(tuple(outputs), trail, drive if keep else None),
        )
    final.copy_(trail[len(inputs[0]) % len(trail)])
    return results


def _backward_results(text: str, inputs: Any, values: Tensor, weight: Tensor, *rest: Any) -> list[Tensor]:
    """The gradients of the input, the values, the weight and the previous spikes. One not wanted is empty."""
    rows_first, wants_weight, wants_previous = rest[-4:-1]
    return [
        _new_sequence(inputs[0], values.dtype, rows_first),
        values.new_zeros(values.shape),
        weight.new_zeros(weight.shape if wants_weight else 0),
        values.new_zeros(values.shape[1:] if wants_previous else 0),
    ]


@ops.register(_backward_results)
def recurrent_backward(
    text: str,
    inputs: Sequence[Tensor],
    values: Tensor,
    weight: Tensor,
    previous: Tensor | None,
    lengths: Tensor | None,
    spikes: Tensor,
    trail: Tensor,
    grads: Sequence[Tensor | None],
    wanted: Sequence[int],
    rows_first: bool,
    wants_weight: bool,
    wants_previous: bool,
    backend: str,
) -> list[Tensor]:
    """The first of `inputs` holds the feedback too. `grads` are those of the outputs and the final state."""
    program, (steps, rows, neurons) = programs.load(text), inputs[0].shape
    results = _backward_results(text, inputs, values, weight, rows_first, wants_weight, wants_previous, backend)
    drive_grad, value_grads, weight_grad, previous_grad = results
    carried = values.new_zeros(2, program.states, rows, neurons)
    if grads[-1] is not None:
        carried[steps % 2] = grads[-1]
    seeded = (0, *(i for i in range(1, program.outputs) if grads[i] is not None))
    spike_grad = spikes.new_zeros(()).expand_as(spikes) if grads[0] is None else grads[0]
    if spikes.numel():
        backends.kernels(__package__, backend).backward(
            *(program.backward(seeded, (0,), tuple(wanted)), tuple(inputs), values[program.states :], weight, lengths),
            *(trail, (spike_grad, *(grads[i] for i in seeded[1:])), carried, drive_grad),
            tuple(value_grads[program.states + i] for i in wanted),
        )
        if wants_previous:
            torch.mm(drive_grad[0], weight, out=previous_grad)
        if wants_weight:
            _weight_gradient(drive_grad, spikes, previous, weight_grad, rows_first, backend)
    value_grads[: program.states] = carried[0]
    return results


def _weight_gradient(
    drive_grad: Tensor, spikes: Tensor, previous: Tensor | None, out: Tensor, rows_first: bool, backend: str
) -> None:
    """One product over all steps. In memory, each gradient lies a fixed number of rows after its spikes."""
    later, earlier = ((t.transpose(0, 1) if rows_first else t).flatten(0, 1) for t in (drive_grad, spikes))
    shift = 1 if rows_first else spikes.shape[1]
    opening = drive_grad[0].clone()
    drive_grad[0] = 0.0
    backends.kernels(__package__, backend).weight_product(later[shift:], earlier[:-shift], out)
    drive_grad[0] = opening
    if previous is not None:
        out.addmm_(opening.T, previous)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        # Unpacked here for the reason given in `engine.ops`.
        call, wanted, lengths, weight, previous, values, *inputs = arguments
        keep = wanted is not None
        *results, trail, drive = recurrent_forward(
            call.program, inputs, values, weight, previous, lengths, call.time_dim > 0, keep, call.backend
        )
        if keep:
            ctx.save_for_backward(values, weight, previous, lengths, results[0], trail, drive, *inputs[1:])
            ctx.call, ctx.wanted = call, wanted
            if not torch.compiler.is_compiling():
                ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ops.refuse_double_backward("a recurrent spiking layer")
        call, (wants_weight, wants_previous) = ctx.call, ctx.needs_input_grad[3:5]
        values, weight, previous, lengths, spikes, trail, *inputs = ctx.saved_tensors
        drive_grad, value_grads, weight_grad, previous_grad = recurrent_backward(
            *(call.program, inputs, values, weight, previous, lengths, spikes, trail, grads, ctx.wanted),
            *(call.time_dim > 0, wants_weight, wants_previous, call.backend),
        )
        optional = weight_grad if wants_weight else None, previous_grad if wants_previous else None
        return None, None, None, *optional, value_grads, drive_grad.to(spikes.dtype), *[None] * (len(inputs) - 1)
