"""Integrate-and-fire layers, with and without a leak."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ranvier.spiking import surrogates
from ranvier.spiking.functional import neuron
from ranvier.spiking.layers.base import SequenceLayer
from ranvier.spiking.layers.constants import decay, hold, hold_membrane, hold_time_constant, membrane
from ranvier.spiking.types import State

_DEFAULT_SURROGATE = surrogates.single_exp(0.5, 1.0)
_RECORDING_NAMES = {"v": "v_mem", "i": "i_syn"}


class LIF(SequenceLayer):
    """Leaky integrate-and-fire neurons on (batch, time, ...), with the defaults of EXODUS and sinabs.

    Each constant is a number or a tensor that broadcasts against one step, (batch, ...). Pass an `nn.Parameter` to
    train any of them. `recordings` holds `v_mem` (after the reset) and, with a synapse, `i_syn`.

    Args:
        tau_mem: The membrane's time constant in steps. Its decay per step is exp(-1 / tau_mem).
        tau_syn: The time constant of a synaptic current that filters the input, or None for no synapse.
        gain: Multiplies the input, on top of `norm_input`.
        bias: Is added to the potential at each step.
        spike_threshold: The potential at which a neuron fires.
        tau_adapt: Turns on adaptation. See `ALIF`.
        adapt_scale: See `ALIF`.
        detach_threshold: Pass the threshold no gradient through the surrogate, as sinabs does.
        max_spikes: The most spikes in one step: 1 for binary spikes, None for no cap.
        reset: "subtract", "value", "delayed" or "none", as in `neuron`.
        subtract: What one spike takes from the potential; the threshold by default.
        reset_value: The potential after a spike with `reset="value"`.
        detach_reset: Pass no gradient through the reset.
        strict: Fire above the threshold only, not at it.
        min_v_mem: A lower bound on the potential.
        floor_at: Apply that bound before firing ("pre") or after the reset ("post").
        refractory_steps: For how many steps after a spike a neuron holds its potential and is silent.
        surrogate: The gradient of the spike, from `surrogates`.
        norm_input: Scale the input by 1 - decay, so that a constant input is also the resting potential.
        decay_early: Let the input decay once on entering the synapse.
        train_taus: Train the time constants. Fixed scalar ones cost nothing per call.
        train_alphas: Hold the decays (`alpha_mem`, `alpha_syn`) instead of the time constants. They act as if clamped
            to [0, 1].
        **options: The layout, state and recording options of `SequenceLayer`.
    """

    tau_syn: float | Tensor | None
    alpha_syn: float | Tensor | None
    tau_adapt: float | Tensor | None
    alpha_adapt: float | Tensor | None

    def __init__(
        self,
        tau_mem: float | Tensor,
        tau_syn: float | Tensor | None = None,
        *,
        gain: float | Tensor = 1.0,
        bias: float | Tensor = 0.0,
        spike_threshold: float | Tensor = 1.0,
        tau_adapt: float | Tensor | None = None,
        adapt_scale: float | Tensor = 1.8,
        detach_threshold: bool = False,
        max_spikes: int | None = None,
        reset: str = "subtract",
        subtract: float | Tensor | None = None,
        reset_value: float | Tensor = 0.0,
        detach_reset: bool = False,
        strict: bool = False,
        min_v_mem: float | Tensor | None = None,
        floor_at: str = "pre",
        refractory_steps: int = 0,
        surrogate: Any = _DEFAULT_SURROGATE,
        norm_input: bool = True,
        decay_early: bool = True,
        train_taus: bool = True,
        train_alphas: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if tau_mem is None:
            raise TypeError("tau_mem must be a number or a tensor, got None: use IAF for neurons with no leak")
        hold_membrane(self, tau_mem, gain, bias, norm_input=norm_input, as_decay=train_alphas, train=train_taus)
        hold_time_constant(self, "syn", tau_syn, as_decay=train_alphas, train=train_taus)
        hold_time_constant(self, "adapt", tau_adapt, as_decay=train_alphas, train=train_taus)
        hold(self, "adapt_scale", adapt_scale if tau_adapt is not None else None)
        hold(self, "spike_threshold", spike_threshold)
        hold(self, "subtract", subtract)
        hold(self, "reset_value", reset_value)
        hold(self, "min_v_mem", min_v_mem)
        self.max_spikes = max_spikes
        self.reset = reset
        self.detach_reset = detach_reset
        self.strict = strict
        self.floor_at = floor_at
        self.refractory_steps = refractory_steps
        self.surrogate = surrogate
        self.detach_threshold = detach_threshold
        self.decay_early = decay_early

    def neuron_arguments(self) -> dict[str, Any]:
        """The keywords of `neuron` that describe this layer's dynamics. A variant of the neuron extends them."""
        synapse, adaptation = decay(self.tau_syn, self.alpha_syn), decay(self.tau_adapt, self.alpha_adapt)
        return {
            **membrane(self),
            "adapt_decay": adaptation,
            "adapt_gain": 0.0 if adaptation is None else self.adapt_scale,
            "detach_threshold": self.detach_threshold,
            "synapse_decay": synapse,
            "synapse_gain": synapse if self.decay_early and synapse is not None else 1.0,
            "threshold": self.spike_threshold,
            "max_spikes": self.max_spikes,
            "strict": self.strict,
            "reset": self.reset,
            "subtract": self.subtract,
            "reset_value": self.reset_value,
            "detach_reset": self.detach_reset,
            "floor": self.min_v_mem,
            "floor_at": self.floor_at,
            "refractory_steps": self.refractory_steps,
            "surrogate": self.surrogate,
        }

    def initial_state(self) -> State | None:
        """Where the next call starts. A variant whose rest is not 0 overrides this."""
        return self.state

    def run(self, x: Tensor, lengths: Tensor | None) -> tuple[Tensor, State | None, dict[str, Tensor]]:
        arguments = self.neuron_arguments()
        record: tuple[str, ...] = ()
        if self.record_states:
            record = ("v",) if arguments["synapse_decay"] is None else ("v", "i")
        out = neuron(
            x,
            state=self.initial_state(),
            lengths=lengths,
            time_dim=self.time_dim,
            record=record,
            return_state=self.stateful,
            **arguments,
        )
        return out.spikes, out.state, {_RECORDING_NAMES[name]: getattr(out, name) for name in record}

    def extra_repr(self) -> str:
        names = ("tau_mem", "alpha_mem", "tau_syn", "alpha_syn", "spike_threshold", "min_v_mem", "max_spikes", "reset")
        settings = {name: getattr(self, name) for name in (*names, "time_dim", "batch_size", "num_timesteps")}
        return ", ".join(f"{name}={_brief(value)}" for name, value in settings.items() if value is not None)


