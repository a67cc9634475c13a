"""The numerical traps of chunked scans, packing, splitting time, and shapes that the tiles do not fit."""

import math
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

import ranvier
from ranvier import scan
from tests.contract.entry import as_tuple, gradients
from tests.support import assert_close, cast

kernels = pytest.mark.backends("numba", "interpreter", "cuda")
ACTIVATIONS = ("x", "dt", "B", "C", "z", "q", "k", "v", "g")


def ssd_inputs(batch, length, heads=2, channels=5, states=6, groups=1, sequences=None):
    return {
        "x": torch.randn(batch, length, heads, channels),
        "dt": torch.randn(batch, length, heads),
        "A": -torch.rand(heads) - 0.1,
        "B": torch.randn(batch, length, groups, states),
        "C": torch.randn(batch, length, groups, states),
        "D": torch.randn(heads),
        "dt_bias": torch.randn(heads) * 0.3 - 3,
        "initial_states": torch.randn(sequences or batch, heads, channels, states),
    }


def gla_inputs(batch, length, heads=2, channels=5, states=6, groups=None, sequences=None, keyed=True):
    return {
        "q": torch.randn(batch, length, groups or heads, states),
        "k": torch.randn(batch, length, groups or heads, states),
        "v": torch.randn(batch, length, heads, channels),
        "g": F.logsigmoid(torch.randn((batch, length, heads, states)[: 3 + keyed])) / 16,
        "initial_state": torch.randn(sequences or batch, heads, states, channels),
    }


def simple_gla_inputs(*sizes, **named):
    return gla_inputs(*sizes, **named, keyed=False)


def call(**inputs):
    if "x" in inputs:
        return scan.ssd(**inputs, dt_softplus=True, return_final_states=True)
    return scan.gated_linear_attention(**inputs)


every_gate = pytest.mark.parametrize("make", [ssd_inputs, gla_inputs, simple_gla_inputs])
log_gates = pytest.mark.parametrize("make", [gla_inputs, simple_gla_inputs])


def run(inputs, device, function=call):
    leaves = {name: x.to(device).detach().requires_grad_(x.is_floating_point()) for name, x in inputs.items()}
    outputs = as_tuple(function(**leaves))
    return dict(zip(("y", "final"), outputs, strict=False)) | gradients(outputs, leaves)


def check(inputs, backend, dtype=torch.float32, function=call):
    """Everything that `function` gives, beside one call of the reference in float64."""
    wide = torch.promote_types(dtype, torch.float32)
    inputs = {name: cast(x, dtype if name in ACTIVATIONS else wide) for name, x in inputs.items()}
    results = run(inputs, backend.device, function)
    with ranvier.backend("reference"):
        expected = run({name: cast(x, torch.float64) for name, x in inputs.items()}, "cpu")
    for name, result in results.items():
        assert_close(result, expected[name], dtype, name)
    return results


@pytest.mark.backends("numba", "cuda")
@every_gate
def test_splitting_time_anywhere_reproduces_one_call(backend, make):
    def in_parts(**inputs):
        state_name = "initial_states" if "x" in inputs else "initial_state"
        outputs = []
        for start, stop in pairwise((0, 1, 1, 67, 140)):
            part = {name: x[:, start:stop] if name in ACTIVATIONS else x for name, x in inputs.items()}
            y, inputs[state_name] = call(**part)
            outputs.append(y)
        return torch.cat(outputs, 1), inputs[state_name]

    check(make(1, 140), backend, function=in_parts)


@kernels
def test_decoding_step_by_step_reproduces_one_call(backend):
    inputs = {name: x.to(backend.device) for name, x in ssd_inputs(2, 4).items()}
    y, final = call(**inputs)
    state = inputs["initial_states"].clone()
    A, D, bias = (inputs[name][:, None].expand(2, 5) for name in ("A", "D", "dt_bias"))
    for t in range(4):
        x, dt, B, C = (inputs[name][:, t] for name in ("x", "dt", "B", "C"))
        step = scan.selective_state_update(
            state, x, dt[..., None].expand_as(x), A[..., None].expand(2, 5, 6), B, C, D, None, bias, True
        )
        assert_close(step, y[:, t])
    assert_close(state, final)


@kernels
@every_gate
def test_packed_sequences_begin_anywhere_and_may_be_empty(backend, make):
    offsets = torch.tensor([0, 0, 3, 67, 67, 200, 201, 201], dtype=torch.int32)
    check(make(1, 201, sequences=7) | {"cu_seqlens": offsets}, backend)


@kernels
@every_gate
def test_nan_stays_in_its_own_sequence(backend, make):
    inputs = make(1, 30, sequences=3) | {"cu_seqlens": torch.tensor([0, 9, 20, 30], dtype=torch.int32)}
    clean = run(inputs, backend.device)
    for name in inputs.keys() & set(ACTIVATIONS):
        inputs[name][:, 9:20] = math.nan
    for name, result in run(inputs, backend.device).items():
        if result.ndim > 1:
            others = (slice(None), [*range(9), *range(20, 30)]) if result.shape[0] == 1 else [0, 2]
            assert torch.equal(result[others], clean[name][others]), name


@kernels
def test_seq_idx_restarts_the_state(backend):
    labels = torch.zeros(2, 135, dtype=torch.int32)
    labels[0, 1:], labels[0, 64:], labels[0, 70:], labels[1, 134:] = 1, 2, 1, 5
    inputs = ssd_inputs(2, 135)
    results = check(inputs | {"seq_idx": labels}, backend)
    tail = {name: x[:1, 70:] if name in ACTIVATIONS else x for name, x in inputs.items() if name != "initial_states"}
    with ranvier.backend("reference"):
        assert_close(results["y"][:1, 70:], call(**tail)[0])


