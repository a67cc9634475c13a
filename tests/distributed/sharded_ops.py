"""Run under torchrun: every operation on DTensors must give one process's results and gradients."""

import functools
import sys
from contextlib import nullcontext
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils._pytree import tree_leaves, tree_map_only

import ranvier
from ranvier import attention, potential, scan, spiking
from tests.distributed.leaving import leave
from tests.support import assert_close

BATCH, LENGTH, HEADS, CHANNELS, STATES = 3, 9, 4, 5, 3  # the odd ones shard unevenly


class Case(NamedTuple):
    """The first argument is sharded in turn on the axes `kept`, which the first result keeps, and `gathered`."""

    function: object
    arguments: dict
    kept: tuple
    gathered: tuple = ()


def normal(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype)


def unit(*shape):
    return 0.1 + 0.9 * torch.rand(shape, dtype=torch.float64)


def spiking_cases(b=BATCH, t=LENGTH, h=HEADS, d=CHANNELS):
    state = spiking.State(normal(b, h, d), normal(h, 1))
    options = {"decay": unit(d), "threshold": unit(h, 1), "synapse_decay": unit(), "state": state, "record": ("v",)}
    lengths = torch.tensor([t, 2, 5])
    yield Case(spiking.neuron, {"x": normal(b, t, h, d), "time_dim": 1, "lengths": lengths, **options}, (0, 2, 3), (1,))
    yield Case(spiking.neuron, {"x": normal(t, b, d), "recurrent": normal(d, d), "bias": unit(d)}, (1,), (2,))
    yield Case(spiking.leaky, {"x": normal(b, d, t), "decay": unit(d), "v0": normal(b, 1), "time_dim": -1}, (0, 1))
    yield Case(spiking.psp, {"x": normal(t, b, d), "kernel": normal(d)}, (1, 2), (0,))
    yield Case(spiking.spike_response, {"u": normal(t, b, d), "refractory": -unit(d), "threshold": unit(d)}, (1, 2))


def scan_cases(b=BATCH, t=LENGTH, h=HEADS, d=CHANNELS, n=STATES):
    gates = normal(b, t, d).tanh().index_fill(1, torch.tensor(6), 0.0)
    yield Case(scan.linear_scan, {"x": normal(b, t, d), "a": gates, "h0": normal(d)}, (0, 1, 2))
    yield Case(scan.linear_scan, {"x": normal(t, d), "a": 0.9, "dim": 0, "reverse": True}, (0, 1))
    spiral = {"x": normal(b, t, d, dtype=torch.complex128), "a": torch.complex(-unit(d), unit(d)), "log_decay": True}
    yield Case(scan.linear_scan, spiral, (1, 2))
    packed = {"x": normal(1, t, d), "a": unit(d), "h0": normal(2, d), "cu_seqlens": torch.tensor([0, 3, t])}
    yield Case(scan.linear_scan, packed, (2,), (1,))

    general = {"x": normal(b, t, h, d), "h0": normal(b, 1, h, d, n), "A": unit(b, t, h, 1, n)}
    general |= {"B": normal(b, t, 2, 1, n), "C": normal(1, t, 1, d, n), "reverse": True}
    yield Case(scan.causal_scan, general, (0, 1, 2, 3))

    mamba = {"u": normal(b, h, t), "delta": normal(b, h, t), "A": -unit(h, n), "B": normal(b, n, t)}
    mamba |= {"C": normal(b, 2, n, t), "D": normal(h), "z": normal(b, h, t), "delta_bias": normal(h)}
    mamba |= {"delta_softplus": True, "initial_state": normal(b, h, n)}
    yield Case(scan.selective_scan, mamba | {"return_last_state": True}, (0, 1, 2))
    yield Case(scan.selective_scan, mamba | {"B": normal(h, n), "reverse": True}, (1, 2))

    mamba2 = {"x": normal(b, t, 6, d), "dt": normal(b, t, 6), "A": -unit(6), "D": normal(6, d), "dt_bias": normal(6)}
    mamba2 |= {"dt_softplus": True, "dt_limit": (0.2, 1.0), "initial_states": normal(b, 6, d, n)}
    mamba2 |= {"B": normal(b, t, 2, n), "C": normal(b, t, 2, n), "return_final_states": True}
    yield Case(scan.ssd, mamba2, (0, 1, 2, 3))
    yield Case(scan.ssd, mamba2 | {"B": normal(b, t, 3, n), "C": normal(b, t, 3, n)}, (), (2,))

    convolution = {"x": normal(b, d, t), "weight": normal(d, 3), "bias": normal(d), "initial_states": normal(b, d, 2)}
    yield Case(scan.causal_conv1d, convolution | {"return_final_states": True}, (0, 1), (2,))
    yield Case(scan.gated_rms_norm, {"x": normal(b, t, d), "z": normal(b, t, d), "weight": normal(d)}, (0, 1), (2,))

    linear = {"q": normal(b, t, h, n), "k": normal(b, t, h, n), "v": normal(b, t, h, d)}
    for gate in (-unit(b, t, h, n), -unit(b, t, h), -unit(h), None):
        arguments = linear | {"g": gate, "initial_state": normal(b, h, n, d)}
        yield Case(scan.gated_linear_attention, arguments, (0, 1, 2), (3,))


