"""Lays out the CPU kernels' arguments and scratch memory, and adds up their partial sums."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ranvier.attention import dropout, layout
from ranvier.attention.arguments import Positions
from ranvier.attention.cpu import kernels, records
from ranvier.attention.cpu.blocks import BLOCK, TILE
from ranvier.attention.positions import Setting
from ranvier.runtime import checks, cpu
from ranvier.runtime.strides import broadcast_strides, ceil_div

# Six rows of four vectors nearly fill the registers of AVX-512. Elsewhere one vector is already 2 or 4 registers.
_VECTORS = 4 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 1
# Arguments that go unread still need their usual types, or each absence would compile its own kernel.
_UNREAD = {dtype: torch.zeros(3, dtype=dtype, device="cpu") for dtype in (torch.int64, torch.int32, torch.bool)}


def strided(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    return tensor, broadcast_strides(tensor.shape, tensor.stride(), 4)


def _axes(positions: Positions, setting: Setting, biases: Tensor) -> list[records.Axis]:
    axes = []
    for axis, (table, index) in enumerate(zip(positions.tables, positions.indices, strict=True)):
        rows = _UNREAD[torch.int64][None] if index is None else index.long()
        axes.append(
            records.Axis(
                table=strided(table.to(biases.dtype)),
                index=(rows, *rows.stride()),
                bias=biases[axis + 1],
                queries=setting.q_grid[axis],
                keys=setting.k_grid[axis],
                rows=table.shape[-2],
                inner=math.prod(setting.q_grid[axis + 1 :]),
                first_term=1 + sum(setting.k_grid[:axis]),
                kind=records.GIVEN if index is not None else records.RATIO if setting.ratio else records.OFFSET,
            )
        )
    return axes


class _Call:
    """What the forward and backward kernels share. With no `v`, they stop at the logits."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        mask: Tensor | None,
        seed: Tensor | None,
        positions: Positions,
        setting: Setting,
        statistics: Tensor,
    ) -> None:
        (batch, heads, queries, size), keys, value_size = q.shape, k.shape[2], 0 if v is None else v.shape[3]
        self.dtype = checks.working_dtype(q)
        lanes = cpu.LANES * 4 // self.dtype.itemsize
        self.width, self.value_width = layout.round_up(size, lanes), layout.round_up(value_size, lanes)
        self.options: dict[str, Any] = {"dtype": self.dtype, "lanes": lanes, "VECTORS": _VECTORS}
        self.options |= {"SOFTMAX": v is not None, "FLOAT_MASK": mask is not None and mask.dtype != torch.bool}

        # With too few heads to go round evenly, threads share each head's queries.
        groups = batch * heads
        threads = cpu.thread_count() if groups * queries * keys >= cpu.PARALLEL_WORK else 1
        shares = 1 if groups >= 8 * threads else min(threads // math.gcd(groups, threads), ceil_div(queries, BLOCK))
        biases = q.new_zeros((4, heads, self.width), dtype=self.dtype)
        for row, bias in enumerate((positions.content_bias, *positions.position_biases)):
            if bias is not None:
                biases[row, :, :size] = bias
        axes = _axes(positions, setting, biases)
        self.problem = records.Problem(
            q=strided(q),
            k=strided(k),
            v=strided(k if v is None else v),
            mask=strided(_UNREAD[torch.bool] if mask is None else mask),
            content_bias=biases,
            axes=(3 * axes)[:3],
            axis_count=len(axes),
            term_rows=1 + sum(setting.k_grid),
            heads=heads,
            queries=queries,
            keys=keys,
            size=size,
            value_size=value_size,
            prefix=setting.prefix,
            scale=setting.scale,
            rel_scale=setting.rel_scale,
            masked=mask is not None,
            causal=setting.causal,
            seed=_UNREAD[torch.int32] if seed is None else seed,
            threshold=dropout.threshold(setting.dropout),
            gain=dropout.gain(setting.dropout),
            statistics=statistics,
            padded_queries=statistics.shape[-1],
            tasks=min(threads, groups * shares),
            items=groups * shares,
            shares=shares,
        )
        self.room = records.Room(
            q_rows=self.block(self.width),
            q_block=self.block(self.width),
            content=self.block(self.width),
            terms=self.block(self.problem.term_rows),
            k_rows=self.by_key(self.width),
            v_rows=self.by_key(self.value_width),
            tile=self.block(TILE),
            other_tile=self.block(TILE),
            spare=self.block(max(self.width, self.value_width, TILE)),
            products=self.block(max(axis.rows for axis in axes)),
            places=cpu.Scratch(BLOCK, torch.int64),
            key_rows=cpu.Scratch(3 * keys, torch.int64),
        )

    def block(self, rows: int) -> cpu.Scratch:
        return cpu.Scratch(rows * BLOCK, self.dtype)

    def by_key(self, width: int) -> cpu.Scratch:
        return cpu.Scratch(self.problem.keys * width, self.dtype)

    def launch(self, kernel: Any, *args: Any) -> None:
        cpu.launch(kernel, self.problem.tasks, self.problem, self.room, *args, **self.options)


def attention_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    mask: Tensor | None,
    seed: Tensor | None,
    positions: Positions,
    setting: Setting,
    out: Tensor,
    statistics: Tensor,
) -> None:
    call = _Call(q, k, v, mask, seed, positions, setting, statistics)
    call.launch(kernels.forward_kernel, strided(out), call.block(call.value_width))


