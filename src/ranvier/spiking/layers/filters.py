"""Layers that filter along time, and the neurons that fire on a filtered potential."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ranvier.spiking import arguments, surrogates
from ranvier.spiking.custom import fuse
from ranvier.spiking.layers.base import SequenceLayer
from ranvier.spiking.layers.constants import decay, hold, hold_membrane, hold_time_constant, membrane, scaled
from ranvier.spiking.parallel.functional import fire_at_zero, potential, psn
from ranvier.spiking.response.functional import psp, spike_response
from ranvier.spiking.types import State

_SINGLE_EXP, _ATAN = surrogates.single_exp(), surrogates.atan()


@fuse
def _integrate(x: Any, v: Any, *, decay: Any, gain: Any, bias: Any, floor: Any) -> Any:
    v = decay * v + gain * x + bias
    v = v if floor is None else torch.where(v <= floor, floor, v)
    return v, v


class ExpLeak(SequenceLayer):
    """Leaky integrators that never fire: the output is the potential. The options are those of `LIF`.

    `decay_early` lets the input decay once on entering. `min_v_mem` bounds the output too.
    """

    min_v_mem: float | Tensor | None

    def __init__(
        self,
        tau_mem: float | Tensor,
        *,
        gain: float | Tensor = 1.0,
        bias: float | Tensor = 0.0,
        min_v_mem: float | Tensor | None = None,
        norm_input: bool = False,
        decay_early: bool = False,
        train_taus: bool = True,
        train_alphas: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        hold_membrane(self, tau_mem, gain, bias, norm_input=norm_input, as_decay=train_alphas, train=train_taus)
        hold(self, "min_v_mem", min_v_mem)
        self.decay_early = decay_early

    def leak_arguments(self) -> dict[str, Any]:
        """The `decay`, `gain` and `bias` of v = decay * v + gain * x + bias."""
        terms = membrane(self)
        return terms | {"gain": scaled(terms["decay"], terms["gain"])} if self.decay_early else terms

    def run(self, x: Tensor, lengths: Tensor | None) -> tuple[Tensor, State | None, dict[str, Tensor]]:
        v, final = _integrate(
            x,
            **self.leak_arguments(),
            floor=self.min_v_mem,
            state=None if self.state is None else {"v": self.state.v},
            lengths=lengths,
            time_dim=self.time_dim,
            return_state=self.stateful,
        )
        return v, State(final["v"]) if self.stateful else None, {"v_mem": v}


class _WholeSequence(SequenceLayer):
    """A layer with no state to carry: it sees all of the past that it needs in its input."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if self.stateful:
            raise ValueError(f"{type(self).__name__} cannot be stateful: give it the whole sequence in one call")

    def within(self, sequence: Tensor, lengths: Tensor | None) -> Tensor:
        """`sequence`, with zeros past each sample's length."""
        if lengths is None:
            return sequence
        time_dim, shape = arguments.sequence("x", sequence, self.time_dim)
        steps = torch.arange(sequence.shape[time_dim], device=sequence.device).view(-1, *[1] * len(shape))
        return torch.where(
            (steps < arguments.lengths(lengths, sequence, shape, len(steps))).movedim(0, time_dim), sequence, 0.0
        )


class PSP(_WholeSequence):
    """Filters its input with a post-synaptic potential, as `psp` does. Pass an `nn.Parameter` to train `kernel`."""

    kernel: Tensor

    def __init__(self, kernel: Tensor, **options: Any) -> None:
        super().__init__(**options)
        hold(self, "kernel", kernel)

    def run(self, x: Tensor, lengths: Tensor | None) -> tuple[Tensor, None, dict[str, Tensor]]:
        return self.within(psp(self.within(x, lengths), self.kernel, time_dim=self.time_dim), lengths), None, {}


