"""Run under torchrun: our layers, trained under DDP and FSDP2, must end with one process's weights."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

import ranvier
from ranvier import attention, potential, scan, spiking
from tests.distributed.leaving import leave
from tests.support import assert_close

BATCH, STEPS, WIDTH = 4, 6, 16


class Probe(nn.Module):
    """One of our layers on (batch, steps, width), behind a linear one."""

    def __init__(self, layer):
        super().__init__()
        self.entry, self.layer = nn.Linear(WIDTH, WIDTH), layer

    def forward(self, x):
        x = self.entry(x)
        if isinstance(self.layer, potential.PatchPrior):
            clean, noise = x[:, :2].unflatten(2, (4, 4)).unbind(1)
            return self.layer(0.1 * clean, torch.full((len(x),), 0.2), noise)
        return tree_leaves(self.layer(x))[0].square().mean()


def layers():
    """Each layer, and whether it runs on the kernels. The rest take the reference, which compiles nothing."""
    yield spiking.LIF(3.0, 2.0), True
    yield spiking.IAF(nn.Parameter(torch.ones(WIDTH))), False
    yield spiking.ALIF(3.0, 5.0), False
    yield spiking.RecurrentLIF(3.0, nn.Linear(WIDTH, WIDTH, bias=False)), False
    yield spiking.ExpLeak(3.0), False
    yield spiking.PSP(nn.Parameter(torch.rand(3))), False
    yield spiking.SpikeResponse(3.0), False
    yield spiking.PSN(STEPS), False
    yield spiking.SlidingPSN(3), False
    yield scan.Mamba(WIDTH), False
    yield scan.Mamba2(WIDTH, 16, headdim=8), False
    yield scan.MinGRU(WIDTH, WIDTH), False
    yield scan.LRU(WIDTH, 8), False
    yield attention.RelativeAttention(WIDTH, 2, (2, 3), biases=True), False
    yield potential.PatchPrior(4, 9), False
    yield potential.MixturePotential.on_grid(STEPS, 9, 6.0, learn_means=True, learn_widths=True), False


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
        for layer in model.modules():
            if isinstance(layer, potential.PatchPrior):
                layer.project_()
    found = [(parameter.detach(), parameter.grad) for parameter in model.parameters() if parameter.requires_grad]
    return [part.full_tensor() if isinstance(part, DTensor) else part for pair in found for part in pair]


def fsdp(model):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model.layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def check(layer):
    model, batches = Probe(layer), 4 * torch.randn(3, BATCH, STEPS, WIDTH)
    expected = train(copy.deepcopy(model), batches)
    assert all(gradient.any() for gradient in expected[1::2])
    share = batches.chunk(dist.get_world_size(), dim=1)[dist.get_rank()]
    for wrap in (DistributedDataParallel, fsdp):
        for ours, theirs in zip(train(wrap(copy.deepcopy(model)), share), expected, strict=True):
            assert_close(ours, theirs, name=f"{type(layer).__name__} under {wrap.__name__}")


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    for layer, on_kernels in layers():
        with ranvier.backend("numba" if on_kernels else "reference"):
            check(layer)
    print(f"rank {dist.get_rank()} checked every layer", flush=True)
    leave()


if __name__ == "__main__":
    main()
