import torch

from ranvier import scan
from tests.contract.entries import _scan_chunked
from tests.contract.entry import Entry


def cut(sequences, length):
    """A batch of 1 in `sequences` uneven parts, and its length."""
    steps = max(sequences, 1) * length
    return torch.linspace(0, 1, max(sequences, 1) + 1).square().mul(steps).round().int(), steps


def linear_inputs(batch, length):
    return {
        "x": torch.randn(batch, length, 48),
        "a": torch.rand(batch, length, 48) * 2 - 1,
        "h0": torch.randn(batch, 48),
    }


def complex_packed_inputs(sequences, length):
    cu_seqlens, steps = cut(sequences, length)
    return {
        "x": torch.randn(1, steps, 16),
        "a": torch.complex(-torch.rand(16), torch.randn(16)),
        "h0": torch.randn(len(cu_seqlens) - 1, 16, dtype=torch.complex64),
        "cu_seqlens": cu_seqlens,
    }


def general_inputs(batch, length):
    return {
        "x": torch.randn(batch, length, 2, 16),
        "h0": torch.randn(batch, 1, 2, 16, 4),
        "A": torch.rand(batch, length, 2, 16, 4) * 2 - 1,
        "B": torch.randn(batch, length, 1, 16, 1),
        "C": torch.randn(1, 1, 2, 1, 4),
    }


def selective_inputs(batch, length, states=None, channels=16):
    return {
        **{name: torch.randn(batch, length, channels).mT for name in ("u", "delta", "z")},
        "A": -torch.rand(channels, 2) - 0.1,
        **{name: torch.randn(batch, length, 2).mT for name in "BC"},
        "D": torch.randn(channels),
        "delta_bias": torch.randn(channels) - 2,
        "initial_state": torch.randn(batch if states is None else states, channels, 2),
    }


def selective_packed_inputs(sequences, length):
    cu_seqlens, steps = cut(sequences, length)
    inputs = selective_inputs(1, steps, len(cu_seqlens) - 1, channels=3)
    return {name: tensor.contiguous() for name, tensor in inputs.items()} | {"cu_seqlens": cu_seqlens}


def selective(**inputs):
    return scan.selective_scan(**inputs, delta_softplus=True, return_last_state=True)


def step_inputs(batch, pool):
    return {
        **{name: torch.randn(batch, 2, 16) for name in ("x", "dt", "z")},
        "state": torch.randn(batch, 2, 16, 16),
        "A": -torch.rand(2, 16, 16),
        **{name: torch.randn(batch, 1, 16) for name in "BC"},
        **{name: torch.randn(2, 16) for name in ("D", "dt_bias")},
    }


def pooled_step_inputs(batch, spare):
    rows = torch.randperm(batch + spare)[:batch].int()
    return step_inputs(batch, 0) | {"state": torch.randn(batch + spare, 2, 16, 16), "state_batch_indices": rows}


def step(**inputs):
    return scan.selective_state_update(**inputs, dt_softplus=True)


STEP = {
    "call": step,
    "activations": ["x", "dt", "B", "C", "z"],
    "constants": ["state", "x", "dt", "A", "B", "C", "D", "z", "dt_bias"],
    "written": ["state"],
    "thorough": False,
}
BAD_OFFSETS = [("cu_seqlens", lambda inputs: {"cu_seqlens": inputs["cu_seqlens"].float()})]

ENTRIES = [
    Entry(
        name="scan.linear_scan",
        call=scan.linear_scan,
        inputs=linear_inputs,
        activations=["x", "a"],
        size=(2, 7),
        huge_size=(4, 2048),
        compile_sizes=[(1, 1500)],
        inductor=True,
        refused=[
            ("a", lambda inputs: {"a": inputs["a"][:, 1:]}),
            ("a", lambda inputs: {"a": inputs["a"][None]}),
            ("x", lambda inputs: {"x": inputs["x"].long()}),
            ("h0", lambda inputs: {"h0": inputs["h0"][:, 1:]}),
            ("dim", lambda inputs: {"dim": 3}),
            ("cu_seqlens", lambda inputs: {"cu_seqlens": inputs["h0"][0].int()}),
        ],
    ),
    Entry(
        name="scan.linear_scan-complex-packed",
        call=lambda **inputs: scan.linear_scan(**inputs, log_decay=True, reverse=True),
        inputs=complex_packed_inputs,
        activations=["x"],
        size=(2, 5),
        large_size=(9, 150),
        thorough=False,
        refused=[*BAD_OFFSETS, ("h0", lambda inputs: {"h0": inputs["h0"][:, 1:]})],
    ),
    Entry(
        name="scan.causal_scan",
        call=scan.causal_scan,
        inputs=general_inputs,
        size=(2, 9),
        activations=["x", "A", "B"],
        huge_size=(4, 2048),
        thorough=False,
        refused=[
            ("x", lambda inputs: {"x": inputs["x"][0]}),
            ("h0", lambda inputs: {"h0": inputs["A"]}),
            ("A", lambda inputs: {"A": inputs["A"][:, 1:]}),
            ("B", lambda inputs: {"B": inputs["B"].expand(-1, -1, 3, -1, -1)}),
            ("C", lambda inputs: {"C": inputs["C"][..., 1:]}),
        ],
    ),
    Entry(
        name="scan.selective_scan",
        call=selective,
        inputs=selective_inputs,
        activations=["u", "delta", "B", "C", "z"],
        size=(2, 11),
        similar_sizes=[(3, 13), (4, 15)],  # time-last rows that start on 16 elements have a kernel with wide loads
        large_size=(3, 1100),
        thorough=False,
        huge_size=(4, 2048),
        refused=[
            ("delta", lambda inputs: {"delta": inputs["delta"][:1]}),
            ("A", lambda inputs: {"A": inputs["A"][1:]}),
            ("B", lambda inputs: {"B": inputs["B"][..., 1:]}),
            ("C", lambda inputs: {"C": inputs["C"][:, None].expand(-1, 3, -1, -1)}),
            ("D", lambda inputs: {"D": inputs["D"][1:]}),
            ("z", lambda inputs: {"z": inputs["z"].mT}),
            ("initial_state", lambda inputs: {"initial_state": inputs["initial_state"][:1]}),
        ],
    ),
    Entry(
        name="scan.selective_scan-packed",
        call=lambda **inputs: selective(**inputs, reverse=True),
        inputs=selective_packed_inputs,
        activations=["u", "delta", "B", "C", "z"],
        size=(2, 11),
        similar_sizes=[(2, 13), (3, 9)],
        large_size=(5, 400),
        compile_sizes=[(1, 300)],
        thorough=False,
        refused=BAD_OFFSETS,
    ),
    Entry(
        name="scan.selective_state_update",
        inputs=step_inputs,
        huge_size=(4096, 0),
        refused=[
            ("state", lambda inputs: {"state": inputs["state"][0, 0]}),
            ("state", lambda inputs: {"state": inputs["state"][:1].expand_as(inputs["state"])}),
            ("dt", lambda inputs: {"dt": inputs["dt"][:1]}),
            ("B", lambda inputs: {"B": inputs["B"].expand(-1, 3, -1)}),
            ("D", lambda inputs: {"D": inputs["D"][0]}),
        ],
        **STEP,
    ),
    Entry(
        name="scan.selective_state_update-pooled",
        inputs=pooled_step_inputs,
        refused=[("state_batch_indices", lambda inputs: {"state_batch_indices": inputs["D"][0]})],
        **STEP,
    ),
    *_scan_chunked.ENTRIES,
]
