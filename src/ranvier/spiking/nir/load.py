"""From a NIR graph to a trainable module."""

import graphlib
import math
from os import PathLike
from typing import Any

import nir
import numpy as np
import torch
from torch import Tensor, nn

from ranvier.spiking.layers import LIF, ExpLeak, RecurrentLIF
from ranvier.spiking.nir.modules import Delay, EachStep, Integrator, Network, Scale, Threshold

_FIRING = (nir.IF, nir.LIF, nir.CubaLIF)
# Time constants are often stored in float32, so one of exactly dt may come back a little shorter.
_ROUNDING = 1e-6

Edges = list[tuple[str, str]]


def from_nir(graph: "nir.NIRGraph | str | PathLike[str]", *, dt: float | None = None) -> Network:
    """Build a network of fused layers, on (batch, time, ...), from a NIR graph or a .nir file.

    Args:
        graph: It may branch, merge and nest. Its only cycles must be neurons that feed themselves through one
            Linear or Affine node; each becomes a `RecurrentLIF`.
        dt: The length of a step, in the unit of the graph's time constants. Graphs from `to_nir` know theirs.
            snntorch and spikingjelly write theirs for 1e-4, and norse for 1e-3.
    """
    if not isinstance(graph, nir.NIRNode):
        graph = nir.read(graph)
    if not isinstance(graph, nir.NIRGraph):
        graph = nir.NIRGraph.from_list(graph)
    dt = graph.metadata.get("dt") if dt is None else dt
    if dt is None or not 0 < dt < math.inf:
        raise ValueError(f"dt must be the positive length of one step, which the graph does not state; got {dt}")
    starts, outputs = list(graph.inputs), list(graph.outputs)
    if len(starts) != 1 or not outputs:
        raise ValueError(f"graph must have one Input and an Output, got the inputs {starts} and the outputs {outputs}")
    nodes, edges = _flattened(graph)
    loops = _take_loops(nodes, edges)
    sources = {name: [source for source, target in edges if target == name] for name in nodes}
    try:
        order = [name for name in graphlib.TopologicalSorter(sources).static_order() if name != starts[0]]
    except graphlib.CycleError as error:
        raise ValueError(
            f"graph has the cycle {' -> '.join(error.args[1])}; only a neuron that feeds itself through one Linear "
            "or Affine node can be fused"
        ) from error
    layers = {}
    for name in order:
        try:
            if not sources[name]:
                raise ValueError("no edge leads to it")
            layers[name] = _module(nodes[name], loops.get(name), float(dt))
        except ValueError as error:
            raise ValueError(f"cannot import the {type(nodes[name]).__name__} node {name!r}: {error}") from error
    return Network(starts[0], layers, sources, outputs).to(torch.get_default_dtype())


def _flattened(graph: Any, prefix: str = "") -> tuple[dict[str, Any], Edges]:
    """The nodes and edges with every subgraph opened."""
    graph.validate_structure()
    nodes: dict[str, Any] = {}
    edges: Edges = []
    for name, node in graph.nodes.items():
        if isinstance(node, nir.NIRGraph):
            inner_nodes, inner_edges = _flattened(node, f"{prefix}{name}.")
            nodes |= inner_nodes
            edges += inner_edges
        else:
            nodes[prefix + name] = node

    def port(name: str, side: str) -> str:
        if not isinstance(graph.nodes[name], nir.NIRGraph):
            return prefix + name
        ports = list(getattr(graph.nodes[name], side))
        if len(ports) != 1:
            raise ValueError(f"the subgraph {prefix + name!r} must have one of its {side}, got {ports}")
        return f"{prefix}{name}.{ports[0]}"

    return nodes, edges + [(port(source, "outputs"), port(target, "inputs")) for source, target in graph.edges]


def _take_loops(nodes: dict[str, Any], edges: Edges) -> dict[str, Any]:
    """Remove each weight node that only feeds a neuron back to itself. Returns them by the neuron's name."""
    loops: dict[str, Any] = {}
    for neuron, weights in list(edges):
        loop = {(neuron, weights), (weights, neuron)}
        if (
            neuron not in loops
            and isinstance(nodes.get(neuron), _FIRING)
            and isinstance(nodes.get(weights), nir.Linear | nir.Affine)
            and {edge for edge in edges if weights in edge} == loop
        ):
            loops[neuron] = nodes.pop(weights)
            edges[:] = [edge for edge in edges if edge not in loop]
    return loops


def _tensor(values: Any) -> Tensor:
    tensor = values.detach().double().clone() if isinstance(values, Tensor) else torch.tensor(np.array(values, float))
    if tensor.isnan().any():
        raise ValueError("it holds a NaN")
    return tensor


