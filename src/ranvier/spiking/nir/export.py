"""From a module to a NIR graph."""

import copy
import math
import operator
from typing import Any

import nir
import numpy as np
import torch
from torch import Tensor, fx, nn

import ranvier
from ranvier.spiking.layers import LIF, ExpLeak, RecurrentLIF, SequenceLayer, reset_states
from ranvier.spiking.nir.modules import Delay, Scale, Threshold

_SUMS = (operator.add, operator.iadd, torch.add, "add")
_RESHAPES = (torch.flatten, torch.reshape, "flatten", "unflatten", "reshape", "view", "contiguous")
_RESHAPING_MODULES = (nn.Flatten, nn.Unflatten, nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d)
# Stands in for no leak where only some neurons of a layer have one, since NIR's time constants are finite.
_LEAST_LEAK = 1e-12

Shape = tuple[int, ...]


def to_nir(model: nn.Module, sample: Tensor, *, dt: float = 1e-4) -> "nir.NIRGraph":
    """Describe `model` as a NIR graph, which `nir.write` saves. What NIR cannot express raises a `ValueError`.

    NIR's neurons fire one spike and reset to a value, so build layers with `max_spikes=1, reset="value"`.

    Args:
        model: Spiking layers, linear layers, convolutions, average pooling, flattening and sums, in any arrangement
            that `torch.fx` can trace.
        sample: An input with at least two samples and two steps. It gives each node its shape.
        dt: The length of one step in seconds. snntorch reads only graphs written for the default.
    """
    if not 0 < dt < math.inf:
        raise ValueError(f"dt must be positive and finite, got {dt}")
    root = nn.Sequential(copy.deepcopy(model)).eval()
    reset_states(root)
    traced = fx.Interpreter(fx.GraphModule(root, _Tracer().trace(root)), garbage_collect_values=False)
    with torch.no_grad(), ranvier.backend("reference"):
        traced.run(sample)
    graph = _Graph(traced, dt)
    for step in traced.module.graph.nodes:  # type: ignore[union-attr]
        try:
            graph.add(step)
        except ValueError as error:
            raise ValueError(f"cannot export {_name(step)!r}: {error}") from error
    return nir.NIRGraph(graph.nodes, graph.edges, metadata={"dt": dt})


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return isinstance(module, SequenceLayer | Scale | Threshold | Delay) or super().is_leaf_module(module, name)


def _name(step: fx.Node) -> str:
    return step.name.removeprefix("_0_") if step.name != "_0" else "layer"


class _Graph:
    """Collects nodes and edges. Each traced tensor is the sum of the NIR nodes listed in `sources`."""

    def __init__(self, traced: Any, dt: float) -> None:
        self.traced, self.dt = traced, dt
        self.nodes: dict[str, Any] = {}
        self.edges: list[tuple[str, str]] = []
        self.sources: dict[Any, list[str]] = {}
        self.rows = self._count_rows()

    def module(self, step: fx.Node) -> Any:
        return self.traced.fetch_attr(step.target) if step.op == "call_module" else None

    def _count_rows(self) -> int:
        """Batch times steps, which tells a tensor with those axes folded from one with them apart."""
        for step, value in self.traced.env.items():
            if isinstance(layer := self.module(step), SequenceLayer):
                if layer.batch_size or layer.num_timesteps:
                    return value.shape[0]
                if layer.time_dim not in (0, 1) or value.ndim < 3 or 1 in value.shape[:2]:
                    raise ValueError(
                        f"sample must reach {_name(step)!r} with at least two samples and two steps on its first two "
                        f"axes, got shape {tuple(value.shape)} and time_dim={layer.time_dim}"
                    )
                return value.shape[0] * value.shape[1]
        raise ValueError("model has no spiking layer")

    def shape(self, step: Any) -> Shape:
        sizes = tuple(self.traced.env[step].shape)
        for leading in (1, 2):
            if math.prod(sizes[:leading]) == self.rows:
                return sizes[leading:]
        raise ValueError(f"a tensor of shape {sizes} no longer has the batch and time axes")

    def connect(self, name: str, node: Any, sources: list[str]) -> list[str]:
        while name in self.nodes:
            name += "_"
        self.nodes[name] = node
        self.edges += [(source, name) for source in sources]
        return [name]

    def add(self, step: fx.Node) -> None:
        module = self.module(step)
        if step.op == "output":
            result: Any = step.args[0]
            if isinstance(result, tuple | list):
                result = {f"output_{index}": value for index, value in enumerate(result)}
            for name, value in (result if isinstance(result, dict) else {"output": result}).items():
                self.connect(name, nir.Output(np.array(self.shape(value))), self.sources[value])
        elif not isinstance(self.traced.env[step], Tensor):
            return  # a size, on its way to a reshape
        elif step.op == "placeholder":
            self.sources[step] = self.connect("input", nir.Input(np.array(self.shape(step))), [])
        elif step.target in _SUMS and not step.kwargs and all(term in self.sources for term in step.args):
            first, second = (self.sources[term] for term in step.args)
            if set(first) & set(second):  # NIR has no double edges
                second = self.connect(_name(step), nir.Scale(np.ones(self.shape(step))), second)
            self.sources[step] = first + second
        elif step.target in _RESHAPES or isinstance(module, _RESHAPING_MODULES):
            before, after, sources = self.shape(step.args[0]), self.shape(step), self.sources[step.args[0]]
            self.sources[step] = (
                sources if before == after else self.connect(_name(step), _flatten(before, after), sources)
            )
        elif module is None:
            raise ValueError(f"NIR has no node for {getattr(step.target, '__name__', step.target)}")
        elif len(step.all_input_nodes) != 1:
            raise ValueError("NIR's nodes take one input")
        else:
            self.add_module(step, module)

    def add_module(self, step: fx.Node, module: nn.Module) -> None:
        (source,) = step.all_input_nodes
        name, shape = _name(step), self.shape(source)
        self.sources[step] = own = self.connect(name, _node(module, shape, self.dt), self.sources[source])
        if isinstance(module, RecurrentLIF):
            (weights,) = self.connect(f"{name}_recurrent", _node(module.rec_connect, shape, self.dt), own)
            self.edges.append((weights, own[0]))


