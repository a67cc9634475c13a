"""The kernels whose result is the logits themselves. They are bound by memory, so each passes over them once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ranvier.attention import layout
from ranvier.attention.arguments import Positions
from ranvier.attention.gpu import terms, tiles
from ranvier.attention.positions import HIDDEN, Setting
from ranvier.runtime import checks, gpu
from ranvier.runtime.strides import ceil_div, next_power_of_two

_HIDDEN = tl.constexpr(HIDDEN)
#: The most keys in a tile of the kernels that have no products.
_BLOCK_KEYS = 1024
_GRIDS = ["heads", "queries", "queries1", "queries2", "keys1"]


@dataclass(frozen=True)
class Form:
    """A tile is some queries by a block of `rows` by `columns` of the keys' grid.

    With `by_offset`, a pair's term is in column r - p + Q - 1 of its axis's terms, and otherwise in column r.
    """

    real: Any
    queries: int
    rows: int
    columns: int
    by_offset: bool = False
    prefixed: bool = False
    head: tiles.Width | None = None
    parts: int = 1


@triton.jit
def _shifts(i, queries, queries1, queries2, FORM: tl.constexpr):
    """The column of each query's term for key coordinate 0, on three axes."""
    shifts = i * 0, i * 0, i * 0
    if FORM.by_offset:
        # Q - 1 - p is a coordinate of the query that is as far from the end of the grid.
        rest, last = tiles.divide(queries - 1 - i, queries2)
        first, middle = tiles.divide(rest, queries1)
        shifts = first, middle, last
    return shifts


@triton.jit
def _terms(axis_terms, batch, head, i, on_grid, shift, r, valid, FORM: tl.constexpr):
    addresses = tiles.entries(axis_terms, batch, head, i[:, None], shift[:, None] + r[None, :])
    return tl.load(addresses, on_grid[:, None] & valid[None, :], other=0.0).to(FORM.real)


@triton.jit(do_not_specialize=[*_GRIDS, "keys0", "prefix"])
def logits_kernel(
    q, k, logits, axis_terms, hidden, out, heads, queries, keys, prefix, queries1, queries2, keys0, keys1, keys2,
    scale: tl.float64, FORM: tl.constexpr,
):  # fmt: skip
    """out = (scale * q @ k.T, or else the logits) + the terms + the mask. Arguments that are absent are ().

    A program goes down one strip of the keys' grid, whose planes lie one below another. The prefix is further strips.
    """
    AXES: tl.constexpr = len(axis_terms)
    strips = tl.cdiv(keys2, FORM.columns)
    rest, strip = tiles.divide(tl.program_id(0), strips + tl.cdiv(prefix, FORM.columns))
    group, tile = tiles.divide(rest, tl.cdiv(queries, FORM.queries))
    batch, head = tiles.divide(group, heads)
    i = tile * FORM.queries + tl.arange(0, FORM.queries)
    first_key, left, height, width, on_grid = 0, strip * FORM.columns, keys0 * keys1, keys2, i < queries
    if FORM.prefixed:
        is_grid = strip < strips
        first_key, left = tl.where(is_grid, prefix, 0), tl.where(is_grid, left, left - strips * FORM.columns)
        height, width = tl.where(is_grid, height, 1), tl.where(is_grid, width, prefix)
        on_grid &= (i >= prefix) & is_grid
    x, shifts = left + tl.arange(0, FORM.columns), _shifts(i, queries, queries1, queries2, FORM)
    by_column = _terms(axis_terms[AXES - 1], batch, head, i, on_grid, shifts[2], x, x < width, FORM)
    if len(logits) == 0:
        q_tile = tiles.load(tiles.rows_of(tiles.head_of(q, batch, head), 0, i), i < queries, FORM.head)
    for top in range(0, height, FORM.rows):
        y = top + tl.arange(0, FORM.rows)
        j = first_key + y[:, None] * width + x[None, :]
        exists = (y < height)[:, None] & (x < width)[None, :]
        valid = (i < queries)[:, None, None] & exists[None, :, :]
        if len(logits) > 0:
            total = tl.load(tiles.entries(logits, batch, head, i[:, None, None], j[None, :, :]), valid).to(FORM.real)
        else:
            lanes = tl.arange(0, FORM.rows * FORM.columns)
            down, across = lanes // FORM.columns, left + lanes % FORM.columns
            rows = tiles.rows_of(tiles.head_of(k, batch, head), first_key + top * width, down * width + across)
            k_tile = tiles.load(rows, (down < height - top) & (across < width), FORM.head)
            products = tiles.add_inner(tl.zeros((FORM.queries, lanes.shape[0]), FORM.real), q_tile, k_tile, FORM)
            total = products.reshape(FORM.queries, FORM.rows, FORM.columns) * tl.full((), scale, FORM.real)
        total += by_column[:, None, :]
        if AXES == 2:
            total += _terms(axis_terms[0], batch, head, i, on_grid, shifts[1], y, y < height, FORM)[:, :, None]
        elif AXES == 3:
            plane, row = tiles.divide(y, keys1)
            by_plane = _terms(axis_terms[0], batch, head, i, on_grid, shifts[0], plane, y < height, FORM)
            total += (by_plane + _terms(axis_terms[1], batch, head, i, on_grid, shifts[1], row, y < height, FORM))[
                :, :, None
            ]
        if len(hidden) > 0:
            is_hidden = tl.load(tiles.entries(hidden, batch, head, i[:, None, None], j[None, :, :]), valid, other=0)
            total = tl.where(is_hidden != 0, total + _HIDDEN, total)
        tl.store(out + (group.to(tl.int64) * queries + i)[:, None, None] * keys + j[None, :, :], total, valid)


