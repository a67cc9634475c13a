"""Launches the kernels that form the axis terms and take their gradient back."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ranvier.attention.arguments import Positions
from ranvier.attention.gpu import replay, term_kernels, tiles
from ranvier.attention.layout import GROUP, MOST_COLUMNS, Layout, round_up
from ranvier.attention.positions import Setting
from ranvier.runtime import checks
from ranvier.runtime.strides import ceil_div, next_power_of_two

#: Up to this many queries on a grid, as in a window, a tile can be filled from the batch and the heads alone.
_MOST_JOINT_TOKENS = 256


def shifted(q: Tensor, bias: Tensor | None) -> Tensor:
    return q if bias is None else torch.add(q, bias[:, None], out=q.new_empty(q.shape))


def bias_gradient(grad_shifted: Any, bias: Any) -> Tensor:
    return grad_shifted.sum((0, 2), dtype=checks.working_dtype(grad_shifted)).to(bias.dtype)


class _Problem(NamedTuple):
    queries: tiles.Queries
    setting: Setting
    layout: Layout
    factor: float
    tables: tuple[torch.Size, ...]
    biased: bool

    @property
    def jointly(self) -> bool:
        small = math.prod(self.setting.q_grid) <= _MOST_JOINT_TOKENS and self.layout.columns <= MOST_COLUMNS
        return small and not self.biased and all(math.prod(table[:-2]) == 1 for table in self.tables)

    @property
    def owners(self) -> int:
        return 1 if self.jointly else self.queries.shape[1]


class _Sweep(NamedTuple):
    """`groups` counts its groups of columns, and `tiles` the tiles at each coordinate for each owner."""

    axes: range
    length: int
    inner: int
    groups: int
    tiles: int
    form: term_kernels.Form


def _problem(queries: tiles.Queries, positions: Positions, setting: Setting, layout: Layout, factor: float) -> _Problem:
    biased = set(map(type, positions.position_biases)) != {type(None)}
    return _Problem(queries, setting, layout, factor, tuple([table.shape for table in positions.tables]), biased)


def _sweeps(problem: _Problem, most_queries: int) -> list[_Sweep]:
    """Each has the largest tiles that take 16 KB."""
    (batches, heads, _, size), dtype, _, parts = problem.queries
    q_grid, starts, head = problem.setting.q_grid, problem.layout.starts, tiles.width(size, split=False)
    rows, sweeps = max(16384 // (head.first * dtype.itemsize), 16), []
    for axes in [range(len(q_grid))] if problem.jointly else [range(axis, axis + 1) for axis in range(len(q_grid))]:
        length = math.prod(q_grid[axes.start : axes.stop])
        groups = starts[axes[-1]] - starts[axes[0]] + ceil_div(problem.setting.k_grid[axes[-1]], GROUP)
        tile = min(rows, most_queries), min(max(next_power_of_two(groups * GROUP), 16), rows, MOST_COLUMNS)
        form = term_kernels.Form(head, tiles.real(dtype), parts, problem.setting.ratio, *tile, problem.jointly)
        count = ceil_div(batches * heads // problem.owners * math.prod(q_grid) // length, form.queries)
        sweeps.append(_Sweep(axes, length, math.prod(q_grid[axes.stop :]), groups, count, form))
    return sweeps


def _per_axis(axes: Sequence[dict[str, int]]) -> dict[str, int]:
    """Triton specialises on the numbers in a tuple, so these go one by one."""
    return {f"{name}{axis}": axes[axis][name] if axis < len(axes) else 1 for name in axes[0] for axis in range(3)}


def _axis(problem: _Problem, axis: int) -> dict[str, int]:
    q_grid, k_grid = problem.setting[:2]
    return {
        "queries": q_grid[axis],
        "keys": k_grid[axis],
        "rows": problem.tables[axis][-2],
        "start": problem.layout.starts[axis],
    }


def _numbers(problem: _Problem, axes: range) -> dict[str, Any]:
    (batches, heads, count, _), prefix, patches = problem.queries.shape, problem.setting.prefix, problem.layout.patches
    padded, groups = round_up(count, 16), problem.layout.starts[-1]
    return {
        **{"batches": batches, "heads": heads, "tokens": count - prefix, "prefix": prefix, "factor": problem.factor},
        **{
            "head_step": padded * groups,
            "query_step": 1 if patches else groups,
            "group_step": padded if patches else 1,
        },
        **_per_axis([_axis(problem, axis) for axis in axes]),
    }


def _strided(tensor: Tensor | None) -> tuple[Any, ...]:
    return () if tensor is None else (tensor, *tensor.stride())


@lru_cache(maxsize=1024)
def _forming(problem: _Problem) -> replay.Launch:
    sweeps = _sweeps(problem, 64 if problem.layout.patches else 128)
    return replay.Launch(
        term_kernels.terms_kernel,
        (max(sweep.length * sweep.tiles for sweep in sweeps) * problem.owners * len(sweeps),),
        **_numbers(problem, range(len(problem.tables))),
        groups=problem.layout.starts[-1],
        FORM=tiles.constants(max(sweeps, key=lambda sweep: sweep.form.columns).form),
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
    _forming(_problem(queries, positions, setting, layout, factor))(
        tiles.view(q),
        tuple(map(tiles.broadcast_view, positions.tables)),
        tuple(map(_strided, positions.indices)),
        tuple(map(_strided, positions.position_biases)),
        terms,
        codes,
    )


class _SweepPlan(NamedTuple):
    """A launch for each block of a sweep's columns, and the shapes of the partial sums that they leave."""

    axes: slice
    launches: list[replay.Launch]
    pair_sums: tuple[int, ...]
    bias_sums: tuple[int, ...]


