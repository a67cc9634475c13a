"""Chooses the attention kernels' tiles, once for each shape."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from ranvier.attention import dropout, layout
from ranvier.attention.gpu import by_keys, by_queries, replay, tiles
from ranvier.attention.layout import GROUP, Layout
from ranvier.attention.positions import Setting
from ranvier.runtime import gpu
from ranvier.runtime.strides import ceil_div

FORWARD, BY_QUERIES, BY_KEYS = range(3)
_KERNELS = by_queries.attention_kernel, by_queries.query_gradient_kernel, by_keys.key_gradient_kernel


@dataclass(frozen=True)
class Form:
    """What an attention kernel is compiled for. A tile is `queries` by `keys`; `remainder` is the odd tile's size.

    At most one of `runs`, `patches` and `bands` is true: see `layout`. With none, there are no terms.
    """

    head: tiles.Width
    values: tiles.Width
    columns: tiles.Width
    dtype: Any
    real: Any
    parts: int
    queries: int
    keys: int
    remainder: int
    runs: bool
    patches: bool
    bands: bool
    patch_height: int
    ragged: bool
    axes: int
    prefixed: bool
    bool_mask: bool
    padding_mask: bool
    float_mask: bool
    in_eights: bool
    causal: bool
    dropout: bool
    held: int
    unshifted: bool
    prefetch: bool
    term_gradient: bool = False
    table_gradient: bool = False
    mask_gradient: bool = False
    key_gradient: bool = False
    value_gradient: bool = False


class Problem(NamedTuple):
    """A `padding_mask` is boolean and the same for every query."""

    queries: tiles.Queries
    keys: int
    value_size: int
    mask_dtype: torch.dtype | None
    padding_mask: bool
    setting: Setting

    @property
    def bands(self) -> bool:
        return len(self.setting.k_grid) == 1

    @property
    def layout(self) -> Layout:
        return layout.choose(self.setting.k_grid) if len(self.setting.k_grid) > 1 else Layout(False, (0,))

    @property
    def columns(self) -> int:
        """How many columns of terms a tile multiplies."""
        if not self.layout.patches:
            return self.layout.columns
        return 16 if len(self.setting.k_grid) == 2 else 32


class Tiling(NamedTuple):
    """`registers` caps them, so that more programs run at once. `held` counts the program's own tiles kept in them."""

    queries: int
    keys: int
    warps: int = 4
    stages: int = 2
    registers: int | None = None
    held: int = 0
    prefetch: bool = False


# The fastest on an H100, for FORWARD, BY_QUERIES and BY_KEYS. Wide heads are those over 64.
_FEW_COLUMNS = Tiling(64, 64, prefetch=True), Tiling(64, 32, 4, 4, 128), Tiling(32, 64, 4, 3, 168, 1)
_MANY_COLUMNS = Tiling(128, 64, 8, 2, 128), Tiling(128, 32, 8, 3, 128), Tiling(64, 64, 4, 3)
_PATCHES = Tiling(128, 64, 8, 4, 128, 1), Tiling(128, 64, 8, 3, 128), Tiling(64, 64, 4, 3, None, 2)
_WIDE_RUNS = Tiling(128, 64, 8, 2, 128), Tiling(64, 32, 4, 3, 168), Tiling(32, 64, 4, 3, None, 2)
_WIDE_PATCHES = Tiling(128, 64, 8, 3, 128), Tiling(64, 64, 4, 2, 168), Tiling(64, 64, 4, 3)
_BANDS = Tiling(64, 64), Tiling(32, 32, 2), Tiling(32, 32, 2)
_FLOAT32 = Tiling(128, 64, 8), Tiling(64, 32), Tiling(64, 64)
_SQUARE = Tiling(64, 64), Tiling(64, 64), Tiling(64, 64)
_OBLONG = Tiling(64, 32), Tiling(64, 32), Tiling(32, 64)
_SMALL = Tiling(32, 32), Tiling(32, 32, stages=1), Tiling(16, 16, stages=1)


def _preferred(problem: Problem, kernel: int) -> list[Tiling]:
    shape, dtype, card, _ = problem.queries
    size, chosen = max(tiles.width(size).padded for size in (shape[3], problem.value_size)), problem.layout
    if size * dtype.itemsize > 512 and kernel != FORWARD:
        return [_SMALL[-1]]  # any larger spills most of its registers
    if dtype == torch.float64:
        return []
    if problem.bands:
        return [_BANDS[kernel]] if size * dtype.itemsize <= 128 else []
    oblong = [_OBLONG[kernel], _OBLONG[kernel]._replace(stages=1)]
    if dtype.itemsize > 2 or size > 128:
        return [_FLOAT32[kernel], *oblong] if chosen.patches and size <= 64 and card.capability == 90 else oblong
    if card.capability != 90:
        return [_SQUARE[kernel], *oblong]
    if size > 64:
        best = (_WIDE_PATCHES if chosen.patches else _WIDE_RUNS)[kernel]
    else:
        best = (_PATCHES if chosen.patches else _FEW_COLUMNS if chosen.columns <= 32 else _MANY_COLUMNS)[kernel]
    if size > 96 or (problem.mask_dtype and not problem.padding_mask) or problem.setting.dropout:
        best = best._replace(registers=None, held=0)
    return [best, best._replace(stages=2), *oblong]