@kernels
def test_seq_idx_with_cu_seqlens_keeps_each_initial_state(backend):
    inputs = ssd_inputs(1, 12, sequences=2) | {"cu_seqlens": torch.tensor([0, 5, 12], dtype=torch.int32)}
    labelled = check(inputs | {"seq_idx": (torch.arange(12) >= 5).int()[None]}, backend)
    assert_close(labelled["y"], run(inputs, backend.device)["y"])


@every_gate
@pytest.mark.parametrize("offsets", [[1, 4, 9], [0, 4, 8], [0, 11, 9], [0, -(2**30), 9], [0, 4, 2**30]], ids=str)
def test_malformed_offsets_raise_or_give_nan(backend, make, offsets):
    inputs = make(1, 9, sequences=2) | {"cu_seqlens": torch.tensor(offsets, dtype=torch.int32)}
    if backend.name != "triton":
        with pytest.raises(ValueError, match="cu_seqlens"):
            run(inputs, backend.device)
        return
    results = run(inputs, backend.device)
    for name in ("y", "final", "gradient of x" if "x" in inputs else "gradient of v"):
        assert results[name].isnan().all(), name


@kernels
@log_gates
def test_shut_gates_neither_give_nan_nor_blur_their_neighbours(backend, make):
    inputs = make(1, 140)
    inputs["g"][:, 3], inputs["g"][:, 20], inputs["g"][:, 64], inputs["g"][:, 90:100] = -1e4, -math.inf, -math.inf, -20
    results = check(inputs, backend)
    assert not results["gradient of g"][:, [3, 20, 64]].any()


@kernels
@log_gates
def test_strong_decay_does_not_overflow(backend, make):
    inputs = make(1, 70)
    check(inputs | {"g": inputs["g"] - 2}, backend)


@kernels
@log_gates
def test_gates_above_one_meet_a_zero_state(backend, make):
    inputs = make(1, 256)
    inputs["g"].fill_(math.log(2))
    inputs["v"][:, :250], inputs["initial_state"][:] = 0, 0
    with ranvier.backend("reference"):
        expected = call(**inputs)
    for result, wanted in zip(
        call(**{name: x.to(backend.device) for name, x in inputs.items()}), expected, strict=True
    ):
        assert_close(result, wanted)


@kernels
def test_softplus_keeps_both_tails(backend):
    inputs = ssd_inputs(1, 3)
    del inputs["initial_states"], inputs["D"]
    check(inputs | {"dt": inputs["dt"] - 17}, backend)
    check(inputs | {"dt": inputs["dt"] + 95, "A": inputs["A"] / 100}, backend)


@pytest.mark.backends("numba", "cuda")
def test_slow_decay_survives_half_precision(backend):
    inputs = simple_gla_inputs(1, 4096, heads=1)
    check(inputs | {"g": inputs["g"] / 200}, backend, backend.half)


@pytest.mark.backends("interpreter", "cuda")
@every_gate
@pytest.mark.parametrize("packed", [False, True])
def test_time_is_split_when_there_are_few_heads(backend, make, packed, monkeypatch):
    from ranvier.scan.chunked.gpu import plan

    monkeypatch.setattr(plan, "SHORTEST_PIECE", 1)
    monkeypatch.setattr(plan, "choose", plan.Plan)
    offsets = {"cu_seqlens": torch.tensor([0, 200, 200, 270], dtype=torch.int32)} if packed else {}
    check(make(1, 270, heads=1, sequences=1 + 2 * packed) | offsets, backend)


@kernels
@every_gate
def test_groups_and_sizes_beyond_one_tile(backend, make):
    check(make(1, 66, heads=4, channels=35, states=130, groups=2), backend)


@kernels
def test_no_gate_and_no_final_state(backend):
    inputs = {name: x.to(backend.device) for name, x in gla_inputs(1, 9).items() if name in "qkv"}
    o, final = scan.gated_linear_attention(**inputs, scale=2, output_final_state=False)
    q, k, v = (x.transpose(1, 2).double() for x in inputs.values())
    assert final is None
    assert_close(o, (2 * (q @ k.mT).tril() @ v).transpose(1, 2))


@kernels
def test_only_the_final_state_is_used(backend):
    inputs = ssd_inputs(1, 9) | {"z": torch.randn(1, 9, 2, 5)}
    results = run(inputs, backend.device, lambda **inputs: call(**inputs)[1])
    with ranvier.backend("reference"):
        for name, expected in run(inputs, "cpu", lambda **inputs: call(**inputs)[1]).items():
            assert_close(results[name], expected, name=name)


@kernels
@pytest.mark.parametrize("empty", ["channels", "states"])
def test_empty_heads(backend, empty):
    check(ssd_inputs(2, 3, **{empty: 0}), backend)


SHAPES = [
    (24, 64, 128, 1),
    (8, 64, 64, 8),
    (4, 256, 128, 4),
    (6, 80, 16, 2),
    (3, 32, 256, 1),
    (6, 100, 72, 2),
    (8, 16, 16, 4),
    (2, 64, 16, 2),
    (2, 64, 32, 1),
]


@pytest.mark.backends("cuda")
@every_gate
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_real_sizes(backend, make, dtype, shape):
    """Compilers have got chained matrix products wrong for some tiles and dtypes, and not for others."""
    inputs = make(1, 150, *shape)
    check(inputs, backend, dtype)
    if "g" in inputs:
        check(inputs | {"g": inputs["g"] * 32}, backend, dtype)
