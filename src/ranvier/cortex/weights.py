"""Initial weights, and the rules by which they learn."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ranvier.cortex.part import check_positive

#: `(dx, dy, generator) -> weights`, where dx and dy lead from the centre of a field to its source cells.
Initial = Callable[[Tensor, Tensor, torch.Generator | None], Tensor]
#: `(weight, pre, post, rate) -> new weight`, element by element.
Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Gaussian:
    """Weights that fall off with distance as a Gaussian of standard deviation `size / 2`."""

    size: float

    def __post_init__(self) -> None:
        check_positive("size", self.size)

    def __call__(self, dx: Tensor, dy: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return dx.square().addcmul_(dy, dy).mul_(-2 / self.size**2).exp_()


class Cloud(Gaussian):
    """`Gaussian` weights, each times its own uniform random number."""

    def __call__(self, dx: Tensor, dy: Tensor, generator: torch.Generator | None = None) -> Tensor:
        return super().__call__(dx, dy).mul_(uniform(dx, dy, generator))


def uniform(dx: Tensor, dy: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Uniform random weights."""
    return torch.rand(dx.shape, generator=generator, device=dx.device, dtype=torch.float32).to(dx.dtype)


def hebbian(weight: Tensor, pre: Tensor, post: Tensor, rate: Tensor) -> Tensor:
    """Hebb's rule: `weight + rate * post * pre`."""
    return weight + rate * post * pre
