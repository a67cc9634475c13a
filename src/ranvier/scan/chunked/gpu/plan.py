"""Chooses tiles, and how to split time, from the sizes and the card."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ranvier.runtime import gpu
from ranvier.runtime.strides import ceil_div, next_power_of_two
from ranvier.scan.chunked.problem import CHUNK

Constants = dict[str, Any]
# Each piece folds in the summaries of all pieces before it, one after another.
_MOST_PIECES = 48
_SHORTEST_PIECE = 8
TUNE: dict[str, Constants] = {}


class Plan(NamedTuple):
    """The compile-time constants of each kernel, and how many programs it has for a chunk or piece."""

    prepare: Constants
    outputs: Constants
    output_programs: int
    states: Constants
    state_programs: int
    gradient: Constants
    key_tiles: int
    gate_gradient: Constants
    ungate: Constants


def _tile(size: int, most: int) -> int:
    return min(max(next_power_of_two(size), 16), most)


@lru_cache(maxsize=256)
def choose(
    sizes: tuple[int, int, int, int], keyed: bool, dtype: torch.dtype, precision: str, far: bool, card: gpu.Card
) -> Plan:
    """`sizes` are heads, groups, channels and keys; `far` is whether offsets within a tile need 64 bits."""
    heads, groups, channels, keys = sizes
    half, roomy = dtype.itemsize == 2, card.shared_memory > 160_000
    if dtype == torch.float32 and precision == "ieee" and card.vendor == "cuda" and card.capability >= 80:
        precision = TUNE.get("precision", "tf32x3")
    index = tl.int64 if far else tl.int32
    shared = {"H": heads, "N": keys, "PRECISION": precision, "INDEX": index}
    if not keyed:
        shared["G"] = groups
    widest = 64 if half else 32
    tile_d, tile_n, all_keys = _tile(channels, widest), _tile(keys, widest), _tile(keys, 256)
    stages = 3 if half and roomy else 2 if half and card.vendor == "cuda" else 1

    prepare = shared | {"TILE_N": tile_n}
    if not keyed:
        prepare["TILE_H"] = min(next_power_of_two(heads // groups), 32)
    sweep = shared | {"G": groups, "D": channels, "KEYED": keyed, "OPERAND": gpu.DTYPES[dtype], "FLIP": True}
    outputs = sweep | {"TILE_D": tile_d, "TILE_N": all_keys, "STAGES": min(stages, 2) if roomy or keys <= 128 else 1}
    states = sweep | {"TILE_D": tile_d, "TILE_N": tile_n, "STAGES": stages}
    gradient = shared | {"D": channels, "TILE_D": tile_d, "TILE_N": tile_n, "STAGES": stages}
    prepare |= TUNE.get("prepare", {})
    outputs |= TUNE.get("outputs", {})
    states |= TUNE.get("states", {})
    gradient |= TUNE.get("gradient", {})
    key_tiles = ceil_div(keys, gradient["TILE_N"])
    real = gpu.DTYPES[torch.promote_types(dtype, torch.float32)]
    return Plan(
        prepare,
        outputs,
        heads * ceil_div(channels, outputs["TILE_D"]),
        states,
        heads * ceil_div(channels, states["TILE_D"]) * ceil_div(keys, states["TILE_N"]),
        gradient,
        key_tiles,
        {
            "H": heads,
            "PARTS": key_tiles * ceil_div(channels, gradient["TILE_D"]),
            "KEY_TILES": key_tiles,
            "TILE_H": min(next_power_of_two(heads), 8),
        },
        {"H": heads, "D": channels, "REAL": real, "INDEX": index, "TILE_D": tile_d},
    )


def span(batch: int, length: int, programs: int, card: gpu.Card) -> int:
    """How many chunks a program sweeps. Splitting costs a second pass, so it is only for a card that is half idle."""
    chunks = max(ceil_div(length, CHUNK), 1)
    pieces = min(2 * card.processors // max(batch * programs, 1), _MOST_PIECES, chunks // _SHORTEST_PIECE)
    pieces = TUNE.get("pieces", pieces)
    return ceil_div(chunks, pieces) if pieces > 2 else chunks
