"""Chooses the attention kernels' tiles, once for each shape."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from ranvier.attention import dropout, layout
from ranvier.attention.gpu import by_keys, by_queries, tiles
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
    real: Any
    precision: str
    queries: int
    keys: int
    remainder: int
    runs: bool
    patches: bool
    bands: bool
    patch_height: int
    patch_width: int
    ragged: bool
    axes: int
    prefixed: bool
    bool_mask: bool
    float_mask: bool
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
    queries: tiles.Queries
    keys: int
    value_size: int
    mask_dtype: torch.dtype | None
    setting: Setting


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None
    held: int = 0


TUNE: dict[str, Any] = {}


# The fastest on an H100 in 16 bits, for FORWARD, BY_QUERIES and BY_KEYS.
_FEW_KEYS = Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 4, 128), Tiling(32, 64, 4, 3, 168, 1)
_MANY_KEYS = Tiling(128, 64, 8, 4, 128, 1), Tiling(128, 64, 8, 3, 128), Tiling(64, 64, 4, 3, None, 2)
_MANY_COLUMNS = Tiling(128, 64, 8, 2, 128), Tiling(128, 32, 8, 3, 128), Tiling(64, 64, 4, 3)
_WIDE_RUNS = Tiling(128, 64, 8, 2, 128), Tiling(64, 32, 4, 3, 168), Tiling(32, 64, 4, 3, None, 2)
_WIDE_PATCHES = Tiling(128, 64, 8, 3, 128), Tiling(64, 64, 4, 2, 168), Tiling(64, 64, 4, 3)
_SQUARE = Tiling(64, 64, 4, 2)
_SMALLER = Tiling(32, 32, 4, 2), Tiling(32, 32, 4, 1), Tiling(16, 16, 4, 1)


def _shared_memory(problem: Problem, kernel: int, tiling: Tiling, columns: int, bands: bool) -> int:
    """An upper estimate, in bytes."""
    head, values = (tiles.width(size).padded for size in (problem.queries.shape[3], problem.value_size))
    own, walked = (tiling.keys, tiling.queries) if kernel == BY_KEYS else tiling[:2]
    own_row = head * (1 + bands) + columns + values * (kernel != FORWARD)
    walked_row = head * (1 + bands * (1 + kernel)) + values + columns * (2 if kernel == BY_QUERIES else 1)
    copies = tiling.stages + (1.5 if problem.queries.precision == "bf16x6" else 0)
    scores = own * walked * (tiling.stages * (problem.mask_dtype or torch.bool).itemsize + 4 * bands)
    return int((own * own_row + copies * walked * walked_row) * problem.queries.dtype.itemsize) + scores


def _tiling(problem: Problem, kernel: int, columns: int, patches: bool, bands: bool) -> Tiling:
    if (name := ("forward", "queries", "keys")[kernel]) in TUNE:
        return Tiling(*TUNE[name])
    shape, dtype, card, _ = problem.queries
    size = max(tiles.width(size).padded for size in (shape[3], problem.value_size))
    best = _SQUARE
    if dtype.itemsize == 2 and size <= 128 and card.capability == 90 and not bands:
        if size <= 64:
            best = (_MANY_KEYS if patches else _FEW_KEYS if columns <= 32 else _MANY_COLUMNS)[kernel]
        else:
            best = (_WIDE_PATCHES if patches else _WIDE_RUNS)[kernel]
        if size > 96 or problem.mask_dtype or problem.setting.dropout:
            best = best._replace(registers=None, held=0)
    elif bands and (kernel != FORWARD or size * dtype.itemsize > 128):
        best = Tiling(32, 32, 2 if size <= 64 else 4, 2)
    elif size * dtype.itemsize > 256:
        best = Tiling(32, 64, 4, 2) if kernel == BY_KEYS else Tiling(64, 32, 4, 2)
    choices = (best, best._replace(stages=2), *_SMALLER) if dtype != torch.float64 else _SMALLER[1:]
    fitting = [t for t in choices if _shared_memory(problem, kernel, t, columns, bands) <= card.shared_memory]
    return fitting[0] if fitting else _SMALLER[-1]


@lru_cache(maxsize=1024)
def launch(problem: Problem, kernel: int, *gradients: bool) -> gpu.Launch:
    """`gradients` says which are wanted: (terms, table, mask) for BY_QUERIES, and (k, v) for BY_KEYS."""
    setting, k_grid, (batch, heads, queries, size) = problem.setting, problem.setting.k_grid, problem.queries.shape
    bands = len(k_grid) == 1
    chosen = layout.choose(k_grid) if k_grid and not bands else layout.Layout(False, (0,))
    tiling = _tiling(problem, kernel, 32 if chosen.patches else chosen.columns, chosen.patches, bands)
    planes, height, width = (1, 1, 1, *k_grid)[-3:]
    patch_width = 16 if tiling.keys > 64 else 8
    patch_height = tiling.keys // patch_width
    if kernel != BY_KEYS:
        step, walked, count = tiling.keys, 1 if chosen.patches else problem.keys, ceil_div(queries, tiling.queries)
    elif chosen.patches:
        step, walked = tiling.queries, queries
        count = planes * ceil_div(height, patch_height) * ceil_div(width, patch_width) + ceil_div(
            setting.prefix, tiling.keys
        )
    else:
        step, walked, count = tiling.queries, queries, ceil_div(problem.keys, tiling.keys)
    # ptxas 12.8 can lose a descriptor that a 16-wide product shares with a loop that is not pipelined.
    narrow = (walked - 1) % step < 16 and not bands and tiling.stages > 1
    patch_columns = 16 if len(k_grid) == 2 and patch_width == 8 else 32
    form = Form(
        head=tiles.width(size),
        values=tiles.width(problem.value_size),
        columns=tiles.width(patch_columns if chosen.patches else chosen.columns),
        real=tiles.real(problem.queries.dtype),
        precision=problem.queries.precision,
        queries=tiling.queries,
        keys=tiling.keys,
        remainder=16 if narrow else step,
        runs=chosen.columns > 0 and not chosen.patches,
        patches=chosen.patches,
        bands=bands,
        patch_height=patch_height,
        patch_width=patch_width,
        ragged=chosen.patches and bool(height % patch_height or width % patch_width),
        axes=len(k_grid) if chosen.patches else 0,
        prefixed=setting.prefix > 0 and (chosen.patches or bands or kernel == BY_KEYS),
        bool_mask=problem.mask_dtype == torch.bool,
        float_mask=problem.mask_dtype not in (None, torch.bool),
        causal=setting.causal,
        dropout=setting.dropout > 0,
        held=tiling.held,
        unshifted=kernel == FORWARD
        and problem.queries.dtype == torch.bfloat16
        and problem.mask_dtype is None
        and TUNE.get("unshifted", chosen.patches),
        prefetch=tiling == _FEW_KEYS[FORWARD]
        and kernel == FORWARD
        and problem.queries.card.capability == 90
        and not bands
        and not gpu.INTERPRETED,
    )
    if kernel == BY_QUERIES:
        form = replace(form, term_gradient=gradients[0], table_gradient=gradients[1], mask_gradient=gradients[2])
    elif kernel == BY_KEYS:
        form = replace(form, key_gradient=gradients[0], value_gradient=gradients[1])
    sizes = heads, queries, problem.keys, setting.prefix, planes, height, width, *(0, 0, *chosen.starts)[-3:]
    return gpu.Launch(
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
