"""The one kernel that is serial in time: it carries a state from chunk to chunk, on chip, in either direction.

Forwards, keys write values into the state and queries read it. Backwards, queries write the output's gradient into
the state's gradient and keys read it, which gives the values' gradient.
"""

import triton
import triton.language as tl

from ranvier.runtime import gpu
from ranvier.scan import numbers
from ranvier.scan.chunked.gpu import tiles
from ranvier.scan.chunked.gpu.gates import DECAY, LOG_DECAY, READ, ROWS, STEP, WRITE
from ranvier.scan.chunked.gpu.tiles import CHUNK, SPAN, dot
from ranvier.scan.packing_gpu import poison

_silu, _silu_slope = gpu.lower(numbers.silu), gpu.lower(numbers.silu_slope)


@triton.jit
def _row(table, ROW: tl.constexpr):
    return tl.load(table + ROW * SPAN + tl.arange(0, CHUNK))


@triton.jit
def _decayed_pairs(pairs, table, REAL: tl.constexpr):
    """What each step (column) gives to each later one (row), from query @ key, under one gate a head."""
    log_decay, steps = _row(table, LOG_DECAY), tl.arange(0, CHUNK)
    factors = tl.exp2((log_decay[:, None] - log_decay[None, :]).to(REAL)) * _row(table, STEP).to(REAL)[None, :]
    return pairs * tl.where(steps[:, None] >= steps[None, :], factors, 0.0).to(pairs.dtype)


