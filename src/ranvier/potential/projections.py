"""The constraints of a patch prior, restored after each step of training on the parameters' own device."""

import torch
from torch import Tensor

#: No projected weight falls below this, so that every component can be revived by a finite gradient.
WEIGHT_FLOOR = 1e-14


def project_to_simplex(weights: Tensor, floor: float = WEIGHT_FLOOR) -> Tensor:
    """The nearest weights that sum to one along the last axis and are not negative, raised to `floor`."""
    excess = weights.sort(-1, descending=True).values.cumsum(-1) - 1
    counts = torch.arange(1, weights.shape[-1] + 1, device=weights.device)
    return (weights - (excess / counts).amax(-1, keepdim=True)).clamp(min=floor)


def project_to_orthogonal(filters: Tensor, iterations: int = 3) -> Tensor:
    """Nearby filters (J, ...) that have zero mean and are mutually orthogonal, each of whatever length fits best."""
    rows = filters.flatten(1)
    rows = rows - rows.mean(1, keepdim=True)
    # The flat patch joins the rows, so that a filter of no length cannot turn towards it.
    flat = torch.full_like(rows[:1], rows.shape[1] ** -0.5)
    lengths = torch.ones_like(rows[:, :1])
    for _ in range(iterations):
        left, _, right = torch.linalg.svd(torch.cat([lengths * rows, flat]), full_matrices=False)
        directions = left[:-1] @ right
        lengths = (directions * rows).sum(1, keepdim=True).clamp(min=0)
    return (lengths * directions).view_as(filters)
