"""Blocks of steps in a thread's scratch memory, and the recurrence over one with a tile of the state in registers.

On a CPU, running the recurrence costs fewer multiplications than its matrix form, and it is exact for any gate.
All of this is staged. A *view* is a pointer to a matrix and the strides of its rows and columns, where None is 1. A
*block* is a view of scratch memory, whose rows are padded with zeros to whole tiles.
"""

from ranvier.runtime import control
from ranvier.runtime.maths import xp

# How far from 1 a product of gates may be and still be divided by. It leaves numbers 26 decades either way.
MILD = 2.0**40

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


def _tiles(state, rows, width, steps, readers, writers, values, outputs, before, after):
    """For each of `steps`: read the state into `outputs`, then add outer(writer, value). Scale it first and last."""
    for left in control.loop(0, width, VECTORS * xp.LANES):
        for top in control.loop(0, rows, ROWS):
            columns = [left + vector * xp.LANES for vector in range(VECTORS)]
            places = [[(top + down, column) for column in columns] for down in range(ROWS)]
            tile = [[control.Cell(get(state, *place) * before(*place)) for place in row] for row in places]
            for step in control.loop(*steps):
                written = [get(values, step, column) for column in columns]
                totals = [get(outputs, step, column) for column in columns]
                for down, cells in enumerate(tile):
                    reader, writer = at(readers, step, top)[down], at(writers, step, top)[down]
                    for index, cell in enumerate(cells):
                        totals[index] = xp.fma(reader, cell.value, totals[index])
                        cell.value = xp.fma(writer, written[index], cell.value)
                for column, total in zip(columns, totals, strict=True):
                    put(outputs, step, column, total)
            for row, cells in zip(places, tile, strict=True):
                for place, cell in zip(row, cells, strict=True):
                    put(state, *place, cell.value * after(*place))


def _mild_run(job, decays, first, end, way):
    """Fill `job.factors` with the decay since the step `first`. Returns the step where that stops being mild."""
    for column in vectors(padded(job.keys)):
        put(job.factors, first, column, xp.full(1.0))
    stop, is_mild = control.Cell(first + way), control.Cell(True)
    for _ in control.as_long_as(lambda: is_mild.value & (stop.value != end)):
        for column in vectors(padded(job.keys)):
            factor = get(job.factors, stop.value - way, column) * get(decays, stop.value, column)
            put(job.factors, stop.value, column, factor)
            is_mild.value &= ~xp.any(~((factor > 1 / MILD) & (factor < MILD)))
        stop.value += xp.where(is_mild.value, way, 0)
    return stop.value


def _multiply(job, steps, target, source, divide=False):
    for step in control.loop(*steps):
        for column in vectors(padded(job.keys)):
            value, factor = get(source, step, column), get(job.factors, step, column)
            put(target, step, column, value / factor if divide else value * factor)


def advance(job, by_key, count, backwards, readers, key_side, channel_side):
    """For each of `count` steps: decay a state, read it, then add outer(key_side, channel_side).

    The state is `job.by_key`, read into `job.sums`, or else `job.by_channel`, read into `job.key_sums`; so those lack
    what a step gives itself. Going backwards, a step meets the decay of the step after it. Over a run of mild steps
    the decay goes into what is written and read, and not into the state, which saves a third of the work.
    """
    first, end, way = (control.Cell(count - 1), -1, -1) if backwards else (control.Cell(0), count, 1)
    decays = (at(job.decay, int(backwards)), *job.decay[1:])

    def scale_by(block, step):
        return lambda row, column: at(block, step, row)[0] if by_key else get(block, step, column)

    clear(job.sums if by_key else job.key_sums, count)
    for _ in control.as_long_as(lambda: first.value != end):
        stop = _mild_run(job, decays, first.value, end, way)
        steps, scales = (first.value, stop, way), (scale_by(decays, first.value), scale_by(job.factors, stop - way))
        _multiply(job, steps, job.grown, key_side, divide=True)
        if by_key:
            _multiply(job, steps, job.shrunk, readers)
            _tiles(job.by_key, job.keys, job.channels, steps, job.shrunk, job.grown, channel_side, job.sums, *scales)
        else:
            _tiles(
                job.by_channel, job.channels, job.keys, steps, readers, channel_side, job.grown, job.key_sums, *scales
            )
            _multiply(job, steps, job.key_sums, job.key_sums)
        first.value = stop
