"""What sheets, projections and output functions share."""

import math
from collections.abc import Callable, Hashable
from numbers import Integral, Real
from typing import Any

from torch import nn


class Part(nn.Module):
    """A piece of a network. Its settings are plain attributes, which may be changed between presentations."""

    #: The settings that a schedule may change, and that a network's state dict therefore holds.
    saved: tuple[str, ...] = ()
    _changes = 0

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        self.__dict__["_changes"] = self._changes + 1

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Any:
        self._changes = self._changes
        return super()._apply(fn, recurse)

    def revision(self) -> Hashable:
        """A value that changes whenever launches prepared for this part become stale."""
        return self._changes

    def check(self) -> None:
        """Raise if a setting cannot be used."""

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in self.saved)


def check_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> None:
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not (math.isfinite(value) and low <= float(value) <= high):
        raise ValueError(f"{name} must be a finite number from {low} to {high}, got {value}")


def check_positive(name: str, value: Any) -> None:
    check_number(name, value)
    if value <= 0:
        raise ValueError(f"{name} must be above 0, got {value}")


def check_count(name: str, value: Any, low: int = 0) -> None:
    if not isinstance(value, Integral):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if int(value) < low:
        raise ValueError(f"{name} must be at least {low}, got {value}")
