"""Properties of the recurrences, their numerical traps, and faults that other implementations have had."""

import math
from itertools import pairwise

import pytest
import torch

import ranvier
from ranvier import scan
from tests.contract.entry import gradients
from tests.support import assert_close, cast

kernels = pytest.mark.backends("numba", "interpreter", "cuda")
compiled_kernels = pytest.mark.backends("numba", "cuda")


def run(function, inputs, device="cpu", dtype=torch.float32, **options):
    leaves = {name: cast(tensor, dtype, device).detach().requires_grad_() for name, tensor in inputs.items()}
    if "cu_seqlens" in options:
        options["cu_seqlens"] = torch.tensor(options["cu_seqlens"], device=device)
    outputs = function(**leaves, **options)
    return {"y": outputs[0].detach(), "hT": outputs[1].detach()} | gradients(outputs, leaves)


def check(backend, function, inputs, **options):
    """Compares outputs and gradients with the reference in float64."""
    results = run(function, inputs, backend.device, **options)
    with ranvier.backend("reference"):
        expected = run(function, inputs, dtype=torch.float64, **options)
    for name, result in results.items():
        assert_close(result, expected[name], name=name)
    return results


def selective(h0=None, **inputs):
    return scan.selective_scan(**inputs, initial_state=h0, delta_softplus=True, return_last_state=True)


def linear_inputs(batch, length, states=None):
    x, a = torch.randn(batch, length, 48), torch.rand(batch, length, 48) * 2 - 1
    return {"x": x, "a": a, "h0": torch.randn(states or batch, 48)}


def general_inputs(batch, length, states=None):
    return {
        "x": torch.randn(batch, length, 2, 16),
        "h0": torch.randn(states or batch, 1, 2, 16, 4),
        "A": torch.rand(batch, length, 2, 16, 4) * 2 - 1,
        "B": torch.randn(batch, length, 1, 16, 1),
        "C": torch.randn(1, 1, 2, 1, 4),
    }


def selective_inputs(batch, length, states=None, channels=16, size=2):
    return {
        **{name: torch.randn(batch, length, channels).mT for name in ("u", "delta", "z")},
        **{name: torch.randn(batch, length, size).mT for name in "BC"},
        "A": -torch.rand(channels, size) / 8,
        "D": torch.randn(channels),
        "delta_bias": torch.randn(channels) - 2,
        "h0": torch.randn(states or batch, channels, size),
    }


# Each scan with its inputs, its time axis, and the inputs that have one.
SCANS = {
    "linear": (scan.linear_scan, linear_inputs, 1, ("x", "a")),
    "general": (scan.causal_scan, general_inputs, 1, ("x", "A", "B")),
    "selective": (selective, selective_inputs, 2, ("u", "delta", "z", "B", "C")),
}
each_scan = pytest.mark.parametrize("name", SCANS)


@each_scan
@compiled_kernels
@pytest.mark.parametrize("cut", [0, 1, 37, 70])
def test_splitting_time_reproduces_one_call(backend, name, cut):
    function, make, axis, timed = SCANS[name]

    def in_two(**inputs):
        before, after = ({key: inputs[key].split([cut, 70 - cut], axis)[side] for key in timed} for side in (0, 1))
        early, state = function(**inputs | before)
        late, state = function(**inputs | after | {"h0": state})
        return torch.cat([early, late], axis), state

    inputs = make(2, 70)
    whole = run(function, inputs, backend.device)
    for key, result in run(in_two, inputs, backend.device).items():
        assert_close(result, whole[key], name=key)


@each_scan
@pytest.mark.backends("reference")
def test_reverse_is_a_flip(backend, name):
    function, make, axis, timed = SCANS[name]
    inputs = make(2, 9)
    y, state = function(**inputs | {key: inputs[key].flip(axis) for key in timed})
    for result, expected in zip(function(**inputs, reverse=True), (y.flip(axis), state), strict=True):
        assert_close(result, expected)