def _shared_memory(problem: Problem, kernel: int, tiling: Tiling) -> int:
    """An upper estimate, in bytes."""
    head, values = (tiles.width(size).padded for size in (problem.queries.shape[3], problem.value_size))
    own, walked = (tiling.keys, tiling.queries) if kernel == BY_KEYS else tiling[:2]
    parts, itemsize, bands = problem.queries.parts, problem.queries.dtype.itemsize, problem.bands
    element = 2 * parts if parts > 1 else itemsize
    columns = problem.columns
    own_row = head * (1 + bands) + values * (kernel != FORWARD) + columns
    walked_row = head * (1 + bands * (1 + kernel)) + values + columns * (2 if kernel == BY_QUERIES else 1)
    per_score = tiling.stages * (problem.mask_dtype.itemsize if problem.mask_dtype else 0) + 4 * bands
    return (own * own_row + tiling.stages * walked * walked_row) * element + own * walked * per_score + 4096


def _tiling(problem: Problem, kernel: int) -> Tiling:
    for tiling in (*_preferred(problem, kernel), *_SMALL):
        if _shared_memory(problem, kernel, tiling) <= problem.queries.card.shared_memory:
            break
    return tiling


def _form(problem: Problem, kernel: int, tiling: Tiling) -> Form:
    (*_, queries, size), dtype, _, parts = problem.queries
    setting, chosen, patch_height = problem.setting, problem.layout, tiling.keys // GROUP
    step, walked = (tiling.queries, queries) if kernel == BY_KEYS else (tiling.keys, problem.keys)
    if chosen.patches and kernel != BY_KEYS:
        remainder = min(step, 32)
    else:
        # ptxas 12.8 can lose a descriptor that a 16-wide product shares with a loop that is not pipelined.
        remainder = 16 if (walked - 1) % step < 16 and tiling.stages > 1 and not problem.bands else step
    key_steps = (setting.prefix, setting.k_grid[-1]) if chosen.patches else (problem.keys,)
    return Form(
        head=replace(tiles.width(size), parts=parts),
        values=replace(tiles.width(problem.value_size), parts=parts),
        columns=tiles.width(problem.columns),
        dtype=gpu.DTYPES[dtype],
        real=tiles.real(dtype),
        parts=parts,
        queries=tiling.queries,
        keys=tiling.keys,
        remainder=remainder,
        runs=chosen.columns > 0 and not chosen.patches,
        patches=chosen.patches,
        bands=problem.bands,
        patch_height=patch_height,
        ragged=chosen.patches and bool(setting.k_grid[-2] % patch_height or setting.k_grid[-1] % GROUP),
        axes=len(setting.k_grid) if chosen.patches else 0,
        prefixed=setting.prefix > 0 and (chosen.patches or problem.bands or kernel == BY_KEYS),
        bool_mask=problem.mask_dtype == torch.bool,
        padding_mask=problem.padding_mask,
        float_mask=problem.mask_dtype not in (None, torch.bool),
        in_eights=problem.mask_dtype is not None and not any(size % 8 for size in key_steps),
        causal=setting.causal,
        dropout=setting.dropout > 0,
        held=tiling.held,
        # Weights with no shift need float32's range, and pay for their second code path only on long walks.
        unshifted=kernel == FORWARD and chosen.patches and dtype == torch.bfloat16 and problem.mask_dtype is None,
        prefetch=tiling.prefetch and not gpu.INTERPRETED,
    )


@lru_cache(maxsize=1024)
def launch(problem: Problem, kernel: int, *gradients: bool) -> replay.Launch:
    """`gradients` says which are wanted: (terms, table, mask) for BY_QUERIES, and (k, v) for BY_KEYS."""
    setting, tiling, (batch, heads, queries, _) = problem.setting, _tiling(problem, kernel), problem.queries.shape
    form, grid = _form(problem, kernel, tiling), (1, 1, 1, *setting.k_grid)[-3:]
    count = ceil_div(queries, form.queries)
    if kernel == BY_QUERIES:
        form = replace(form, term_gradient=gradients[0], table_gradient=gradients[1], mask_gradient=gradients[2])
    elif kernel == BY_KEYS:
        form = replace(form, key_gradient=gradients[0], value_gradient=gradients[1])
        patches = math.prod(map(ceil_div, grid, (1, form.patch_height, GROUP))) if form.patches else 0
        count = patches + ceil_div(setting.prefix if form.patches else problem.keys, form.keys)
    sizes = heads, queries, problem.keys, setting.prefix, *grid, *(0, 0, *problem.layout.starts)[-3:]
    return replay.Launch(
        _KERNELS[kernel],
        (batch * heads * count,),
        **dict(zip(by_queries.SIZES, (*sizes, dropout.threshold(setting.dropout)), strict=True)),
        scale=setting.scale,
        band_scale=setting.rel_scale / setting.scale,
        gain=dropout.gain(setting.dropout),
        FORM=tiles.constants(form),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **({"maxnreg": tiling.registers} if tiling.registers else {}),
    )
