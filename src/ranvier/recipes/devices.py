"""The device that a job runs on, and its place among the processes that torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist

from ranvier.errors import InputError


class World(NamedTuple):
    """This process's device, its rank, and the number of processes."""

    device: torch.device
    rank: int = 0
    size: int = 1


def pick_device(name: str | None = None) -> torch.device:
    """The device called `name`, or else this process's GPU if there is one, or else the CPU."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"cannot use device {name}: {str(error).splitlines()[0]}") from error
    return device


def describe(device: torch.device) -> str:
    """The device in words, such as "CPU, 8 threads"."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"CPU, {threads} thread{'s' * (threads > 1)}" if device.type == "cpu" else str(device)


def synchronize(device: torch.device) -> None:
    """Wait for the work queued on `device`."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@contextmanager
def joined_world(device_name: str | None = None) -> Iterator[World]:
    """Join the process group if torchrun started several processes, and leave it afterwards."""
    device = pick_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    joining = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    if joining:
        dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        grouped = dist.is_available() and dist.is_initialized()
        yield World(device, dist.get_rank(), dist.get_world_size()) if grouped else World(device)
    finally:
        if joining:
            dist.destroy_process_group()