def _flatten(before: Shape, after: Shape) -> Any:
    for start in range(len(after)):
        end = start + len(before) - len(after)
        if end > start and after == (*before[:start], math.prod(before[start : end + 1]), *before[end + 1 :]):
            return nir.Flatten(np.array(before), start, end)
    raise ValueError(f"NIR can only flatten, not reshape {before} to {after}")


def _array(value: Any, shape: Shape | None = None) -> np.ndarray:
    """A weight as it is or, given the neurons' `shape`, a constant as one float64 for each of them."""
    if isinstance(value, Tensor):
        value = value.detach().cpu().to(torch.promote_types(value.dtype, torch.float32)).numpy()
    if shape is None:
        return value
    try:
        return np.broadcast_to(value, (1, *shape))[0].astype(float)
    except ValueError:
        raise ValueError(f"a constant of shape {np.shape(value)} varies over the batch") from None


def _pair(size: Any) -> np.ndarray:
    return np.broadcast_to(size, 2).copy()


def _node(module: nn.Module, shape: Shape, dt: float) -> Any:
    match module:
        case nn.Linear() if len(shape) == 1:
            weight = _array(module.weight)
            return nir.Linear(weight) if module.bias is None else nir.Affine(weight, _array(module.bias))
        case nn.Conv1d() | nn.Conv2d() if module.padding_mode == "zeros":
            bias = module.weight.new_zeros(module.out_channels) if module.bias is None else module.bias
            sizes: list[Any] = [shape[1:], module.stride, module.padding, module.dilation]
            if isinstance(module, nn.Conv1d):
                sizes = [size if isinstance(size, str) else size[0] for size in sizes]
            kind = nir.Conv1d if isinstance(module, nn.Conv1d) else nir.Conv2d
            return kind(sizes[0], _array(module.weight), *sizes[1:], module.groups, _array(bias))
        case nn.AvgPool2d(ceil_mode=False, count_include_pad=True, divisor_override=None | 1):
            kind = nir.SumPool2d if module.divisor_override else nir.AvgPool2d
            return kind(_pair(module.kernel_size), _pair(module.stride), _pair(module.padding))
        case Scale():
            return nir.Scale(_array(module.scale, shape))
        case Threshold():
            return nir.Threshold(_array(module.threshold, shape))
        case Delay():
            return nir.Delay(_array(module.steps, shape) * dt)
        case ExpLeak() if module.min_v_mem is None:
            rest = getattr(module, "rest", None)
            membrane = _membrane(module.leak_arguments(), shape, dt, 0.0 if rest is None else rest)
            return nir.LI(**membrane) if "tau" in membrane else nir.I(**membrane)
        case LIF():
            return _firing(module.neuron_arguments(), shape, dt)
    raise ValueError(f"NIR has no node for {module} on steps of shape {shape}")


def _leak(decay: Any, shape: Shape) -> np.ndarray:
    return np.maximum(1 - _array(decay, shape), _LEAST_LEAK)


def _membrane(arguments: dict[str, Any], shape: Shape, dt: float, rest: Any = 0.0) -> dict[str, np.ndarray]:
    if _array(arguments["bias"], shape).any():
        raise ValueError("NIR's neurons start at rest, so have no bias: move it to the weights before this layer")
    leak, gain, v_leak = _leak(arguments["decay"], shape), _array(arguments["gain"], shape), _array(rest, shape)
    if (leak == _LEAST_LEAK).all() and not v_leak.any():
        return {"r": gain / dt}
    return {"tau": dt / leak, "r": gain / leak, "v_leak": v_leak}


def _firing(arguments: dict[str, Any], shape: Shape, dt: float) -> Any:
    needs = {"reset": "value", "max_spikes": 1, "floor": None, "refractory_steps": 0, "adapt_decay": None}
    for name, needed in needs.items():
        if isinstance(found := arguments.get(name, needed), Tensor) or found != needed:
            raise ValueError(f"NIR's neurons have {name}={needed!r}, but this layer has {name}={found!r}")
    threshold = _array(arguments["threshold"], shape)
    if not arguments["strict"]:  # NIR fires above the threshold only
        threshold = np.nextafter(threshold.astype(np.float32), np.float32(-math.inf)).astype(float)
    firing = {"v_threshold": threshold, "v_reset": _array(arguments["reset_value"], shape)}
    membrane = _membrane(arguments, shape, dt)
    if arguments["synapse_decay"] is None:
        return (nir.LIF if "tau" in membrane else nir.IF)(**membrane, **firing)
    leak, synapse_leak = _leak(arguments["decay"], shape), _leak(arguments["synapse_decay"], shape)
    # Both gains go into w_in, because snntorch accepts no r but tau_mem / dt.
    gain = _array(arguments["gain"], shape) * _array(arguments["synapse_gain"], shape)
    return nir.CubaLIF(dt / synapse_leak, dt / leak, 1 / leak, np.zeros(shape), w_in=gain / synapse_leak, **firing)
