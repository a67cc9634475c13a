"""Clocks, memory gauges and the machine's ceilings. Times are in ms."""

import contextlib
import ctypes
import fcntl
import functools
import os
import platform
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

Work = Callable[[], Any]
SLOW_MS = 3.0  # do_bench makes at least eight calls, too many for slow work on a shared card


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """Keeps every other process that takes this lock from timing at the same moment."""
    path = os.environ.get("RANVIER_BENCH_LOCK", Path(tempfile.gettempdir(), f"ranvier-bench-{os.getuid()}.lock"))
    with open(path, "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def on_one_core(device: str) -> Iterator[None]:
    """Keeps a GPU's host threads on one core (Linux only).

    A backward pass hands over to autograd's thread and back. Waking an idle core for that can cost a virtual
    machine several times the call itself, and by an amount that changes from run to run.
    """
    if device != "cuda" or not hasattr(os, "sched_setaffinity"):
        yield
        return

    def confine(cores: set[int]) -> None:
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)

    allowed = os.sched_getaffinity(0)
    confine({max(allowed)})
    try:
        yield
    finally:
        confine(allowed)


def wall_time(work: Work, device: str, repeats: int = 1) -> float:
    """The mean time of calls made in a row, from an idle device to an idle device."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize()
    return (time.perf_counter() - start) * 1e3 / repeats


def median_time(work: Work, device: str, effort: float = 1.0) -> float:
    """The median time of warm work; on a GPU by `do_bench`, which clears the L2 cache before each call."""
    first = wall_time(work, device)
    if device == "cuda":
        first = min(first, wall_time(work, device))
        if first < SLOW_MS:
            from triton.testing import do_bench

            return do_bench(work, warmup=5 * effort, rep=max(15, 5 * first) * effort, return_mode="median")
    count = min(1000, max(2 if first < 1000 else 0, int((10 if device == "cuda" else 200) * effort / first)))
    return statistics.median([first, *(wall_time(work, device) for _ in range(count))])


def replay_time(replay: Work, effort: float = 1.0) -> float:
    """The least time of a graph's replay, which other users of the card can only lengthen."""
    from triton.testing import do_bench

    first = min(wall_time(replay, "cuda") for _ in range(2))
    return first if first > 3 * SLOW_MS else do_bench(replay, warmup=0, rep=10 * effort, return_mode="min")


def captured(work: Work) -> Work | None:
    """Warm work as the replay of a CUDA graph, or None if it cannot be captured."""
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream()
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(stream):
            # Work that waits for the device is found out here, as a failed capture can leave PyTorch unusable.
            torch.cuda.set_sync_debug_mode("error")
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        with torch.cuda.graph(graph, stream=stream):
            work()
    except RuntimeError:
        torch.cuda.set_stream(torch.cuda.default_stream())
        return None
    return graph.replay


_capture_stream = functools.cache(torch.cuda.Stream)


def peak_memory(work: Work, device: str) -> int | None:
    """The most bytes held during warm work beyond those held before it; on a CPU, resident bytes (Linux only)."""
    if device == "cuda":
        time.sleep(0.005)  # autograd's thread lets go of the last pass's tensors a moment after it returns
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    try:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except (OSError, AttributeError):
        return None
    before = _resident_peak()
    work()
    return max(0, _resident_peak() - before)


def _resident_peak() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


@functools.cache
def copy_rate(device: str) -> float:
    """Bytes read and written per ms by a copy too large for the caches."""
    source = torch.ones(2**27 if device == "cuda" else 2**25, device=device)
    return 2 * source.nbytes / _best_time(functools.partial(source.clone().copy_, source), device)


@functools.cache
def product_rate(device: str, dtype: torch.dtype) -> float:
    """Floating-point operations per ms in a large matrix product."""
    size = 4096 if device == "cuda" else 768
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    return 2 * size**3 / _best_time(lambda: matrix @ matrix, device)


def _best_time(work: Work, device: str) -> float:
    work()
    with exclusive():
        return replay_time(work) if device == "cuda" else min(median_time(work, device, 0.3) for _ in range(3))


@functools.cache
def machine(device: str) -> dict[str, Any]:
    """The hardware and versions behind a row."""
    if device == "cuda":
        name = torch.cuda.get_device_name()
    else:
        info = Path("/proc/cpuinfo")
        models = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
        threads = torch.get_num_threads()
        name = f"{models[0] if models else platform.machine()}, {threads} thread{'s' * (threads > 1)}"
    versions = {"python": platform.python_version()}
    for package in ("torch", "triton", "numba"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {"name": name, "device": device, "versions": versions}
