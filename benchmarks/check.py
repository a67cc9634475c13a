"""Compares outputs and gradients with the reference in float64."""

import math
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from benchmarks.case import Case, Inputs, Setup, Window
from benchmarks.passes import Passes, make_inputs, tensors

TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 1e-4, torch.float64: 1e-9}


class Checker:
    """Runs the reference once, and then measures any implementation against it."""

    def __init__(self, case: Case, inputs: Inputs) -> None:
        self.case = case
        self.window = case.check_on if isinstance(case.check_on, Window) else None
        self.inputs = self._reduced(inputs)
        dtypes = {t.dtype.to_real() for t in tensors(inputs)} & TOLERANCES.keys() or {torch.float32}
        self.tolerance = case.tolerance or max(TOLERANCES[dtype] for dtype in dtypes)
        if case.reference is None:
            return
        wide = {name: tree_map_only(torch.Tensor, _widen, self._cut_input(name, v)) for name, v in self.inputs.items()}
        with torch.set_grad_enabled(case.backward):
            outputs = tensors(case.reference(**wide))
        self.outputs = [t.detach() for t in outputs]
        # bfloat16 values are exact in every dtype that they are cast to.
        self.incoming = [torch.randn(t.shape, device=t.device).bfloat16().to(t.dtype) for t in outputs]
        self.gradients = _gradients(outputs, wide, self.incoming) if case.backward else {}

    def error(self, setup: Setup) -> float:
        """The worst relative error in the outputs of both passes and in the gradients."""
        if not self.case.backward:  # such work may update its inputs, as a decoding step does
            self.inputs = self._reduced(make_inputs(self.case))
        if self.case.check is not None:
            return float(self.case.check(**self.inputs))
        passes = Passes(setup, self.inputs)
        pairs = list(zip(self._cut_outputs(passes.forward()), self.outputs, strict=True))
        if self.case.backward:
            outputs = self._cut_outputs(passes.call.run())
            pairs += zip(outputs, self.outputs, strict=True)
            own = {id(t) for t in passes.wrt}
            wanted = {name: v for name, v in self.inputs.items() if any(id(t) in own for t in tensors(v))}
            for name, found in _gradients(outputs, wanted, self.incoming).items():
                pairs += zip(self._cut_input(name, found), self.gradients[name], strict=True)
        return max(relative_error(*pair) for pair in pairs)

    def _reduced(self, inputs: Inputs) -> Inputs:
        return self.case.check_on(inputs) if callable(self.case.check_on) else inputs

    def _cut_input(self, name: str, value: Any) -> Any:
        window = self.window
        if window is None or name not in window.inputs:
            return value
        return tree_map_only(torch.Tensor, lambda t: _tail(t, window.inputs[name], window.size), value)

    def _cut_outputs(self, value: Any) -> list[torch.Tensor]:
        outputs = tensors(value)[: len(self.outputs)]
        if self.window is None:
            return outputs
        axes = self.window.outputs
        axes = [axes] * len(outputs) if isinstance(axes, int) else axes
        return [_tail(t, axis, self.window.size) for t, axis in zip(outputs, axes, strict=False)]


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """RMS error over the expected RMS; infinite for a NaN or another shape."""
    if found.shape != expected.shape:
        return math.inf
    wide = expected.detach().to(torch.promote_types(expected.dtype, torch.float64))
    error = float((found.detach().to(wide.dtype) - wide).norm()) / (float(wide.norm()) or 1.0)
    return math.inf if math.isnan(error) else error


def _gradients(outputs: list[torch.Tensor], inputs: Inputs, incoming: list[torch.Tensor]) -> Inputs:
    leaves = {name: [t for t in tensors(value) if t.requires_grad] for name, value in inputs.items()}
    if not tensors(leaves):
        return {}
    live = [(t, g.to(t.dtype)) for t, g in zip(outputs, incoming, strict=True) if t.requires_grad]
    found = iter(
        torch.autograd.grad([t for t, _ in live], tensors(leaves), [g for _, g in live], materialize_grads=True)
    )
    return {name: [next(found) for _ in group] for name, group in leaves.items()}


def _tail(tensor: torch.Tensor, axis: int, size: int) -> torch.Tensor:
    size = min(size, tensor.shape[axis])
    return tensor.narrow(axis, -size, size)


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor
    wide = tensor.detach().to(torch.complex128 if tensor.is_complex() else torch.float64)
    return wide.requires_grad_(tensor.requires_grad)
