"""Random problems, and a comparison of any back end with the reference in float64."""

import math

import torch

import ranvier
from ranvier import attention
from tests.support import assert_close, cast


def problem(
    q_grid,
    k_grid=None,
    *,
    d=16,
    dv=None,
    batch=1,
    heads=2,
    per_head=False,
    biases=False,
    mask=None,
    rows=None,
    **options,
):
    """Named tensors and options for `relative_attention`. With `rows`, the index maps are random and repeat rows."""
    k_grid, prefix = k_grid or q_grid, options.get("prefix", 0)
    queries, keys = math.prod(q_grid) + prefix, math.prod(k_grid) + prefix
    tensors = {
        "q": torch.randn(batch, heads, queries, d),
        "k": torch.randn(batch, heads, keys, d),
        "v": torch.randn(batch, heads, keys, dv or d),
    }
    for axis, sizes in enumerate(zip(q_grid, k_grid, strict=True)):
        needed = 2 * max(sizes) - 1 if options.get("index") == "ratio" else sum(sizes) - 1
        tensors[f"table{axis}"] = torch.randn(*[heads] * per_head, rows or needed, d) * 0.5
        if rows:
            tensors[f"index{axis}"] = torch.randint(rows, sizes)
        if biases:
            tensors[f"bias{axis}"] = torch.randn(heads, d) * 0.5
    if biases:
        tensors["content_bias"] = torch.randn(heads, d) * 0.5
    if mask == "bool":
        tensors["attn_mask"] = torch.rand(batch, 1, queries, keys) < 0.7
        tensors["attn_mask"][:, :, queries // 2] = False
    elif mask == "padding":
        tensors["attn_mask"] = torch.arange(keys) < torch.randint(keys // 2, keys, (batch, 1, 1, 1))
    elif mask == "float":
        tensors["attn_mask"] = torch.randn(heads, queries, keys).where(torch.rand(queries, keys) < 0.8, -math.inf)
        tensors["attn_mask"][:, queries // 2] = -math.inf
    elif mask == "hidden":
        tensors["hidden"] = torch.rand(heads, queries, keys) < 0.3
    return tensors, options | {"q_grid": q_grid, "k_grid": k_grid}


def _arguments(tensors, options):
    tensors, axes = dict(tensors), range(len(options["q_grid"]))
    arguments = {"tables": [tensors.pop(f"table{axis}") for axis in axes]}
    arguments["position_biases"] = [tensors.pop(f"bias{axis}", None) for axis in axes]
    if "index0" in tensors:
        arguments["index"] = [tensors.pop(f"index{axis}") for axis in axes]
    return arguments | tensors | options


def attend(tensors, options):
    return attention.relative_attention(**_arguments(tensors, options))


def score(tensors, options):
    return attention.relative_logits(**_arguments({n: t for n, t in tensors.items() if n != "v"}, options))


def results(call, tensors, options, wanted=None):
    """The output and the gradients, with the same dropout on every call on one device."""
    leaves = {name: tensor.detach() for name, tensor in tensors.items()}
    names = [name for name in wanted or leaves if leaves[name].is_floating_point()]
    for name in names:
        leaves[name].requires_grad_()
    torch.manual_seed(1)
    out = call(leaves, options)
    incoming = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).bfloat16().to(out)
    grads = torch.autograd.grad(out, [leaves[name] for name in names], incoming, allow_unused=True)
    return {"out": out} | {name: grad for name, grad in zip(names, grads, strict=True) if grad is not None}


def check(call, tensors, options, device, dtype=torch.float32, wanted=None, arrange=None):
    tensors = {name: cast(tensor, dtype, device) for name, tensor in tensors.items()}
    if arrange:
        tensors = {name: arrange(tensor) for name, tensor in tensors.items()}
    found = results(call, tensors, options, wanted)
    with ranvier.backend("reference"):
        expected = results(call, {name: cast(t, torch.float64) for name, t in tensors.items()}, options, wanted)
    assert found.keys() == expected.keys()
    shown = expected["out"] > -5000
    for part in (shown, ~shown):
        assert_close(found["out"][part], expected["out"][part], name="out")
    for name in found.keys() - {"out"}:
        assert_close(found[name], expected[name], name=name)
