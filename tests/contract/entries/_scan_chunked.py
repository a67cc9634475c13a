import torch
import torch.nn.functional as F

from ranvier import scan
from tests.contract.entry import Entry

# Strides that are multiples of 16 at every size, as a real layer's are. With fewer channels, the workspace for 2^31
# elements would not fit a card.
HEADS, CHANNELS, KEYS = 2, 64, 16
SIZES = {"size": (2, 11), "similar_sizes": ((3, 13), (1, 70)), "large_size": (5, 150), "products": True}


def ssd_inputs(batch, length):
    return {
        "x": torch.randn(batch, length, HEADS, CHANNELS),
        "dt": torch.randn(batch, length, HEADS),
        "A": -torch.rand(HEADS) - 0.1,
        "B": torch.randn(batch, length, 1, KEYS),
        "C": torch.randn(batch, length, 1, KEYS),
        "D": torch.randn(HEADS),
        "z": torch.randn(batch, length, HEADS, CHANNELS),
        "dt_bias": torch.randn(HEADS) - 2,
        "initial_states": torch.randn(batch, HEADS, CHANNELS, KEYS),
    }


def ssd(**inputs):
    return scan.ssd(**inputs, dt_softplus=True, return_final_states=True)


def packed_inputs(sequences, length):
    steps = max(sequences, 1) * length
    return ssd_inputs(1, steps) | {
        "D": torch.randn(HEADS, CHANNELS),
        "initial_states": torch.randn(max(sequences, 1), HEADS, CHANNELS, KEYS),
        "cu_seqlens": torch.linspace(0, 1, max(sequences, 1) + 1).square().mul(steps).round().int(),
    }


def gla_inputs(batch, length):
    return {
        "q": torch.randn(batch, length, HEADS, KEYS),
        "k": torch.randn(batch, length, HEADS, KEYS),
        "v": torch.randn(batch, length, HEADS, CHANNELS),
        "g": F.logsigmoid(torch.randn(batch, length, HEADS, KEYS)) / 4,
        "initial_state": torch.randn(batch, HEADS, KEYS, CHANNELS),
    }


def convolution_inputs(batch, length):
    return {"x": torch.randn(batch, length, 48), "weight": torch.randn(48, 4), "bias": torch.randn(48)}


def convolution(x, **inputs):
    return scan.causal_conv1d(x.mT, **{"activation": "silu"} | inputs).mT


def norm_inputs(batch, length):
    return {"x": torch.randn(batch, length, 48), "z": torch.randn(batch, length, 48), "weight": torch.randn(48)}


ENTRIES = [
    Entry(
        name="scan.ssd",
        call=ssd,
        inputs=ssd_inputs,
        activations=["x", "dt", "B", "C", "z"],
        huge_size=(4, 2048),
        refused=[
            ("dt", lambda inputs: {"dt": inputs["dt"][:, 1:]}),
            ("A", lambda inputs: {"A": inputs["A"][:1]}),
            ("B", lambda inputs: {"B": inputs["B"].expand(-1, -1, 3, -1)}),
            ("C", lambda inputs: {"C": inputs["C"][..., 1:]}),
            ("D", lambda inputs: {"D": inputs["x"][0, 0, 0]}),
            ("z", lambda inputs: {"z": inputs["z"][:1]}),
            ("initial_states", lambda inputs: {"initial_states": inputs["initial_states"][:1]}),
            ("seq_idx", lambda inputs: {"seq_idx": inputs["dt"][..., 0]}),
            ("cu_seqlens", lambda inputs: {"cu_seqlens": inputs["A"].int()}),
            ("cu_seqlens", lambda inputs: {"return_varlen_states": True}),
            ("dt_limit", lambda inputs: {"dt_limit": (1.0, 0.5)}),
            ("chunk_size", lambda inputs: {"chunk_size": inputs["D"]}),
        ],
        **SIZES,
    ),
    Entry(
        name="scan.gated_linear_attention",
        call=scan.gated_linear_attention,
        inputs=gla_inputs,
        activations=["v", "q", "k", "g"],
        huge_size=(4, 2048),
        thorough=False,
        refused=[
            ("q", lambda inputs: {"q": inputs["q"][:, :, :1]}),
            ("k", lambda inputs: {"k": inputs["k"][:, 1:]}),
            ("g", lambda inputs: {"g": inputs["g"][..., :1]}),
            ("scale", lambda inputs: {"scale": "auto"}),
            ("initial_state", lambda inputs: {"initial_state": inputs["initial_state"][0]}),
        ],
        **SIZES,
    ),
    Entry(
        name="scan.ssd-packed",
        call=ssd,
        inputs=packed_inputs,
        activations=["x", "dt", "B", "C", "z"],
        thorough=False,
        refused=[("cu_seqlens", lambda inputs: {"cu_seqlens": inputs["cu_seqlens"].float()})],
        **SIZES,
    ),
    Entry(
        name="scan.causal_conv1d",
        call=convolution,
        inputs=convolution_inputs,
        activations=["x"],
        huge_size=(4, 2048),
        thorough=False,
        refused=[
            ("weight", lambda inputs: {"weight": inputs["weight"][1:]}),
            ("bias", lambda inputs: {"bias": inputs["bias"][1:]}),
            ("initial_states", lambda inputs: {"initial_states": inputs["x"]}),
            ("activation", lambda inputs: {"activation": "relu"}),
        ],
    ),
    *(
        Entry(
            name="scan.gated_rms_norm" + "-norm-first" * first,
            call=lambda first=first, **inputs: scan.gated_rms_norm(**inputs, group_size=24, norm_before_gate=first),
            inputs=norm_inputs,
            activations=["x", "z"],
            huge_size=None if first else (4, 2048),
            thorough=False,
            refused=[
                ("z", lambda inputs: {"z": inputs["z"][:1]}),
                ("group_size", lambda inputs: {name: tensor[..., 1:] for name, tensor in inputs.items()}),
            ],
        )
        for first in (False, True)
    ),
]
