"""Modules that hold position tables, and attention over them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ranvier.attention.functional import relative_attention
from ranvier.attention.positions import KINDS, resize_table
from ranvier.runtime import checks


def _require_count(name: str, value: int, least: int) -> None:
    if not isinstance(value, int):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def _sinusoid(first: int, count: int, like: Tensor) -> Tensor:
    """Sines, then cosines, of `count` offsets from `first` on, with the channels, dtype and device of `like`."""
    dim, options = like.shape[-1], {"dtype": checks.working_dtype(like), "device": like.device}
    rates = 10000.0 ** (torch.arange(dim // 2, **options) / -max(dim // 2 - 1, 1))  # type: ignore[call-overload]
    angles = torch.arange(first, first + count, **options)[:, None] * rates  # type: ignore[call-overload]
    return nn.functional.pad(torch.cat([angles.sin(), angles.cos()], 1), (0, dim % 2)).to(like.dtype)


class RelativeTable(nn.Module):
    """An embedding of each offset (key minus query) on one axis. Calling it gives a table for `index="offset"`.

    Args:
        dim: The head size.
        past: The offsets from `-past` to `future` have rows of their own.
        future: By default `past`.
        kind: "fixed" is a sinusoid. "hybrid" is a learned linear map of it, which starts as the identity, as in
            Transformer-XL. "learned" has free rows.
        outside: What farther offsets get: "zero", "edge" (the nearest row) or "extend" (the sinusoid goes on). By
            default "extend", or "edge" for a learned table. With "resize" there are none: the rows are stretched or
            shrunk to span each call's offsets, as in SAM.
        alignment: With "end", the last query sits on the last key; with "start", the first on the first.
        heads: Gives each of this many heads its own rows or map. By default they share.
    """

    sinusoid: Tensor

    def __init__(
        self,
        dim: int,
        past: int,
        future: int | None = None,
        *,
        kind: str = "hybrid",
        outside: str | None = None,
        alignment: str = "end",
        heads: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        future = past if future is None else future
        outside = outside or ("edge" if kind == "learned" else "extend")
        for name, value, least in (("dim", dim, 1), ("past", past, 0), ("future", future, 0)):
            _require_count(name, value, least)
        checks.one_of("kind", kind, ("fixed", "learned", "hybrid"))
        checks.one_of("outside", outside, ("zero", "edge", "resize", *["extend"] * (kind != "learned")))
        checks.one_of("alignment", alignment, ("start", "end"))
        if heads is not None:
            _require_count("heads", heads, 1)
            if kind == "fixed":
                raise ValueError(f"heads must be None for a fixed table, which has nothing to learn, got {heads}")
        self.dim, self.past, self.future, self.heads = dim, past, future, heads
        self.kind, self.outside, self.alignment = kind, outside, alignment
        rows, lead = past + future + 1, () if heads is None else (heads,)
        if kind != "learned":
            self.register_buffer("sinusoid", torch.empty(rows, dim, device=device, dtype=dtype))
        if kind != "fixed":
            shape = *lead, rows if kind == "learned" else dim, dim
            self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        if self.kind == "learned":
            nn.init.normal_(self.weight, std=self.dim**-0.5)
        else:
            self.sinusoid.copy_(_sinusoid(-self.past, len(self.sinusoid), self.sinusoid))
        if self.kind == "hybrid":
            self.weight.copy_(torch.eye(self.dim, device=self.weight.device))

    def forward(self, queries: int, keys: int | None = None) -> Tensor:
        """The table for an axis with this many queries and keys: ([heads,] queries + keys - 1, dim)."""
        keys = queries if keys is None else keys
        if min(queries, keys) < 1:
            raise ValueError(f"queries and keys must be at least 1, got {queries} and {keys}")
        count, first = queries + keys - 1, 1 - (keys if self.alignment == "end" else queries)
        stored = self.weight if self.kind == "learned" else self.sinusoid
        before, after = -self.past - first, first + count - 1 - self.future
        if self.outside == "resize":
            rows = resize_table(stored, count)
        elif before <= 0 and after <= 0:
            rows = stored.narrow(-2, -before, count)
        elif self.outside == "extend":
            rows = _sinusoid(first, count, stored)
        elif self.outside == "zero":
            rows = nn.functional.pad(stored, (0, 0, before, after))
        else:
            nearest = torch.arange(-before, count - before, device=stored.device).clamp(0, self.past + self.future)
            rows = stored[..., nearest, :]
        return rows @ self.weight.mT if self.kind == "hybrid" else rows

    def resized(self, past: int, future: int | None = None) -> "RelativeTable":
        """A copy of a learned table with its rows interpolated to a new range, for training at another resolution."""
        if self.kind != "learned":
            raise ValueError(f"only a learned table has rows to resize, got a {self.kind} one")
        table = RelativeTable(
            *(self.dim, past, future),
            kind=self.kind,
            outside=self.outside,
            alignment=self.alignment,
            heads=self.heads,
            device="meta",
        )
        rows = resize_table(self.weight.detach(), table.weight.shape[-2]).clone()
        table.weight = nn.Parameter(rows, self.weight.requires_grad)
        return table

    def extra_repr(self) -> str:
        names = "past", "future", "kind", "outside", "alignment", "heads"
        return ", ".join([str(self.dim), *[f"{name}={getattr(self, name)!r}" for name in names]])


class RelativeAttention(nn.Module):
    """Multi-head attention with relative positions on a 1-D, 2-D or 3-D grid, with its two projections.

    Args:
        dim: The channels of the input and the output.
        heads: The number of heads.
        grid: The usual size of each axis. Inputs may have other sizes.
        tables: A `RelativeTable` for each axis, or the kind of table to build. Built tables span `grid`.
        per_head: Whether built tables differ from head to head.
        head_dim: By default `dim // heads`.
        biases: Whether to learn Transformer-XL's content bias and a position bias for each axis.
        qkv_bias: Whether the first projection has a bias.
        dropout: The probability of dropping an attention weight in training.
        index: "offset" or "ratio". This and the rest are as for `relative_attention`.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        grid: Sequence[int] | int,
        *,
        tables: Sequence[RelativeTable] | str = "learned",
        per_head: bool = False,
        head_dim: int | None = None,
        biases: bool = False,
        qkv_bias: bool = True,
        dropout: float = 0.0,
        index: str = "offset",
        scale: float | None = None,
        rel_scale: float | None = None,
        prefix: int = 0,
        is_causal: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.grid = (grid,) if isinstance(grid, int) else tuple(grid)
        for name, value in (("dim", dim), ("heads", heads), *[("each size of grid", size) for size in self.grid]):
            _require_count(name, value, 1)
        if not 1 <= len(self.grid) <= 3:
            raise ValueError(f"grid must hold 1 to 3 sizes, got {self.grid}")
        if head_dim is None and dim % heads:
            raise ValueError(f"dim must be a multiple of heads unless head_dim is given, got {dim} and {heads}")
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be from 0 to 1, got {dropout}")
        checks.one_of("index", index, KINDS)
        self.heads, self.head_dim = heads, head_dim or dim // heads
        self.dropout, self.index, self.scale, self.rel_scale = dropout, index, scale, rel_scale
        self.prefix, self.is_causal = prefix, is_causal
        if isinstance(tables, str):
            owners, kind = heads if per_head else None, tables
            tables = [
                RelativeTable(self.head_dim, size - 1, kind=kind, heads=owners, device=device, dtype=dtype)
                for size in self.grid
            ]
        if len(tables) != len(self.grid):
            raise ValueError(f"tables must have one entry for each of the {len(self.grid)} axes, got {len(tables)}")
        self.tables = nn.ModuleList(tables)
        self.qkv = nn.Linear(dim, 3 * heads * self.head_dim, qkv_bias, device, dtype)
        self.proj = nn.Linear(heads * self.head_dim, dim, True, device, dtype)
        shape = 1 + len(self.grid), heads, self.head_dim
        #: The content bias, then each axis's position bias.
        self.biases = nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) if biases else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.biases is not None:
            nn.init.normal_(self.biases, std=0.01)

    def _grid_of(self, name: str, x: Tensor, grid: Sequence[int] | int | None) -> tuple[int, ...]:
        checks.tensor(name, x)
        axes, channels = len(self.grid), self.qkv.in_features
        if x.ndim not in (3, axes + 2) or x.shape[-1] != channels:
            raise ValueError(
                f"{name} must be (batch, tokens, {channels}) or (batch, {axes} axes, {channels}), got {tuple(x.shape)}"
            )
        if grid is not None:
            return (grid,) if isinstance(grid, int) else tuple(grid)
        if x.ndim > 3:
            return tuple(x.shape[1:-1])
        return (x.shape[1] - self.prefix,) if axes == 1 else self.grid

    def _project(self, x: Tensor, first: int, count: int) -> tuple[Tensor, ...]:
        """`count` of q, k and v, from number `first` on, as views of one product."""
        rows = slice(first * self.proj.in_features, (first + count) * self.proj.in_features)
        if count == 3:
            packed = self.qkv(x)
        elif type(self.qkv) is not nn.Linear:  # an adapter, whose weight is not all of it
            packed = self.qkv(x)[..., rows]
        else:
            packed = nn.functional.linear(
                x, self.qkv.weight[rows], None if self.qkv.bias is None else self.qkv.bias[rows]
            )
        parts = packed.view(len(x), math.prod(x.shape[1:-1]), count, self.heads, self.head_dim).unbind(2)
        return tuple([part.transpose(1, 2) for part in parts])

    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        q_grid: Sequence[int] | int | None = None,
        k_grid: Sequence[int] | int | None = None,
        attn_mask: Tensor | None = None,
    ) -> Tensor:
        """Attend from `x` to `context`, by default `x` itself. The result has the shape of `x`.

        Each is (batch, *grid, dim), or (batch, tokens, dim) with the prefix first. Give the grid of flattened tokens
        if it is not the layer's. For Transformer-XL's memory, `context` is the memory followed by `x`.
        """
        q_grid = self._grid_of("x", x, q_grid)
        if context is None:
            k_grid, (q, k, v) = q_grid if k_grid is None else self._grid_of("x", x, k_grid), self._project(x, 0, 3)
        else:
            k_grid = self._grid_of("context", context, k_grid)
            q, k, v = *self._project(x, 0, 1), *self._project(context, 1, 2)
        if not len(q_grid) == len(k_grid) == len(self.grid):
            raise ValueError(
                f"q_grid and k_grid must have the layer's {len(self.grid)} axes, got {q_grid} and {k_grid}"
            )
        tables = [
            table(max(*sizes, 1)) if self.index == "ratio" else table(*[max(size, 1) for size in sizes])
            for table, *sizes in zip(self.tables, q_grid, k_grid, strict=True)
        ]
        content_bias, *position_biases = [None] * (1 + len(tables)) if self.biases is None else self.biases.unbind()
        out = relative_attention(
            *(q, k, v, tables),
            q_grid=q_grid,
            k_grid=k_grid,
            index=self.index,
            content_bias=content_bias,
            position_biases=position_biases,
            scale=self.scale,
            rel_scale=self.rel_scale,
            prefix=self.prefix,
            attn_mask=attn_mask,
            is_causal=self.is_causal,
            dropout_p=self.dropout if self.training else 0.0,
        )
        return self.proj(out.transpose(1, 2).reshape(*x.shape[:-1], self.proj.in_features))

    def extra_repr(self) -> str:
        return f"heads={self.heads}, grid={self.grid}, index={self.index!r}, prefix={self.prefix}"
