"""Error measures, tolerances and golden files, for every family's tests."""

import json
from pathlib import Path

import numpy as np
import torch

# The RMS error allowed, as a share of the expected values' RMS. The 16-bit figures are two units in the last place.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
# The worst element's error, as a share of the largest expected value, may be this many tolerances.
WORST_CASE_FACTOR = 4


def widen(tensor):
    """A tensor as real float64 on the CPU, out of any graph."""
    tensor = tensor.detach().cpu()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


def relative_error(actual, expected):
    """The RMS error over the RMS of `expected`, or the plain error where that is zero."""
    actual, expected = widen(actual), widen(expected)
    return ((actual - expected).norm() / (expected.norm().item() or 1.0)).item()


def worst_error(actual, expected):
    """The largest error over the largest expected magnitude, or the plain error where that is zero."""
    actual, expected = widen(actual), widen(expected)
    return ((actual - expected).abs().max() / (expected.abs().max().item() or 1.0)).item()


def assert_close(actual, expected, tolerance=None, name="result"):
    """Bounds the RMS and the worst error, and wants NaNs and infinities in the same places.

    `tolerance` is a number or a dtype, by default that of `actual`. Integers must be equal.
    """
    assert actual.shape == expected.shape, f"{name} has shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
    if tolerance is None:
        tolerance = actual.dtype
    if isinstance(tolerance, torch.dtype):
        tolerance = TOLERANCE.get(tolerance.to_real(), 0.0)
    actual, expected = widen(actual), widen(expected)
    finite = expected.isfinite()
    same_elsewhere = torch.allclose(actual[~finite], expected[~finite], equal_nan=True)
    assert same_elsewhere, f"{name} lacks an expected NaN or infinity"
    if finite.any():
        rms, worst = relative_error(actual[finite], expected[finite]), worst_error(actual[finite], expected[finite])
        message = f"{name}: RMS error {rms:.2e}, worst {worst:.2e}, tolerance {tolerance:.1e}"
        assert rms <= tolerance and worst <= WORST_CASE_FACTOR * tolerance, message


def cast(tensor, dtype=None, device=None):
    """Moves a tensor. Only floating tensors take `dtype`; complex ones take the nearest complex type."""
    if dtype is not None and tensor.is_complex():
        return tensor.to(device, torch.complex128 if dtype == torch.float64 else torch.complex64)
    return tensor.to(device, dtype if tensor.is_floating_point() else None)


def golden_names(family, pattern="*"):
    """The names of the files in tests/<family>/golden."""
    return sorted(path.stem for path in (Path(__file__).parent / family / "golden").glob(f"{pattern}.npz"))


def load_golden(family, name, dtype=None, device=None):
    """The arrays of tests/<family>/golden/<name>.npz as tensors, with `meta` parsed from JSON."""

    def convert(key, array):
        if array.dtype.kind in "US":
            return json.loads(array.item()) if key == "meta" else array.tolist()
        return cast(torch.from_numpy(array), dtype, device)

    with np.load(Path(__file__).parent / family / "golden" / f"{name}.npz", allow_pickle=False) as arrays:
        return {key: convert(key, array) for key, array in arrays.items()}
