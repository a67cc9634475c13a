"""Any dtype, any layout and any size, with the inputs left as they were."""

import tempfile
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from tests.contract.entry import patterned
from tests.contract.probes import assert_same_bits, bytes_allocated, scattered
from tests.support import TOLERANCE

kernels = pytest.mark.backends("numba", "interpreter", "cuda")


@pytest.mark.new_variant
def test_float64(entry, backend):
    results = entry.check(entry.sample(backend.device, torch.float64), torch.float64)
    assert results["output 0"].dtype in (torch.float64, torch.complex128)


@pytest.mark.new_variant
def test_mixed_precision(entry, backend):
    entry.check(entry.sample(backend.device, backend.half, torch.float32), backend.half)


@pytest.mark.new_variant
@pytest.mark.backends("reference", "interpreter", "cuda")
def test_float16(entry, backend):
    entry.check(entry.sample(backend.device, torch.float16), torch.float16)


@pytest.mark.slow
@pytest.mark.backends("numba", "cuda")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_many_tiles_in_half_precision(entry, backend, dtype):
    entry.check(entry.sample(backend.device, dtype, size=entry.large_size), dtype)


@pytest.mark.new_variant
@pytest.mark.backends("reference", "numba", "cuda")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast(entry, backend, dtype):
    call = torch.autocast(backend.device, torch.bfloat16)(entry.call)
    entry.check(entry.sample(backend.device, dtype, torch.float32), torch.bfloat16, call=call)


@pytest.mark.entries(where=lambda entry: entry.products)
@pytest.mark.new_variant
@pytest.mark.backends("cuda")
def test_tf32_products(entry, backend):
    """The float32 tests show that products are exact by default. TF32 has float16's precision."""
    torch.set_float32_matmul_precision("high")
    try:
        entry.check(entry.sample(backend.device), torch.float16)
    finally:
        torch.set_float32_matmul_precision("highest")


@kernels
@pytest.mark.new_variant
def test_strides(entry, backend):
    inputs = {name: scattered(tensor) for name, tensor in entry.sample(backend.device).items()}
    entry.check(inputs, cotangent=lambda output: scattered(patterned(output)))


def broadcast_sample(entry, device):
    inputs = entry.sample(device)
    axes = entry.batch_axes(lambda size: entry.sample(size=size))
    return inputs | {
        name: inputs[name].narrow(axes[name], 0, 1).expand_as(inputs[name])
        for name in entry.activations
        if name in axes and name not in entry.written
    }


@kernels
@pytest.mark.new_variant
def test_zero_strides(entry, backend):
    def cotangent(output):  # what output.sum().backward() sends
        return output.new_ones(()).expand_as(output)

    inputs = broadcast_sample(entry, backend.device)
    results, expected = entry.run(inputs, cotangent=cotangent), entry.expected(inputs, cotangent=cotangent)
    # A constant incoming gradient can cancel exactly, as through a softmax, and rounding has no relative error there.
    for name in [name for name, value in expected.items() if value.abs().max() < TOLERANCE[torch.float64]]:
        assert (results.pop(name).cpu() - expected.pop(name)).abs().max() < 1e-4, name
    entry.assert_close(results, expected)


@pytest.mark.new_variant
@pytest.mark.backends("numba", "cuda")
def test_broadcasts_are_not_materialised(entry, backend):
    def allocated(inputs):
        return bytes_allocated(backend.device, lambda: entry.call(**entry.leaves(inputs)))

    broadcast = broadcast_sample(entry, backend.device)
    assert allocated(broadcast) <= allocated(entry.sample(backend.device))


@kernels
def test_inputs_are_not_written(entry, backend):
    inputs, sent = entry.sample(backend.device), []

    def cotangent(output):
        sent.append(patterned(output))
        return sent[-1]

    entry.run(inputs, cotangent=cotangent)
    assert_same_bits(inputs, entry.sample(backend.device))
    assert all(torch.equal(gradient, patterned(gradient)) for gradient in sent)


def test_sizes_zero_and_one(entry, backend):
    for size in entry.edge_sizes:
        results = entry.check(entry.sample(backend.device, size=size))
        assert all(result.isfinite().all() for result in results.values()), size


@pytest.mark.entries(where=lambda entry: entry.huge_size)
@pytest.mark.backends("cuda")
def test_more_than_2_to_the_31_elements(entry, backend):
    """Many copies of one batch: the first and the last must come out as that batch does alone."""

    def sample(size):
        return entry.sample("cuda", torch.bfloat16, torch.float32, size)

    def run(inputs):
        return entry.run(inputs, cotangent=torch.Tensor.detach)  # an output as its own gradient saves memory

    def repeated(tensor, axis):
        return tensor.repeat([copies if other == axis else 1 for other in range(tensor.ndim)])

    inputs = sample(entry.huge_size)
    expected = run(inputs)
    input_axes = entry.batch_axes(sample, entry.huge_size)
    result_axes = entry.batch_axes(lambda size: run(sample(size)), entry.huge_size)
    largest = max([inputs[name].numel() for name in input_axes] + [expected[name].numel() for name in result_axes])
    copies = 2**31 // largest + 2
    with FileLock(Path(tempfile.gettempdir()) / "ranvier-huge-test.lock"):
        try:
            results = run(inputs | {name: repeated(inputs[name], axis) for name, axis in input_axes.items()})
            ends = [
                {name: results[name].unflatten(a, (copies, -1)).select(a, end).cpu() for name, a in result_axes.items()}
                for end in (0, -1)
            ]
        finally:
            results = None
            torch.cuda.empty_cache()
    for end in ends:
        entry.assert_close(end, {name: expected[name] for name in result_axes}, torch.bfloat16)