class IAF(LIF):
    """Integrate-and-fire neurons with no leak. It takes the keywords of `LIF`, except `tau_mem` and `norm_input`."""

    def __init__(self, spike_threshold: float | Tensor = 1.0, **options: Any) -> None:
        super().__init__(math.inf, spike_threshold=spike_threshold, norm_input=False, **options)


class ALIF(LIF):
    """LIF neurons whose threshold rises with their recent spikes. It takes the keywords of `LIF`.

    The threshold is `spike_threshold + adapt_scale * z`, where z is the mean of the spikes over about `tau_adapt`
    steps. Spikes are binary by default.
    """

    def __init__(
        self,
        tau_mem: float | Tensor,
        tau_adapt: float | Tensor,
        tau_syn: float | Tensor | None = None,
        *,
        max_spikes: int | None = 1,
        **options: Any,
    ) -> None:
        super().__init__(tau_mem, tau_syn, tau_adapt=tau_adapt, max_spikes=max_spikes, **options)


class RecurrentLIF(LIF):
    """LIF neurons that also receive their own layer's last spikes. It takes the keywords of `LIF`, `tau_adapt` too.

    Args:
        rec_connect: The number of neurons, a square weight matrix, or a square `nn.Linear` to share. It is held as
            the `nn.Linear` `rec_connect`, whose weight and bias are read but whose forward is never called.
    """

    def __init__(
        self,
        tau_mem: float | Tensor,
        rec_connect: int | Tensor | nn.Module,
        tau_syn: float | Tensor | None = None,
        **options: Any,
    ) -> None:
        super().__init__(tau_mem, tau_syn, **options)
        if isinstance(rec_connect, int):
            rec_connect = nn.Linear(rec_connect, rec_connect, bias=False)
        elif isinstance(rec_connect, Tensor) and rec_connect.ndim == 2:
            weight, rec_connect = rec_connect, nn.Linear(rec_connect.shape[1], len(rec_connect), False, device="meta")
            rec_connect.weight = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight.detach().clone())
        if not isinstance(rec_connect, nn.Linear) or rec_connect.in_features != rec_connect.out_features:
            got = f"shape {tuple(rec_connect.shape)}" if isinstance(rec_connect, Tensor) else repr(rec_connect)
            raise TypeError(f"rec_connect must be a size, a square matrix or a square nn.Linear, got {got}")
        self.rec_connect = rec_connect

    def neuron_arguments(self) -> dict[str, Any]:
        return super().neuron_arguments() | {"recurrent": self.rec_connect.weight}

    def run(self, x: Tensor, lengths: Tensor | None) -> tuple[Tensor, State | None, dict[str, Tensor]]:
        bias, time_last = self.rec_connect.bias, self.time_dim in (-1, x.ndim - 1)
        if x.ndim < 2 or x.shape[-1 - time_last] != self.rec_connect.in_features:
            raise ValueError(f"x must have {self.rec_connect.in_features} neurons, got shape {tuple(x.shape)}")
        if bias is not None:
            x = torch.add(x, bias[:, None] if time_last else bias).to(x.dtype)
        return super().run(x, lengths)


def _brief(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    return (
        f"{value.item():g}"
        if value.numel() == 1 and type(value) in (Tensor, nn.Parameter) and not value.is_meta
        else f"tensor{list(value.shape)}"
    )
