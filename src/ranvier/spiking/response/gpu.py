"""Filtering along time on the GPU.

A thread keeps the sums of one chunk of steps in registers, and reads each earlier chunk once to add to all of them.
"""

# mypy: disable-error-code="assignment"
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ranvier.runtime import gpu
from ranvier.runtime.strides import ceil_div
from ranvier.spiking.engine.gpu import describe_layouts, exact_floats
from ranvier.spiking.engine.space import Space
from ranvier.spiking.engine.tiles import load_values, offsets, repeat, select

_CHUNK, _WARPS = 16, 2


@triton.jit
def _walks(tensors, layouts, neuron, steps, REVERSE: tl.constexpr, GROUP: tl.constexpr):
    """For each tensor, pointers to the first step visited and the stride to the next. `GROUP` is as in `tiles`."""
    walks = ()
    for i in tl.static_range(len(tensors)):
        pointers, stride = tensors[i] + offsets(layouts[i], neuron), tl.cast(layouts[i][0], neuron.dtype)
        if REVERSE:
            walks += ((pointers + (steps - 1) * stride, -stride),)
        else:
            walks += ((pointers, stride),)
    return walks


@triton.jit
def _load_chunk(walk, first, steps, inside, zero, CHUNK: tl.constexpr):
    blocks = ()
    for k in tl.static_range(CHUNK):
        blocks += (tl.load(walk[0] + (first + k) * walk[1], inside & (first + k < steps), 0.0).to(zero.dtype),)
    return blocks


@triton.jit
def _load_chunks(walks, first, steps, inside, zero, CHUNK: tl.constexpr):
    chunks = ()
    for i in tl.static_range(len(walks)):
        chunks += (_load_chunk(walks[i], first, steps, inside, zero, CHUNK),)
    return chunks


@triton.jit
def _at_step(chunks, k: tl.constexpr):
    blocks = ()
    for i in tl.static_range(len(chunks)):
        blocks += (chunks[i][k],)
    return blocks


@triton.jit
def _load_taps(taps, COUNT: tl.constexpr):
    window = ()
    for k in tl.static_range(COUNT):
        window += (tl.load(taps + k),)
    return window


@triton.jit
def _weighted(total, blocks, window, LAG: tl.constexpr):
    """Adds each block times its tap, where the first block lies `LAG` taps back."""
    for j in tl.static_range(len(blocks)):
        total = tl.fma(blocks[j], window[LAG - j], total)
    return total


