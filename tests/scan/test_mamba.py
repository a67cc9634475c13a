"""The Mamba blocks, and the convolution and norm inside them."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from ranvier import scan
from tests.contract.entry import gradients
from tests.support import assert_close, golden_names, load_golden

BLOCKS = golden_names("scan", "block_*")
compiled_kernels = pytest.mark.backends("numba", "cuda")


def load_block(name, device, **options):
    golden = load_golden("scan", name, device=device)
    block = (scan.Mamba2 if "mamba2" in name else scan.Mamba)(**golden["meta"], **options, device=device)
    block.load_state_dict({key[6:]: value for key, value in golden.items() if key.startswith("state.")})
    return block, golden


@pytest.mark.backends("reference", "numba", "cuda")
@pytest.mark.parametrize("name", BLOCKS)
def test_blocks_match_mamba_ssm_with_its_state_dict(backend, name):
    block, golden = load_block(name, backend.device)
    y = block(golden["x"].requires_grad_())
    y.backward(golden["gy"])
    assert_close(y, golden["y"])
    for key, leaf in [("x", golden["x"]), *block.named_parameters()]:
        assert_close(leaf.grad, golden[f"d_{key}"], name=key)


@compiled_kernels
@pytest.mark.parametrize(
    ("name", "options"), [*((name, {}) for name in BLOCKS), ("block_mamba2", {"dt_limit": (0.05, 0.2)})]
)
@torch.no_grad()
def test_a_cache_takes_any_number_of_steps_at_a_time(backend, name, options):
    block, golden = load_block(name, backend.device, **options)
    cache = block.new_cache(2)
    parts = [block(golden["x"][:, start:stop], cache) for start, stop in pairwise((0, 2, 3, 4, 4, 11, 12))]
    assert_close(torch.cat(parts, 1), block(golden["x"]))


@compiled_kernels
@pytest.mark.parametrize("name", BLOCKS[:2])
def test_packed_prompts_fill_a_cache_for_batched_decoding(backend, name):
    block, golden = load_block(name, backend.device)
    x, lengths = golden["x"], (2, 9)
    offsets, cache = torch.tensor([0, 2, 11], device=x.device), block.new_cache(2)
    packed = torch.cat([x[:1, :2], x[1:, :9]], 1)
    expected = torch.cat([golden["y"][:1, :2], golden["y"][1:, :9]], 1)
    assert_close(block(packed, cu_seqlens=offsets), expected)
    y = block(packed, cache, cu_seqlens=offsets)
    assert_close(y, expected)
    with torch.no_grad():
        assert_close(block(x[(0, 1), lengths][:, None], cache)[:, 0], golden["y"][(0, 1), lengths])
    y.sum().backward()  # updating the cache has not spoilt what backward needs


@compiled_kernels
def test_seq_idx_separates_sequences_in_a_row(backend):
    block, golden = load_block("block_mamba2", backend.device)
    labels = (torch.arange(24, device=backend.device) // 12)[None]
    assert_close(block(golden["x"].view(1, 24, 6), seq_idx=labels), golden["y"].view(1, 24, 6))


@pytest.mark.parametrize("name", BLOCKS[:2])
def test_blocks_refuse_what_does_not_fit(name):
    block, golden = load_block(name, "cpu")
    with pytest.raises(ValueError, match="hidden"):
        block(golden["x"][..., :5])
    with pytest.raises(ValueError, match="new_cache"):
        block(golden["x"], block.new_cache(3))


@compiled_kernels
@pytest.mark.parametrize("name", BLOCKS[:2])
def test_blocks_compile_as_one_graph(backend, name):
    block, golden = load_block(name, backend.device)
    torch.compiler.reset()
    assert_close(torch.compile(block, fullgraph=True, backend="aot_eager")(golden["x"]), golden["y"])


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("name", BLOCKS[:2])
@torch.no_grad()
def test_decoding_replays_from_a_cuda_graph(backend, name):
    block, golden = load_block(name, "cuda")
    cache, token, graph = block.new_cache(2), golden["x"][:, :1].clone(), torch.cuda.CUDAGraph()
    block(token, cache)
    with torch.cuda.graph(graph):
        y = block(token, cache)
    for step in range(1, 5):
        token.copy_(golden["x"][:, step : step + 1])
        graph.replay()
        assert_close(y, golden["y"][:, step : step + 1])


@pytest.mark.parametrize("width", [1, 4])
def test_convolution_carries_a_history_for_each_packed_sequence(backend, width):
    offsets = [0, 1, 1, 40, 42]
    shapes = {"x": (1, 19, 42), "weight": (19, width), "initial_states": (4, 19, width - 1)}
    leaves = {name: torch.randn(shape, device=backend.device, requires_grad=True) for name, shape in shapes.items()}
    x, weight, history = leaves.values()
    joined = [torch.cat([history[i], x[0, :, start:stop]], 1) for i, (start, stop) in enumerate(pairwise(offsets))]
    windows = [F.pad(own, (1, 0)).unfold(1, width, 1)[:, 1:] for own in joined]
    expected = (
        (torch.cat(windows, 1) * weight[:, None]).sum(2)[None],
        torch.stack([own[:, own.shape[1] - width + 1 :] for own in joined]),
    )
    results = scan.causal_conv1d(**leaves, return_final_states=True, cu_seqlens=torch.tensor(offsets, device=x.device))
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted)
    wanted = gradients(expected, leaves)
    for name, gradient in gradients(results, leaves).items():
        assert_close(gradient, wanted[name], name=name)


def test_convolution_stops_at_a_change_of_label_even_if_it_returns(backend):
    x, weight = torch.randn(1, 3, 6, device=backend.device), torch.randn(3, 4, device=backend.device)
    x[..., 2] = torch.nan
    labels = torch.tensor([[0, 0, 1, 0, 2, 2]], device=backend.device)
    y, final = scan.causal_conv1d(x, weight, None, labels, return_final_states=True)
    assert_close(y[0, :, 3], x[0, :, 3] * weight[:, -1])
    assert_close(final, F.pad(x[..., 4:], (1, 0)))


@pytest.mark.parametrize("offsets", [[0, 5, 4, 9], [1, 2, 3, 9], [0, 1, 2, 8], [0, 1, 2, 99]], ids=str)
@pytest.mark.parametrize("history", [False, True])
def test_convolution_with_malformed_offsets_raises_or_gives_nan(backend, offsets, history):
    x, weight, states = (torch.randn(shape, device=backend.device) for shape in ((1, 3, 9), (3, 4), (3, 3, 3)))
    arguments = {"initial_states": states if history else None, "cu_seqlens": torch.tensor(offsets, device=x.device)}
    if backend.name == "triton":
        assert scan.causal_conv1d(x, weight, **arguments).isnan().all()
    else:
        with pytest.raises(ValueError, match="cu_seqlens"):
            scan.causal_conv1d(x, weight, **arguments)
