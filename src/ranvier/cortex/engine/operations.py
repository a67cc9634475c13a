"""What a back end is asked to do. Each has `activation` and `learning`, which take these and return a launch."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ranvier.cortex.fusion import fused
from ranvier.cortex.outputs import Elementwise, Homeostatic, Threshold
from ranvier.cortex.projections import OPERATORS, BaseProjection, Group, Projection
from ranvier.runtime.maths import xp

Launch = Callable[[], Any]

# Where a drive's response comes from.
SILENT, HELD, FRESH, GATED = range(4)
# What happens after a drive: its group is applied with one of `OPERATORS`, or stays open.
ADD, DIVIDE, MULTIPLY, OPEN = range(4)
#: How many of `Activation.numbers` come before the drives'.
CURVE_NUMBERS = 7
INFINITY = math.inf


class Drive(NamedTuple):
    """One projection's part in an activation.

    A `FRESH` response is computed from `source`. A `GATED` one is too, but comes last, can only lower the activity
    and is read by nothing else, so it may be left out wherever the activity is already below threshold.

    Attributes:
        source: (batch, source rows, source cols).
        response: (batch, rows, cols). It is read if `HELD`, and written if `kept`.
        closes: The activity group of which this is the last member, if it is.
    """

    projection: BaseProjection
    mode: int
    source: Tensor
    response: Tensor
    kept: bool
    closes: Group | None

    @property
    def operator(self) -> int:
        return OPERATORS.index(self.closes.operator) if self.closes else OPEN


class Activation(NamedTuple):
    """Combine the drives, apply `threshold` and then `elementwise`, and write `activity`, (batch, rows, cols).

    Attributes:
        mask: Bytes like `activity`. Fresh responses are zero where it is.
        adapt: Whether a homeostatic `threshold` is updated first.
        record: Whether it remembers its output.
    """

    drives: tuple[Drive, ...]
    activity: Tensor
    mask: Tensor | None
    threshold: Threshold | None
    adapt: bool
    record: bool
    elementwise: Elementwise | None

    def numbers(self) -> list[float]:
        """Threshold, gain, ceiling, smoothing, its complement, rate and target; then two for each drive."""
        function = self.threshold
        level, gain, ceiling = function.curve() if function else (0.0, 1.0, 0.0)
        numbers = [0.0 if isinstance(level, Tensor) else level, gain, ceiling, 0.0, 0.0, 0.0, 0.0]
        if isinstance(function, Homeostatic):
            numbers[3:] = function.smoothing, 1 - function.smoothing, function.rate, function.target
        for drive in self.drives:
            numbers += drive.projection.strength, drive.closes.constant if drive.closes else 0.0
        return numbers

    def thresholds(self) -> tuple[Tensor, Tensor, Tensor] | None:
        """What a homeostatic threshold holds for each unit."""
        function = self.threshold
        return (function.threshold, function.average, function.last) if isinstance(function, Homeostatic) else None


class Pupil(NamedTuple):
    """One projection's part in learning. Its `rate` is that of one connection, and 0 leaves out the rule.

    A frozen projection counts towards the sum that its group is normalised by, but does not change.
    """

    projection: Projection
    source: Tensor
    rate: float
    frozen: bool


class Learning(NamedTuple):
    """For the active units that `mask` keeps, apply each pupil's rule and then perhaps normalise them together."""

    pupils: tuple[Pupil, ...]
    activity: Tensor
    mask: Tensor | None
    normalise: bool

    def rules(self) -> Callable[..., Any]:
        """One fused function that gives every pupil's new weight. Compilers drop the results that are not used."""
        return fused([pupil.projection.rule if pupil.rate else _unchanged for pupil in self.pupils], 4)


def finite(x):
    """What learning and adaptation take of an activity, so that one bad image cannot spoil what has been learned."""
    return xp.where(xp.abs(x) < INFINITY, x, 0.0)


def _unchanged(weight: Tensor, pre: Tensor, post: Tensor, rate: Tensor) -> Tensor:
    return weight
