"""The one recurrence behind `ssd` and `gated_linear_attention`, as every back end is handed it.

step = clamp(softplus(step_sizes + biases), lower, upper)      1 with no step sizes
state[t] = exp(log_gates or step * rates) * state[t - 1] + step * outer(values, keys)
output[t] = (scale * state[t] @ queries + skip * values) * silu(gates)
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ranvier.runtime import checks
from ranvier.runtime.strides import ceil_div
from ranvier.scan import packing

CHUNK = 64
SPAN = 2 * CHUNK
TABLE_ROWS = 5
#: The most keys whose state fits on chip, by the bytes of an operand. Wider states are scanned in slices.
MOST_KEYS = {2: 256, 4: 128, 8: 32}


class Operands(NamedTuple):
    """The differentiable inputs, or their gradients. Per-key gates have a head for each head of the keys."""

    queries: Tensor  # (b, l, groups, n)
    keys: Tensor  # (b, l, groups, n)
    values: Tensor  # (b, l, h, d)
    log_gates: Tensor | None = None  # (b, l, h) or (b, l, h, n); never with step sizes or rates
    step_sizes: Tensor | None = None  # (b, l, h)
    rates: Tensor | None = None  # (h,)
    biases: Tensor | None = None  # (h,)
    skip: Tensor | None = None  # (h,) or (h, d)
    gates: Tensor | None = None  # (b, l, h, d)
    initial: Tensor | None = None  # (sequences, h, d, n)

    @property
    def keyed(self) -> bool:
        return self.log_gates is not None and self.log_gates.ndim == 4


class Options(NamedTuple):
    scale: float = 1.0
    softplus: bool = False
    lower: float = -math.inf
    upper: float = math.inf
    return_final: bool = True
    #: Lay the final state out as (sequences, h, n, d) in memory.
    keys_first: bool = False


def operand_dtype(operands: Operands) -> torch.dtype:
    """The dtype in which matrix products take their factors."""
    if checks.working_dtype(*operands) == torch.float64:
        return torch.float64
    dtype = operands.values.dtype
    return dtype if operands.queries.dtype == dtype and operands.keys.dtype == dtype else torch.float32


def slot_count(batch: int, length: int, packed: int | None, size: int) -> int:
    """How many runs of `size` steps are numbered, given how many sequences are `packed`. Each has at least one."""
    if packed is None:
        return batch * torch.sym_max(ceil_div(length, size), 1)
    return packing.slot_count(packed, length, size)


def states_shape(count: int, heads: int, channels: int, keys: int) -> tuple[int, ...]:
    """The GPU's own runs of states have padded rows, so that all are aligned."""
    return count, heads, channels, ceil_div(keys, 16) * 16


def workspace(
    keys_shape: Sequence[int], heads: int, channels: int, packed: int | None, keyed: bool, dtype: torch.dtype
) -> list[tuple[Sequence[int], torch.dtype]]:
    """The shapes and dtypes of what a GPU's forward pass leaves for its backward pass. The states come last."""
    batch, length, groups, keys = keys_shape
    slots = slot_count(batch, length, packed, CHUNK if keyed else SPAN)
    states = (states_shape(slots, heads, channels, keys), dtype)
    if keyed:
        decays = ((slots, heads, keys), torch.promote_types(dtype, torch.float32))
        return [((slots, heads, CHUNK, CHUNK), dtype), decays, (keys_shape, dtype), (keys_shape, dtype), states]
    # Differences of running sums need more digits than the products that they weigh.
    tables = ((slots, heads, TABLE_ROWS, SPAN), torch.float32 if dtype.itemsize == 2 else torch.float64)
    return [((2 * slots, groups, CHUNK, CHUNK), dtype), tables, states]


def strided_state(state: Tensor | None) -> Any:
    """A (sequences, h, d, n) tensor as the kernels take it, with its channels where a sequence has its steps."""
    if state is None:
        return None
    by_sequence, by_head, by_channel, by_key = state.stride()
    return state, (by_sequence, by_channel, by_head, by_key)