def _sizes(values: Any) -> Any:
    if isinstance(values, str):
        return values
    sizes = tuple(int(size) for size in np.ravel(values))
    return sizes[0] if len(sizes) == 1 else sizes


def _with_weights(layer: Any, node: Any) -> nn.Module:
    layer.weight = nn.Parameter(_tensor(node.weight))
    layer.bias = nn.Parameter(_tensor(node.bias)) if getattr(node, "bias", None) is not None else None
    return layer


def _module(node: Any, loop: Any, dt: float) -> nn.Module:
    match node:
        case nir.Input() | nir.Output():
            return nn.Identity()
        case nir.Linear() | nir.Affine():
            if node.weight.ndim != 2:
                raise ValueError(f"its weight must be a matrix, got shape {node.weight.shape}")
            return _with_weights(nn.Linear(node.weight.shape[1], len(node.weight), device="meta"), node)
        case nir.Conv1d() | nir.Conv2d():
            outputs, inputs, *window = node.weight.shape
            options = {name: _sizes(getattr(node, name)) for name in ("stride", "padding", "dilation", "groups")}
            kind: Any = nn.Conv1d if isinstance(node, nir.Conv1d) else nn.Conv2d
            convolution = kind(inputs * options["groups"], outputs, window, device="meta", **options)
            return EachStep(_with_weights(convolution, node))
        case nir.AvgPool2d() | nir.SumPool2d():
            divisor = 1 if isinstance(node, nir.SumPool2d) else None
            sizes = {name: _sizes(getattr(node, name)) for name in ("kernel_size", "stride", "padding")}
            return EachStep(nn.AvgPool2d(**sizes, divisor_override=divisor))
        case nir.Flatten():
            return nn.Flatten(*(int(axis) + 2 * int(axis >= 0) for axis in (node.start_dim, node.end_dim)))
        case nir.Scale():
            return Scale(_tensor(node.scale))
        case nir.Threshold():
            return Threshold(_tensor(node.threshold))
        case nir.Delay():
            steps = _tensor(node.delay) / dt
            if (steps < 0).any() or not torch.allclose(steps, steps.round(), atol=1e-3):
                raise ValueError(f"its delays must be whole multiples of dt = {dt}")
            return Delay(steps.round().long())
        case nir.I() | nir.LI():
            return Integrator(_rest(node), **_membrane(node, dt))
        case nir.CubaLI():
            tau, gain = _synapse(node, dt)
            return nn.Sequential(
                ExpLeak(tau, gain=gain, train_alphas=True), Integrator(_rest(node), **_membrane(node, dt))
            )
        case nir.IF() | nir.LIF() | nir.CubaLIF():
            return _firing(node, loop, dt)
    raise ValueError("it has no counterpart here")


def _leak(tau: Any, dt: float) -> tuple[Tensor, Tensor]:
    """The share lost in one Euler step, and the layer's time constant (in steps) that loses as much."""
    share = dt / _tensor(tau)
    if not ((share >= 0) & (share <= 1 + _ROUNDING)).all():
        raise ValueError(f"its time constants must be at least dt = {dt}, got {_tensor(tau).min().item()}")
    return share, (-1 / torch.log1p(-share.clamp_max(1))).clamp_min(torch.finfo(share.dtype).tiny)


def _membrane(node: Any, dt: float) -> dict[str, Any]:
    shared = {"norm_input": False, "train_alphas": True}
    if isinstance(node, nir.I | nir.IF):
        return shared | {"tau_mem": math.inf, "gain": _tensor(node.r) * dt}
    share, tau = _leak(node.tau_mem if hasattr(node, "tau_mem") else node.tau, dt)
    return shared | {"tau_mem": tau, "gain": _tensor(node.r) * share}


def _rest(node: Any) -> Tensor:
    return _tensor(getattr(node, "v_leak", 0.0))


def _synapse(node: Any, dt: float) -> tuple[Tensor, Tensor]:
    share, tau = _leak(node.tau_syn, dt)
    return tau, _tensor(node.w_in) * share


def _firing(node: Any, loop: Any, dt: float) -> nn.Module:
    options: dict[str, Any] = _membrane(node, dt) | {"max_spikes": 1, "strict": True, "reset": "value"}
    # Potentials are counted from rest, where the neurons start.
    options |= {
        "spike_threshold": _tensor(node.v_threshold) - _rest(node),
        "reset_value": _tensor(node.v_reset) - _rest(node),
    }
    if isinstance(node, nir.CubaLIF):
        tau, gain = _synapse(node, dt)
        options |= {"tau_syn": tau, "gain": options["gain"] * gain, "decay_early": False}
    return LIF(**options) if loop is None else RecurrentLIF(rec_connect=_module(loop, None, dt), **options)
