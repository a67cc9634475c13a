"""Launches the kernels that form the axis terms and take their gradient back."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ranvier.attention.arguments import Positions
from ranvier.attention.gpu import term_kernels, tiles
from ranvier.attention.layout import Layout, round_up
from ranvier.attention.positions import Setting
from ranvier.runtime import checks, gpu
from ranvier.runtime.strides import ceil_div, next_power_of_two

TUNE: dict[str, Any] = {}


def shifted(q: Tensor, bias: Tensor | None) -> Tensor:
    return q if bias is None else torch.add(q, bias[:, None], out=q.new_empty(q.shape))


def bias_gradient(grad_shifted: Any, bias: Any) -> Tensor:
    return grad_shifted.sum((0, 2), dtype=checks.working_dtype(grad_shifted)).to(bias.dtype)


def _strided(tensor: Tensor | None) -> tuple[Any, ...]:
    return () if tensor is None else (tensor, *tensor.stride())


def _per_axis(**values: Sequence[int]) -> dict[str, int]:
    """Triton specialises on the numbers in a tuple, so these go one by one."""
    return {f"{name}{axis}": (*numbers, 1, 1)[axis] for name, numbers in values.items() for axis in range(3)}


def _sizes(queries: tiles.Queries, setting: Setting, layout: Layout) -> dict[str, int]:
    batches, heads, count, _ = queries.shape
    padded, groups = round_up(count, 16), layout.starts[-1]
    return {
        **{"batches": batches, "heads": heads, "tokens": count - setting.prefix, "prefix": setting.prefix},
        "head_step": padded * groups,
        "query_step": 1 if layout.patches else groups,
        "group_step": padded if layout.patches else 1,
    }


def _form(queries: tiles.Queries, setting: Setting, keys: int, most_queries: int) -> term_kernels.Form:
    """The largest tiles that take 16 KB each."""
    head = tiles.width(queries.shape[3], split=False)
    rows = max(16384 // (head.first * queries.dtype.itemsize), 16)
    columns = min(max(next_power_of_two(keys), 16), rows, 64)
    real = tiles.real(queries.dtype)
    return term_kernels.Form(head, real, queries.precision, setting.ratio, min(rows, most_queries), columns)


@lru_cache(maxsize=1024)
def _forming(
    queries: tiles.Queries, setting: Setting, layout: Layout, factor: float, *tables: torch.Size
) -> gpu.Launch:
    sizes, form = _sizes(queries, setting, layout), _form(queries, setting, max(setting.k_grid), TUNE.get("rows", 128))
    total = sizes["batches"] * sizes["tokens"]
    programs = max(length * ceil_div(total // length, form.queries) for length in setting.q_grid)
    return gpu.Launch(
        term_kernels.terms_kernel,
        (programs * sizes["heads"] * len(tables),),
        **sizes,
        **_per_axis(
            queries=setting.q_grid, keys=setting.k_grid, rows=[table[-2] for table in tables], end=layout.starts[1:]
        ),
        factor=factor,
        FORM=tiles.constants(form),
        num_warps=TUNE.get("warps", 4),
    )


def form_terms(
    q: Tensor,
    queries: tiles.Queries,
    positions: Positions,
    setting: Setting,
    layout: Layout,
    factor: float,
    terms: Tensor,
    codes: Tensor | None = None,
) -> None:
    """Fill `terms` with `factor` times each query's products with its table rows, and `codes` with the keys' codes."""
    _forming(queries, setting, layout, factor, *[table.shape for table in positions.tables])(
        tiles.view(q),
        tuple(map(tiles.broadcast_view, positions.tables)),
        tuple(map(_strided, positions.indices)),
        tuple(map(_strided, positions.position_biases)),
        terms,
        codes,
    )


class _AxisPlan(NamedTuple):
    """A launch for each block of the axis's columns, and the shapes of the partial sums that they leave."""

    launches: list[gpu.Launch]
    pair_sums: tuple[int, ...]
    bias_sums: tuple[int, ...]


