"""Causal scans: linear recurrences over time, for state-space models and linear attention."""

from ranvier.scan.chunked.functional import gated_linear_attention, ssd
from ranvier.scan.convolution.functional import causal_conv1d
from ranvier.scan.general.functional import causal_scan
from ranvier.scan.layers.mamba import GatedRMSNorm, Mamba, Mamba2, MambaCache
from ranvier.scan.layers.recurrent import LRU, MinGRU
from ranvier.scan.linear.functional import linear_scan
from ranvier.scan.norm.functional import gated_rms_norm
from ranvier.scan.selective.functional import selective_scan
from ranvier.scan.step.functional import selective_state_update

__all__ = [
    "GatedRMSNorm",
    "LRU",
    "Mamba",
    "Mamba2",
    "MambaCache",
    "MinGRU",
    "causal_conv1d",
    "causal_scan",
    "gated_linear_attention",
    "gated_rms_norm",
    "linear_scan",
    "selective_scan",
    "selective_state_update",
    "ssd",
]