@each_scan
@compiled_kernels
@pytest.mark.parametrize("reverse", [False, True])
def test_packed_sequences_with_empty_and_long_ones(backend, name, reverse):
    function, make, _, _ = SCANS[name]
    offsets = [0, 0, 1, 70, 70, 1099, 1400, 1400]
    check(backend, function, make(1, 1400, 7), cu_seqlens=offsets, reverse=reverse)


@each_scan
@compiled_kernels
def test_a_nan_stays_in_its_sequence_and_out_of_the_past(backend, name):
    function, make, axis, timed = SCANS[name]
    inputs, offsets = make(1, 1400, 7), [0, 3, 20, 21, 50, 50, 60, 1400]
    clean = run(function, inputs, backend.device, cu_seqlens=offsets)
    inputs[timed[0]].select(axis, 30).fill_(math.nan)
    spoiled = run(function, inputs, backend.device, cu_seqlens=offsets)
    assert spoiled["y"].narrow(axis, 30, 20).isnan().all() and spoiled["hT"][3].isnan().all()
    assert torch.equal(spoiled["y"].narrow(axis, 21, 9), clean["y"].narrow(axis, 21, 9))
    for key in ("y", *(f"gradient of {key}" for key in timed)):
        for start, size in ((0, 21), (50, 1350)):
            assert_close(spoiled[key].narrow(axis, start, size), clean[key].narrow(axis, start, size), name=key)


@pytest.mark.parametrize(
    ("name", "offsets"),
    [
        ("linear", [0, 7, 4, 9]),
        ("linear", [1, 4, 7, 9]),
        ("general", [0, 4, 7, 8]),
        ("selective", [0, -(2**40), 2**40, 9]),
    ],
    ids=str,
)
def test_malformed_offsets_raise_or_give_nan(backend, name, offsets):
    function, make, _, timed = SCANS[name]
    if backend.name != "triton":
        with pytest.raises(ValueError, match="cu_seqlens"):
            run(function, make(1, 9, 3), cu_seqlens=offsets)
        return
    results = run(function, make(1, 9, 3), backend.device, cu_seqlens=offsets)
    assert all(results[key].isnan().all() for key in ("y", "hT", f"gradient of {timed[0]}"))


@each_scan
@compiled_kernels
@pytest.mark.parametrize("length", [1023, 1024, 2100])
def test_long_sequences_cross_checkpoints(backend, name, length):
    check(backend, SCANS[name][0], SCANS[name][1](1, length))


@each_scan
@compiled_kernels
def test_the_final_state_alone_has_gradients(backend, name):
    function, make, _, _ = SCANS[name]
    check(backend, lambda **inputs: function(**inputs)[1:] * 2, make(2, 11))


@kernels
@pytest.mark.parametrize("reverse", [False, True])
def test_selective_scan_with_time_last(backend, reverse):
    """Long enough for the GPU to take time in parallel, with two groups and a ragged block of channels."""
    inputs = {key: tensor.contiguous() for key, tensor in selective_inputs(1, 800, channels=6).items()}
    inputs |= {key: torch.randn(1, 2, 2, 800) for key in "BC"}
    check(backend, selective, inputs, reverse=reverse)


@pytest.mark.backends("interpreter")
def test_selective_scan_in_stretches(backend):
    check(backend, selective, selective_inputs(1, 530, 2, channels=2), cu_seqlens=[0, 3, 530], reverse=True)


@compiled_kernels
def test_selective_scan_with_many_states_and_unequal_groups(backend):
    inputs = selective_inputs(2, 40, channels=6, size=37)
    check(backend, selective, inputs | {"B": torch.randn(2, 2, 37, 40), "C": torch.randn(2, 3, 37, 40)})


@compiled_kernels
def test_softplus_is_accurate_at_both_ends(backend):
    inputs = {key: tensor.to(backend.device) for key, tensor in selective_inputs(1, 1).items()}
    sizes = torch.linspace(-60, 100, 16, device=backend.device)
    inputs |= {key: torch.ones_like(inputs[key]) for key in ("u", "B")} | {"delta_bias": sizes}
    inputs |= {key: torch.zeros_like(inputs[key]) for key in ("delta", "h0")}
    ratio = selective(**inputs)[1][0, :, 0] / torch.nn.functional.softplus(sizes.double())
    assert_close(ratio.float(), torch.ones(16))


