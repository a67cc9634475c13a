"""spikingjelly's IF, LIF and parametric LIF neurons in multi-step mode."""

from collections.abc import Callable
from typing import Any

from spikingjelly.activation_based import neuron as nodes
from spikingjelly.activation_based import surrogate
from torch import Tensor

from ranvier.integrations.fused import Fused, owned
from ranvier.spiking import State, neuron, surrogates

# Each takes the host's `alpha`.
_SURROGATES: dict[type, Callable[[float], Any]] = {
    surrogate.Sigmoid: surrogates.sigmoid,
    surrogate.ATan: surrogates.atan,
    surrogate.Erf: surrogates.erf,
    surrogate.PiecewiseExp: surrogates.exp,
    surrogate.PiecewiseQuadratic: lambda alpha: surrogates.triangle(alpha, alpha),
    surrogate.SoftSign: lambda alpha: surrogates.fast_sigmoid(alpha, alpha / 2),
    surrogate.SuperSpike: lambda alpha: surrogates.fast_sigmoid(1.0, alpha),
}


class _Node(Fused):
    @staticmethod
    def obstacle(layer: Any) -> str | None:
        slope = layer.surrogate_function
        if layer.step_mode != "m":
            return "it takes one step a call; set step_mode='m' first"
        if type(slope) not in _SURROGATES or not isinstance(slope.alpha, int | float):
            return f"its surrogate, {type(slope).__name__}, has no fused form"
        if not slope.spiking:
            return "its surrogate has spiking=False"
        if layer._neuron_precision is not None:
            return "it has its own precision settings"
        return None

    def leak(self) -> float | Tensor | None:
        """1 / tau, or None for no leak."""
        return None

    def multi_step_forward(self: Any, x_seq: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or self.obstacle(self):
            return super().multi_step_forward(x_seq, *args, **kwargs)  # type: ignore[misc]
        v = self.v
        if isinstance(v, Tensor):
            (v,) = self.materialize_states((x_seq,), (v,), "m")
        leak, rest, slope = self.leak(), self.v_reset, self.surrogate_function
        out: Any = neuron(
            x_seq,
            decay=1.0 if leak is None else 1 - leak,
            gain=leak if leak is not None and self.decay_input else 1.0,
            bias=leak * rest if leak is not None and rest else 0.0,
            threshold=self.v_threshold,
            reset="subtract" if rest is None else "value",
            reset_value=rest or 0.0,
            detach_reset=self.detach_reset,
            surrogate=_SURROGATES[type(slope)](slope.alpha),
            state=State(v),
            record=("v",) if self.store_v_seq else (),
        )
        self.v, self.v_seq = owned(out.state.v.to(x_seq.dtype)), out.v
        return out.spikes


class IFNode(_Node, nodes.IFNode):
    pass


class LIFNode(_Node, nodes.LIFNode):
    def leak(self) -> float:
        return 1 / self.tau


class ParametricLIFNode(_Node, nodes.ParametricLIFNode):
    def leak(self) -> Tensor:
        return self.w.sigmoid()
