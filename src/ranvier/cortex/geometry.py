"""Where a sheet's units lie. Row 0 is the top, column 0 the left, and y points up."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

# A product such as 100 * 0.57 is meant to be whole, and must not lose a unit to rounding.
_SLACK = 1e-9


@dataclass(frozen=True)
class Grid:
    """The units of a sheet: `rows` by `cols`, at `density` to a unit of length, from the corner (`left`, `top`)."""

    left: float
    top: float
    rows: int
    cols: int
    density: float
    periodic: bool = False

    @classmethod
    def covering(cls, bounds: tuple[float, float, float, float], density: float, periodic: bool = False) -> "Grid":
        """Fit whole columns into (left, bottom, right, top), and as many rows as suit, about the same centre."""
        left, bottom, right, top = bounds
        if not all(map(math.isfinite, (*bounds, density))) or density <= 0 or right <= left or top <= bottom:
            raise ValueError(f"a sheet needs a positive density and size, got density {density} and bounds {bounds}")
        cols = math.floor(density * (right - left) + _SLACK)
        true_density = cols / (right - left)
        rows = math.floor((top - bottom) * true_density + 0.5)
        if rows < 1 or cols < 1:
            raise ValueError(f"density {density} leaves no unit within the bounds {bounds}")
        return cls(left, bottom + (top - bottom) / 2 + rows / true_density / 2, rows, cols, true_density, periodic)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.cols

    def x(self, col: ArrayLike) -> NDArray[np.float64]:
        """The x of the centre of these columns, which may lie off the sheet."""
        return np.round((np.asarray(col) + 0.5) * (1 / self.density) + self.left, 10)

    def y(self, row: ArrayLike) -> NDArray[np.float64]:
        """The y of the centre of these rows."""
        return np.round(self.top - (np.asarray(row) + 0.5) * (1 / self.density), 10)

    def centres(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The x of the units as one row, and their y as one column."""
        return self.x(np.arange(self.cols))[None, :], self.y(np.arange(self.rows))[:, None]

    def cell(self, x: ArrayLike, y: ArrayLike) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The row and column of the cells that hold these points."""
        row, col = (self.top - np.asarray(y)) * self.density, (np.asarray(x) - self.left) * self.density
        return np.floor(row).astype(np.int64), np.floor(col).astype(np.int64)

    def reach(self, radius: float) -> int:
        """How many cells a field of this radius extends from its middle one; at least 1."""
        return max(1, math.floor(radius * self.density + _SLACK))

    def topographica_reach(self, radius: float) -> int:
        """`reach` as Topographica rounds it: one less, at times, where radius times density is a whole number."""
        edge = (radius + float(self.x(self.cols // 2)) - self.left) * self.density
        return max(1, math.floor(edge + 0.5) - self.cols // 2 - 1)


def disk(reach: int) -> NDArray[np.bool_]:
    """The cells of a square of side `2 * reach + 1` that a round field connects."""
    offsets = np.arange(-reach, reach + 1)
    return offsets[:, None] ** 2 + offsets[None, :] ** 2 <= (reach + 0.5) ** 2
