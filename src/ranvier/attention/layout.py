"""How the GPU kernels store a query's axis terms. The ops' fakes need this too, so it does not import Triton.

Each query has one term for each key coordinate of each axis. The axes lie side by side in groups of 8 columns. A
tile of scores gets its terms from one more matrix product, of those columns with the one-hot codes of the keys:

- On a small grid, tiles are runs of keys and every tile uses all the columns.
- On a large grid, tiles are 8 by 8 patches of it. A patch needs only 16 or 32 columns, and all have one code.

On a single axis no terms are stored: each tile forms its own from a band of the table.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ranvier.runtime.strides import ceil_div

GROUP = 8
#: Runs of keys take up to this many columns.
MOST_COLUMNS = 64


class Layout(NamedTuple):
    """`starts` holds the first group of each axis, then the number of groups."""

    patches: bool
    starts: tuple[int, ...]

    @property
    def columns(self) -> int:
        return self.starts[-1] * GROUP


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def _patch_waste(k_grid: Sequence[int]) -> float:
    height, width = k_grid[-2:]
    return round_up(height, GROUP) * round_up(width, GROUP) / (height * width)


def choose(k_grid: Sequence[int], patches: bool = True) -> Layout:
    starts = [0]
    for size in k_grid:
        starts.append(starts[-1] + ceil_div(size, GROUP))
    columns = round_up(starts[-1], 2) * GROUP
    runs_pay = columns <= 32 or (columns <= MOST_COLUMNS and (len(k_grid) == 3 or _patch_waste(k_grid) > 1.1))
    if runs_pay or not patches:
        return Layout(False, (*starts[:-1], columns // GROUP))
    return Layout(True, tuple(starts))


#: `choose` for grids that are tuples of plain ints.
chosen = lru_cache(maxsize=1024)(choose)


def is_compact(q_grid: Sequence[int], k_grid: Sequence[int]) -> bool:
    """Whether the terms are much smaller than the scores, as they are unless one axis holds nearly all the tokens."""
    pairs = sum([queries * keys for queries, keys in zip(q_grid, k_grid, strict=True)])
    return len(k_grid) > 1 and pairs <= min(32 * (math.prod(q_grid) + math.prod(k_grid)), 2**30)


def term_dtype(dtype: torch.dtype) -> torch.dtype:
    """A term is a whole logit, so bfloat16's 8 bits would cost percents of a weight."""
    return torch.float16 if dtype == torch.bfloat16 else dtype


def rows_like(tensor: Tensor, width: int) -> Tensor:
    """An empty (batch, heads, tokens, width) tensor that is token-major in memory if `tensor` is."""
    batch, heads, tokens, _ = tensor.shape
    if 0 < tensor.stride(1) < tensor.stride(2):
        return tensor.new_empty_strided(
            (batch, heads, tokens, width), (tokens * heads * width, width, heads * width, 1)
        )
    return tensor.new_empty((batch, heads, tokens, width))
