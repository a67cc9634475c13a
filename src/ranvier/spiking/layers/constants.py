"""A layer's constants, each held as a Parameter (trained), a buffer (a fixed tensor) or a plain number."""

import math
from typing import Any

import torch
from torch import Tensor, nn

# exp(-1/tau) is 0 in float32 well above this, and 1/tau^2 in its gradient is still finite.
_SHORTEST_TAU = 1e-3


def hold(layer: nn.Module, name: str, value: float | Tensor | None, *, train: bool = False) -> None:
    """Store `value` on `layer`. A Parameter is kept as it is, so that layers can share it."""
    if value is None or isinstance(value, nn.Parameter):
        setattr(layer, name, value)
    elif isinstance(value, int | float) and not train:
        setattr(layer, name, float(value))
    elif train:
        # FSDP cannot shard a Parameter that has no axis.
        setattr(layer, name, nn.Parameter(torch.atleast_1d(_floating(value).detach()).clone()))
    else:
        layer.register_buffer(name, _floating(value).detach().clone())


def hold_time_constant(layer: nn.Module, part: str, tau: float | Tensor | None, *, as_decay: bool, train: bool) -> None:
    """Store a time constant, counted in steps, as `tau_<part>` or as its decay `alpha_<part>`; the other is None."""
    if tau is not None:
        values = _floating(tau)
        if not values.is_meta and not bool((values > 0).all()):
            raise ValueError(f"tau_{part} must be positive, got {values.min().item()}")
        if as_decay:
            train = tau.requires_grad if isinstance(tau, nn.Parameter) else train
            tau = _decay_of(tau if isinstance(tau, int | float) else values)
    hold(layer, f"tau_{part}", None if as_decay else tau, train=train)
    hold(layer, f"alpha_{part}", tau if as_decay else None, train=train)


def hold_membrane(
    layer: Any,
    tau: float | Tensor,
    gain: float | Tensor,
    bias: float | Tensor,
    *,
    norm_input: bool,
    as_decay: bool,
    train: bool,
) -> None:
    """Store what `membrane` reads. An infinite `tau` means no leak, and is not trained."""
    leaks = not (isinstance(tau, float) and tau == math.inf)
    if norm_input and not leaks:
        raise ValueError("norm_input scales the input to 0 when tau_mem is infinite: pass norm_input=False")
    hold_time_constant(layer, "mem", tau, as_decay=as_decay, train=train and leaks)
    hold(layer, "gain", gain)
    hold(layer, "bias", bias)
    layer.norm_input = norm_input


def membrane(layer: Any) -> dict[str, Any]:
    """The `decay`, `gain` and `bias` of v = decay * v + gain * input + bias."""
    kept: Any = decay(layer.tau_mem, layer.alpha_mem)
    gain = scaled(1.0 - kept, layer.gain) if layer.norm_input else layer.gain
    return {"decay": kept, "gain": gain, "bias": layer.bias}


def scaled(value: Any, factor: float | Tensor) -> Any:
    """`value * factor`, with no kernel launched for a plain 1."""
    return value if isinstance(factor, float) and factor == 1.0 else value * factor


def decay(tau: float | Tensor | None, alpha: float | Tensor | None) -> float | Tensor | None:
    """The decay per step, from whichever form is held: within [0, 1] wherever an optimiser has taken that form."""
    if tau is not None:
        return _decay_of(_unboxed(tau))
    if not isinstance(alpha, Tensor):
        return alpha
    # The gradient passes the clamp, or a decay that once overshot could never come back.
    alpha = _widened(_unboxed(alpha))
    fixed = alpha.detach()
    return fixed.clamp(0.0, 1.0) + (alpha - fixed)


def _unboxed(value: Any) -> Any:
    return value.view(()) if isinstance(value, Tensor) and value.shape == (1,) else value


def _decay_of(tau: float | Tensor) -> float | Tensor:
    if isinstance(tau, Tensor):
        return _widened(tau).clamp_min(_SHORTEST_TAU).reciprocal().neg().exp()
    return math.exp(-1.0 / tau)


def _widened(value: Tensor) -> Tensor:
    # In bfloat16 the decay of any tau above 500 would round to 1.
    return value.float() if value.element_size() < 4 else value


def _floating(value: float | Tensor) -> Tensor:
    tensor = torch.as_tensor(value)
    return tensor if tensor.is_floating_point() else tensor.to(torch.get_default_dtype())
