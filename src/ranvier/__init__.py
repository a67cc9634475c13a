"""Fused, differentiable PyTorch kernels for neural dynamics."""

from ranvier.runtime.backends import backend

__version__ = "0.1.0"
__all__ = ["backend"]
