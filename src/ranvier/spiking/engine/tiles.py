"""Triton helpers that move (time, neuron) tiles between memory and one register block a step.

Elements lie side by side in aligned runs of RUN: along time if TIME_LAST, else along neurons. Triton itself sees
only multiples of 16, so the runs that the host found are passed to it as hints.
"""

import triton
import triton.language as tl


@triton.jit
def offsets(layout, neuron):
    """`layout` is (time stride, stride, size, stride, size, ..., stride), innermost axis first."""
    total = tl.zeros_like(neuron)
    for axis in tl.static_range(1, len(layout) - 1, 2):
        total += neuron % layout[axis + 1] * layout[axis]
        neuron = neuron // layout[axis + 1]
    return total + neuron * layout[len(layout) - 1]


@triton.jit
def load_values(values, layouts, neuron, inside, zero):
    """One block for each of `values`: a tensor with no time axis, or a float, whose layout is empty."""
    blocks = ()
    for i in tl.static_range(len(values)):
        if len(layouts[i]) == 0:
            blocks += (zero + values[i],)
        else:
            blocks += (tl.load(values[i] + offsets(layouts[i], neuron), inside).to(zero.dtype),)
    return blocks


@triton.jit
def seek(layouts, neuron):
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
def load_steps(tensors, origins, layouts, t, end, inside, zero, RUN: tl.constexpr, TIME_LAST: tl.constexpr):
    """For each step in `t`, a tuple with a block of each sequence. Steps from `end` on are undefined."""
    columns = ()
    for i in tl.static_range(len(tensors)):
        offset, mask = _tile(origins[i], layouts[i][0], t, end, inside, RUN, TIME_LAST)
        columns += (_unstack(tl.load(tensors[i] + offset, mask)),)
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
        tl.store(tensors[i] + offset, _stack(columns), mask)


@triton.constexpr_function
def _log2(size):
    return size.bit_length() - 1


@triton.jit
def _unstack(tile):
    """The columns of `tile`. After each halving, part j holds the columns that leave remainder j."""
    parts = (tile,)
    for level in tl.static_range(1, _log2(tile.shape[1]) + 1):
        evens, odds = (), ()
        for j in tl.static_range(len(parts)):
            even, odd = tl.split(tl.reshape(parts[j], (tile.shape[0], tile.shape[1] >> level, 2)))
            evens += (even,)
            odds += (odd,)
        parts = evens + odds
    columns = ()
    for j in tl.static_range(len(parts)):
        columns += (tl.reshape(parts[j], (tile.shape[0],)),)
    return columns


@triton.jit
def _stack(columns):
    parts = columns
    for level in tl.static_range(1, _log2(len(columns)) + 1):
        joined = ()
        for j in tl.static_range(len(parts) // 2):
            joined += (tl.reshape(tl.join(parts[j], parts[j + len(parts) // 2]), (columns[0].shape[0], 1 << level)),)
        parts = joined
    return parts[0]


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
