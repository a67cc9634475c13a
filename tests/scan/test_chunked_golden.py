"""`ssd` and `gated_linear_attention` against the outputs of mamba-ssm, transformers and fla."""

import pytest
import torch

from ranvier import scan
from tests.support import assert_close, cast, load_golden

PARAMETERS = ("A", "D", "dt_bias", "h0")


def mamba2(h0=None, dt_limit=None, **inputs):
    limit = {} if dt_limit is None else {"dt_limit": dt_limit.tolist()}
    return scan.ssd(**inputs, **limit, initial_states=h0, dt_softplus=True, return_final_states=True)


def gla(h0=None, **inputs):
    return scan.gated_linear_attention(**inputs, initial_state=h0)


def retention(q, k, v):
    decay = 1 - 2.0 ** (-5.0 - torch.arange(v.shape[2], dtype=torch.float64))
    return gla(q=q, k=k, v=v, g=decay.log().to(v.device, torch.promote_types(v.dtype, torch.float32)))


CALLS = {
    **dict.fromkeys(("mamba2", "mamba2_gated", "mamba2_packed"), mamba2),
    **{"gla": gla, "simple_gla": gla, "retention": retention},
}


@pytest.mark.parametrize(
    "precision", ["single", *(pytest.param(p, marks=pytest.mark.slow) for p in ("double", "half"))]
)
@pytest.mark.parametrize("name", CALLS)
def test_golden(backend, name, precision):
    dtype = {"single": torch.float32, "double": torch.float64, "half": backend.half}[precision]
    golden = load_golden("scan", name, device=backend.device)
    given = [key for key in golden if key not in ("y", "hT", "gy", "ghT") and not key.startswith("d_")]
    inputs = {
        key: cast(golden[key], torch.promote_types(dtype, torch.float32) if key in PARAMETERS else dtype)
        for key in given
    }
    leaves = {key: inputs[key].requires_grad_() for key in given if f"d_{key}" in golden}
    y, final = CALLS[name](**inputs)
    assert y.dtype == dtype and final.dtype == torch.promote_types(dtype, torch.float32)
    assert_close(y, golden["y"], dtype, "y")
    if "hT" in golden:
        assert_close(final, golden["hT"], dtype, "hT")
    loss = (y * golden["gy"]).sum() + ((final * golden["ghT"]).sum() if "ghT" in golden else 0)
    for key, grad in zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True):
        assert_close(grad, golden[f"d_{key}"], dtype, f"gradient of {key}")
