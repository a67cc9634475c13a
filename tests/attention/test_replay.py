"""A replayed pass must launch just what the pass itself does. The launches are caught, so no GPU is needed."""

import math

import pytest
import torch

import ranvier
from ranvier.attention import relative_attention
from ranvier.runtime import backends

pytest.importorskip("triton")

from ranvier.attention.gpu import plans, replay, terms
from ranvier.runtime import gpu


@pytest.fixture
def launches(monkeypatch):
    caught = []

    def remember(launch, args, signature):
        launch._known[signature] = 0, lambda *values: caught.append(values), launch._kernel, None, [launch._fixed]
        gpu.Launch.__call__(launch, *args)

    monkeypatch.setattr(gpu.Launch, "_through_triton", remember)
    monkeypatch.setattr(backends.settings, "compile_only", True)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 7, raising=False)
    monkeypatch.setattr(replay, "_replays", {})
    caches = plans.launch, terms._forming, terms._passing_back
    for cache in caches:
        cache.cache_clear()
    with ranvier.backend("triton"):
        yield caught
    for cache in caches:
        cache.cache_clear()


def _trace(launches, grid, variant, shared=False):
    """The launches, and the results' layouts, with each address swapped for its order of appearance."""
    tokens = math.prod(grid)
    q, k, v, grad = (torch.zeros(2, tokens, 3, 24).half().transpose(1, 2) for _ in range(4))
    k, v = (q, q) if shared else (k, v)
    tables = [torch.zeros(2 * size - 1, 24) for size in grid]
    options = {
        "plain": {},
        "masked": {"attn_mask": torch.ones(tokens, dtype=torch.bool), "dropout_p": 0.5},
        "indexed": {"index": [torch.zeros(size, size, dtype=torch.int64) for size in grid]},
        "biased": {"position_biases": [None, torch.zeros(3, 24)]},
    }[variant]
    leaves = [leaf.requires_grad_() for leaf in ([v] if variant == "masked" else [q, k, v, *tables])]
    launches.clear()
    out = relative_attention(q, k, v, tables, q_grid=grid, **options)
    results = [out, *torch.autograd.grad(out, leaves, grad, retain_graph=True)]
    order = {tensor.data_ptr(): number for number, tensor in enumerate([q, k, v, grad, *tables, *results[:4]])}

    def renamed(value):
        if type(value) is tuple:
            return tuple(map(renamed, value))
        return ("address", order.setdefault(value, len(order))) if type(value) is int and value > 2**20 else value

    return renamed(tuple(launches)), [(result.shape, result.stride(), result.dtype) for result in results]


@pytest.mark.parametrize(
    ("grid", "variant"), [((5, 6), "plain"), ((8, 7, 7), "plain"), ((5, 6), "masked"), ((5, 6), "indexed")]
)
def test_replays_launch_what_the_passes_do(launches, grid, variant):
    expected = _trace(launches, grid, variant)
    _trace(launches, grid, variant, shared=True)  # recorded while q, k and v are one tensor
    _trace(launches, grid, variant)
    assert sum(map(callable, replay._replays.values())) == 2
    assert _trace(launches, grid, variant) == expected


def test_passes_that_compute_in_torch_are_not_replayed(launches):
    for _ in range(3):
        _trace(launches, (5, 6), "biased")
    assert launches
    assert not replay._replays


@pytest.mark.gpu
@pytest.mark.parametrize(("grid", "size"), [((14, 14), 64), ((8, 14, 14), 96)])
def test_replays_give_the_same_bits(grid, size, monkeypatch):
    def results(seed):
        torch.manual_seed(seed)
        shapes = [(2, 4, math.prod(grid), size)] * 3 + [(2 * length - 1, size) for length in grid]
        leaves = [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
        out = relative_attention(*leaves[:3], leaves[3:], q_grid=grid, index="ratio")
        return out, *torch.autograd.grad(out, leaves, torch.randn_like(out))

    monkeypatch.setattr(replay, "_replays", {})
    expected, _ = results(0), results(1)
    assert sum(map(callable, replay._replays.values())) == 2
    torch.testing.assert_close(results(0), expected, rtol=0, atol=0)
