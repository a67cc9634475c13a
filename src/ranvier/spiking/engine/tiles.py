"""Triton helpers that move (time, neuron) tiles between memory and one register block a step.

Elements lie side by side in aligned runs of RUN: along time if TIME_LAST, else along neurons. Triton itself sees
only multiples of 16, so the runs that the host found are passed to it as hints.

Triton gives one body to calls of a helper whose nested tuples flatten alike, even if they are split differently.
Helpers that take several layouts therefore take a `GROUP` name, which differs between the calls in one kernel.
"""

# mypy: disable-error-code="assignment"
import triton
import triton.language as tl

from ranvier.runtime.tiles import offsets_of, stack, unstack


@triton.jit
def offsets(layout, neuron):
    """`layout` is (time stride, stride, size, stride, size, ..., stride), innermost axis first."""
    return offsets_of(layout[1:], neuron)


@triton.jit
def load_values(values, layouts, neuron, inside, zero, GROUP: tl.constexpr):
    """One block for each of `values`: a tensor with no time axis, or a float, whose layout is empty."""
    blocks = ()
    for i in tl.static_range(len(values)):
        if len(layouts[i]) == 0:
            blocks += (zero + values[i],)
        else:
            blocks += (tl.load(values[i] + offsets(layouts[i], neuron), inside).to(zero.dtype),)
    return blocks


@triton.jit
def seek(layouts, neuron, GROUP: tl.constexpr):
    """Each sequence's offsets of the neurons' first step."""
    origins = ()
    for i in tl.static_range(len(layouts)):
        origins += (offsets(layouts[i], neuron),)
    return origins


@triton.jit
def below(index, limit, RUN: tl.constexpr):
    return tl.max_constancy(index < limit, RUN)


@triton.jit
def _tile(origin, time_stride, t, end, inside, RUN: tl.constexpr, TIME_LAST: tl.constexpr):
    """The offsets and the mask of steps `t`."""
    offset = origin[:, None] + (t * time_stride)[None, :]
    if TIME_LAST:
        return tl.multiple_of(offset, (1, RUN)), inside[:, None] & below(t, end, RUN)[None, :]
    else:
        return tl.max_contiguous(tl.multiple_of(offset, (RUN, 1)), (RUN, 1)), inside[:, None] & (t < end)[None, :]


@triton.jit
def load_steps(
    tensors, origins, layouts, t, end, inside, zero, RUN: tl.constexpr, TIME_LAST: tl.constexpr, GROUP: tl.constexpr
):
    """For each step in `t`, a tuple with a block of each sequence. Steps from `end` on are undefined."""
    columns = ()
    for i in tl.static_range(len(tensors)):
        offset, mask = _tile(origins[i], layouts[i][0], t, end, inside, RUN, TIME_LAST)
        columns += (unstack(tl.load(tensors[i] + offset, mask)),)
    steps = ()
    for k in tl.static_range(t.shape[0]):
        step = ()
        for i in tl.static_range(len(tensors)):
            step += (columns[i][k].to(zero.dtype),)
        steps += (step,)
    return steps


@triton.jit
def store_steps(tensors, origins, layouts, t, end, inside, steps, RUN: tl.constexpr, TIME_LAST: tl.constexpr):
    """One store a sequence and not one a step, as compile time grows with the square of their number."""
    for i in tl.static_range(len(tensors)):
        columns = ()
        for k in tl.static_range(len(steps)):
            columns += (steps[k][i],)
        offset, mask = _tile(origins[i], layouts[i][0], t, end, inside, RUN, TIME_LAST)
        tl.store(tensors[i] + offset, stack(columns), mask)


@triton.jit
def select(condition, blocks, others):
    chosen = ()
    for i in tl.static_range(len(blocks)):
        chosen += (tl.where(condition, blocks[i], others[i]),)
    return chosen


@triton.jit
def repeat(block, COUNT: tl.constexpr):
    blocks = ()
    for _ in tl.static_range(COUNT):
        blocks += (block,)
    return blocks
