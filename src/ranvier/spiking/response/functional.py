"""The spike-response form of a neuron, and the filters that shape its input."""

from functools import partial
from typing import Any

from torch import Tensor

from ranvier.runtime import backends, checks, ops
from ranvier.runtime.sharding import shardable
from ranvier.scan import linear_scan
from ranvier.spiking import arguments, dynamics, sharding, surrogates
from ranvier.spiking.arguments import Parameter
from ranvier.spiking.engine.ops import Call, run
from ranvier.spiking.response import reference
from ranvier.spiking.response.ops import Filter, Response
from ranvier.spiking.types import Design

_DEFAULT_SURROGATE = surrogates.single_exp()


@shardable(sharding.response)
def leaky(x: Tensor, decay: Parameter, v0: Parameter | None = None, *, time_dim: int = 0) -> Tensor:
    """A leaky integrator: `y[t] = decay * y[t - 1] + x[t]`, starting from `v0` (default 0).

    `decay` and `v0` are numbers, or tensors that broadcast over the non-time axes and get gradients.
    """
    time_dim, shape = arguments.sequence("x", x, time_dim)
    decay = arguments.operand("decay", decay, x, shape)
    if isinstance(decay, Tensor):
        decay = decay.reshape((1,) * (len(shape) - decay.ndim) + tuple(decay.shape)).unsqueeze(time_dim)
    if v0 is not None:
        v0 = arguments.operand("v0", v0, x, shape)
        v0 = (v0 if isinstance(v0, Tensor) else x.new_full((), v0, dtype=checks.working_dtype(x, decay))).expand(shape)
    return linear_scan(x, decay, v0, dim=time_dim)[0]


@shardable(sharding.response)
def psp(x: Tensor, kernel: Tensor, *, time_dim: int = 0) -> Tensor:
    """Filter along time with a post-synaptic potential: `y[t] = sum(kernel[k] * x[t - k] for k >= 0)`.

    `kernel` is one vector that all neurons share. Both it and `x` get gradients.
    """
    time_dim, _ = arguments.sequence("x", x, time_dim)
    _check_taps("kernel", kernel, x)
    dtype, backend = checks.working_dtype(x, kernel), backends.choose(x)
    if backend == "reference":
        return reference.psp(x.movedim(time_dim, 0).to(dtype), kernel.to(dtype)).movedim(0, time_dim).to(x.dtype)
    return ops.apply(Filter, x, kernel.to(dtype), time_dim, backend)


@shardable(sharding.response)
def spike_response(
    u: Tensor,
    *,
    decay: Parameter | None = None,
    refractory: Tensor | None = None,
    threshold: Parameter = 1.0,
    subtract: Parameter | None = None,
    floor: Parameter | None = None,
    max_spikes: int | None = None,
    surrogate: surrogates.Slope = _DEFAULT_SURROGATE,
    time_dim: int = 0,
) -> tuple[Tensor, Tensor]:
    """Fire on a potential `u` that is already filtered, adding to it only the response to the neuron's own spikes.

    Give one of `decay` and `refractory`. Returns the spikes, and the potential with that response in it.

    Args:
        decay: An exponential reset: each spike takes `subtract * decay ** k` from the potential `k` steps later.
        refractory: Any response, as a vector that all neurons share: each spike adds `refractory[k]` to the potential
            `k` steps later. Its first element is unused. It gets a gradient.
        subtract: With `decay` only. Defaults to the threshold.
        floor: With `decay` only. A potential below it is lifted in the steps that follow.
        max_spikes: The most spikes in a step; None for no cap.
        surrogate: As for `neuron`.
    """
    time_dim, shape = arguments.sequence("u", u, time_dim)
    arguments.firing(threshold, max_spikes, surrogate)
    if (decay is None) == (refractory is None):
        raise ValueError(f"give exactly one of decay and refractory, got {'neither' if decay is None else 'both'}")
    parameters = {"threshold": arguments.operand("threshold", threshold, u, shape)}
    for name, value in (("decay", decay), ("subtract", subtract), ("floor", floor)):
        if value is not None and refractory is not None:
            raise ValueError(f"{name} belongs to the exponential reset, and cannot be combined with refractory")
        if value is not None:
            parameters[name] = arguments.operand(name, value, u, shape)
    if refractory is not None:
        _check_taps("refractory", refractory, u)

    dtype, backend = checks.working_dtype(u, refractory, *parameters.values()), backends.choose(u)
    taps = None if refractory is None else refractory.to(dtype)
    if backend == "reference":
        tensors = {name: u.new_zeros((), dtype=dtype) + value for name, value in parameters.items()}
        results = reference.spike_response(u.movedim(time_dim, 0).to(dtype), taps, tensors, surrogate, max_spikes)
        return results[0].movedim(0, time_dim).to(u.dtype), results[1].movedim(0, time_dim).to(u.dtype)
    design = Design(("correction",) if taps is None else (), tuple(parameters), ("h",), max_spikes)
    call = Call("", 1, time_dim, dtype, u.dtype, False, backend)
    values = [0.0] * len(design.states) + list(parameters.values())
    loop = run if taps is None else partial(_run_with_response, taps)
    spikes, potential = dynamics.run(dynamics.response_step, design, surrogate, loop, call, None, u, values)
    return spikes, potential.to(u.dtype)


def _run_with_response(taps: Tensor, call: Call, _: None, *operands: Any) -> tuple[Tensor, ...]:
    return ops.apply(Response, call, taps, *operands)


def _check_taps(name: str, taps: Tensor, x: Tensor) -> None:
    checks.tensor(name, taps, device=x.device, ndim=1)
    if taps.shape[0] == 0:
        raise ValueError(f"{name} must have at least one element")
