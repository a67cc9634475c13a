"""The chunked scan's CPU kernels, staged whole. A task takes one sequence and a run of the heads of one group."""

from types import SimpleNamespace

from ranvier.runtime import control
from ranvier.runtime.maths import staged, xp
from ranvier.scan.chunked.cpu.blocks import (
    advance,
    at,
    clear,
    drain,
    fill,
    get,
    padded,
    put,
    row_product,
    transposed,
    vectors,
    view,
)

STEPS = 32
# The blocks in scratch memory, each of STEPS + 1 rows. Two states follow them.
KEY_BLOCKS = ("query", "key", "decay", "key_sums", "factors", "grown", "shrunk")
CHANNEL_BLOCKS = ("value", "written", "grad", "sums")

# Set by each launch: whether each key has a gate of its own.
KEYED = False


def _locate(task, inputs, skip, labels, offsets, sizes, scratch):
    """A task's inputs, place and blocks, by name."""
    batches, length, heads, groups, channels, keys, shares, packed, sequences = sizes
    # A thread takes neighbouring tasks. Sequences change fastest, so that long and short ones are spread evenly.
    sequence, group, share = task % sequences, task // sequences % groups, task // (sequences * groups)
    batch, begin, end, members = xp.where(packed, 0, sequence), control.Cell(0), control.Cell(length), heads // groups
    with control.when(packed):
        begin.value, end.value = offsets[sequence], offsets[sequence + 1]
    job = SimpleNamespace(inputs=inputs, skip=skip, channels=channels, keys=keys, sequence=sequence, group=group)
    job.batch, job.begin, job.end, job.shared_row = batch, begin.value, end.value, share * batches + batch
    job.labels = (labels[0] + batch * labels[1][0], labels[1][1], None)
    job.heads = [group * members + members * edge // shares for edge in (share, share + 1)]
    # The extra vector keeps rows from falling into the same few cache sets.
    key_pitch, channel_pitch = padded(keys) + xp.LANES, padded(channels) + xp.LANES
    for names, pitch in ((KEY_BLOCKS, key_pitch), (CHANNEL_BLOCKS, channel_pitch)):
        for name in names:
            setattr(job, name, (scratch, pitch, None))
            scratch += pitch * (STEPS + 1)
    job.by_key, job.by_channel = (scratch, channel_pitch, None), (scratch + key_pitch * channel_pitch, key_pitch, None)
    return job


def _restarts(job, step):
    return at(job.labels, step)[0] != at(job.labels, xp.maximum(step - 1, job.begin))[0]


def _blocks(job):
    """Yields the start and size of each block. They end every STEPS steps, and where the state restarts."""
    start = control.Cell(job.begin)
    for _ in control.as_long_as(lambda: start.value < job.end):
        last = xp.minimum(job.end, start.value + STEPS - (start.value - job.begin) % STEPS) - 1
        stop = control.Cell(last + 1)
        for step in control.loop(last, start.value, -1):
            stop.value = xp.where(_restarts(job, step), step, stop.value)
        yield start.value, stop.value - start.value
        start.value = stop.value


def _blocks_backwards(job):
    stop = control.Cell(job.end)
    for _ in control.as_long_as(lambda: stop.value > job.begin):
        start = control.Cell(stop.value - 1 - (stop.value - 1 - job.begin) % STEPS)
        for step in control.loop(start.value + 1, stop.value):
            start.value = xp.where(_restarts(job, step), step, start.value)
        yield start.value, stop.value - start.value
        stop.value = start.value


def _fill_block(job, head, start, count):
    queries, keys = (view(tensor, job.batch, start, job.group) for tensor in job.inputs[:2])
    values, log_gates, step_sizes = (view(tensor, job.batch, start, head) for tensor in job.inputs[2:])
    for step in control.loop(0, count):
        decay = None if KEYED else xp.full(xp.exp(at(log_gates, step)[0]))
        for column in vectors(padded(job.keys)):
            put(job.query, step, column, get(queries, step, column, job.keys))
            put(job.key, step, column, get(keys, step, column, job.keys))
            put(job.decay, step, column, xp.exp(get(log_gates, step, column, job.keys)) if KEYED else decay)
        for column in vectors(padded(job.channels)):
            xp.prefetch(at(values, step + STEPS, column))
            value = get(values, step, column, job.channels)
            put(job.value, step, column, value)
            put(job.written, step, column, value * at(step_sizes, step)[0])


@staged
def forward_kernel(task, inputs, skip, labels, offsets, states, outputs, scale, sizes, scratch):
    """`inputs` are queries, keys, values, log gates and step sizes. `states` go from initial to final in place."""
    job = _locate(task, inputs, skip, labels, offsets, sizes, scratch)
    for head in control.loop(*job.heads):
        state = transposed(view(states, job.sequence, 0, head))
        clear(job.by_key, padded(job.keys))
        fill(job.by_key, state, job.keys, job.channels)
        for start, count in _blocks(job):
            with control.when(_restarts(job, start)):
                clear(job.by_key, job.keys)
            _fill_block(job, head, start, count)
            advance(job, True, count, False, job.query, job.key, job.written)
            for step in control.loop(0, count):
                own = row_product(job.query, job.key, step, job.keys)
                for column in vectors(job.channels):
                    total = scale * (get(job.sums, step, column) + own * get(job.written, step, column))
                    total += get(view(skip, 0, 0, head), 0, column, job.channels) * get(job.value, step, column)
                    put(view(outputs, job.batch, start, head), step, column, total, job.channels)
        drain(state, job.by_key, job.keys, job.channels)


def _add_key_grads(job, target, own_side, other_side, count, scale):
    """Add a block's gradients for its queries (or keys) to `target`, and leave in `key_sums` their terms of the loss:
    by key, or summed into the first column."""
    for step in control.loop(0, count):
        own, terms = row_product(job.grad, job.written, step, job.channels), control.Cell(xp.full(0.0))
        for column in vectors(job.keys):
            through_state = get(job.key_sums, step, column) * scale
            total = through_state + own * scale * get(other_side, step, column)
            put(target, step, column, get(target, step, column, job.keys) + total, job.keys)
            terms.value = through_state * get(own_side, step, column) + (0.0 if KEYED else terms.value)
            put(job.key_sums, step, column, terms.value)
        if not KEYED:
            at(job.key_sums, step)[0] = xp.sum(terms.value)


def _kept(job, kept, start):
    """Views of the state that enters a block, and of the terms that its steps take from earlier ones."""
    checkpoints, taken = kept
    width, done = job.keys if KEYED else 1, start - job.begin
    return (checkpoints + done // STEPS * job.channels * job.keys, job.keys, None), (taken + done * width, width, None)


def _query_pass(job, head, initial, grads, query_grads, scale, kept):
    clear(job.by_channel, padded(job.channels))
    fill(job.by_channel, view(initial, job.sequence, 0, head), job.channels, job.keys)
    for start, count in _blocks(job):
        checkpoint, taken = _kept(job, kept, start)
        with control.when(_restarts(job, start)):
            clear(job.by_channel, job.channels)
        with control.when((start - job.begin) % STEPS == 0):
            drain(checkpoint, job.by_channel, job.channels, job.keys)
        _fill_block(job, head, start, count)
        fill(job.grad, view(grads, job.batch, start, head), count, job.channels)
        advance(job, False, count, False, job.grad, job.key, job.written)
        _add_key_grads(job, view(query_grads, job.shared_row, start, job.group), job.query, job.key, count, scale)
        drain(taken, job.key_sums, count, taken[1])


def _gate_grads(job, target, checkpoint, taken, restarts, count):
    """A log gate's gradient is the sum of the terms that cross it. That is worked out at a block's first step, and
    from there each step drops the terms that it takes and adds those that it gives."""

    def follow(crossing, column, width):
        running = control.Cell(crossing * get(job.decay, 0, column))
        for step in control.loop(0, count):
            put(target, step, column, xp.where(get(job.decay, step, column) == 0.0, 0.0, running.value), width)
            running.value += get(job.key_sums, step, column) - get(taken, step, column, width)

    crossing = control.Cell(xp.full(0.0))
    for column in vectors(job.keys):
        for channel in control.loop(0, xp.where(restarts, 0, job.channels)):
            crossing.value += get(job.by_channel, channel, column) * get(checkpoint, channel, column, job.keys)
        if KEYED:
            follow(crossing.value, column, job.keys)
            crossing.value = 0.0
    if not KEYED:
        follow(xp.sum(crossing.value), 0, 1)


def _value_grads(job, head, start, count, value_grads, step_grads, skip_grads):
    """From what the keys have read of the state's gradient."""
    step_sizes, skip = view(job.inputs[4], job.batch, start, head), view(job.skip, 0, 0, head)
    skip_grad = view(skip_grads, job.sequence, 0, head)
    for step in control.loop(0, count):
        own, step_grad = row_product(job.query, job.key, step, job.keys), control.Cell(xp.full(0.0))
        for column in vectors(job.channels):
            grad, value = get(job.grad, step, column), get(job.value, step, column)
            total = get(job.sums, step, column) + own * grad
            step_grad.value += total * value
            total = total * at(step_sizes, step)[0] + get(skip, 0, column, job.channels) * grad
            put(view(value_grads, job.batch, start, head), step, column, total, job.channels)
            put(skip_grad, 0, column, get(skip_grad, 0, column, job.channels) + grad * value, job.channels)
        at(view(step_grads, job.batch, start, head), step)[0] = xp.sum(step_grad.value)


@staged
def backward_kernel(
    task, inputs, skip, labels, offsets, initial, grads, state_grads, results, wanted, scale, sizes, scratch, kept
):
    """`results` are the gradients of queries and keys (a batch for each share, added to), of log gates, values, step
    sizes and skip (a row for each sequence, added to). `state_grads` go from final to initial in place."""
    job = _locate(task, inputs, skip, labels, offsets, sizes, scratch)
    wants_values, wants_keys = wanted
    for head in control.loop(*job.heads):
        with control.when(wants_keys):
            _query_pass(job, head, initial, grads, results[0], scale, kept)
        state_grad = view(state_grads, job.sequence, 0, head)
        clear(job.by_key, padded(job.keys))
        clear(job.by_channel, padded(job.channels))
        fill(job.by_key, transposed(state_grad), job.keys, job.channels)
        fill(job.by_channel, state_grad, job.channels, job.keys)
        for column in vectors(padded(job.keys)):
            put(job.decay, 0, column, xp.full(1.0))
        for start, count in _blocks_backwards(job):
            for column in vectors(padded(job.keys)):
                put(job.decay, count, column, get(job.decay, 0, column))
            _fill_block(job, head, start, count)
            fill(job.grad, view(grads, job.batch, start, head), count, job.channels)
            for index in vectors(count * job.query[1]):
                put(job.query, 0, index, get(job.query, 0, index) * scale)
            with control.when(wants_values):
                advance(job, True, count, True, job.key, job.query, job.grad)
                _value_grads(job, head, start, count, *results[3:])
            with control.when(wants_keys):
                advance(job, False, count, True, job.written, job.query, job.grad)
                _add_key_grads(job, view(results[1], job.shared_row, start, job.group), job.key, job.query, count, 1.0)
                gate_grads = view(results[2], job.batch, start, head)
                _gate_grads(job, gate_grads, *_kept(job, kept, start), _restarts(job, start), count)
            with control.when(_restarts(job, start)):
                clear(job.by_key, job.keys)
                clear(job.by_channel, job.channels)
        for key in control.loop(0, job.keys):
            for column in vectors(job.channels):
                decayed = get(job.by_key, key, column) * at(job.decay, 0, key)[0]
                put(transposed(state_grad), key, column, decayed, job.channels)
