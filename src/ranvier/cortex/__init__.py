"""Cortical sheets: networks that settle through lateral connections and learn maps, such as GCAL and LISSOM."""

from ranvier.cortex.engine.timeline import Event
from ranvier.cortex.geometry import Grid
from ranvier.cortex.maps import (
    MapFigures,
    OrientationMap,
    Pinwheels,
    analyse,
    fourier_amplitude,
    middle,
    orientation_map,
    pinwheels,
    stability,
)
from ranvier.cortex.masks import CircularMask, Mask, NeighbourhoodMask
from ranvier.cortex.memory import TooLargeError
from ranvier.cortex.network import Network
from ranvier.cortex.outputs import Elementwise, Homeostatic, Ramp, Rectify
from ranvier.cortex.patterns import Blobs, Gratings, NoisyDisks, Pictures, gratings, positions, render
from ranvier.cortex.presets import gcal, lissom
from ranvier.cortex.projections import Group, Projection, SharedProjection, gaussian_kernel
from ranvier.cortex.sheets import InputSheet, SettlingSheet, Sheet
from ranvier.cortex.weights import Cloud, Gaussian, hebbian, uniform

__all__ = [
    "Blobs",
    "CircularMask",
    "Cloud",
    "Elementwise",
    "Event",
    "Gaussian",
    "Gratings",
    "Grid",
    "Group",
    "Homeostatic",
    "InputSheet",
    "MapFigures",
    "Mask",
    "NeighbourhoodMask",
    "Network",
    "NoisyDisks",
    "OrientationMap",
    "Pictures",
    "Pinwheels",
    "Projection",
    "Ramp",
    "Rectify",
    "SettlingSheet",
    "SharedProjection",
    "Sheet",
    "TooLargeError",
    "analyse",
    "fourier_amplitude",
    "gaussian_kernel",
    "gcal",
    "gratings",
    "hebbian",
    "lissom",
    "middle",
    "orientation_map",
    "pinwheels",
    "positions",
    "render",
    "stability",
    "uniform",
]
