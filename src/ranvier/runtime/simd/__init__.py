"""Explicit SIMD for Numba kernels.

Numba's own vectoriser gives up on `exp`, on half precision and on loops over many arrays. Kernels here name their
vectors instead: `primitives` is what they see as `xp`, `values` emits the LLVM instructions, and `bridge` teaches
Numba the types.
"""
