"""Ways to see what a call did, and awkward forms of its arguments."""

import contextlib
import sys

import torch

TRITON_LAUNCH = "ranvier.runtime.gpu.Launch.__call__"


@contextlib.contextmanager
def functions_run():
    """Collects the dotted names of the package's Python functions that run, those of a backward pass too."""
    names = set()

    def record(frame, event, _):
        module = frame.f_globals.get("__name__") or ""
        if event == "call" and module.startswith("ranvier.") and frame.f_code.co_name != "<module>":
            names.add(f"{module}.{frame.f_code.co_qualname}")

    previous = sys.getprofile()
    with torch.autograd.set_multithreading_enabled(False):
        sys.setprofile(record)
        try:
            yield names
        finally:
            sys.setprofile(previous)


def bytes_allocated(device, function):
    """The sum of the allocations that a call makes once it is warm."""
    function()
    if device == "cuda":
        before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
        function()
        return torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        function()
    return sum(max(event.nbytes(), 0) for event in profile.kineto_results.events() if event.name() == "[memory]")


def scattered(tensor):
    """The same values with the axes reversed in memory, gaps between the elements and an unaligned start."""
    order = list(reversed(range(tensor.ndim)))
    filler = float("nan") if tensor.is_floating_point() else 0
    storage = tensor.new_full([*reversed(tensor.shape), 2], filler)
    return storage[..., 1].permute(order).copy_(tensor)


def assert_same_bits(results, expected):
    for name, result in results.items():
        torch.testing.assert_close(result, expected[name], rtol=0, atol=0, equal_nan=True, msg=f"{name} changed")
