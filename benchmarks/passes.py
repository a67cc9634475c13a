"""Turns a set-up into the passes that are checked and timed."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from benchmarks.case import Call, Case, Inputs, Setup


def make_inputs(case: Case) -> Inputs:
    torch.manual_seed(0)
    return case.inputs()


def tensors(value: Any) -> list[torch.Tensor]:
    """The tensors in a tensor, or in nested sequences and dictionaries."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [tensor for item in value for tensor in tensors(item)] if isinstance(value, list | tuple) else []


def stored_bytes(values: Iterable[torch.Tensor]) -> int:
    """The bytes that these tensors hold, with a broadcast axis counted once."""
    return sum(t[tuple(slice(None if stride else 1) for stride in t.stride())].nbytes for t in values)


class Passes:
    """The forward pass with gradients off, and the forward and backward pass with fixed incoming gradients."""

    def __init__(self, setup: Setup, inputs: Inputs) -> None:
        call = setup(**inputs)
        self.call = call if isinstance(call, Call) else Call(call)
        self.wrt = [t for t in (tensors(inputs) if self.call.wrt is None else self.call.wrt) if t.requires_grad]
        self._incoming: list[torch.Tensor] = []

    def forward(self) -> Any:
        with torch.no_grad():
            return self.call.run()

    def both(self) -> Any:
        outputs = [t for t in tensors(self.call.run()) if t.requires_grad]
        if not self._incoming:
            self._incoming = [torch.randn_like(t) for t in outputs]
        return torch.autograd.grad(outputs, self.wrt, self._incoming, allow_unused=True)

    def of(self, case: Case) -> Sequence[Callable[[], Any]]:
        return (self.forward, self.both) if case.backward else (self.forward,)
