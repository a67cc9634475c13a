"""Allocates what the attention kernels write, and launches them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ranvier.attention import layout
from ranvier.attention.arguments import Positions
from ranvier.attention.gpu import plans, terms, tiles
from ranvier.attention.gpu.scores import HOT
from ranvier.attention.gpu.splitting import operand
from ranvier.attention.positions import Setting

_NO_STRIDES = (0, 0, 0, 0)


def _prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    positions: Positions,
    setting: Setting,
    kept: Sequence[Any],
) -> tuple[plans.Problem, tuple[Any, ...]]:
    """The problem, and the arguments that start every kernel's. q stands in for tensors that will not be read."""
    queries = tiles.describe(q)
    parts = queries.parts
    if positions.tables and not kept:
        table = positions.tables[0].to(q.dtype).expand(*q.shape[:2], -1, -1)
        kept = [(operand(terms.shifted(q, positions.position_biases[0]), parts), operand(table, parts))]
    mask_view = (q, _NO_STRIDES) if mask is None else tiles.broadcast_view(mask)
    operands = (
        operand(terms.shifted(q, positions.content_bias), parts),
        operand(k, parts),
        operand(v, parts),
        mask_view,
        *(*kept, q, q)[:2],
        q if seed is None else seed,
    )
    mask_dtype = None if mask is None else mask.dtype
    padding = mask_dtype == torch.bool and mask_view[1][2] == 0
    return plans.Problem(queries, k.shape[2], v.shape[3], mask_dtype, padding, setting), operands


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
    """`kept` holds the terms and, for runs, the codes."""
    problem, operands = _prepare(q, k, v, mask, seed, positions, setting, kept)
    if kept:
        factor = setting.rel_scale / (setting.scale * HOT.value)
        terms.form_terms(q, problem.queries, positions, setting, layout.chosen(setting.k_grid), factor, *kept)
    plans.launch(problem, plans.FORWARD)(*operands, tiles.view(out), statistics)


def _band_gradients(
    grad_shifted: Tensor, table_sums: Tensor, grad_q: Any, positions: Positions, setting: Setting, needs: Sequence[bool]
) -> list[Tensor | None]:
    if needs[0]:
        grad_q.add_(grad_shifted, alpha=setting.rel_scale)
    return [
        (table_sums * setting.rel_scale).to(positions.tables[0].dtype) if needs[6] else None,
        terms.bias_gradient(grad_shifted, positions.position_biases[0]) * setting.rel_scale if needs[7] else None,
    ]


def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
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
    means, grad_view, unread = (
        statistics.new_empty((groups, rows)),
        operand(grad, problem.queries.parts),
        (q, _NO_STRIDES),
    )

    through_q = needs[0] or any(needs[5:])
    bands = bool(positions.tables) and not kept
    grad_q = layout.rows_like(q, q.shape[3]) if through_q or needs[3] else None
    grad_terms: Any = operands[4]
    if through_q and kept:
        chosen = layout.chosen(setting.k_grid)
        grad_terms = q.new_empty(kept[0].shape, dtype=statistics.dtype if chosen.patches else q.dtype)
    elif through_q and bands:
        grad_shifted = statistics.new_empty(q.shape)
        table_sums = statistics.new_zeros(positions.tables[0].shape) if needs[6] else statistics
        grad_terms = tiles.view(grad_shifted), tiles.broadcast_view(table_sums)
    if needs[3]:
        # Scores that share an entry of the mask add to it in no fixed order.
        shape = (*q.shape[:3], k.shape[2]) if torch.are_deterministic_algorithms_enabled() else mask.shape
        mask_sums = statistics.new_zeros(shape)
    plans.launch(problem, plans.BY_QUERIES, through_q, bands and needs[6], needs[3])(
        *(*operands, tiles.view(out), statistics, grad_view, means),
        unread if grad_q is None else tiles.view(grad_q),
        grad_terms,
        tiles.broadcast_view(mask_sums) if needs[3] else unread,
    )
    grad_mask = mask_sums.sum_to_size(mask.shape).to(mask.dtype) if needs[3] else None

    def by_keys() -> list[Tensor | None]:
        grad_k = layout.rows_like(k, k.shape[3]) if needs[1] else None
        grad_v = layout.rows_like(v, v.shape[3]) if needs[2] else None
        if needs[1] or needs[2]:
            plans.launch(problem, plans.BY_KEYS, needs[1], needs[2])(
                *(*operands, statistics, grad_view, means),
                unread if grad_k is None else tiles.view(grad_k),
                unread if grad_v is None else tiles.view(grad_v),
            )
        return [grad_k, grad_v]

    # The long kernel goes first, to hide the host's work for the short ones. On a large grid it waits instead for the
    # memory of the terms' gradient.
    key_grads = None if through_q and kept and chosen.patches else by_keys()
    grad_positions = [terms.bias_gradient(grad_q, positions.content_bias) if needs[5] else None]
    if through_q and kept:
        target, factor = grad_q if needs[0] else None, setting.rel_scale / HOT.value
        grad_positions += terms.pass_back(
            q, problem.queries, positions, setting, chosen, factor, grad_terms, target, needs[6:]
        )
    elif through_q and bands:
        grad_positions += _band_gradients(grad_shifted, table_sums, grad_q, positions, setting, needs)
    del grad_terms
    return [grad_q, *(key_grads or by_keys()), grad_mask, None, *grad_positions]
