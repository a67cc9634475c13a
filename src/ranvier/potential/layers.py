"""A layer that holds one mixture a channel."""

from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from ranvier.potential.functional import mixture_potential
from ranvier.potential.projections import WEIGHT_FLOOR, project_to_simplex
from ranvier.runtime import checks


def peaked_grid(channels: int, components: int, limit: float = 1.0) -> tuple[Tensor, Tensor, float]:
    """Weights that peak at zero as filter responses do, means spread evenly over [-limit, limit], and their spacing."""
    if channels < 1 or components < 2:
        raise ValueError(f"a grid needs channels >= 1 and components >= 2, got {channels} and {components}")
    if not limit > 0:
        raise ValueError(f"limit must be positive, got {limit}")
    means = torch.linspace(-limit, limit, components)
    weights = 1 / (1 + 500 * (means / limit) ** 2)
    return (weights / weights.sum()).repeat(channels, 1), means, 2 * limit / (components - 1)


class MixturePotential(nn.Module):
    """Calls `mixture_potential` with its own copies of `weights`, `means` and `widths`.

    Those that are learned are parameters, and the rest buffers. Call `project_` after each optimiser step.
    """

    weights: Tensor
    means: Tensor
    widths: Tensor

    def __init__(
        self,
        weights: Tensor,
        means: Tensor,
        widths: Tensor,
        *,
        learn_weights: bool = True,
        learn_means: bool = False,
        learn_widths: bool = False,
    ) -> None:
        super().__init__()
        given = ("weights", weights, learn_weights), ("means", means, learn_means), ("widths", widths, learn_widths)
        for name, tensor, learned in given:
            checks.tensor(name, tensor)
            if learned:
                self.register_parameter(name, nn.Parameter(tensor.detach().clone()))
            else:
                self.register_buffer(name, tensor.detach().clone())

    @classmethod
    def on_grid(cls, channels: int, components: int = 125, limit: float = 1.0, **learned: bool) -> Self:
        """Means spread evenly over [-limit, limit], widths of one spacing, and weights that peak at zero."""
        weights, means, spacing = peaked_grid(channels, components, limit)
        return cls(weights, means, torch.full((channels,), spacing), **learned)

    def forward(self, x: Tensor, only: Literal["potential", "activation"] | None = None) -> tuple[Any, Any]:
        """The potential and the activation of `x`, (B, C, ...)."""
        return mixture_potential(x, self.weights, self.means, self.widths, only=only)

    @torch.no_grad()
    def project_(self, floor: float = WEIGHT_FLOOR, narrowest: float = 1e-4) -> None:
        """Put learned weights back on the simplex, none below `floor`, and raise learned widths to `narrowest`."""
        if self.weights.requires_grad:
            self.weights.copy_(project_to_simplex(self.weights, floor))
        if self.widths.requires_grad:
            self.widths.clamp_(min=narrowest)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={tuple(getattr(self, name).shape)}" for name in ("weights", "means", "widths"))