@dataclass(frozen=True)
class SumForm:
    """A block of keys is `rows` by `columns`. `planes` and `row_blocks` are powers of two that cover the grid."""

    real: Any
    queries: int
    planes: int
    row_blocks: int
    rows: int
    columns: int
    by_offset: bool


@triton.jit
def _put(sums, batch, head, i, valid, shift, r, count, values):
    if len(sums) > 0:
        addresses = tiles.entries(sums, batch, head, i[:, None], shift[:, None] + r[None, :])
        tl.store(addresses, values, valid[:, None] & (r < count)[None, :])


@triton.jit(do_not_specialize=[*_GRIDS, "keys0", "length0", "length1", "length2"])
def sums_kernel(
    grad, sums, heads, queries, queries1, queries2, keys0, keys1, keys2, length0, length1, length2, FORM: tl.constexpr
):
    """For each of three axes, sums `grad` over the keys that share a coordinate. The other columns get zeros."""
    group, tile = tiles.divide(tl.program_id(0), tl.cdiv(queries, FORM.queries))
    batch, head = tiles.divide(group, heads)
    i = tile * FORM.queries + tl.arange(0, FORM.queries)
    valid, shifts = i < queries, _shifts(i, queries, queries1, queries2, FORM)
    plane_sums = tl.zeros((FORM.queries, FORM.planes), FORM.real)
    row_sums = tl.zeros((FORM.queries, FORM.row_blocks, FORM.rows), FORM.real)
    for first_column in range(0, keys2, FORM.columns):
        x = first_column + tl.arange(0, FORM.columns)
        column_sums = tl.zeros((FORM.queries, FORM.columns), FORM.real)
        for plane in range(keys0):
            for block in range(tl.cdiv(keys1, FORM.rows)):
                y = (block * FORM.rows + tl.arange(0, FORM.rows))[None, :, None]
                j = (plane * keys1 + y) * keys2 + x[None, None, :]
                used = valid[:, None, None] & (y < keys1) & (x < keys2)[None, None, :]
                values = tl.load(tiles.entries(grad, batch, head, i[:, None, None], j), used, other=0.0).to(FORM.real)
                column_sums += tl.sum(values, 1)
                by_row = tl.sum(values, 2)
                row_sums += tl.where(tl.arange(0, FORM.row_blocks)[None, :, None] == block, by_row[:, None, :], 0.0)
                plane_sums += tl.where(tl.arange(0, FORM.planes)[None, :] == plane, tl.sum(by_row, 1)[:, None], 0.0)
        _put(sums[2], batch, head, i, valid, shifts[2], x, keys2, column_sums)
    HEIGHT: tl.constexpr = FORM.row_blocks * FORM.rows
    _put(sums[1], batch, head, i, valid, shifts[1], tl.arange(0, HEIGHT), keys1, row_sums.reshape(FORM.queries, HEIGHT))
    _put(sums[0], batch, head, i, valid, shifts[0], tl.arange(0, FORM.planes), keys0, plane_sums)
    counts, lengths = (keys0, keys1, keys2), (length0, length1, length2)
    for axis in tl.static_range(3):
        if len(sums[axis]) > 0:
            for first in range(0, lengths[axis] - counts[axis], FORM.columns):
                blank = first + tl.arange(0, FORM.columns)[None, :]
                column = tl.where(blank < shifts[axis][:, None], blank, blank + counts[axis])
                addresses = tiles.entries(sums[axis], batch, head, i[:, None], column)
                tl.store(addresses, 0.0, valid[:, None] & (column < lengths[axis]))


