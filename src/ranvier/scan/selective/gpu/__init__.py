"""Launches Mamba-1's kernels on the GPU."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ranvier.runtime import gpu
from ranvier.runtime.strides import ceil_div, next_power_of_two
from ranvier.scan import numbers, packing
from ranvier.scan.selective.gpu import kernels, projections, serial
from ranvier.scan.selective.problem import Gradients, Problem


class Tiles(NamedTuple):
    rows: int
    warps: int
    wide_staging: bool = False
    registers: int | None = None
    hint: bool = False
    unroll: int = 1
    fence: bool = False
    warm: int = 0


def _tiles(problem: Problem, backward: bool) -> Tiles:
    return Tiles(1, 2) if problem.dtype == torch.float64 else Tiles(2, 4)


def _strides(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.stride() for tensor in tensors]


def _stride(vector: Tensor | None) -> int | None:
    return None if vector is None else vector.stride(0)


@cache
def _lowered(function: Any, dtype: torch.dtype) -> Any:
    return gpu.lower(function, WIDE=dtype == torch.float64, SIGMOID=kernels._sigmoid)


def _stage(problem: Problem, tiles: Tiles, cleared: Tensor | None) -> tuple[Tensor, dict[str, Any]]:
    """B and C as the scan reads them, and the constants of its launch."""
    u, B, C, span = problem.u, problem.B, problem.C, problem.span
    _, groups, states, length = B.shape
    dtype = B.dtype if B.dtype == C.dtype and not tiles.wide_staging else problem.dtype
    rows = problem.slots * groups * states
    staged = B.new_empty(rows * 2 * span, dtype=dtype)
    constants: dict[str, Any] = {"STATES": states, "STEPS": span // 32, "RUN": min(span // 32, 16 // dtype.itemsize)}
    gpu.launch(
        projections.stage_kernel,
        (rows,),
        *(B, C, staged, cleared, problem.offsets, *B.stride(), *C.stride(), problem.sequences, length, groups),
        **constants,
        num_warps=1,
    )
    # Wide loads along time need a length that the compiler knows to be a multiple of their width.
    unit = 16 if length % 16 == 0 and u.stride(2) == 1 else 1
    softplus = _lowered(numbers.softplus, problem.dtype) if problem.softplus else None
    constants.update(SOFTPLUS=softplus, REVERSE=problem.reverse, UNIT=unit, ROWS=tiles.rows, WARPS=tiles.warps)
    constants["num_warps"], constants["num_stages"] = tiles.warps, 1
    hints = (32 // u.element_size(), 1) if u.stride(2) == 1 else (1, 32 // u.element_size())
    constants.update(
        HINT_T=hints[0] if tiles.hint else 0, HINT_D=hints[1], UNROLL=tiles.unroll, FENCE=tiles.fence, WARM=tiles.warm
    )
    if tiles.registers:
        constants["maxnreg"] = tiles.registers
    return staged, constants


SERIAL: Any = None


def _serial(problem: Problem, h0: Tensor | None, y: Tensor, final: Tensor, checkpoints: Tensor | None) -> None:
    u, delta, A, B, C, D, z, bias = problem[:8]
    (batch, channels, length), (_, groups, states, _) = u.shape, B.shape
    run, warps, steps, stages, programs, regs = SERIAL
    width = next_power_of_two(states)
    block = 32 * warps * run // width
    blocks = groups * ceil_div(channels // groups, block)
    wanted = programs * 132 // (warps * blocks * problem.sequences)
    spans = length // problem.span + 1
    if wanted > 2:
        spans = ceil_div(length, wanted * problem.span * (problem.sequences // batch))
    stretch = spans * problem.span
    slots = (
        batch * ceil_div(max(length, 1), stretch)
        if problem.offsets is None
        else packing.slot_count(problem.sequences, length, stretch)
    )
    summaries = final.new_empty(slots * channels * (states + 1)) if slots > problem.sequences else None
    unit = 16 if length % 16 == 0 and u.stride(2) == 1 else 1
    for out, kept in [(None, None)] * (summaries is not None) + [(y, checkpoints)]:
        gpu.launch(
            serial.serial_kernel,
            (slots * blocks,),
            *(u, delta, z, out, A, B, C, D, bias, h0, final, kept, summaries, problem.offsets),
            *(*_strides(u, delta, z, y, A, B, C), _stride(D), _stride(bias), *_strides(h0)),
            *(problem.sequences, length // unit, spans, channels, groups),
            SOFTPLUS=_lowered(numbers.softplus, problem.dtype) if problem.softplus else None,
            REVERSE=problem.reverse,
            STATES=states,
            UNIT=unit,
            SPAN=problem.span,
            CHANNELS=block,
            WIDTH=width,
            STEPS=steps,
            RUN=run,
            STAGES=stages,
            num_warps=warps,
            maxnreg=regs,
        )


def forward(problem: Problem, h0: Tensor | None, y: Tensor, final: Tensor, checkpoints: Tensor | None) -> None:
    if SERIAL:
        return _serial(problem, h0, y, final, checkpoints)
    u, delta, A, B, _, D, z, bias = problem[:8]
    (_, channels, length), groups, tiles = u.shape, B.shape[1], _tiles(problem, False)
    staged, constants = _stage(problem, tiles, None)
    gpu.launch(
        kernels.forward_kernel,
        (problem.sequences * groups * ceil_div(channels // groups, tiles.rows * tiles.warps),),
        *(u, delta, z, y, A, staged, D, bias, h0, final, checkpoints, problem.offsets),
        *(*_strides(u, delta, z, y, A), _stride(D), _stride(bias), *_strides(h0)),
        *(problem.sequences, length // constants["UNIT"], channels, groups),
        **constants,
    )


def backward(problem: Problem, checkpoints: Tensor, dy: Tensor, dfinal: Tensor | None, grads: Gradients) -> None:
    u, delta, A, B, _, D, z, bias = problem[:8]
    (_, channels, length), (_, groups, states, _), tiles = u.shape, B.shape, _tiles(problem, True)
    blocks = ceil_div(channels // groups, tiles.rows * tiles.warps)
    rows = problem.slots * groups * states
    # Every block of channels adds to dB and dC. A copy for each makes the sums repeatable, at a cost in memory.
    shared = not torch.are_deterministic_algorithms_enabled()
    copies = 1 if shared else blocks
    sums = None if grads.B is None and grads.C is None else checkpoints.new_empty(copies * rows * 2 * problem.span)
    staged, constants = _stage(problem, tiles, sums if shared else None)
    gpu.launch(
        kernels.backward_kernel,
        (problem.sequences * groups * blocks,),
        *(u, delta, z, dy, grads.u, grads.delta, grads.z, A, staged, D, bias, checkpoints, dfinal),
        *(grads.h0, grads.A, grads.D, grads.bias, sums, problem.offsets),
        *_strides(u, delta, z, dy, grads.u, grads.delta, grads.z, A),
        *(_stride(D), _stride(bias), *_strides(dfinal)),
        *(problem.sequences, length // constants["UNIT"], channels, groups, 0 if shared else 2 * rows),
        SLOPE=_lowered(numbers.softplus_slope, problem.dtype) if problem.softplus else None,
        SHARED=shared,
        **constants,
    )
    if sums is not None:
        gpu.launch(
            projections.collect_kernel,
            (rows,),
            *(sums, grads.B, grads.C, problem.offsets, problem.sequences, length, groups, copies),
            STATES=states,
            STEPS=problem.span // 32,
            num_warps=2,
        )
