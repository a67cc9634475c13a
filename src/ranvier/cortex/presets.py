"""Published models of how orientation maps grow, built from the public parts."""

import functools
from typing import Any

from ranvier.cortex.network import Network
from ranvier.cortex.outputs import Homeostatic, Ramp, Rectify
from ranvier.cortex.part import check_number, check_positive
from ranvier.cortex.patterns import Blobs
from ranvier.cortex.projections import BaseProjection, Group, Projection, SharedProjection, gaussian_kernel
from ranvier.cortex.sheets import BaseSheet, InputSheet, SettlingSheet, Sheet
from ranvier.cortex.weights import Cloud, Gaussian

_AFFERENT_RADIUS = 0.27083
_INHIBITORY_RADIUS = 0.22917
_CHANNELS = {"on": 1, "off": -1}


def _retina_to_lgn(retina: BaseSheet, strength: float) -> dict[str, BaseProjection]:
    """Centre-surround fields, and their negatives."""
    reach, density = retina.grid.topographica_reach(0.375), retina.grid.density
    kernel = gaussian_kernel(0.07385, reach, density) - gaussian_kernel(0.2954, reach, density)
    return {
        f"retina_{name}": SharedProjection("retina", f"lgn_{name}", kernel=sign * kernel, strength=strength)
        for name, sign in _CHANNELS.items()
    }


def _lgn_to_v1(lgn: BaseSheet, **options: Any) -> dict[str, BaseProjection]:
    reach, weights = lgn.grid.topographica_reach(_AFFERENT_RADIUS), Cloud(2 * _AFFERENT_RADIUS)
    return {
        name: Projection(f"lgn_{name}", "v1", reach=reach, weights=weights, joint="Afferent", **options)
        for name in _CHANNELS
    }


def _lateral(v1: BaseSheet, radius: float, **options: Any) -> Projection:
    return Projection("v1", "v1", reach=v1.grid.topographica_reach(radius), **options)


def _blobs(area: float, contrast: float, periodic: bool, separation: float = 0.0) -> Blobs:
    check_number("contrast", contrast, 0)
    extent, wrap = (area / 2, area) if periodic else (area / 2 + 0.25, None)
    return Blobs(max(1, int(2 * area**2)), extent, scale=contrast / 100, separation=separation, wrap=wrap)


def gcal(
    density: float = 48,
    area: float = 1.0,
    lgn_density: float = 24,
    retina_density: float = 24,
    initial_threshold: float = 0.2,
    excitatory_rate: float = 0.0,
    inhibitory_rate: float = 0.3,
    *,
    afferent_rate: float = 0.1,
    gain_control: bool = True,
    homeostasis: bool = True,
    contrast: float = 100,
    tsettle: int = 16,
    periodic: bool = False,
    **options: Any,
) -> Network:
    """GCAL, from Stevens, Law, Antolik and Bednar, J. Neurosci. 33:15747 (2013).

    Its sheets are "retina", "lgn_on", "lgn_off" and "v1". V1's projections are "on", "off", "excitatory" and
    "inhibitory". Below a density of about 20 the lateral fields are too coarse, and activity runs away.

    Args:
        density: V1's units to a unit of length.
        area: The length of V1's side.
        gain_control: False gives the paper's AL model, or with `homeostasis=False` its L model.
        homeostasis: False gives its GCL model.
        contrast: The peak of the training blobs, in per cent.
        periodic: Make every sheet a torus of side `area`.
        options: `seed`, `device`, `dtype` and the rest of `Network`'s.
    """
    check_positive("area", area)
    retina = InputSheet(area / 2 + 1.125 * (not periodic), retina_density, periodic=periodic)
    sheets: dict[str, BaseSheet] = {"retina": retina}
    projections = _retina_to_lgn(retina, 13.98)
    timing: dict[str, Any] = {"tsettle": 2, "strict_tsettle": 1} if gain_control else {"tsettle": 0}
    for name in _CHANNELS:
        lgn = SettlingSheet(
            area / 2 + 0.75 * (not periodic), lgn_density, output=Rectify(), periodic=periodic, **timing
        )
        sheets[f"lgn_{name}"] = lgn
        if gain_control:
            kernel = gaussian_kernel(0.25, lgn.grid.topographica_reach(0.25), lgn.grid.density)
            projections[f"gain_{name}"] = SharedProjection(
                f"lgn_{name}", f"lgn_{name}", kernel=kernel, strength=0.6, group=Group(0.6, "divide", 0.11)
            )
    threshold = Homeostatic(initial_threshold, rate=0.01 if homeostasis else 0.0)
    sheets["v1"] = v1 = SettlingSheet(area / 2, density, tsettle=tsettle, output=threshold, periodic=periodic)
    projections |= _lgn_to_v1(lgn, strength=1.5, rate=afferent_rate, delay=0.05 if gain_control else 0.1)
    projections["excitatory"] = _lateral(v1, 0.104, weights=Gaussian(0.05), strength=1.7, rate=excitatory_rate)
    projections["inhibitory"] = _lateral(
        v1, _INHIBITORY_RADIUS, weights=Cloud(0.15), strength=-1.4, rate=inhibitory_rate
    )
    return Network(sheets, projections, **{"pattern": _blobs(area, contrast, periodic), **options})


