"""Causal scans: linear recurrences over time, for state-space models and linear attention."""

from ranvier.scan.chunked.functional import gated_linear_attention, ssd
from ranvier.scan.general.functional import causal_scan
from ranvier.scan.linear.functional import linear_scan
from ranvier.scan.selective.functional import selective_scan, selective_state_update

__all__ = [
    "causal_scan",
    "gated_linear_attention",
    "linear_scan",
    "selective_scan",
    "selective_state_update",
    "ssd",
]
