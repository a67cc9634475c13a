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
_GRIDS = ["heads", "queries", "queries1", "queries2", "keys1"]


@dataclass(frozen=True)
class Form:
    """With `by_offset`, a pair's term is in column r - p + Q - 1 of its axis's terms, and otherwise in column r."""

    real: Any
    queries: int
    keys: int
    by_offset: bool = False
    prefixed: bool = False
    head: tiles.Width | None = None
    precision: str = "ieee"


@triton.jit
def _coordinates(token, middle, last, AXES: tl.constexpr):
    """The coordinates of tokens on a grid whose last two axes have these sizes."""
    coordinates = (token,)
    if AXES > 1:
        coordinates = tiles.divide(token, last)
    if AXES > 2:
        coordinates = tiles.divide(coordinates[0], middle) + (coordinates[1],)
    return coordinates


@triton.jit
def _shifts(token, count, middle, last, AXES: tl.constexpr):
    """Q - 1 - p on each axis: the coordinates of the query that is as far from the end of the grid."""
    return _coordinates(count - 1 - token, middle, last, AXES)


@triton.jit(do_not_specialize=[*_GRIDS, "prefix"])
def logits_kernel(
    q, k, logits, axis_terms, hidden, out, heads, queries, keys, prefix, queries1, queries2, keys1, keys2,
    scale: tl.float64, FORM: tl.constexpr,
):  # fmt: skip
    """out = (scale * q @ k.T, or else the logits) + the terms + the mask. Arguments that are absent are ()."""
    rest, key_tile = tiles.divide(tl.program_id(0), tl.cdiv(keys, FORM.keys))
    group, query_tile = tiles.divide(rest, tl.cdiv(queries, FORM.queries))
    batch, head = tiles.divide(group, heads)
    i, j = query_tile * FORM.queries + tl.arange(0, FORM.queries), key_tile * FORM.keys + tl.arange(0, FORM.keys)
    valid = (i < queries)[:, None] & (j < keys)[None, :]
    if len(logits) > 0:
        total = tl.load(tiles.entries(logits, batch, head, i[:, None], j[None, :]), valid).to(FORM.real)
    else:
        q_tile = tiles.load(tiles.rows_of(tiles.head_of(q, batch, head), 0, i), i < queries, FORM.head)
        k_tile = tiles.load(tiles.rows_of(tiles.head_of(k, batch, head), 0, j), j < keys, FORM.head)
        total = tiles.add_inner(tl.zeros((FORM.queries, FORM.keys), FORM.real), q_tile, k_tile, FORM)
        total *= tl.full((), scale, FORM.real)
    AXES: tl.constexpr = len(axis_terms)
    on_grid, token = valid, j
    if FORM.prefixed:
        on_grid, token = valid & (i >= prefix)[:, None] & (j >= prefix)[None, :], j - prefix
    r, shifts = _coordinates(token, keys1, keys2, AXES), _shifts(i, queries, queries1, queries2, AXES)
    for axis in tl.static_range(AXES):
        column = r[axis][None, :] + shifts[axis][:, None] if FORM.by_offset else r[axis][None, :]
        total += tl.load(tiles.entries(axis_terms[axis], batch, head, i[:, None], column), on_grid, other=0.0).to(
            FORM.real
        )
    if len(hidden) > 0:
        is_hidden = tl.load(tiles.entries(hidden, batch, head, i[:, None], j[None, :]), valid, other=0)
        total = tl.where(is_hidden != 0, total + _HIDDEN, total)
    tl.store(out + (group.to(tl.int64) * queries + i)[:, None] * keys + j[None, :], total, valid)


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
    valid, shifts = i < queries, (i * 0, i * 0, i * 0)
    if FORM.by_offset:
        shifts = _shifts(i, queries, queries1, queries2, 3)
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
    i, lanes = tile * FORM.queries + tl.arange(0, FORM.queries), tl.arange(0, FORM.keys)
    totals = tiles.zeros(FORM.queries, FORM.head, FORM.real)
    for first in range(0, inner, FORM.keys):
        j = first + lanes
        used = (i < count)[:, None] & (j < inner)[None, :]
        weights = tl.load(tiles.entries(left, batch, head, i[:, None], j[None, :]), used, other=0.0)
        rows = tiles.load(tiles.rows_of(tiles.head_of(right, batch, head), first, lanes), j < inner, FORM.head)
        totals = tiles.add_weighted(totals, weights, rows, FORM)
    addresses = tiles.rows_of(tiles.head_of(out, batch, head), 0, i)
    tiles.store(addresses, i < count, tiles.scaled(totals, tl.full((), scale, FORM.real)), FORM.head)


TUNE: dict[str, Any] = {}


def _launch_logits(
    sources: tuple[Any, ...],
    axis_terms: Sequence[Tensor],
    hidden: Tensor | None,
    setting: Setting,
    out: Tensor,
    form: Form,
    warps: int,
) -> None:
    groups, heads, queries, keys = math.prod(out.shape[:-2]), *out.shape[-3:]
    gpu.launch(
        logits_kernel,
        (groups * ceil_div(queries, form.queries) * ceil_div(keys, form.keys),),
        *sources,
        tuple(map(tiles.broadcast_view, axis_terms)),
        () if hidden is None else tiles.broadcast_view(hidden),
        *(out, heads, queries, keys, setting.prefix, *(1, *setting.q_grid)[-2:], *(1, *setting.k_grid)[-2:]),
        setting.scale,
        FORM=tiles.constants(form),
        num_warps=warps,
    )


