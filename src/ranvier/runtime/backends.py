"""Which implementation runs a call."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any

import torch

NAMES = ("reference", "triton", "numba")


class _Settings:
    # Process-wide, because autograd replays checkpointed regions on threads of its own.
    forced: str | None = None
    compile_only = False


settings = _Settings()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Force "reference", "triton" or "numba" for the calls made inside, and for their backward passes.

    The choice holds for the whole process, as the flags of `torch.backends` do.
    """
    if name not in NAMES:
        raise ValueError(f"backend must be one of {NAMES}, got {name!r}")
    previous, settings.forced = settings.forced, name
    try:
        yield
    finally:
        settings.forced = previous


def choose(tensor: torch.Tensor) -> str:
    """Name the back end for a call whose leading argument is `tensor`."""
    forced = settings.forced
    if forced is None:
        return "triton" if tensor.is_cuda else "numba" if tensor.is_cpu else "reference"
    if forced == "numba" and not tensor.is_cpu:
        raise ValueError(f"backend 'numba' needs CPU tensors, got one on {tensor.device}")
    if forced == "triton" and not tensor.is_cuda and not _triton_takes_cpu_tensors():
        raise ValueError(f"backend 'triton' needs GPU tensors (or TRITON_INTERPRET=1), got one on {tensor.device}")
    return forced


def _triton_takes_cpu_tensors() -> bool:
    return settings.compile_only or os.environ.get("TRITON_INTERPRET") == "1"


@cache
def kernels(package: Any, name: str) -> ModuleType:
    """Import, on first use, a package's `gpu` module for "triton" or its `cpu` module for "numba"."""
    return importlib.import_module(f"{package}.{'gpu' if name == 'triton' else 'cpu'}")
