"""spikingjelly's neurons in multi-step mode."""

from collections.abc import Callable
from typing import Any

from spikingjelly.activation_based import neuron as nodes
from spikingjelly.activation_based import surrogate
from torch import Tensor

from ranvier.integrations.fused import Fused, owned
from ranvier.spiking import State, fuse, neuron, spike, surrogates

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

    def run(self, x: Tensor, state: dict[str, Any], surrogate: Any) -> tuple[Tensor, Tensor | None, dict[str, Any]]:
        """The spikes, the potentials if `store_v_seq`, and the final state by the host's names."""
        raise NotImplementedError

    def multi_step_forward(self: Any, x_seq: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or self.obstacle(self):
            return super().multi_step_forward(x_seq, *args, **kwargs)  # type: ignore[misc]
        state, slope = self._memories, self.surrogate_function
        if any(isinstance(part, Tensor) for part in state.values()):
            state = dict(zip(state, self.materialize_states((x_seq,), tuple(state.values()), "m"), strict=True))
        spikes, self.v_seq, final = self.run(x_seq, state, _SURROGATES[type(slope)](slope.alpha))
        self._memories.update({name: owned(part.to(x_seq.dtype)) for name, part in final.items()})
        return spikes


class _Linear(_Node):
    def leak(self) -> float | Tensor | None:
        """1 / tau, or None for no leak."""
        return None

    def run(self: Any, x: Tensor, state: dict[str, Any], surrogate: Any) -> Any:
        leak, rest = self.leak(), self.v_reset
        out: Any = neuron(
            x,
            decay=1.0 if leak is None else 1 - leak,
            gain=leak if leak is not None and self.decay_input else 1.0,
            bias=leak * rest if leak is not None and rest else 0.0,
            threshold=self.v_threshold,
            reset="subtract" if rest is None else "value",
            reset_value=rest or 0.0,
            detach_reset=self.detach_reset,
            surrogate=surrogate,
            state=State(state["v"]),
            record=("v",) if self.store_v_seq else (),
        )
        return out.spikes, out.v, {"v": out.state.v}


class IFNode(_Linear, nodes.IFNode):
    pass


class LIFNode(_Linear, nodes.LIFNode):
    def leak(self) -> float:
        return 1 / self.tau


class ParametricLIFNode(_Linear, nodes.ParametricLIFNode):
    def leak(self) -> Tensor:
        return self.w.sigmoid()


def _fire(h: Any, threshold: Any, reset: Any, options: Any, scale: Any = 1.0) -> tuple[Any, ...]:
    """The spikes, then the potential after the reset: twice if it is also an output."""
    surrogate, detach, record = options
    spikes = spike(h, threshold, surrogate)
    fired = spikes.detach() if detach else spikes
    v = (h - fired * threshold) / scale if reset is None else (1 - fired) * (h / scale) + fired * reset
    return (spikes, v, v) if record else (spikes, v)


@fuse
def _quadratic(x, v, *, tau, a0, v_rest, v_c, v_threshold, v_reset, options):
    return _fire(v + (x + a0 * (v - v_rest) * (v - v_c)) / tau, v_threshold, v_reset, options)


@fuse
def _exponential(x, v, *, tau, v_rest, theta_rh, delta_T, v_threshold, v_reset, options):
    upswing = delta_T * ((v - theta_rh) / delta_T).exp()
    return _fire(v + (x + v_rest - v + upswing) / tau, v_threshold, v_reset, options)


@fuse
def _izhikevich(x, v, w, *, tau, a0, v_rest, v_c, tau_w, a, b, v_threshold, v_reset, options):
    h = v + (x - w + a0 * (v - v_rest) * (v - v_c)) / tau
    fired = _fire(h, v_threshold, v_reset, options)
    return *fired, w + (a * (h - v_rest) - w) / tau_w + b * fired[0]


@fuse
def _scaled(x, v, *, k, tau, decay_input, scale_reset, v_threshold, v_reset, options):
    h = v - (v if v_reset is None else v - v_reset) / tau + (x / tau if decay_input else x)
    return _fire((k * h).relu(), v_threshold, v_reset, options, k if scale_reset else 1.0)


class _Stepped(_Node):
    #: Its parameters are named as the host's attributes are.
    fused_step: Any

    def run(self: Any, x: Tensor, state: dict[str, Any], surrogate: Any) -> Any:
        constants = {name: getattr(self, name) for name in self.fused_step.parameter_names if name != "options"}
        options = (surrogate, self.detach_reset, self.store_v_seq)
        spikes, *recorded, final = self.fused_step(x, state=state, options=options, **constants)
        return spikes, recorded[0] if recorded else None, final


class QIFNode(_Stepped, nodes.QIFNode):
    fused_step = _quadratic


class EIFNode(_Stepped, nodes.EIFNode):
    fused_step = _exponential


class IzhikevichNode(_Stepped, nodes.IzhikevichNode):
    fused_step = _izhikevich


class KLIFNode(_Stepped, nodes.KLIFNode):
    fused_step = _scaled
