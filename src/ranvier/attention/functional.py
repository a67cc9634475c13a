"""The public functions: they check and shape the arguments, then call a back end."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ranvier.attention import arguments, dropout, layout, ops, reference, sharding, slabs
from ranvier.attention.positions import Setting, table_rows
from ranvier.runtime import backends, checks
from ranvier.runtime.sharding import shardable

Grid = Sequence[int] | int
PerAxis = Sequence[Tensor] | Tensor

_MASKS = (torch.bool, *checks.FLOATS)
# The GPU kernels hold scores in units of the scale.
_LEAST_SCALE = 2.0**-10


@shardable(sharding.attention)
def relative_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tables: PerAxis,
    *,
    q_grid: Grid,
    k_grid: Grid | None = None,
    index: str | PerAxis = "offset",
    content_bias: Tensor | None = None,
    position_biases: Sequence[Tensor | None] | Tensor | None = None,
    scale: float | None = None,
    rel_scale: float | None = None,
    prefix: int = 0,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    dropout_p: float = 0.0,
) -> Tensor:
    """Softmax attention whose scores hold a query-dependent relative-position term for each axis of a grid.

    For query i at coordinates p and key j at coordinates r, the score is
    `scale * (q[i] + content_bias) . k[j]` plus, for each axis a,
    `rel_scale * (q[i] + position_biases[a]) . tables[a][index[a][p[a], r[a]]]`. The scores are never stored.

    Args:
        q: (batch, heads, queries, d), with the tokens row by row and d at most 256. Any strides will do.
        k: (batch, heads, keys, d).
        v: (batch, heads, keys, dv).
        tables: One for each axis, in tensor order: (rows, d) if the heads share it, else (heads, rows, d).
        q_grid: The queries' grid: (w,), (h, w) or (t, h, w).
        k_grid: The keys' grid; by default the queries'.
        index: "offset" (row r - p + Q - 1 of Q + K - 1), "ratio" (query minus key, on the finer of the two grids,
            with 2 max(Q, K) - 1 rows), or an integer tensor of shape (Q, K) for each axis.
        content_bias: (heads, d), added to the queries where they meet the keys.
        position_biases: For each axis, None or (heads, d), added to the queries where they meet its table.
        scale: By default d ** -0.5.
        rel_scale: By default `scale`. SAM, ViTDet and MViTv2 use 1.
        prefix: How many leading queries and keys (class tokens) are off the grids. Their pairs get no axis terms.
        attn_mask: Broadcasts to (batch, heads, queries, keys). True takes part; a float mask is added to the scores.
            A query that sees no key gives zeros.
        is_causal: Hides key j from query i if j > i + keys - queries: the last query lines up with the last key.
        dropout_p: The probability of dropping each weight. As in SDPA, pass 0 when evaluating.

    Returns:
        (batch, heads, queries, dv). If q is token-major in memory, as a view of a packed projection is, so is this.
    """
    options = q_grid, k_grid, prefix, scale, rel_scale, is_causal, dropout_p
    setting, compact = _check_attention(q, k, v, tables, index, content_bias, position_biases, attn_mask, *options)
    positions = arguments.positions(tables, index, content_bias, position_biases, setting)
    q, k, v = _in_common_dtype(q, k, v)
    seed = dropout.draw_seed(q.device) if dropout_p else None
    backend = _backend(q, setting)
    if backend == "reference":
        with _without_autocast(q):
            return reference.attention(q, k, v, *positions, attn_mask, seed, setting)
    if backend == "triton":
        if setting.scale < _LEAST_SCALE:
            k, setting = k * setting.scale, setting._replace(scale=1.0)
        if not compact:
            if not _takes_bands(positions, setting):
                with _without_autocast(q):
                    return slabs.attention(q, k, v, positions, attn_mask, seed, setting)
            if setting.ratio:
                table = positions.tables[0][..., : 2 * setting.k_grid[0] - 1, :].flip(-2)
                positions, setting = positions._replace(tables=[table]), setting._replace(ratio=False)
    return ops.attention(q, k, v, positions, attn_mask, seed, setting, backend)


@shardable(sharding.attention)
def relative_logits(
    q: Tensor,
    k: Tensor,
    tables: PerAxis,
    *,
    q_grid: Grid,
    k_grid: Grid | None = None,
    index: str | PerAxis = "offset",
    content_bias: Tensor | None = None,
    position_biases: Sequence[Tensor | None] | Tensor | None = None,
    scale: float | None = None,
    rel_scale: float | None = None,
    prefix: int = 0,
    hidden: Tensor | None = None,
) -> Tensor:
    """The scores of `relative_attention`, before the softmax: (batch, heads, queries, keys).

    `hidden` is a boolean tensor that broadcasts to that shape. Where it is True, -10000 is added to the score, which
    still passes its gradient. The other arguments are those of `relative_attention`.
    """
    options = q_grid, k_grid, prefix, scale, rel_scale
    setting, compact = _check_logits(q, k, tables, index, content_bias, position_biases, hidden, *options)
    positions = arguments.positions(tables, index, content_bias, position_biases, setting)
    q, k = _in_common_dtype(q, k)
    backend = _backend(q, setting)
    if backend == "reference":
        with _without_autocast(q):
            return reference.logits(q, k, *positions, hidden, setting)
    if backend == "triton" and not compact:
        with _without_autocast(q):
            return slabs.logits(q, k, positions, hidden, setting)
    return ops.logits(q, k, positions, hidden, setting, backend)


@shardable(sharding.attention)
def add_relative_logits(
    logits: Tensor, terms: PerAxis, *, q_grid: Grid, k_grid: Grid | None = None, hidden: Tensor | None = None
) -> Tensor:
    """Add to each logit the entry of each axis's terms that the offset from its query to its key selects.

    Args:
        logits: (groups, queries, keys) or (batch, heads, queries, keys).
        terms: For each axis, the queries' products with a whole table: (..., queries, Q + K - 1). The pair at
            coordinates p and r takes entry r - p + Q - 1.
        q_grid: The queries' grid: (w,), (h, w) or (t, h, w).
        k_grid: The keys' grid; by default the queries'.
        hidden: Boolean, and broadcasts to the logits. Where it is True, -10000 is added.

    Returns:
        A new tensor of the logits' shape and dtype. It has derivatives of every order.
    """
    setting = _check_addition(logits, terms, hidden, q_grid, k_grid)
    terms = arguments.per_axis("terms", terms, len(setting.q_grid))
    backend = _backend(logits, setting)
    if backend == "reference":
        return reference.add(logits, terms, hidden, setting)
    return ops.add(logits, terms, hidden, setting, backend)


def _takes_bands(positions: arguments.Positions, setting: Setting) -> bool:
    """Bands need a row for each offset, as the ratio map has between equal grids. They sum a table's gradient in no
    fixed order."""
    if len(setting.q_grid) > 1 or positions.indices[0] is not None:
        return False
    if torch.are_deterministic_algorithms_enabled() and positions.tables[0].requires_grad:
        return False
    return not setting.ratio or setting.q_grid == setting.k_grid


def _backend(leading: Tensor, setting: Setting) -> str:
    """An empty grid or batch leaves the kernels no terms to add."""
    backend = backends.choose(leading)
    return backend if leading.numel() and min(setting.q_grid + setting.k_grid) > 0 else "reference"


def _setting(
    q: Tensor, k: Tensor, index: Any, q_grid: Any, k_grid: Any, prefix: Any, scale: Any, rel_scale: Any
) -> Setting:
    arguments.queries_and_keys(q, k)
    q_grid, k_grid = arguments.grids(q_grid, k_grid, prefix, q.shape[2], k.shape[2])
    scale = arguments.number("scale", scale, 1 / math.sqrt(q.shape[3]))
    rel_scale = arguments.number("rel_scale", rel_scale, scale)
    return Setting(q_grid, k_grid, isinstance(index, str) and index == "ratio", prefix, scale, rel_scale)


@arguments.remembered
def _check_attention(
    q: Any, k: Any, v: Any, tables: Any, index: Any, content_bias: Any, biases: Any, mask: Any, *options: Any
) -> tuple[Setting, bool]:
    """The setting, and whether its grids are compact."""
    *common, is_causal, dropout_p = options
    setting = _setting(q, k, index, *common)
    checks.tensor("v", v, ndim=4, device=q.device)
    if v.shape[:3] != k.shape[:3]:
        raise ValueError(f"v must start with the sizes {tuple(k.shape[:3])} of k, got shape {tuple(v.shape)}")
    arguments.head_size("v", v.shape[3])
    dropout_p = arguments.number("dropout_p", dropout_p, 0.0)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be from 0 to 1, got {dropout_p}")
    if not isinstance(is_causal, int):
        raise TypeError(f"is_causal must be a bool, got {type(is_causal).__name__}")
    setting = setting._replace(causal=bool(is_causal), dropout=dropout_p)
    arguments.check_positions(q, tables, index, content_bias, biases, setting)
    if mask is not None:
        arguments.mask("attn_mask", mask, _MASKS, (*q.shape[:3], k.shape[2]), q.device)
    return setting, layout.is_compact(setting.q_grid, setting.k_grid)


@arguments.remembered
def _check_logits(
    q: Any, k: Any, tables: Any, index: Any, content_bias: Any, biases: Any, hidden: Any, *options: Any
) -> tuple[Setting, bool]:
    setting = _setting(q, k, index, *options)
    arguments.check_positions(q, tables, index, content_bias, biases, setting)
    if hidden is not None:
        arguments.mask("hidden", hidden, (torch.bool,), (*q.shape[:3], k.shape[2]), q.device)
    return setting, layout.is_compact(setting.q_grid, setting.k_grid)


@arguments.remembered
def _check_addition(logits: Any, terms: Any, hidden: Any, q_grid: Any, k_grid: Any) -> Setting:
    checks.tensor("logits", logits)
    shape, device = logits.shape, logits.device
    if len(shape) not in (3, 4):
        raise ValueError(f"logits must have 3 or 4 axes, got shape {tuple(shape)}")
    setting = Setting(*arguments.grids(q_grid, k_grid, 0, shape[-2], shape[-1]))
    for axis, term in enumerate(arguments.per_axis("terms", terms, len(setting.q_grid))):
        rows = table_rows(False, setting.q_grid[axis], setting.k_grid[axis])
        checks.tensor(f"terms[{axis}]", term, device=device, shape=(*shape[:-1], rows))
    if hidden is not None:
        arguments.mask("hidden", hidden, (torch.bool,), shape, device)
    return setting


def _in_common_dtype(*tensors: Tensor) -> list[Tensor]:
    dtype = arguments.common_dtype(*tensors)
    return [tensor if tensor.dtype == dtype else tensor.to(dtype) for tensor in tensors]


def _without_autocast(q: Tensor) -> Any:
    return contextlib.nullcontext() if q.is_meta else torch.autocast(q.device.type, enabled=False)
