"""The sums over a mixture's components, written once for Triton and Numba.

Every component is compared with a reference near the ones that matter at `x`: a `centre`, a `level` and a `rate`. So
nothing overflows or cancels, however far out `x` lies and whichever weights are zero.

Most elements need no search for it. With one width the nearest point among the means serves; with several, a `flat`
reference of rate 0.

A rate is 1 / width. A level is log2(weight), plus log2(rate) where each component has its own. A packed mixture is
`HEADER` slots, then each component's mean, level and, unless `SHARED`, rate.
"""

import math
from typing import Any

import torch

from ranvier.runtime.maths import staged, xp

# The range of the means that have weight, the range of the widths, and the highest level.
LOWEST, HIGHEST, NARROWEST, WIDEST, TOP_LEVEL, HEADER = range(6)

LOG_2 = math.log(2)
HALF_LOG2_E = 0.5 / LOG_2
HALF_LOG_2_PI = 0.5 * math.log(2 * math.pi)
FAINTEST_TOTAL = 2.0**-60
FARTHEST = 4.0  # how many widths the posterior may lie from the reference before its raw moments lose digits
#: Sums for the weights' gradient are kept this much smaller, so that terms at the edge of the range still add up.
SHRINK = 2.0**-40

# Set for each kernel variant.
SHARED = True  # whether all components have one width
LARGEST_EXPONENT = 127.0
HUGE = 1e37
FOR_WEIGHTS = FOR_MEANS = FOR_WIDTHS = False


def constants(shared: bool, dtype: torch.dtype, wanted: tuple[bool, ...] = ()) -> dict[str, Any]:
    """The settings above for one variant. `wanted` names the gradients that each component gets."""
    limits = (1023.0, 1e300) if dtype == torch.float64 else (127.0, 1e37)
    names = ("SHARED", "LARGEST_EXPONENT", "HUGE", "FOR_WEIGHTS", "FOR_MEANS", "FOR_WIDTHS")
    return dict(zip(names, (shared, *limits, *wanted), strict=False))


def fetch(mixture, slot):
    """Read one slot of a packed mixture. Each back end brings its own, as it does the next two."""
    raise NotImplementedError


def anywhere(mask):
    raise NotImplementedError


def deposit(sink, slot, terms):
    """Add the elements' terms to one slot of the parameters' gradients."""
    raise NotImplementedError


@staged
def power_of_two(exponent):
    """For exponents up to `LARGEST_EXPONENT`. The CPU has a quicker one for float32."""
    return xp.exp2(exponent)


@staged
def rate_of(width):
    """1 / width, or NaN unless the width is positive."""
    return xp.where(width > 0.0, 1.0, 0.0) / xp.where(width > 0.0, width, 0.0)


@staged
def component(mixture, k):
    if SHARED:
        mean, level = fetch(mixture, HEADER + 2 * k), fetch(mixture, HEADER + 2 * k + 1)
        rate = level  # unused
    else:
        mean, level = fetch(mixture, HEADER + 3 * k), fetch(mixture, HEADER + 3 * k + 1)
        rate = fetch(mixture, HEADER + 3 * k + 2)
    return mean, level, rate


@staged
def compare(x, centre, rate, mean, own_rate):
    """A component's exponent less the reference's, in bits, and its offset: in mean if `SHARED`, else in slope."""
    offset = mean - centre
    if SHARED:
        curve = HALF_LOG2_E * rate * rate
        gap = offset * (2.0 * curve * (x - centre) - curve * offset)
    else:
        own, base = (x - mean) * own_rate, (x - centre) * rate
        apart = xp.where(own_rate == rate, -offset * rate, own - base)
        gap = xp.minimum(xp.maximum(-HALF_LOG2_E * apart * (own + base), -HUGE), HUGE)
        offset = xp.where(own_rate == rate, apart * rate, own * own_rate - base * rate)
    return gap, offset


@staged
def compare_with_flat(x, mean, own_rate):
    own = (x - mean) * own_rate
    return -HALF_LOG2_E * own * own, own * own_rate


def strongest(x, centre, rate, mixture, count):
    """The component with the most density at `x`, as a reference."""
    level = 0.0 * centre - 2.0 * HUGE
    for k in range(count):
        mean, own_level, own_rate = component(mixture, k)
        gap, _ = compare(x, centre, rate, mean, own_rate)
        stronger = gap + own_level > level
        centre, level = xp.where(stronger, mean, centre), xp.where(stronger, own_level, level)
        if not SHARED:
            rate = xp.where(stronger, own_rate, rate)
    return centre, level, rate


def moments(x, centre, level, rate, mixture, count, flat):
    """Sums of the densities, relative to the reference's, times powers of the offsets.

    Unless `SHARED`, the last sum takes the squared rates in place of the cubed offsets.
    """
    total = 0.0 * centre
    first, second, third = total, total, total
    for k in range(count):
        mean, own_level, own_rate = component(mixture, k)
        if flat:
            gap, offset = compare_with_flat(x, mean, own_rate)
        else:
            gap, offset = compare(x, centre, rate, mean, own_rate)
        density = power_of_two(gap + (own_level - level))
        total += density
        first += density * offset
        second += density * offset * offset
        if SHARED:
            third += density * offset * offset * offset
        else:
            third += density * (own_rate * own_rate)
    return total, first, second, third