class SpikeResponse(_WholeSequence):
    """Neurons that fire on an input which is already filtered, say by `PSP` or `ExpLeak`. See `spike_response`.

    Give `tau_mem` for an exponential reset, or `refractory` for any response (an `nn.Parameter` to train it). The
    other options are those of `LIF`. `recordings` holds `v_mem`, the potential that the neurons fired on.
    """

    tau_mem: Any
    alpha_mem: Any
    refractory: Any
    spike_threshold: Any
    subtract: Any
    min_v_mem: Any

    def __init__(
        self,
        tau_mem: float | Tensor | None = None,
        *,
        refractory: Tensor | None = None,
        spike_threshold: float | Tensor = 1.0,
        subtract: float | Tensor | None = None,
        min_v_mem: float | Tensor | None = None,
        max_spikes: int | None = None,
        surrogate: Any = _SINGLE_EXP,
        train_taus: bool = True,
        train_alphas: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if (tau_mem is None) == (refractory is None):
            raise ValueError("give exactly one of tau_mem and refractory")
        hold_time_constant(self, "mem", tau_mem, as_decay=train_alphas, train=train_taus)
        hold(self, "refractory", refractory)
        hold(self, "spike_threshold", spike_threshold)
        hold(self, "subtract", subtract)
        hold(self, "min_v_mem", min_v_mem)
        self.max_spikes, self.surrogate = max_spikes, surrogate

    def run(self, x: Tensor, lengths: Tensor | None) -> tuple[Tensor, None, dict[str, Tensor]]:
        spikes, h = spike_response(
            self.within(x, lengths),
            decay=decay(self.tau_mem, self.alpha_mem),
            refractory=self.refractory,
            threshold=self.spike_threshold,
            subtract=self.subtract,
            floor=self.min_v_mem,
            max_spikes=self.max_spikes,
            surrogate=self.surrogate,
            time_dim=self.time_dim,
        )
        recordings = {"v_mem": self.within(h, lengths)} if self.record_states else {}
        return self.within(spikes, lengths), None, recordings


class PSN(_WholeSequence):
    """Parallel spiking neurons: they fire where `weight @ x + bias`, a product over time, reaches 0. There is no reset.

    The state dict is that of spikingjelly's `PSN`. `recordings` holds `v_mem`, which is `weight @ x + bias`.

    Args:
        steps: The length of every input.
        window: Each step sees only this many steps, up to itself. By default it sees them all, later ones too.
    """

    mask: Tensor | None

    def __init__(self, steps: int, window: int | None = None, *, surrogate: Any = _ATAN, **options: Any) -> None:
        super().__init__(**options)
        if steps < 1 or (window is not None and window < 1):
            raise ValueError(f"steps and window must be positive, got {steps} and {window}")
        bound = 1 / math.sqrt(steps)
        self.weight = nn.Parameter(torch.empty(steps, steps).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.full((steps, 1), -1.0))
        band = None if window is None else torch.ones(steps, steps, dtype=torch.bool).tril().triu(1 - window)
        self.register_buffer("mask", band, persistent=False)
        self.surrogate = surrogate

    def run(self, x: Tensor, lengths: Tensor | None) -> tuple[Tensor, None, dict[str, Tensor]]:
        time_dim, _ = arguments.sequence("x", x, self.time_dim)
        steps = len(self.weight)
        if x.shape[time_dim] != steps:
            raise ValueError(f"x must have {steps} steps on axis {time_dim}, got shape {tuple(x.shape)}")
        x, weight = self.within(x, lengths), self.weight if self.mask is None else self.weight * self.mask
        spikes = psn(x, weight, self.bias.view(-1), surrogate=self.surrogate, time_dim=time_dim)
        if not self.record_states:
            return self.within(spikes, lengths), None, {}
        h = potential(x, weight, self.bias.view(-1), time_dim)
        return self.within(spikes, lengths), None, {"v_mem": self.within(h, lengths)}


class SlidingPSN(_WholeSequence):
    """Parallel spiking neurons for any length: one trained `weight` over the last `window` steps, the latest last.

    It loads the state dict of spikingjelly's `SlidingPSN`. `recordings` holds `v_mem`, the filtered input plus `bias`.
    """

    def __init__(self, window: int, *, surrogate: Any = _ATAN, **options: Any) -> None:
        super().__init__(**options)
        if window < 1:
            raise ValueError(f"window must be positive, got {window}")
        self.weight = nn.Parameter(2.0 ** torch.arange(1.0 - window, 1.0))
        self.bias = nn.Parameter(torch.tensor([-1.0]))
        self.surrogate = surrogate

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        # spikingjelly's bias has no axis. Ours has one, which FSDP needs.
        if f"{prefix}bias" in state_dict:
            state_dict[f"{prefix}bias"] = state_dict[f"{prefix}bias"].reshape(-1)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def run(self, x: Tensor, lengths: Tensor | None) -> tuple[Tensor, None, dict[str, Tensor]]:
        h = psp(self.within(x, lengths), self.weight.flip(0), time_dim=self.time_dim)
        spikes = self.within(fire_at_zero(h, self.bias, self.surrogate, self.time_dim), lengths)
        return spikes, None, {"v_mem": self.within(h + self.bias, lengths)} if self.record_states else {}
