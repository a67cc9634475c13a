"""The registered ops that run a traced step, their fakes, and autograd."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ranvier.runtime import backends, ops
from ranvier.runtime import program as programs
from ranvier.spiking.engine.space import Space, describe, describe_cached


class Call(NamedTuple):
    """All that is not a tensor about a call."""

    program: str
    inputs: int
    time_dim: int
    dtype: torch.dtype
    first_output_dtype: torch.dtype
    return_state: bool
    backend: str


def run(call: Call, lengths: Tensor | None, *operands: Tensor | float) -> tuple[Tensor, ...]:
    """Run a traced step over time. Returns the output sequences, then the final state if asked.

    `operands` are the input sequences (of one shape), then the initial state and the parameters, each a float or a
    tensor that broadcasts over the non-time axes. So does `lengths`; past it, outputs are 0 and the state is held.
    """
    return ops.apply(_Steps, call, ops.wants_gradient(*operands), lengths, *operands)


def _join(tensors: Sequence[Tensor | None], scalars: Sequence[float]) -> tuple[Tensor | float, ...]:
    return tuple([scalar if tensor is None else tensor for tensor, scalar in zip(tensors, scalars, strict=True)])


def _forward_results(
    space: Space, text: str, x: Tensor, dtype: torch.dtype, first_dtype: torch.dtype, return_state: bool, keep: bool
) -> list[Tensor]:
    program = programs.load(text)
    results = [space.new_sequence(x, x.dtype if position else first_dtype) for position in range(program.outputs)]
    if return_state:
        results += [space.new_state(x, dtype) for _ in range(program.states)]
    if keep:
        results.append(x.new_empty((space.checkpoints, program.states, space.neurons), dtype=dtype))
    return results


def _forward_fake(text: str, inputs: Any, tensors: Any, scalars: Any, lengths: Any, time_dim: int, *rest: Any) -> Any:
    x = inputs[0]
    return _forward_results(describe(x.shape, x.stride(), time_dim, programs.load(text).long), text, x, *rest[:-1])


@ops.register(_forward_fake)
def neuron_forward(
    text: str,
    inputs: Sequence[Tensor],
    tensors: Sequence[Tensor | None],
    scalars: Sequence[float],
    lengths: Tensor | None,
    time_dim: int,
    dtype: torch.dtype,
    first_dtype: torch.dtype,
    return_state: bool,
    keep: bool,
    backend: str,
) -> list[Tensor]:
    """Returns the outputs, the final state if `return_state`, and the checkpoints if `keep`."""
    x, program = inputs[0], programs.load(text)
    space = describe_cached(x.shape, x.stride(), time_dim, program.long)
    results = _forward_results(space, text, x, dtype, first_dtype, return_state, keep)
    outputs, finals = results[: program.outputs], results[program.outputs : len(results) - keep]
    backends.kernels(__package__, backend).forward(
        program.forward,
        space,
        dtype,
        tuple(inputs),
        _join(tensors, scalars),
        program.states,
        lengths,
        tuple(outputs),
        tuple(finals),
        results[-1] if keep else None,
    )
    return results


def _backward_fake(
    text: str, inputs: Any, tensors: Any, scalars: Any, lengths: Any, time_dim: int, checkpoints: Tensor, *rest: Any
) -> list[Tensor]:
    x, needs = inputs[0], rest[-2]
    space = describe(x.shape, x.stride(), time_dim, programs.load(text).long)
    grads = [space.new_sequence(x, own.dtype) for own in inputs]
    grads += [None if tensor is None else tensor.new_empty(tensor.shape) for tensor in tensors]  # type: ignore[misc]
    return [grad for grad, needed in zip(grads, needs, strict=True) if needed]


@ops.register(_backward_fake)
def neuron_backward(
    text: str,
    inputs: Sequence[Tensor],
    tensors: Sequence[Tensor | None],
    scalars: Sequence[float],
    lengths: Tensor | None,
    time_dim: int,
    checkpoints: Tensor,
    grads: Sequence[Tensor | None],
    needs: Sequence[bool],
    backend: str,
) -> list[Tensor]:
    """From the gradients of the forward's results, those of the operands that `needs` marks."""
    x, program, kernels = inputs[0], programs.load(text), backends.kernels(__package__, backend)
    space, dtype = describe_cached(x.shape, x.stride(), time_dim, program.long), checkpoints.dtype
    values: Any = _join(tensors, scalars)
    first_parameter = program.inputs + program.states
    seeded = tuple([i for i in range(program.outputs) if grads[i] is not None])
    wanted_inputs = tuple([i for i in range(program.inputs) if needs[i]])
    wanted = tuple([i for i in range(program.parameters) if needs[first_parameter + i]])
    parameters = [values[program.states + i] for i in wanted]

    input_grads = tuple([space.new_sequence(x, inputs[i].dtype) for i in wanted_inputs])
    state_grads = tuple(
        [space.new_state(x, dtype) if need else None for need in needs[program.inputs : first_parameter]]
    )
    shared = space.shared_rows([parameter.shape for parameter in parameters]) if wanted else 0
    partial_sums = kernels.backward(
        program.forward,
        program.backward(seeded, wanted_inputs, wanted),
        space,
        tuple(inputs),
        values,
        lengths,
        checkpoints,
        tuple([grads[i] for i in seeded]),
        _join(grads[program.outputs :] or [None] * program.states, [0.0] * program.states),
        input_grads,
        state_grads,
        len(wanted),
        shared,
    )
    results = list(input_grads)
    results += [_sum_to(grad, own) for grad, own in zip(state_grads, values, strict=False) if grad is not None]
    for partial, parameter in zip(partial_sums, parameters, strict=True):
        # The kernels may already have summed over some of the rows that share a parameter.
        sizes = (1,) * shared + space.sizes[shared:]
        axes = [1 + space.order.index(axis) for axis in range(len(sizes))]
        by_axis = partial.view(-1 if space.neurons else 0, *sizes) if all(sizes) else partial.new_zeros(1, *sizes)
        results.append(_sum_to(by_axis.permute(0, *axes), parameter))
    return results


def _sum_to(grad: Tensor, operand: Tensor) -> Tensor:
    if grad.numel() != operand.numel():
        grad = grad.sum_to_size(operand.shape)
    return grad.reshape(operand.shape).to(operand.dtype).contiguous()


class _Steps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        # With no gradient, torch.compile leaves `ctx` out if there are as many parameters here as arguments.
        call, keep, lengths, *operands = arguments
        inputs, values = operands[: call.inputs], operands[call.inputs :]
        tensors = [value if isinstance(value, Tensor) else None for value in values]
        scalars = [0.0 if isinstance(value, Tensor) else value for value in values]
        results = neuron_forward(
            *(call.program, inputs, tensors, scalars, lengths, call.time_dim),
            *(call.dtype, call.first_output_dtype, call.return_state, keep, call.backend),
        )
        if not keep:
            return tuple(results)
        ctx.save_for_backward(lengths, results[-1], *inputs, *tensors)
        ctx.call, ctx.scalars = call, scalars
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return tuple(results[:-1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        ops.refuse_double_backward("a spiking neuron")
        call, needs = ctx.call, ctx.needs_input_grad[3:]
        lengths, checkpoints, *operands = ctx.saved_tensors
        inputs, tensors = operands[: call.inputs], operands[call.inputs :]
        results = neuron_backward(
            call.program, inputs, tensors, ctx.scalars, lengths, call.time_dim, checkpoints, grads, needs, call.backend
        )
        remaining = iter(results)
        return None, None, None, *[next(remaining) if needed else None for needed in needs]
