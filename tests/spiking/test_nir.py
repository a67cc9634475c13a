import numpy as np
import pytest
import torch
from torch import nn

import ranvier
from ranvier.spiking import ALIF, IAF, LIF, ExpLeak, RecurrentLIF

nir = pytest.importorskip("nir")

from ranvier.spiking.nir import from_nir, to_nir  # noqa: E402

HARD = {"max_spikes": 1, "reset": "value"}
DT = 1e-4


@pytest.fixture(autouse=True)
def plain_loop():
    """The conversions add no kernel of their own."""
    with ranvier.backend("reference"):
        yield


def assert_same_spikes(ours, theirs):
    assert 0.02 < ours.mean() < 0.9
    assert torch.equal(ours, theirs)


def through_a_file(graph, folder):
    nir.write(folder / "network.nir", graph)
    return nir.read(folder / "network.nir")


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(2, 4, 3, padding=1, groups=1)
        self.pixels = IAF(batch_size=3, **HARD)
        self.pool = nn.AvgPool2d(2, divisor_override=1)
        self.project, self.skip = nn.Linear(16, 6), nn.Linear(16, 6, bias=False)
        self.loop = RecurrentLIF(torch.rand(6) * 5 + 2, nn.Linear(6, 6), 3.0, gain=3.0, reset_value=-0.1, **HARD)
        self.readout = ExpLeak(4.0, norm_input=True)

    def forward(self, x):
        features = self.pool(self.pixels(self.convolution(x.flatten(0, 1)))).flatten(1).view(x.shape[0], -1, 16)
        spikes = self.loop(self.project(features) + self.skip(features))
        return {"spikes": spikes, "smooth": self.readout(spikes + spikes)}


def test_a_network_survives_two_round_trips(tmp_path):
    model, x = Branching(), 2 * torch.rand(3, 20, 2, 4, 4)
    expected = model(x)
    for dt in (1e-3, 0.5):
        nir.write(tmp_path / "network.nir", to_nir(model, x, dt=dt))
        model = from_nir(tmp_path / "network.nir")
        assert_same_spikes(model(x)["spikes"], expected["spikes"])
        torch.testing.assert_close(model(x)["smooth"], expected["smooth"])
    model(x)["smooth"].sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_a_potential_exactly_at_the_threshold_still_fires():
    layer, x = IAF(**HARD), torch.full((2, 4, 1), 0.5)
    assert_same_spikes(from_nir(to_nir(layer, x))(x), layer(x))


def test_nodes_with_no_layer_of_their_own():
    two = np.ones(2)
    nodes = nir.Scale(np.array([1.0, 3.0])), nir.Delay(np.array([0.0, 0.2])), nir.I(10 * two), nir.Threshold(2.5 * two)
    x = torch.ones(2, 4, 2)
    network = from_nir(nir.NIRGraph.from_list(*nodes), dt=0.1)
    assert network(x)[0].T.tolist() == [[0, 0, 1, 1], [0, 0, 1, 1]]
    assert torch.equal(from_nir(to_nir(network, x))(x), network(x))
    filtered = from_nir(nir.CubaLI(2 * two, 4 * two, 2 * two, two, w_in=3.0), dt=1.0)(x)
    torch.testing.assert_close(filtered[0, :2, 0], torch.tensor([1.75, 2.6875]))


def stepwise(step, x):
    return torch.stack([step(frame) for frame in x.unbind(1)], 1)


@pytest.mark.parametrize("tau_syn", [None, 3.0])
def test_snntorch_runs_our_network(tmp_path, tau_syn):
    import_nir = pytest.importorskip("snntorch.import_nir")
    options = HARD | {"norm_input": False, "decay_early": False}
    model = nn.Sequential(nn.Linear(5, 8), LIF(6.0, tau_syn, **options), nn.Linear(8, 4), LIF(9.0, **options))
    x = 3 * torch.randn(3, 40, 5)
    theirs = import_nir.import_from_nir(through_a_file(to_nir(model, x), tmp_path))
    assert_same_spikes(model(x), stepwise(lambda frame: theirs(frame)[0], x))


def test_we_run_snntorch_s_network(tmp_path):
    export_nir = pytest.importorskip("snntorch.export_nir")
    import snntorch

    options = {"reset_mechanism": "zero", "init_hidden": True}
    theirs = nn.Sequential(
        nn.Linear(5, 8),
        snntorch.Leaky(torch.rand(8) / 2 + 0.4, torch.ones(8), **options),
        nn.Linear(8, 8),
        snntorch.RLeaky(
            torch.full((8,), 0.9), linear_features=8, threshold=torch.full((8,), 0.2), reset_delay=False, **options
        ),
    )
    x = 3 * torch.randn(3, 40, 5)
    expected = stepwise(theirs, x)
    graph = export_nir.export_to_nir(theirs, x[:, 0], ignore_dims=[0])
    assert_same_spikes(from_nir(through_a_file(graph, tmp_path), dt=DT)(x), expected)


def test_spikingjelly_both_ways(tmp_path):
    exchange = pytest.importorskip("spikingjelly.activation_based.nir_exchange")
    folded = {"num_timesteps": 30, "time_dim": 0} | HARD
    model = nn.Sequential(
        *(nn.Conv2d(1, 2, 3), LIF(3.0, **folded), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(8, 5), IAF(0.5, **folded))
    )
    x = 8 * torch.randn(30, 3, 1, 6, 6)
    expected = model(x.flatten(0, 1)).view(30, 3, 5)
    theirs = exchange.import_from_nir(through_a_file(to_nir(model, x.flatten(0, 1)), tmp_path), dt=DT, step_mode="m")
    assert_same_spikes(expected, theirs(x)[0])

    from spikingjelly.activation_based import layer, neuron

    theirs = nn.Sequential(
        layer.Conv2d(1, 2, 3), neuron.LIFNode(v_reset=-0.2), layer.Flatten(), layer.Linear(32, 5), neuron.IFNode()
    )
    expected = stepwise(theirs, x.transpose(0, 1))
    graph = exchange.export_to_nir(theirs, x[0], dt=DT)
    assert_same_spikes(from_nir(through_a_file(graph, tmp_path), dt=DT)(x.transpose(0, 1)), expected)


@pytest.mark.parametrize(
    "model, message",
    [
        (LIF(5.0, max_spikes=1), "reset='value', but this layer has reset='subtract'"),
        (LIF(5.0, reset="value"), "max_spikes=1"),
        (LIF(5.0, bias=0.1, **HARD), "no bias"),
        (ALIF(5.0, 9.0, **HARD), "adapt_decay"),
        (nn.Sequential(LIF(5.0, **HARD), nn.ReLU()), "no node for ReLU"),
        (LIF(torch.ones(2, 1), **HARD), "varies over the batch"),
    ],
)
def test_what_nir_cannot_express_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        to_nir(model, torch.ones(2, 3, 4))


def test_what_we_cannot_run_is_refused():
    one = np.ones(1)
    graph = nir.NIRGraph.from_list(nir.LIF(0.5 * one, one, 0 * one, one), nir.Scale(one), nir.IF(one, one))
    with pytest.raises(ValueError, match="dt must be"):
        from_nir(graph)
    with pytest.raises(ValueError, match="LIF node 'lif'.*at least dt"):
        from_nir(graph, dt=1.0)
    graph.edges.append(("if", "lif"))
    with pytest.raises(ValueError, match="has the cycle"):
        from_nir(graph, dt=0.1)
