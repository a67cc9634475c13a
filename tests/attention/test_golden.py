"""Outputs and gradients of the origin, SAM, MViTv2, BoTNet and XLNet."""

import pytest
import torch

from ranvier import attention
from tests.support import assert_close, golden_names, load_golden

ADDS = golden_names("attention", "add_*")
MODELS = sorted(set(golden_names("attention")) - {*ADDS, "tables"})
NAMED_MAPS = {"sam": "ratio", "mvit": "ratio", "botnet": "offset", "xl": "offset", "logits": "offset"}


def load(name, backend, dtype):
    expected = load_golden("attention", name)
    given = load_golden("attention", name, dtype, backend.device)
    leaves = {key: value.requires_grad_() for key, value in given.items() if f"grad_{key}" in given and key != "out"}
    grids = {key: tuple(given[key].tolist()) for key in ("q_grid", "k_grid")}
    return expected, given, leaves, grids, "thw"[-len(grids["q_grid"]) :]


def compare(out, expected, given, leaves):
    # Hidden logits lie near -10000, and would drown any error in the others.
    shown = expected["out"] > -5000
    for part in (shown, ~shown):
        assert_close(out.cpu()[part], expected["out"][part], name="out")
    gradients = torch.autograd.grad(out, list(leaves.values()), given["grad_out"])
    for name, gradient in zip(leaves, gradients, strict=True):
        assert_close(gradient, expected[f"grad_{name}"], name=name)


@pytest.mark.parametrize("name", ADDS)
def test_logit_add(backend, name, dtype):
    expected, given, leaves, grids, axes = load(name, backend, dtype)
    terms = [given[f"r_{axis}"] for axis in axes]
    out = attention.add_relative_logits(given["logits"], terms, hidden=given.get("mask"), **grids)
    compare(out, expected, given, leaves)


@pytest.mark.parametrize("named", [True, False], ids=["named map", "given map"])
@pytest.mark.parametrize("name", MODELS)
def test_models(backend, name, named, dtype):
    expected, given, leaves, grids, axes = load(name, backend, dtype)
    tables = [given[f"table_{axis}"] for axis in axes]
    if given["resize"]:
        rows = [2 * max(sizes) - 1 for sizes in zip(*grids.values(), strict=True)]
        tables = list(map(attention.resize_table, tables, rows))
    options = grids | {
        "index": NAMED_MAPS[name.partition("_")[0]] if named else [given[f"index_{axis}"] for axis in axes],
        "content_bias": given.get("u_k"),
        "position_biases": [given.get(f"u_{axis}") for axis in axes],
        **{key: expected[key].item() for key in ("scale", "rel_scale", "prefix")},
    }
    if "v" not in given:
        out = attention.relative_logits(given["q"], given["k"], tables, hidden=given.get("mask"), **options)
    else:
        if "mask" in given:
            options |= {"is_causal": True} if named else {"attn_mask": ~given["mask"]}
        out = attention.relative_attention(given["q"], given["k"], given["v"], tables, **options)
    compare(out, expected, given, leaves)
