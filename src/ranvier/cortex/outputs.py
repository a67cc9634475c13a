"""Output functions, which turn a sheet's summed input into its activity."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ranvier.cortex.fusion import fused
from ranvier.cortex.part import Part, check_count, check_number


class Threshold(Part):
    """Output functions of the form `min(gain * max(x - threshold, 0), ceiling)`."""

    def curve(self) -> tuple[float | Tensor, float, float]:
        """The threshold, the gain and the ceiling."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        threshold, gain, ceiling = self.curve()
        return ((x - threshold).clamp(min=0) * gain).clamp(max=ceiling)


class Rectify(Threshold):
    """`gain * max(x - threshold, 0)`."""

    saved = ("threshold", "gain")

    def __init__(self, threshold: float = 0.0, gain: float = 1.0) -> None:
        super().__init__()
        self.threshold, self.gain = threshold, gain
        self.check()

    def check(self) -> None:
        check_number("threshold", self.threshold)
        check_number("gain", self.gain, 0)

    def curve(self) -> tuple[float, float, float]:
        return self.threshold, self.gain, math.inf


class Ramp(Threshold):
    """Rises in a straight line from 0 at `low` to 1 at `high`, and is flat outside."""

    saved = ("low", "high")

    def __init__(self, low: float = 0.0, high: float = 1.0) -> None:
        super().__init__()
        self.low, self.high = low, high
        self.check()

    def check(self) -> None:
        check_number("low", self.low)
        check_number("high", self.high)
        if self.high <= self.low:
            raise ValueError(f"high must be above low, got {self.high} and {self.low}")

    def curve(self) -> tuple[float, float, float]:
        return self.low, 1 / (self.high - self.low), 1.0


class Homeostatic(Threshold):
    """`gain * max(x - threshold, 0)`, where each unit's threshold moves to hold its mean output at `target`.

    An update sets `average = (1 - smoothing) * last output + smoothing * average`, then
    `threshold += rate * (average - target)`. It is made as the next learning presentation reaches the sheet, so a
    measurement sees the thresholds that the last presentation used.

    Args:
        initial: The first threshold.
        noise: Each unit starts up to this far from `initial`.
        period: Presentations between updates; 0 updates before every settling step.
    """

    saved = ("target", "rate", "smoothing", "gain", "period", "plastic")
    threshold: Tensor
    average: Tensor
    last: Tensor

    def __init__(
        self,
        initial: float = 0.15,
        *,
        target: float = 0.024,
        rate: float = 0.01,
        smoothing: float = 0.991,
        gain: float = 1.0,
        noise: float = 0.0,
        period: int = 1,
        plastic: bool = True,
    ) -> None:
        super().__init__()
        self.initial, self.target, self.rate, self.smoothing = initial, target, rate, smoothing
        self.gain, self.noise, self.period, self.plastic = gain, noise, period, plastic
        self.check()

    def check(self) -> None:
        for name in ("initial", "target", "rate"):
            check_number(name, getattr(self, name))
        check_number("smoothing", self.smoothing, 0, 1)
        check_number("gain", self.gain, 0)
        check_number("noise", self.noise, 0)
        check_count("period", self.period)

    def build(self, like: Tensor, generator: torch.Generator | None) -> None:
        if hasattr(self, "threshold"):
            raise ValueError("a Homeostatic holds the thresholds of one sheet; make one for each")
        threshold = torch.empty_like(like).uniform_(-1, 1, generator=generator) * self.noise + self.initial
        self.register_buffer("threshold", threshold)
        self.register_buffer("average", torch.full_like(like, self.target))
        self.register_buffer("last", torch.zeros_like(like))

    def curve(self) -> tuple[Tensor, float, float]:
        return self.threshold, self.gain, math.inf

    def adapt(self) -> None:
        """Make one update."""
        self.average.mul_(self.smoothing).add_(self.last.nan_to_num(0, 0, 0), alpha=1 - self.smoothing)
        self.threshold.add_(self.average - self.target, alpha=self.rate)


class Elementwise(Part):
    """An output function of your own, compiled into the sheet's kernel.

    `function` takes one tensor and uses arithmetic, comparisons and element-wise functions such as `torch.where` and
    `torch.tanh`. It is traced once, so the numbers that it reads are fixed from then on.
    """

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function, self.fused = function, fused([function], 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class Called(Part):
    """Holds an output function that is any callable, and so is called from Python at each activation."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        if not callable(function):
            raise TypeError(f"an output function must be callable, got {type(function).__name__}")
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        result = self.function(x)
        if not isinstance(result, Tensor) or result.shape != x.shape:
            raise ValueError(f"output function {self.function!r} must return a tensor of shape {tuple(x.shape)}")
        return result
