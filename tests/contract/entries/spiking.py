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
]