def _sweep_plan(problem: _Problem, sweep: _Sweep) -> _SweepPlan:
    (*_, size), dtype, card, _ = problem.queries
    # Enough programs to fill the card, unless their partial sums would outweigh the queries that they read.
    share = ceil_div(sweep.tiles, ceil_div(8 * card.processors, problem.owners * sweep.length))
    splits = ceil_div(sweep.tiles, max(share, sweep.form.columns // 16))
    programs, columns = problem.owners * splits * sweep.length, sweep.groups * GROUP
    options = {"num_stages": 1}
    if dtype.itemsize == 2 and card.capability == 90:
        options["num_stages"] = 3
        if size <= 64:
            options["maxnreg"] = 128 if columns <= 32 and not problem.layout.patches else 168
    launches = [
        replay.Launch(
            term_kernels.term_gradient_kernel,
            (programs,),
            **_numbers(problem, sweep.axes),
            length=sweep.length,
            inner=sweep.inner,
            groups=sweep.groups,
            block=block,
            splits=splits,
            backwards=(sweep.axes.start + block + 1) % 2,  # each starts on what the one before left in the cache
            FORM=tiles.constants(sweep.form),
            **options,
        )
        for block in range(ceil_div(columns, sweep.form.columns))
    ]
    bias_sums = len(launches), problem.owners, splits * sweep.length, size
    return _SweepPlan(slice(sweep.axes.start, sweep.axes.stop), launches, (programs, columns, size), bias_sums)


@lru_cache(maxsize=1024)
def _passing_back(problem: _Problem, *needs: bool) -> tuple[list[_SweepPlan], replay.Launch | None]:
    """The plan of each sweep, and the launch that sums the gradients of the tables that `needs` marks."""
    sweeps, summed, q_grid = _sweeps(problem, 64), [], problem.setting.q_grid
    plans = [_sweep_plan(problem, sweep) for sweep in sweeps]
    for sweep, plan in zip(sweeps, plans, strict=True):
        for axis in filter(needs.__getitem__, sweep.axes):
            numbers, owners = _axis(problem, axis), math.prod(problem.tables[axis][:-2])
            numbers["start"] -= problem.layout.starts[sweep.axes.start]
            numbers |= {"inner": math.prod(q_grid[axis + 1 : sweep.axes.stop]), "width": plan.pair_sums[1]}
            summed.append(numbers | {"parts": plan.pair_sums[0] // (owners * q_grid[axis]), "owners": owners})
    if not summed:
        return plans, None
    grid = max(axis["owners"] * axis["rows"] for axis in summed), ceil_div(problem.queries.shape[3], 16), len(summed)
    form = tiles.constants(
        term_kernels.Form(sweeps[0].form.head, sweeps[0].form.real, 1, problem.setting.ratio, 0, 0, False)
    )
    return plans, replay.Launch(term_kernels.table_gradient_kernel, grid, **_per_axis(summed), FORM=form)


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
    count, real = len(positions.tables), checks.working_dtype(q)
    plans, summing = _passing_back(_problem(queries, positions, setting, layout, factor), *needs[:count])
    q_view, grad_view = tiles.view(q), () if grad_q is None else tiles.view(grad_q)
    tables, indices = tuple(map(tiles.broadcast_view, positions.tables)), tuple(map(_strided, positions.indices))
    grads: list[Tensor | None] = [None] * (2 * count)
    summed = []
    for axes, launches, pair_shape, bias_shape in plans:
        bias = positions.position_biases[axes.start]
        pair_sums = q.new_empty(pair_shape, dtype=real) if any(needs[axes]) else None
        bias_sums = q.new_empty(bias_shape, dtype=real) if needs[count + axes.start] else None
        if grad_q is not None or pair_sums is not None or bias_sums is not None:
            for launch in launches:
                launch(q_view, tables[axes], indices[axes], _strided(bias), grad_terms, grad_view, pair_sums, bias_sums)
        for axis in range(axes.start, axes.stop):
            if needs[axis]:
                grads[axis] = positions.tables[axis].new_empty(positions.tables[axis].shape)
                summed.append((pair_sums, indices[axis], grads[axis]))
        if bias_sums is not None:
            grads[count + axes.start] = bias_gradient(bias_sums, bias)
    if summing is not None:
        summing(tuple(summed))
    return grads
