"""Launches the chunked scan on a GPU.

Forward: prepare each chunk in parallel, then sweep. Backward: sweep again for the states that enter the chunks, sweep
in reverse for the gradients of those that leave them, and from the two finish each chunk in parallel.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import gpu
from ranvier.runtime.strides import ceil_div
from ranvier.scan import packing
from ranvier.scan.chunked.gpu import keyed, plan, scalar, sweep
from ranvier.scan.chunked.problem import (
    CHUNK,
    LEVELS,
    MOST_KEYS,
    Operands,
    Options,
    operand_dtype,
    slot_count,
    strided,
    strided_state,
)

_FAR_STRIDE = 2**31 // (2 * max(MOST_KEYS.values()))


def _is_far(*tensors: Tensor | None) -> bool:
    for tensor in tensors:
        if tensor is not None and max(strides := tensor.stride()) >= _FAR_STRIDE:
            reach = (CHUNK * strides[1] + tensor.shape[2] * strides[2] + tensor.shape[-1] * strides[-1]) * 2
            if reach >= 2**31:
                return True
    return False


class _Call:
    """What the launches of one pass share."""

    def __init__(
        self, operands: Operands, cu_seqlens: Tensor | None, workspace: Sequence[Tensor], *others: Tensor | None
    ) -> None:
        values, self.cu_seqlens = operands.values, cu_seqlens
        self.batch, self.length, self.heads, self.channels = values.shape
        _, _, self.groups, self.keys = operands.keys.shape
        self.dtype, self.card = operand_dtype(operands), gpu.card(values)
        self.real = torch.promote_types(self.dtype, torch.float32)
        self.pairs, self.tables, *decayed = workspace
        self.slots = self.pairs.shape[0]
        self.readers, self.writers = map(strided, decayed[:2] or operands[:2])
        self.masks = decayed[2:]
        far = _is_far(*operands[:3], operands.log_gates if decayed else None, operands.gates, operands.initial, *others)
        precision = gpu.dot_precision() if self.dtype == torch.float32 else "ieee"
        sizes = (self.heads, self.groups, self.channels, self.keys)
        self.plan = plan.choose(sizes, bool(decayed), self.dtype, precision, far, self.card)
        if cu_seqlens is None:
            self.packing: tuple[Any, ...] = (None, self.batch, self.length)
        else:
            offsets = packing.safe_offsets(cu_seqlens, self.length, "triton")
            self.packing = (offsets, cu_seqlens.shape[0] - 1, self.length)

    def new_states(self, count: int, dtype: torch.dtype) -> Tensor:
        return self.pairs.new_empty((count, self.heads, self.channels, ceil_div(self.keys, 16) * 16), dtype=dtype)

    def sweep(
        self,
        values: Tensor,
        initial: Tensor | None,
        *,
        reverse: bool = False,
        skip: Tensor | None = None,
        gates: Tensor | None = None,
        outputs: Tensor | None = None,
        ungated: Tensor | None = None,
        final: Tensor | None = None,
        states: Tensor | None = None,
    ) -> None:
        chosen = self.plan
        readers, writers = (self.writers, self.readers) if reverse else (self.readers, self.writers)
        constants, programs = chosen.outputs, chosen.output_programs
        if outputs is None:
            constants, programs, readers, skip = chosen.states, chosen.state_programs, None, None
        span = plan.span(self.batch, self.length, programs, self.card)
        pieces = slot_count(self.batch, self.length, self.cu_seqlens, span * CHUNK)
        inputs = (writers, strided(values), self.pairs, self.tables)
        if span * CHUNK < self.length:
            summaries = self.new_states(pieces, self.real)
            decays = summaries.new_empty((pieces, self.heads, self.keys))
            gpu.launch(
                sweep.sweep_kernel,
                (pieces * chosen.state_programs,),
                *(None, *inputs, None, None, None, summaries, decays, None, None, None, None, *self.packing, span),
                **chosen.states,
                REVERSE=reverse,
                SUMMARISE=True,
            )
        else:
            summaries = decays = self.pairs.new_empty(1, dtype=self.real)
        gpu.launch(
            sweep.sweep_kernel,
            (pieces * programs,),
            *(readers, *inputs, None if skip is None else (skip, (*skip.stride(), 0)[:2]), strided(gates)),
            *(strided_state(initial), summaries, decays, strided(outputs), strided(ungated)),
            *(strided_state(final), states, *self.packing, span),
            **constants,
            REVERSE=reverse,
            SUMMARISE=False,
        )


def _scalar_gates(operands: Operands, labels: Tensor | None) -> tuple[Any, ...]:
    log_gates, step_sizes, rates, biases = operands[3:7]
    by_step = step_sizes if log_gates is None else log_gates
    return (
        *(log_gates, step_sizes, rates, biases, labels),
        *((0, 0, 0) if by_step is None else by_step.stride()),
        0 if rates is None else rates.stride(0),
        0 if biases is None else biases.stride(0),
        *((0, 0) if labels is None else labels.stride()),
    )


def forward(
    operands: Operands,
    options: Options,
    labels: Tensor | None,
    cu_seqlens: Tensor | None,
    workspace: Sequence[Tensor],
    outputs: Tensor,
    final: Tensor | None,
    ungated: Tensor | None,
) -> None:
    call = _Call(operands, cu_seqlens, workspace, outputs, final)
    if operands.keyed:
        gpu.launch(keyed.masks_kernel, (LEVELS,), *call.masks)
        gpu.launch(
            keyed.prepare_kernel,
            (call.slots * call.heads,),
            *(strided(operands.queries), strided(operands.keys), strided(operands.log_gates), *call.masks),
            *(call.pairs, call.tables, call.readers, call.writers, *call.packing, options.scale),
            **call.plan.prepare,
        )
    else:
        gpu.launch(
            scalar.prepare_kernel,
            (call.slots * call.groups,),
            *(call.readers, call.writers, call.pairs, call.tables, *_scalar_gates(operands, labels), *call.packing),
            *(options.scale, options.lower, options.upper),
            **call.plan.prepare,
            SOFTPLUS=options.softplus,
        )
    call.sweep(
        operands.values,
        operands.initial,
        skip=operands.skip,
        gates=operands.gates,
        outputs=outputs,
        ungated=ungated,
        final=final,
    )


def _ungate(call: _Call, operands: Operands, ungated: Tensor | None, grad: Tensor, grads: Operands) -> Tensor:
    """Fill the gradients of the gates and of a per-channel skip. Returns the gradient of the output before its gate."""
    per_channel = grads.skip is not None and grads.skip.ndim == 2
    if operands.gates is None and not per_channel:
        return grad
    inner_grad = None if operands.gates is None else grad.new_empty(grad.shape)
    chunks = slot_count(call.batch, call.length, None)
    shares = grad.new_empty((chunks, call.heads, call.channels), dtype=call.real) if per_channel else None
    gpu.launch(
        sweep.ungate_kernel,
        (chunks * call.heads * ceil_div(call.channels, call.plan.ungate["TILE_D"]),),
        *map(strided, (grad, operands.gates, ungated, operands.values, inner_grad, grads.gates)),
        *(shares, call.length),
        **call.plan.ungate,
    )
    if shares is not None:
        grads.skip.copy_(shares.sum(0))  # type: ignore[union-attr]
    return grad if inner_grad is None else inner_grad


def backward(
    operands: Operands,
    options: Options,
    labels: Tensor | None,
    cu_seqlens: Tensor | None,
    workspace: Sequence[Tensor],
    ungated: Tensor | None,
    grad: Tensor,
    final_grad: Tensor | None,
    grads: Operands,
) -> None:
    """Fill the gradients in `grads` that are not None."""
    call = _Call(operands, cu_seqlens, workspace, grad, final_grad, grads.values)
    grad = _ungate(call, operands, ungated, grad, grads)
    by_head = (grads.rates, grads.biases, grads.skip if grads.skip is not None and grads.skip.ndim == 1 else None)
    by_step = grads.step_sizes if grads.log_gates is None else grads.log_gates
    wants_sums = any(wanted is not None for wanted in by_head)
    wants_terms = wants_sums or by_step is not None
    wants_states = wants_terms or grads.queries is not None or grads.keys is not None

    state_grads = call.new_states(call.slots, call.dtype) if wants_states else None
    if wants_states or grads.values is not None or grads.initial is not None:
        call.sweep(
            grad, final_grad, reverse=True, skip=operands.skip, outputs=grads.values, final=grads.initial,
            states=state_grads,
        )  # fmt: skip
    if not wants_states:
        return
    states = call.new_states(call.slots, call.dtype)
    call.sweep(operands.values, operands.initial, states=states)

    queries, keys, values = map(strided, operands[:3])
    grid = (call.slots * call.groups * call.plan.key_tiles,)
    shared = (values, strided(grad), call.tables, states, state_grads, strided(grads.queries), strided(grads.keys))
    if operands.keyed:
        gpu.launch(
            keyed.gradient_kernel,
            grid,
            *(queries, keys, strided(operands.log_gates), *call.masks, *shared, strided(by_step)),
            *(*call.packing, options.scale),
            **call.plan.gradient,
        )
        return
    shape = (call.slots, call.heads, call.plan.gate_gradient["PARTS"], scalar.TERMS.value, CHUNK)
    terms = grad.new_empty(shape, dtype=call.real) if wants_terms else None
    gpu.launch(
        scalar.gradient_kernel, grid, queries, keys, *shared, terms, *call.packing, options.scale, **call.plan.gradient
    )
    if terms is None:
        return
    sums = terms.new_empty((call.slots, len(by_head), call.heads)) if wants_sums else None
    gpu.launch(
        scalar.gate_gradient_kernel,
        (call.slots * ceil_div(call.heads, call.plan.gate_gradient["TILE_H"]),),
        *(terms, call.tables, by_step, sums, *_scalar_gates(operands, labels), *call.packing),
        *(options.lower, options.upper),
        **call.plan.gate_gradient,
        SOFTPLUS=options.softplus,
    )
    if sums is not None:
        gpu.launch(scalar.total_kernel, (len(by_head) * call.heads,), sums, *by_head, call.slots, H=call.heads)
