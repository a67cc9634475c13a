"""Spiking neurons, fused over time."""

from ranvier.spiking import surrogates
from ranvier.spiking.functional import neuron
from ranvier.spiking.types import Output, State

__all__ = ["Output", "State", "neuron", "surrogates"]
