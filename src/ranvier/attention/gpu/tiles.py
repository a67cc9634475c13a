# mypy: disable-error-code="assignment"
"""Tiles of q, k and v, and their products.

A head size that is not a power of two, such as 80 or 96, is held as a tuple of two pieces and not padded.

NVIDIA's matrix units multiply float32 as sums of bfloat16 parts. The attention kernels use each tile many times, so
they get their float32 operands already split, and then each piece is a tuple of its parts.
"""

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ranvier.runtime import gpu
from ranvier.runtime.strides import broadcast_strides, next_power_of_two


class _Constants:
    """A dataclass with each field wrapped as a constexpr, which Triton's compiler needs of them."""

    def __init__(self, form: Any) -> None:
        self._text = repr(form)
        for name, value in vars(form).items():
            setattr(self, name, tl.constexpr(_Constants(value) if isinstance(value, Width) else value))

    def __repr__(self) -> str:
        return self._text


@cache
def constants(form: Any) -> Any:
    """A frozen dataclass of compile-time choices, as the one constexpr argument of a kernel."""
    return form if gpu.INTERPRETED else _Constants(form)


@dataclass(frozen=True)
class Width:
    """`size` columns, as a piece of `first` and perhaps another of `second`. Split rows hold `parts` of them."""

    size: int
    first: int
    second: int = 0
    parts: int = 1

    @property
    def padded(self) -> int:
        return self.first + self.second


