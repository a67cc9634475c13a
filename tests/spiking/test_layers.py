import copy
import math

import pytest
import torch
from torch import nn

from ranvier import spiking
from ranvier.spiking import IAF, LIF, State, surrogates
from tests.support import assert_close, load_golden

# The layers add no kernel of their own, so most tests need no compiled back end.
on_reference = pytest.mark.backends("reference")

EXODUS_LAYERS = {
    "exodus_iaf_multi": lambda g: IAF(g["theta"], surrogate=surrogates.periodic_exp(0.5, 1.0)),
    "exodus_lif_syn_norm": lambda g: LIF(g["tau"], g["tau_syn"]),
    "exodus_lif_max_clip": lambda g: LIF(
        g["tau"], spike_threshold=g["theta"], subtract=g["m"], min_v_mem=-0.25, max_spikes=2, norm_input=False
    ),
    "exodus_lif_syn_late": lambda g: LIF(
        -1 / g["a"].log(),
        -1 / g["a_syn"].log(),
        max_spikes=1,
        surrogate=surrogates.gaussian(0.0, 0.5, 1.0),
        norm_input=False,
        decay_early=False,
        train_alphas=True,
    ),
}
GOLDEN_NAMES = {"tau_mem": "tau", "tau_syn": "tau_syn", "alpha_mem": "a", "alpha_syn": "a_syn"}


def currents(*shape, device="cpu"):
    return (4 * torch.rand(shape, device=device)).requires_grad_()


@pytest.mark.backends("reference", "cuda")
@pytest.mark.parametrize("name", EXODUS_LAYERS)
def test_matches_the_exodus_layer(backend, name):
    golden = load_golden("spiking", name, device=backend.device)
    layer = EXODUS_LAYERS[name](golden)
    layer.record_states = True
    leaves = {key: golden[key].requires_grad_() for key in ("x", "v0", "i0") if key in golden}
    layer.state = State(leaves["v0"], leaves.get("i0"))
    spikes = layer(leaves["x"].transpose(0, 1)).transpose(0, 1)
    v = layer.recordings["v_mem"].transpose(0, 1)
    ((spikes * golden["g_s"]).sum() + (v * golden["g_v"]).sum()).backward()
    assert torch.equal(spikes, golden["s"])
    assert_close(v, golden["v"])
    leaves |= {GOLDEN_NAMES[key]: parameter for key, parameter in layer.named_parameters()}
    assert {f"grad_{key}" for key in leaves} == {key for key in golden if key.startswith("grad_")}
    for key, leaf in leaves.items():
        assert_close(leaf.grad, golden[f"grad_{key}"], name=key)


def test_a_carried_state_gives_the_values_and_gradients_of_one_call(backend):
    layer = LIF(torch.tensor([2.0, 5.0, 9.0]), 3.0).to(backend.device)
    x = currents(2, 9, 3, device=backend.device)
    whole = layer(x)
    assert layer.state is None and whole.any()
    layer.stateful = True
    split = torch.cat([layer(part) for part in x.split(4, dim=1)], dim=1)
    assert torch.equal(split, whole)
    leaves = [x, *layer.parameters()]
    for actual, expected in zip(*(torch.autograd.grad(y.sum(), leaves) for y in (split, whole)), strict=True):
        assert_close(actual, expected)


@on_reference
@pytest.mark.parametrize("batch", [1, 5])
def test_a_new_batch_size_with_carried_state_is_an_error_that_keeps_the_state(backend, batch):
    model = nn.Sequential(IAF(stateful=True))
    model(currents(2, 4, 3))
    state = model[0].state
    with pytest.raises(ValueError, match=r"carried state has shape \(2, 3\).*reset_states"):
        model(currents(batch, 4, 3))
    assert model[0].state is state
    spiking.reset_states(model)
    assert model(currents(batch, 4, 3)).shape == (batch, 4, 3)


@on_reference
def test_detached_state_allows_a_second_backward(backend):
    model = nn.Sequential(LIF(4.0, stateful=True))
    model(currents(2, 4, 3)).sum().backward()
    before = model[0].state.v
    spiking.detach_states(model)
    assert torch.equal(model[0].state.v, before) and not model[0].state.v.requires_grad
    model(currents(2, 4, 3)).sum().backward()


@on_reference
@pytest.mark.parametrize(("overshoot", "bound"), [(1.01, 1.0), (-0.2, 0.0)])
def test_a_decay_past_its_range_acts_as_the_bound_and_can_come_back(backend, overshoot, bound):
    layer = LIF(10.0, train_alphas=True, norm_input=False)
    nn.init.constant_(layer.alpha_mem, overshoot)
    x = currents(2, 8, 3)
    spikes = layer(x)
    assert torch.equal(spikes, spiking.neuron(x, decay=bound, max_spikes=None, time_dim=1).spikes)
    spikes.sum().backward()
    assert layer.alpha_mem.grad.isfinite() and layer.alpha_mem.grad != 0


