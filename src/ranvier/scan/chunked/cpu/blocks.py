"""Blocks of steps in a thread's scratch memory, and the recurrence over one with a tile of the state in registers.

On a CPU, running the recurrence costs about as many multiplications as its matrix form, and it is exact for any gate.
All of this is staged. A *view* is a pointer to a matrix and the strides of its rows and columns, where None is 1. A
*block* is a view of scratch memory, whose rows are padded with zeros to whole tiles.
"""

from ranvier.runtime import control
from ranvier.runtime.maths import xp

# Set by each launch: the shape of a tile of the state.
ROWS, VECTORS = 8, 2


def padded(size):
    unit = max(ROWS, VECTORS * xp.LANES)
    return (size + (unit - 1)) // unit * unit


def vectors(width):
    return control.loop(0, width, xp.LANES)


def view(tensor, batch, start, head):
    """`tensor` is a pointer and the strides of (batch, time, head, channel)."""
    pointer, strides = tensor
    return pointer + (batch * strides[0] + start * strides[1] + head * strides[2]), strides[1], strides[3]


def transposed(source):
    return source[0], source[2], source[1]


def at(source, row, column=0):
    pointer, by_row, by_column = source
    return pointer + ((row if by_row is None else row * by_row) + (column if by_column is None else column * by_column))


def get(source, row, column, width=None):
    """A vector of a row. Give the `width` of any view that is not a block."""
    return xp.load(at(source, row, column), None if width is None else width - column, source[2])


def put(target, row, column, value, width=None):
    xp.store(at(target, row, column), value, None if width is None else width - column, target[2])


def clear(block, rows):
    for index in vectors(rows * block[1]):
        xp.store(block[0] + index, xp.full(0.0))


def fill(block, source, rows, width):
    for row in control.loop(0, rows):
        for column in vectors(padded(width)):
            put(block, row, column, get(source, row, column, width))


def drain(target, block, rows, width):
    for row in control.loop(0, rows):
        for column in vectors(width):
            put(target, row, column, get(block, row, column), width)


def row_product(left, right, row, width):
    total = control.Cell(xp.full(0.0))
    for column in vectors(width):
        total.value += get(left, row, column) * get(right, row, column)
    return xp.sum(total.value)


def advance(state, rows, width, count, backwards, readers, writers, values, outputs, decay):
    """For each of `count` steps: decay the state, read it into `outputs`, then add outer(writer, value).

    So `outputs` lacks what a step gives itself. `decay(step, row, column)` is a number or a vector.
    """
    clear(outputs, count)
    for left in control.loop(0, width, VECTORS * xp.LANES):
        for top in control.loop(0, rows, ROWS):
            columns = [left + vector * xp.LANES for vector in range(VECTORS)]
            tile = [[control.Cell(get(state, top + down, column)) for column in columns] for down in range(ROWS)]
            for step in control.loop(count - 1, -1, -1) if backwards else control.loop(0, count):
                written = [get(values, step, column) for column in columns]
                totals = [get(outputs, step, column) for column in columns]
                for down, cells in enumerate(tile):
                    reader, writer = at(readers, step, top)[down], at(writers, step, top)[down]
                    for index, cell in enumerate(cells):
                        decayed = cell.value * decay(step, top + down, columns[index])
                        totals[index] = xp.fma(reader, decayed, totals[index])
                        cell.value = xp.fma(writer, written[index], decayed)
                for column, total in zip(columns, totals, strict=True):
                    put(outputs, step, column, total)
            for down, cells in enumerate(tile):
                for column, cell in zip(columns, cells, strict=True):
                    put(state, top + down, column, cell.value)
