import pytest
import torch

from ranvier.spiking import State, neuron, surrogates
from tests.support import assert_close, golden_names, load_golden

ARGUMENTS = {
    **{"a": "decay", "b": "gain", "c": "bias", "a_syn": "synapse_decay", "b_syn": "synapse_gain"},
    **{"theta": "threshold", "m": "subtract", "v_reset": "reset_value", "lo": "floor"},
    **{"a_adapt": "adapt_decay", "k_adapt": "adapt_gain", "W": "recurrent"},
}
NEURONS = sorted(
    {name for name in golden_names("spiking") if not name.startswith("op_")} - {"surrogates", "exodus_expleak"}
)


@pytest.mark.parametrize("dtype", [torch.float64, pytest.param(torch.float32, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", NEURONS)
def test_neuron_matches_its_peer(backend, name, dtype):
    data = load_golden("spiking", name, dtype, backend.device)
    options = data["meta"]["options"]
    leaves = {key[5:]: data[key[5:]].requires_grad_() for key in data if key.startswith("grad_")}
    scope = {"exp": torch.exp, "sigmoid": torch.sigmoid, **data}
    parameters = {ARGUMENTS[key]: eval(str(formula), scope) for key, formula in data["meta"]["params"].items()}
    shown = "v" if "v" in data else "h"
    out = neuron(
        data["x"],
        **parameters,
        max_spikes=None if options["K"] < 0 else options["K"],
        reset=options["reset"],
        detach_reset=options["detach"],
        strict=options["strict"],
        floor_at=options.get("clip", "pre"),
        detach_threshold=not options.get("theta_grad", True),
        surrogate=getattr(surrogates, options["surrogate"])(*options["sp"]),
        state=State(data["v0"], data.get("i0")),
        record=(shown,),
    )
    assert torch.equal(out.spikes, data["s"])
    assert_close(getattr(out, shown), data[shown])
    grads = torch.autograd.grad(
        (out.spikes, getattr(out, shown)), [*leaves.values()], (data["g_s"], data[f"g_{shown}"])
    )
    for key, grad in zip(leaves, grads, strict=True):
        assert_close(grad, data[f"grad_{key}"], name=key)


def test_surrogates_match_their_peers(backend):
    data = load_golden("spiking", "surrogates", torch.float64, backend.device)
    for key, (name, arguments) in data["meta"].items():
        h = data["h"].clone().requires_grad_()
        spikes = neuron(h[None], threshold=data["theta"], surrogate=getattr(surrogates, name)(*arguments)).spikes
        assert_close(torch.autograd.grad(spikes.sum(), h)[0], data[key], name=key)
