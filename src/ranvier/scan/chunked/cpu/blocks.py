"""Blocks of steps in a thread's scratch memory, and the recurrence over one with a tile of the state in registers.

On a CPU, running the recurrence costs about as many multiplications as its matrix form, and it is exact for any gate.
A *block* is a pointer and a pitch; its rows are padded with zeros to whole tiles. A *view* is a pointer to a tensor's
corner, and the strides of its rows and columns.
"""

from ranvier.runtime.maths import staged, xp

# Set by each launch: the shape of a tile of the state.
ROWS, VECTORS = 8, 2


def padded(size):
    unit = max(ROWS, VECTORS * xp.LANES)
    return (size + unit - 1) // unit * unit


@staged
def view(tensor, batch, start, head):
    """`tensor` is a pointer and the strides of (batch, time, head, channel)."""
    pointer, strides = tensor
    return pointer + (batch * strides[0] + start * strides[1] + head * strides[2]), strides[1], strides[3]


@staged
def transposed(source):
    return source[0], source[2], source[1]


@staged
def get(block, row, column):
    return xp.load(block[0] + (row * block[1] + column))


@staged
def number(block, row, column):
    return block[0][row * block[1] + column]


@staged
def put(block, row, column, value):
    xp.store(block[0] + (row * block[1] + column), value)


@staged
def read(source, row, column, width):
    return xp.load(source[0] + (row * source[1] + column * source[2]), width - column, source[2])


@staged
def write(target, row, column, width, value):
    xp.store(target[0] + (row * target[1] + column * target[2]), value, width - column, target[2])


def clear(block, rows):
    for index in range(0, rows * block[1], xp.LANES):
        xp.store(block[0] + index, xp.full(0.0))


def fill(block, source, rows, width):
    for row in range(rows):
        for column in range(0, padded(width), xp.LANES):
            put(block, row, column, read(source, row, column, width))


def drain(target, block, rows, width):
    for row in range(rows):
        for column in range(0, width, xp.LANES):
            write(target, row, column, width, get(block, row, column))


def row_product(left, right, row, width):
    total = xp.full(0.0)
    for column in range(0, width, xp.LANES):
        total += get(left, row, column) * get(right, row, column)
    return xp.sum(total)


@staged
def _corners():
    return [(row, vector * xp.LANES) for row in range(ROWS) for vector in range(VECTORS)]


@staged
def _load_tile(state, row, column):
    return [get(state, row + down, column + across) for down, across in _corners()]


@staged
def _store_tile(state, row, column, tile):
    for (down, across), value in zip(_corners(), tile, strict=True):
        put(state, row + down, column + across, value)


@staged
def _step(tile, step, row, column, readers, writers, values, outputs, decays):
    whole, by_row, by_column = decays
    lanes = range(0, VECTORS * xp.LANES, xp.LANES)
    value = {across: get(values, step, column + across) for across in lanes}
    output = {across: get(outputs, step, column + across) for across in lanes}
    if by_row is None:
        decay = {
            across: number(whole, step, 0) if by_column is None else get(by_column, step, column + across)
            for across in lanes
        }
    advanced = []
    for (down, across), state in zip(_corners(), tile, strict=True):
        decayed = state * (decay[across] if by_row is None else number(by_row, step, row + down))
        output[across] = xp.fma(number(readers, step, row + down), decayed, output[across])
        advanced.append(xp.fma(number(writers, step, row + down), value[across], decayed))
    for across in lanes:
        put(outputs, step, column + across, output[across])
    return advanced


def advance(state, rows, width, steps, readers, writers, values, outputs, decays):
    """For each step of the range `steps`: decay the state, read it into `outputs`, then add outer(writer, value).

    What a step gives itself is left out of `outputs`. `decays` holds one block and two Nones: a decay for the whole
    state, one for each row, or one for each column.
    """
    clear(outputs, max(steps[0] + 1, steps[1]))
    for column in range(0, width, VECTORS * xp.LANES):
        for row in range(0, rows, ROWS):
            tile = _load_tile(state, row, column)
            for step in range(steps[0], steps[1], steps[2]):
                tile = _step(tile, step, row, column, readers, writers, values, outputs, decays)
            _store_tile(state, row, column, tile)