@triton.jit(do_not_specialize=["sequences", "length", "piece"])
def sweep_kernel(
    readers,
    writers,
    values,
    pairs,
    tables,
    skip,
    gates,
    initial,
    summaries,
    summary_decays,
    outputs,
    ungated,
    final,
    states,
    offsets,
    sequences,
    length,
    piece,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    N: tl.constexpr,
    KEYED: tl.constexpr,
    OPERAND: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_D: tl.constexpr,
    TILE_N: tl.constexpr,
    REVERSE: tl.constexpr,
    SUMMARISE: tl.constexpr,
    STAGES: tl.constexpr,
    PREFETCH: tl.constexpr,
):
    """A program takes `piece` chunks of one head. To split time, first SUMMARISE what each piece adds to the state."""
    real: tl.constexpr = tl.float64 if OPERAND == tl.float64 else tl.float32
    tiles_d: tl.constexpr = (D + TILE_D - 1) // TILE_D
    tiles_n: tl.constexpr = (N + TILE_N - 1) // TILE_N
    program = tl.program_id(0)
    keys = (program % tiles_n * TILE_N + tl.arange(0, TILE_N)).to(INDEX)
    first_channel = program // tiles_n % tiles_d * TILE_D
    channels = (first_channel + tl.arange(0, TILE_D)).to(INDEX)
    head, slot_of_piece = program // (tiles_n * tiles_d) % H, program // (tiles_n * tiles_d * H)
    group, steps = head // (H // G), tl.arange(0, CHUNK).to(INDEX)

    sequence, batch, begin, end, place = tiles.locate(slot_of_piece, offsets, sequences, length, piece * CHUNK)
    chunks = tl.cdiv(end - begin, CHUNK)
    pieces = tl.maximum(tl.cdiv(chunks, piece), 1)
    behind = pieces - 1 - place if REVERSE else place
    is_last = behind == pieces - 1
    if place >= pieces:
        return
    if SUMMARISE:
        if is_last:
            return

    state = tl.zeros((TILE_D, TILE_N), real)
    if not SUMMARISE:
        if initial is not None:
            state = tiles.load(initial, sequence, 0, head, channels, keys, D, N).to(real)
        state = poison(offsets, sequences, state)
    if summaries is not None and not SUMMARISE:
        for distance in tl.range(behind, 0, -1, num_stages=1):
            index = (slot_of_piece + (distance if REVERSE else -distance)).to(tl.int64) * H + head
            decay = tl.load(summary_decays + index * N + keys, keys < N, 0.0)
            # A whole piece's gain may overflow while the state that it meets is zero.
            state = tl.where(state == 0.0, 0.0, state * decay[None, :])
            state += tiles.load_state(summaries, index, channels, keys, D, N)
    if skip is not None:
        skip_weight = tl.load(skip[0] + head * skip[1][0] + channels * skip[1][1], channels < D, 0.0).to(real)
    total_decay = tl.full((TILE_N,), 1.0, real)

    first, count = place * piece, tl.minimum(piece, chunks - place * piece)
    # Chunks are numbered, and states kept, by the run: a chunk under a gate for each key, else a span.
    run: tl.constexpr = 1 if KEYED else SPAN // CHUNK
    slots = tiles.first_slot(sequence, begin, offsets, length, run * CHUNK)
    for done in tl.range(count, num_stages=STAGES):
        chunk = first + (count - 1 - done if REVERSE else done)
        start, slot = begin + chunk * CHUNK, (slots + chunk // run).to(tl.int64)
        left = end - start
        if PREFETCH:
            soon = begin + (tl.maximum(chunk - 2, 0) if REVERSE else tl.minimum(chunk + 2, chunks - 1)) * CHUNK
            tiles.prefetch(values, batch, soon, head, steps, first_channel, end - soon, D, TILE_D)
        if KEYED:
            decay = tl.load(tables + (slot * H + head) * N + keys, keys < N, 0.0)
        else:
            table = tables + (slot * H + head) * (ROWS * SPAN) + chunk % run * CHUNK
            decay = tl.load(table + DECAY * SPAN).to(real) + tl.zeros((TILE_N,), real)
        value = tiles.load(values, batch, start, head, steps, channels, left, D).to(OPERAND)
        writer = tiles.load(writers, batch, start, group, steps, keys, left, N).to(OPERAND)
        if states is not None:
            if ((chunk % run == run - 1) | (chunk == chunks - 1)) if REVERSE else (chunk % run == 0):
                pointers, inside = tiles.state_tile(states, slot * H + head, channels, keys, D, N)
                tl.store(pointers, state.to(OPERAND), inside)

        if outputs is not None:
            reader = tiles.load(readers, batch, start, group, steps, keys, left, N).to(OPERAND)
            weights = tl.load(tiles.square(pairs, (slots * run + chunk) * G + group, steps))
            if not KEYED:
                weights = _decayed_pairs(weights, table, real)
            # The output is built transposed, so that the state can stay in registers as a left-hand factor.
            output = dot(state.to(OPERAND), tl.trans(reader), None, PRECISION)
            if not KEYED:
                output *= _row(table, WRITE if REVERSE else READ).to(real)[None, :]
            output = dot(tl.trans(value), weights if REVERSE else tl.trans(weights), output, PRECISION)
            if skip is not None:
                output += skip_weight[:, None] * tl.trans(value).to(real)
            output = tl.trans(output)
            if gates is not None:
                if ungated is not None:
                    tiles.store(ungated, output, batch, start, head, steps, channels, left, D)
                output *= _silu(tiles.load(gates, batch, start, head, steps, channels, left, D).to(real))
            tiles.store(outputs, output, batch, start, head, steps, channels, left, D)

        if not KEYED:
            value *= _row(table, READ if REVERSE else WRITE).to(OPERAND)[:, None]
        state = dot(tl.trans(value), writer, state * decay[None, :], PRECISION)
        if SUMMARISE:
            total_decay *= decay

    if SUMMARISE:
        index = slot_of_piece.to(tl.int64) * H + head
        pointers, inside = tiles.state_tile(summaries, index, channels, keys, D, N)
        tl.store(pointers, state, inside)
        tl.store(summary_decays + index * N + keys, total_decay, keys < N)
    elif final is not None:
        if is_last:
            tiles.store(final, state, sequence, 0, head, channels, keys, D, N)


@triton.jit(do_not_specialize=["length"])
def ungate_kernel(
    grads,
    gates,
    ungated,
    values,
    inner_grads,
    gate_grads,
    skip_grads,
    length,
    H: tl.constexpr,
    D: tl.constexpr,
    REAL: tl.constexpr,
    INDEX: tl.constexpr,
    TILE_D: tl.constexpr,
):
    """Takes the output's gradient back through `* silu(z)`, and sums each chunk's share of a per-channel skip's."""
    tiles_d: tl.constexpr = (D + TILE_D - 1) // TILE_D
    program = tl.program_id(0)
    channels, steps = (program % tiles_d * TILE_D + tl.arange(0, TILE_D)).to(INDEX), tl.arange(0, CHUNK).to(INDEX)
    head = program // tiles_d % H
    batch, start, left, _ = tiles.locate_run(program // (tiles_d * H), None, 0, length, CHUNK)
    grad = tiles.load(grads, batch, start, head, steps, channels, left, D).to(REAL)
    if gates is not None:
        gate = tiles.load(gates, batch, start, head, steps, channels, left, D).to(REAL)
        if gate_grads is not None:
            output = tiles.load(ungated, batch, start, head, steps, channels, left, D).to(REAL)
            gate_grad = grad * output * _silu_slope(gate)
            tiles.store(gate_grads, gate_grad, batch, start, head, steps, channels, left, D)
        grad *= _silu(gate)
        tiles.store(inner_grads, grad, batch, start, head, steps, channels, left, D)
    if skip_grads is not None:
        value = tiles.load(values, batch, start, head, steps, channels, left, D).to(REAL)
        tl.store(skip_grads + (program // tiles_d).to(tl.int64) * D + channels, tl.sum(grad * value, 0), channels < D)
