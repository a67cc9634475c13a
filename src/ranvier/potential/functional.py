"""The public function: checks and shapes the arguments, then calls the operation."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal

import torch
from torch import Tensor

from ranvier.potential import ops, reference, sharding
from ranvier.runtime import backends, checks
from ranvier.runtime.ops import apply
from ranvier.runtime.sharding import shardable


@shardable(sharding.mixture_potential)
def mixture_potential(
    x: Tensor,
    weights: Tensor,
    means: Tensor,
    widths: Tensor | float,
    *,
    only: Literal["potential", "activation"] | None = None,
) -> tuple[Any, Any]:
    """The negative log density of a one-dimensional Gaussian mixture at each element, and its derivative.

    The parameters broadcast against (B, C, K) for K components, except that 1-D `widths` are per channel. So widths
    per component are (1, K) or (C, K), and widths per sample (B, C, 1). Every argument has its gradient, twice over.

    Args:
        x: (B, C, ...).
        weights: Not normalised here. Exact zeros are fine, and get their one-sided derivative, which saturates rather
            than overflow. A mixture with no weight at all has an infinite potential and a NaN activation; a
            negative weight gives NaN.
        means: In any order.
        widths: Standard deviations. One that is not positive gives NaN.
        only: Name one result to leave the other as None.

    Returns:
        The potential, -log p(x), and the activation, its derivative in x and so minus the score. Both have the shape
        and dtype of `x`.
    """
    checks.tensor("x", x)
    if not isinstance(widths, Tensor):
        if not isinstance(widths, int | float):
            raise TypeError(f"widths must be a tensor or a number, got {type(widths).__name__}")
        if not widths > 0:
            raise ValueError(f"widths must be positive, got {widths}")
        widths = x.new_full((1,), widths, dtype=checks.working_dtype(x, weights, means))
    device = x.device
    checks.tensor("weights", weights, device=device)
    checks.tensor("means", means, device=device)
    checks.tensor("widths", widths, device=device)
    checks.one_of("only", only, (None, "potential", "activation"))
    shapes = x.shape, weights.shape, means.shape, widths.shape
    if not (_check_shapes if torch.compiler.is_compiling() else _checked_shapes)(*shapes):
        weights, means = torch.atleast_1d(weights, means)
        widths = widths if widths.ndim else widths[None]

    backend = backends.choose(x)
    if backend == "reference":
        potential, activation = reference.mixture_potential(x, weights, means, ops.with_components(widths, 2))
    else:
        wanted = (only != "activation", only != "potential")
        potential, activation = apply(ops.Mixture, x, weights, means, widths, *wanted, backend)
    return None if only == "activation" else potential, None if only == "potential" else activation


def _check_shapes(x: Sequence[int], weights: Sequence[int], means: Sequence[int], widths: Sequence[int]) -> bool:
    """Returns whether every parameter has an axis."""
    if len(x) < 2:
        raise ValueError(f"x must have shape (batch, channels, ...), got {tuple(x)}")
    if len(widths) == 1 and widths[0] != 1 and widths[0] != x[1]:
        raise ValueError(
            f"1-D widths are per channel, and x has {x[1]} channels, got {widths[0]} widths; "
            "give widths per component the shape (1, K)"
        )
    shapes = {"weights": weights, "means": means, "widths": (widths[0], 1) if len(widths) == 1 else widths}
    components = 1
    for shape in shapes.values():
        components = shape[-1] if components == 1 and len(shape) else components
    if components == 0:
        raise ValueError("weights, means and widths must have at least one component, got 0")
    for name, shape in shapes.items():
        checks.shape_broadcasts_to(name, shape, (x[0], x[1], components))
    return len(weights) > 0 and len(means) > 0 and len(widths) > 0


_checked_shapes = lru_cache(1024)(_check_shapes)
