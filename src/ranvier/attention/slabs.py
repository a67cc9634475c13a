"""The GPU's way for grids on which one axis holds nearly all the tokens, where bands do not apply.

There a query has about as many axis terms as scores. So the queries go in slabs: each slab's terms are summed into a
mask for the attention kernel, and are formed again for the backward pass. Memory stays linear in the tokens.
"""

import math

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ranvier.attention import dropout, ops
from ranvier.attention.arguments import Positions
from ranvier.attention.positions import HIDDEN, Setting, coordinates, rows_between
from ranvier.runtime import checks

#: A slab has about this many scores, and at least `_LEAST_QUERIES` queries.
SLAB_SCORES = 2**25
_LEAST_QUERIES = 128


def _shifted(q: Tensor, bias: Tensor | None) -> Tensor:
    wide = q.to(checks.working_dtype(q))
    return wide if bias is None else wide + bias.to(wide.dtype)[:, None]


def _products(q: Tensor, axis: int, positions: Positions, setting: Setting) -> Tensor:
    """Each query's term for every row of an axis's table."""
    shifted = _shifted(q, positions.position_biases[axis])
    return shifted @ (setting.rel_scale * positions.tables[axis].to(shifted.dtype)).mT


def _bias(q: Tensor, first: int, keys: int, positions: Positions, setting: Setting) -> Tensor:
    """The summed terms of the queries `q`, of which the first is number `first`, against the first `keys` keys."""
    prefix = setting.prefix
    i = torch.arange(first - prefix, first - prefix + q.shape[2], device=q.device)[:, None]
    j = torch.arange(-prefix, keys - prefix, device=q.device)
    terms = []
    for axis, table in enumerate(positions.tables):
        index, products = positions.indices[axis], _products(q, axis, positions, setting)
        p, r = coordinates(setting.q_grid, axis, i), coordinates(setting.k_grid, axis, j)
        if index is None:
            rows = rows_between(setting.ratio, p, r, setting.q_grid[axis], setting.k_grid[axis])
        else:
            # A row outside the table reads a column of NaN.
            products, rows = torch.nn.functional.pad(products, (0, 1), value=math.nan), index[p, r].long()
            rows = torch.where((rows >= 0) & (rows < table.shape[-2]), rows, table.shape[-2])
        terms.append(products.gather(-1, rows.expand(*q.shape[:2], -1, -1)))
    total = sum(terms[1:], terms[0])
    return torch.where((i >= 0) & (j >= 0), total, 0.0) if prefix else total


def attention(
    q: Tensor, k: Tensor, v: Tensor, positions: Positions, mask: Tensor | None, seed: Tensor | None, setting: Setting
) -> Tensor:
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    step = max(SLAB_SCORES // (batch * heads * keys) // _LEAST_QUERIES, 1) * _LEAST_QUERIES
    content_only = Positions([], [], positions.content_bias, [])

    def slab(q: Tensor, first: int) -> Tensor:
        last = first + q.shape[2]
        seen = last + keys - queries if setting.causal else keys
        if seen <= 0:
            return q.new_zeros(*q.shape[:3], v.shape[3])
        bias = _bias(q, first, seen, positions, setting)
        if mask is not None:
            part = torch.atleast_2d(mask)
            part = (part if part.shape[-2] == 1 else part[..., first:last, :])[..., :seen]
            bias = bias.masked_fill(~part, -math.inf) if part.dtype == torch.bool else bias + part
        own_seed = None if seed is None else dropout.skip_queries(seed, first)
        plain = setting._replace(q_grid=(), k_grid=(), prefix=0)
        return ops.attention(q, k[:, :, :seen], v[:, :, :seen], content_only, bias, own_seed, plain, "triton")

    if step >= queries:
        return slab(q, 0)
    parts = [
        checkpoint(slab, part, number * step, use_reentrant=False, preserve_rng_state=False)
        for number, part in enumerate(q.split(step, 2))
    ]
    return torch.cat(parts, 2)


def logits(q: Tensor, k: Tensor, positions: Positions, hidden: Tensor | None, setting: Setting) -> Tensor:
    content = (_shifted(q, positions.content_bias) * setting.scale).to(q.dtype) @ k.mT
    if setting.ratio or setting.prefix or positions.indices[0] is not None:
        total = content + _bias(q, 0, k.shape[2], positions, setting)
        return (total if hidden is None else torch.add(total, hidden, alpha=HIDDEN)).to(q.dtype)
    terms = [_products(q, axis, positions, setting) for axis in range(len(setting.q_grid))]
    used = [term[..., : sum(sizes) - 1] for term, *sizes in zip(terms, setting.q_grid, setting.k_grid, strict=True)]
    return ops.add(content, used, hidden, setting, "triton")