@cache
def width(size: int, split: bool = True) -> Width:
    whole = max(next_power_of_two(size), 16)
    rest = max(next_power_of_two(size - whole // 2), 16)
    return Width(size, whole // 2, rest) if split and rest < whole // 2 else Width(size, whole)


class Queries(NamedTuple):
    """What launch plans depend on, of the queries. Their products split each operand into `parts`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    card: gpu.Card
    parts: int


def describe(q: Tensor) -> Queries:
    """Three parts hold every bit of a float32, and two are already finer than TF32."""
    card, dtype, parts = gpu.card(q), q.dtype, 1
    if dtype == torch.float32 and card.vendor == "cuda" and card.capability >= 80 and not gpu.INTERPRETED:
        parts = 2 if gpu.dot_precision() == "tf32" else 3
        if q.shape[3] > 128 and card.shared_memory < 2**17:  # the parts of the smallest tiles would not fit
            parts = 1
    return Queries(q.shape, dtype, card, parts)


def real(dtype: torch.dtype) -> Any:
    return tl.float64 if dtype == torch.float64 else tl.float32


_broadcast_strides = lru_cache(maxsize=1024)(broadcast_strides)


def broadcast_view(tensor: Tensor) -> tuple[Any, ...]:
    """A tensor that broadcasts to four axes, such as a mask, as a kernel argument."""
    return tensor, _broadcast_strides(tensor.shape, tensor.stride(), 4)


def strided(tensor: Tensor) -> tuple[Any, ...]:
    """A tensor of 3 or 4 axes as a kernel argument."""
    return tensor, (0, *tensor.stride())[-4:]


def view(tensor: Tensor) -> tuple[Any, ...]:
    """A (batch, heads, rows, columns) tensor as a kernel argument.

    Triton only notes multiples of 16, so strides of head sizes such as 72 go in eighths to keep their wide loads.
    """
    strides = tensor.stride()
    if tensor.shape[3] & 15 == 8 and strides[3] == 1 and not (strides[0] | strides[1] | strides[2]) & 7:
        return tensor, (strides[0] >> 3, strides[1] >> 3, strides[2] >> 3)
    return tensor, strides


@triton.jit
def head_of(tensor, batch, head):
    """The matrix of one head of a `view`: its address and its two strides."""
    base, strides = tensor
    offset = batch.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]
    if len(strides) == 3:
        matrix = base + offset * 8, tl.cast(strides[2], tl.int64) * 8, 1
    else:
        matrix = base + offset, tl.cast(strides[2], tl.int64), tl.cast(strides[3], tl.int64)
    return matrix


@triton.jit
def entries(tensor, batch, head, rows, columns):
    base, row_stride, column_stride = head_of(tensor, batch, head)
    return base + rows * row_stride + columns * column_stride


@triton.jit
def rows_of(matrix, first, rows):
    """The addresses of rows `first + rows`, and the column stride. Only `first` should change within a loop."""
    base, row_stride, column_stride = matrix
    return (base + first * row_stride) + rows * row_stride, column_stride


@triton.jit
def _piece(rows, valid, START: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr):
    columns = START + tl.arange(0, COUNT)[None, :]
    used = valid[:, None]
    if START + COUNT > SIZE:
        used &= columns < SIZE
    return rows[0][:, None] + columns * rows[1], used


@triton.jit
def _load_piece(rows, valid, START: tl.constexpr, COUNT: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr):
    addresses, used = _piece(rows, valid, START, COUNT, WIDTH.size)
    piece = tl.load(addresses, used, other=0.0)
    if PARTS > 1:
        piece = (piece,)
        for part in tl.static_range(1, PARTS):
            piece += (tl.load(addresses + part * ((WIDTH.size + 15) // 16 * 16), used, other=0.0),)
    return piece


@triton.jit
def load(rows, valid, WIDTH: tl.constexpr, SPLIT: tl.constexpr = True):
    PARTS: tl.constexpr = WIDTH.parts if SPLIT else 1
    pieces = (_load_piece(rows, valid, 0, WIDTH.first, WIDTH, PARTS),)
    if WIDTH.second:
        pieces += (_load_piece(rows, valid, WIDTH.first, WIDTH.second, WIDTH, PARTS),)
    return pieces


@triton.jit
def split(tile, PARTS: tl.constexpr):
    """The parts of a float32 tile. A bfloat16 tile is its one part, and a tuple is split already."""
    if not isinstance(tile, tl.tensor):
        parts = tile
    elif tile.dtype == tl.bfloat16:
        parts = (tile,)
    else:
        parts, rest = (), tile.to(tl.float32)
        for _ in tl.static_range(PARTS - 1):
            # Cutting the bits off is four times as fast as converting there and back.
            leading = (rest.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
            parts, rest = parts + (leading.to(tl.bfloat16),), rest - leading
        parts += (rest.to(tl.bfloat16),)
    return parts


@triton.jit
def widen(piece, REAL: tl.constexpr):
    if isinstance(piece, tl.tensor):
        total = piece.to(REAL)
    else:
        total = piece[0].to(REAL)
        for part in tl.static_range(1, len(piece)):
            total += piece[part].to(REAL)
    return total


@triton.jit
def store(rows, valid, pieces, WIDTH: tl.constexpr, ADD: tl.constexpr = False):
    for piece in tl.static_range(len(pieces)):
        addresses, used = _piece(rows, valid, piece * WIDTH.first, pieces[piece].shape[1], WIDTH.size)
        if ADD:
            tl.atomic_add(addresses, pieces[piece], used, sem="relaxed")
        else:
            tl.store(addresses, pieces[piece], used)


@triton.jit
def prefetch(tensor, batch, head, rows, count, WIDTH: tl.constexpr):
    """Ask for rows of a `view` in the L2 cache."""
    LINE: tl.constexpr = 1024 // tensor[0].dtype.element_ty.primitive_bitwidth
    columns = tl.minimum(tl.arange(0, 2)[None, :] * LINE, WIDTH.size - 1)
    addresses = entries(tensor, batch, head, tl.minimum(rows, count - 1)[:, None], columns)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [addresses], tl.int32, False, 1)


@triton.jit
def zeros(ROWS: tl.constexpr, WIDTH: tl.constexpr, REAL: tl.constexpr):
    pieces = (tl.zeros((ROWS, WIDTH.first), REAL),)
    if WIDTH.second:
        pieces = pieces[0], tl.zeros((ROWS, WIDTH.second), REAL)
    return pieces


@triton.jit
def scaled(pieces, factor):
    return [piece * factor for piece in pieces]


@triton.jit
def in_registers(pieces):
    """Hopper reads a product's left side from shared memory each time, if it comes straight from a load."""
    return [piece + tl.zeros_like(piece) for piece in pieces]


@triton.jit
def dot(left, right, total, FORM: tl.constexpr):
    if FORM.parts == 1:
        total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee", out_dtype=total.dtype)
    else:
        lefts, rights, product = split(left, FORM.parts), split(right, FORM.parts), tl.zeros_like(total)
        # The matrix units round their sums toward zero, so the small products come first, and `total` last.
        for order in tl.static_range(FORM.parts - 1, -1, -1):
            for part in tl.static_range(order + 1):
                if part < len(lefts) and order - part < len(rights):
                    product = tl.dot(lefts[part], rights[order - part], product)
        total += product
    return total


@triton.jit
def _transposed(piece):
    return tl.trans(piece) if isinstance(piece, tl.tensor) else [tl.trans(part) for part in piece]


@triton.jit
def add_inner(total, left, right, FORM: tl.constexpr):
    """total + left @ right.T, where both are in pieces."""
    for piece in tl.static_range(len(left)):
        total = dot(left[piece], _transposed(right[piece]), total, FORM)
    return total


@triton.jit
def add_weighted(totals, weights, pieces, FORM: tl.constexpr):
    """totals + weights @ pieces."""
    sums = (dot(weights, pieces[0], totals[0], FORM),)
    if len(pieces) == 2:
        sums += (dot(weights, pieces[1], totals[1], FORM),)
    return sums


@triton.jit
def divide(numerator, denominator):
    """Quotient and remainder of non-negative int32s. The unsigned division is the shorter one."""
    quotient = (tl.cast(numerator, tl.uint32) // tl.cast(denominator, tl.uint32)).to(tl.int32)
    return quotient, numerator - quotient * denominator