def _by_share(like: Tensor, shares: int) -> Tensor:
    """Room for a gradient of k or v from each share of the queries."""
    if shares == 1:
        return layout.rows_like(like, like.shape[3])
    return like.new_empty((len(like) * shares, *like.shape[1:]))


def _join_shares(parts: Tensor, like: Tensor) -> Tensor:
    if len(parts) == len(like):
        return parts
    return torch.sum(parts.unflatten(0, (len(like), -1)), 1, out=layout.rows_like(like, like.shape[3]))


def _mask_sums(mask: Tensor, scores: tuple[int, ...], tasks: int, dtype: torch.dtype) -> Tensor:
    """Tasks must not meet in one entry: each has a copy of the mask, or else each score has its own entry."""
    shape = (tasks, *mask.shape) if tasks * mask.numel() < math.prod(scores) else (1, *scores)
    return mask.new_zeros(shape, dtype=dtype)


def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Any,
    mask: Any,
    seed: Tensor | None,
    positions: Positions,
    setting: Setting,
    grad: Tensor,
    needs: Sequence[bool],
    out: Tensor,
    statistics: Tensor,
) -> list[Tensor | None]:
    call, (_, heads, _, size) = _Call(q, k, v, mask, seed, positions, setting, statistics), q.shape
    tasks, shares, axes, dtype = call.problem.tasks, call.problem.shares, len(setting.q_grid), call.dtype
    grads = [
        layout.rows_like(q, size) if needs[0] else q,
        _by_share(k, shares) if needs[1] else q,
        _by_share(v, shares) if needs[2] else q,
    ]
    bias_sums = q.new_zeros((tasks, heads, 4, size), dtype=dtype)
    mask_sums = _mask_sums(mask, (*q.shape[:3], k.shape[2]), tasks, dtype) if needs[3] else bias_sums
    table_sums = [
        (
            q.new_zeros((tasks, math.prod(table.shape[:-2]), table.shape[-2], call.width), dtype=dtype)
            if needed
            else bias_sums
        )
        for table, needed in zip(positions.tables, needs[6:], strict=False)
    ]
    targets = records.Targets(
        q=(strided(grads[0]), needs[0]),
        k=(strided(grads[1]), needs[1]),
        v=(strided(grads[2]), needs[2]),
        mask=((strided(mask_sums[0]), mask_sums.stride(0) if len(mask_sums) > 1 else 0), needs[3]),
        biases=(bias_sums, needs[0] or any(needs[5:])),
        tables=(3 * list(zip(map(strided, table_sums), needs[6:], strict=False)))[:3],
    )
    sums = records.Sums(
        q=call.block(max(call.width, call.value_width)),
        content=call.block(call.width),
        terms=call.room.terms,
        k=call.by_key(call.width * needs[1]),
        v=call.by_key(call.value_width * needs[2]),
        means=call.block(1),
        grad_rows=call.block(call.value_width),
        grad_block=call.block(call.value_width),
        content_rows=call.block(call.width),
    )
    call.launch(kernels.backward_kernel, sums, targets, strided(out), strided(grad))

    def total(partial_sums: Tensor, like: Any, needed: bool) -> Tensor | None:
        return partial_sums.sum_to_size(like.shape).to(like.dtype).contiguous() if needed else None

    return [
        grads[0],
        _join_shares(grads[1], k) if needs[1] else None,
        _join_shares(grads[2], v) if needs[2] else None,
        total(mask_sums, mask, needs[3]),
        None,
        total(bias_sums[:, :, 0], positions.content_bias, needs[5]),
        *[total(table_sums[axis][..., :size], positions.tables[axis], needs[6 + axis]) for axis in range(axes)],
        *[
            total(bias_sums[:, :, 1 + axis], positions.position_biases[axis], needs[6 + axes + axis])
            for axis in range(axes)
        ],
    ]


def logits_forward(
    q: Tensor, k: Tensor, hidden: Tensor | None, positions: Positions, setting: Setting, out: Tensor
) -> None:
    attention_forward(q, k, None, hidden, None, positions, setting, out, out)


def logits_backward(
    q: Tensor, k: Tensor, positions: Positions, setting: Setting, grad: Tensor, needs: Sequence[bool]
) -> list[Tensor | None]:
    needs = *needs[:2], False, False, False, *needs[3:]
    grads = attention_backward(q, k, None, None, None, positions, setting, grad, needs, grad, grad)
    return [*grads[:2], *grads[4:]]
