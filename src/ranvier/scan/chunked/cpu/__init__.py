"""Launches the chunked scan on a CPU. What is small, a few numbers a head and step, is left to PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ranvier.runtime import checks, cpu
from ranvier.runtime.strides import ceil_div
from ranvier.scan import packing
from ranvier.scan.arguments import strided
from ranvier.scan.chunked.cpu import kernels
from ranvier.scan.chunked.problem import Operands, Options, strided_state


def _sequence(tensor: Tensor) -> Any:
    """A (b, l, h) or (b, l, h, channels) tensor. Adjacent channels are a variant of their own, with less to compile."""
    batch, step, head, channel = (*tensor.stride(), 1)[:4]
    return tensor, (batch, step, head, None if channel == 1 or tensor.shape[3] == 1 or not tensor.numel() else channel)


class _Call:
    """What both kernels are given. Absent operands become constants, so that they need no variants of their own."""

    def __init__(self, operands: Operands, options: Options, labels: Tensor | None, cu_seqlens: Tensor | None) -> None:
        values = operands.values
        batch, length, heads, channels = values.shape
        groups, keys = operands.keys.shape[2:]
        self.dtype = checks.working_dtype(*operands)
        zero = values.new_zeros((), dtype=self.dtype)

        self.raw_steps = self.unclamped = self.steps = (zero + 1).expand(batch, length, heads)
        if operands.step_sizes is not None:
            self.raw_steps = operands.step_sizes.to(self.dtype) + (zero if operands.biases is None else operands.biases)
            self.unclamped = F.softplus(self.raw_steps) if options.softplus else self.raw_steps
            self.steps = self.unclamped.clamp(options.lower, options.upper)
        self.rates = zero if operands.rates is None else operands.rates.to(self.dtype)
        log_gates = self.steps * self.rates if operands.log_gates is None else operands.log_gates
        skip = zero.expand(heads) if operands.skip is None else operands.skip.to(self.dtype)
        labels = zero.long().expand(batch, length) if labels is None else labels.long()
        if cu_seqlens is None:
            self.sequences, self.longest, offsets = batch, length, zero.long()
        else:
            offsets = packing.safe_offsets(cu_seqlens, length, "numba")
            self.sequences, self.longest = len(cu_seqlens) - 1, int(offsets[:-1].diff().max())
        self.inputs = (
            tuple(map(_sequence, (*operands[:3], log_gates, self.steps))),
            (skip, (0, 0, *skip.stride(), 0)[:4]),
            strided(labels),
            offsets,
        )

        self.parallel = values.numel() * keys >= 16 * cpu.PARALLEL_WORK
        threads, whole_groups = cpu.thread_count() if self.parallel else 1, max(self.sequences * groups, 1)
        # Packed sequences differ in length, so threads share the heads of each one.
        evenly = cu_seqlens is None and (whole_groups % threads == 0 or whole_groups > 8 * threads)
        self.shares = 1 if evenly else min(heads // groups, threads)
        self.tasks = self.sequences * groups * self.shares
        self.sizes = (batch, length, heads, groups, channels, keys, self.shares, cu_seqlens is not None, self.sequences)
        self.state_shape = (self.sequences, heads, channels, keys)

        lanes = 64 // self.dtype.itemsize
        vectors = 1 if min(channels, keys) <= lanes else 2
        self.constants: dict[str, Any] = {
            "lanes": lanes,
            "KEYED": operands.keyed,
            "ROWS": 16 // vectors,
            "VECTORS": vectors,
        }
        key_pitch, channel_pitch = (ceil_div(size, 32) * 32 + lanes for size in (keys, channels))
        row = len(kernels.KEY_BLOCKS) * key_pitch + len(kernels.CHANNEL_BLOCKS) * channel_pitch
        self.scratch = cpu.Scratch((kernels.STEPS + 1) * row + 2 * key_pitch * channel_pitch, self.dtype)
        self.zero = zero

    def copy_of(self, state: Tensor | None, buffer: Tensor | None = None) -> Tensor:
        buffer = self.zero.new_empty(self.state_shape) if buffer is None else buffer
        return buffer.zero_() if state is None else buffer.copy_(state)

    def launch(self, kernel: Any, *args: Any) -> None:
        cpu.launch(kernel, self.tasks, *self.inputs, *args, dtype=self.dtype, parallel=self.parallel, **self.constants)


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
    call = _Call(operands, options, labels, cu_seqlens)
    states, inner = call.copy_of(operands.initial, final), outputs if ungated is None else ungated
    call.launch(
        kernels.forward_kernel, strided_state(states), _sequence(inner), options.scale, call.sizes, call.scratch
    )
    if operands.gates is not None:
        torch.mul(inner, F.silu(operands.gates.to(call.dtype)), out=outputs)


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
    call = _Call(operands, options, labels, cu_seqlens)
    zero, values = call.zero, operands.values
    batch, length, heads, channels = values.shape
    keys = operands.keys.shape[3]
    if operands.gates is not None:
        gates = operands.gates.to(call.dtype)
        if grads.gates is not None and ungated is not None:
            grads.gates.copy_(torch.ops.aten.silu_backward(grad.to(call.dtype) * ungated, gates))
        grad = (grad * F.silu(gates)).to(grad.dtype)

    wants_steps = grads.step_sizes is not None or grads.biases is not None
    wants_values = wants_steps or any(wanted is not None for wanted in (grads.values, grads.skip, grads.initial))
    wants_keys = wants_steps or any(wanted is not None for wanted in (*grads[:2], grads.log_gates, grads.rates))
    shared = zero.new_zeros((2, call.shares * batch * wants_keys, *operands.keys.shape[1:]))
    value_grads = values.new_empty((batch * wants_values, *values.shape[1:])) if grads.values is None else grads.values
    gate_grads = zero.new_empty((batch * wants_keys, length, heads, keys)[: 3 + operands.keyed])
    step_grads, skip_grads = zero.new_empty(values.shape[:3]), zero.new_zeros((call.sequences, 1, heads, channels))
    initial = zero.expand(call.state_shape) if operands.initial is None else operands.initial.to(call.dtype)
    state_grads, longest = call.copy_of(final_grad), call.longest * wants_keys
    call.launch(
        kernels.backward_kernel,
        *(strided_state(initial), _sequence(grad), strided_state(state_grads)),
        tuple(map(_sequence, (*shared, gate_grads, value_grads, step_grads, skip_grads))),
        *((wants_values, wants_keys), options.scale, call.sizes, call.scratch),
        (
            cpu.Scratch(ceil_div(longest, kernels.STEPS) * channels * keys, call.dtype),
            cpu.Scratch(longest * (keys if operands.keyed else 1), call.dtype),
        ),
    )

    if wants_steps:
        step_grads = torch.where(call.steps == call.unclamped, step_grads + gate_grads * call.rates, 0 * call.steps)
        step_grads = step_grads * call.raw_steps.sigmoid() if options.softplus else step_grads
    for target, shares in zip(grads[:2], shared, strict=True):
        if target is not None:
            target.copy_(shares if call.shares == 1 else shares.unflatten(0, (call.shares, batch)).sum(0))
    if grads.rates is not None:
        grads.rates.copy_((gate_grads * call.steps).sum((0, 1)))
    if grads.biases is not None:
        grads.biases.copy_(step_grads.sum((0, 1)))
    if grads.skip is not None:
        grads.skip.copy_(skip_grads.sum((0, 1) if grads.skip.ndim == 2 else (0, 1, 3)))
    for wanted, source in ((grads.log_gates, gate_grads), (grads.step_sizes, step_grads), (grads.initial, state_grads)):
        if wanted is not None:
            wanted.copy_(source)
