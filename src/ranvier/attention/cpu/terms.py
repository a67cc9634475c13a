"""The axis terms of a block of queries, and their gradients. All of this is staged.

The terms are a block with a row of zeros, and then a row for each key coordinate of each axis.
"""

import math

from ranvier.attention.cpu.blocks import BLOCK, accumulate, fill, matrix_of, multiply, padded, transposed, vectors
from ranvier.attention.cpu.records import GIVEN, OFFSET, RATIO, Axis
from ranvier.runtime import control
from ranvier.runtime.maths import xp


def _choose(number, options):
    """`options[number]`, for three like tuples of numbers and pointers and a number known only at run time."""

    def pick(first, second, third):
        if isinstance(first, tuple):
            return tuple(map(pick, first, second, third))
        return control.select(number == 0, first, control.select(number == 1, second, third))

    return pick(*options)


def _axes(problem, wanted):
    """A loop over the axes, which share one copy of its body. It has no turns unless `wanted`."""
    for number in control.loop(0, xp.where(wanted, problem.axis_count, 0)):
        yield number, Axis(*_choose(number, problem.axes))


def find_rows(problem, room):
    """Note the offsets of each key's three rows of terms."""
    fill(room.terms, BLOCK)
    for key in control.loop(0, problem.keys):
        rest = key - problem.prefix
        for number in (2, 1, 0):
            axis, used = Axis(*problem.axes[number]), problem.axis_count > number
            row = xp.where(used & (key >= problem.prefix), axis.first_term + rest % axis.keys, 0)
            room.key_rows[3 * key + number] = row * BLOCK
            rest = xp.where(used, rest // axis.keys, rest)


def shift(target, block, bias, factor, size, queries):
    """target = (block + bias) * factor."""
    for channel in control.loop(0, size):
        for start in vectors(queries):
            at = channel * BLOCK + start
            xp.store(target + at, (xp.load(block + at) + bias[channel]) * factor)


def shift_rows(target, rows, bias, factor, size, queries):
    for row in control.loop(0, queries):
        for start in vectors(size):
            at = row * padded(size) + start
            xp.store(target + at, (xp.load(rows + at) + xp.load(bias + start)) * factor)


def _key_part(axis, r):
    """A table row is the sum of a part from the query and one from the key, unless the map is given."""
    return xp.where(axis.kind == RATIO, (axis.keys - 1 - r) * xp.maximum(axis.queries, axis.keys) // axis.keys, r)


def _place(problem, room, block, axis):
    """Note each query's part of its table rows, or its coordinate for a given map. Returns the rows' range."""
    low, high = control.Cell(axis.rows), control.Cell(0)
    for lane in _on_grid(problem, block):
        p = (block.first + lane - problem.prefix) // axis.inner % axis.queries
        stretched = p * xp.maximum(axis.queries, axis.keys) // axis.queries
        part = room.places[lane] = xp.where(
            axis.kind == RATIO, stretched, xp.where(axis.kind == OFFSET, axis.queries - 1 - p, p)
        )
        low.value, high.value = xp.minimum(low.value, part), xp.maximum(high.value, part)
    count = high.value - low.value + xp.maximum(_key_part(axis, 0), _key_part(axis, axis.keys - 1)) + 1
    return xp.where(axis.kind == GIVEN, 0, low.value), xp.where(axis.kind == GIVEN, axis.rows, count)


def _on_grid(problem, block):
    return control.loop(xp.maximum(problem.prefix - block.first, 0), block.count)


def _pair_up(problem, room, block, axis, low, terms, move):
    """Call `move(term, product)` with the addresses of each term and of the product with its table row."""
    index, query_stride, key_stride = axis.index
    for r in control.loop(0, axis.keys):
        row_of_terms = terms + (axis.first_term + r) * BLOCK
        with control.when(axis.kind != GIVEN):
            products = room.products + (_key_part(axis, r) - low) * BLOCK
            for lane in _on_grid(problem, block):
                move(row_of_terms + lane, products + (room.places[lane] * BLOCK + lane))
        with control.when(axis.kind == GIVEN):
            for lane in _on_grid(problem, block):
                row = index[room.places[lane] * query_stride + r * key_stride]
                inside = (row >= 0) & (row < axis.rows)
                with control.when(inside):
                    move(row_of_terms + lane, room.products + (row * BLOCK + lane))
                with control.when(~inside):
                    row_of_terms[lane] = math.nan


def _copy_out(term, product):
    term[0] = product[0]


def _add_back(term, product):
    product[0] += term[0]


def form_terms(problem, room, block):
    size = problem.size
    with control.when((block.first < problem.prefix) | (block.count < BLOCK)):
        fill(room.terms, problem.term_rows * BLOCK)
    for _, axis in _axes(problem, block.first + block.count > problem.prefix):
        low, rows = _place(problem, room, block, axis)
        shift(room.spare, room.q_block, axis.bias + block.head * padded(size), problem.rel_scale, size, block.count)
        multiply(room.products, matrix_of(axis.table, 0, block.head, low), room.spare, BLOCK, (rows, size, block.count))
        _pair_up(problem, room, block, axis, low, room.terms, _copy_out)


def absorb(grad_block, part, factor, bias_sums, size, queries):
    """Add `factor * part` to the queries' gradient, and its sum over them to a bias's."""
    for channel in control.loop(0, size):
        total = control.Cell(xp.full(0.0))
        for start in vectors(queries):
            at = channel * BLOCK + start
            value = xp.where(xp.arange() < queries - start, xp.load(part + at) * factor, 0.0)
            accumulate(grad_block + at, value)
            total.value += value
        bias_sums[channel] += xp.sum(total.value)


def pass_back(problem, room, block, sums, bias_sums, table_sums, task):
    """Send the terms' gradient to the queries, the biases and the tables. Each of `table_sums` is (sums, wanted)."""
    size, width, count = problem.size, padded(problem.size), block.count
    for number, axis in _axes(problem, block.first + count > problem.prefix):
        low, rows = _place(problem, room, block, axis)
        fill(room.products, rows * BLOCK)
        _pair_up(problem, room, block, axis, low, sums.terms, _add_back)
        table = transposed(matrix_of(axis.table, 0, block.head, low))
        multiply(room.spare, table, room.products, BLOCK, (size, rows, count))
        absorb(sums.q, room.spare, problem.rel_scale, bias_sums + (number + 1) * size, size, count)
        own_sums, wanted = _choose(number, table_sums)
        with control.when(wanted):
            shift_rows(room.spare, room.q_rows, axis.bias + block.head * width, problem.rel_scale, size, count)
            target = matrix_of(own_sums, task, block.head, low)[0]
            multiply(target, (room.products, BLOCK, 1), room.spare, width, (rows, count, size), add=True)
