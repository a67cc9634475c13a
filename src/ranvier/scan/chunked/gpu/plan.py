"""Chooses tiles, and how to split time, from the sizes and the card, and binds them to the kernels."""

from functools import lru_cache
from typing import Any

import torch
import triton.language as tl

from ranvier.runtime import gpu
from ranvier.runtime.strides import ceil_div, next_power_of_two
from ranvier.scan.chunked.gpu import gates, keyed, scalar, sweep
from ranvier.scan.chunked.problem import CHUNK, SPAN, slot_count

# Each piece of a split sequence folds in the summaries of all pieces before it, one after another.
MOST_PIECES = 48
SHORTEST_PIECE = 8
TUNE: dict[str, Any] = {}


def _tile(size: int, most: int) -> int:
    return min(max(next_power_of_two(size), 16), most)


def _piece(batch: int, length: int, programs: int, card: gpu.Card) -> int:
    """How many chunks a program sweeps. Splitting costs a second pass, so it is only for a card that is mostly idle."""
    chunks = max(ceil_div(length, CHUNK), 1)
    pieces = min(2 * card.processors // max(batch * programs, 1), MOST_PIECES, chunks // SHORTEST_PIECE)
    pieces = TUNE.get("pieces", pieces)
    return ceil_div(chunks, pieces) if pieces > 2 else chunks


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
        half, roomy = dtype.itemsize == 2, card.shared_memory > 160_000
        if (
            dtype == torch.float32
            and precision == "ieee"
            and card.vendor == "cuda"
            and card.capability >= 80
            and not gpu.INTERPRETED
        ):
            # Six products on tensor cores keep float32's digits.
            precision = TUNE.get("precision", "bf16x6")
        index = tl.int64 if far else tl.int32
        place = {"sequences": packed or batch, "length": length, "H": heads}
        shared = place | {"N": keys, "PRECISION": precision, "INDEX": index}
        tile_d, tile_n = _tile(channels, 64 if dtype.itemsize < 8 else 32), _tile(keys, 64 if half else 32)
        tile_d, tile_n = TUNE.get("tiles", (tile_d, tile_n))
        tiles_d, tiles_n = ceil_div(channels, tile_d), ceil_div(keys, tile_n)
        stages = 3 if half and roomy else 2 if half and card.vendor == "cuda" else 1
        tiled = shared | {"D": channels, "TILE_D": tile_d, "TILE_N": tile_n, "STAGES": stages}

        piece = _piece(batch, length, heads * tiles_d, card)
        pieces = slot_count(batch, length, packed, piece * CHUNK)
        self.is_split = piece * CHUNK < length
        self.summaries = (pieces, heads, channels, ceil_div(keys, 16) * 16)
        sweeps = tiled | {
            "G": groups,
            "KEYED": is_keyed,
            "OPERAND": gpu.DTYPES[dtype],
            "piece": piece,
            "PREFETCH": False,
        }
        programs = pieces * heads * tiles_d
        # With too few programs for two to a processor, shared memory is better spent on loading further ahead.
        alone = programs <= card.processors and card.shared_memory > 200_000 and half and keys <= 128
        ahead = 3 if alone else min(stages, 2) if roomy or keys <= 128 else 1
        outputs = (
            sweeps
            | {"TILE_N": _tile(keys, 256), "STAGES": ahead, "PREFETCH": card.vendor == "cuda" and not gpu.INTERPRETED}
            | TUNE.get("outputs", {})
        )
        sweeps |= TUNE.get("states", {})
        self.summarise, self.sweep = (
            [gpu.Launch(sweep.sweep_kernel, (count,), **fixed, REVERSE=way, SUMMARISE=first) for way in (False, True)]
            for count, fixed, first in ((programs * tiles_n, sweeps, True), (programs, outputs, False))
        )
        self.skip_shares = (slot_count(batch, length, None, CHUNK), heads, channels)
        self.ungate = gpu.Launch(
            sweep.ungate_kernel,
            (self.skip_shares[0] * heads * tiles_d,),
            **{"length": length, "H": heads, "D": channels},
            **{"REAL": gpu.DTYPES[self.real], "INDEX": index, "TILE_D": tile_d},
        )

        slots = slot_count(batch, length, packed, CHUNK if is_keyed else SPAN)
        if is_keyed:
            self.prepare = gpu.Launch(
                keyed.prepare_kernel, (slots * heads,), **shared | {"TILE_N": tile_n} | TUNE.get("prepare", {})
            )
            tiled |= TUNE.get("keys", {})
            self.keys = gpu.Launch(keyed.gradient_kernel, (slots * heads * ceil_div(keys, tiled["TILE_N"]),), **tiled)
            return
        tile_h = min(next_power_of_two(heads), TUNE.get("tile_h", 4))
        tiles_h, by_head = ceil_div(heads, tile_h), {"SOFTPLUS": softplus, "TILE_H": tile_h}
        grid = (slots * (2 * groups + tiles_h),)
        self.prepare = gpu.Launch(
            gates.prepare_kernel, grid, **shared, **by_head, G=groups, TILE_N=_tile(keys, 2 * tile_n)
        )
        self.pairs = gpu.Launch(scalar.pairs_kernel, (slots * groups * 3,), **tiled | TUNE.get("pairs", {}), G=groups)
        tiled |= {"num_warps": 8} | TUNE.get("keys", {})
        tiles_n = ceil_div(keys, tiled["TILE_N"])
        self.keys = gpu.Launch(scalar.keys_kernel, (slots * groups * tiles_n,), **tiled, G=groups)
        shares = {"PAIR_SHARES": tiles_d, "STATE_SHARES": tiles_d * tiles_n}
        self.gates = gpu.Launch(gates.gradient_kernel, (slots * tiles_h,), **place, **by_head, **shares)
        self.total = gpu.Launch(gates.total_kernel, (3 * heads,), spans=slots, H=heads)
        self.pair_grads = (slots, groups, SPAN, SPAN)
        self.pair_terms = (slots, heads, tiles_d, gates.PAIR_TERMS.value)
        self.state_terms = (slots, heads, tiles_d * tiles_n, gates.STATE_TERMS.value)
        self.sums = (slots, 3, heads)


choose = lru_cache(maxsize=512)(Plan)