def other_cases(b=BATCH, h=HEADS, d=8):
    scores = {"q": normal(b, h, 6, d), "k": normal(b, h, 6, d), "tables": [normal(3, d), normal(h, 5, d)]}
    scores |= {"q_grid": (2, 3), "content_bias": normal(h, d), "position_biases": [None, normal(h, d)]}
    mask = torch.rand(b, 1, 6, 6) > 0.2
    yield Case(attention.relative_attention, scores | {"v": normal(b, h, 6, d), "attn_mask": mask}, (0, 1), (2,))
    yield Case(attention.relative_logits, scores, (0, 1))
    added = {"logits": normal(b, 6, 6), "terms": [normal(b, 6, 3), normal(b, 6, 5)], "q_grid": (2, 3)}
    yield Case(attention.add_relative_logits, added, (0,))
    mixture = {"x": normal(b, h, 5), "weights": unit(h, 4), "means": normal(4), "widths": unit(h)}
    yield Case(potential.mixture_potential, mixture, (0, 1, 2))


def results_and_gradients(function, arguments, place=lambda tensor: tensor):
    leaves = tree_map_only(
        torch.Tensor, lambda t: t.clone().requires_grad_(t.is_floating_point() or t.is_complex()), arguments
    )
    first = next(iter(leaves))
    leaves[first] = place(leaves[first].detach()).requires_grad_()
    results = [result for result in tree_leaves(function(**leaves)) if result is not None]
    whole = [result.full_tensor() if isinstance(result, DTensor) else result for result in results]
    sum((result.real + result.abs() ** 2).sin().sum() for result in whole).backward()
    gradients = [leaf.grad for leaf in tree_leaves(leaves) if getattr(leaf, "requires_grad", False)]
    return results[0], whole + [grad.full_tensor() if isinstance(grad, DTensor) else grad for grad in gradients]


def check(case, mesh):
    _, expected = results_and_gradients(case.function, case.arguments)
    axes = (*case.kept, *case.gathered)
    choices = [(axis,) for axis in axes] if mesh.ndim == 1 else [(one, other) for one in axes for other in axes]
    for choice in choices:
        name, placements = f"{case.function.__name__} on axes {choice}", tuple(map(Shard, choice))
        place = functools.partial(distribute_tensor, device_mesh=mesh, placements=placements, src_data_rank=None)
        first, actual = results_and_gradients(case.function, case.arguments, place)
        for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            assert_close(ours, theirs, name=f"{name}, tensor {position}")
        if mesh.ndim == 1:
            assert first.placements == (placements if choice[0] in case.kept else (Replicate(),)), name


def check_traffic(mesh):
    """Sharded channels need no exchange, and sharded time exchanges states alone, whatever the length."""
    x, gates = normal(2, 64, 4), unit(2, 64, 4)
    for axis, exchanges in ((2, 0), (1, 2)):
        sharded = [distribute_tensor(part, mesh, [Shard(axis)], src_data_rank=None) for part in (x, gates)]
        with torch.profiler.profile(record_shapes=True) as profile, CommDebugMode() as traffic:
            scan.linear_scan(*sharded)
        gathered = [event.input_shapes[0] for event in profile.events() if "all_gather_into" in event.name]
        assert traffic.get_total_counts() == exchanges and len(gathered) >= exchanges
        assert all(shape[-2:] == [2, 4] and torch.Size(shape).numel() <= 16 for shape in gathered), gathered


def check_decoding(mesh):
    state, rest = normal(2, 6, 3), (normal(2, 6), unit(2, 6), -unit(6, 3), normal(2, 3), normal(2, 3), normal(6))
    sharded, unfit = (distribute_tensor(state.clone(), mesh, [Shard(axis)], src_data_rank=None) for axis in (1, 2))
    assert_close(scan.selective_state_update(sharded, *rest).full_tensor(), scan.selective_state_update(state, *rest))
    assert_close(sharded.full_tensor(), state)
    with pytest.raises(ValueError, match="state is updated in place"):
        scan.selective_state_update(unfit, *rest)


def main(backend):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2, 2) if dist.get_world_size() == 4 else (dist.get_world_size(),))
    cases = [*spiking_cases(), *scan_cases(), *other_cases()]
    for case in cases:
        with nullcontext() if backend == "kernels" else ranvier.backend("reference"):
            check(case, mesh)
    if mesh.ndim == 1:
        with ranvier.backend("reference"):
            check_traffic(mesh)
            check_decoding(mesh)
    print(f"rank {dist.get_rank()} checked {len(cases)} cases", flush=True)
    leave()


if __name__ == "__main__":
    main(sys.argv[1])
