import copy
import importlib
import math
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ranvier
from ranvier.spiking import State, adex, fuse, izhikevich, neuron, resonate_and_fire, spike, surrogates
from tests.spiking.checks import assert_matches_reference, results_and_gradients, uniform
from tests.support import assert_close, load_golden

FUSED = pytest.mark.backends("numba", "interpreter", "cuda")
# For what happens before any kernel is chosen. The interpreter compiles nothing.
TRACED = pytest.mark.backends("interpreter")


@fuse
def lif(x, v, *, decay=0.9, threshold=1.0, hard=False):
    h = decay * v + x
    s = spike(h, threshold)
    return s, h * (1 - s) if hard else h - threshold * s


@TRACED
@pytest.mark.parametrize("hard", [False, True])
def test_a_step_function_equals_the_built_in_neuron(backend, hard):
    def ours(x, v0, **parameters):
        spikes, state = lif(x, state={"v": v0}, hard=hard, time_dim=1, **parameters)
        return spikes, state["v"]

    def built_in(x, v0, **parameters):
        out = neuron(x, state=State(v0), reset="value" if hard else "subtract", time_dim=1, **parameters)
        return out.spikes, out.state.v

    arguments = {"x": uniform(2, 19, 3), "v0": uniform(3), "decay": uniform(3, low=0.5, high=1)}
    arguments |= {"threshold": uniform(low=0.8), "lengths": torch.tensor([19, 7])}
    for actual, expected in zip(*(results_and_gradients(f, "cpu", arguments) for f in (ours, built_in)), strict=True):
        assert_close(actual, expected)


def test_the_derived_backward_matches_exodus_s_kernels(backend):
    """EXODUS takes the slopes and the floor's mask as arbitrary inputs, so this step does too."""

    @fuse(inputs=3)
    def step(x, slope, free, v, *, a, m, theta, lo):
        charged = a * v + x
        h = torch.maximum(charged, lo).detach() + free * (charged - charged.detach())
        s = spike(h, theta, lambda h, theta: slope, max_spikes=2)
        return s, h, h - m * s

    data = load_golden("spiking", "op_lif", device=backend.device)
    x, a = data["x"].requires_grad_(), data["a"].requires_grad_()
    parameters = {name: data[name] for name in ("a", "m", "theta", "lo")}
    spikes, h, _ = step(x, data["sigma"], data["n"].double(), state={"v": data["v0"]}, **parameters)
    h.backward(data["q"])
    assert torch.equal(spikes, data["s"])
    assert_close(h, data["h"])
    assert_close(x.grad, data["grad_x"])
    assert_close(a.grad, data["grad_a"])


@FUSED
def test_every_operation_and_its_derivative(backend):
    @fuse(inputs=2)
    def step(x, y, a, b=0.5, *, p):
        first = torch.tanh(a) * p.sigmoid() + torch.sin(x) / (2 + y.cos()) - abs(y) ** 1.5 + 2**b
        second = torch.log(1 + x * x).clamp(0.05, 0.6) + torch.relu(y) * (x > 0) + (3 * x).floor() - (-b).exp()
        third = torch.where((x > 0) & ~(y > 0.5) | (a < 0), torch.minimum(x, y), torch.maximum(x, p)) * y.sign()
        fourth = torch.nn.functional.softplus(9 * x) + torch.log1p(y.square()) + torch.expm1(a) * torch.rsqrt(1 + b * b)
        fifth = torch.lerp(x, y, p) + x.mul(y).div(3).add(1).neg() + torch.nn.functional.silu(y) + (1 + x) ** p
        sixth = x.masked_fill(y.gt(0), 2.0).clamp_min(0.1) + torch.nn.functional.leaky_relu(y, 0.2) + x % 0.3
        return first + second, third + fourth, fifth + sixth, torch.sin(first), torch.cos(second)

    def call(x, y, **keywords):
        return step(x, y, **keywords)

    assert_matches_reference(backend, call, x=uniform(5, 7), y=uniform(5, 7), p=uniform(7), state={"a": uniform(7)})


@pytest.mark.backends("numba", "interpreter", "cuda")
@pytest.mark.parametrize(
    "model, drive, parameters",
    [(izhikevich, 60.0, {"a": 0.03, "d": 6.0}), (adex, 6000.0, {"b": 70.0, "threshold": -51.0})],
    ids=["izhikevich", "adex"],
)
def test_models_match_the_plain_loop(backend, model, drive, parameters):
    parameters = {name: value * uniform(4, low=0.95, high=1.05) for name, value in parameters.items()}
    assert_matches_reference(backend, lambda x, **p: model(x, **p), x=drive * uniform(20, 4, low=0), **parameters)


@pytest.mark.backends("reference")
@pytest.mark.parametrize("model, drive", [(izhikevich, 10.0), (adex, 1000.0)], ids=["izhikevich", "adex"])
def test_a_steady_current_gives_adapting_regular_spikes(backend, model, drive):
    spikes, _ = model(torch.tensor([0.0, drive]).expand(500, 2))
    intervals = spikes[:, 1].nonzero()[:, 0].diff()
    assert not spikes[:, 0].any() and len(intervals) > 3 and intervals[-1] > 1.5 * intervals[0]


@pytest.mark.backends("reference")
def test_a_resonator_fires_at_its_own_frequency_only(backend):
    x = 0.2 * torch.sin(torch.arange(200.0)[:, None] * torch.tensor([0.2, 0.5, 0.9]))
    assert resonate_and_fire(x, frequency=0.5)[0].any(0).tolist() == [False, True, False]


