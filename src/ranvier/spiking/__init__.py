"""Spiking neurons, fused over time."""

from ranvier.spiking import surrogates
from ranvier.spiking.functional import neuron
from ranvier.spiking.layers import IAF, LIF, SequenceLayer, detach_states, reset_states
from ranvier.spiking.types import Output, State

__all__ = ["IAF", "LIF", "SequenceLayer", "detach_states", "reset_states", "Output", "State", "neuron", "surrogates"]
