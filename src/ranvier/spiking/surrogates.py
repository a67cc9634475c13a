"""Surrogate gradients: what stands in for the derivative of a spike.

Below, d = h - theta is the potential's distance above the threshold. A surrogate's arguments reach the kernels at
run time, so annealing one does not recompile.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Surrogate(NamedTuple):
    """A slope `function(h, theta, *arguments)` with its arguments. Call it with `(h, theta)`."""

    function: Callable[..., Any]
    arguments: tuple[float, ...] = ()

    def __call__(self, h: Any, theta: Any) -> Any:
        return self.function(h, theta, *self.arguments)

    def __repr__(self) -> str:
        return f"{self.function.__name__.lstrip('_')}({', '.join(map(str, self.arguments))})"


#: What a `surrogate` argument takes: one of those below, or any element-wise function of `(h, theta)`.
Slope = Surrogate | Callable[..., Any]


def _make(function: Callable[..., Any], positive: tuple[str, ...], **arguments: float) -> Surrogate:
    for name, value in arguments.items():
        if not isinstance(value, int | float):
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")
        if not (0 if name in positive else -math.inf) < value < math.inf:
            raise ValueError(f"{name} must be finite{' and positive' if name in positive else ''}, got {value}")
    return Surrogate(function, tuple(float(value) for value in arguments.values()))


def _single_exp(h: Any, theta: Any, width: Any, scale: Any) -> Any:
    rate = 1.0 / (width * theta)
    return (scale * rate) * torch.exp(torch.abs(h - theta) * -rate)


def single_exp(width: float = 0.5, scale: float = 1.0) -> Surrogate:
    """scale / (width theta) exp(-|d| / (width theta)): sinabs' SingleExponential."""
    return _make(_single_exp, ("width",), width=width, scale=scale)


def _periodic_exp(h: Any, theta: Any, width: Any, scale: Any) -> Any:
    phase = h / theta - 0.5
    distance = torch.where(h < theta, h - theta, theta * (2.0 * (phase - torch.floor(phase)) - 1.0))
    return scale * torch.exp(torch.abs(distance) * (-1.0 / width))


def periodic_exp(width: float = 0.5, scale: float = 1.0) -> Surrogate:
    """An exponential peak at each multiple of the threshold: sinabs' PeriodicExponential."""
    return _make(_periodic_exp, ("width",), width=width, scale=scale)


def _step(h: Any, theta: Any, width: Any) -> Any:
    return (h - theta >= -width).to(h.dtype) * (1.0 / theta)


def step(width: float = 1.0) -> Surrogate:
    """1 / theta where d >= -width, else 0: sinabs' Heaviside."""
    return _make(_step, (), width=width)


def _gaussian(h: Any, theta: Any, mean: Any, deviation: Any, scale: Any) -> Any:
    z = (h - theta - mean) * (1.0 / deviation)
    return (scale / (deviation * math.sqrt(2 * math.pi))) * torch.exp(-0.5 * z * z)


def gaussian(mean: float = 0.0, deviation: float = 0.5, scale: float = 1.0) -> Surrogate:
    """scale times the normal density of d: sinabs' Gaussian."""
    return _make(_gaussian, ("deviation",), mean=mean, deviation=deviation, scale=scale)


def _multi_gaussian(h: Any, theta: Any, mean: Any, deviation: Any, depth: Any, spread: Any, scale: Any) -> Any:
    right, left = (_gaussian(h, theta, side * deviation, spread * deviation, scale * depth) for side in (1.0, -1.0))
    return _gaussian(h, theta, mean, deviation, scale * (1.0 + depth)) - right - left


def multi_gaussian(
    mean: float = 0.0, deviation: float = 0.5, depth: float = 0.15, spread: float = 6.0, scale: float = 1.0
) -> Surrogate:
    """A Gaussian less two that are `spread` times wider, each of weight `depth`: sinabs' MultiGaussian."""
    positive = ("deviation", "spread")
    return _make(_multi_gaussian, positive, mean=mean, deviation=deviation, depth=depth, spread=spread, scale=scale)


def _sigmoid(h: Any, theta: Any, sharpness: Any) -> Any:
    tail = torch.exp(torch.abs(h - theta) * -sharpness)
    return sharpness * tail / (1.0 + tail) ** 2


def sigmoid(sharpness: float = 4.0) -> Surrogate:
    """The derivative of sigmoid(sharpness d)."""
    return _make(_sigmoid, ("sharpness",), sharpness=sharpness)


def _atan(h: Any, theta: Any, sharpness: Any) -> Any:
    return (0.5 * sharpness) / (1.0 + ((0.5 * math.pi * sharpness) * (h - theta)) ** 2)


def atan(sharpness: float = 2.0) -> Surrogate:
    """(k / 2) / (1 + (pi k d / 2)^2), where k is `sharpness`."""
    return _make(_atan, ("sharpness",), sharpness=sharpness)


def _fast_sigmoid(h: Any, theta: Any, sharpness: Any, scale: Any) -> Any:
    return scale / (1.0 + sharpness * torch.abs(h - theta)) ** 2


def fast_sigmoid(sharpness: float = 25.0, scale: float = 1.0) -> Surrogate:
    """scale / (1 + sharpness |d|)^2, also called SuperSpike."""
    return _make(_fast_sigmoid, ("sharpness",), sharpness=sharpness, scale=scale)


def _triangle(h: Any, theta: Any, sharpness: Any, scale: Any) -> Any:
    return scale * torch.relu(1.0 - sharpness * torch.abs(h - theta))


def triangle(sharpness: float = 1.0, scale: float = 1.0) -> Surrogate:
    """scale max(0, 1 - sharpness |d|)."""
    return _make(_triangle, ("sharpness",), sharpness=sharpness, scale=scale)


def _exp(h: Any, theta: Any, sharpness: Any) -> Any:
    return (0.5 * sharpness) * torch.exp(torch.abs(h - theta) * -sharpness)


def exp(sharpness: float = 1.0) -> Surrogate:
    """(k / 2) exp(-k |d|), where k is `sharpness`: spikingjelly's PiecewiseExp."""
    return _make(_exp, ("sharpness",), sharpness=sharpness)


def _erf(h: Any, theta: Any, sharpness: Any) -> Any:
    return (sharpness / math.sqrt(math.pi)) * torch.exp(-((sharpness * (h - theta)) ** 2))


def erf(sharpness: float = 2.0) -> Surrogate:
    """k / sqrt(pi) exp(-(k d)^2), where k is `sharpness`."""
    return _make(_erf, ("sharpness",), sharpness=sharpness)
