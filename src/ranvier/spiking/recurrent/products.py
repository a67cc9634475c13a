"""Matrix products on the CPU, for a left side that is dense or mostly zero."""

import torch
from torch import Tensor

from ranvier.runtime import control, cpu
from ranvier.runtime.maths import staged, xp
from ranvier.runtime.strides import ceil_div

ROWS, VECTORS = 4, 4
PANEL = VECTORS * cpu.LANES
#: Above this share of spikes, a dense product is quicker than one over the listed spikes.
DENSE_ABOVE = 0.35
_BLOCK, _MOST_SOURCES = 128, 256


def _zeros(count):
    return [control.Cell(xp.full(0.0)) for _ in range(count)]


def _add_row(sums, factor, row):
    for total, vector in zip(sums, row, strict=True):
        total.value = xp.fma(factor, vector, total.value)


def _panel_row(panel, k):
    return [xp.load(panel + (k * PANEL + j * xp.LANES)) for j in range(VECTORS)]


def multiply(left, width, neurons, panel, products):
    """ROWS rows, `width` apart, times a panel."""
    sums = _zeros(ROWS * VECTORS)
    for k in control.loop(0, neurons):
        row = _panel_row(panel, k)
        for i in range(ROWS):
            _add_row(sums[i * VECTORS : (i + 1) * VECTORS], left[i * width + k], row)
    for index, total in enumerate(sums):
        xp.store(products + index * xp.LANES, total.value)


def list_nonzero(values, count, listing):
    """Write how many of `values` are not zero, and then their positions."""
    found = control.Cell(0)
    for position in control.loop(0, count):
        listing[found.value + 1] = position
        found.value += xp.where(values[position] != 0.0, 1, 0)
    listing[0] = found.value
    return found.value


def multiply_listed(values, stride, listing, panel):
    """The listed `values` times a panel, as vectors."""
    sums = _zeros(VECTORS)
    for entry in control.loop(0, listing[0]):
        position = listing[entry + 1]
        _add_row(sums, values[position * stride], _panel_row(panel, position))
    return [total.value for total in sums]


@staged
def _transposed_kernel(task, spikes, grads, out, rows, neurons, share, copy, lists):
    first = task * share
    own = xp.minimum(share, neurons - first)
    for top in control.loop(0, rows, _BLOCK):
        height, block = xp.minimum(rows - top, _BLOCK), spikes + (top * neurons + first)
        for source in control.loop(0, own):
            lists[source * (_BLOCK + 2)] = 0
        for row in control.loop(0, height):
            for source in control.loop(0, own):
                listing = lists + source * (_BLOCK + 2)
                found = listing[0]
                listing[found + 1] = row
                listing[0] = found + xp.where(block[row * neurons + source] != 0.0, 1, 0)
        for start in control.loop(0, neurons, PANEL):
            columns = [start + j * xp.LANES for j in range(VECTORS)]
            # The copy is dense, so it stays in the first-level cache whatever the rows' stride.
            for row in control.loop(0, height):
                for j, column in enumerate(columns):
                    part = xp.load(grads + ((top + row) * neurons + column), neurons - column)
                    xp.store(copy + (row * PANEL + j * xp.LANES), part)
            for source in control.loop(0, own):
                products = multiply_listed(block + source, neurons, lists + source * (_BLOCK + 2), copy)
                for column, product in zip(columns, products, strict=True):
                    total = out + ((first + source) * neurons + column)
                    xp.store(total, xp.load(total, neurons - column) + product, neurons - column)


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
        cpu.Scratch(_BLOCK * PANEL, out.dtype),
        cpu.Scratch(share * (_BLOCK + 2), torch.int32),
        dtype=out.dtype,
        parallel=spikes.numel() >= cpu.PARALLEL_WORK,
    )
    out.copy_(transposed.T)
