"""Bad input is named before any launch, indices are never trusted, and a NaN stays a NaN."""

import contextlib
import re
from pathlib import Path

import pytest
import torch

from tests.contract.probes import TRITON_LAUNCH, functions_run

INDEX_TYPES = (torch.int32, torch.int64)


def test_refusals(entry, backend):
    assert entry.refused, "the entry lists no bad input"
    for pattern, spoil in entry.refused:
        inputs = entry.sample(backend.device)
        spoiled = inputs | spoil(inputs)
        with functions_run() as names, pytest.raises((ValueError, TypeError), match=pattern):
            entry.call(**spoiled)
        assert TRITON_LAUNCH not in names


@pytest.mark.backends("cuda")
def test_input_left_on_the_cpu(entry, backend):
    inputs = entry.sample("cuda")
    for name in inputs.keys() - {entry.activations[0]}:
        with contextlib.suppress(ValueError, TypeError):
            entry.check(inputs | {name: inputs[name].cpu()})


@pytest.mark.entries(where=lambda entry: any(tensor.dtype in INDEX_TYPES for tensor in entry.sample().values()))
@pytest.mark.backends("numba", "interpreter", "cuda")
def test_wild_indices(entry, backend):
    """A read this far out of bounds would end the process. A write would spoil the call that follows."""
    inputs = entry.sample(backend.device)
    for name in [name for name, tensor in inputs.items() if tensor.dtype in INDEX_TYPES]:
        for wild in (inputs[name] * 2**24 + 2**30, -inputs[name] - 2**30, inputs[name].flip(-1) * 3):
            with contextlib.suppress(ValueError):
                entry.run(inputs | {name: wild})
    entry.check(inputs)


def test_nan(entry, backend):
    """Kernels may spread a NaN further than the formula does, but what they leave finite must be right."""
    inputs = entry.sample(backend.device)
    main = inputs[entry.activations[0]]
    main[(0,) * main.ndim] = float("nan")
    results, expected = entry.run(inputs), entry.expected(inputs)
    outputs = [name for name in results if not name.startswith("gradient")]
    assert any(results[name].isnan().any() for name in outputs)
    for name in outputs:
        finite = results[name].isfinite().cpu()
        entry.assert_close({name: results[name].cpu()[finite]}, {name: expected[name][finite]})


def test_exemptions_name_real_tests(entry):
    sources = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    assert {name.partition(":")[0] for name in entry.exempt} <= set(re.findall(r"def test_(\w+)", sources))
