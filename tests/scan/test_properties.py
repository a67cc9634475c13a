"""Seeded random shapes, broadcasts, layouts and options, beside the reference in float64."""

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from ranvier import scan
from tests.scan.test_scans import check, selective

lengths = st.sampled_from([1, 16, 33, 64, 130]) | st.integers(0, 70)


def random(draw, shape, ones=(), dtype=torch.float32):
    """Any order of axes in memory. Those in `ones` may have size 1."""
    shape = [1 if axis in ones and draw(st.booleans()) else size for axis, size in enumerate(shape)]
    order = draw(st.just(range(len(shape))) | st.permutations(range(len(shape))))
    return torch.empty_permuted(shape, tuple(order), dtype=dtype).normal_()


def begin(draw):
    """The batch, the length, the number of states, and the options that every scan has."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    length, options = draw(lengths), {"reverse": draw(st.booleans())}
    if draw(st.booleans()):
        options["cu_seqlens"] = [0, *sorted(draw(st.lists(st.integers(0, length), max_size=3))), length]
        return 1, length, len(options["cu_seqlens"]) - 1, options
    batch = draw(st.integers(1, 3))
    return batch, length, batch, options


def gates(draw, tensor, options):
    options["log_decay"] = draw(st.booleans())
    return tensor / 4 - 0.3 if options["log_decay"] else tensor / 2


kinds = st.sampled_from([torch.float32, torch.float32, torch.complex64])


@st.composite
def linear_problems(draw):
    batch, length, states, options = begin(draw)
    rest = draw(st.lists(st.sampled_from([1, 3, 16, 21]), max_size=2))
    dim = options["dim"] = draw(st.integers(1, len(rest) + 1))
    shape = [batch, *rest[: dim - 1], length, *rest[dim - 1 :]]
    a = gates(draw, random(draw, shape, range(4), draw(kinds)), options)
    inputs = {"x": random(draw, shape, (), draw(kinds)), "a": a, "h0": random(draw, [states, *rest], range(3))}
    return scan.linear_scan, inputs, options


@st.composite
def general_problems(draw):
    batch, length, states, options = begin(draw)
    heads, sizes = draw(st.sampled_from([1, 4])), [draw(st.sampled_from([1, 5, 18])), draw(st.sampled_from([1, 3, 35]))]
    inputs = {
        "x": random(draw, [batch, length, heads, sizes[0]], (3,)),
        "h0": random(draw, [states, 1, heads, *sizes], (0, 2, 3, 4)),
    }
    for name in "ABC":
        groups = heads if name == "A" else min(heads, draw(st.sampled_from([2, 4])))
        inputs[name] = random(draw, [batch, length, groups, *sizes], range(5), draw(kinds) if name == "A" else None)
    return scan.causal_scan, inputs | {"A": gates(draw, inputs["A"], options)}, options


@st.composite
def selective_problems(draw):
    batch, length, states, options = begin(draw)
    groups, size = draw(st.integers(1, 2)), draw(st.sampled_from([1, 3, 16]))
    channels = groups * draw(st.sampled_from([1, 3, 17]))
    shapes = {
        "z": (batch, channels, length),
        "D": (channels,),
        "delta_bias": (channels,),
        "h0": (states, channels, size),
    }
    inputs = {name: random(draw, shapes[name]) for name in sorted(draw(st.sets(st.sampled_from(sorted(shapes)))))}
    inputs |= {name: random(draw, shapes["z"]) for name in ("u", "delta")}
    forms = [(batch, groups, size, length), (batch, groups, size, length), (batch, size, length), (channels, size)]
    inputs |= {name: random(draw, draw(st.sampled_from(forms))) for name in "BC"}
    return selective, inputs | {"A": -random(draw, (channels, size)).abs()}, options


PROBLEMS = {"linear": linear_problems, "general": general_problems, "selective": selective_problems}


@pytest.mark.backends("numba", "cuda")
@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("examples", [2, pytest.param(50, marks=pytest.mark.slow)])
def test_random_problems(backend, name, examples):
    @settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(PROBLEMS[name]())
    def agrees(problem):
        function, inputs, options = problem
        check(backend, function, inputs, **options)

    agrees()
