"""The picture of a grown map: preferences with pinwheels, the spectrum, and sample fields."""

import math
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Rectangle
from torch import Tensor

from ranvier import cortex

_SAMPLES = 7


def draw(network: cortex.Network, measured: cortex.OrientationMap, side: int, title: str) -> Figure:
    """`side` is that of the middle square that is analysed."""
    figure = Figure(figsize=(13.5, 6.6), layout="constrained")
    axes = figure.subplot_mosaic(
        [["map", "fourier", "spectrum"], ["map", "afferent", "lateral"]], width_ratios=(2.1, 1, 1)
    )
    preference = measured.preference.cpu()
    square = cortex.middle(preference, side)
    figures = cortex.analyse(square)
    _draw_map(axes["map"], preference, square)
    axes["map"].set_title(f"{title}: {figures.pinwheels} pinwheels, density {figures.pinwheel_density:.2f}")

    half, shown = len(square) / 2, min(len(square) / 2, 4 * figures.cycles)
    axes["fourier"].imshow(cortex.fourier_amplitude(square), cmap="gray", extent=(-half, half, -half, half))
    axes["fourier"].add_patch(Circle((0, 0), figures.cycles, fill=False, color="tab:orange", linewidth=0.8))
    axes["fourier"].set(xlim=(-shown, shown), ylim=(-shown, shown), title="Fourier amplitude")
    axes["spectrum"].plot(figures.spectrum, marker=".")
    axes["spectrum"].axvline(figures.cycles, color="tab:orange", linewidth=0.8)
    axes["spectrum"].set(xlim=(0, shown), xlabel="cycles across the map", title=f"Peak at {figures.cycles:.2f}")

    rows, cols = (np.linspace(0, length - 1, _SAMPLES + 2)[1:-1].round().astype(int) for length in preference.shape)
    on, off, inhibitory = (network.projections[name].fields(rows, cols).cpu() for name in ("on", "off", "inhibitory"))
    axes["afferent"].imshow(_montage(on - off), cmap="RdBu_r", vmin=-1, vmax=1)
    axes["lateral"].imshow(_montage(inhibitory).sqrt(), cmap="gray_r", vmin=0, vmax=1)
    axes["afferent"].set_title("Afferent fields, On minus Off")
    axes["lateral"].set_title("Inhibitory fields")
    for name in ("map", "fourier", "afferent", "lateral"):
        axes[name].set(xticks=[], yticks=[])
    return figure


def _draw_map(axes: Any, preference: Tensor, square: Any) -> None:
    image = axes.imshow(preference * (180 / math.pi), cmap="hsv", vmin=0, vmax=180, interpolation="nearest")
    axes.figure.colorbar(image, ticks=range(0, 181, 45), label="preferred orientation, degrees", shrink=0.7, pad=0.01)
    top, left = ((length - len(square)) // 2 for length in preference.shape)
    if top > 0:
        axes.add_patch(Rectangle((left - 0.5, top - 0.5), len(square), len(square), fill=False, color="black"))
    rows, cols, signs = cortex.pinwheels(square)
    faces = ["white" if sign > 0 else "black" for sign in signs]
    axes.scatter(cols + left, rows + top, c=faces, s=22, edgecolors="black", linewidths=0.6)


def _montage(fields: Tensor) -> Tensor:
    """Fields (rows, cols, side, side) next to each other, each scaled by its own largest weight."""
    scaled = (fields / fields.abs().amax((2, 3), keepdim=True)).nan_to_num()
    return torch.nn.functional.pad(scaled, (0, 1, 0, 1)).transpose(1, 2).flatten(2).flatten(0, 1)
