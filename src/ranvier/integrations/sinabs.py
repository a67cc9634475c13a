"""sinabs' neurons. Its quirks are kept: float32 spikes, and how it starts and resizes state."""

from typing import Any

import torch
from sinabs import activation, layers
from torch import Tensor, nn

from ranvier.integrations.fused import Fused, is_plain, owned
from ranvier.spiking import State, neuron, surrogates

# Each takes the fields of sinabs' dataclass, in their order.
_SURROGATES: dict[type, Any] = {
    activation.SingleExponential: surrogates.single_exp,
    activation.PeriodicExponential: surrogates.periodic_exp,
    activation.Heaviside: surrogates.step,
    activation.Gaussian: surrogates.gaussian,
    activation.MultiGaussian: surrogates.multi_gaussian,
}


class _Neurons(Fused):
    @staticmethod
    def obstacle(layer: Any) -> str | None:
        recurrent, adaptive = hasattr(layer, "rec_connect"), isinstance(layer, layers.ALIF)
        if recurrent and not is_plain(layer.rec_connect, nn.Linear):
            return "rec_connect is not a plain nn.Linear"
        if layer.record_states and (recurrent or adaptive):
            return "with record_states, sinabs records the next step's potential for this kind of layer"
        if layer.spike_fn is None:
            return "it has no spike_fn" if recurrent or adaptive else None
        spike, reset, surrogate = layer.spike_fn, layer.reset_fn, layer.surrogate_grad_fn
        if spike not in (activation.SingleSpike, activation.MultiSpike) and type(spike) is not activation.MaxSpike:
            return "it has a custom spike_fn"
        if type(reset) not in (activation.MembraneSubtract, activation.MembraneReset):
            return "it has a custom reset_fn"
        if type(reset) is activation.MembraneReset and (isinstance(reset.reset_value, Tensor) or reset.reset_value):
            return "sinabs adds a non-zero reset_value at every step"
        if type(surrogate) not in _SURROGATES or not all(isinstance(v, int | float) for v in vars(surrogate).values()):
            return "it has a custom surrogate_grad_fn"
        return None

    def forward(self: Any, input_data: Tensor) -> Tensor:
        if self.obstacle(self) or (hasattr(self, "rec_connect") and input_data.ndim != 3):
            return super().forward(input_data)  # type: ignore[misc]
        _fit_state(self, (input_data.shape[0], *input_data.shape[2:]))
        x = input_data
        if not x.is_floating_point() or self.record_states or self.spike_fn is None:
            x = x.to(torch.promote_types(x.dtype, self.v_mem.dtype))
        output = _adaptive(self, x) if isinstance(self, layers.ALIF) else _leaky(self, x)
        self.firing_rate = output.mean()
        return output


def _fit_state(layer: Any, shape: tuple[int, ...]) -> None:
    if layer.state_has_shape(shape):
        return
    resamples = not isinstance(layer, layers.ALIF | layers.LIFRecurrent)
    if resamples and layer.is_state_initialised() and layer.has_trailing_dimension(shape[1:]):
        layer.handle_state_batch_size_mismatch(shape[0])
    else:
        layer.init_state_with_shape(shape)


def _leaky(layer: Any, x: Tensor) -> Tensor:
    decay = 1.0 if isinstance(layer, layers.IAF | layers.IAFRecurrent) else layer.alpha_mem_calculated
    synapse, silent = layer.alpha_syn_calculated, layer.spike_fn is None
    recorded = {"v_mem": "v"} if synapse is None else {"v_mem": "v", "i_syn": "i"}
    recorded = recorded if layer.record_states else {}
    out = _run(
        layer,
        x,
        State(layer.v_mem, None if synapse is None else layer.i_syn),
        (*recorded.values(), *(("h",) if silent else ())),
        decay=decay,
        gain=1 - decay if layer.norm_input else 1.0,
        synapse_decay=synapse,
        synapse_gain=1.0 if synapse is None else synapse,
        threshold=1.0 if silent else layer.spike_threshold,
    )
    layer.v_mem, layer.i_syn = owned(out.state.v), owned(out.state.i)
    layer.recordings = {name: getattr(out, ours) for name, ours in recorded.items()}
    return out.h if silent else out.spikes


