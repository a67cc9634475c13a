"""Refuses a network that cannot fit, before any of it is allocated."""

import os
import re
from pathlib import Path

import torch

from ranvier.errors import InputError


class TooLargeError(InputError, MemoryError):
    """A network needs more memory than its device has free."""


def require(size: float, device: torch.device) -> None:
    """Raise `TooLargeError` unless `size` bytes are free on `device`."""
    free = _free_bytes(device)
    if free is not None and size > free:
        raise TooLargeError(
            f"this network needs about {size / 1e9:,.1f} GB, and {device} has {free / 1e9:,.1f} GB free; "
            "lower its density or area"
        )


def _free_bytes(device: torch.device) -> int | None:
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    if device.type != "cpu" or not hasattr(os, "sysconf"):
        return None
    bounds = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    # Linux also says what other programs leave, and what a container may have.
    for path, pattern, unit in (
        (Path("/proc/meminfo"), r"MemAvailable:\s*(\d+)", 1024),
        (Path("/sys/fs/cgroup/memory.max"), r"\d+", 1),
    ):
        bounds += [int(found) * unit for found in re.findall(pattern, path.read_text() if path.exists() else "")]
    return min(bounds)
