"""Each operation lives with the rest of PyTorch, gives the same bits each run, and does not recompile."""

import importlib

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests.contract.probes import assert_same_bits

compiled_kernels = pytest.mark.backends("numba", "cuda")
on_gpu = pytest.mark.backends("cuda")


@compiled_kernels
def test_torch_compile(entry, backend):
    torch.compiler.reset()
    call = torch.compile(entry.call, fullgraph=True, backend="inductor" if entry.inductor else "aot_eager")
    entry.check(entry.sample(backend.device), call=call)


@pytest.mark.new_variant
@pytest.mark.backends("numba")
def test_torch_compile_with_dynamic_sizes(entry, backend):
    torch.compiler.reset()
    call = torch.compile(entry.call, fullgraph=True, backend="aot_eager", dynamic=True)
    for size in (entry.size, entry.similar_sizes[0]):
        entry.check(entry.sample(backend.device, size=size), call=call)
    # With no gradient wanted, torch.compile calls a Function's forward by another route.
    entry.check(entry.sample(), wanted=(), call=torch.compile(entry.call, fullgraph=True, backend="eager"))


@on_gpu
def test_cuda_graph(entry, backend):
    inputs = entry.sample("cuda")
    static = {name: tensor / 2 if name in entry.activations else tensor for name, tensor in inputs.items()}
    entry.run(static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = entry.run(static)
    graph.replay()
    for name in entry.activations:
        static[name].copy_(inputs[name])
    graph.replay()
    entry.assert_close(results, entry.expected(inputs))


@on_gpu
def test_side_stream(entry, backend):
    inputs = entry.sample("cuda")
    late = inputs | {name: torch.zeros_like(inputs[name]) for name in entry.activations}
    entry.run(late)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a kernel on any other stream would run now, and read zeros
        for name in entry.activations:
            late[name].copy_(inputs[name])
        results = entry.run(late)
    torch.cuda.synchronize()
    entry.assert_close(results, entry.expected(inputs))


@on_gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_device_that_is_not_current(entry, backend):
    results = entry.check(entry.sample("cuda:1"))
    assert {result.device.index for result in results.values()} == {1}


@on_gpu
def test_no_host_synchronisation(entry, backend):
    inputs = entry.sample("cuda")
    expected = entry.run(inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = entry.run(inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    entry.assert_close(results, expected)


@pytest.mark.entries(where=lambda entry: entry.activations[0] not in entry.constants)
@compiled_kernels
def test_activation_checkpointing(entry, backend):
    def call(**inputs):
        return checkpoint(entry.call, use_reentrant=False, **inputs)

    entry.check(entry.sample(backend.device), call=call)


@pytest.mark.new_variant
@pytest.mark.backends("numba")
def test_threads(entry, backend):
    torch.set_num_threads(3)
    inputs = entry.sample(size=entry.large_size)
    assert_same_bits(entry.check(inputs), entry.run(inputs))
    assert torch.get_num_threads() == 3


@pytest.mark.new_variant
@pytest.mark.backends("numba")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_dataloader_worker(entry, backend):
    """A forked worker dies or hangs if it touches a thread pool that its parent has used."""

    def forward(inputs):
        return entry.run(inputs, call=torch.no_grad()(entry.call), wanted=())

    inputs = entry.sample(size=entry.large_size)
    forward(inputs)
    torch.set_num_threads(2)
    expected = forward(inputs)
    (results,) = DataLoader(
        [inputs], batch_size=None, collate_fn=forward, num_workers=1, multiprocessing_context="fork", timeout=120
    )
    entry.assert_close(results, expected)


@compiled_kernels
def test_same_bits_each_run(entry, backend, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    inputs = entry.sample(backend.device, size=entry.large_size)
    torch.use_deterministic_algorithms(True)
    try:
        first = entry.check(inputs)
        for _ in range(3):
            assert_same_bits(entry.run(inputs), first)
    finally:
        torch.use_deterministic_algorithms(False)


@compiled_kernels
def test_new_sizes_do_not_recompile(entry, backend):
    runtime = importlib.import_module("ranvier.runtime.gpu" if backend.name == "triton" else "ranvier.runtime.cpu")
    entry.run(entry.sample(backend.device))
    built = runtime.variant_count()
    for size in entry.similar_sizes:
        entry.check(entry.sample(backend.device, size=size))
        assert runtime.variant_count() == built, size