def _adaptive(layer: Any, x: Tensor) -> Tensor:
    decay, synapse = layer.alpha_mem_calculated, layer.alpha_syn_calculated
    gain = 1 - decay if layer.norm_input else 1.0
    if synapse is not None:
        # Here sinabs scales the stored current itself, and does not carry it to the next call.
        synapse, gain = synapse * gain, 1.0
    out = _run(
        layer,
        x,
        State(layer.v_mem, None if synapse is None else layer.i_syn.clone(), adaptation=layer.b),
        (),
        decay=decay,
        gain=gain,
        synapse_decay=synapse,
        synapse_gain=1.0 if synapse is None else synapse,
        threshold=layer.b0,
        adapt_decay=layer.alpha_adapt_calculated,
        adapt_gain=layer.adapt_scale,
    )
    layer.v_mem, layer.b = owned(out.state.v), owned(out.state.adaptation)
    layer.spike_threshold = layer.b0 + layer.adapt_scale * layer.b
    layer.recordings = {}
    return out.spikes


def _run(layer: Any, x: Tensor, state: State, record: tuple[str, ...], **constants: Any) -> Any:
    options: dict[str, Any] = {"max_spikes": 0, "reset": "none"} if layer.spike_fn is None else _firing(layer)
    constants |= {"floor": layer.min_v_mem, "subtract": getattr(layer.reset_fn, "subtract_value", None)}
    options |= {name: _operand(value, x) for name, value in constants.items()}
    if hasattr(layer, "rec_connect"):
        options["recurrent"] = layer.rec_connect.weight
        if layer.rec_connect.bias is not None:
            after_first_step = torch.arange(x.shape[1], device=x.device).unsqueeze(1) > 0
            x = x + after_first_step * layer.rec_connect.bias
    return neuron(x, state=state, time_dim=1, record=record, floor_at="post", spike_dtype=torch.float32, **options)


def _firing(layer: Any) -> dict[str, Any]:
    spike, surrogate = layer.spike_fn, layer.surrogate_grad_fn
    to_zero = type(layer.reset_fn) is activation.MembraneReset
    return {
        "max_spikes": 1 if spike is activation.SingleSpike else getattr(spike, "max_num_spikes_per_bin", None),
        "reset": "value" if to_zero else "subtract",
        "detach_reset": to_zero,
        "detach_threshold": True,
        "surrogate": _SURROGATES[type(surrogate)](*[getattr(surrogate, name) for name in surrogate.__match_args__]),
    }


def _operand(value: Any, x: Tensor) -> Any:
    """sinabs keeps some constants as integer tensors, or on the CPU beside a GPU input."""
    if not isinstance(value, Tensor) or (value.device == x.device and value.is_floating_point()):
        return value
    if value.ndim == 0 and value.is_cpu and not value.requires_grad and not torch.compiler.is_compiling():
        return value.item()
    return value.to(x.device, torch.promote_types(value.dtype, torch.float32))


class LIF(_Neurons, layers.LIF):
    pass


class IAF(_Neurons, layers.IAF):
    pass


class ALIF(_Neurons, layers.ALIF):
    pass


class ExpLeak(_Neurons, layers.ExpLeak):
    pass


class LIFRecurrent(_Neurons, layers.LIFRecurrent):
    pass


class IAFRecurrent(_Neurons, layers.IAFRecurrent):
    pass


class ALIFRecurrent(_Neurons, layers.ALIFRecurrent):
    pass


# With the host first, its own `forward` unfolds the input and then reaches ours through `super()`.
class LIFSqueeze(layers.LIFSqueeze, LIF):
    pass


class IAFSqueeze(layers.IAFSqueeze, IAF):
    pass


class ALIFSqueeze(layers.alif.ALIFSqueeze, ALIF):
    pass


class ExpLeakSqueeze(layers.ExpLeakSqueeze, ExpLeak):
    pass
