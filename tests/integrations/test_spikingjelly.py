import pytest
import torch
from torch import nn

import ranvier
from tests.integrations.twins import assert_train_alike, twins

nodes = pytest.importorskip("spikingjelly.activation_based.neuron")
functional = pytest.importorskip("spikingjelly.activation_based.functional")
surrogate = pytest.importorskip("spikingjelly.activation_based.surrogate")

NODES = {
    "LIF": lambda: nodes.LIFNode(),
    "LIF soft": lambda: nodes.LIFNode(3.0, False, 0.8, None, surrogate.ATan(3.0), True),
    "LIF resting below 0": lambda: nodes.LIFNode(v_reset=-0.2, surrogate_function=surrogate.Erf(), store_v_seq=True),
    "IF": lambda: nodes.IFNode(v_reset=0.1, surrogate_function=surrogate.PiecewiseQuadratic(1.5), detach_reset=True),
    "IF soft": lambda: nodes.IFNode(v_reset=None, surrogate_function=surrogate.SoftSign(3.0)),
    "PLIF": lambda: nodes.ParametricLIFNode(3.0, v_reset=-0.2, surrogate_function=surrogate.PiecewiseExp(2.0)),
    "PLIF soft": lambda: nodes.ParametricLIFNode(2.0, False, 1.0, None, surrogate.SuperSpike(2.0), store_v_seq=True),
    "QIF": lambda: nodes.QIFNode(4.0, a0=0.3, store_v_seq=True),
    "EIF": lambda: nodes.EIFNode(3.0, 0.7, detach_reset=True),
    "Izhikevich": lambda: nodes.IzhikevichNode(4.0, a0=0.3, w_rest=0.1, a=0.2, b=0.3),
    "KLIF": lambda: nodes.KLIFNode(True, v_reset=-0.1),
    "KLIF soft": lambda: nodes.KLIFNode(True, decay_input=False, v_reset=None, store_v_seq=True),
}


def check_training(name, device):
    model = nn.Sequential(nn.Linear(4, 5), NODES[name]()).to(device)
    functional.set_step_mode(model, "m")
    chunks = 4 * torch.randn(2, 10, 3, 4, device=device)

    def run(model):
        functional.reset_net(model)
        node = model[1]
        return torch.stack([model(chunk) for chunk in chunks]) + (node.v_seq if node.store_v_seq else node.v)

    assert_train_alike(*twins(model, 1), run, 2e-5)


@pytest.mark.backends("reference")
@pytest.mark.parametrize("name", NODES)
def test_each_node_trains_alike_with_state_carried_over_calls(backend, name):
    check_training(name, backend.device)


@pytest.mark.backends("numba", "cuda")
@pytest.mark.parametrize("name", ["PLIF", "Izhikevich"])
def test_the_kernels_train_alike(backend, name):
    check_training(name, backend.device)


@pytest.mark.backends("reference")
def test_a_later_change_to_single_steps_goes_on_from_the_same_state(backend):
    x, outputs = 3 * torch.rand(6, 2, 4), []
    for node in twins(nodes.LIFNode(step_mode="m"), 1):
        node(x)
        node.step_mode = "s"
        outputs.append(torch.stack([node(step) for step in x]))
    assert torch.equal(*outputs)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: nodes.LIFNode(), "step_mode='m'"),
        (lambda: nodes.LIFNode(surrogate_function=surrogate.S2NN(), step_mode="m"), "S2NN"),
        (lambda: nodes.IFNode(surrogate_function=surrogate.ATan(spiking=False), step_mode="m"), "spiking=False"),
        (lambda: nodes.CUBALIFNode(), "no fused form"),
    ],
)
def test_settings_that_cannot_be_matched_are_left(make, reason):
    (finding,) = ranvier.accelerate(make()).left
    assert reason in finding.reason