_LISSOM_LOW, _LISSOM_HIGH = 0.083, 0.633
# After each iteration: excitatory radius and rate a connection, rises of the ramp's ends, afferent rate, tsettle.
_LISSOM_SCHEDULE = {
    100: (0.0625, 0.12168, 0.01, 0.01, 0.4795, 9),
    250: (0.04375, 0.06084, 0.02, 0.02, 0.3425, 9),
    500: (0.035, 0.06084, 0.05, 0.03, 0.3425, 9),
    1000: (0.028, 0.06084, 0.08, 0.05, 0.274, 10),
    1500: (0.0224, 0.06084, 0.10, 0.08, 0.274, 10),
    2000: (0.01344, 0.06084, 0.10, 0.11, 0.2055, 10),
    2500: (0.00806, 0.06084, 0.11, 0.14, 0.2055, 11),
    3250: (0.00484, 0.06084, 0.12, 0.17, 0.2055, 12),
    4000: (0.0029, 0.06084, 0.13, 0.20, 0.2055, 13),
    10000: (0.00174, 0.06084, 0.14, 0.23, 0.10275, 13),
}


def _mature(stage: tuple[float, float, float, float, float, int], network: Network) -> None:
    radius, excitatory_rate, low, high, afferent_rate, tsettle = stage
    v1, excitatory = network.sheets["v1"], network.projections["excitatory"]
    excitatory.shrink(reach=min(excitatory.reach, v1.grid.topographica_reach(radius)))
    excitatory.rate = excitatory_rate * excitatory.connections
    v1.outputs[0].low, v1.outputs[0].high, v1.tsettle = _LISSOM_LOW + low, _LISSOM_HIGH + high, tsettle
    for name in _CHANNELS:
        network.projections[name].rate = afferent_rate


def lissom(
    density: float = 48,
    area: float = 1.0,
    lgn_density: float = 24,
    retina_density: float = 24,
    *,
    contrast: float = 100,
    periodic: bool = False,
    **options: Any,
) -> Network:
    """LISSOM's orientation model with On and Off channels, and its schedule of 10,000 iterations.

    The schedule shrinks the excitatory fields, raises the ramp, slows learning and lengthens settling; it runs
    sooner in proportion where a larger area has more than two blobs an image. Names and arguments are as for `gcal`.
    """
    check_positive("area", area)
    retina = InputSheet(area / 2 + 0.625 * (not periodic), retina_density, periodic=periodic)
    sheets: dict[str, BaseSheet] = {"retina": retina}
    for name in _CHANNELS:
        sheets[f"lgn_{name}"] = Sheet(area / 2 + 0.25 * (not periodic), lgn_density, output=Ramp(), periodic=periodic)
    ramp = Ramp(_LISSOM_LOW, _LISSOM_HIGH)
    sheets["v1"] = v1 = SettlingSheet(area / 2, density, tsettle=9, output=ramp, periodic=periodic)
    projections = _retina_to_lgn(retina, 2.33) | _lgn_to_v1(sheets["lgn_on"], rate=0.4795)
    projections["excitatory"] = _lateral(v1, 0.10417, weights=Cloud(0.20834), strength=0.9, rate=2.55528)
    projections["inhibitory"] = _lateral(v1, _INHIBITORY_RADIUS, weights=Cloud(0.45834), strength=-0.9, rate=1.80873)
    blobs = _blobs(area, contrast, periodic, separation=2.2 * _AFFERENT_RADIUS)
    schedule = {
        max(1, round(iteration * 2 / blobs.number)): functools.partial(_mature, stage)
        for iteration, stage in _LISSOM_SCHEDULE.items()
    }
    return Network(sheets, projections, **{"pattern": blobs, "schedule": schedule, **options})