@on_reference
def test_a_time_constant_trained_to_zero_or_below_means_no_memory(backend):
    layer = LIF(torch.ones(3))
    layer.tau_mem.data = torch.tensor([0.0, -1e-3, -7.0])
    x = currents(2, 8, 3)
    spikes = layer(x)
    spikes.sum().backward()
    assert torch.equal(spikes, x.floor()) and layer.tau_mem.grad.isfinite().all()


@on_reference
def test_a_threshold_given_as_a_parameter_is_shared_and_trained(backend):
    threshold = nn.Parameter(torch.ones(3))
    layer = IAF(threshold)
    layer(currents(2, 8, 3)).sum().backward()
    assert layer.spike_threshold is threshold and threshold.grad.ne(0).all()


@on_reference
def test_a_copy_keeps_options_frozen_flags_and_live_state(backend):
    layer = LIF(4.0, 2.0, decay_early=False, stateful=True, record_states=True, record_rate=True)
    layer.tau_syn.requires_grad_(False)
    x = currents(2, 8, 3)
    layer(x)
    twin = copy.deepcopy(layer)
    assert twin.tau_mem.requires_grad and not twin.tau_syn.requires_grad
    assert torch.equal(twin(x), layer(x))
    assert torch.equal(twin.recordings["i_syn"], layer.recordings["i_syn"])


@on_reference
def test_state_follows_the_module_but_stays_out_of_checkpoints(backend):
    layer = LIF(4.0, spike_threshold=torch.ones(3), stateful=True)
    layer(currents(2, 8, 3))
    assert layer.double().state.v.dtype == torch.float64
    assert list(layer.state_dict()) == ["tau_mem", "spike_threshold"]


@on_reference
@pytest.mark.parametrize("time_dim", [0, 1])
@pytest.mark.parametrize("given", ["batch_size", "num_timesteps"])
def test_batch_and_time_folded_into_one_axis(backend, time_dim, given):
    x = currents(4, 6, 2, 3)
    size = x.shape[time_dim if given == "num_timesteps" else 1 - time_dim]
    folded = LIF(3.0, time_dim=time_dim, **{given: size})
    assert torch.equal(folded(x.flatten(0, 1)), LIF(3.0, time_dim=time_dim)(x).flatten(0, 1))
    with pytest.raises(ValueError, match=f"batch x time.*{given}={size}"):
        folded(x.flatten(0, 1)[1:])


@on_reference
def test_firing_rate_is_the_differentiable_mean_over_the_steps_that_ran(backend):
    layer = IAF(record_rate=True)
    x = currents(2, 8, 3)
    assert_close(layer(x).mean(), layer.firing_rate)
    spikes = layer(x, lengths=torch.tensor([8, 2]))
    assert_close(layer.firing_rate, torch.cat([spikes[0], spikes[1, :2]]).mean())
    assert layer.firing_rate.requires_grad


@on_reference
def test_fixed_time_constants_equal_trained_ones(backend):
    x = currents(2, 8, 3)
    for as_decay in (False, True):
        fixed = LIF(4, 2, train_taus=False, train_alphas=as_decay)
        assert not fixed.state_dict() and torch.equal(fixed(x), LIF(4, 2)(x))


def test_a_long_time_constant_survives_bfloat16():
    assert LIF(1024.0).bfloat16().neuron_arguments()["gain"].item() == pytest.approx(1 / 1024, rel=1e-3)


@pytest.mark.backends("numba", "cuda")
def test_compiles_as_one_graph(backend):
    layer = LIF(torch.tensor([2.0, 5.0, 9.0]), 3.0).to(backend.device)
    x = currents(2, 9, 3, device=backend.device)
    outputs = [run(x) for run in (torch.compile(layer, fullgraph=True, backend="aot_eager"), layer)]
    assert torch.equal(*outputs)
    assert_close(*(torch.autograd.grad(y.sum(), layer.tau_mem)[0] for y in outputs))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tau_mem": 0.0}, "tau_mem must be positive"),
        ({"tau_mem": math.nan}, "tau_mem must be positive"),
        ({"tau_mem": math.inf}, "norm_input"),
        ({"tau_mem": 2.0, "tau_syn": torch.tensor([1.0, -1.0])}, "tau_syn must be positive"),
        ({"tau_mem": 2.0, "batch_size": 0}, "batch_size must be a positive integer"),
        ({"tau_mem": 2.0, "num_timesteps": 4, "time_dim": 2}, "time_dim must be 0 or 1"),
    ],
)
def test_bad_settings_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        LIF(**arguments)


def test_exp_leak_matches_exodus(backend):
    golden = load_golden("spiking", "exodus_expleak", device=backend.device)
    layer = spiking.ExpLeak(golden["tau"], norm_input=True, time_dim=0)
    leaves = {"x": golden["x"].requires_grad_(), "v0": golden["v0"].requires_grad_(), "tau": layer.tau_mem}
    layer.state = State(leaves["v0"])
    v = layer(leaves["x"])
    v.backward(golden["g_v"])
    assert_close(v, golden["v"])
    for key, leaf in leaves.items():
        assert_close(leaf.grad, golden[f"grad_{key}"], name=key)