@pytest.mark.backends("numba")
@pytest.mark.parametrize(
    "operation, named",
    [
        (lambda x: torch.cumsum(x, 0), "torch.cumsum"),
        (lambda x: x.mean(), "Tensor.mean"),
        (lambda x: x if x > 0 else -x, "Python branch"),
        (lambda x: x * torch.ones(3), "captured Tensor"),
        (lambda x: x[0], "indexing"),
        (lambda x: x @ x, "matrix product"),
        (lambda x: math.exp(x), "math"),
        (lambda x: np.exp(x), "NumPy"),
        (lambda x: torch.add(x, x, alpha=2), "torch.add"),
    ],
)
def test_what_cannot_be_fused_is_named(backend, operation, named):
    with pytest.raises(TypeError, match=f"cannot fuse [^;]*{named}"):
        fuse(lambda x, v: (operation(x), v))(torch.ones(4, 3))


@TRACED
def test_a_step_that_forgets_its_state_is_refused(backend):
    with pytest.raises(ValueError, match="at least one output and then its 1 state"):
        fuse(lambda x, v: x + v)(torch.ones(4, 3))


@TRACED
def test_a_changed_captured_value_takes_effect(backend):
    gain, settings, x = 2.0, SimpleNamespace(gain=2.0), torch.ones(1, 1)
    steps = fuse(lambda x: x * gain), fuse(lambda x: x * settings.gain)
    assert [step(x)[0].item() for step in steps] == [2.0, 2.0]
    gain = settings.gain = 3.0
    assert [step(x)[0].item() for step in steps] == [3.0, 3.0]


def test_a_fused_step_survives_copying():
    assert pickle.loads(pickle.dumps(izhikevich)) is izhikevich and copy.deepcopy(lif) is lif


def through_numpy(h, theta):
    return torch.from_numpy(1 / (1 + np.abs((h - theta).detach().cpu().numpy())) ** 2).to(h.device)


@FUSED
@pytest.mark.parametrize("recurrent", [None, pytest.param(torch.eye(3).flip(0) / 4, marks=pytest.mark.slow)])
def test_a_surrogate_that_cannot_be_traced(backend, recurrent):
    """The adaptive threshold changes each step, so the surrogate must be given that sequence too."""
    arguments = {"x": uniform(2, 19, 3), "threshold": uniform(3, low=0.8), "adapt_decay": 0.8, "adapt_gain": 1.0}
    arguments |= {"time_dim": 1, "recurrent": recurrent}
    actual = results_and_gradients(neuron, backend.device, arguments | {"surrogate": through_numpy})
    with ranvier.backend("reference"):
        expected = results_and_gradients(neuron, "cpu", arguments | {"surrogate": surrogates.fast_sigmoid(1.0)})
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs)


@pytest.mark.backends("numba", "cuda")
def test_annealing_a_surrogate_takes_effect_and_compiles_nothing(backend):
    runtime = importlib.import_module("ranvier.runtime.gpu" if backend.name == "triton" else "ranvier.runtime.cpu")
    x, built = uniform(5, 16, dtype=torch.float32), []
    for k in (3.0, 4.5):
        assert_matches_reference(backend, neuron, x=x, surrogate=lambda h, theta, k=k: (-k * abs(h - theta)).exp())
        assert_matches_reference(backend, lambda x, k=k: resonate_and_fire(x, surrogate=surrogates.atan(k)), x=x)
        built.append(runtime.variant_count())
    assert built[0] == built[1]


@TRACED
def test_a_fault_in_a_surrogate_is_raised(backend):
    with pytest.raises(ZeroDivisionError):
        neuron(uniform(4, 3).requires_grad_(), surrogate=lambda h, theta: 1 / 0)


@pytest.mark.backends("reference", "interpreter")
def test_a_straight_through_surrogate_may_return_a_number(backend):
    x = uniform(1, 3).requires_grad_()
    neuron(x, surrogate=lambda h, theta: 0.5).spikes.sum().backward()
    assert x.grad.tolist() == [[0.5] * 3]


@pytest.mark.backends("numba")
def test_two_steps_compile_into_one_graph_for_inference(backend):
    leak, count = fuse(lambda x, v: (0.5 * v + x, 0.5 * v + x)), fuse(lambda x, n: (n + (x > 1), n + (x > 1)))
    compiled = torch.compile(lambda x: count(leak(x)[0])[0], fullgraph=True, backend="eager")
    assert compiled(torch.ones(4, 1)).flatten().tolist() == [0, 1, 2, 3]


@pytest.mark.backends("numba")
def test_a_changed_captured_value_takes_effect_under_torch_compile(backend):
    settings = SimpleNamespace(gain=1.0, slope=1.0)
    step, x = fuse(lambda x: x * settings.gain), torch.ones(1, 1, requires_grad=True)

    def surrogate(h, theta):
        return h * 0 + settings.slope

    compiled = torch.compile(
        lambda x: neuron(step(x)[0], surrogate=surrogate).spikes, fullgraph=True, backend="aot_eager"
    )
    for settings.gain, settings.slope in ((2.0, 3.0), (2.0, 5.0), (2.0, 7.0), (4.0, 7.0)):
        assert torch.autograd.grad(compiled(x), x)[0].item() == settings.gain * settings.slope
