"""Runs an operation on each rank's shards, as its `Rule` allows. DTensor does all the communication."""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.utils._pytree import tree_leaves, tree_map_only

from ranvier.runtime.sharding import TIME, Carry, Rule

# For each axis of the mesh, the letter that is split over it, or None.
Plan = Sequence[str | None]


def run_on_shards(function: Callable[..., Any], arguments: Mapping[str, Any], rule: Rule) -> Any:
    """Call `function` on local shards and return DTensors. Plain tensors among `arguments` count as replicated."""
    tensors = [
        (leaf, _aligned(rule.arguments.get(name, ""), leaf))
        for name, value in arguments.items()
        for leaf in tree_leaves(value)
        if isinstance(leaf, Tensor)
    ]
    mesh = next(iter(arguments.values())).device_mesh
    plan, sizes = _plan(mesh, tensors)

    def to_local(name: str, tensor: Tensor) -> Tensor:
        placements = _placements(plan, _aligned(rule.arguments.get(name, ""), tensor), tensor)
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
        if tensor.device_mesh != mesh:
            raise ValueError(f"{name} must be on the mesh {mesh} with the other arguments, got {tensor.device_mesh}")
        if name == rule.mutated and tuple(placements) != tensor.placements:
            raise ValueError(
                f"{name} is updated in place, so it must be placed as {placements}, got {tensor.placements}"
            )
        # Where the work is split but this tensor is whole, each rank finds only its own part of the gradient.
        gradients = [
            Partial() if letter and own.is_replicate() else own for letter, own in zip(plan, placements, strict=True)
        ]
        return tensor.redistribute(mesh, placements).to_local(grad_placements=gradients)

    def from_local(axes: str, local: Tensor) -> Tensor:
        axes = _aligned(axes, local)
        shape = [sizes[letter] if letter in plan else size for letter, size in zip(axes, local.shape, strict=True)]
        whole = torch.empty_permuted(shape, local.dim_order(), device="meta")
        placements = _placements(plan, axes, whole)
        return DTensor.from_local(local, mesh, placements, run_check=False, shape=whole.shape, stride=whole.stride())

    local = {name: _map(to_local, name, value) for name, value in arguments.items()}
    if rule.carry and TIME in plan:
        results = _scan_over_ranks(function, local, rule.carry, mesh, plan.index(TIME))
    else:
        results = function(**local)
    if isinstance(results, Tensor):
        return from_local(rule.results[0], results)
    wrapped = [_map(from_local, axes, result) for axes, result in zip(rule.results, results, strict=False)]
    return getattr(results, "_make", tuple)(wrapped)


def _map(convert: Callable[[str, Tensor], Tensor], label: str, value: Any) -> Any:
    if not any(isinstance(leaf, Tensor) for leaf in tree_leaves(value)):
        return value
    return tree_map_only(Tensor, lambda tensor: convert(label, tensor), value)


def _aligned(axes: str, tensor: Tensor) -> str:
    return axes.rjust(tensor.ndim, ".")[-tensor.ndim :] if tensor.ndim else ""


def _plan(mesh: DeviceMesh, tensors: Sequence[tuple[Tensor, str]]) -> tuple[Plan, dict[str, int]]:
    """On each mesh axis, follow the first argument that is sharded along a letter which all of them can share."""
    extents: dict[str, set[int]] = {}
    for tensor, axes in tensors:
        for letter, size in zip(axes, tensor.shape, strict=True):
            if letter != "." and size != 1:
                extents.setdefault(letter, set()).add(size)
    plan: list[str | None] = []

    def splits(letter: str, axis: int) -> bool:
        ranks = mesh.size(axis)
        for earlier, taken in enumerate(plan):
            ranks *= mesh.size(earlier) if taken == letter else 1
        found = extents.get(letter, set())
        aligned = len(found) == 1 or all(size % ranks == 0 for size in found)
        return bool(found) and aligned and not (letter == TIME and TIME in plan)

    for axis in range(mesh.ndim):
        offered = [
            axes[tensor.placements[axis].dim]  # type: ignore[attr-defined]
            for tensor, axes in tensors
            if isinstance(tensor, DTensor) and tensor.device_mesh == mesh and type(tensor.placements[axis]) is Shard
        ]
        plan.append(next((letter for letter in offered if splits(letter, axis)), None))
    return plan, {letter: max(found) for letter, found in extents.items()}


def _placements(plan: Plan, axes: str, tensor: Tensor) -> list[Placement]:
    dims = [axes.find(letter) if letter else -1 for letter in plan]
    return [Shard(dim) if dim >= 0 and tensor.shape[dim] != 1 else Replicate() for dim in dims]


def _scan_over_ranks(
    function: Callable[..., Any], local: dict[str, Any], carry: Carry, mesh: DeviceMesh, axis: int
) -> Any:
    """Each rank scans its own steps twice: from zero, to learn what they add, and then from its true start."""
    added = function(**{**local, **carry.with_final, carry.initial: None})[1]
    decay, state = carry.decay(SimpleNamespace(**local)), local[carry.initial]
    state = torch.zeros_like(added) if state is None else state
    pair = torch.stack(torch.broadcast_tensors(added, decay.to(added.dtype)))
    pairs, ranks = _gather(pair, mesh, axis, Partial()), range(mesh.size(axis))
    starts = {}
    for rank in reversed(ranks) if carry.reverse else ranks:
        starts[rank] = state
        state = pairs[rank, 1] * state + pairs[rank, 0]
    # Selecting from a stack keeps the exchange in every rank's graph, so that all of them join its backward pass.
    start = torch.stack(torch.broadcast_tensors(*(starts[rank] for rank in ranks), state))[mesh.get_local_rank(axis)]
    results = function(**{**local, carry.initial: start})
    if isinstance(results, Tensor) or results[1] is None:
        return results
    return results[0], _gather(results[1], mesh, axis, Replicate())[0 if carry.reverse else -1]


def _gather(local: Tensor, mesh: DeviceMesh, axis: int, gradient: Placement) -> Tensor:
    """Stack `local` over one axis of the mesh. `gradient` says how the ranks hold the stack's gradient."""

    def on_axis(placement: Placement) -> list[Placement]:
        return [placement if own == axis else Replicate() for own in range(mesh.ndim)]

    real = torch.view_as_real(local) if local.is_complex() else local
    stack = DTensor.from_local(real[None], mesh, on_axis(Shard(0)), run_check=False)
    whole = stack.full_tensor(grad_placements=on_axis(gradient))
    return torch.view_as_complex(whole) if local.is_complex() else whole
