"""Triton helpers that move (time, neuron) tiles between memory and one register block a step."""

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
def seek(tensors, layouts, neuron, VECTOR: tl.constexpr):
    """Pointers to each neuron's first step. The hint stops Triton from spreading time over threads."""
    pointers = ()
    for i in tl.static_range(len(tensors)):
        pointer = tensors[i] + offsets(layouts[i], neuron)
        pointers += (pointer,)
    return pointers


@triton.jit
def load_steps(pointers, layouts, t, mask, zero):
    """For each step in `t`, a tuple with a block of each sequence."""
    columns = ()
    for i in tl.static_range(len(pointers)):
        tile = tl.load(pointers[i][None, :] + (t * layouts[i][0])[:, None], mask)
        columns += (_unstack(tl.trans(tile).to(zero.dtype)),)
    steps = ()
    for k in tl.static_range(t.shape[0]):
        step = ()
        for i in tl.static_range(len(pointers)):
            step += (columns[i][k],)
        steps += (step,)
    return steps


@triton.jit
def store_steps(pointers, layout, t, mask, steps):
    for i in tl.static_range(len(pointers)):
        columns = ()
        for k in tl.static_range(len(steps)):
            columns += (steps[k][i],)
        tl.store(pointers[i][None, :] + (t * layout[0])[:, None], tl.trans(_stack(columns)), mask)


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
