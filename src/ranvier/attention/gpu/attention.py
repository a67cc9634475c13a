"""Chooses the attention kernels' tiles, and launches them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ranvier.attention import dropout, layout
from ranvier.attention.arguments import Positions
from ranvier.attention.gpu import by_keys, by_queries, terms, tiles
from ranvier.attention.gpu.scores import HOT
from ranvier.attention.positions import Setting
from ranvier.runtime import gpu
from ranvier.runtime.strides import ceil_div


@dataclass(frozen=True)
class Form:
    """What an attention kernel is compiled for. A tile is `queries` by `keys`; `remainder` is the odd tile's size."""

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
    patch_height: int
    patch_width: int
    ragged: bool
    axes: int
    prefixed: bool
    bool_mask: bool
    float_mask: bool
    causal: bool
    dropout: bool
    term_gradient: bool = False
    mask_gradient: bool = False
    key_gradient: bool = False
    value_gradient: bool = False


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None


class Problem(NamedTuple):
    """All that the choice of kernels depends on."""

    card: gpu.Card
    dtype: torch.dtype
    precision: str
    heads: int
    queries: int
    keys: int
    head_size: int
    value_size: int
    mask_dtype: torch.dtype | None
    setting: Setting


class Plan(NamedTuple):
    """`tiles` is the number of programs a head."""

    tiles: int
    numbers: tuple[Any, ...]
    constants: dict[str, Any]


TUNE: dict[str, Any] = {}


def _tiling(problem: Problem, kernel: str, patches: bool) -> Tiling:
    if kernel in TUNE:
        return Tiling(*TUNE[kernel])
    row_bytes = max(tiles.width(size, False).first for size in (problem.head_size, problem.value_size))
    row_bytes *= problem.dtype.itemsize
    roomy = problem.card.shared_memory > 200_000
    if problem.dtype.itemsize == 2 and row_bytes <= (256 if roomy else 128):
        stages = 3 if roomy and row_bytes <= 128 else 2
        if not patches:
            return Tiling(64, 64, 4, stages)
        return Tiling(64, 128, 8, stages) if kernel == "keys" else Tiling(128, 64, 8, stages)
    if roomy and row_bytes <= 512 and problem.dtype.itemsize <= 4:
        walked = 64 if row_bytes <= 256 and kernel == "forward" else 32
        stages = 2 if problem.dtype.itemsize == 2 else 1
        return Tiling(walked, 64, 4, stages) if kernel == "keys" else Tiling(64, walked, 4, stages)
    side = 32 if row_bytes <= 256 else 16
    return Tiling(side, side, 4, 1)


@lru_cache(maxsize=1024)
def _plan(problem: Problem, kernel: str, *gradients: bool) -> Plan:
    setting, k_grid = problem.setting, problem.setting.k_grid
    chosen = layout.choose(k_grid) if k_grid else layout.Layout(False, (0,))
    tiling = _tiling(problem, kernel, chosen.patches)
    planes, height, width = (1, 1, 1, *k_grid)[-3:]
    patch_width = 16 if tiling.keys > 64 else 8
    patch_height = tiling.keys // patch_width
    if kernel == "keys":
        step, walked = tiling.queries, problem.queries
        count = ceil_div(problem.keys, tiling.keys)
        if chosen.patches:
            count = planes * ceil_div(height, patch_height) * ceil_div(width, patch_width)
            count += ceil_div(setting.prefix, tiling.keys)
    else:
        step, walked = tiling.keys, 1 if chosen.patches else problem.keys
        count = ceil_div(problem.queries, tiling.queries)
    columns = chosen.columns
    if chosen.patches:
        columns = 16 if len(k_grid) == 2 and patch_width == 8 else 32
    form = Form(
        head=tiles.width(problem.head_size, TUNE.get("split", True)),
        values=tiles.width(problem.value_size, TUNE.get("split", True)),
        columns=tiles.width(columns),
        real=tiles.real(problem.dtype),
        precision=problem.precision,
        queries=tiling.queries,
        keys=tiling.keys,
        remainder=16 if (walked - 1) % step < 16 else step,
        runs=bool(k_grid) and not chosen.patches,
        patches=chosen.patches,
        patch_height=patch_height,
        patch_width=patch_width,
        ragged=chosen.patches and bool(height % patch_height or width % patch_width),
        axes=len(k_grid) if chosen.patches else 0,
        prefixed=setting.prefix > 0 and (chosen.patches or kernel == "keys"),
        bool_mask=problem.mask_dtype == torch.bool,
        float_mask=problem.mask_dtype not in (None, torch.bool),
        causal=setting.causal,
        dropout=setting.dropout > 0,
    )
    if kernel == "queries":
        form = replace(form, term_gradient=gradients[0], mask_gradient=gradients[1])
    elif kernel == "keys":
        form = replace(form, key_gradient=gradients[0], value_gradient=gradients[1])
    numbers = (
        *(problem.heads, problem.queries, problem.keys, setting.prefix, planes, height, width),
        *(0, 0, *chosen.starts)[-3:],
        *(dropout.threshold(setting.dropout), setting.scale, dropout.gain(setting.dropout)),
    )
    constants = {"FORM": tiles.constants(form), "num_warps": tiling.warps, "num_stages": tiling.stages}
    if tiling.registers:
        constants["maxnreg"] = tiling.registers
    return Plan(count, numbers, constants)


