"""What the families share. Only `gpu` and `offline` import Triton, and only `cpu` and `simd` import Numba."""
