"""Chooses and launches Mamba-1's kernels on the GPU."""

from functools import cache
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ranvier.runtime import gpu
from ranvier.runtime.strides import ceil_div, next_power_of_two
from ranvier.scan import numbers, packing
from ranvier.scan.selective.gpu import common, parallel, projections, serial
from ranvier.scan.selective.problem import LONG_SPAN, Gradients, Problem

# The warps of a program that has time in parallel. Three such programs fit an SM at 168 registers a thread.
_WARPS = 4
_REGISTERS = 168


@cache
def _lowered(function: Any, dtype: torch.dtype, coarse: bool) -> Any:
    return gpu.lower(function, WIDE=dtype == torch.float64, COARSE=coarse, SIGMOID=common.sigmoid)


def _strides(*tensors: Tensor | None) -> list[Any]:
    return [(0, 0, 0) if tensor is None else tensor.stride() for tensor in tensors]


def _slots(problem: Problem, span: int) -> int:
    batch, _, length = problem.u.shape
    if problem.offsets is None:
        return batch * ceil_div(length, span)
    return packing.slot_count(problem.sequences, length, span)


def _unit(problem: Problem) -> int:
    """What the kernels may take the length to be a multiple of. It permits wide loads along time, and spares masks."""
    length = problem.u.shape[2]
    helps = problem.u.stride(2) == 1 or length >= 2 * LONG_SPAN
    return 16 if helps and length % 16 == 0 and problem.offsets is None else 1


