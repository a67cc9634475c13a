"""The Triton back end."""

from ranvier.attention.gpu import replay
from ranvier.attention.gpu.attention import attention_backward, attention_forward
from ranvier.attention.gpu.logits import add_terms, logits_backward, logits_forward, sum_terms

__all__ = [
    "add_terms",
    "attention_backward",
    "attention_forward",
    "logits_backward",
    "logits_forward",
    "replay",
    "sum_terms",
]
