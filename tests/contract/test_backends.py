"""The device chooses the back end, and a forced back end holds for the backward pass."""

import pytest

import ranvier
from tests.contract.entry import as_tuple, gradients
from tests.contract.probes import TRITON_LAUNCH, functions_run


def used_reference(names):
    return [name for name in names if ".reference." in name]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_device_takes_its_kernels(entry, device):
    inputs = entry.sample(device)
    entry.run(inputs)  # compiling under the probe is slow
    with functions_run() as names:
        entry.run(inputs)
    assert not used_reference(names)
    assert (TRITON_LAUNCH in names) == (device == "cuda")


def test_other_devices_take_the_reference(entry):
    with functions_run() as names:
        results = entry.run(entry.sample("meta"))
    assert used_reference(names)
    expected = entry.expected(entry.sample())
    assert {name: result.shape for name, result in results.items()} == {n: e.shape for n, e in expected.items()}


@pytest.mark.backends("interpreter", "cuda")
def test_backward_keeps_the_forward_backend(entry, backend):
    inputs = entry.sample(backend.device)
    leaves = entry.leaves(inputs)
    outputs = as_tuple(entry.call(**leaves))
    with ranvier.backend("reference"), functions_run() as names:
        found = gradients(outputs, leaves)
    assert not used_reference(names) and not any(".cpu." in name for name in names)
    expected = entry.expected(inputs)
    entry.assert_close(found, {name: expected[name] for name in found})
