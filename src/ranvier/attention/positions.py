"""Where tokens lie on their grids, and which table row belongs to a pair of them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ranvier.runtime import checks

KINDS = ("offset", "ratio")
#: What `hidden` adds to a logit.
HIDDEN = -10000.0


class Setting(NamedTuple):
    """All that is not a tensor about a call. `ratio` picks the index map of the axes that are given none."""

    q_grid: tuple[int, ...]
    k_grid: tuple[int, ...]
    ratio: bool = False
    prefix: int = 0
    scale: float = 1.0
    rel_scale: float = 1.0
    causal: bool = False
    dropout: float = 0.0


def table_rows(ratio: bool, queries: int, keys: int) -> int:
    """How many rows an axis's table must have."""
    if queries == 0 or keys == 0:
        return 0
    return 2 * max(queries, keys) - 1 if ratio else queries + keys - 1


def rows_between(ratio: bool, p: Tensor, r: Tensor, queries: int, keys: int) -> Tensor:
    """The table rows for query coordinates `p` and key coordinates `r`, which broadcast."""
    if not ratio:
        return r - p + (queries - 1)
    longer = max(queries, keys)
    return p * longer // max(queries, 1) + (keys - 1 - r) * longer // max(keys, 1)


def coordinates(grid: Sequence[int], axis: int, tokens: Tensor) -> Tensor:
    """The coordinates on `axis` of tokens numbered row by row."""
    return tokens // max(math.prod(grid[axis + 1 :]), 1) % max(grid[axis], 1)


def index_map(kind: str, queries: int, keys: int, device: torch.device | str | None = None) -> Tensor:
    """The (queries, keys) table rows that `index="offset"` or `index="ratio"` stands for on one axis."""
    checks.one_of("kind", kind, KINDS)
    p, r = torch.arange(queries, device=device), torch.arange(keys, device=device)
    return rows_between(kind == "ratio", p[:, None], r, queries, keys)


def resize_table(table: Tensor, rows: int) -> Tensor:
    """Stretch or shrink a (..., L, d) table to `rows` rows by linear interpolation, as SAM and ViTDet do."""
    checks.tensor("table", table)
    if table.ndim < 2 or table.shape[-2] < 1 or rows < 1:
        raise ValueError(f"table must be (..., L, d) with L and rows at least 1, got {tuple(table.shape)} and {rows}")
    if table.shape[-2] == rows:
        return table
    channels = table.mT.reshape(1, -1, table.shape[-2]).to(checks.working_dtype(table))
    resized = torch.nn.functional.interpolate(channels, size=rows, mode="linear")
    return resized.view(*table.shape[:-2], -1, rows).mT.contiguous().to(table.dtype)
