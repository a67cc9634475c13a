"""Attention with relative positions on 1-D, 2-D and 3-D grids."""

from ranvier.attention.functional import add_relative_logits, relative_attention, relative_logits
from ranvier.attention.layers import RelativeAttention, RelativeTable
from ranvier.attention.positions import index_map, resize_table

__all__ = [
    "RelativeAttention",
    "RelativeTable",
    "add_relative_logits",
    "index_map",
    "relative_attention",
    "relative_logits",
    "resize_table",
]
