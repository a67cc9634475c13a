import math

import pytest
import torch

from ranvier.spiking import State, neuron
from tests.spiking.checks import assert_matches_reference, uniform
from tests.support import assert_close

FUSED = pytest.mark.backends("numba", "interpreter", "cuda")


def weights(neurons, dtype=torch.float64):
    """Multiples of 1/128, whose sums are exact, so that no order of summation moves a spike."""
    return (torch.randn(neurons, neurons, dtype=dtype) * 40 / math.sqrt(neurons)).round() / 128


@FUSED
def test_with_every_other_option(backend):
    """Batch first, two batch axes, unequal lengths, and neurons that fill no tile."""
    assert_matches_reference(
        backend,
        neuron,
        x=uniform(3, 6, 2, 19, high=2.0),
        recurrent=weights(19),
        decay=uniform(19, low=0.6, high=0.9),
        synapse_decay=uniform(low=0.2, high=0.4),
        adapt_decay=0.8,
        adapt_gain=uniform(2, 1, low=0.5),
        reset="delayed",
        max_spikes=2,
        refractory_steps=1,
        state=State(uniform(3, 2, 19), spikes=uniform(19, low=0, high=1).round()),
        lengths=torch.tensor([6, 0, 4]),
        record=("h",),
        time_dim=1,
    )


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("shape", [(60, 128, 256), (9, 50, 1008), (5, 1100, 208), (4, 4500, 48)], ids=str)
def test_each_way_of_sharing_the_card(backend, shape):
    """A tile a program; several tiles a program; the larger tile; and more groups of rows than processors."""
    x = (uniform(*shape, dtype=torch.float32) * 64).round() / 64
    assert_matches_reference(backend, neuron, x=x, recurrent=weights(shape[-1], torch.float32), decay=0.5)


@pytest.mark.backends("cuda")
def test_tf32_products(backend):
    x, recurrent = uniform(20, 32, 256, dtype=torch.float32).cuda().requires_grad_(), weights(256, torch.float32).cuda()
    exact = neuron(x, recurrent=recurrent, decay=0.5).spikes
    torch.set_float32_matmul_precision("high")
    try:
        quick = neuron(x, recurrent=recurrent, decay=0.5).spikes
        (gradient,) = torch.autograd.grad(quick.sum(), x)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(quick, exact)
    assert_close(gradient, torch.autograd.grad(exact.sum(), x)[0], torch.float16)


def test_a_sequence_split_over_calls_equals_one_call(backend):
    x, recurrent = (t.to(backend.device).requires_grad_() for t in (uniform(9, 2, 16).float(), weights(16).float()))
    whole = neuron(x, recurrent=recurrent, decay=0.9).spikes
    parts, state = [], None
    for part in x.split([4, 0, 5]):
        spikes, state, *_ = neuron(part, recurrent=recurrent, decay=0.9, state=state)
        parts.append(spikes)
    assert torch.equal(torch.cat(parts), whole) and parts[0][-1].any()
    for ours, theirs in zip(
        *(torch.autograd.grad(s.sum(), (x, recurrent)) for s in (torch.cat(parts), whole)), strict=True
    ):
        assert_close(ours, theirs)


@pytest.mark.backends("reference", "interpreter")
def test_one_byte_spikes_mark_a_nan_and_all_that_it_reaches(backend):
    x = torch.tensor([[1.5, 0.0], [math.nan, 0.0], [0.0, 0.0]])
    spikes = neuron(x, recurrent=torch.tensor([[0.0, 0.0], [1.0, 0.0]]), spike_dtype=torch.uint8).spikes
    assert spikes.dtype == torch.uint8 and spikes.tolist() == [[1, 0], [255, 1], [255, 255]]


def test_an_input_with_no_axis_of_neurons_is_refused():
    with pytest.raises(ValueError, match="recurrent needs an axis of neurons"):
        neuron(torch.ones(5), recurrent=torch.ones(1, 1))