@pytest.mark.backends("reference", "interpreter")
def test_exp_leak_bounds_its_output_and_carries_state_at_batch_size_one(backend):
    layer = spiking.ExpLeak(1 / math.log(2), min_v_mem=-1.0, decay_early=True, stateful=True)
    assert_close(layer(torch.tensor([[[-8.0, 2.0]]])), torch.tensor([[[-1.0, 1.0]]]))
    assert_close(layer(torch.zeros(1, 1, 2)), torch.tensor([[[-0.5, 0.5]]]))


@on_reference
@pytest.mark.parametrize("name", ["sinabs_alif", "sinabs_lif_recurrent"])
def test_adaptive_and_recurrent_layers_match_sinabs(backend, name):
    golden = load_golden("spiking", name)
    options = {"max_spikes": 1, "norm_input": False, "detach_threshold": True, "time_dim": 0}
    if "W" in golden:
        layer = spiking.RecurrentLIF(golden["tau"], golden["W"], **options)
    else:
        layer = spiking.ALIF(golden["tau"], golden["tau_adapt"], **options)
    layer.record_states, layer.state = True, State(golden["v0"])
    spikes = layer(golden["x"])
    torch.autograd.backward((spikes, layer.recordings["v_mem"]), (golden["g_s"], golden["g_v"]))
    assert torch.equal(spikes, golden["s"])
    names = GOLDEN_NAMES | {"tau_adapt": "tau_adapt", "rec_connect.weight": "W"}
    for key, parameter in layer.named_parameters():
        assert_close(parameter.grad, golden[f"grad_{names[key]}"], name=key)


@on_reference
@pytest.mark.parametrize(
    "make",
    [
        lambda **options: spiking.RecurrentLIF(5.0, nn.Linear(4, 4), tau_adapt=9.0, **options),
        lambda **options: spiking.StepLayer(spiking.resonate_and_fire, decay=nn.Parameter(torch.rand(4)), **options),
    ],
    ids=["recurrent", "step"],
)
def test_other_layers_carry_their_whole_state(backend, make):
    layer, x = make(stateful=True), currents(2, 12, 4)
    whole = layer(x)
    layer.reset_states()
    first = layer(x[:, :5])
    twin = copy.deepcopy(layer)
    assert torch.equal(torch.cat([first, twin(x[:, 5:])], 1), whole) and first[:, -1].any()
    whole.sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())
    with pytest.raises(ValueError, match="reset_states"):
        layer(x[:1])


@on_reference
@pytest.mark.parametrize(
    "layer",
    [
        spiking.PSP(torch.tensor([0.5, 1.0, 0.25])),
        spiking.SpikeResponse(4.0),
        spiking.SpikeResponse(refractory=torch.tensor([0.0, -3.0, -1.0])),
        spiking.SlidingPSN(3),
    ],
    ids=["psp", "exponential", "refractory", "sliding"],
)
def test_padding_does_not_reach_a_whole_sequence_layer(backend, layer):
    x = 4 * torch.rand(2, 8, 3)
    x[1, 5:] = math.nan
    output = layer(x, torch.tensor([8, 5]))
    assert output[1, :5].any() and torch.equal(output[1, :5], layer(x[1:, :5])[0]) and not output[1, 5:].any()


@pytest.mark.backends("reference", "interpreter", "cuda")
@pytest.mark.parametrize("time_dim", [0, 1, 2])
@pytest.mark.parametrize("kind", ["full", "masked", "sliding"])
def test_parallel_neurons_load_and_match_spikingjelly_s(backend, kind, time_dim):
    peers = pytest.importorskip("spikingjelly.activation_based.neuron")
    theirs, ours = {
        "full": (peers.PSN(6), spiking.PSN(6, time_dim=time_dim)),
        "masked": (peers.MaskedPSN(2, 6, lambda_init=1.0, step_mode="m"), spiking.PSN(6, 2, time_dim=time_dim)),
        "sliding": (peers.SlidingPSN(3, step_mode="m"), spiking.SlidingPSN(3, time_dim=time_dim)),
    }[kind]
    assert not ours.to(backend.device).load_state_dict(theirs.state_dict(), strict=False).missing_keys
    x = (3 * torch.randn(6, 2, 5)).requires_grad_()
    spikes, expected = ours(x.to(backend.device).movedim(0, time_dim)).movedim(time_dim, 0), theirs(x)
    assert torch.equal(spikes.cpu(), expected) and expected.any()
    found, wanted = (
        torch.autograd.grad(s.sum(), (x, m.weight, m.bias)) for s, m in ((spikes, ours), (expected, theirs))
    )
    for actual, gradient in zip(found, wanted, strict=True):
        assert_close(actual.view_as(gradient), gradient)
