"""Spiking neurons, fused over time."""

from ranvier.spiking import surrogates
from ranvier.spiking.custom import FusedStep, fuse, spike
from ranvier.spiking.functional import neuron
from ranvier.spiking.layers import (
    ALIF,
    IAF,
    LIF,
    PSN,
    PSP,
    ExpLeak,
    RecurrentLIF,
    SequenceLayer,
    SlidingPSN,
    SpikeResponse,
    StepLayer,
    detach_states,
    reset_states,
)
from ranvier.spiking.models import adex, izhikevich, resonate_and_fire
from ranvier.spiking.parallel.functional import psn
from ranvier.spiking.response.functional import leaky, psp, spike_response
from ranvier.spiking.types import Output, State

__all__ = [
    "neuron",
    "Output",
    "State",
    "surrogates",
    "leaky",
    "psp",
    "psn",
    "spike_response",
    "fuse",
    "FusedStep",
    "spike",
    "izhikevich",
    "adex",
    "resonate_and_fire",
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