@triton.jit(do_not_specialize=["heads"])
def product_kernel(left, right, out, heads, count, inner, scale: tl.float64, FORM: tl.constexpr):
    """out = scale * left @ right, where `left` is `count` by `inner`."""
    group, tile = tiles.divide(tl.program_id(0), tl.cdiv(count, FORM.queries))
    batch, head = tiles.divide(group, heads)
    i, lanes = tile * FORM.queries + tl.arange(0, FORM.queries), tl.arange(0, FORM.columns)
    totals = tiles.zeros(FORM.queries, FORM.head, FORM.real)
    for first in range(0, inner, FORM.columns):
        j = first + lanes
        used = (i < count)[:, None] & (j < inner)[None, :]
        weights = tl.load(tiles.entries(left, batch, head, i[:, None], j[None, :]), used, other=0.0)
        rows = tiles.load(tiles.rows_of(tiles.head_of(right, batch, head), first, lanes), j < inner, FORM.head)
        totals = tiles.add_weighted(totals, weights, rows, FORM)
    addresses = tiles.rows_of(tiles.head_of(out, batch, head), 0, i)
    tiles.store(addresses, i < count, tiles.scaled(totals, tl.full((), scale, FORM.real)), FORM.head)


def _launch_logits(
    sources: tuple[Any, ...],
    axis_terms: Sequence[Tensor],
    hidden: Tensor | None,
    setting: Setting,
    out: Tensor,
    form: Form,
    stages: int,
) -> None:
    groups, heads, queries, keys = math.prod(out.shape[:-2]), *out.shape[-3:]
    strips = ceil_div(setting.k_grid[-1], form.columns) + ceil_div(setting.prefix, form.columns)
    gpu.launch(
        logits_kernel,
        (groups * ceil_div(queries, form.queries) * strips,),
        *sources,
        tuple(map(tiles.strided, axis_terms)),
        () if hidden is None else tiles.broadcast_view(hidden),
        *(out, heads, queries, keys, setting.prefix, *(1, *setting.q_grid)[-2:], *(1, 1, *setting.k_grid)[-3:]),
        setting.scale,
        FORM=tiles.constants(form),
        num_stages=stages,
    )


