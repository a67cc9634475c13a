import torch

from ranvier.potential import mixture_potential
from tests.contract.entry import Entry

CHANNELS, COMPONENTS = 3, 13


def grid_inputs(batch, length):
    return {
        "x": torch.randn(batch, CHANNELS, length, 2) * 0.7,
        "weights": torch.rand(CHANNELS, COMPONENTS) + 0.05,
        "means": torch.linspace(-1, 1, COMPONENTS),
        "widths": torch.rand(CHANNELS) * 0.2 + 0.15,
    }


def per_sample_inputs(batch, length):
    """Every element has its own mixture, as in a mixture density network."""
    return {
        "x": torch.randn(batch, length),
        "weights": torch.rand(batch, length, 5) + 0.05,
        "means": torch.randn(batch, length, 5),
        "widths": torch.rand(batch, length, 5) * 0.5 + 0.3,
    }


ENTRIES = [
    Entry(
        name="potential.mixture",
        call=mixture_potential,
        inputs=grid_inputs,
        activations=["x"],
        huge_size=(8, 128),
        compile_sizes=[(2, 2**18)],
        inductor=True,
        refused=[
            ("means", lambda inputs: {"means": inputs["means"][:-1]}),
            ("widths", lambda inputs: {"widths": inputs["widths"][:-1]}),
            ("widths", lambda inputs: {"widths": -1.0}),
            ("weights", lambda inputs: {"weights": inputs["weights"][:2]}),
            ("weights", lambda inputs: {"weights": inputs["weights"].long()}),
            ("component", lambda inputs: {"weights": inputs["weights"][:, :0], "means": inputs["means"][:0]}),
            ("x must", lambda inputs: {"x": inputs["x"].flatten()}),
            ("only", lambda inputs: {"only": "score"}),
        ],
    ),
    Entry(
        name="potential.mixture-per-sample",
        call=mixture_potential,
        inputs=per_sample_inputs,
        activations=["x"],
        thorough=False,
        refused=[("widths", lambda inputs: {"widths": inputs["widths"][..., :2]})],
    ),
]
