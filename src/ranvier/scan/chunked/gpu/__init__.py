"""Launches the chunked scan on a GPU.

Forward: prepare the chunks in parallel, then sweep, keeping some of the states. Backward: sweep in reverse for the
gradients of the values and of those states, and from the states and their gradients finish the chunks in parallel.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import gpu
from ranvier.scan import packing
from ranvier.scan.arguments import strided
from ranvier.scan.chunked.gpu import plan as plans
from ranvier.scan.chunked.problem import SPAN, Operands, Options, strided_state

_NEAR = 2**31 // 1024


def _is_far(tensors: Sequence[Tensor | None]) -> bool:
    """Whether the elements of a tile may lie 2 ** 31 apart."""
    for tensor in tensors:
        if tensor is not None:
            _, step, head, channel = tensor.stride()
            if step + head + channel >= _NEAR:
                _, _, heads, channels = tensor.shape
                if 2 * (SPAN * step + heads * head + channels * channel) >= 2**31:
                    return True
    return False


def _begin(
    operands: Operands, options: Options, cu_seqlens: Tensor | None, dtype: torch.dtype, *others: Tensor | None
) -> tuple[plans.Plan, Tensor | None]:
    """The plan, and offsets that are safe to index with."""
    queries, keys, values = operands[:3]
    is_keyed, packed, offsets = operands.keyed, None, None
    if cu_seqlens is not None:
        packed, offsets = cu_seqlens.shape[0] - 1, packing.safe_offsets(cu_seqlens, values.shape[1], "triton")
    far = _is_far((*operands[:3], operands.log_gates if is_keyed else None, operands.gates, operands.initial, *others))
    precision = gpu.dot_precision() if dtype == torch.float32 else "ieee"
    plan = plans.choose(
        values.shape, keys.shape, packed, is_keyed, options.softplus, dtype, precision, far, gpu.card(queries)
    )
    return plan, offsets


def _sweep(
    plan: plans.Plan,
    reverse: bool,
    inputs: tuple[Any, ...],
    skip: Tensor | None,
    gates: Tensor | None,
    initial: Tensor | None,
    results: tuple[Any, ...],
    offsets: Tensor | None,
) -> None:
    """`inputs` and `results` are the kernel's leading and trailing tensors."""
    summaries = decays = None
    if plan.is_split:
        summaries = inputs[-1].new_empty(plan.summaries, dtype=plan.real)
        decays = summaries.new_empty(plan.summaries[:2] + plan.summaries[3:])
        plan.summarise[reverse](None, *inputs[1:], None, None, None, summaries, decays, None, None, None, None, offsets)
    skips = None if skip is None else (skip, (*skip.stride(), 0)[:2])
    plan.sweep[reverse](*inputs, skips, strided(gates), strided_state(initial), summaries, decays, *results, offsets)


def _gate_strides(operands: Operands, labels: Tensor | None) -> tuple[int, ...]:
    log_gates, step_sizes, rates, biases = operands[3:7]
    by_step = step_sizes if log_gates is None else log_gates
    return (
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
    """`workspace` may lack the states."""
    pairs, tables, *rest = workspace
    plan, offsets = _begin(operands, options, cu_seqlens, pairs.dtype, outputs)
    readers, writers = strided(operands.queries), strided(operands.keys)
    if operands.keyed:
        queries, keys = readers, writers
        readers, writers, rest = strided(rest[0]), strided(rest[1]), rest[2:]
        plan.prepare(
            queries, keys, strided(operands.log_gates), pairs, tables, readers, writers, offsets, options.scale
        )
    else:
        plan.prepare(
            *(readers, writers, pairs, tables, *operands[3:7], labels, offsets),
            *(options.scale, options.lower, options.upper, *_gate_strides(operands, labels)),
        )
    inputs = (readers, writers, strided(operands.values), pairs, tables)
    results = (strided(outputs), strided(ungated), strided_state(final), rest[0] if rest else None)
    _sweep(plan, False, inputs, operands.skip, operands.gates, operands.initial, results, offsets)


def _ungate(plan: plans.Plan, operands: Operands, ungated: Tensor | None, grad: Tensor, grads: Operands) -> Tensor:
    """Fill the gradients of the gates and of a per-channel skip. Returns the gradient of the output before its gate."""
    per_channel = grads.skip is not None and grads.skip.ndim == 2
    if operands.gates is None and not per_channel:
        return grad
    inner_grad = None if operands.gates is None else grad.new_empty(grad.shape)
    shares = grad.new_empty(plan.skip_shares, dtype=plan.real) if per_channel else None
    plan.ungate(*map(strided, (grad, operands.gates, ungated, operands.values, inner_grad, grads.gates)), shares)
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
    pairs, tables, *decayed, states = workspace
    plan, offsets = _begin(operands, options, cu_seqlens, pairs.dtype, grad, final_grad, grads.values)
    grad = _ungate(plan, operands, ungated, grad, grads)
    by_head = (grads.rates, grads.biases, grads.skip if grads.skip is not None and grads.skip.ndim == 1 else None)
    by_step = grads.step_sizes if grads.log_gates is None else grads.log_gates
    wants_sums = by_head[0] is not None or by_head[1] is not None or by_head[2] is not None
    wants_terms = wants_sums or by_step is not None
    wants_states = wants_terms or grads.queries is not None or grads.keys is not None

    queries, keys, values, incoming = map(strided, (*operands[:3], grad))
    state_grads = torch.empty_like(states) if wants_states else None
    if wants_states or grads.values is not None or grads.initial is not None:
        sides = (strided(decayed[1]), strided(decayed[0])) if decayed else (keys, queries)
        results = (strided(grads.values), None, strided_state(grads.initial), state_grads)
        _sweep(plan, True, (*sides, incoming, pairs, tables), operands.skip, None, final_grad, results, offsets)
    if not wants_states:
        return
    through_states = (states, state_grads, strided(grads.queries), strided(grads.keys))
    if decayed:
        log_gates = strided(operands.log_gates)
        plan.keys(queries, keys, log_gates, values, incoming, *through_states, strided(by_step), offsets, options.scale)
        return

    pair_terms = tables.new_empty(plan.pair_terms) if wants_terms else None
    state_terms = tables.new_empty(plan.state_terms, dtype=plan.real) if wants_terms else None
    shared = (queries, keys, values, incoming, tables, pairs.new_empty(plan.pair_grads))
    plan.pairs(*shared, pair_terms, offsets, options.scale)
    plan.keys(*shared, *through_states, state_terms, offsets, options.scale)
    if wants_terms:
        sums = pairs.new_empty(plan.sums, dtype=plan.real) if wants_sums else None
        plan.gates(
            *(pair_terms, state_terms, by_step, sums, *operands[3:7], labels, offsets),
            *(options.lower, options.upper, *_gate_strides(operands, labels)),
        )
        if wants_sums:
            plan.total(sums, *by_head)
