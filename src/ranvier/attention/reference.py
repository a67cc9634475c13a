"""The formulas in plain PyTorch, with every score written out."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ranvier.attention import dropout
from ranvier.attention.positions import HIDDEN, Setting, coordinates, index_map
from ranvier.runtime import checks


def _bias(products: Sequence[Tensor], indices: Sequence[Tensor | None], setting: Setting) -> Tensor:
    """From each query's products with all the rows of each table, the sum of the axis terms of each pair."""
    device, terms = products[0].device, []
    queries, keys = (torch.arange(math.prod(grid), device=device) for grid in (setting.q_grid, setting.k_grid))
    for axis, (product, index) in enumerate(zip(products, indices, strict=True)):
        if index is None:
            kind = "ratio" if setting.ratio else "offset"
            index = index_map(kind, setting.q_grid[axis], setting.k_grid[axis], device)
        rows = index.long()[coordinates(setting.q_grid, axis, queries)]
        term = product.gather(-1, rows.expand(*product.shape[:-1], -1))
        terms.append(term[..., coordinates(setting.k_grid, axis, keys)])
    return torch.nn.functional.pad(sum(terms[1:], terms[0]), (setting.prefix, 0, setting.prefix, 0))


def _scores(
    q: Tensor,
    k: Tensor,
    tables: Sequence[Tensor],
    indices: Sequence[Tensor | None],
    content_bias: Tensor | None,
    position_biases: Sequence[Tensor | None],
    setting: Setting,
) -> Tensor:
    dtype = checks.working_dtype(q)

    def shifted(bias: Tensor | None) -> Tensor:
        return q.to(dtype) if bias is None else q.to(dtype) + bias.to(dtype)[:, None]

    products = [
        shifted(bias)[:, :, setting.prefix :] @ table.to(dtype).mT
        for table, bias in zip(tables, position_biases, strict=True)
    ]
    content = shifted(content_bias) @ k.to(dtype).mT
    return setting.scale * content + setting.rel_scale * _bias(products, indices, setting)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tables: Sequence[Tensor],
    indices: Sequence[Tensor | None],
    content_bias: Tensor | None,
    position_biases: Sequence[Tensor | None],
    mask: Tensor | None,
    seed: Tensor | None,
    setting: Setting,
) -> Tensor:
    scores = _scores(q, k, tables, indices, content_bias, position_biases, setting)
    queries, keys = scores.shape[-2:]
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask.to(scores.dtype)
    if setting.causal:
        future = torch.ones(queries, keys, dtype=torch.bool, device=q.device).triu(keys - queries + 1)
        scores = scores.masked_fill(future, -math.inf)
    blind = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0.0).softmax(-1).masked_fill(blind, 0.0)
    if seed is not None:
        weights = weights * dropout.kept(seed, weights.shape, setting.dropout) * dropout.gain(setting.dropout)
    return (weights @ v.to(weights.dtype)).to(q.dtype)


def logits(
    q: Tensor,
    k: Tensor,
    tables: Sequence[Tensor],
    indices: Sequence[Tensor | None],
    content_bias: Tensor | None,
    position_biases: Sequence[Tensor | None],
    hidden: Tensor | None,
    setting: Setting,
) -> Tensor:
    scores = _scores(q, k, tables, indices, content_bias, position_biases, setting)
    return (scores if hidden is None else scores + HIDDEN * hidden).to(q.dtype)


def add(logits: Tensor, terms: Sequence[Tensor], hidden: Tensor | None, setting: Setting) -> Tensor:
    dtype = checks.working_dtype(logits)
    total = logits.to(dtype) + _bias([term.to(dtype) for term in terms], [None] * len(terms), setting)
    return (total if hidden is None else total + HIDDEN * hidden).to(logits.dtype)
