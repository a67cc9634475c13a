"""Sheet masks. A masked unit gets no new response and does not learn."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ranvier.cortex.geometry import Grid
from ranvier.cortex.part import check_number


class Mask:
    """Which units of a sheet take part. Masks combine with `&` and `|`."""

    def resting(self, grid: Grid, device: torch.device) -> Tensor:
        """The mask as settling begins: booleans, (rows, cols)."""
        return torch.ones(grid.shape, dtype=torch.bool, device=device)

    def recomputed(self, grid: Grid, activity: Tensor) -> Tensor:
        """The mask from `mask_init_time` on, given the activity (batch, rows, cols) then."""
        return self.resting(grid, activity.device)

    def __and__(self, other: "Mask") -> "Mask":
        return _Combined(torch.logical_and, self, other)

    def __or__(self, other: "Mask") -> "Mask":
        return _Combined(torch.logical_or, self, other)


@dataclass(frozen=True)
class CircularMask(Mask):
    """Keeps the disk inscribed in the sheet."""

    def resting(self, grid: Grid, device: torch.device) -> Tensor:
        down, across = (torch.arange(size, device=device) - (size - 1) / 2 for size in grid.shape)
        return down[:, None] ** 2 + across**2 <= (min(grid.shape) / 2) ** 2


@dataclass(frozen=True)
class NeighbourhoodMask(Mask):
    """Keeps the units that have one above `threshold` within `radius`, along both axes.

    It changes results and saves no time, as silent units are skipped anyway. It is here for models that have one.
    """

    threshold: float = 1e-5
    radius: float = 0.05

    def __post_init__(self) -> None:
        check_number("threshold", self.threshold)
        check_number("radius", self.radius, 0)

    def recomputed(self, grid: Grid, activity: Tensor) -> Tensor:
        cells = abs(int(grid.cell(self.radius, 0)[1] - grid.cell(0, 0)[1]))
        down, across = (min(cells, size) for size in grid.shape)
        active = (activity > self.threshold).float()
        padded = F.pad(active, (across, across, down, down), mode="circular" if grid.periodic else "constant")
        return F.max_pool2d(padded, (2 * down + 1, 2 * across + 1), stride=1) > 0


@dataclass(frozen=True)
class _Combined(Mask):
    combine: Callable[[Tensor, Tensor], Tensor]
    first: Mask
    second: Mask

    def resting(self, grid: Grid, device: torch.device) -> Tensor:
        return self.combine(self.first.resting(grid, device), self.second.resting(grid, device))

    def recomputed(self, grid: Grid, activity: Tensor) -> Tensor:
        return self.combine(self.first.recomputed(grid, activity), self.second.recomputed(grid, activity))
