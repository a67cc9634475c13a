"""What the arguments mean, at their edges."""

import math

import pytest
import torch

import ranvier
from ranvier import attention
from tests.attention.problems import attend, check, problem, results, score
from tests.contract.probes import bytes_allocated
from tests.support import assert_close, cast

kernels = pytest.mark.backends("numba", "interpreter", "cuda")


def on(device, tensors, dtype=None):
    return {name: cast(tensor, dtype, device) for name, tensor in tensors.items()}


def test_zero_tables_give_sdpa(backend):
    tensors, options = problem((3, 4), mask="float")
    tensors = on(backend.device, tensors | {name: tensors[name] * 0 for name in ("table0", "table1")})
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(tensors[name] for name in ("q", "k", "v", "attn_mask"))
    )
    assert_close(attend(tensors, options), expected)


@pytest.mark.parametrize("mask", ["bool", "float"])
def test_a_query_that_sees_nothing_gives_zeros(backend, mask):
    tensors, options = problem((3, 4), mask=mask)
    found = results(attend, on(backend.device, tensors), options)
    assert all(value.isfinite().all() for value in found.values())
    assert not found["out"][:, :, 6].any() and not found["q"][:, :, 6].any()


@kernels
def test_a_row_of_the_lowest_float_is_uniform(backend):
    tensors, options = problem((3, 4), mask="float")
    tensors["attn_mask"][:, 6] = torch.finfo(torch.float32).min
    tensors = on(backend.device, tensors)
    found = results(attend, tensors, options)
    assert_close(found["out"][:, :, 6], tensors["v"].mean(2))
    with ranvier.backend("reference"):
        assert_close(found["v"], results(attend, tensors, options)["v"])


@pytest.mark.backends("numba", "cuda")
@pytest.mark.parametrize("level", [-300.0, -60.0, 60.0, 80.0, 300.0])
def test_scores_far_from_zero(backend, level):
    """On a large grid in bfloat16, a GPU first tries the softmax with no shift."""
    tensors, options = problem((12, 12), (24, 24))
    tensors["q"][..., 0], tensors["k"][..., 0] = 4.0, level
    tensors["q"][:, :, 128:, 0] = 0.0
    dtype = torch.bfloat16 if backend.device == "cuda" else torch.float64
    check(attend, tensors, options, backend.device, dtype, wanted=("k", "v", "table0"))


def test_dropout_keeps_its_share_and_the_mean(backend):
    tensors, options = problem((8, 8), d=8, dv=64, heads=4, dropout_p=0.25)
    tensors = {name: tensor * 0 for name, tensor in tensors.items()} | {"v": torch.eye(64).expand(1, 4, 64, 64)}
    tensors = on(backend.device, tensors)
    first, second = attend(tensors, options), attend(tensors, options)
    kept = (first != 0).float()
    assert_close(first, kept / 64 / 0.75)
    assert abs(kept.mean() - 0.75) < 0.02
    # Two independent masks agree on 0.75^2 + 0.25^2 of the weights.
    for other in ((second != 0).float(), *[kept.roll(1, axis) for axis in (1, 2, 3)], kept.mT):
        assert abs((kept == other).float().mean() - 0.625) < 0.03
    assert not attend(tensors, options | {"dropout_p": 1.0}).any()


def test_packed_inputs_give_a_token_major_output(backend):
    tensors, options = problem((3, 4), batch=2)
    packed = torch.randn(2, 12, 3, 2, 16, device=backend.device).permute(2, 0, 3, 1, 4)
    tensors = on(backend.device, tensors) | dict(zip("qkv", packed, strict=True))
    check(attend, tensors, options, backend.device)
    assert backend.name == "reference" or attend(tensors, options).transpose(1, 2).is_contiguous()


def test_a_causal_table_needs_only_the_past(backend):
    tensors, options = problem((4,), (7,), is_causal=True)
    tensors = on(backend.device, tensors)
    assert_close(attend(tensors | {"table0": tensors["table0"][:7]}, options), attend(tensors, options))
    with pytest.raises(ValueError, match="too short"):
        attend(tensors | {"table0": tensors["table0"][:6]}, options)


@pytest.mark.parametrize("grids", [((2, 3), (0, 3)), ((0, 0), (2, 2))])
@pytest.mark.parametrize("prefix", [0, 2])
def test_empty_grids(backend, grids, prefix):
    tensors, options = problem(*grids, prefix=prefix, index="ratio")
    found = results(attend, on(backend.device, tensors), options)
    assert found["out"].shape == tensors["q"].shape and found["out"].isfinite().all()


@pytest.mark.backends("numba", "cuda")
@pytest.mark.parametrize("grid", [(24, 24), (600,)])
def test_memory_is_linear_in_the_tokens(backend, grid):
    def allocated(grid):
        tensors, options = problem(grid, is_causal=len(grid) == 1)
        tensors = on(backend.device, tensors)
        return bytes_allocated(backend.device, lambda: results(attend, tensors, options))

    # Four times the tokens have sixteen times the scores. A query's terms grow with the sides of the grid.
    assert allocated(tuple(round(size * 4 ** (1 / len(grid))) for size in grid)) < 8 * allocated(grid)


@kernels
@pytest.mark.parametrize("call", [attend, score])
def test_an_index_that_was_never_checked_gives_nan_and_no_stray_read(backend, call, monkeypatch):
    """As happens in a compiled or captured graph."""
    monkeypatch.setattr(attention.arguments, "index_range", lambda *_: None)
    tensors, options = problem((2, 3), rows=4)
    tensors["index0"][1, 0] = 2**40
    out = results(call, on(backend.device, tensors), options)["out"]
    assert out[:, :, 3:].isnan().any(-1).all() and out[:, :, :3].isfinite().all()


@pytest.mark.backends("cuda")
def test_a_changed_index_is_checked_again(backend):
    tensors, options = problem((2, 3), rows=4)
    tensors = on("cuda", tensors)
    attend(tensors, options)
    tensors["index1"][0, 0] = 4
    with pytest.raises(ValueError, match=r"index\[1\] must stay within the 4 rows"):
        attend(tensors, options)


def test_index_maps():
    assert attention.index_map("offset", 2, 3).tolist() == [[1, 2, 3], [0, 1, 2]]
    assert attention.index_map("ratio", 2, 4).tolist() == [[3, 2, 1, 0], [5, 4, 3, 2]]
    assert attention.index_map("ratio", 4, 2).tolist() == [[2, 0], [3, 1], [4, 2], [5, 3]]


@pytest.mark.parametrize(
    ("pattern", "change"),
    [
        ("holds 12 tokens, but got 6 queries", {"q_grid": (3, 4)}),
        ("with prefix 1", {"prefix": 1}),
        ("k_grid must have as many axes", {"k_grid": (6,)}),
        ("q_grid must be a sequence of ints", {"q_grid": (2.0, 3.0)}),
        ("tables must have one entry for each", {"tables": torch.zeros(5, 16)}),
        ("scale must be a number", {"scale": torch.ones(())}),
        ("scale must be finite", {"scale": math.nan}),
        ("head size from 1 to 256", {"v": torch.zeros(1, 2, 6, 257)}),
    ],
)
def test_refusals(pattern, change):
    tensors, options = problem((2, 3))
    with pytest.raises((ValueError, TypeError), match=pattern):
        attend(tensors, options | change)
