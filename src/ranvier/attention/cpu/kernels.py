"""Attention and its logits on a CPU, for a block of queries and a tile of keys at a time. All of this is staged.

Each query is a lane, so the softmax needs no sums across lanes and a key's terms are three whole rows.
"""

import math

from ranvier.attention import dropout
from ranvier.attention.cpu.blocks import (
    BLOCK,
    TILE,
    accumulate,
    down,
    fill,
    matrix_of,
    multiply,
    padded,
    read_block,
    read_rows,
    vectors,
    write_block,
    write_rows,
)
from ranvier.attention.cpu.records import Block, Problem, Room, Sums, Targets
from ranvier.attention.cpu.terms import absorb, find_rows, form_terms, pass_back, shift, shift_rows
from ranvier.attention.positions import HIDDEN
from ranvier.runtime import control
from ranvier.runtime.maths import staged, xp

_MULTIPLIERS = dropout.FIRST_MULTIPLIER, dropout.SECOND_MULTIPLIER - 2**32
#: Set by each launch: whether a softmax follows the scores, and whether the mask is added to them as it is.
SOFTMAX, FLOAT_MASK = True, False


def _heads(problem, room, task):
    """A loop over a task's items, which reads each one's keys and values. Gives its first block and its share."""
    find_rows(problem, room)
    for item in control.loop(problem.items * task // problem.tasks, problem.items * (task + 1) // problem.tasks):
        group = item // problem.shares
        batch, head = group // problem.heads, group % problem.heads
        read_rows(room.k_rows, matrix_of(problem.k, batch, head), problem.keys, problem.size)
        if SOFTMAX:
            read_rows(room.v_rows, matrix_of(problem.v, batch, head), problem.keys, problem.value_size)
        yield batch, head, item % problem.shares


def _blocks(problem, batch, head, share):
    """Shares take blocks in turn, which evens out their work under a causal mask."""
    first = control.Cell(share * BLOCK)
    for _ in control.as_long_as(lambda: first.value < problem.queries):
        count = xp.minimum(problem.queries - first.value, BLOCK)
        yield Block(batch, head, batch * problem.heads + head, first.value, count)
        first.value += problem.shares * BLOCK


def _tiles(problem, block):
    """The first key and the number of keys of each tile that the block can see."""
    visible = xp.where(problem.causal, block.first + block.count + problem.keys - problem.queries, problem.keys)
    for first in control.loop(0, visible, TILE):
        yield first, xp.minimum(visible - first, TILE)


def _rows_at(tensor, block, first_column=0):
    return matrix_of(tensor, block.batch, block.head, block.first, first_column)


def _statistics(problem, block):
    """Where the block's queries keep 1 over the sum of their weights, and their largest score."""
    factors = problem.statistics + (2 * block.group * problem.padded_queries + block.first)
    return factors, factors + problem.padded_queries


def _mix(x):
    x = (x ^ ((x >> 16) & 0xFFFF)) * _MULTIPLIERS[0]
    x = (x ^ ((x >> 15) & 0x1FFFF)) * _MULTIPLIERS[1]
    return x ^ ((x >> 16) & 0xFFFF)


def _drop(problem, block, tile, first_key, keys):
    same, seed = xp.arange() * 0, problem.seed
    with control.when(problem.threshold > 0):
        for start in vectors(block.count):
            queries = _mix(_mix(same + seed[0] + block.group) + seed[2] + block.first + start + xp.arange())
            for key in control.loop(0, keys):
                at, word = tile + (key * BLOCK + start), _mix(queries ^ _mix(same + seed[1] + first_key + key))
                xp.store(at, xp.where((word >> 8) & 0xFFFFFF >= problem.threshold, xp.load(at) * problem.gain, 0.0))


def _content_bias(problem, block):
    return problem.content_bias + block.head * padded(problem.size)


def _open(problem, room, block):
    """Read a block of queries, and form their terms."""
    read_block(room.q_block, room.q_rows, _rows_at(problem.q, block), block.count, problem.size)
    shift(room.content, room.q_block, _content_bias(problem, block), problem.scale, problem.size, block.count)
    form_terms(problem, room, block)


def _score(problem, room, block, first_key, keys):
    """Leave a tile's masked scores in `room.tile`."""
    width, tile = padded(problem.size), room.tile
    multiply(tile, (room.k_rows + first_key * width, width, 1), room.content, BLOCK, (keys, problem.size, block.count))
    for key in control.loop(0, keys):
        rows = [room.terms + room.key_rows[3 * (first_key + key) + number] for number in range(3)]
        for start in vectors(block.count):
            one, two, three = (xp.load(row + start) for row in rows)
            accumulate(tile + (key * BLOCK + start), one + two + three)
    with control.when(problem.masked):
        read_block(room.other_tile, room.spare, _rows_at(problem.mask, block, first_key), block.count, keys)
        for start in vectors(block.count):
            for at in down(keys, start):
                score, entry = xp.load(tile + at), xp.load(room.other_tile + at)
                if SOFTMAX and not FLOAT_MASK:
                    xp.store(tile + at, xp.where(entry != 0.0, score, -math.inf))
                else:
                    xp.store(tile + at, score + (entry if FLOAT_MASK else entry * HIDDEN))
    with control.when(problem.causal):
        seen_by_all = block.first + problem.keys - problem.queries - first_key + 1
        for key in control.loop(xp.maximum(seen_by_all, 0), keys):
            for start in vectors(block.count):
                at = tile + (key * BLOCK + start)
                xp.store(at, xp.where(xp.arange() > key - seen_by_all - start, xp.load(at), -math.inf))


def _rescale(out_block, start, value_size, factor):
    for at in down(value_size, start):
        xp.store(out_block + at, xp.load(out_block + at) * factor)


def _soften(tile, out_block, totals, peaks, count, keys, value_size):
    """One step of the running softmax: the tile becomes weights, and the sums so far fade to match."""
    for start in vectors(count):
        before = xp.load(peaks + start)
        peak, added = control.Cell(before), control.Cell(xp.full(0.0))
        for at in down(keys, start):
            peak.value = xp.maximum(peak.value, xp.load(tile + at))
        xp.store(peaks + start, peak.value)
        level = xp.where(peak.value == -math.inf, 0.0, peak.value)
        for at in down(keys, start):
            weight = xp.exp(xp.load(tile + at) - level)
            xp.store(tile + at, weight)
            added.value += weight
        fade = xp.exp(before - level)
        xp.store(totals + start, xp.load(totals + start) * fade + added.value)
        _rescale(out_block, start, value_size, fade)


def _attend(problem, room, block, out, out_block):
    value_size, width, (totals, peaks) = problem.value_size, padded(problem.value_size), _statistics(problem, block)
    fill(out_block, width * BLOCK)
    fill(totals, block.count)
    fill(peaks, block.count, -math.inf)
    for first_key, keys in _tiles(problem, block):
        _score(problem, room, block, first_key, keys)
        _soften(room.tile, out_block, totals, peaks, block.count, keys, value_size)
        _drop(problem, block, room.tile, first_key, keys)
        values = room.v_rows + first_key * width, 1, width
        multiply(out_block, values, room.tile, BLOCK, (value_size, keys, block.count), add=True)
    for start in vectors(block.count):
        total = xp.load(totals + start)
        factor = xp.where(total == 0.0, 0.0, 1.0 / total)
        xp.store(totals + start, factor)
        xp.store(peaks + start, xp.where(total == 0.0, 0.0, xp.load(peaks + start)))
        _rescale(out_block, start, value_size, factor)
    write_block(_rows_at(out, block), room.spare, out_block, block.count, value_size)


@staged
def forward_kernel(task, problem, room, out, out_block):
    problem, room = Problem(*problem), Room(*room)
    for batch, head, share in _heads(problem, room, task):
        for block in _blocks(problem, batch, head, share):
            _open(problem, room, block)
            if SOFTMAX:
                _attend(problem, room, block, out, out_block)
            else:
                for first_key, keys in _tiles(problem, block):
                    _score(problem, room, block, first_key, keys)
                    write_block(_rows_at(out, block, first_key), room.spare, room.tile, block.count, keys)


def _open_gradient(problem, block, sums, out, grad):
    """Read a block's incoming gradient, and find each query's weighted mean of its weights' gradients."""
    read_block(sums.q, sums.grad_rows, _rows_at(out, block), block.count, problem.value_size)
    read_block(sums.grad_block, sums.grad_rows, _rows_at(grad, block), block.count, problem.value_size)
    for start in vectors(block.count):
        total = control.Cell(xp.full(0.0))
        for at in down(problem.value_size, start):
            total.value += xp.load(sums.grad_block + at) * xp.load(sums.q + at)
        xp.store(sums.means + start, total.value)


def _through_softmax(problem, room, block, sums, targets, task, first_key, keys):
    """Leave the gradient of a tile's scores in `room.other_tile`, and add to those of the values and the mask."""
    width, tile, grad_tile, count = padded(problem.value_size), room.tile, room.other_tile, block.count
    _score(problem, room, block, first_key, keys)
    multiply(
        grad_tile,
        (room.v_rows + first_key * width, width, 1),
        sums.grad_block,
        BLOCK,
        (keys, problem.value_size, count),
    )
    _drop(problem, block, grad_tile, first_key, keys)
    for start in vectors(count):
        factor, peak, mean = (xp.load(row + start) for row in (*_statistics(problem, block), sums.means))
        for at in down(keys, start):
            weight = xp.exp(xp.load(tile + at) - peak) * factor
            xp.store(tile + at, weight)
            xp.store(grad_tile + at, weight * (xp.load(grad_tile + at) - mean))
    with control.when(targets.v[1]):
        _drop(problem, block, tile, first_key, keys)
        shape = keys, count, problem.value_size
        multiply(sums.v + first_key * width, (tile, BLOCK, 1), sums.grad_rows, width, shape, add=True)
    if FLOAT_MASK:
        (mask_sums, task_stride), wanted = targets.mask
        address, row_stride, column_stride = _rows_at(mask_sums, block, first_key)
        for lane in control.loop(0, xp.where(wanted, count, 0)):
            for key in control.loop(0, keys):
                address[task * task_stride + lane * row_stride + key * column_stride] += grad_tile[key * BLOCK + lane]


def _through_scores(problem, room, block, sums, targets, first_key, keys):
    """Add a tile's share to the gradients of the keys, the queries and their terms."""
    size, width, grad_tile, count = problem.size, padded(problem.size), room.other_tile, block.count
    with control.when(targets.k[1]):
        multiply(
            sums.k + first_key * width, (grad_tile, BLOCK, 1), sums.content_rows, width, (keys, count, size), add=True
        )
    with control.when(targets.biases[1]):
        multiply(
            sums.content, (room.k_rows + first_key * width, 1, width), grad_tile, BLOCK, (size, keys, count), add=True
        )
        for number in control.loop(0, problem.axis_count):
            for key in control.loop(0, keys):
                row = sums.terms + room.key_rows[3 * (first_key + key) + number]
                for start in vectors(count):
                    accumulate(row + start, xp.load(grad_tile + (key * BLOCK + start)))


@staged
def backward_kernel(task, problem, room, sums, targets, out, grad):
    """The targets for the mask, the biases and the tables start at zero, and each task has its own.

    Those of k and v have a batch for each share. That of the biases is wanted if anything behind the queries is.
    """
    problem, room, sums, targets = Problem(*problem), Room(*room), Sums(*sums), Targets(*targets)
    size, keys = problem.size, problem.keys
    by_key = [(targets.k, sums.k, size), (targets.v, sums.v, problem.value_size)][: 1 + SOFTMAX]
    for batch, head, share in _heads(problem, room, task):
        for (_, wanted), own, columns in by_key:
            fill(own, xp.where(wanted, keys * padded(columns), 0))
        for block in _blocks(problem, batch, head, share):
            if SOFTMAX:
                _open(problem, room, block)
                _open_gradient(problem, block, sums, out, grad)
            else:
                read_rows(room.q_rows, _rows_at(problem.q, block), block.count, size)
            shift_rows(sums.content_rows, room.q_rows, _content_bias(problem, block), problem.scale, size, block.count)
            for own, rows in ((sums.q, padded(size)), (sums.content, size), (sums.terms, problem.term_rows)):
                fill(own, rows * BLOCK)
            for first_key, span in _tiles(problem, block):
                if SOFTMAX:
                    _through_softmax(problem, room, block, sums, targets, task, first_key, span)
                else:
                    read_block(room.other_tile, room.spare, _rows_at(grad, block, first_key), block.count, span)
                _through_scores(problem, room, block, sums, targets, first_key, span)
            with control.when(targets.biases[1]):
                bias_sums = targets.biases[0] + (task * problem.heads + head) * 4 * size
                absorb(sums.q, sums.content, problem.scale, bias_sums, size, block.count)
                pass_back(problem, room, block, sums, bias_sums, targets.tables, task)
            with control.when(targets.q[1]):
                write_block(_rows_at(targets.q[0], block), room.spare, sums.q, block.count, size)
        for (target, wanted), own, columns in by_key:
            with control.when(wanted):
                write_rows(matrix_of(target, batch * problem.shares + share, head), own, keys, columns)
