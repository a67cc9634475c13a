"""Dropout as a hash of (seed, head, query, key), so that a backward pass can find the same mask without storing it.

Every back end computes these words, and so drops the same weights for the same seed.
"""

import torch
from torch import Tensor

#: The odd multipliers of the 32-bit mixer ("lowbias32", from Chris Wellons's hash prospector).
FIRST_MULTIPLIER, SECOND_MULTIPLIER = 0x7FEB352D, 0x846CA68B
_WORD = 0xFFFFFFFF


def draw_seed(device: torch.device) -> Tensor:
    """The numbers of the first head, key and query. They stay on the device, so a CUDA graph's replays differ."""
    return torch.randint(2**30, (3,), dtype=torch.int32, device=device)


def skip_queries(seed: Tensor, count: int) -> Tensor:
    """The seed of a call on the queries from `count` on."""
    return torch.cat([seed[:2], seed[2:] + count])


def threshold(probability: float) -> int:
    """A weight is kept if the top 24 bits of its word reach this."""
    return round(probability * 2**24)


def gain(probability: float) -> float:
    return 1 / (1 - probability) if probability < 1 else 0.0


def _mix(x: Tensor) -> Tensor:
    x = x & _WORD
    x = (x ^ (x >> 16)) * FIRST_MULTIPLIER & _WORD
    x = (x ^ (x >> 15)) * (SECOND_MULTIPLIER - 2**32) & _WORD
    return x ^ (x >> 16)


def kept(seed: Tensor, shape: torch.Size, probability: float) -> Tensor:
    """Which of the (batch, heads, queries, keys) weights survive."""
    batch, heads, queries, keys = shape
    group, query, key = (torch.arange(size, device=seed.device) for size in (batch * heads, queries, keys))
    rows = _mix(_mix(seed[0] + group)[:, None] + seed[2] + query)
    return (_mix(rows[..., None] ^ _mix(seed[1] + key)) >> 8 >= threshold(probability)).view(shape)
