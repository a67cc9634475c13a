"""The chunked scan's CPU kernels. A task takes one sequence and a run of the heads of one group."""

from ranvier.runtime.maths import staged, xp
from ranvier.scan.chunked.cpu.blocks import (
    advance,
    clear,
    drain,
    fill,
    get,
    number,
    padded,
    put,
    read,
    row_product,
    transposed,
    view,
    write,
)

STEPS = 64
#: How many blocks of STEPS + 1 rows, and how many states, the scratch memory must hold.
BLOCKS, STATES = 8, 2

# Set by each launch: whether each key has a gate of its own.
KEYED = False


@staged
def _carve(scratch, key_pitch, channel_pitch):
    """Blocks for queries, keys, decays and sums by key, for values, written values, grads and sums by channel, and
    two states: one with a row for each key, one with a row for each channel."""
    blocks = []
    for pitch in [key_pitch] * 4 + [channel_pitch] * 4:
        blocks.append((scratch, pitch))
        scratch += pitch * (STEPS + 1)
    return (*blocks, (scratch, channel_pitch), (scratch + key_pitch * channel_pitch, key_pitch))


@staged
def _decays(block, first_row, keys_are_rows):
    """The `decays` of `advance`. `keys_are_rows` is None when they are the columns."""
    block = (block[0] + first_row * block[1], block[1])
    if not KEYED:
        return block, None, None
    return (None, None, block) if keys_are_rows is None else (None, block, None)


def _locate(task, offsets, sizes):
    """The sequence, its batch row, start and end, then the group, the share of it, and that share's heads."""
    _, length, heads, groups, _, _, shares, packed, sequences = sizes
    # A thread takes neighbouring tasks. Sequences come last, so that long and short ones are spread evenly.
    sequence, group, share = task % sequences, task // sequences % groups, task // (sequences * groups)
    members = heads // groups
    first, beyond = group * members + members * share // shares, group * members + members * (share + 1) // shares
    if packed:
        return sequence, 0, offsets[sequence], offsets[sequence + 1], group, share, first, beyond
    return sequence, sequence, 0, length, group, share, first, beyond


def _restarts(labels, batch, begin, step):
    row, stride = labels[0] + batch * labels[1][0], labels[1][1]
    return step > begin and row[step * stride] != row[(step - 1) * stride]


def _block_end(labels, batch, begin, end, start):
    """Blocks end at multiples of STEPS from the sequence's start, and where the state restarts."""
    limit, stop = min(end, start + STEPS - (start - begin) % STEPS), start + 1
    while stop < limit and not _restarts(labels, batch, begin, stop):
        stop += 1
    return stop


def _block_start(labels, batch, begin, stop):
    start = stop - 1
    while (start - begin) % STEPS and not _restarts(labels, batch, begin, start):
        start -= 1
    return start


def _fill_block(blocks, inputs, batch, start, group, head, count, channels, keys):
    query, key, decay, _, value, written = blocks[:6]
    fill(query, view(inputs[0], batch, start, group), count, keys)
    fill(key, view(inputs[1], batch, start, group), count, keys)
    fill(value, view(inputs[2], batch, start, head), count, channels)
    log_gates, step_sizes = view(inputs[3], batch, start, head), view(inputs[4], batch, start, head)
    for step in range(count):
        for column in range(0, padded(channels), xp.LANES):
            put(written, step, column, get(value, step, column) * number(step_sizes, step, 0))
        if KEYED:
            for column in range(0, padded(keys), xp.LANES):
                put(decay, step, column, xp.exp(read(log_gates, step, column, keys)))
        else:
            put(decay, step, 0, xp.full(xp.exp(number(log_gates, step, 0))))


