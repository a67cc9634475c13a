"""Train a spiking classifier, and compare its speed with the plain PyTorch loop."""

import copy
import math
import statistics
import time
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import ranvier
from ranvier.errors import InputError
from ranvier.recipes import datasets, userdata
from ranvier.recipes.console import progress, say
from ranvier.recipes.datasets import Dataset, Events, Split
from ranvier.recipes.devices import World, describe, joined_world, synchronize
from ranvier.recipes.files import atomic_path, load_tensors, output_folder, save_tensors
from ranvier.spiking import LIF, surrogates

_KIND, _VERSION = "a spiking classifier", 1
_TIMED_STEPS = 7


class Classifier(nn.Module):
    """Two layers of LIF neurons, each with its own trained time constant, and a linear readout of their rates.

    It takes inputs in their own units. If it was trained on events, `bin_width` is the time that one step counts.
    """

    centre: Tensor
    spread: Tensor

    def __init__(self, features: int, hidden: int, classes: list[str], bin_width: float | None = None) -> None:
        super().__init__()
        self.features, self.hidden, self.classes, self.bin_width = features, hidden, classes, bin_width
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("spread", torch.ones(features))
        self.spiking = nn.Sequential(
            nn.Linear(features, hidden), self._neurons(), nn.Linear(hidden, hidden), self._neurons()
        )
        self.readout = nn.Linear(hidden, len(classes))

    def _neurons(self) -> LIF:
        taus = torch.linspace(2.0, 20.0, self.hidden)
        return LIF(taus, max_spikes=1, norm_input=False, detach_reset=True, surrogate=surrogates.atan(2.0))

    def forward(self, x: Tensor) -> Tensor:
        """Class scores (batch, classes) for inputs (batch, time, features)."""
        return self.readout(self.spiking(self.standardise(x)).mean(1))

    def standardise(self, x: Tensor) -> Tensor:
        return (x - self.centre) / self.spread

    def save(self, path: Path) -> None:
        """Write the weights and sizes as a safetensors file."""
        settings = {name: getattr(self, name) for name in ("features", "hidden", "classes", "bin_width")}
        save_tensors(path, self.state_dict(), kind=_KIND, version=_VERSION, settings=settings)

    @classmethod
    def load(cls, path: Path) -> "Classifier":
        """Read a file that `save` or `ranvier classify` wrote."""
        tensors, settings, _ = load_tensors(path, kind=_KIND, version=_VERSION)
        model = cls(**settings)
        model.load_state_dict(tensors)
        return model


@dataclass
class Result:
    """The trained model, each epoch's loss and held-out accuracy, and (on the first process) the results' folder."""

    model: Classifier
    losses: list[float] = field(default_factory=list)
    accuracies: list[float] = field(default_factory=list)
    folder: Path | None = None


def classify(
    *,
    data: Path | None = None,
    test: Path | None = None,
    duration: float | None = None,
    out: Path | None = None,
    epochs: int = 20,
    steps: int = 64,
    hidden: int = 128,
    batch_size: int = 64,
    learning_rate: float = 5e-3,
    seed: int = 0,
    device: str | None = None,
) -> Result:
    """Train, report accuracy and speed, and save `weights.safetensors` and `training.png` in `out`.

    `data`, `test` and `duration` are as for `userdata.load`; the default is the handwritten digits.
    Under torchrun the processes share each batch, so `batch_size` is the total over all of them.
    """
    counts = {"epochs": epochs, "steps": steps, "hidden": hidden, "batch_size": batch_size}
    for name, value in {**counts, "learning_rate": learning_rate}.items():
        if not 0 < value < math.inf:
            raise InputError(f"{name} must be positive and finite, got {value}")
    if data is None and (test, duration) != (None, None):
        raise InputError("--test and --duration need --data")
    with joined_world(device) as world:
        dataset = datasets.digits(steps) if data is None else userdata.load(data, test, steps, duration)
        folder = output_folder(out, "classify") if world.rank == 0 else None
        processes = f", {world.size} processes" if world.size > 1 else ""
        say(f"Training on {len(dataset.train.labels)} samples of {dataset.name} ({describe(world.device)}{processes})")
        torch.manual_seed(seed)
        inputs = dataset.train.inputs
        model = Classifier(inputs.shape[2], hidden, dataset.classes)
        if data is not None:
            say(f"Read as {inputs.shape[1]} steps of {inputs.shape[2]} features, in {len(dataset.classes)} classes")
            model.centre, model.spread = dataset.train.centre_and_spread()
            model.bin_width = inputs.duration / steps if isinstance(inputs, Events) else None
        result = _train(model.to(world.device), dataset, world, epochs, batch_size, learning_rate, seed)
    if folder is not None:
        result.folder = folder
        _report(result, folder, dataset, batch_size, world.device)
    return result


