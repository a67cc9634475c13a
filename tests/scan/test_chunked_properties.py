"""Seeded random shapes, options, layouts and gates, beside the reference in float64."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.scan.test_chunked import check, gla_inputs, simple_gla_inputs, ssd_inputs


@st.composite
def problems(draw):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    make, packed = draw(st.sampled_from([ssd_inputs, gla_inputs, simple_gla_inputs])), draw(st.booleans())
    length = draw(st.sampled_from([1, 31, 64, 65, 128, 129]) | st.integers(0, 270))
    groups, members = draw(st.integers(1, 2)), draw(st.integers(1, 3))
    channels, states = draw(st.sampled_from([1, 7, 16, 33, 70])), draw(st.sampled_from([1, 5, 16, 40]))
    cuts = sorted(draw(st.lists(st.integers(0, length), max_size=4))) if packed else []
    batch = 1 if packed else draw(st.integers(1, 3))
    inputs = make(batch, length, groups * members, channels, states, groups, len(cuts) + 1 if packed else None)
    if packed:
        inputs["cu_seqlens"] = torch.tensor([0, *cuts, length])
    if make is ssd_inputs:
        inputs["A"] *= draw(st.sampled_from([0.1, 1.0, 16.0]))
        extras = {
            "z": torch.randn_like(inputs["x"]),
            "D": torch.randn(groups * members, channels),
            "seq_idx": (torch.rand(batch, length) < 0.05).cumsum(1),
        }
        inputs |= {name: extras[name] for name in draw(st.sets(st.sampled_from(sorted(extras))))}
    else:
        inputs["g"] *= draw(st.sampled_from([-0.1, 1.0, 16.0, 64.0]))
        inputs["g"][torch.rand_like(inputs["g"]) < draw(st.sampled_from([0.0, 0.02]))] = -math.inf
    if draw(st.booleans()):
        inputs = {
            name: x.transpose(1, 2).contiguous().transpose(1, 2) if x.ndim > 2 else x for name, x in inputs.items()
        }
    return inputs


@pytest.mark.backends("numba", "cuda")
@pytest.mark.parametrize("draws", [8, pytest.param(200, marks=pytest.mark.slow)])
def test_any_problem_matches_the_reference(backend, draws):
    @settings(
        max_examples=draws if backend.name == "numba" else draws // 4,
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(problems())
    def run(inputs):
        # Sums over everything, as for A, may cancel to far below their terms; float64 leaves room for that.
        check(inputs, backend, torch.float64)

    run()
