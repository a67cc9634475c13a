import pytest
import torch
from torch import nn

import ranvier
from ranvier.integrations import from_norse, from_snntorch
from tests.support import assert_close

snn = pytest.importorskip("snntorch")
norse = pytest.importorskip("norse.torch")
reset = pytest.importorskip("norse.torch.functional.reset")
surrogate = pytest.importorskip("snntorch.surrogate")

WIDTH = 4


def per_neuron(low, high):
    return torch.linspace(low, high, WIDTH)


SNNTORCH = {
    "Leaky": lambda: snn.Leaky(per_neuron(0.5, 0.9), per_neuron(0.8, 1.2), learn_beta=True, learn_threshold=True),
    "Leaky to zero": lambda: snn.Leaky(0.8, reset_mechanism="zero", spike_grad=surrogate.fast_sigmoid(5)),
    "Leaky to zero at once": lambda: snn.Leaky(0.8, reset_mechanism="zero", reset_delay=False),
    "Leaky with no reset": lambda: snn.Leaky(1.2, reset_mechanism="none", spike_grad=surrogate.sigmoid(2)),
    "Synaptic": lambda: snn.Synaptic(0.6, 0.8, learn_alpha=True, spike_grad=surrogate.atan(3.0)),
}
NORSE = {
    "LIFCell": lambda: norse.LIFCell(norse.LIFParameters(v_th=0.4, v_leak=0.1, v_reset=-0.1), dt=0.002),
    "LIF": lambda: norse.LIF(norse.LIFParameters(method="triangle", alpha=0.5)),
    "LIFBoxCell": lambda: norse.LIFBoxCell(
        norse.LIFBoxParameters(nn.Parameter(per_neuron(400, 700)), reset_method=reset.reset_subtract)
    ),
}


def assert_same_spikes_and_gradients(layer, x, expected):
    actual = layer(x)
    assert torch.equal(actual, expected) and 0 < expected.mean() < 1
    leaves, weights = [x, *layer.parameters()], torch.randn_like(x)
    for ours, theirs in zip(*(torch.autograd.grad(y, leaves, weights) for y in (actual, expected)), strict=True):
        assert_close(ours, theirs)


@pytest.mark.backends("reference")
@pytest.mark.parametrize("name", SNNTORCH)
def test_snntorch_layers_match_their_loop_and_share_parameters(backend, name):
    cell, x = SNNTORCH[name](), (torch.randn(12, 3, WIDTH) + 0.3).requires_grad_()
    layer = from_snntorch(cell)
    assert set(layer.parameters()) == set(cell.parameters())
    assert_same_spikes_and_gradients(layer, x, torch.stack([cell(step)[0] for step in x]))


@pytest.mark.backends("reference")
@pytest.mark.parametrize("name", NORSE)
def test_norse_layers_match_their_loop(backend, name):
    cell, x = NORSE[name](), (2 * torch.randn(12, 3, WIDTH) + 1).requires_grad_()
    state, steps = None, []
    for step in x.split(1) if name == "LIF" else x:
        spikes, state = cell(step, state)
        steps.append(spikes)
    layer = from_norse(cell)
    assert len(list(layer.parameters())) == (name == "LIFBoxCell")
    assert_same_spikes_and_gradients(layer, x, torch.stack(steps).view_as(x))


@pytest.mark.parametrize(
    ("convert", "make", "message"),
    [
        (from_snntorch, lambda: snn.Leaky(0.9, reset_delay=False), "reset_delay"),
        (from_snntorch, lambda: snn.Leaky(0.9, graded_spikes_factor=2.0), "graded"),
        (from_snntorch, lambda: snn.Leaky(0.9, spike_grad=surrogate.triangular()), "triangular"),
        (from_snntorch, lambda: snn.Synaptic(0.9, 0.9, reset_mechanism="zero"), "discards"),
        (from_snntorch, lambda: snn.Alpha(0.9, 0.8), "must be snntorch's Leaky or Synaptic"),
        (from_norse, lambda: norse.LIFCell(norse.LIFParameters(method="tanh")), "tanh"),
        (from_norse, lambda: nn.ReLU(), "must be norse's"),
    ],
)
def test_what_cannot_be_matched_is_refused(convert, make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        convert(make())


def test_accelerate_points_to_the_constructors():
    report = ranvier.accelerate(nn.Sequential(snn.Leaky(0.9), norse.LIFCell()))
    assert "from_snntorch" in report.left[0].reason and "from_norse" in report.left[1].reason