def forward_kernel(task, inputs, skip, labels, offsets, states, outputs, scale, sizes, scratch):
    """`inputs` are queries, keys, values, log gates and step sizes. `states` go from initial to final in place."""
    channels, keys = sizes[4], sizes[5]
    sequence, batch, begin, end, group, _, first, beyond = _locate(task, offsets, sizes)
    blocks = _carve(scratch, padded(keys) + xp.LANES, padded(channels) + xp.LANES)
    query, key, decay, _, value, written, _, sums, state, _ = blocks
    for head in range(first, beyond):
        own_state, skips = transposed(view(states, sequence, 0, head)), view(skip, 0, 0, head)
        clear(state, padded(keys))
        fill(state, own_state, keys, channels)
        start = begin
        while start < end:
            count = _block_end(labels, batch, begin, end, start) - start
            if _restarts(labels, batch, begin, start):
                clear(state, padded(keys))
            _fill_block(blocks, inputs, batch, start, group, head, count, channels, keys)
            advance(state, keys, channels, (0, count, 1), query, key, written, sums, _decays(decay, 0, True))
            output = view(outputs, batch, start, head)
            for step in range(count):
                own = row_product(query, key, step, keys)
                for column in range(0, channels, xp.LANES):
                    total = scale * (get(sums, step, column) + own * get(written, step, column))
                    total += read(skips, 0, column, channels) * get(value, step, column)
                    write(output, step, column, channels, total)
            start += count
        drain(own_state, state, keys, channels)


def _add_key_grads(target, sums, own_factor, other, factor, terms, step, keys):
    """Add a step's gradient for its query (or key) to `target`, and leave in `sums` its terms of the loss."""
    for column in range(0, keys, xp.LANES):
        through_state = get(sums, step, column) * factor
        total = read(target, step, column, keys) + through_state + own_factor * get(other, step, column)
        write(target, step, column, keys, total)
        put(sums, step, column, through_state * get(terms, step, column))


def _row_sum(block, row, width):
    total = xp.full(0.0)
    for column in range(0, width, xp.LANES):
        total += get(block, row, column)
    return xp.sum(total)


