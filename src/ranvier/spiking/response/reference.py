"""The spike-response form and filtering in plain PyTorch. Time is the first axis."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ranvier.spiking.reference import fire, reported
from ranvier.spiking.surrogates import Slope


def psp(x: Tensor, kernel: Tensor) -> Tensor:
    y = kernel[0] * x
    for lag in range(1, min(len(kernel), len(x))):
        y = y + torch.cat([torch.zeros_like(x[:lag]), kernel[lag] * x[:-lag]])
    return y


def spike_response(
    u: Tensor,
    refractory: Tensor | None,
    p: Mapping[str, Tensor],
    surrogate: Slope,
    max_spikes: int | None,
) -> tuple[Tensor, Tensor]:
    theta, correction = p["threshold"], u.new_zeros(())
    spikes: list[Tensor] = []
    potentials: list[Tensor] = []
    for t, u_t in enumerate(u.unbind()):
        h = u_t + correction
        if refractory is not None:
            for lag in range(1, min(len(refractory), t + 1)):
                h = h + refractory[lag] * spikes[t - lag]
        fired = fire(h, theta, surrogate, max_spikes)
        if refractory is None:
            lift = torch.where(h <= p["floor"], p["floor"] - h, 0.0) if "floor" in p else 0.0
            correction = p["decay"] * (correction - p.get("subtract", theta) * fired + lift)
        spikes.append(reported(fired, h, theta))
        potentials.append(h)
    return (torch.stack(spikes), torch.stack(potentials)) if spikes else (u.clone(), u.clone())
