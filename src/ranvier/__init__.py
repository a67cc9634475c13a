"""Fused, differentiable PyTorch kernels for neural dynamics."""

import importlib
from typing import TYPE_CHECKING, Any

from ranvier.runtime.backends import backend

if TYPE_CHECKING:
    from ranvier.integrations import accelerate, restore

__version__ = "0.1.0"
__all__ = ["accelerate", "backend", "restore"]

_SUBPACKAGES = ("attention", "cortex", "integrations", "potential", "scan", "spiking")


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that using one family does not cost importing five.
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in ("accelerate", "restore"):
        return getattr(importlib.import_module(f"{__name__}.integrations"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
