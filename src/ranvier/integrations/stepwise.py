"""Constructors that turn a one-step layer of snntorch or norse into our multi-step `LIF`, on (time, batch, ...)."""

import inspect
from typing import Any

from torch import Tensor, nn

from ranvier.integrations.hosts import package_of, version_obstacle
from ranvier.spiking import LIF, State, surrogates
from ranvier.spiking.layers.constants import hold

# The name of snntorch's factory, then ours and the argument that they share.
_SNNTORCH_SURROGATES: dict[str, tuple[Any, str]] = {
    "atan": (surrogates.atan, "alpha"),
    "sigmoid": (surrogates.sigmoid, "slope"),
    "fast_sigmoid": (surrogates.fast_sigmoid, "slope"),
}
_NORSE_CONSTANTS = ("tau_mem_inv", "tau_syn_inv", "v_leak", "v_th", "v_reset")


def from_snntorch(layer: nn.Module, **options: Any) -> LIF:
    """The `LIF` that does to a whole sequence what snntorch's `Leaky` or `Synaptic` does in a loop, from rest.

    It shares `layer`'s Parameters. `options` are those of `SequenceLayer`, with `time_dim=0` by default.
    Settings that cannot be matched exactly raise a `ValueError`.
    """
    source: Any = _checked(layer, "snntorch", ("Leaky", "Synaptic"))
    synaptic, mechanism = type(layer).__name__ == "Synaptic", source.reset_mechanism
    graded = source.graded_spikes_factor
    _refuse(source.inhibition, "inhibition")
    _refuse(source.state_quant, "state_quant")
    _refuse(graded.requires_grad or (graded != 1).any(), "graded_spikes_factor")
    _refuse(synaptic and mechanism == "zero", "Synaptic's zero reset, which also discards the next step's input")
    _refuse(mechanism == "subtract" and not source.reset_delay, "reset_delay=False, which skips some subtractions")
    lif = LIF(
        1.0,
        spike_threshold=source.threshold,
        max_spikes=1,
        strict=True,
        reset={"subtract": "delayed", "zero": "value", "none": "none"}[mechanism],
        detach_reset=source.reset_delay,
        surrogate=_snntorch_surrogate(source.spike_grad),
        norm_input=False,
        decay_early=False,
        train_taus=False,
        train_alphas=True,
        **{"time_dim": 0, **options},
    )
    for name, decay in {"alpha_mem": source.beta, "alpha_syn": source.alpha if synaptic else None}.items():
        delattr(lif, name)
        hold(lif, name, decay)
    return lif


def _snntorch_surrogate(function: Any) -> Any:
    factory = getattr(function, "__qualname__", type(function).__name__).partition(".")[0]
    _refuse(package_of(function) != "snntorch" or factory not in _SNNTORCH_SURROGATES, f"the spike_grad {factory}")
    make, argument = _SNNTORCH_SURROGATES[factory]
    return make(float(inspect.getclosurevars(function).nonlocals[argument]))


def from_norse(layer: nn.Module, **options: Any) -> LIF:
    """The `LIF` that does to a whole sequence what norse's `LIFCell`, `LIF` or `LIFBoxCell` does, from rest.

    It shares any Parameters among `layer.p`. `options` are those of `SequenceLayer`, with `time_dim=0` by default.
    Settings that cannot be matched exactly raise a `ValueError`.
    """
    source: Any = _checked(layer, "norse", ("LIFCell", "LIF", "LIFBoxCell"))
    p = source.p
    _refuse(p.method not in ("super", "triangle"), f"the method {p.method!r}")
    reset = getattr(p, "reset_method", None)
    resets = {"reset_value": "value", "reset_subtract": "subtract"}
    _refuse(reset and (package_of(reset) != "norse" or reset.__name__ not in resets), "a custom reset_method")
    return NorseLIF(
        {name: getattr(p, name, None) for name in _NORSE_CONSTANTS},
        source.dt,
        reset=resets[reset.__name__] if reset else "value",
        # norse's "super" surrogate ignores its alpha.
        surrogate=surrogates.fast_sigmoid(1.0) if p.method == "super" else surrogates.triangle(1.0, float(p.alpha)),
        **{"time_dim": 0, **options},
    )


class NorseLIF(LIF):
    """A `LIF` that holds norse's constants, so that training them takes the same steps as it does there."""

    def __init__(self, constants: dict[str, Any], dt: float, **options: Any) -> None:
        super().__init__(1.0, max_spikes=1, strict=True, train_taus=False, **options)
        self.dt = dt
        for name, value in constants.items():
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                _refuse(value.requires_grad, f"a {name} that requires a gradient but is no nn.Parameter")
                # norse leaves fixed scalars on the CPU beside a GPU input, which only numbers may do here.
                value = value.item() if value.ndim == 0 else value
            hold(self, name, value)

    def neuron_arguments(self: Any) -> dict[str, Any]:
        leak = self.dt * self.tau_mem_inv
        return super().neuron_arguments() | {
            "decay": 1 - leak,
            "gain": leak,
            "bias": leak * self.v_leak,
            "synapse_decay": None if self.tau_syn_inv is None else 1 - self.dt * self.tau_syn_inv,
            "threshold": self.v_th,
            "reset_value": self.v_reset,
        }

    def initial_state(self: Any) -> State:
        # norse starts from v_leak, and sends it no gradient that way.
        return self.state or State(self.v_leak.detach() if isinstance(self.v_leak, Tensor) else self.v_leak)

    def extra_repr(self) -> str:
        return f"dt={self.dt}, reset={self.reset!r}, time_dim={self.time_dim}"


def _checked(layer: nn.Module, package: str, names: tuple[str, ...]) -> nn.Module:
    kind = type(layer)
    if package_of(kind) != package or kind.__name__ not in names:
        raise TypeError(f"layer must be {package}'s {' or '.join(names)}, got {kind.__module__}.{kind.__name__}")
    if obstacle := version_obstacle(package):
        raise ValueError(obstacle)
    return layer


def _refuse(present: Any, setting: str) -> None:
    if present:
        raise ValueError(f"layer has {setting}: no fused layer matches that exactly")
