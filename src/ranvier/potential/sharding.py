"""The sharding rule: the potential is independent along every axis of `x`."""

from typing import Any

from torch import Tensor

from ranvier.runtime.sharding import Rule, letters


def mixture_potential(call: Any) -> Rule:
    axes = "bc" + letters(call.x.ndim - 2)
    widths = "c" if isinstance(call.widths, Tensor) and call.widths.ndim == 1 else "bc."
    return Rule({"x": axes, "weights": "bc.", "means": "bc.", "widths": widths}, (axes, axes))
