"""Mixture potentials, with both results and the gradients of x, the weights and the widths."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.case import DTYPE_NAMES, Call, Case, Recorded, Window, compiled, direct, draw_size
from ranvier import potential

CHECKED_TERMS = 2**22

# shape: our target, the original CUDA operation and torch.compile, each on an H100, and the label in the chart
H100_ROWS = {
    (1, 48, 512, 512): ((0.43, 3.0), (4.34, 108), (4.93, 15.1), "mixture potential, image"),
    (1000, 4800, 1, 1): ((0.45, 1.5), (1.83, 16.2), (2.66, 7.56), "mixture potential, training"),
    (1000, 48, 1, 1): ((0.045, 0.27), (0.096, 0.553), (0.030, 1.19), None),
}


def plain(x, weights, means, widths):
    """The formula as a user would write it."""

    def spread(parameter):
        return parameter.reshape(*parameter.shape[:-1], *[1] * (x.ndim - 2), parameter.shape[-1])

    rates = 1 / spread(widths[:, None] if widths.ndim == 1 else widths)
    distances = (x.unsqueeze(-1) - spread(means)) * rates
    exponents = spread(weights).log() + (rates / math.sqrt(2 * math.pi)).log() - distances**2 / 2
    top = exponents.detach().amax(-1)
    densities = (exponents - top.unsqueeze(-1)).exp()
    total = densities.sum(-1)
    return -(top + total.log()).to(x.dtype), ((densities * distances * rates).sum(-1) / total).to(x.dtype)


@dataclass(frozen=True)
class Mixture:
    """One problem. `widths` are per "channel", "sample" or "component"; the last has free, trained means too."""

    device: str
    shape: tuple[int, ...]
    components: int = 125
    widths: str = "channel"
    dtype: torch.dtype = torch.float32
    channels_last: bool = False

    def inputs(self):
        (batch, channels, *_), count = self.shape, self.components
        with torch.device(self.device):
            x = (0.4 * torch.randn(self.shape)).to(self.dtype)
            means = torch.linspace(-1, 1, count)
            weights = (0.1 + torch.rand(channels, count)) / (1 + 500 * means**2)
            shape = {"channel": (channels,), "sample": (batch, channels, 1), "component": (channels, count)}[
                self.widths
            ]
            # From one spacing of the means to 24 of them, the median while a prior trains.
            widths = 2 / max(count - 1, 24) * 24 ** torch.rand(shape)
            if self.widths == "component":
                means = (0.5 * torch.randn(channels, count)).requires_grad_()
        if self.channels_last:
            x = x.movedim(1, -1).contiguous().movedim(-1, 1)
        weights = weights / weights.sum(-1, keepdim=True)
        return {
            "x": x.requires_grad_(),
            "weights": weights.requires_grad_(),
            "means": means,
            "widths": widths.requires_grad_(),
        }

    def window(self):
        axes = {"x": 1, "weights": 0, "widths": int(self.widths == "sample")}
        axes |= {"means": 0} if self.widths == "component" else {}
        return Window(max(1, CHECKED_TERMS * self.shape[1] // (math.prod(self.shape) * self.components)), axes, 1)

    def case(self, eager=False, **extras):
        notes = f", widths per {self.widths}" * (self.widths != "channel") + ", channels last" * self.channels_last
        return Case(
            f"{self.shape} {DTYPE_NAMES[self.dtype]}, K {self.components}{notes}",
            self.inputs,
            {
                "function": direct(potential.mixture_potential),
                "layer": layer,
                "compiled": compiled(potential.mixture_potential),
            },
            {"torch.compile": compiled(plain)} | ({"eager": direct(plain)} if eager else {}),
            reference=plain,
            check_on=self.window(),
            **extras,
        )


def layer(x, weights, means, widths):
    module = potential.MixturePotential(weights, means, widths, learn_means=means.requires_grad, learn_widths=True)
    return Call(lambda: module(x), wrt=[x, *module.parameters()])


def _plain_denoising(prior, image, sigma):
    filters, (weights, means, widths) = prior.filters[:, None], prior.mixture(sigma)
    _, activation = plain(F.conv2d(image[None, None], filters.to(image)), weights, means, widths)
    cover = F.conv_transpose2d(torch.ones_like(activation[:, :1]), torch.ones_like(filters[:1]).to(image))
    return image - sigma**2 * (F.conv_transpose2d(activation, filters.to(image)) / cover)[0, 0]


def _denoising(device, side):
    prior = functools.cache(lambda: potential.PatchPrior.pretrained().to(device))
    peer = compiled(_plain_denoising)
    return Case(
        f"PatchPrior.denoise, {side} x {side} grey",
        lambda: {"image": 0.1 * torch.randn(side, side, device=device), "sigma": 0.1},
        {"layer": lambda **inputs: functools.partial(prior().denoise, **inputs)},
        {"torch.compile": lambda **inputs: peer(prior=prior(), **inputs)},
        reference=lambda **inputs: _plain_denoising(prior(), **inputs),
        check_on=lambda inputs: inputs | {"image": inputs["image"][:140, :140]},
        backward=False,
    )


def _photograph(device):
    """What `ranvier denoise` does between reading a file and writing one, noise estimation included."""

    def inputs():
        from skimage import data

        clean = np.tile(data.coffee(), (8, 7, 1))[:3000, :4000]
        noise = np.random.default_rng(0).standard_normal(clean.shape, dtype=np.float32)
        return {"clean": clean, "noisy": (clean + 13 * noise).round().clip(0, 255).astype(np.uint8)}

    def recipe(clean, noisy):
        from ranvier.recipes.denoise import denoise_pixels

        prior = potential.PatchPrior.pretrained().to(device)
        return Call(lambda: denoise_pixels(noisy, 255.0, prior)[0], graph=False)

    def noise_left(clean, noisy):
        return np.std(recipe(clean, noisy).run() - clean.astype(float)) / np.std(noisy - clean.astype(float))

    return Case(
        "blind denoising, 12-megapixel colour photograph",
        inputs,
        {"recipe": recipe},
        check=noise_left,
        check_on=lambda inputs: {name: pixels[:400, :600] for name, pixels in inputs.items()},
        tolerance=0.6,
        backward=False,
    )


def _scaling(problem):
    def grown(factor):
        return replace(problem, shape=(factor * problem.shape[0], *problem.shape[1:])).case()

    return {"startup": True, "grown": grown}


def cases(device):
    if device == "cuda":
        for shape, (target, origin, inductor, headline) in H100_ROWS.items():
            problem = Mixture(device, shape)
            recorded = {"VLOGroup/logsumexp": Recorded(origin), "torch.compile, another form": Recorded(inductor)}
            extras = _scaling(problem) if shape[0] == 1 else {}
            yield problem.case(target=target, recorded=recorded, headline=headline, **extras)
        others = [
            Mixture(device, (100_000, 48), widths="sample"),
            Mixture(device, (3, 47, 251, 331), 101, dtype=torch.bfloat16, channels_last=True),
            Mixture(device, (16, 21, 96, 96), 20, widths="component"),
        ]
        yield from (_denoising(device, 1024), _photograph(device), *(problem.case() for problem in others))
        return
    image, ratios = Mixture(device, (1, 8, 192, 192)), {"torch.compile": 5, "eager": 20}
    yield image.case(eager=True, target_ratio=ratios, headline="mixture potential, image", **_scaling(image))
    for problem in (
        Mixture(device, (1000, 192, 1, 1)),
        Mixture(device, (1000, 48, 1, 1)),
        Mixture(device, (4000, 48), widths="sample"),
        Mixture(device, (4, 21, 48, 48), 20, widths="component"),
    ):
        yield problem.case(eager=True, target_ratio=ratios)
    yield from (_denoising(device, 384), _photograph(device))


def draw(rng, device):
    components, channels = draw_size(rng, 2, 256), draw_size(rng, 1, 256)
    elements = max(1, draw_size(rng, 2**16, 2**29 if device == "cuda" else 2**24) // (components * channels))
    batch = min(elements, draw_size(rng, 1, 64))
    height = draw_size(rng, 1, math.isqrt(elements // batch))
    shape = rng.choice([(elements, channels), (batch, channels, height, elements // batch // height)])
    return Mixture(
        device,
        shape,
        components,
        widths=rng.choice(["channel", "channel", "sample", "component"]),
        dtype=rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16]),
        channels_last=len(shape) == 4 and rng.random() < 0.3,
    ).case()
