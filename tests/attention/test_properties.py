"""Random grids, options and layouts, against the reference in float64. `--slow` draws many more."""

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.attention.problems import attend, check, problem, score
from tests.contract.probes import scattered


@st.composite
def problems(draw, longest):
    """Keys have at least two coordinates an axis, and maps three rows, or a table's gradient would cancel to zero."""
    axes = draw(st.integers(1, 3))
    side = longest[axes - 1]
    q_grid, k_grid = (draw(st.tuples(*[st.integers(least, side)] * axes)) for least in (1, 2))
    logits = draw(st.integers(0, 3)) == 0
    options = {
        "d": draw(st.sampled_from([3, 8, 16, 24, 32, 64, 72, 80, 96, 128, 256])),
        "batch": draw(st.integers(1, 3)),
        "heads": draw(st.integers(1, 3)),
        "per_head": draw(st.booleans()),
        "biases": draw(st.booleans()),
        "prefix": draw(st.sampled_from([0, 0, 1, 5, 70])),
        "mask": draw(st.sampled_from([None, "hidden"] if logits else [None, None, "bool", "padding", "float"])),
        **draw(st.sampled_from([{}, {"index": "ratio"}, {"rows": 37}])),
        **draw(st.sampled_from([{}, {"rel_scale": 0.25}, {"scale": 0.05, "rel_scale": -0.1}])),
    }
    if not logits:
        options |= draw(st.sampled_from([{}, {}, {"dv": 40}, {"is_causal": True}, {"dropout_p": 0.3}]))
    return (
        score if logits else attend,
        q_grid,
        draw(st.sampled_from([k_grid, tuple(max(n, 2) for n in q_grid)])),
        options,
    )


@pytest.mark.backends("numba", "cuda")
@pytest.mark.parametrize("draws", [15, pytest.param(600, marks=pytest.mark.slow)])
def test_matches_the_reference(backend, draws):
    on_gpu = backend.device == "cuda"

    @settings(
        max_examples=draws // 5 if on_gpu else draws,  # there, nearly every draw compiles its own kernels
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(problems((300, 50, 12) if on_gpu else (150, 18, 7)), st.booleans(), st.integers(0, 3))
    def run(drawn, strided, choice):
        call, q_grid, k_grid, options = drawn
        tensors, options = problem(q_grid, k_grid, **options)
        dtype = [torch.bfloat16, torch.bfloat16, torch.float16, torch.float32][choice] if on_gpu else torch.float32
        torch.set_num_threads(1 + choice)
        check(call, tensors, options, backend.device, dtype, arrange=scattered if strided and not on_gpu else None)

    run()
