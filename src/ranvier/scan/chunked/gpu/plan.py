"""Chooses tiles, and how to split time, from the sizes and the card, and binds them to the kernels."""

from functools import lru_cache
from typing import Any

import torch
import triton.language as tl

from ranvier.runtime import gpu
from ranvier.runtime.strides import ceil_div, next_power_of_two
from ranvier.scan.chunked.gpu import gates, keyed, scalar, sweep
from ranvier.scan.chunked.problem import CHUNK, SPAN, slot_count, states_shape

# Each piece of a split sequence folds in the summaries of all pieces before it, one after another.
MOST_PIECES = 48
SHORTEST_PIECE = 8


def _tile(size: int, most: int) -> int:
    # On Hopper, ptxas 12.8 can mix up the operands of a product that follows one over just 16 terms. Only float64,
    # which takes other instructions, has a `most` that small.
    return min(max(next_power_of_two(size), 32), most)


def _piece(length: int, programs: int, room: int) -> int:
    """How many chunks a program sweeps. Splitting costs a second pass, so it is only for a card that is mostly idle."""
    chunks = max(ceil_div(length, CHUNK), 1)
    pieces = min(room // max(programs, 1), MOST_PIECES, chunks // SHORTEST_PIECE)
    return ceil_div(chunks, pieces) if pieces > 2 else chunks


def _sweep_stages(keys: int, is_alone: bool, card: gpu.Card) -> int:
    """For 16-bit operands. Two programs to a processor hide more waiting than loading further ahead does."""
    if card.vendor != "cuda" or card.shared_memory < 160_000:
        return 2 if card.vendor == "cuda" and keys <= 128 else 1
    return 3 if keys <= 64 or (keys <= 128 and is_alone and card.shared_memory > 200_000) else 2


class Plan:
    """The launches of a call, and the shapes of their buffers. `far` is whether offsets in a tile need 64 bits."""

    def __init__(
        self,
        values_shape: tuple[int, ...],
        keys_shape: tuple[int, ...],
        packed: int | None,
        is_keyed: bool,
        softplus: bool,
        dtype: torch.dtype,
        precision: str,
        far: bool,
        card: gpu.Card,
    ) -> None:
        (batch, length, heads, channels), (_, _, groups, keys) = values_shape, keys_shape
        self.real = torch.promote_types(dtype, torch.float32)
        half, on_nvidia = dtype.itemsize == 2, card.vendor == "cuda" and not gpu.INTERPRETED
        is_single, on_hopper = dtype == torch.float32, on_nvidia and card.capability == 90
        # Several products on tensor cores keep float32's digits. Only Hopper has the registers for six.
        by_warp = "tf32x3" if is_single and precision == "ieee" and on_nvidia and card.capability >= 80 else precision
        precision = "bf16x6" if on_hopper and by_warp == "tf32x3" else by_warp
        index = tl.int64 if far else tl.int32
        tile_d = _tile(channels, 64 if half or (is_single and on_hopper) else 32)
        tile_n = _tile(keys, 128 // dtype.itemsize)
        tiles_d, tiles_n = ceil_div(channels, tile_d), ceil_div(keys, tile_n)
        stages = 1 if not half or card.vendor != "cuda" else 3 if card.shared_memory > 160_000 else 2
        place: dict[str, Any] = {"sequences": packed or batch, "length": length, "H": heads}
        shared = place | {"N": keys, "PRECISION": precision, "INDEX": index, "TILE_N": tile_n}
        tiled = shared | {"D": channels, "TILE_D": tile_d, "STAGES": stages}

        piece = _piece(length, batch * heads * tiles_d, card.processors * (1 if is_keyed and keys > 64 else 2))
        pieces = slot_count(batch, length, packed, piece * CHUNK)
        programs = pieces * heads * tiles_d
        self.is_split, self.summaries = piece * CHUNK < length, states_shape(pieces, heads, channels, keys)
        sweeps = tiled | {"G": groups, "KEYED": is_keyed, "OPERAND": gpu.DTYPES[dtype], "piece": piece}
        whole = sweeps | {"TILE_N": _tile(keys, 256), "PREFETCH": on_nvidia, "SUMMARISE": False}
        whole["STAGES"] = _sweep_stages(keys, programs <= card.processors, card) if half else 1
        self.sweep = [gpu.Launch(sweep.sweep_kernel, (programs,), **whole, REVERSE=way) for way in (False, True)]
        self.summarise = [
            gpu.Launch(sweep.sweep_kernel, (programs * tiles_n,), **sweeps, PREFETCH=False, SUMMARISE=True, REVERSE=way)
            for way in (False, True)
        ]
        self.skip_shares = (slot_count(batch, length, None, CHUNK), heads, channels)
        ungate = {"H": heads, "D": channels, "REAL": gpu.DTYPES[self.real], "INDEX": index, "TILE_D": tile_d}
        self.ungate = gpu.Launch(sweep.ungate_kernel, (self.skip_shares[0] * heads * tiles_d,), length=length, **ungate)

        slots = slot_count(batch, length, packed, CHUNK if is_keyed else SPAN)
        if is_keyed:
            launch, products = gpu.WarpLaunch if is_single and on_hopper else gpu.Launch, {"PRECISION": by_warp}
            self.prepare = launch(keyed.prepare_kernel, (slots * heads,), **shared | products)
            self.keys = launch(keyed.gradient_kernel, (slots * heads * tiles_n,), **tiled | products)
            return
        tile_h = min(next_power_of_two(heads), 4)
        tiles_h, by_head = ceil_div(heads, tile_h), {"SOFTPLUS": softplus, "TILE_H": tile_h}
        prepare = shared | by_head | {"G": groups, "TILE_N": _tile(keys, 2 * tile_n)}
        self.prepare = gpu.Launch(gates.prepare_kernel, (slots * (2 * groups + tiles_h),), **prepare)
        self.pairs = gpu.Launch(scalar.pairs_kernel, (slots * groups * 3,), **tiled, G=groups)
        self.keys = gpu.Launch(scalar.keys_kernel, (slots * groups * tiles_n,), **tiled, G=groups, num_warps=8)
        shares = {"PAIR_SHARES": tiles_d, "STATE_SHARES": tiles_d * tiles_n}
        self.gates = gpu.Launch(gates.gradient_kernel, (slots * tiles_h,), **place, **by_head, **shares)
        self.total = gpu.Launch(gates.total_kernel, (3 * heads,), spans=slots, H=heads)
        self.pair_grads = (slots, groups, SPAN, SPAN)
        self.pair_terms = (slots, heads, tiles_d, gates.PAIR_TERMS.value)
        self.state_terms = (slots, heads, tiles_d * tiles_n, gates.STATE_TERMS.value)
        self.sums = (slots, 3, heads)


choose = lru_cache(maxsize=512)(Plan)
