"""The mixture potential in plain PyTorch. It takes memory for every element and component."""

import math

import torch
from torch import Tensor

from ranvier.runtime.checks import working_dtype


def mixture_potential(x: Tensor, weights: Tensor, means: Tensor, widths: Tensor) -> tuple[Tensor, Tensor]:
    """-log sum_k w_k N(x; mean_k, width_k) and its derivative, for parameters that broadcast against (B, C, K)."""
    dtype = working_dtype(x, weights, means, widths) if x.device.type == "mps" else torch.float64
    limit = torch.finfo(weights.dtype).max
    weights = weights.to(dtype, copy=True)
    if weights.requires_grad and not torch.compiler.is_compiling():
        weights.register_hook(lambda gradient: gradient if gradient is None else gradient.clamp(-limit, limit))

    def spread(parameter: Tensor) -> Tensor:
        return parameter.to(dtype).unsqueeze(-2)

    points = x.to(dtype).reshape(*x.shape[:2], math.prod(x.shape[2:]), 1)
    rates = 1 / widths.to(dtype).where(widths > 0, math.nan)
    points, w, mean, rate = torch.broadcast_tensors(points, spread(weights), spread(means), spread(rates))

    def against(index: Tensor) -> tuple[Tensor, ...]:
        """Each component's log density and slope less those of component `index`, in forms that do not cancel."""
        own_mean, own_rate = mean.gather(-1, index), rate.gather(-1, index)
        distance = points[..., :1] - own_mean
        apart = distance * (rate - own_rate) + (own_mean - mean) * rate
        exponents = (rate / own_rate).log() - apart * (apart / 2 + distance * own_rate)
        slopes = distance * (rate - own_rate) * (rate + own_rate) + (own_mean - mean) * rate**2
        return exponents, slopes, distance * own_rate, own_rate

    with torch.no_grad():
        strongest = (w.log() + rate.log() - ((points - mean) * rate) ** 2 / 2).argmax(-1, keepdim=True)
        # Far out, the squares above round neighbouring means together.
        strongest = (w.log() + against(strongest)[0]).argmax(-1, keepdim=True)
    exponents, slopes, distance, own_rate = against(strongest)
    shift = w.detach().gather(-1, strongest).clamp(min=torch.finfo(dtype).tiny).log()
    # Only a component with no weight reaches the limit.
    exponents = (exponents - shift).clamp(max=0.85 * math.log(torch.finfo(dtype).max))
    densities = w.where(w >= 0, math.nan) * exponents.exp()
    total = densities.sum(-1, keepdim=True)
    potential = distance**2 / 2 - own_rate.log() + math.log(2 * math.pi) / 2 - shift - total.log()
    activation = distance * own_rate + (densities * slopes).sum(-1, keepdim=True) / total
    return potential.reshape(x.shape).to(x.dtype), activation.reshape(x.shape).to(x.dtype)