@pytest.mark.backends("reference", "numba", "cuda")
def test_decoding_reproduces_one_call(backend):
    inputs = {key: tensor.to(backend.device) for key, tensor in selective_inputs(2, 9).items()}
    expected, final = selective(**inputs)
    u, delta, z, B, C, A, D, bias, state = inputs.values()
    for t in range(9):
        y = scan.selective_state_update(
            state, u[..., t], delta[..., t], A, B[..., t], C[..., t], D, z[..., t], bias, True
        )
        assert_close(y, expected[..., t])
    assert_close(state, final)


def step_inputs(device):
    state, (x, dt), (B, C) = torch.randn(4, 6, 3), torch.rand(2, 3, 6), torch.randn(2, 3, 2, 3)
    return [tensor.to(device) for tensor in (state, x, dt, -torch.rand(6, 3), B, C)]


def test_decoding_skips_padding_and_never_leaves_the_pool(backend):
    state, *inputs = step_inputs(backend.device)
    before = state.clone()
    y = scan.selective_state_update(state, *inputs, state_batch_indices=torch.tensor([2, -1, 0], device=backend.device))
    assert (state != before).flatten(1).any(1).tolist() == [True, False, True, False]
    assert y[0].all() and not y[1].any()
    beyond = torch.tensor([2, 4, 0], device=backend.device)
    if backend.name == "triton":
        assert scan.selective_state_update(state, *inputs, state_batch_indices=beyond)[1].isnan().all()
    else:
        with pytest.raises(ValueError, match="state_batch_indices"):
            scan.selective_state_update(state, *inputs, state_batch_indices=beyond)


@compiled_kernels
def test_decoding_refuses_a_gradient(backend):
    state, x, *inputs = step_inputs(backend.device)
    y = scan.selective_state_update(state[:3], x.requires_grad_(), *inputs)
    with pytest.raises(RuntimeError, match="no gradient"):
        y.sum().backward()


@compiled_kernels
@pytest.mark.parametrize("dim", [0, 1, 2, 3])
def test_linear_scan_along_any_axis_keeps_the_layout(backend, dim):
    x = torch.randn(5, 3, 18, 2).permute(1, 0, 3, 2)
    inputs = {"x": x, "a": torch.rand(5, 1, 1)}
    assert check(backend, scan.linear_scan, inputs, dim=dim)["y"].stride() == x.stride()


@kernels
@pytest.mark.parametrize("reverse", [False, True])
def test_linear_scan_splits_time_for_few_rows(backend, reverse):
    length = 270 if backend.interpreted else 20_000
    inputs = {"x": torch.randn(1, length, 2), "a": 1 - torch.rand(1, length, 2) / 50, "h0": torch.randn(1, 2)}
    check(backend, scan.linear_scan, inputs, reverse=reverse)


@kernels
@pytest.mark.parametrize("reverse", [False, True])
def test_growing_gates_leave_a_finite_state_finite(backend, reverse):
    """The gates' product overflows. Row 0 is zero until late, and row 1 sits at the fixed point of `2 s - 1`."""
    length = 130 if backend.interpreted else 5000
    x, expected = torch.zeros(1, length, 2), torch.zeros(1, length, 2)
    x[0, -6, 0], x[..., 1], expected[0, -6:, 0], expected[..., 1] = 1, -1, 2.0 ** torch.arange(6), 1
    x, expected = (tensor.flip(1) if reverse else tensor for tensor in (x, expected))
    x, h0 = x.to(backend.device), torch.tensor([[0.0, 1.0]], device=backend.device)
    y, state = scan.linear_scan(x, torch.full_like(x, 2.0), h0, reverse=reverse)
    assert torch.equal(y.cpu(), expected) and state.tolist() == [[32.0, 1.0]]
    if not backend.interpreted:
        ones = x.new_ones(1, 1, 1, 1, 2)
        y = scan.causal_scan(x[:, :, None], h0.view(1, 1, 1, 2, 1), 2 * ones, ones, ones, reverse=reverse)[0]
        assert torch.equal(y[:, :, 0].cpu(), 2 * expected)


