"""What `accelerate` promises for every host, shown on sinabs."""

import copy
import io

import pytest
import torch
from torch import nn

import ranvier

sinabs = pytest.importorskip("sinabs")
sl = sinabs.layers

pytestmark = [pytest.mark.backends("reference"), pytest.mark.usefixtures("backend")]


def network():
    return nn.Sequential(nn.Linear(3, 3), sl.LIF(3.0, tau_syn=2.0), sl.IAF())


def test_keeps_parameters_keys_frozen_flags_state_and_hooks_and_can_be_undone():
    model, x, calls = network(), 9 * torch.rand(2, 6, 3), []
    model[1].tau_syn.requires_grad_(False)
    with torch.no_grad():
        model(x)
    untouched = copy.deepcopy(model)
    model[1].register_forward_hook(lambda *_: calls.append(1))
    parameters, keys, host_forward = list(model.parameters()), list(model.state_dict()), sl.LIF.forward

    report = ranvier.accelerate(model)
    assert [(found.name, found.kind) for found in report.swapped] == [("1", "sinabs.LIF"), ("2", "sinabs.IAF")]
    assert all(ours is theirs for ours, theirs in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == keys and not model[1].tau_syn.requires_grad
    assert sl.LIF.forward is host_forward and type(untouched[1]) is sl.LIF
    assert isinstance(model[1], sl.LIF) and type(model[1]) is not sl.LIF
    assert torch.equal(model(x), untouched(x)) and calls == [1]

    report.undo()
    assert [type(layer) for layer in model[1:]] == [sl.LIF, sl.IAF]
    assert torch.equal(model(x), untouched(x))


def test_copies_and_saved_models_stay_fused_until_restored():
    model, stored = network(), io.BytesIO()
    ranvier.accelerate(model)
    torch.save(model, stored)
    stored.seek(0)
    for twin in (copy.deepcopy(model), torch.load(stored, weights_only=False)):
        assert type(twin[1]) is type(model[1])
        ranvier.restore(twin)
        assert type(twin[1]) is sl.LIF


def test_a_second_call_changes_nothing_and_undoes_nothing():
    model = network()
    ranvier.accelerate(model)
    again = ranvier.accelerate(model)
    again.undo()
    assert not again.swapped and "fused already" in str(again) and type(model[1]) is not sl.LIF


def test_a_setting_changed_later_is_honoured():
    model, x = network(), 9 * torch.rand(2, 6, 3)
    untouched = copy.deepcopy(model)
    ranvier.accelerate(model)
    for changed in (model, untouched):
        changed[1].reset_fn = sinabs.activation.MembraneReset(0.3)
    assert torch.equal(model(x), untouched(x))


def test_subclasses_and_replaced_methods_are_left_with_a_readable_reason():
    class Noisy(sl.LIF):
        pass

    model = nn.Sequential(Noisy(2.0), sl.LIF(2.0), *(sl.IAF() for _ in range(4)))
    model[1].forward = torch.relu
    assert str(ranvier.accelerate(model)).splitlines() == [
        "Swapped 4 and left 2 of the layers that ranvier knows.",
        "  swapped 4 x sinabs.IAF [2, 3, 4, ...]",
        "  left 1 x tests.Noisy [0]: it is a subclass or a variant of LIF, and may compute something else",
        "  left 1 x sinabs.LIF [1]: one of its methods has been replaced",
    ]


def test_a_patched_host_class_is_left(monkeypatch):
    monkeypatch.setattr(sl.LIF, "forward", lambda self, x: x)
    assert "patched" in ranvier.accelerate(sl.IAF()).left[0].reason


@pytest.mark.parametrize("version", ["2.0.3", "3.2.0.dev1", "3.10.0"])
def test_an_unchecked_host_release_is_left(monkeypatch, version):
    monkeypatch.setattr(sinabs, "__version__", version)
    report = ranvier.accelerate(network())
    assert not report.swapped and f"sinabs {version} is outside" in str(report)


def test_other_models_and_other_objects():
    assert "Found no layer" in str(ranvier.accelerate(nn.Linear(2, 2)))
    with pytest.raises(TypeError, match="model must be an nn.Module, got dict"):
        ranvier.accelerate({})
