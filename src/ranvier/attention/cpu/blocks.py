"""Copies, transposes and products of small matrices in a thread's scratch memory. All of this is staged.

A matrix of a tensor is (address, row stride, column stride). Scratch rows are padded to whole vectors. A *block* has
a row for each channel or key, and in it a lane for each of up to BLOCK queries.
"""

from ranvier.runtime import control
from ranvier.runtime.maths import xp

#: The queries in a block, and the keys in a tile.
BLOCK, TILE = 64, 96
#: A product keeps this many rows of sums in registers, each of VECTORS vectors. Launches set VECTORS.
ROWS, VECTORS = 6, 1


def padded(count):
    return (count + (xp.LANES - 1)) // xp.LANES * xp.LANES


def vectors(count):
    return control.loop(0, count, xp.LANES)


def down(rows, start):
    """The offsets of one vector of queries in each row of a block."""
    return control.loop(start, rows * BLOCK, BLOCK)


def accumulate(target, value):
    xp.store(target, xp.load(target) + value)


def matrix_of(tensor, batch, head, first_row=0, first_column=0):
    address, strides = tensor
    offset = batch * strides[0] + head * strides[1] + first_row * strides[2] + first_column * strides[3]
    return address + offset, strides[2], strides[3]


def transposed(matrix):
    return matrix[0], matrix[2], matrix[1]


def _fill(target, count, value):
    for start in vectors(count):
        xp.store(target + start, xp.full(value))


def fill(target, count, value=0.0):
    control.call(_fill, target, count, value)


def _read_rows(target, source, row_stride, column_stride, rows, columns):
    for row in control.loop(0, rows):
        for start in vectors(columns):
            values = xp.load(source + (row * row_stride + start * column_stride), columns - start, column_stride)
            xp.store(target + (row * padded(columns) + start), xp.real(values))


def read_rows(target, matrix, rows, columns):
    control.call(_read_rows, target, *matrix, rows, columns)


def _write_rows(target, row_stride, source, rows, columns):
    for row in control.loop(0, rows):
        for start in vectors(columns):
            values = xp.load(source + (row * padded(columns) + start))
            xp.store(target + (row * row_stride + start), values, columns - start)


def write_rows(matrix, source, rows, columns):
    """The matrix's rows must be dense."""
    control.call(_write_rows, *matrix[:2], source, rows, columns)


def _transpose(target, target_stride, source, source_stride, rows, columns):
    half = xp.LANES // 2
    zipped = [lane // 2 + lane % 2 * xp.LANES for lane in range(xp.LANES)]
    for top in vectors(rows):
        for left in vectors(columns):
            square = [xp.load(source + ((top + row) * source_stride + left)) for row in range(xp.LANES)]
            for _ in range(half.bit_length()):
                square = [
                    xp.shuffle(square[row // 2], square[row // 2 + half], [lane + row % 2 * half for lane in zipped])
                    for row in range(xp.LANES)
                ]
            for row, values in enumerate(square):
                xp.store(target + ((left + row) * target_stride + top), values)


def read_block(block, rows, matrix, queries, columns):
    """Read some queries' rows into `rows`, and from there into `block`. The rest of their last vector gets zeros."""
    width = padded(columns)
    read_rows(rows, matrix, queries, columns)
    fill(rows + queries * width, (padded(queries) - queries) * width)
    control.call(_transpose, block, BLOCK, rows, width, queries, columns)


def write_block(matrix, rows, block, queries, columns):
    control.call(_transpose, rows, padded(columns), block, BLOCK, columns, queries)
    write_rows(matrix, rows, queries, columns)


def _multiply_panel(target, left, right, stride, rows, depth, add, count):
    starts = [vector * xp.LANES for vector in range(count)]
    for first in control.loop(0, rows, ROWS):
        # Rows past the end repeat the last one.
        numbers = [xp.minimum(first + row, rows - 1) for row in range(ROWS)]
        sums = [[control.Cell(xp.full(0.0)) for _ in starts] for _ in numbers]
        places = [
            (row * stride + start, cell)
            for row, cells in zip(numbers, sums, strict=True)
            for start, cell in zip(starts, cells, strict=True)
        ]
        with control.when(add):
            for place, cell in places:
                cell.value = xp.load(target + place)
        for step in control.loop(0, depth):
            values, column = [xp.load(right + step * stride + start) for start in starts], left[0] + step * left[2]
            for row, cells in zip(numbers, sums, strict=True):
                factor = xp.full(column[row * left[1]])
                for value, cell in zip(values, cells, strict=True):
                    cell.value = xp.fma(factor, value, cell.value)
        for place, cell in places:
            xp.store(target + place, cell.value)


def _multiply(target, left, row_stride, column_stride, right, stride, rows, depth, columns, add):
    done = control.Cell(0)
    for count in sorted({VECTORS, min(VECTORS, 2), 1}, reverse=True):
        for _ in control.as_long_as(lambda count=count: done.value + (count - 1) * xp.LANES < columns):
            matrix = left, row_stride, column_stride
            _multiply_panel(target + done.value, matrix, right + done.value, stride, rows, depth, add, count)
            done.value += count * xp.LANES


def multiply(target, left, right, stride, shape, add=False):
    """target = left @ right, plus target if `add`. `shape` is (rows, depth, columns), and `left` is a matrix.

    The rows of `target` and of `right` are `stride` apart.
    """
    control.call(_multiply, target, *left, right, stride, *shape, add)
