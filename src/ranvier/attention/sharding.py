"""Sharding rules: attention is independent along the batch and the heads."""

from typing import Any

from ranvier.runtime.sharding import Rule

_AXES = {
    **dict.fromkeys(("q", "k", "v", "tables", "attn_mask", "hidden", "logits", "terms"), "bh.."),
    **dict.fromkeys(("content_bias", "position_biases"), "h."),
}


def attention(call: Any) -> Rule:
    if getattr(call, "dropout_p", 0):
        # Ranks that share a seed would drop alike in different samples, and replicas that do not would drift apart.
        raise ValueError(f"dropout_p must be 0 with DTensors, got {call.dropout_p}")
    return Rule(_AXES, ("bh..",))