@compiled_kernels
@pytest.mark.parametrize("log_decay", [False, True])
@pytest.mark.parametrize("name", ["linear", "general"])
def test_closed_and_tiny_gates(backend, name, log_decay):
    function, make, _, (_, gate, *_) = SCANS[name]
    inputs = make(2, 300)
    inputs[gate] = inputs[gate].abs().log() if log_decay else inputs[gate]
    inputs[gate][:, 40], inputs[gate][:, 90] = (-math.inf, -1e4) if log_decay else (0.0, 1e-30)
    results = check(backend, function, inputs, log_decay=log_decay)
    assert results[f"gradient of {gate}"][:, 40].any() != log_decay


@compiled_kernels
def test_half_precision_keeps_a_float32_state_and_gates_near_one(backend):
    x = torch.ones(1, 4096, 16, dtype=torch.bfloat16, device=backend.device)
    y, state = scan.linear_scan(x, x * -(2.0**-12), log_decay=True)
    assert y.dtype == torch.bfloat16
    assert_close(state, torch.full((1, 16), math.expm1(-1) / math.expm1(-(2.0**-12))), 2e-4)


@compiled_kernels
def test_lazily_conjugated_gates(backend):
    inputs = {"x": torch.randn(2, 9, 16, dtype=torch.complex64), "a": torch.randn(16, dtype=torch.complex64) / 2}
    check(backend, lambda x, a: [result.conj() for result in scan.linear_scan(x, a.conj())], inputs)


# The shapes of x, h0, A, B and C.
PATTERNS = {
    "h0 widens x": [(1, 9, 4, 5), (2, 1, 4, 5, 3), (1, 9, 1, 1, 1), (2, 1, 2, 5, 3), (1, 9, 1, 1, 1)],
    "blocks": [(2, 9, 1, 1), (1, 1, 1, 1, 1), (1, 1, 2, 1, 70), (2, 9, 1, 19, 1), (2, 9, 2, 1, 70)],
    "one state": [(2, 9, 4, 5), (2, 1, 1, 5, 1), (2, 9, 4, 1, 1), (2, 9, 2, 1, 1), (1, 1, 4, 5, 1)],
    "scalar gates": [(2, 9, 4, 16), (2, 1, 4, 16, 32), (2, 9, 4, 1, 1), (2, 9, 2, 1, 32), (2, 9, 2, 1, 32)],
    "key gates": [(2, 9, 2, 16), (1, 1, 1, 1, 1), (1, 9, 2, 1, 32), (2, 9, 1, 1, 32), (2, 9, 2, 1, 32)],
}


def pattern_inputs(pattern):
    return dict(zip(["x", "h0", "A", "B", "C"], map(torch.randn, PATTERNS[pattern]), strict=True))


@compiled_kernels
@pytest.mark.parametrize("pattern", PATTERNS)
def test_broadcast_patterns(backend, pattern):
    inputs = pattern_inputs(pattern)
    check(backend, scan.causal_scan, inputs | {"A": -inputs["A"].abs()}, log_decay=True)


@compiled_kernels
def test_a_matrix_pattern_packed_and_reversed(backend):
    inputs = {name: tensor[:1] for name, tensor in pattern_inputs("scalar gates").items()}
    inputs |= {"A": inputs["A"] / 2 - 0.25, "h0": torch.randn(3, 1, 4, 16, 32)}
    check(backend, scan.causal_scan, inputs, log_decay=True, cu_seqlens=[0, 2, 2, 9], reverse=True)


@compiled_kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_growing_log_gates_in_a_matrix_pattern(backend, dtype):
    x, ones = torch.zeros(1, 200, 1, 16), torch.ones(1, 200, 1, 1, 32, dtype=dtype, device=backend.device)
    x[:, 190] = 1
    y = scan.causal_scan(x.to(backend.device, dtype), None, 3 * ones[..., :1], ones, ones, log_decay=True)[0]
    assert not y[:, :190].any()
    assert_close(y[0, 190:, 0, 0], 32 * (3 * torch.arange(10.0)).exp())


