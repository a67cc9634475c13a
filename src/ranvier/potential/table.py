"""A table of cubics that stands in for a mixture where many elements share it, written once for both back ends.

The cells are even across the means and widen beyond them. Each is checked against the direct sum at its middle; one
that fails holds NaN, and the elements that fall in it are summed directly.
"""

from ranvier.potential.mixture import HIGHEST, LOWEST, NARROWEST, WIDEST, derivatives, fetch, summarise
from ranvier.runtime.maths import staged, xp

#: Numbers in a cell: the cubic of the activation, the left edge and the potential there, and padding.
CELL = 8
CORE = 0.875  # the share of the cells that are even
MARGIN = 3.0  # how many widths beyond the means they reach
TOLERANCE = 3e-6


@staged
def extent(mixture):
    """The middle of the even cells, and half their span."""
    lowest, highest = fetch(mixture, LOWEST), fetch(mixture, HIGHEST)
    width = xp.sqrt(fetch(mixture, NARROWEST) * fetch(mixture, WIDEST))
    return 0.5 * (lowest + highest), 0.5 * (highest - lowest) + MARGIN * width


@staged
def cell_of(x, middle, reach, cells):
    """The index of the cell that holds `x`, plus a fraction. It is within the table whatever `x` is."""
    away = xp.abs(x - middle) * (1.0 / reach)
    beyond = 1.0 - (1.0 - CORE) * (1.0 - CORE) / (1.0 - 2.0 * CORE + CORE * away)
    place = xp.where(away <= 1.0, CORE * away, beyond)
    place = 0.5 * cells * (1.0 + xp.where(x < middle, -place, place))
    return xp.where((place > 0.0) & (place < cells), place, 0.0)


@staged
def edge_of(cell, middle, reach, cells):
    """The inverse of `cell_of`. The outermost edges are infinite, so their cells fail."""
    place = (2.0 * cell - cells) / cells
    out = xp.abs(place)
    away = xp.where(out <= CORE, out, (1.0 - CORE) * (1.0 - CORE) / (1.0 - out) + (2.0 * CORE - 1.0)) / CORE
    return middle + xp.where(place < 0.0, -away, away) * reach


@staged
def interpolate(x, cubic, edge, base):
    """The potential and the activation from a cell."""
    c0, c1, c2, c3 = cubic
    step = x - edge
    potential = base + step * (c0 + step * (0.5 * c1 + step * ((1.0 / 3.0) * c2 + step * (0.25 * c3))))
    return potential, c0 + step * (c1 + step * (c2 + step * c3))


def fit(cell, cells, mixture, count):
    """The cubic, the left edge and the potential there, for each of these cells."""
    middle, reach = extent(mixture)
    bounded = (cell > 0.5) & (cell < cells - 1.5)
    cell = xp.where(bounded, cell, 1.0)
    left, right = edge_of(cell, middle, reach, cells), edge_of(cell + 1.0, middle, reach, cells)
    span, probe = right - left, 0.5 * (left + right)
    narrowest = fetch(mixture, NARROWEST)
    rate = 0.0 * left + 1.0 / narrowest
    # Three different starts, because Triton does not carry a variable whose first step leaves it the same tensor.
    at_left, at_right, at_probe = (left, left, left), (right, right, right), (probe, probe, probe)
    for point in range(3):
        x = xp.where(point == 0, left, xp.where(point == 1, right, probe))
        at_left, at_right = at_right, at_probe
        at_probe = derivatives(x, summarise(x, rate, mixture, count))
    base, c0, c1 = at_left
    chord = (at_right[1] - c0) / span
    c2, c3 = (3.0 * chord - 2.0 * c1 - at_right[2]) / span, (c1 + at_right[2] - 2.0 * chord) / (span * span)

    potential, activation = interpolate(probe, (c0, c1, c2, c3), left, base)
    curvature = c1 + (probe - left) * (2.0 * c2 + 3.0 * (probe - left) * c3)
    allowed = TOLERANCE * (xp.abs(at_probe[1]) + 1.0 / fetch(mixture, WIDEST))
    fits = bounded & (xp.abs(activation - at_probe[1]) <= allowed)
    # An error that is odd about the middle shows only in the slope, and peaks below a seventh of this.
    fits &= xp.abs(curvature - at_probe[2]) * span <= 7.0 * allowed
    fits &= xp.abs(potential - at_probe[0]) <= TOLERANCE * (1.0 + xp.abs(at_probe[0]))
    # No component may be narrow enough to hide between the points.
    clearance = xp.maximum(fetch(mixture, LOWEST) - right, left - fetch(mixture, HIGHEST))
    fits &= 2.0 * span <= xp.maximum(clearance, narrowest)
    poison = 0.0 / xp.where(fits, 1.0, 0.0)
    return (c0 + poison, c1, c2, c3), left, base