@triton.jit(do_not_specialize=["steps", "history", "span"])
def _convolve_kernel(
    inputs, grads, parameters, taps, outputs, sums,
    input_layouts, grad_layouts, parameter_layouts, output_layouts, steps, neurons, history, span,
    MODE: tl.constexpr, STEP: tl.constexpr, REVERSE: tl.constexpr, INDEX: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    neuron = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    inside = neuron < neurons
    zero = tl.zeros((BLOCK,), taps.dtype.element_ty)
    xs, ys = (
        _walks(inputs, input_layouts, neuron, steps, REVERSE, "inputs"),
        _walks(outputs, output_layouts, neuron, steps, REVERSE, "outputs"),
    )
    dys = _walks(grads, grad_layouts, neuron, steps, REVERSE, "grads")
    past = xs[0] if MODE == "filter" else ys[0]
    values = load_values(parameters, parameter_layouts, neuron, inside, zero, "parameters")
    totals = repeat(zero, len(sums))
    near = _load_taps(taps, CHUNK)
    start = tl.program_id(1).to(INDEX) * span
    for first in range(start, tl.minimum(start + span, steps), CHUNK):
        x, dy = (
            _load_chunks(xs, first, steps, inside, zero, CHUNK),
            _load_chunks(dys, first, steps, inside, zero, CHUNK),
        )
        pending = repeat(zero, CHUNK)
        for back in range(CHUNK, tl.minimum(first, history) + 1, CHUNK):
            earlier = _load_chunk(past, first - back, steps, inside, zero, CHUNK)
            window = _load_taps(taps + back - (CHUNK - 1), 2 * CHUNK - 1)
            added = ()
            for k in tl.static_range(CHUNK):
                added += (_weighted(pending[k], earlier, window, CHUNK - 1 + k),)
            pending = added
        recent = ()
        for k in tl.static_range(CHUNK):
            total, now = _weighted(pending[k], recent, near, k), _at_step(x, k)
            if MODE == "filter":
                results = (tl.fma(now[0], near[0], total),)
            elif MODE == "forward":
                results = STEP((now[0] + total,) + now[1:], (), values, zero)[0]
            else:
                incoming = _at_step(dy, k)
                results, _, terms = STEP(now, (), values, (incoming[0] + total,) + incoming[1:], (), zero)
                summed = ()
                for i in tl.static_range(len(sums)):
                    summed += (totals[i] + terms[i],)
                totals = select(first + k < steps, summed, totals)
            recent += (now[0] if MODE == "filter" else results[0],)
            for i in tl.static_range(len(ys)):
                tl.store(ys[i][0] + (first + k) * ys[i][1], results[i], inside & (first + k < steps))
        if MODE != "filter":
            tl.debug_barrier()  # the next chunk reads these stores back
    for i in tl.static_range(len(sums)):
        tl.store(sums[i] + neuron, totals[i], inside)


@triton.jit(do_not_specialize=["steps", "span", "lag_chunks"])
def _correlate_kernel(
    sequences, partial, layouts, steps, neurons, span, lag_chunks,
    INDEX: tl.constexpr, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes a chunk of lags. Neighbours take the other lags of the same neurons, and so share their reads."""
    lag = tl.program_id(0) % lag_chunks * CHUNK
    neuron = (tl.program_id(0) // lag_chunks).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    inside = neuron < neurons
    zero = tl.zeros((BLOCK,), partial.dtype.element_ty)
    walks = _walks(sequences, layouts, neuron, steps, False, "sequences")
    start = tl.program_id(1).to(INDEX) * span
    older = _load_chunk(walks[1], start - CHUNK, steps, inside & (start > 0), zero, CHUNK)
    totals = repeat(zero, CHUNK)
    for first in range(start, tl.minimum(start + span, steps - lag), CHUNK):
        later = _load_chunk(walks[0], first + lag, steps, inside, zero, CHUNK)
        newer = _load_chunk(walks[1], first, steps, inside, zero, CHUNK)
        window, added = older + newer, ()
        for d in tl.static_range(CHUNK):
            total = totals[d]
            for k in tl.static_range(CHUNK):
                total = tl.fma(later[k], window[CHUNK + k - d], total)
            added += (total,)
        older, totals = newer, added
    row = partial + (tl.program_id(1).to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * CHUNK
    for d in tl.static_range(CHUNK):
        tl.store(row + d, tl.sum(totals[d]))


def _span(space: Space, programs: int, card: gpu.Card) -> int:
    """The steps that one program takes where time can be split: few enough to fill the card."""
    parts = ceil_div(32 * card.processors, max(programs, 1))
    return _CHUNK * max(2, ceil_div(space.steps, parts * _CHUNK))


def convolve(
    mode: str,
    step: Any,
    space: Space,
    taps: Tensor,
    length: int,
    reverse: bool,
    inputs: tuple[Tensor, ...],
    grads: tuple[Tensor, ...],
    values: tuple[Tensor | float, ...],
    outputs: tuple[Tensor, ...],
    sums: tuple[Tensor, ...],
) -> None:
    values = exact_floats(values, taps, taps.dtype)
    layouts, index = describe_layouts(space, (inputs, grads, values, outputs))
    block = 32 * _WARPS * (2 if mode == "filter" else 1)
    programs = ceil_div(space.neurons, block)
    span = _span(space, programs, gpu.card(taps)) if mode == "filter" else max(space.steps, 1)
    gpu.launch(
        _convolve_kernel,
        (programs, max(ceil_div(space.steps, span), 1)),
        *(inputs, grads, values, taps, outputs, sums, *layouts, space.steps, space.neurons),
        *(ceil_div(length - 1, _CHUNK) * _CHUNK, span),
        MODE=mode,
        STEP=step and gpu.lower(step, DIVIDE=gpu.divide),
        REVERSE=reverse,
        INDEX=index,
        CHUNK=_CHUNK,
        BLOCK=block,
        num_warps=_WARPS,
    )


def correlate(space: Space, later: Tensor, earlier: Tensor, length: int, dtype: torch.dtype) -> Tensor:
    """Rows of partial sums, each with a column for every lag."""
    (layouts,), index = describe_layouts(space, ((later, earlier),))
    block, lag_chunks = 64, ceil_div(length, _CHUNK)
    blocks = ceil_div(space.neurons, block)
    span = _span(space, blocks * lag_chunks, gpu.card(later))
    grid = (blocks * lag_chunks, ceil_div(space.steps, span))
    partial = later.new_empty(blocks * grid[1], lag_chunks * _CHUNK, dtype=dtype)
    gpu.launch(
        _correlate_kernel,
        grid,
        *((later, earlier), partial, layouts, space.steps, space.neurons, span, lag_chunks),
        INDEX=index,
        CHUNK=_CHUNK,
        BLOCK=block,
        num_warps=1,
    )
    return partial