def add_terms(
    logits: Tensor, axis_terms: Sequence[Tensor], hidden: Tensor | None, setting: Setting, out: Tensor
) -> None:
    queries, keys, warps = TUNE.get("add", (8, 256, 4) if logits.shape[-1] > 128 else (32, 64, 4))
    form = Form(tiles.real(logits.dtype), queries, keys, by_offset=True)
    _launch_logits(((), (), tiles.broadcast_view(logits)), axis_terms, hidden, setting, out, form, warps)


@lru_cache(maxsize=256)
def _sum_form(dtype: torch.dtype, k_grid: tuple[int, ...], by_offset: bool, elements: int, most: int) -> SumForm:
    planes, height, width = map(next_power_of_two, k_grid)
    columns = min(max(width, 8), most)
    rows = min(height, most // columns)
    return SumForm(tiles.real(dtype), elements // (rows * columns), planes, height // rows, rows, columns, by_offset)


def sum_terms(grad: Tensor, sums: Sequence[Tensor | None], setting: Setting, by_offset: bool = True) -> None:
    groups, heads, queries = math.prod(grad.shape[:-2]), *grad.shape[-3:-1]
    k_grid, sums = (1, 1, *setting.k_grid)[-3:], (None, None, *sums)[-3:]
    elements, most, warps = TUNE.get("sums", (4096, 1024, 4))
    form = _sum_form(grad.dtype, k_grid, by_offset, elements, most)
    gpu.launch(
        sums_kernel,
        (groups * ceil_div(queries, form.queries),),
        tiles.broadcast_view(grad),
        tuple([() if target is None else tiles.broadcast_view(target) for target in sums]),
        *(heads, queries, *(1, *setting.q_grid)[-2:], *k_grid),
        *[0 if target is None else target.shape[-1] for target in sums],
        FORM=tiles.constants(form),
        num_warps=warps,
    )


def _term_buffer(q: Tensor, setting: Setting) -> tuple[layout.Layout, Tensor, tuple[Tensor, ...]]:
    """Room for the terms or their gradient, and each axis's part of it."""
    chosen, (batch, heads, queries, _) = layout.choose(setting.k_grid, patches=False), q.shape
    buffer = q.new_empty((batch, heads, layout.round_up(queries, 16), chosen.columns), dtype=checks.working_dtype(q))
    return chosen, buffer, buffer.tensor_split([start * layout.GROUP for start in chosen.starts[1:-1]], 3)


def logits_forward(
    q: Tensor, k: Tensor, hidden: Tensor | None, positions: Positions, setting: Setting, out: Tensor
) -> None:
    chosen, buffer, axis_terms = _term_buffer(q, setting)
    terms.form_terms(q, positions, setting, chosen, setting.rel_scale, buffer)
    head, precision = tiles.width(q.shape[3]), TUNE.get("precision", tiles.precision(q.dtype, gpu.card(q)))
    side = min(max(16384 // ((head.first + head.second) * q.dtype.itemsize), 16), 64)
    side = next_power_of_two(side + 1) // 2
    queries, keys, warps = TUNE.get("logits", (side, side, 4))
    form = Form(tiles.real(q.dtype), queries, keys, False, setting.prefix > 0, head, precision)
    sources = tiles.view(terms.shifted(q, positions.content_bias)), tiles.view(k), ()
    _launch_logits(sources, axis_terms, hidden, setting, out, form, warps)


def _product(left: Tensor, right: Tensor, scale: float, like: Tensor) -> Tensor:
    """scale * left @ right, laid out as the gradient of `like`."""
    out, (batch, heads, count, inner) = layout.rows_like(like, like.shape[3]), left.shape
    head, precision = tiles.width(like.shape[3]), TUNE.get("precision", tiles.precision(like.dtype, gpu.card(like)))
    row_bytes = (head.first + head.second) * like.dtype.itemsize
    queries, keys, warps, stages = TUNE.get("product", (64, 32, 4, 3) if row_bytes <= 256 else (64, 16, 4, 2))
    gpu.launch(
        product_kernel,
        (batch * heads * ceil_div(count, queries),),
        *(tiles.broadcast_view(left), tiles.view(right), tiles.view(out), heads, count, inner, scale),
        FORM=tiles.constants(Form(tiles.real(like.dtype), queries, keys, head=head, precision=precision)),
        num_warps=warps,
        num_stages=stages,
    )
    return out


def logits_backward(
    q: Tensor, k: Tensor, positions: Positions, setting: Setting, grad: Tensor, needs: Sequence[bool]
) -> list[Tensor | None]:
    grad_q = _product(grad, k, setting.scale, q) if needs[0] or needs[3] else None
    grad_k = _product(grad.mT, terms.shifted(q, positions.content_bias), setting.scale, k) if needs[1] else None
    grads = [grad_q, grad_k, None, terms.content_bias_gradient(grad_q, positions) if needs[3] else None]
    if needs[0] or any(needs[4:]):
        chosen, buffer, sums = _term_buffer(q, setting)
        if prefix := setting.prefix:
            grad, sums = grad[:, :, prefix:, prefix:], tuple([part[:, :, prefix:] for part in sums])
        sum_terms(grad, sums, setting, by_offset=False)
        target = grad_q if needs[0] else None
        grads += terms.pass_back(q, positions, setting, chosen, setting.rel_scale, buffer, target, needs[4:])
    return grads
