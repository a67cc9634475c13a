"""The modules that an imported graph is made of, where torch and the spiking layers have none."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ranvier.spiking.layers import ExpLeak


class Network(nn.Module):
    """An imported graph. It maps (batch, time, ...) to its output, or to a dict of outputs if it has several.

    `network[name]` is the layer made from the node of that name.
    """

    def __init__(
        self, start: str, layers: Mapping[str, nn.Module], sources: Mapping[str, Sequence[str]], outputs: Sequence[str]
    ) -> None:
        super().__init__()
        self.start, self.names, self.sources, self.outputs = start, list(layers), dict(sources), list(outputs)
        self.layers = nn.ModuleList(layers.values())

    def __getitem__(self, name: str) -> nn.Module:
        return dict(zip(self.names, self.layers, strict=True))[name]

    def forward(self, x: Tensor) -> Tensor | dict[str, Tensor]:
        values = {self.start: x}
        for name, layer in zip(self.names, self.layers, strict=True):
            values[name] = layer(functools.reduce(operator.add, [values[source] for source in self.sources[name]]))
        return values[self.outputs[0]] if len(self.outputs) == 1 else {name: values[name] for name in self.outputs}


class EachStep(nn.Module):
    """Applies a module with one batch axis, such as a convolution, to every step."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> Tensor:
        return self.module(x.flatten(0, 1)).unflatten(0, x.shape[:2])


class Integrator(ExpLeak):
    """Leaky integrators that start from `rest` and return to it."""

    rest: Tensor

    def __init__(self, rest: Tensor, **options: Any) -> None:
        super().__init__(**options)
        self.register_buffer("rest", rest if rest.any() else None)

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        above = super().forward(x, lengths)
        return above if self.rest is None else above + self.rest


class Scale(nn.Module):
    def __init__(self, scale: Tensor) -> None:
        super().__init__()
        self.scale = nn.Parameter(scale)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.scale


class Threshold(nn.Module):
    threshold: Tensor

    def __init__(self, threshold: Tensor) -> None:
        super().__init__()
        self.register_buffer("threshold", threshold)

    def forward(self, x: Tensor) -> Tensor:
        return torch.where(x.isnan(), x, x > self.threshold)


class Delay(nn.Module):
    """Shifts each feature later by its own whole number of steps."""

    steps: Tensor

    def __init__(self, steps: Tensor) -> None:
        super().__init__()
        self.register_buffer("steps", steps)

    def forward(self, x: Tensor) -> Tensor:
        earlier = torch.arange(x.shape[1], device=x.device).view(-1, *[1] * (x.ndim - 2)) - self.steps
        return x.gather(1, earlier.clamp_min(0).expand_as(x)).masked_fill(earlier < 0, 0)