def _shared(problem: Problem, strides: list[Any], span: int) -> dict[str, Any]:
    """The arguments that every scan takes. `strides` are those of its sequences."""
    u, (_, groups, states, length), unit = problem.u, problem.B.shape, _unit(problem)
    reach = max([32 * own[1] + span * own[2] for own in strides])
    coarse = u.dtype.itemsize == problem.delta.dtype.itemsize == 2
    return {
        **{"sequences": problem.sequences, "units": length // unit, "channels": u.shape[1], "groups": groups},
        **{
            "REVERSE": problem.reverse,
            "STATES": states,
            "UNIT": unit,
            "INDEX": tl.int32 if reach < 2**31 else tl.int64,
        },
        "SOFTPLUS": _lowered(numbers.softplus, problem.dtype, coarse) if problem.softplus else None,
    }


def _stage(problem: Problem, span: int, width: int | None, cleared: Tensor | None = None) -> Tensor:
    """B and C as a scan reads them: with a `width`, the one that has time in series."""
    B, C = problem.B, problem.C
    _, groups, states, length = B.shape
    dtype = B.dtype if B.dtype == C.dtype and width is None else problem.dtype
    rows = _slots(problem, span) * groups * (width or states)
    staged = B.new_empty((rows + 1) * 2 * span, dtype=dtype)  # a scan reads one row ahead
    gpu.launch(
        projections.stage_kernel,
        (rows,),
        *(B, C, staged, cleared, problem.offsets, *B.stride(), *C.stride(), problem.sequences, length, groups),
        STATES=states,
        WIDTH=width,
        STEPS=span // 32,
        RUN=min(span // 32, 16 // dtype.itemsize),
        num_warps=1,
    )
    return staged


def _takes_hints(u: Tensor) -> bool:
    return gpu.card(u).vendor == "cuda" and not gpu.INTERPRETED


def _parallel(problem: Problem, staged: Tensor, span: int) -> dict[str, Any]:
    """The constants of a scan that has time in parallel."""
    u, hints = problem.u, _takes_hints(problem.u)
    return {
        **{"CHANNELS": _WARPS, "STEPS": span // 32, "RUN": min(span // 32, 16 // staged.element_size())},
        "SECTOR": 32 // u.element_size() if hints and u.stride(2) == 1 else None,
        **{"num_warps": _WARPS, "num_stages": 1},
        **({"maxnreg": _REGISTERS} if hints and problem.dtype == torch.float32 else {}),
    }


def forward(problem: Problem, h0: Tensor | None, y: Tensor, final: Tensor, checkpoints: Tensor | None) -> None:
    u, delta, A, B, _, D, z, bias = problem[:8]
    (batch, channels, length), (_, groups, states, _), processors = u.shape, B.shape, gpu.card(u).processors
    strides = _strides(u, delta, z, y, A, D, bias, h0)
    width = next_power_of_two(states)
    run = min(width, max(64 // problem.dtype.itemsize, width // 32))
    block = 32 * run // width
    blocks = groups * ceil_div(channels // groups, block)
    busy = problem.offsets is None and 2 * batch * blocks >= 5 * processors
    long_rows = u.stride(2) == 1 and problem.span == LONG_SPAN and problem.dtype == torch.float32
    # Time in series needs fewer instructions, but also many channels, and aligned rows if time is last.
    if long_rows and not (busy and _unit(problem) > 1):
        staged = _stage(problem, 2 * LONG_SPAN, None)
        blocks = ceil_div(channels // groups, _WARPS)
        gpu.launch(
            parallel.forward_kernel,
            (problem.sequences * groups * blocks,),
            *(u, delta, z, y, A, staged, D, bias, h0, final, checkpoints, problem.offsets, *strides),
            **_shared(problem, strides[:4], 2 * LONG_SPAN),
            **_parallel(problem, staged, 2 * LONG_SPAN),
        )
        return

    stretches = 1 if busy else 8 * processors // max(batch * blocks, 1)
    spans = ceil_div(length + 1, problem.span) if stretches < 3 else max(ceil_div(length, stretches * problem.span), 2)
    slots = max(_slots(problem, spans * problem.span), problem.sequences)
    summaries = final.new_empty(slots * channels * (states + 1)) if slots > problem.sequences else None
    staged, shared = _stage(problem, problem.span, width), _shared(problem, strides[:4], 16)
    for output, kept in [(None, None)] * (summaries is not None) + [(y, checkpoints)]:
        gpu.launch(
            serial.serial_kernel,
            (slots * blocks,),
            *(u, delta, z, output, A, staged, D, bias, h0, final, kept, summaries, problem.offsets, *strides),
            spans=spans,
            all_spans=problem.slots,
            **shared,
            **{"SPAN": problem.span, "CHANNELS": block, "WIDTH": width, "RUN": run},
            STEPS=16 if u.stride(2) == 1 and u.element_size() == 2 else 8,
            num_warps=1,
            **({"maxnreg": 255} if _takes_hints(u) else {}),
        )


def backward(problem: Problem, checkpoints: Tensor, dy: Tensor, dfinal: Tensor | None, grads: Gradients) -> None:
    u, delta, A, B, _, D, z, bias = problem[:8]
    (_, groups, states, length), span = B.shape, problem.span
    rows = problem.slots * groups * states
    # Every block of channels adds to dB and dC. A copy for each makes the sums repeatable, at a cost in memory.
    shared = not torch.are_deterministic_algorithms_enabled()
    blocks, time_last = ceil_div(u.shape[1] // groups, _WARPS), u.stride(2) == 1
    copies = 1 if shared else blocks
    sums = None if grads.B is None and grads.C is None else checkpoints.new_empty(copies * rows * 2 * span)
    staged = _stage(problem, span, None, sums if shared else None)
    strides = _strides(u, delta, z, dy, grads.u, grads.delta, grads.z, A, D, bias, dfinal)
    gpu.launch(
        parallel.backward_kernel,
        (problem.sequences * groups * blocks,),
        *(u, delta, z, dy, grads.u, grads.delta, grads.z, A, staged, D, bias, checkpoints, dfinal),
        *(grads.h0, grads.A, grads.D, grads.bias, sums, problem.offsets, *strides),
        copy_stride=0 if shared else 2 * rows,
        SLOPE=_lowered(numbers.softplus_slope, problem.dtype, False) if problem.softplus else None,
        SHARED=shared,
        TIME_LAST=time_last,
        **_shared(problem, strides[:7], span),
        **_parallel(problem, staged, span),
    )
    if sums is not None:
        gpu.launch(
            projections.collect_kernel,
            (rows,),
            *(sums, grads.B, grads.C, problem.offsets, problem.sequences, length, groups, copies),
            STATES=states,
            STEPS=span // 32,
            num_warps=2,
        )
