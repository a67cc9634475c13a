"""Modules that hold a neuron's parameters and state, and call the fused functions."""

from ranvier.spiking.layers.base import SequenceLayer, detach_states, reset_states
from ranvier.spiking.layers.filters import PSN, PSP, ExpLeak, SlidingPSN, SpikeResponse
from ranvier.spiking.layers.lif import ALIF, IAF, LIF, RecurrentLIF
from ranvier.spiking.layers.step import StepLayer

__all__ = [
    "LIF",
    "IAF",
    "ALIF",
    "RecurrentLIF",
    "ExpLeak",
    "PSP",
    "SpikeResponse",
    "PSN",
    "SlidingPSN",
    "StepLayer",
    "SequenceLayer",
    "detach_states",
    "reset_states",
]
