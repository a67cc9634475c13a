"""Measures a sheet's orientation map, and describes it: pinwheels, hypercolumns, stability."""

import math
import warnings
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ranvier.cortex.network import Network
from ranvier.cortex.part import check_count, check_number, check_positive
from ranvier.cortex.patterns import gratings, positions
from ranvier.runtime import checks, extras

Map = Tensor | np.ndarray


class OrientationMap(NamedTuple):
    """Each unit's preferred orientation, in radians from 0 to pi, and how selective it is, from 0 to 1."""

    preference: Tensor
    selectivity: Tensor


class Pinwheels(NamedTuple):
    """The row and column of each pinwheel, which lies between four units, and its sign, +1 or -1."""

    rows: Tensor
    cols: Tensor
    signs: Tensor


class MapFigures(NamedTuple):
    """What `analyse` finds.

    Attributes:
        pinwheels: How many there are.
        cycles: Hypercolumns along the map's side: the peak of `spectrum`.
        hypercolumn: Their spacing, in units.
        pinwheel_density: Pinwheels to a hypercolumn's area; near pi in animals.
        quality: 1 where the density is pi, and falling towards 0 on either side.
        spectrum: The mean Fourier amplitude at each whole number of cycles.
    """

    pinwheels: int
    cycles: float
    hypercolumn: float
    pinwheel_density: float
    quality: float
    spectrum: NDArray[np.float64]


def orientation_map(
    network: Network,
    sheet: str | None = None,
    *,
    afferent: bool = False,
    orientations: int = 4,
    phases: int = 18,
    frequency: float = 2.4,
    scale: float = 1.0,
) -> OrientationMap:
    """Show gratings, all in one batch, and take the vector mean of each unit's best response at each orientation.

    The network is left unchanged. `sheet` and `afferent` are as for `Network.respond`; GCAL's paper uses the afferent
    response. `scale` is the gratings' peak.
    """
    check_count("orientations", orientations, 2)
    check_count("phases", phases, 1)
    check_positive("frequency", frequency)
    check_number("scale", scale)
    angles, shifts = np.arange(orientations) * math.pi / orientations, np.arange(phases) * 2 * math.pi / phases
    images = {
        name: gratings(*positions(retina), angles[:, None], shifts, frequency, scale)
        for name, retina in network.inputs.items()
    }
    best = network.respond(images, sheet, afferent=afferent).amax(1).clamp(min=0)
    cos, sin = ((best * best.new_tensor(part(2 * angles))[:, None, None]).sum(0) for part in (np.cos, np.sin))
    total = best.sum(0)
    return OrientationMap(
        torch.atan2(sin, cos) / 2 % math.pi, torch.where(total == 0, 0, torch.hypot(cos, sin) / total)
    )


def _turns(name: str, preference: Map) -> NDArray[np.float64]:
    """A map of orientations in radians as shares of a half turn."""
    tensor = torch.from_numpy(preference.copy()) if isinstance(preference, np.ndarray) else preference
    checks.tensor(name, tensor, ndim=2)
    if not tensor.numel() or not tensor.isfinite().all():
        raise ValueError(f"{name} must be finite and not empty")
    return tensor.detach().cpu().double().numpy() / math.pi


def pinwheels(preference: Map) -> Pinwheels:
    """The points round which the preferred orientation makes a half turn."""
    turns = _turns("preference", preference)
    corners = [turns[:-1, :-1], turns[1:, :-1], turns[1:, 1:], turns[:-1, 1:]]
    steps = np.roll(corners, -1, axis=0) - corners
    winding = np.rint((steps - np.rint(steps)).sum(0)).astype(np.int64)
    rows, cols = np.nonzero(winding)
    return Pinwheels(*map(torch.from_numpy, (rows + 0.5, cols + 0.5, winding[rows, cols])))


def fourier_amplitude(preference: Map, *, cyclic: bool = False) -> NDArray[np.float64]:
    """The map's Fourier amplitude from 0 to 1, with frequency 0 in the middle.

    The paper transforms the preference itself, so its result depends on where orientation 0 lies. With `cyclic`,
    `exp(2i * preference)` is transformed instead, and does not.
    """
    turns = _turns("preference", preference)
    values = np.exp(2j * math.pi * turns) if cyclic else turns - 0.5
    amplitude = np.abs(np.fft.fftshift(np.fft.fft2(values - values.mean() if cyclic else values)))
    return (amplitude - amplitude.min()) / (np.ptp(amplitude) or 1.0)


def analyse(preference: Map, *, cyclic: bool = False) -> MapFigures:
    """Count a map's pinwheels and fit the size of its hypercolumns, by the method of GCAL's paper. It needs SciPy.

    The figures are those of the largest square with an odd side in the middle of the map. `cyclic` is as for
    `fourier_amplitude`.
    """
    square = middle(preference)
    side = len(square)
    if side < 3:
        raise ValueError(f"preference must be at least 3 units a side, got shape {tuple(preference.shape)}")
    offsets = np.arange(side) - side // 2
    rings = np.minimum(np.hypot(offsets[:, None], offsets).astype(np.int64), side // 2).ravel()
    spectrum = np.bincount(rings, fourier_amplitude(square, cyclic=cyclic).ravel()) / np.bincount(rings)
    cycles, count = _peak(spectrum), len(pinwheels(square).signs)
    ratio = count / cycles**2 / math.pi
    quality = ratio**0.8 * math.exp(-0.8 * (ratio - 1))
    return MapFigures(count, cycles, side / max(cycles, 1.0), count / cycles**2, quality, spectrum)


def middle(values: Map, side: int | None = None) -> Map:
    """The middle square of a map, with the largest odd side that is no more than `side`."""
    if not isinstance(values, Tensor | np.ndarray) or values.ndim != 2:
        raise ValueError("a map must be a tensor or an array with 2 axes")
    side = min(*values.shape, side or max(values.shape))
    side -= 1 - side % 2
    top, left = ((length - side) // 2 for length in values.shape)
    return values[top : top + side, left : left + side]


def _peak(spectrum: NDArray[np.float64]) -> float:
    """The centre of a Gaussian fitted on top of a parabola, or else the highest ring."""
    extras.require("recipes", "scipy")
    from scipy.optimize import curve_fit

    def curve(k: NDArray[np.float64], height: float, centre: float, width: float, *parabola: float) -> object:
        return height * np.exp(-((k - centre) ** 2) / (2 * width**2)) + np.polyval(parabola[::-1], k)

    highest = 1.0 + float(spectrum[1:].argmax())
    # The paper starts from 3.8 cycles, which is lost on a map with many more.
    guess = (0.35, 3.8 if highest <= 6 else highest, 1.3, 0.15, -0.003, 0.0)
    if len(spectrum) <= len(guess):
        return highest
    try:
        with warnings.catch_warnings(action="ignore"):
            height, centre, *_ = curve_fit(curve, np.arange(len(spectrum), dtype=np.float64), spectrum, guess)[0]
    except RuntimeError:
        return highest
    return float(centre) if height > 0 and 0 < centre < len(spectrum) else highest


def stability(preference: Map, final: Map) -> float:
    """How alike two maps are: 1 if equal, 0 if unrelated, -1 if at right angles everywhere."""
    first, second = _turns("preference", preference), _turns("final", final)
    if first.shape != second.shape:
        raise ValueError(f"final must have the shape of preference, {first.shape}, got {second.shape}")
    difference = first - second
    return float(1 - 4 * np.abs(difference - np.rint(difference)).mean())
