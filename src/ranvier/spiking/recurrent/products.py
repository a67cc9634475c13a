"""Matrix products on the CPU, for a left side that is dense or mostly zero."""

import torch
from torch import Tensor

from ranvier.runtime import cpu
from ranvier.runtime.maths import staged, xp
from ranvier.runtime.strides import ceil_div

ROWS, VECTORS = 4, 4
PANEL = VECTORS * cpu.LANES
#: Above this share of spikes, a dense product is quicker than one over the listed spikes.
DENSE_ABOVE = 0.35
_BLOCK, _MOST_SOURCES = 128, 256


@staged
def _zero_row():
    return [xp.full(0.0) for _ in range(VECTORS)]


@staged
def _zeros():
    return _zero_row() * ROWS


@staged
def _add_outer_product(sums, left, width, weights):
    right = [xp.load(weights + j * xp.LANES) for j in range(VECTORS)]
    return [xp.fma(left[i * width], right[j], sums[i * VECTORS + j]) for i in range(ROWS) for j in range(VECTORS)]


@staged
def _spill(sums, products):
    for index, vector in enumerate(sums):
        xp.store(products + index * xp.LANES, vector)


def multiply(left, width, neurons, panel, products):
    """ROWS rows, `width` apart, times a panel."""
    sums = _zeros()
    for k in range(neurons):
        sums = _add_outer_product(sums, left + k, width, panel + k * PANEL)
    _spill(sums, products)


def list_nonzero(values, count, listing):
    """Write how many of `values` are not zero, and then their positions."""
    found = 0
    for position in range(count):
        listing[found + 1] = position
        found += values[position] != 0
    listing[0] = found
    return found


@staged
def _add_row(sums, factor, row):
    return [xp.fma(factor, xp.load(row + j * xp.LANES), sums[j]) for j in range(VECTORS)]


def multiply_listed(values, stride, listing, panel, products):
    """The listed `values` times a panel."""
    sums = _zero_row()
    for entry in range(listing[0]):
        position = listing[entry + 1]
        sums = _add_row(sums, values[position * stride], panel + position * PANEL)
    _spill(sums, products)


def _transposed_kernel(task, spikes, grads, out, rows, neurons, share, products, copy, lists):
    first = task * share
    own = min(share, neurons - first)
    for top in range(0, rows, _BLOCK):
        height, block = min(_BLOCK, rows - top), spikes + (top * neurons + first)
        for source in range(own):
            lists[source * (_BLOCK + 2)] = 0
        for row in range(height):
            for source in range(own):
                listing = lists + source * (_BLOCK + 2)
                found = listing[0]
                listing[found + 1] = row
                listing[0] = found + (block[row * neurons + source] != 0)
        for start in range(0, neurons, PANEL):
            # The copy is dense, so it stays in the first-level cache whatever the rows' stride.
            for row in range(height):
                for lane in range(0, PANEL, xp.LANES):
                    part = xp.load(grads + ((top + row) * neurons + start + lane), neurons - start - lane)
                    xp.store(copy + (row * PANEL + lane), part)
            for source in range(own):
                multiply_listed(block + source, neurons, lists + source * (_BLOCK + 2), copy, products)
                for column in range(start, min(start + PANEL, neurons), xp.LANES):
                    total, count = out + ((first + source) * neurons + column), neurons - column
                    xp.store(total, xp.load(total, count) + xp.load(products + (column - start)), count)


def weight_product(grads: Tensor, spikes: Tensor, out: Tensor) -> None:
    """out = grads.T @ spikes, for two dense matrices of one shape."""
    rows, neurons = spikes.shape
    sample = spikes[:: rows // 251 + 1]
    if sample.count_nonzero() >= DENSE_ABOVE * sample.numel():
        torch.mm(grads.T, spikes.to(out.dtype), out=out)
        return
    threads = cpu.thread_count()
    share = max(cpu.LANES, ceil_div(neurons, threads * ceil_div(neurons, threads * _MOST_SOURCES)))
    transposed = torch.zeros_like(out)
    cpu.launch(
        _transposed_kernel,
        ceil_div(neurons, share),
        *(spikes, grads, transposed, rows, neurons, share),
        *(cpu.Scratch(PANEL, out.dtype), cpu.Scratch(_BLOCK * PANEL, out.dtype)),
        cpu.Scratch(share * (_BLOCK + 2), torch.int32),
        dtype=out.dtype,
        parallel=spikes.numel() >= cpu.PARALLEL_WORK,
    )
    out.copy_(transposed.T)
