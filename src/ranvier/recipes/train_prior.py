"""`ranvier train-prior`: learns a patch prior from pictures by denoising score matching."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from skimage import data
from torch import Tensor

from ranvier.errors import InputError
from ranvier.potential import PatchPrior, mixture_potential
from ranvier.recipes.console import progress, say
from ranvier.recipes.denoise import PRIOR_KIND, PRIOR_VERSION
from ranvier.recipes.devices import describe, pick_device
from ranvier.recipes.files import atomic_path, output_folder, save_tensors
from ranvier.recipes.images import grey_pictures

PATCHES = 200_000  # drawn once, evenly from all the pictures
LARGEST_NOISE = 0.4
REPORT_EVERY = 100


@dataclass(frozen=True)
class Training:
    size: int = 7
    scale_mixture: bool = True
    random_start: bool = False
    steps: int = 3000
    batch_size: int = 256
    filter_rate: float = 2e-2
    weight_rate: float | None = None  # 1e-3 for a scale mixture, and 1e-4 for a grid
    decay: bool = True  # whether both rates fall to zero along a cosine
    seed: int = 0


class _RowBelief:
    """AdaBelief with one second moment for each filter and each row of weights, which keeps a step's direction."""

    def __init__(self, parameter: Tensor, rate: float) -> None:
        self.parameter, self.rate, self.steps = parameter, rate, 0
        self.mean, self.spread = torch.zeros_like(parameter).flatten(1), parameter.new_zeros(len(parameter), 1)

    @torch.no_grad()
    def step(self, gradient: Tensor, factor: float) -> None:
        self.steps += 1
        self.mean.lerp_(gradient.flatten(1), 0.1)
        self.spread.lerp_((gradient.flatten(1) - self.mean).square().sum(1, keepdim=True), 0.001)
        rate = factor * self.rate * math.sqrt(1 - 0.999**self.steps) / (1 - 0.9**self.steps)
        self.parameter.flatten(1).addcdiv_(self.mean, self.spread.sqrt() + 1e-16, value=-rate)


def default_pictures() -> list[np.ndarray]:
    """Four photographs that come with scikit-image, in grey on [0, 1]."""
    pictures = data.astronaut(), data.chelsea(), data.rocket(), data.stereo_motorcycle()[0]
    return [picture.mean(2, dtype=np.float32) / 255 for picture in pictures]


def draw_patches(pictures: Iterable[np.ndarray], each: int, size: int, seed: int) -> Tensor:
    """Random patches, each in a random one of its eight orientations. One picture is held at a time."""
    rng, drawn = np.random.default_rng(seed), []
    for picture in pictures:
        windows = np.lib.stride_tricks.sliding_window_view(picture, (size, size))
        drawn.append(windows[rng.integers(windows.shape[0], size=each), rng.integers(windows.shape[1], size=each)])
    patches = np.concatenate(drawn)
    for turned in (lambda p: p[:, ::-1], lambda p: p[:, :, ::-1], lambda p: p.transpose(0, 2, 1)):
        chosen = rng.random(len(patches)) < 0.5
        patches[chosen] = turned(patches[chosen])
    return torch.from_numpy(patches)


def fit(patches: Tensor, training: Training) -> tuple[PatchPrior, list[float]]:
    """A prior for these patches, on their device, and the mean loss of each hundred steps."""
    torch.manual_seed(training.seed)
    prior = PatchPrior(training.size, scale_mixture=training.scale_mixture, random_start=training.random_start)
    prior.to(patches.device)
    weight_rate = training.weight_rate or (1e-3 if training.scale_mixture else 1e-4)
    optimisers = _RowBelief(prior.filters, training.filter_rate), _RowBelief(prior.weights, weight_rate)
    recent, losses = [], []
    with progress("training", training.steps) as advance:
        for step in range(training.steps):
            batch = patches[torch.randint(len(patches), (training.batch_size,), device=patches.device)]
            loss = prior(batch, LARGEST_NOISE * torch.rand(len(batch), device=patches.device))
            gradients = torch.autograd.grad(loss, (prior.filters, prior.weights))
            factor = 0.5 + 0.5 * math.cos(math.pi * step / training.steps) if training.decay else 1.0
            for optimiser, gradient in zip(optimisers, gradients, strict=True):
                optimiser.step(gradient, factor)
            prior.project_()
            recent.append(loss.detach())
            if len(recent) == REPORT_EVERY or step == training.steps - 1:
                losses.append(float(torch.stack(recent).mean()))
                advance(len(recent), f"loss {losses[-1]:.3f}")
                recent = []
    return prior, losses


def train_prior(folder: Path | None, out: Path | None, training: Training, device: str | None = None) -> None:
    """Train on the pictures under `folder`, and save the prior and a picture of it."""
    for name, rate in (("--filter-rate", training.filter_rate), ("--weight-rate", training.weight_rate)):
        if rate is not None and not 0 < rate <= 1:
            raise InputError(f"{name} must be over 0 and at most 1, got {rate}")
    place = pick_device(device)
    if out is not None and (out / "prior.safetensors").exists():
        raise InputError(f"{out} already holds a prior; choose another folder with --out")
    pictures, count = grey_pictures(folder, training.size) if folder else (own := default_pictures(), len(own))
    patches = draw_patches(pictures, math.ceil(PATCHES / count), training.size, training.seed)
    out = output_folder(out, "prior")
    say(f"Training on {len(patches):,} patches of {count} pictures ({describe(place)})")
    prior, losses = fit(patches.to(place), training)
    path = out / "prior.safetensors"
    save_tensors(path, prior.state_dict(), kind=PRIOR_KIND, version=PRIOR_VERSION, settings=asdict(training))
    with atomic_path(out / "prior.png") as partial:
        _draw(prior.cpu()).savefig(partial, dpi=110)
    say(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}. Saved {path} and {out / 'prior.png'}")


@torch.no_grad()
def _draw(prior: PatchPrior) -> Figure:
    """The filters, and in the same places their potentials at three noise levels."""
    side, count = prior.size, len(prior.filters)
    order = prior.filters.flatten(1).norm(dim=1).argsort()
    figure = Figure(figsize=(13, 6.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    filters = prior.filters[order] / prior.filters[order].abs().amax((1, 2), keepdim=True).clamp(min=1e-12)
    framed = torch.nn.functional.pad(filters, (0, 1, 0, 1, 0, 1), value=math.nan)
    mosaic = framed.view(side, side, side + 1, side + 1).transpose(1, 2).reshape(side * (side + 1), -1)
    left.imshow(mosaic, cmap="gray", vmin=-1, vmax=1)
    left.set_title("Filters, from the shortest to the longest")
    x, place = torch.linspace(-1, 1, 201), torch.arange(count)[:, None]
    heights = None
    for sigma, colour in ((0.0, "#1a202c"), (0.05, "#2b6cb0"), (0.2, "#dd6b20")):
        curves = mixture_potential(x.expand(1, count, -1), *prior.mixture(sigma), only="potential")[0][0, order]
        curves = curves - curves.amin(1, keepdim=True)
        heights = curves.amax(1, keepdim=True).clamp(min=1e-6) if heights is None else heights
        across, up = place % side + 0.45 * x, 0.85 * (curves / heights).clamp(max=1) - place // side
        right.plot(across.T, up.T, color=colour, linewidth=0.8)[0].set_label(f"noise {sigma:g}")
    right.set_title("Their potentials on [-1, 1]")
    figure.legend(loc="outside lower right", ncols=3, frameon=False)
    for axes in (left, right):
        axes.set_axis_off()
    return figure