@lru_cache(maxsize=1024)
def _passing_back(
    queries: tiles.Queries,
    setting: Setting,
    layout: Layout,
    factor: float,
    needs: tuple[bool, ...],
    *tables: torch.Size,
) -> tuple[list[_AxisPlan], gpu.Launch | None]:
    """The plan of each axis, and the launch that sums the gradients of the tables that `needs` marks."""
    sizes, plans, summed, (batches, heads, _, size) = _sizes(queries, setting, layout), [], [], queries.shape
    for axis, (length, keys, table) in enumerate(zip(setting.q_grid, setting.k_grid, tables, strict=True)):
        form = _form(queries, setting, keys, TUNE.get("back_rows", 64))
        count = ceil_div(batches * sizes["tokens"] // length, form.queries)
        # Enough programs to fill the card, unless their partial sums would outweigh the queries that they read.
        share = ceil_div(count, ceil_div(TUNE.get("fill", 8) * queries.card.processors, heads * length))
        splits = ceil_div(count, max(share, form.columns // 16))
        launches = [
            gpu.Launch(
                term_kernels.term_gradient_kernel,
                (heads * splits * length,),
                **sizes,
                **{"queries": length, "keys": keys, "rows": table[-2], "inner": math.prod(setting.q_grid[axis + 1 :])},
                **{"start": layout.starts[axis], "block": block, "splits": splits, "factor": factor},
                backwards=(len(tables) - axis + block + 1) % 2,
                FORM=tiles.constants(form),
                num_warps=TUNE.get("back_warps", 4),
                num_stages=TUNE.get(
                    "back_stages", 3 if queries.dtype.itemsize == 2 and queries.card.shared_memory > 2**17 else 1
                ),
            )
            for block in range(ceil_div(keys, form.columns))
        ]
        plans.append(
            _AxisPlan(launches, (heads * splits, length, keys, size), (len(launches), heads, splits * length, size))
        )
        if needs[axis]:
            summed.append((length, keys, table[-2], heads * splits // math.prod(table[:-2]), heads * splits))
    if not summed:
        return plans, None
    names = "queries", "keys", "rows", "parts", "all_parts"
    programs = max(rows * all_parts // parts for _, _, rows, parts, all_parts in summed)
    return plans, gpu.Launch(
        term_kernels.table_gradient_kernel,
        (programs, ceil_div(size, 16), len(summed)),
        **_per_axis(**dict(zip(names, zip(*summed, strict=True), strict=True))),
        FORM=tiles.constants(_form(queries, setting, 16, 16)),
    )


def pass_back(
    q: Tensor,
    queries: tiles.Queries,
    positions: Positions,
    setting: Setting,
    layout: Layout,
    factor: float,
    grad_terms: Tensor,
    grad_q: Tensor | None,
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """Add to `grad_q` what `factor * grad_terms` sends it. Returns the gradients of the tables, then of their biases.

    `needs` says which of those are wanted, in the same order.
    """
    tables, real = positions.tables, checks.working_dtype(q)
    plans, summing = _passing_back(queries, setting, layout, factor, tuple(needs), *[table.shape for table in tables])
    q_view, grad_view, axes = tiles.view(q), () if grad_q is None else tiles.view(grad_q), len(tables)
    grads: list[Tensor | None] = [None] * (2 * axes)
    summed = []
    for axis, plan in enumerate(plans):
        table, index, bias = tables[axis], _strided(positions.indices[axis]), positions.position_biases[axis]
        pair_sums = q.new_empty(plan.pair_sums, dtype=real) if needs[axis] else None
        bias_sums = q.new_empty(plan.bias_sums, dtype=real) if needs[axes + axis] else None
        if grad_q is not None or needs[axis] or needs[axes + axis]:
            for launch in plan.launches:
                launch(
                    q_view,
                    tiles.broadcast_view(table),
                    index,
                    _strided(bias),
                    grad_terms,
                    grad_view,
                    pair_sums,
                    bias_sums,
                )
        if pair_sums is not None:
            grads[axis] = table.new_empty(table.shape)
            summed.append((pair_sums, index, grads[axis]))
        if bias_sums is not None:
            grads[axes + axis] = bias_gradient(bias_sums, bias)
    if summing is not None:
        summing(tuple(summed))
    return grads
