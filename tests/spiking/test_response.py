import pytest
import torch

from ranvier.spiking import leaky, neuron, psp, spike_response, surrogates
from tests.spiking.checks import assert_matches_reference, uniform
from tests.support import assert_close, load_golden

FUSED = pytest.mark.backends("numba", "interpreter", "cuda")


def given_slopes(slopes):
    """A surrogate that ignores the potential. The reference asks a step at a time, and the kernels all at once."""
    steps = iter(slopes)
    return lambda h, theta: slopes if h.shape == slopes.shape else next(steps)


def test_leaky_matches_exodus(backend):
    data = load_golden("spiking", "op_leaky", device=backend.device)
    x, decay, v0 = (data[name].requires_grad_() for name in ("x", "a", "v0"))
    y = leaky(x, decay, v0)
    y.backward(data["g"])
    assert_close(y, data["y"])
    assert_close(x.grad, data["grad_x"])
    assert_close(decay.grad, data["grad_a"])
    assert_close(v0.grad, data["a"] * data["grad_x"][0])


def test_exponential_reset_matches_exodus_and_has_the_true_gradient(backend):
    data = load_golden("spiking", "op_srm", device=backend.device)
    a, m, theta, floor, cap = (data[name].item() for name in ("a", "m", "theta", "lo", "K"))
    u, before = data["u"].requires_grad_(), data["u"].detach().clone()
    options = {"decay": a, "subtract": m, "threshold": theta, "floor": floor, "max_spikes": int(cap)}
    spikes, potential = spike_response(u, **options, surrogate=given_slopes(data["sigma"]))
    assert torch.equal(spikes, data["s"]) and torch.equal(u, before)
    assert_close(potential, data["u_out"])

    # EXODUS leaves the decay out of the reset's path, and omits the path through the floor.
    free, later, expected = potential.detach() > floor, torch.zeros_like(before[0]), torch.empty_like(before)
    for t in reversed(range(len(u))):
        expected[t] = data["sigma"][t] * (data["g"][t] - a * m * later) - ~free[t] * (a * later)
        later = expected[t] + a * later
    assert not free.all()
    assert_close(torch.autograd.grad(spikes, u, data["g"])[0], expected)


def test_any_response_has_exodus_s_gradient(backend):
    data = load_golden("spiking", "op_srm", device=backend.device)
    u = data["u"].requires_grad_()
    spikes, _ = spike_response(u, refractory=data["refr"], surrogate=given_slopes(data["sigma"]))
    assert_close(torch.autograd.grad(spikes, u, data["g"])[0], data["grad_u_refr"])


@pytest.mark.backends("reference")
def test_the_three_forms_of_one_neuron_agree(backend):
    x = uniform(30, 5).requires_grad_()
    surrogate = surrogates.single_exp()
    forms = [
        neuron(x, decay=0.8, max_spikes=None, surrogate=surrogate).spikes,
        spike_response(leaky(x, 0.8), decay=0.8)[0],
        spike_response(psp(x, 0.8 ** torch.arange(30.0).double()), refractory=-(0.8 ** torch.arange(30.0).double()))[0],
    ]
    gradients = [torch.autograd.grad(spikes.sum(), x)[0] for spikes in forms]
    for spikes, gradient in zip(forms[1:], gradients[1:], strict=True):
        assert torch.equal(spikes, forms[0])
        assert_close(gradient, gradients[0])


@FUSED
@pytest.mark.parametrize("taps", [1, 9, 17, 34, 70])
def test_responses_that_end_within_at_and_past_a_chunk_and_the_sequence(backend, taps):
    u, response = uniform(50, 2, 16, high=2.0, dtype=torch.float32), uniform(taps, low=-0.3, high=0.1).float()
    assert_matches_reference(backend, spike_response, u=u, refractory=response, threshold=uniform(16, low=0.8).float())
    assert_matches_reference(backend, psp, x=u.transpose(0, 1).contiguous(), kernel=response, time_dim=1)


@pytest.mark.backends("interpreter", "cuda")
def test_time_last_in_half_precision(backend):
    u, response = uniform(3, 5, 21, high=2.0).half(), uniform(6, low=-0.5, high=0).half()
    assert_matches_reference(backend, spike_response, u=u, refractory=response, time_dim=-1)
