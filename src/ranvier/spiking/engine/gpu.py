"""The time loop on the GPU.

A program owns a block of neurons, whose state stays in registers. It takes time a chunk at once: one tile is read,
its steps are unrolled, one tile is written. Backward replays a chunk from its checkpoint and then walks it back.
"""

# mypy: disable-error-code="assignment"
import math
import operator
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ranvier.runtime import gpu
from ranvier.runtime.strides import ceil_div, merge_axes
from ranvier.spiking.engine.space import MANY_NEURONS, Space, checkpoint_interval
from ranvier.spiking.engine.tiles import below, load_steps, load_values, offsets, repeat, seek, select, store_steps


@triton.jit
def _end_of_time(lengths, layout, neuron, inside, steps):
    if lengths is None:
        return steps
    else:
        return tl.maximum(tl.minimum(tl.load(lengths + offsets(layout, neuron), inside), steps), 0).to(steps.dtype)


@triton.jit(do_not_specialize=["steps"])
def _forward_kernel(
    inputs, initial, parameters, lengths, outputs, finals, checkpoints,
    layouts, steps, neurons,
    STEP: tl.constexpr, DTYPE: tl.constexpr, INDEX: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr,
    RUN: tl.constexpr, WRITE_RUN: tl.constexpr, TIME_LAST: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    input_layouts, initial_layouts, parameter_layouts, length_layouts, output_layouts = layouts
    neuron = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    inside = below(neuron, neurons, 1 if TIME_LAST else RUN)
    zero = tl.zeros((BLOCK,), DTYPE)
    xs, ys = seek(input_layouts, neuron, "input"), seek(output_layouts, neuron, "output")
    state = load_values(initial, initial_layouts, neuron, inside, zero, "initial")
    values = load_values(parameters, parameter_layouts, neuron, inside, zero, "parameter")
    end = _end_of_time(lengths, length_layouts[0], neuron, inside, steps)
    final = state
    for first in tl.range(0, steps.to(INDEX), CHUNK, num_stages=STAGES):
        t = first + tl.arange(0, CHUNK).to(INDEX)
        x = load_steps(inputs, xs, input_layouts, t, steps, inside, zero, RUN, TIME_LAST, "input")
        if checkpoints is not None:
            for i in tl.static_range(len(state)):
                row = ((first // CHUNK - 1) * len(state) + i) * neurons
                tl.store(checkpoints + row + neuron, state[i], inside & (first > 0))
        y = ()
        for k in tl.static_range(CHUNK):
            # The state runs on past the end, which keeps the test for it off the serial path.
            results, state = STEP(x[k], state, values, zero)
            final = select(first + k < end, state, final)
            if lengths is not None:
                results = select(first + k < end, results, repeat(zero, len(results)))
            y += (results,)
        store_steps(outputs, ys, output_layouts, t, steps, inside, y, WRITE_RUN, TIME_LAST)
    for i in tl.static_range(len(finals)):
        tl.store(finals[i] + neuron, final[i], inside)


@triton.jit(do_not_specialize=["steps"])
def _backward_kernel(
    inputs, initial, parameters, lengths, checkpoints, output_grads, final_grads, input_grads, state_grads, partial,
    layouts, steps, neurons, span,
    STEP: tl.constexpr, STEP_BACK: tl.constexpr, DTYPE: tl.constexpr, INDEX: tl.constexpr, FOLDED: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK: tl.constexpr,
    RUN: tl.constexpr, WRITE_RUN: tl.constexpr, TIME_LAST: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    input_layouts, initial_layouts, parameter_layouts, length_layouts, output_layouts = layouts[:5]
    final_layouts, dense_layouts = layouts[5:]
    column = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    zero = tl.zeros((BLOCK,), DTYPE)
    sums = repeat(zero, len(partial))
    chunks = tl.cdiv(steps.to(INDEX), CHUNK)
    # Neurons `span` apart share their parameters, so one program adds up the gradients of them all.
    for fold in tl.range(0, tl.cdiv(neurons, span) if FOLDED else 1, num_stages=1):
        neuron = column + fold * span
        inside = below(neuron, tl.minimum(neurons, (fold + 1) * span), 1 if TIME_LAST else RUN)
        xs, dys = seek(input_layouts, neuron, "input"), seek(output_layouts, neuron, "output")
        dxs = seek(dense_layouts, neuron, "dense")
        start = load_values(initial, initial_layouts, neuron, inside, zero, "initial")
        values = load_values(parameters, parameter_layouts, neuron, inside, zero, "parameter")
        carried = load_values(final_grads, final_layouts, neuron, inside, zero, "final")
        end = _end_of_time(lengths, length_layouts[0], neuron, inside, steps)
        for done in tl.range(0, chunks, num_stages=STAGES):
            chunk = chunks - 1 - done
            t = chunk * CHUNK + tl.arange(0, CHUNK)
            x = load_steps(inputs, xs, input_layouts, t, steps, inside, zero, RUN, TIME_LAST, "input")
            dy = load_steps(output_grads, dys, output_layouts, t, steps, inside, zero, RUN, TIME_LAST, "output")
            kept = ()
            for i in tl.static_range(len(start)):
                kept += (
                    tl.load(checkpoints + ((chunk - 1) * len(start) + i) * neurons + neuron, inside & (chunk > 0)),
                )
            states = (select(chunk > 0, kept, start),)
            for k in tl.static_range(CHUNK - 1):
                states += (STEP(x[k], states[k], values, zero)[1],)
            dx = ()
            for k in tl.static_range(CHUNK - 1, -1, -1):
                active = chunk * CHUNK + k < end
                grads, earlier, terms = STEP_BACK(x[k], states[k], values, dy[k], carried, zero)
                carried = select(active, earlier, carried)
                if lengths is not None:
                    grads = select(active, grads, repeat(zero, len(grads)))
                dx = (grads,) + dx
                added = ()
                for i in tl.static_range(len(sums)):
                    added += (sums[i] + terms[i],)
                sums = select(active & inside if FOLDED else active, added, sums)
            store_steps(input_grads, dxs, dense_layouts, t, steps, inside, dx, WRITE_RUN, TIME_LAST)
        for i in tl.static_range(len(start)):
            if state_grads[i] is not None:
                tl.store(state_grads[i] + neuron, carried[i], inside)
    for i in tl.static_range(len(partial)):
        tl.store(partial[i] + column, sums[i], column < span)


_STAGING_BYTES = 56 << 10


class Tiles(NamedTuple):
    chunk: int
    neurons_a_thread: int
    warps: int
    stages: int


def _tiles(space: Space, tensor_parameters: bool) -> Tiles:
    chunk = checkpoint_interval(space)
    if space.time_last:
        return Tiles(chunk, 1, 1 if chunk > 8 else 2, 3 if 4 < chunk < 32 else 1)
    wide = 2 if space.long_step or space.neurons % 4 else 4
    if space.steps <= chunk <= 8 and space.neurons >= MANY_NEURONS:
        return Tiles(chunk, 2 if tensor_parameters else wide, 16 // chunk, 1)
    # Few neurons cannot hide the memory's latency among themselves: spread them thin, and read further ahead.
    return Tiles(chunk, wide, 1, 2) if space.neurons >= 4 * MANY_NEURONS else Tiles(chunk, 1, 1, 4)


@lru_cache(maxsize=1024)
def layout_of(space: Space, shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    """A tensor's layout, as `tiles.offsets` reads it."""
    time_stride, neuron_strides = space.strides(shape, strides)
    sizes, (merged,) = merge_axes(space.sizes, [neuron_strides])
    pairs = [number for pair in zip(merged[::-1], sizes[::-1], strict=True) for number in pair]
    return time_stride, *pairs[:-1]


def describe_layouts(space: Space, groups: tuple[tuple[Any, ...], ...]) -> tuple[list[Any], Any]:
    """The layouts of each group's members, and the integer type that reaches all their elements."""
    layouts = [
        tuple([layout_of(space, x.shape, x.stride()) if isinstance(x, Tensor) else () for x in group])
        for group in groups
    ]
    reach = max(
        [x.untyped_storage().nbytes() // x.itemsize for group in groups for x in group if isinstance(x, Tensor)]
    )
    return layouts, tl.int32 if max(reach, space.steps * space.neurons) < 1 << 30 else tl.int64


def _aligned_run(space: Space, layout: tuple[int, ...], time_last: bool) -> int:
    """The length of the aligned runs in which a sequence's elements lie side by side."""
    time_stride, stride, *outer = layout
    if time_last:
        return math.gcd(space.steps, stride, *outer[1::2]) if time_stride == 1 else 1
    return math.gcd(space.neurons, time_stride, *outer) if stride == 1 else 1


def _geometry(*groups: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([tuple([(x.shape, x.stride()) if isinstance(x, Tensor) else None for x in group]) for group in groups])


def _fixed_arguments(space: Space, geometry: tuple[Any, ...], itemsize: int, dtype: torch.dtype) -> dict[str, Any]:
    layouts = tuple(tuple(layout_of(space, *own) if own else () for own in group) for group in geometry)
    tensors = [own for group in geometry for own in group if own]
    reach = max(space.steps * space.neurons, *(sum(map(operator.mul, *own)) for own in tensors))
    time_last = space.time_last
    runs = [
        _aligned_run(space, layout_of(space, *own), time_last) for own in tensors if len(own[0]) == len(space.shape)
    ]
    tiles = _tiles(space, any(geometry[2]))
    run = math.gcd(16 // itemsize, *runs)
    # An access wider than what a thread holds makes Triton exchange values between threads at every step,
    # except for a staged read by threads that hold one neuron each.
    own_run = math.gcd(run, tiles.chunk if time_last else tiles.neurons_a_thread)
    stage_bytes = len(runs) * tiles.chunk * 32 * tiles.warps * tiles.neurons_a_thread * itemsize
    return {
        "layouts": layouts,
        "steps": space.steps,
        "neurons": space.neurons,
        "DTYPE": gpu.DTYPES[dtype],
        "INDEX": tl.int32 if reach < 1 << 30 else tl.int64,
        "CHUNK": tiles.chunk,
        "BLOCK": 32 * tiles.warps * tiles.neurons_a_thread,
        "RUN": run if tiles.stages > 1 and tiles.neurons_a_thread == 1 else own_run,
        "WRITE_RUN": own_run,
        "TIME_LAST": time_last,
        "STAGES": min(tiles.stages, 1 + _STAGING_BYTES // stage_bytes),
        "num_warps": tiles.warps,
        # Unfused arithmetic lets backward recompute the very spikes that forward gave.
        "enable_fp_fusion": False,
    }


@lru_cache(maxsize=1024)
def _forward_launch(step: Any, space: Space, *description: Any) -> gpu.Launch:
    fixed = _fixed_arguments(space, *description)
    grid = (ceil_div(space.neurons, fixed["BLOCK"]),)
    return gpu.Launch(_forward_kernel, grid, STEP=gpu.lower(step, DIVIDE=gpu.divide), **fixed)


@lru_cache(maxsize=1024)
def _backward_launch(step: Any, step_back: Any, span: int, space: Space, *description: Any) -> gpu.Launch:
    fixed = _fixed_arguments(space, *description) | {"span": span, "FOLDED": span < space.neurons}
    steps = {"STEP": gpu.lower(step, DIVIDE=gpu.divide), "STEP_BACK": gpu.lower(step_back, DIVIDE=gpu.divide)}
    return gpu.Launch(_backward_kernel, (ceil_div(span, fixed["BLOCK"]),), **steps, **fixed)


def exact_floats(values: tuple[Any, ...], like: Tensor, dtype: torch.dtype) -> tuple[Any, ...]:
    """Triton passes a float as float32, so in float64 floats travel as tensors."""
    if dtype != torch.float64:
        return values
    return tuple(value if isinstance(value, Tensor) else like.new_full((), value, dtype=dtype) for value in values)


def forward(
    step: Any,
    space: Space,
    dtype: torch.dtype,
    inputs: tuple[Tensor, ...],
    values: tuple[Tensor | float, ...],
    states: int,
    lengths: Tensor | None,
    outputs: tuple[Tensor, ...],
    finals: tuple[Tensor, ...],
    checkpoints: Tensor | None,
) -> None:
    values = exact_floats(values, inputs[0], dtype)
    initial, parameters = values[:states], values[states:]
    geometry = _geometry(inputs, initial, parameters, (lengths,), outputs)
    launch = _forward_launch(step, space, geometry, inputs[0].element_size(), dtype)
    launch(inputs, initial, parameters, lengths, outputs, finals, checkpoints)


def _span(space: Space, shared: int, card: gpu.Card) -> int:
    """How many neurons get a partial sum of their own: whole rows, and enough of them to fill the card."""
    width = math.prod(space.sizes[shared:])
    unit = math.lcm(width, 16)
    wanted = max(space.neurons // 16, 8192 * card.processors)
    return min(space.neurons, ceil_div(wanted, unit) * unit) if width else 0


def backward(
    step: Any,
    step_back: Any,
    space: Space,
    inputs: tuple[Tensor, ...],
    values: tuple[Tensor | float, ...],
    lengths: Tensor | None,
    checkpoints: Tensor,
    output_grads: tuple[Tensor, ...],
    final_grads: tuple[Tensor | float, ...],
    input_grads: tuple[Tensor, ...],
    state_grads: tuple[Tensor | None, ...],
    wanted: int,
    shared: int,
) -> list[Tensor]:
    """Fill the gradients given, and return partial sums for each of the `wanted` parameters.

    The parameters are constant along the first `shared` axes of the space.
    """
    x, dtype = inputs[0], checkpoints.dtype
    values = exact_floats(values, x, dtype)
    initial, parameters = values[: len(state_grads)], values[len(state_grads) :]
    span = _span(space, shared, gpu.card(x)) if wanted else space.neurons
    partial = [checkpoints.new_empty(span) for _ in range(wanted)]
    geometry = _geometry(inputs, initial, parameters, (lengths,), output_grads, final_grads, input_grads)
    launch = _backward_launch(step, step_back, span, space, geometry, x.element_size(), dtype)
    grads = (output_grads, final_grads, input_grads, state_grads, tuple(partial))
    launch(inputs, initial, parameters, lengths, checkpoints, *grads)
    return partial
