"""The scans reproduce the outputs and gradients of other libraries."""

import pytest
import torch

from ranvier import scan
from tests.support import assert_close, load_golden


def general(x, h0, A, B, C):
    return scan.causal_scan(x, h0, A, B, C)


def elementwise(x, a):
    return scan.linear_scan(x, a)


def hgrn(x, g, h0, cu_seqlens=None):
    return scan.linear_scan(x, g, h0, log_decay=True, cu_seqlens=cu_seqlens)


def mamba1(**inputs):
    return scan.selective_scan(**inputs, delta_softplus="delta_bias" in inputs, return_last_state=True)


CALLS = {
    **dict.fromkeys(["general_full", "general_broadcast", "general_signs"], general),
    **dict.fromkeys(["elementwise_long", "elementwise_complex"], elementwise),
    **dict.fromkeys(["hgrn", "hgrn_packed"], hgrn),
    **dict.fromkeys(["mamba1", "mamba1_plain", "mamba1_complex"], mamba1),
}
PRECISIONS = [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)]


@pytest.mark.parametrize("dtype", PRECISIONS, ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_outputs_and_gradients(backend, name, dtype):
    golden = load_golden("scan", name, dtype, backend.device)
    leaves = {key[2:]: golden[key[2:]].requires_grad_() for key in golden if key.startswith("d_")}
    packing = {"cu_seqlens": golden["cu_seqlens"]} if "cu_seqlens" in golden else {}
    results = dict(zip(["y", "hT"], CALLS[name](**leaves, **packing), strict=True))
    seeded = [key for key in results if f"g{key}" in golden]
    torch.autograd.backward([results[key] for key in seeded], [golden[f"g{key}"] for key in seeded])
    results |= {f"d_{key}": leaf.grad for key, leaf in leaves.items()}
    for key in results.keys() & golden.keys():
        assert_close(results[key], golden[key], name=key)


@pytest.mark.parametrize("dtype", PRECISIONS, ids=str)
def test_decoding_step(backend, dtype):
    golden = load_golden("scan", "step", dtype, backend.device)
    names = ["h0", "x", "dt", "A", "B", "C", "D", "z", "dt_bias"]
    assert_close(scan.selective_state_update(*[golden[name] for name in names], dt_softplus=True), golden["y"])
    assert_close(golden["h0"], golden["hT"])