def _query_pass(blocks, inputs, labels, initial, grads, query_grads, scale, place, sizes, checkpoints, taken):
    """Forwards: the queries' gradient. Keeps the state entering each block and the terms that each step takes."""
    sequence, batch, begin, end, group, row, head = place
    channels, keys = sizes[4], sizes[5]
    query, key, decay, sums, _, written, grad, _, _, state = blocks
    clear(state, padded(channels))
    fill(state, view(initial, sequence, 0, head), channels, keys)
    start = begin
    while start < end:
        count = _block_end(labels, batch, begin, end, start) - start
        if _restarts(labels, batch, begin, start):
            clear(state, padded(channels))
        elif (start - begin) % STEPS == 0:
            drain((checkpoints + (start - begin) // STEPS * channels * keys, keys, 1), state, channels, keys)
        _fill_block(blocks, inputs, batch, start, group, head, count, channels, keys)
        fill(grad, view(grads, batch, start, head), count, channels)
        advance(state, channels, keys, (0, count, 1), grad, written, key, sums, _decays(decay, 0, None))
        target = view(query_grads, row, start, group)
        for step in range(count):
            _add_key_grads(
                target, sums, scale * row_product(grad, written, step, channels), key, scale, query, step, keys
            )
            if not KEYED:
                taken[start - begin + step] = _row_sum(sums, step, keys)
        if KEYED:
            drain((taken + (start - begin) * keys, keys, 1), sums, count, keys)
        start += count


def _gate_grads(target, blocks, checkpoint, taken, restarts, count, channels, keys):
    """A log gate's gradient is the sum of the terms that cross it. It is exact at a block's first step, and from
    there each step drops the terms that it takes and adds those that it gives."""
    decay, given, state_grad = blocks[2], blocks[3], blocks[9]
    total = xp.full(0.0)
    for column in range(0, keys, xp.LANES):
        crossing = xp.full(0.0)
        for channel in range(0 if restarts else channels):
            crossing += get(state_grad, channel, column) * read((checkpoint, keys, 1), channel, column, keys)
        if KEYED:
            crossing *= get(decay, 0, column)
            for step in range(count):
                write(target, step, column, keys, xp.where(get(decay, step, column) == 0.0, 0.0, crossing))
                crossing += get(given, step, column) - read((taken, keys, 1), step, column, keys)
        total += crossing
    if not KEYED:
        running = xp.sum(total) * number(decay, 0, 0)
        for step in range(count):
            target[0][step * target[1]] = xp.where(number(decay, step, 0) == 0.0, 0.0, running)
            running += _row_sum(given, step, keys) - taken[step]


def _value_grads(blocks, skips, step_sizes, targets, count, channels, keys):
    """The gradients of the values, step sizes and skip, from what the keys have read of the state's gradient."""
    query, key, _, _, value, _, grad, sums = blocks[:8]
    value_grads, step_grads, skip_grads = targets
    for step in range(count):
        own, step_grad = row_product(query, key, step, keys), xp.full(0.0)
        for column in range(0, channels, xp.LANES):
            incoming, here = get(grad, step, column), get(value, step, column)
            total = get(sums, step, column) + own * incoming
            step_grad += total * here
            total = total * number(step_sizes, step, 0) + read(skips, 0, column, channels) * incoming
            write(value_grads, step, column, channels, total)
            write(skip_grads, 0, column, channels, read(skip_grads, 0, column, channels) + incoming * here)
        step_grads[0][step * step_grads[1]] = xp.sum(step_grad)


def backward_kernel(
    task, inputs, skip, labels, offsets, initial, grads, state_grads, results, wanted, scale, sizes, scratch, kept
):
    """`results` are the gradients of queries and keys (a batch for each share, added to), of values, log gates, step
    sizes and skip (a row for each sequence, added to). `state_grads` go from final to initial in place."""
    channels, keys = sizes[4], sizes[5]
    sequence, batch, begin, end, group, share, first, beyond = _locate(task, offsets, sizes)
    blocks = _carve(scratch, padded(keys) + xp.LANES, padded(channels) + xp.LANES)
    query, key, decay, key_sums, _, written, grad, sums, by_key, by_channel = blocks
    row, (checkpoints, taken), (wants_values, wants_keys) = share * sizes[0] + batch, kept, wanted
    for head in range(first, beyond):
        if wants_keys:
            place = (sequence, batch, begin, end, group, row, head)
            _query_pass(blocks, inputs, labels, initial, grads, results[0], scale, place, sizes, checkpoints, taken)
        own_state = view(state_grads, sequence, 0, head)
        clear(by_key, padded(keys))
        clear(by_channel, padded(channels))
        fill(by_key, transposed(own_state), keys, channels)
        fill(by_channel, own_state, channels, keys)
        stop = end
        while stop > begin:
            start = _block_start(labels, batch, begin, stop)
            count, restarts = stop - start, _restarts(labels, batch, begin, start)
            # Going backwards, a step meets the decay of the step after it, which may be the last block's first.
            for column in range(0, padded(keys), xp.LANES):
                put(decay, count, column, get(decay, 0, column) if stop < end else xp.full(1.0))
            _fill_block(blocks, inputs, batch, start, group, head, count, channels, keys)
            fill(grad, view(grads, batch, start, head), count, channels)
            for step in range(count):
                for column in range(0, keys, xp.LANES):
                    put(query, step, column, get(query, step, column) * scale)
            steps = (count - 1, -1, -1)
            if wants_values:
                advance(by_key, keys, channels, steps, key, query, grad, sums, _decays(decay, 1, True))
                targets = (
                    view(results[2], batch, start, head),
                    view(results[4], batch, start, head),
                    view(results[5], sequence, 0, head),
                )
                step_sizes = view(inputs[4], batch, start, head)
                _value_grads(blocks, view(skip, 0, 0, head), step_sizes, targets, count, channels, keys)
            if wants_keys:
                advance(by_channel, channels, keys, steps, written, grad, query, key_sums, _decays(decay, 1, None))
                target = view(results[1], row, start, group)
                for step in range(count):
                    own = row_product(grad, written, step, channels)
                    _add_key_grads(target, key_sums, own, query, 1.0, key, step, keys)
                checkpoint = checkpoints + (start - begin) // STEPS * channels * keys
                earlier = taken + (start - begin) * (keys if KEYED else 1)
                _gate_grads(
                    view(results[3], batch, start, head), blocks, checkpoint, earlier, restarts, count, channels, keys
                )
            if restarts:
                clear(by_key, padded(keys))
                clear(by_channel, padded(channels))
            stop = start
        if wants_values and begin < end:
            for index in range(keys):
                for column in range(0, channels, xp.LANES):
                    put(by_key, index, column, get(by_key, index, column) * number(decay, 0, index if KEYED else 0))
            drain(transposed(own_state), by_key, keys, channels)
