"""Modules that hold a neuron's parameters and state, and call the fused functions."""

from ranvier.spiking.layers.base import SequenceLayer, detach_states, reset_states
from ranvier.spiking.layers.lif import IAF, LIF

__all__ = ["IAF", "LIF", "SequenceLayer", "detach_states", "reset_states"]