def _train(
    model: Classifier, data: Dataset, world: World, epochs: int, batch_size: int, learning_rate: float, seed: int
) -> Result:
    shared = DistributedDataParallel(model, broadcast_buffers=False) if world.size > 1 else model
    samples = len(data.train.labels)
    batches = epochs * math.ceil(samples / batch_size)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, batches)
    shuffle = torch.Generator().manual_seed(seed)
    result, note = Result(model), "compiling"
    with progress("Training", batches) as advance:
        advance(0, note)
        for epoch in range(1, epochs + 1):
            total = torch.zeros((), device=world.device)
            for rows in torch.randperm(samples, generator=shuffle).split(batch_size):
                loss = _summed_loss(shared, _batch(data.train, rows[world.rank :: world.size], world.device))
                optimizer.zero_grad()
                # DDP averages over processes, whose shares of a batch may be unequal.
                (loss * (world.size / len(rows))).backward()
                optimizer.step()
                schedule.step()
                total += loss.detach()
                advance(1, note if epoch > 1 else "")
            if world.size > 1:
                dist.all_reduce(total)
            if not total.isfinite():
                raise InputError(f"the loss became {total.item()} in epoch {epoch}: lower the learning rate")
            result.losses.append(total.item() / samples)
            result.accuracies.append(accuracy(model, data.test, world.device))
            note = f"loss {result.losses[-1]:.3f}, held out {result.accuracies[-1]:.1%}"
            advance(0, note)
    return result


class _Batch(NamedTuple):
    inputs: Tensor
    labels: Tensor


def _batch(split: Split, rows: Tensor, device: torch.device) -> _Batch:
    return _Batch(split.inputs[rows].to(device).float(), split.labels[rows].to(device))


def _summed_loss(model: nn.Module, batch: _Batch) -> Tensor:
    return nn.functional.cross_entropy(model(batch.inputs), batch.labels, reduction="sum")


@torch.no_grad()
def accuracy(model: Classifier, split: Split, device: torch.device, batch_size: int = 128) -> float:
    """The share of `split` that `model` labels rightly."""
    batches = (_batch(split, rows, device) for rows in torch.arange(len(split.labels)).split(batch_size))
    return int(sum((model(inputs).argmax(1) == labels).sum() for inputs, labels in batches)) / len(split.labels)


def _report(result: Result, folder: Path, data: Dataset, batch_size: int, device: torch.device) -> None:
    weights, picture = folder / "weights.safetensors", folder / "training.png"
    result.model.save(weights)
    say(f"Held-out accuracy: {result.accuracies[-1]:.1%} on {len(data.test.labels)} samples")
    batch = _batch(data.train, torch.arange(len(data.train.labels))[:batch_size], device)
    fused, plain = (_step_seconds(result.model, batch, plain=plain) for plain in (False, True))
    say(
        f"Forward and backward of the whole network: {fused * 1e3:.2f} ms, "
        f"against {plain * 1e3:.2f} ms with the plain PyTorch loop ({plain / fused:.1f}x)"
    )
    with atomic_path(picture) as partial:
        _draw(result, _batch(data.test, torch.tensor([0]), device)).savefig(partial, dpi=130)
    say(f"Saved {weights} and {picture}")


def _step_seconds(model: Classifier, batch: _Batch, *, plain: bool) -> float:
    model = copy.deepcopy(model)
    times = []
    with ranvier.backend("reference") if plain else nullcontext():
        for _ in range(1 + _TIMED_STEPS):
            start = time.perf_counter()
            _summed_loss(model, batch).backward()
            synchronize(batch.inputs.device)
            times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


@torch.no_grad()
def _draw(result: Result, sample: _Batch) -> Figure:
    model = result.model
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    raster, loss, held_out = figure.subplots(1, 3, width_ratios=(2, 1, 1))
    for layer, depth in enumerate((2, 4)):
        times, neurons = model.spiking[:depth](model.standardise(sample.inputs))[0].cpu().nonzero().T
        raster.scatter(times, neurons + layer * model.hidden, s=4, marker="s", linewidths=0, label=f"layer {layer + 1}")
    truth, guess = model.classes[int(sample.labels)], model.classes[int(model(sample.inputs).argmax())]
    raster.set_title(f"Spikes for a held-out {truth}, read as {guess}", parse_math=False)
    raster.set(xlabel="time step", ylabel="neuron")
    raster.legend(loc="upper left", bbox_to_anchor=(1, 1), markerscale=3, frameon=False)
    epochs = range(1, len(result.losses) + 1)
    loss.semilogy(epochs, result.losses, marker=".")
    loss.set(title="Training loss", xlabel="epoch")
    held_out.plot(epochs, [100 * share for share in result.accuracies], marker=".")
    held_out.set(title=f"Held-out accuracy: {result.accuracies[-1]:.1%}", xlabel="epoch", ylabel="%")
    for curve in (loss, held_out):
        curve.locator_params(axis="x", integer=True)
    return figure
