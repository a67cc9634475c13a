import pytest
import torch
from torch import nn

import ranvier
from tests.integrations.twins import assert_train_alike, twins
from tests.support import assert_close

sinabs = pytest.importorskip("sinabs")
sl, sa = sinabs.layers, sinabs.activation

BATCH, STEPS, WIDTH = 3, 10, 5
TOLERANCE = 2e-5


def taus():
    return torch.linspace(2.0, 6.0, WIDTH)


LAYERS = {
    "LIF": lambda: sl.LIF(taus(), tau_syn=2.0, min_v_mem=-0.3),
    "LIF to zero": lambda: sl.LIF(
        4.0, train_alphas=True, spike_fn=sa.SingleSpike, reset_fn=sa.MembraneReset(), surrogate_grad_fn=sa.Gaussian()
    ),
    "LIF capped": lambda: sl.LIF(
        4.0,
        norm_input=False,
        spike_fn=sa.MaxSpike(2),
        reset_fn=sa.MembraneSubtract(0.7),
        surrogate_grad_fn=sa.MultiGaussian(),
    ),
    "IAF": lambda: sl.IAF(spike_threshold=2, min_v_mem=-1, surrogate_grad_fn=sa.PeriodicExponential()),
    "ALIF": lambda: sl.ALIF(taus(), 5.0, tau_syn=3.0, spike_threshold=0.3, min_v_mem=-0.2),
    "ExpLeak": lambda: sl.ExpLeak(taus(), min_v_mem=-0.2, norm_input=True),
    "LIFRecurrent": lambda: sl.LIFRecurrent(taus(), nn.Linear(WIDTH, WIDTH), tau_syn=2.0),
    "IAFRecurrent": lambda: sl.IAFRecurrent(nn.Linear(WIDTH, WIDTH, bias=False), surrogate_grad_fn=sa.Heaviside()),
    "ALIFRecurrent": lambda: sl.ALIFRecurrent(taus(), 5.0, nn.Linear(WIDTH, WIDTH)),
    "LIFSqueeze": lambda: sl.LIFSqueeze(tau_mem=3.0, batch_size=BATCH),
    "IAFSqueeze": lambda: sl.IAFSqueeze(num_timesteps=STEPS, tau_syn=2.0),
    "ALIFSqueeze": lambda: sl.alif.ALIFSqueeze(tau_mem=3.0, tau_adapt=5.0, batch_size=BATCH),
    "ExpLeakSqueeze": lambda: sl.ExpLeakSqueeze(tau_mem=3.0, batch_size=BATCH),
}


def check_training(name, device):
    models = []
    for _ in range(2):  # sinabs' own deep copy shares rec_connect and drops settings
        torch.manual_seed(1)
        models.append(nn.Sequential(nn.Linear(4, WIDTH), LAYERS[name]()).to(device))
    plain, fused = models
    assert len(ranvier.accelerate(fused).swapped) == 1
    chunks = 5 * torch.randn(2, BATCH, STEPS, 4, device=device)
    chunks = chunks.flatten(1, 2) if "Squeeze" in name else chunks

    def run(model):
        model[1].reset_states()
        return torch.stack([model(chunk) for chunk in chunks]) + model[1].firing_rate

    assert_train_alike(plain, fused, run, TOLERANCE)


@pytest.mark.backends("reference")
@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_trains_alike_with_state_carried_over_calls(backend, name):
    check_training(name, backend.device)


@pytest.mark.backends("numba", "cuda")
@pytest.mark.parametrize("name", ["LIF", "IAF", "ALIFSqueeze", "ExpLeak", "LIFRecurrent"])
def test_the_kernels_train_alike(backend, name):
    check_training(name, backend.device)


@pytest.mark.backends("reference")
def test_recordings_match(backend):
    plain, fused = twins(sl.LIF(taus(), tau_syn=2.0, record_states=True), 1)
    x = 5 * torch.randn(BATCH, STEPS, WIDTH)
    assert torch.equal(fused(x), plain(x)) and list(fused.recordings) == list(plain.recordings)
    for name, expected in plain.recordings.items():
        assert_close(fused.recordings[name], expected)


@pytest.mark.backends("reference")
@pytest.mark.parametrize("shape", [(7, STEPS, WIDTH), (BATCH, STEPS, 2, 2)])
def test_a_new_shape_is_met_as_sinabs_meets_it(backend, shape):
    first, second, outputs = torch.rand(BATCH, STEPS, WIDTH), torch.rand(shape), []
    for layer in twins(sl.IAF(), 1):
        layer(first)
        torch.manual_seed(2)
        outputs.append(layer(second))
    assert torch.equal(*outputs)


@pytest.mark.backends("reference")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int64])
def test_other_input_dtypes_give_the_same_float32_spikes(backend, dtype):
    x = (3 * torch.rand(BATCH, STEPS, WIDTH)).to(dtype)
    expected, actual = (layer(x) for layer in twins(sl.IAF(), 1))
    assert actual.dtype == expected.dtype and torch.equal(actual, expected)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: sl.LIF(2.0, reset_fn=sa.MembraneReset(0.1)), "non-zero reset_value"),
        (lambda: sl.LIF(2.0, reset_fn=lambda *_: None), "custom reset_fn"),
        (lambda: sl.LIF(2.0, surrogate_grad_fn=torch.mul), "custom surrogate_grad_fn"),
        (lambda: sl.LIF(2.0, spike_fn=type("Mine", (sa.SingleSpike,), {})), "custom spike_fn"),
        (lambda: sl.LIFRecurrent(2.0, nn.Sequential(nn.Linear(2, 2), nn.ReLU())), "not a plain nn.Linear"),
        (lambda: sl.ALIF(2.0, 2.0, record_states=True), "record_states"),
    ],
)
def test_settings_that_cannot_be_matched_are_left(make, reason):
    layer = make()
    kind = type(layer)
    (finding,) = ranvier.accelerate(layer).left
    assert reason in finding.reason and type(layer) is kind
