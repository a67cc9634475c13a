import torch

from ranvier import spiking
from tests.contract.entry import Entry

# Strides that are multiples of 16 at every batch size, as a real layer's are.
CHANNELS = 16


def lif_inputs(batch, length):
    return {
        "x": torch.randn(length, batch, CHANNELS) * 0.6 + 0.3,
        "decay": torch.rand(CHANNELS) * 0.3 + 0.65,
        "threshold": torch.rand(CHANNELS) * 0.4 + 0.8,
        "v0": torch.rand(batch, CHANNELS) * 0.5,
    }


def lif(x, v0, **parameters):
    output = spiking.neuron(x, state=spiking.State(v0), **parameters)
    return output.spikes, output.state.v


def synaptic_inputs(batch, length):
    return {
        "x": torch.randn(batch, length, CHANNELS) * 0.6 + 0.3,
        "decay": torch.tensor(0.875),
        "gain": torch.rand(batch, CHANNELS) * 0.5 + 0.5,
        "synapse_decay": torch.rand(CHANNELS) * 0.3 + 0.3,
        "floor": -torch.rand(CHANNELS) * 0.2,
        "v0": torch.rand(batch, CHANNELS) * 0.5,
        "i0": torch.randn(batch, CHANNELS) * 0.5,
        "lengths": (length - 3 * torch.arange(batch)) % (length + 1),
    }


def synaptic(x, v0, i0, **parameters):
    output = spiking.neuron(x, state=spiking.State(v0, i0), max_spikes=3, time_dim=1, record=("v",), **parameters)
    return output.spikes, output.v, output.state.v, output.state.i


def recurrent_inputs(batch, length):
    neurons = 5 * CHANNELS
    return {
        "x": torch.randn(length, batch, neurons) * 0.6 + 0.2,
        "recurrent": torch.randn(neurons, neurons) * 0.03,
        "decay": torch.rand(neurons) * 0.3 + 0.6,
        "v0": torch.rand(batch, neurons) * 0.5,
        "s0": torch.rand(batch, neurons).round(),
    }


def recurrent(x, v0, s0, **parameters):
    output = spiking.neuron(x, state=spiking.State(v0, spikes=s0), **parameters)
    return output.spikes, output.state.v, output.state.spikes


def response_inputs(batch, length):
    return {
        "u": torch.randn(length, batch, CHANNELS) + 0.5,
        "threshold": torch.rand(CHANNELS) * 0.4 + 0.8,
        "refractory": -(0.8 ** torch.arange(21.0)),
    }


def reset_inputs(batch, length):
    u = torch.randn(length, batch, CHANNELS) + 0.5
    return {"u": u, "decay": torch.rand(CHANNELS) * 0.3 + 0.6, "floor": torch.tensor(-0.5)}


def psp_inputs(batch, length):
    return {"x": torch.randn(batch, length, CHANNELS), "kernel": torch.randn(19)}


def parallel_inputs(batch, neurons):
    """The weights fix the length, so the suite's lengths set the number of neurons."""
    return {"x": torch.randn(6, batch, neurons * CHANNELS), "weight": torch.randn(6, 6) / 2, "bias": -torch.rand(6)}


def resonator_inputs(batch, length):
    return {"x": torch.randn(length, batch, CHANNELS) * 0.5, "frequency": torch.rand(CHANNELS)}


def resonator(x, **parameters):
    spikes, state = spiking.resonate_and_fire(x, **{"decay": 0.85, **parameters})
    return spikes, state["v"]


ENTRIES = [
    Entry(
        name="spiking.neuron",
        call=lif,
        inputs=lif_inputs,
        activations=["x"],
        huge_size=(8, 64),
        smooth=False,
        inductor=True,
        refused=[
            ("decay", lambda inputs: {"decay": inputs["decay"][:-1]}),
            ("threshold", lambda inputs: {"threshold": "one"}),
            ("state", lambda inputs: {"v0": inputs["v0"][:2]}),
            ("reset", lambda inputs: {"reset": "hard"}),
            ("time_dim", lambda inputs: {"time_dim": 3}),
        ],
    ),
    Entry(
        name="spiking.neuron-synaptic",
        call=synaptic,
        inputs=synaptic_inputs,
        activations=["x"],
        smooth=False,
        thorough=False,
        refused=[
            ("lengths", lambda inputs: {"lengths": inputs["lengths"][:2]}),
            ("lengths", lambda inputs: {"lengths": inputs["lengths"].float()}),
        ],
    ),
    Entry(
        name="spiking.recurrent",
        call=recurrent,
        inputs=recurrent_inputs,
        activations=["x"],
        size=(3, 5),
        large_size=(37, 40),
        smooth=False,
        refused=[
            ("recurrent", lambda inputs: {"recurrent": inputs["recurrent"][1:]}),
            ("state.spikes", lambda inputs: {"s0": inputs["s0"][:2]}),
        ],
    ),
    Entry(
        name="spiking.spike_response",
        call=lambda u, **parameters: spiking.spike_response(u, **parameters),
        inputs=response_inputs,
        activations=["u"],
        size=(3, 19),
        huge_size=(8, 64),
        smooth=False,
        thorough=False,
        refused=[
            ("refractory", lambda inputs: {"refractory": inputs["refractory"][None]}),
            ("one of decay and refractory", lambda inputs: {"decay": 0.9}),
            ("floor", lambda inputs: {"floor": -1.0}),
        ],
    ),
    Entry(
        name="spiking.spike_response-exponential",
        call=lambda u, **parameters: spiking.spike_response(u, **parameters),
        inputs=reset_inputs,
        activations=["u"],
        smooth=False,
        thorough=False,
        refused=[("decay", lambda inputs: {"decay": inputs["decay"][1:]})],
    ),
    Entry(
        name="spiking.psp",
        call=lambda x, kernel: spiking.psp(x, kernel, time_dim=1),
        inputs=psp_inputs,
        activations=["x"],
        size=(3, 35),
        huge_size=(8, 64),
        thorough=False,
        refused=[("kernel", lambda inputs: {"kernel": inputs["kernel"][:0]})],
    ),
    Entry(
        name="spiking.leaky",
        call=lambda x, decay, v0: spiking.leaky(x, decay, v0),
        inputs=lambda *size: {name: tensor for name, tensor in lif_inputs(*size).items() if name != "threshold"},
        activations=["x"],
        thorough=False,
        refused=[("decay", lambda inputs: {"decay": inputs["x"]}), ("v0", lambda inputs: {"v0": inputs["v0"][:2]})],
    ),
    Entry(
        name="spiking.psn",
        call=lambda x, weight, bias: spiking.psn(x, weight, bias),
        inputs=parallel_inputs,
        activations=["x"],
        size=(3, 5),
        large_size=(37, 20),
        huge_size=(8, 64),
        smooth=False,
        thorough=False,
        refused=[
            ("weight", lambda inputs: {"x": inputs["x"][1:]}),
            ("bias", lambda inputs: {"bias": inputs["weight"]}),
        ],
    ),
    Entry(
        name="spiking.fuse",
        call=resonator,
        inputs=resonator_inputs,
        activations=["x"],
        smooth=False,
        thorough=False,
        refused=[
            ("parameters", lambda inputs: {"frequncy": 1.0}),
            ("state", lambda inputs: {"state": {"w": 0.0}}),
        ],
    ),
]
