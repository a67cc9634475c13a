"""Memory does not grow over a long training run."""

import gc
import mmap
from pathlib import Path

import pytest
import torch

STEPS = 10_000
STATM = Path("/proc/self/statm")


def held_bytes(device):
    gc.collect()
    resident = int(STATM.read_text().split()[1]) * mmap.PAGESIZE
    return resident, torch.cuda.memory_allocated() if device == "cuda" else 0


@pytest.mark.slow
@pytest.mark.skipif(not STATM.exists(), reason="reads Linux's count of resident pages")
@pytest.mark.entries(where=lambda entry: entry.thorough)
@pytest.mark.backends("numba", "cuda")
def test_memory_does_not_grow(entry, backend):
    inputs = entry.sample(backend.device)
    for _ in range(200):
        entry.run(inputs)
    host_before, device_before = held_bytes(backend.device)
    for _ in range(STEPS):
        entry.run(inputs)
    host, device = held_bytes(backend.device)
    # One leaked tensor a step would take at least 512 bytes of a GPU, and about 200 of the host.
    assert device - device_before < 64 * STEPS
    assert host - host_before < 128 * STEPS
