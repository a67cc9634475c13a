"""The chunked scans' recurrence in plain PyTorch, one step at a time."""

import torch
from torch import Tensor

from ranvier.runtime import checks
from ranvier.scan import arguments, reference
from ranvier.scan.chunked.problem import Operands, Options


def run(operands: Operands, options: Options, labels: Tensor | None, cu_seqlens: Tensor | None) -> tuple[Tensor, ...]:
    queries, keys, values, log_gates, step_sizes, rates, biases, skip, gates, initial = operands
    batch, length, heads, channels = values.shape
    dtype = checks.working_dtype(*operands)

    step = values.new_ones((batch, length, heads), dtype=dtype)
    if step_sizes is not None:
        step = reference.step_sizes(step_sizes, biases, options.softplus, dtype).clamp(options.lower, options.upper)
    if log_gates is None:
        log_gates = torch.zeros_like(step) if rates is None else step * rates.to(dtype)
    if labels is None:
        restarts = torch.zeros_like(step[..., :1], dtype=torch.bool)
    else:
        restarts = (labels != torch.cat([labels[:, :1], labels[:, :-1]], 1))[..., None]
        if cu_seqlens is not None:
            restarts = restarts & ~torch.isin(torch.arange(length, device=values.device), cu_seqlens)[:, None]

    def advance(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        value, query, key, log_gate, restart = inputs
        query, key = (shared.repeat_interleave(heads // max(shared.shape[1], 1), 1) for shared in (query, key))
        state = log_gate.exp()[:, :, None] * torch.where(restart.bool()[..., None, None], 0, state)
        state = state + value[..., None] * key[:, :, None]
        return options.scale * (state * query[:, :, None]).sum(-1), state

    sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    initial = arguments.initial_state(initial, (sequences, heads, channels, keys.shape[3]), dtype, values.device)
    inputs = [step[..., None] * values, queries, keys, log_gates if operands.keyed else log_gates[..., None]]
    output, final = reference.scan(advance, [*(tensor.to(dtype) for tensor in inputs), restarts], initial, cu_seqlens)
    output = reference.skip_and_gate(output, values, skip if skip is None or skip.ndim == 2 else skip[:, None], gates)
    return (output, final.mT if options.keys_first else final) if options.return_final else (output,)