def _block(k_grid: Sequence[int], most: int) -> tuple[int, int]:
    """The rows and columns of a block of up to `most` keys."""
    columns = min(max(next_power_of_two(k_grid[-1]), 8), most)
    return min(next_power_of_two(math.prod(k_grid[:-1])), most // columns), columns


def add_terms(
    logits: Tensor, axis_terms: Sequence[Tensor], hidden: Tensor | None, setting: Setting, out: Tensor
) -> None:
    rows, columns = _block(setting.k_grid, _BLOCK_KEYS)
    form = Form(tiles.real(logits.dtype), 2 * _BLOCK_KEYS // (rows * columns), rows, columns, by_offset=True)
    _launch_logits(((), (), tiles.strided(logits)), axis_terms, hidden, setting, out, form, 1)


@lru_cache(maxsize=256)
def _sum_form(dtype: torch.dtype, k_grid: tuple[int, ...], by_offset: bool) -> SumForm:
    (planes, height, _), (rows, columns) = map(next_power_of_two, k_grid), _block(k_grid[1:], _BLOCK_KEYS)
    queries = max(4 * _BLOCK_KEYS // max(rows * columns, height, planes), 1)
    return SumForm(tiles.real(dtype), queries, planes, height // rows, rows, columns, by_offset)


def sum_terms(grad: Tensor, sums: Sequence[Tensor | None], setting: Setting, by_offset: bool = True) -> None:
    groups, heads, queries = math.prod(grad.shape[:-2]), *grad.shape[-3:-1]
    k_grid, sums = (1, 1, *setting.k_grid)[-3:], (None, None, *sums)[-3:]
    form = _sum_form(grad.dtype, k_grid, by_offset)
    gpu.launch(
        sums_kernel,
        (groups * ceil_div(queries, form.queries),),
        tiles.strided(grad),
        tuple([() if target is None else tiles.strided(target) for target in sums]),
        *(heads, queries, *(1, *setting.q_grid)[-2:], *k_grid),
        *[0 if target is None else target.shape[-1] for target in sums],
        FORM=tiles.constants(form),
    )


def _term_buffer(q: Tensor, setting: Setting) -> tuple[layout.Layout, Tensor, tuple[Tensor, ...]]:
    """Room for the terms or their gradient, and each axis's part of it."""
    chosen, (batch, heads, queries, _) = layout.chosen(setting.k_grid, patches=False), q.shape
    buffer = q.new_empty((batch, heads, layout.round_up(queries, 16), chosen.columns), dtype=checks.working_dtype(q))
    return chosen, buffer, buffer.tensor_split([start * layout.GROUP for start in chosen.starts[1:-1]], 3)


def _product_tile(queries: tiles.Queries) -> tuple[int, int, int]:
    """The tile and the stages of a kernel that multiplies by rows of q or k."""
    row_bytes = tiles.width(queries.shape[3]).padded * queries.dtype.itemsize
    if queries.card.shared_memory > 2**17 and queries.dtype != torch.float64 and row_bytes <= 512:
        return (128, 32, 3) if row_bytes <= 256 else (64, 32, 2)
    return (32, 32, 1) if row_bytes <= 512 else (16, 16, 1)


def logits_forward(
    q: Tensor, k: Tensor, hidden: Tensor | None, positions: Positions, setting: Setting, out: Tensor
) -> None:
    chosen, buffer, axis_terms = _term_buffer(q, setting)
    described = tiles.describe(q)
    terms.form_terms(q, described, positions, setting, chosen, setting.rel_scale, buffer)
    head, (queries, keys, stages) = tiles.width(q.shape[3]), _product_tile(described)
    columns = _block(setting.k_grid, keys)[1]
    form = Form(
        tiles.real(q.dtype), queries, keys // columns, columns, False, setting.prefix > 0, head, described.parts
    )
    sources = tiles.view(terms.shifted(q, positions.content_bias)), tiles.view(k), ()
    _launch_logits(sources, axis_terms, hidden, setting, out, form, stages)


def _product(left: Tensor, right: Tensor, scale: float, like: Tensor) -> Tensor:
    """scale * left @ right, laid out as the gradient of `like`."""
    out, (batch, heads, count, inner) = layout.rows_like(like, like.shape[3]), left.shape
    described = tiles.describe(like)
    queries, keys, stages = _product_tile(described)
    form = Form(tiles.real(like.dtype), queries, 1, keys, head=tiles.width(like.shape[3]), parts=described.parts)
    gpu.launch(
        product_kernel,
        (batch * heads * ceil_div(count, queries),),
        *(tiles.strided(left), tiles.view(right), tiles.view(out), heads, count, inner, scale),
        FORM=tiles.constants(form),
        num_warps=8 if queries > 64 else 4,
        num_stages=stages,
    )
    return out


def logits_backward(
    q: Tensor, k: Tensor, positions: Positions, setting: Setting, grad: Tensor, needs: Sequence[bool]
) -> list[Tensor | None]:
    grad_q = _product(grad, k, setting.scale, q) if needs[0] or needs[3] else None
    grad_k = _product(grad.mT, terms.shifted(q, positions.content_bias), setting.scale, k) if needs[1] else None
    grads = [grad_q, grad_k, None, terms.bias_gradient(grad_q, positions.content_bias) if needs[3] else None]
    if needs[0] or any(needs[4:]):
        chosen, buffer, sums = _term_buffer(q, setting)
        if prefix := setting.prefix:
            grad, sums = grad[:, :, prefix:, prefix:], tuple([part[:, :, prefix:] for part in sums])
        sum_terms(grad, sums, setting, by_offset=False)
        target = grad_q if needs[0] else None
        grads += terms.pass_back(
            q, tiles.describe(q), positions, setting, chosen, setting.rel_scale, buffer, target, needs[4:]
        )
    return grads