@compiled_kernels
def test_mixed_dtypes_are_converted(backend):
    inputs = {name: tensor.to(backend.device) for name, tensor in general_inputs(2, 5).items()}
    y, state = scan.causal_scan(**inputs | {"A": inputs["A"].double()})
    assert (y.dtype, state.dtype) == (torch.float32, torch.float64)
    assert_close(y, scan.causal_scan(**inputs)[0])


@compiled_kernels
@pytest.mark.parametrize("shape", [(1, 2, 70_000, 1, 2), (1, 2, 1, 70_000, 2), (1, 2, 1, 2, 1500)], ids=str)
def test_axes_beyond_the_limits_of_a_grid(backend, shape):
    inputs = {name: torch.rand(shape) for name in "ABC"} | {"x": torch.randn(shape[:4])}
    check(backend, lambda **inputs: scan.causal_scan(h0=None, **inputs), inputs)


@pytest.mark.backends("reference", "numba")
@pytest.mark.parametrize("empty", [2, 3, 4])
def test_empty_axes(backend, empty):
    shape = [0 if axis == empty else 2 for axis in range(5)]
    y, state = scan.causal_scan(torch.ones(shape[:4]), None, *torch.ones(3, *shape))
    assert torch.equal(y, torch.zeros(shape[:4])) and state.shape == (2, 1, *shape[2:])


@pytest.mark.backends("numba")
def test_subnormal_states_do_not_linger(backend):
    assert not scan.linear_scan(torch.zeros(1, 2000, 16), 0.9, torch.ones(1, 16))[1].any()


@compiled_kernels
def test_min_gru_follows_its_formula(backend):
    layer, x = scan.MinGRU(5, 16).to(backend.device), torch.randn(2, 7, 5, device=backend.device)
    hidden, expected = torch.zeros(2, 16, device=backend.device), []
    for candidate, gate in (step.chunk(2, -1) for step in layer.to_hidden_and_gate(x).unbind(1)):
        hidden = torch.lerp(hidden, candidate, gate.sigmoid())
        expected.append(hidden)
    assert_close(layer(x)[0], torch.stack(expected, 1))


@compiled_kernels
def test_lru_follows_its_formula(backend):
    layer = scan.LRU(5, 16, r_min=0.4, r_max=0.9).to(backend.device)
    x = torch.randn(2, 7, 5, device=backend.device)
    gates = torch.exp(-layer.nu_log.exp() + 1j * layer.theta_log.exp())
    assert 0.4 <= gates.abs().min() and gates.abs().max() <= 0.9
    assert_close(layer.gamma_log.exp(), (1 - gates.abs() ** 2).sqrt())
    B, C = torch.complex(*layer.B.unbind(1)), torch.complex(*layer.C.unbind(2))
    state, expected = 0, []
    for step in x.unbind(1):
        state = gates * state + layer.gamma_log.exp() * (step.to(B.dtype) @ B.T)
        expected.append((state @ C.T).real + layer.D * step)
    assert_close(layer(x)[0], torch.stack(expected, 1))


@compiled_kernels
@pytest.mark.parametrize("kind", [scan.MinGRU, scan.LRU])
def test_layers_stream_pack_and_train(backend, kind):
    layer, x = kind(16, 16).to(backend.device), torch.randn(1, 12, 16, device=backend.device)
    y, state = layer(x)
    early, middle = layer(x[:, :5])
    assert_close(torch.cat([early, layer(x[:, 5:], middle)[0]], 1), y)
    offsets = [0, 5, 12]
    packed = layer(x, cu_seqlens=torch.tensor(offsets, device=backend.device))[0]
    assert_close(packed, torch.cat([layer(x[:, start:stop])[0] for start, stop in pairwise(offsets)], 1))
    y.square().sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())
    with torch.autocast(backend.device, torch.bfloat16):
        assert_close(layer(x)[0], y, torch.bfloat16)
    with pytest.raises(ValueError, match="x must have shape"):
        layer(x[..., 1:])
