"""Neuron models written as step functions, just as a user's own would be."""

from typing import Any

import torch

from ranvier.spiking import surrogates
from ranvier.spiking.custom import fuse, spike

_ATAN = surrogates.atan(2.0)


@fuse
def izhikevich(
    x: Any,
    v: Any = -65.0,
    u: Any = -13.0,
    *,
    a: Any = 0.02,
    b: Any = 0.2,
    c: Any = -65.0,
    d: Any = 8.0,
    peak: Any = 30.0,
    dt: Any = 0.5,
    width: Any = 30.0,
    surrogate: Any = _ATAN,
) -> Any:
    """Izhikevich's neuron in mV and ms, by default a regular spiking cell. Returns `(spikes, state)`.

    v' = 0.04 v^2 + 5 v + 140 - u + x and u' = a (b v - u). At `peak`, v becomes c and u gains d. The surrogate sees
    the distance to the peak in units of `width`, and the reset passes it no gradient.
    """
    h = v + dt * ((0.04 * v + 5.0) * v + 140.0 - u + x)
    u = u + dt * a * (b * v - u)
    fired = h >= peak
    return spike(1.0 + (h - peak) / width, 1.0, surrogate), torch.where(fired, c, h), torch.where(fired, u + d, u)


@fuse
def adex(
    x: Any,
    v: Any = -70.6,
    w: Any = 0.0,
    *,
    capacitance: Any = 281.0,
    leak: Any = 30.0,
    rest: Any = -70.6,
    threshold: Any = -50.4,
    sharpness: Any = 2.0,
    tau_w: Any = 144.0,
    a: Any = 4.0,
    b: Any = 80.5,
    reset_value: Any = -70.6,
    peak: Any = -40.4,
    dt: Any = 0.5,
    width: Any = 10.0,
    surrogate: Any = _ATAN,
) -> Any:
    """The adaptive exponential neuron in mV, ms, pA, nS and pF. Returns `(spikes, state)`.

    capacitance v' = leak (rest - v + sharpness exp((v - threshold) / sharpness)) - w + x and
    tau_w w' = a (v - rest) - w. At `peak`, v becomes `reset_value` and w gains b. `width` is as for `izhikevich`.
    """
    # Far past any real peak; it keeps the exponential and its gradient finite in float32.
    upswing = sharpness * torch.exp(((v - threshold) / sharpness).clamp(max=30.0))
    h = v + dt / capacitance * (leak * (rest - v + upswing) - w + x)
    w = w + dt / tau_w * (a * (v - rest) - w)
    fired = h >= peak
    spikes = spike(1.0 + (h - peak) / width, 1.0, surrogate)
    return spikes, torch.where(fired, reset_value, h), torch.where(fired, w + b, w)


@fuse
def resonate_and_fire(
    x: Any,
    i: Any = 0.0,
    v: Any = 0.0,
    *,
    decay: Any = 0.95,
    frequency: Any = 0.5,
    threshold: Any = 1.0,
    surrogate: Any = _ATAN,
) -> Any:
    """A damped oscillator that fires near its own `frequency`, in radians a step. Returns `(spikes, state)`.

    Each step the complex state i + j v turns by `frequency`, shrinks by `decay` and gains x. It fires when v reaches
    `threshold`, which is then subtracted from v.
    """
    cosine, sine = decay * torch.cos(frequency), decay * torch.sin(frequency)
    h = sine * i + cosine * v
    spikes = spike(h, threshold, surrogate)
    return spikes, cosine * i - sine * v + x, h - threshold * spikes