_layout = lru_cache(maxsize=1024)(layout.choose)


def _prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    positions: Positions,
    setting: Setting,
    kept: Sequence[Tensor],
) -> tuple[Problem, tuple[Any, ...]]:
    """The problem, and the arguments that start every kernel's. q stands in for tensors that a kernel will not read."""
    card, (_, heads, queries, size) = gpu.card(q), q.shape
    precision, mask_dtype = tiles.precision(q.dtype, card), None if mask is None else mask.dtype
    problem = Problem(card, q.dtype, precision, heads, queries, k.shape[2], size, v.shape[3], mask_dtype, setting)
    operands = (
        tiles.view(terms.shifted(q, positions.content_bias)),
        tiles.view(k),
        tiles.view(v),
        (q, _NO_STRIDES) if mask is None else tiles.broadcast_view(mask),
        *(*kept, q, q)[:2],
        q if seed is None else seed,
    )
    return problem, operands


_NO_STRIDES = (0, 0, 0, 0)


def _launch(kernel: Any, plan: Plan, groups: int, *args: Any) -> None:
    gpu.launch(kernel, (groups * plan.tiles,), *args, *plan.numbers, **plan.constants)


def attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    positions: Positions,
    setting: Setting,
    out: Tensor,
    statistics: Tensor,
    *kept: Tensor,
) -> None:
    if kept:
        factor = setting.rel_scale / (setting.scale * HOT.value)
        terms.form_terms(q, positions, setting, _layout(setting.k_grid), factor, *kept)
    problem, operands = _prepare(q, k, v, mask, seed, positions, setting, kept)
    plan = _plan(problem, "forward")
    _launch(by_queries.attention_kernel, plan, statistics.shape[0], *operands, tiles.view(out), statistics)


def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    positions: Positions,
    setting: Setting,
    grad: Tensor,
    needs: Sequence[bool],
    out: Tensor,
    statistics: Tensor,
    *kept: Tensor,
) -> list[Tensor | None]:
    problem, operands = _prepare(q, k, v, mask, seed, positions, setting, kept)
    groups, _, rows = statistics.shape
    means, grad_view, unused = statistics.new_empty((groups, rows)), tiles.view(grad), (q, _NO_STRIDES)

    through_q = needs[0] or any(needs[5:])
    grad_q = layout.rows_like(q, q.shape[3]) if through_q or needs[3] else None
    grad_terms = mask_sums = None
    if through_q and kept:
        chosen = _layout(setting.k_grid)
        grad_terms = q.new_empty(kept[0].shape, dtype=statistics.dtype if chosen.patches else q.dtype)
    if needs[3] and mask is not None:
        # Pairs that share an entry of the mask add to it in no fixed order.
        shape = (*q.shape[:3], k.shape[2]) if torch.are_deterministic_algorithms_enabled() else mask.shape
        mask_sums = statistics.new_zeros(shape)
    _launch(
        by_queries.query_gradient_kernel,
        _plan(problem, "queries", through_q, needs[3]),
        groups,
        *(*operands, tiles.view(out), statistics, grad_view, means),
        unused if grad_q is None else tiles.view(grad_q),
        q if grad_terms is None else grad_terms,
        unused if mask_sums is None else tiles.broadcast_view(mask_sums),
    )
    grad_mask = None if mask is None or mask_sums is None else mask_sums.sum_to_size(mask.shape).to(mask.dtype)
    grad_positions = [terms.content_bias_gradient(grad_q, positions) if needs[5] else None]
    if grad_terms is not None:
        target, factor = grad_q if needs[0] else None, setting.rel_scale / HOT.value
        grad_positions += terms.pass_back(q, positions, setting, chosen, factor, grad_terms, target, needs[6:])
        del grad_terms  # its memory can now hold the other gradients

    grad_k = layout.rows_like(k, k.shape[3]) if needs[1] else None
    grad_v = layout.rows_like(v, v.shape[3]) if needs[2] else None
    if needs[1] or needs[2]:
        _launch(
            by_keys.key_gradient_kernel,
            _plan(problem, "keys", needs[1], needs[2]),
            groups,
            *(*operands, statistics, grad_view, means),
            unused if grad_k is None else tiles.view(grad_k),
            unused if grad_v is None else tiles.view(grad_v),
        )
    return [grad_q, grad_k, grad_v, grad_mask, None, *grad_positions]