def summarise(x, rate, mixture, count):
    """A reference for each element, its total density, and the posterior means of the other `moments`."""
    centre = xp.minimum(xp.maximum(x, fetch(mixture, LOWEST)), fetch(mixture, HIGHEST))
    level = fetch(mixture, TOP_LEVEL)
    if SHARED:
        own_rate = rate
        total, first, second, third = moments(x, centre, level, rate, mixture, count, False)
        serves = (total > FAINTEST_TOTAL) & (xp.abs(first) * rate <= FARTHEST * total)
    else:
        own_rate = 0.0 * centre
        total, first, second, third = moments(x, centre, level, own_rate, mixture, count, True)
        serves = (total > FAINTEST_TOTAL) & (second <= FARTHEST * FARTHEST * third)
    own_level = 0.0 * centre + level
    if anywhere(~serves):
        best_centre, best_level, best_rate = strongest(x, centre, rate, mixture, count)
        centre, own_level = xp.where(serves, centre, best_centre), xp.where(serves, own_level, best_level)
        own_rate = xp.where(serves, own_rate, best_rate)
        total, first, second, third = moments(x, centre, own_level, own_rate, mixture, count, False)
    return centre, own_level, own_rate, total, first / total, second / total, third / total


@staged
def derivatives(x, summary):
    """The potential and its first two derivatives in `x`."""
    centre, level, rate, total, first, second, third = summary
    distance = (x - centre) * rate
    potential = 0.5 * distance * distance + (HALF_LOG_2_PI - LOG_2 * level)
    if SHARED:
        potential -= xp.log(total * rate)
        activation = (x - centre - first) * rate * rate
        curvature = (1.0 - (second - first * first) * rate * rate) * rate * rate
    else:
        potential -= xp.log(total)
        activation = distance * rate + first
        curvature = third - (second - first * first)
    return potential, activation, curvature


@staged
def element_gradients(x, summary, g_potential, g_activation):
    """The gradients of `x` and, if `SHARED`, of its width, which follows from the heat equation."""
    _, activation, curvature = derivatives(x, summary)
    _, _, rate, _, first, second, third = summary
    skew = (third - first * (3.0 * second - 2.0 * first * first)) * rate * rate * rate
    pull = activation / rate
    of_potential = curvature / rate - pull * activation
    of_activation = -skew * rate * rate - 2.0 * pull * curvature
    # An unused potential may have overflowed where the activation has not.
    of_width = xp.where(g_potential == 0.0, 0.0, g_potential * of_potential) + g_activation * of_activation
    return g_potential * activation + g_activation * curvature, of_width


def component_gradients(x, summary, g_potential, g_activation, mixture, count, sink):
    """Deposit the wanted gradients of each component, in the order weights (times `SHRINK`), means, widths."""
    if SHARED:
        _deposit_each(x, summary, g_potential, g_activation, mixture, count, sink, False)
    elif anywhere(summary[2] != 0.0):
        _deposit_each(x, summary, g_potential, g_activation, mixture, count, sink, False)
    else:
        _deposit_each(x, summary, g_potential, g_activation, mixture, count, sink, True)


def _deposit_each(x, summary, g_potential, g_activation, mixture, count, sink, flat):
    centre, level, rate, total, first, _, _ = summary
    g_activation = SHRINK * g_activation
    slope = g_activation
    if SHARED:
        slope = -g_activation * rate * rate
    intercept = -slope * first - SHRINK * g_potential
    base = -level - xp.log2(total)
    for k in range(count):
        mean, own_level, own_rate = component(mixture, k)
        if flat:
            gap, offset = compare_with_flat(x, mean, own_rate)
        else:
            gap, offset = compare(x, centre, rate, mean, own_rate)
        # The share that the component would have at level 0, which a zero weight does not hide.
        share = power_of_two(xp.minimum(gap + base, LARGEST_EXPONENT))
        push = slope * offset + intercept
        if FOR_WEIGHTS:
            if SHARED:
                deposit(sink, k, push * share)
            else:
                deposit(sink, k, push * own_rate * share)
        if FOR_MEANS or FOR_WIDTHS:
            scale = rate if SHARED else own_rate
            posterior = share * (xp.exp2(own_level) * (1.0 / SHRINK))
            distance = (x - mean) * scale
            pushed, bent = posterior * push, posterior * g_activation * scale
            if FOR_MEANS:
                deposit(sink, FOR_WEIGHTS * count + k, (pushed * distance - bent) * scale)
            if FOR_WIDTHS:
                of_width = ((pushed * distance - 2.0 * bent) * distance - pushed) * scale
                deposit(sink, (FOR_WEIGHTS + FOR_MEANS) * count + k, of_width)
