"""The Numba back end."""

from ranvier.attention.cpu.add import add_terms, sum_terms
from ranvier.attention.cpu.launch import attention_backward, attention_forward, logits_backward, logits_forward

__all__ = ["add_terms", "attention_backward", "attention_forward", "logits_backward", "logits_forward", "sum_terms"]
