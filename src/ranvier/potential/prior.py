"""The product of Gaussian mixtures over image patches, of Zach, Kobler, Chambolle and Pock (arXiv:2310.12653)."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad

from ranvier.potential.functional import mixture_potential
from ranvier.potential.layers import peaked_grid
from ranvier.potential.projections import project_to_orthogonal, project_to_simplex
from ranvier.runtime import backends, checks, extras
from ranvier.runtime.ops import wants_gradient
from ranvier.runtime.sharding import rewrite_

SHIPPED = Path(__file__).with_name("prior.safetensors")
LARGEST_SIZE = 32
LARGEST_NOISE, NOISE_LEVELS = 0.5, 200  # the range and the resolution of a blind estimate
FINAL_NOISE = 0.01  # where stochastic denoising stops

#: Filter responses held at once. Larger images go tile by tile, with the same result.
_TILE_RESPONSES = {"cpu": 3 << 21, "cuda": 3 << 24}
_ESTIMATE_PATCHES, _FUSED_PATCHES = 1 << 15, 1 << 13

Noise = float | Tensor
Tile = tuple[slice, slice, slice]


class PatchPrior(nn.Module):
    """A density over grey `size` x `size` patches with values in [0, 1], known exactly at every level of added noise.

    Its energy is a sum of mixture potentials of the responses to size**2 - 1 orthogonal, zero-mean filters. Images are
    (..., H, W). A noise level `sigma` is a standard deviation: a number, one for each image (...), or one for each
    patch (..., H - size + 1, W - size + 1).

    Args:
        size: The side of a patch.
        components: In each mixture; by default 125, or 20 in a scale mixture.
        scale_mixture: Give the components zero means and widths of 0.01 * 1.4**k, in place of even means on [-1, 1].
        symmetric: Learn half of the weights and mirror them, so that an image and its negative are equally likely.
        random_start: Start from random filters, not from those of the discrete cosine transform.
    """

    means: Tensor
    base_widths: Tensor

    def __init__(
        self,
        size: int = 7,
        components: int | None = None,
        *,
        scale_mixture: bool = False,
        symmetric: bool = True,
        random_start: bool = False,
    ) -> None:
        super().__init__()
        if not 2 <= size <= LARGEST_SIZE:
            raise ValueError(f"size must be from 2 to {LARGEST_SIZE}, got {size}")
        count = (20 if scale_mixture else 125) if components is None else components
        weights, means, spacing = peaked_grid(size**2 - 1, count)
        widths = torch.tensor([spacing])
        if scale_mixture:
            weights, means = torch.full_like(weights, 1 / count), torch.zeros(count)
            widths = 0.01 * 1.4 ** torch.arange(count)
        elif symmetric:
            weights = weights[:, : (count + 1) // 2].clone()
        filters = torch.randn(size**2 - 1, size, size) / size if random_start else _cosine_filters(size)
        self.filters, self.weights = nn.Parameter(filters), nn.Parameter(weights)
        self.register_buffer("means", means)
        self.register_buffer("base_widths", widths)
        self.project_()

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> Self:
        """A prior of whatever shape these `filters` (J, b, b), `weights`, `means` (K,) and `base_widths` have."""
        if state.keys() != {"filters", "weights", "means", "base_widths"}:
            raise ValueError(f"a prior has filters, weights, means and base_widths, got {', '.join(state)}")
        for name, ndim in (("filters", 3), ("weights", 2), ("means", 1), ("base_widths", 1)):
            checks.tensor(name, state[name], ndim=ndim)
        (channels, size, _), count = state["filters"].shape, len(state["means"])
        checks.tensor("filters", state["filters"], shape=(channels, size, size))
        stored = count if state["weights"].shape[1] == count else (count + 1) // 2
        checks.tensor("weights", state["weights"], shape=(channels, stored))
        checks.broadcasts_to("base_widths", state["base_widths"], (count,))
        prior = cls(2)
        for name, tensor in state.items():
            copy = tensor.detach().clone()
            setattr(prior, name, nn.Parameter(copy) if name in ("filters", "weights") else copy)
        return prior

    @classmethod
    def pretrained(cls) -> Self:
        """The 7 x 7 scale mixture that `ranvier train-prior` makes with its defaults, frozen."""
        extras.require("recipes", "safetensors")
        from safetensors.torch import load_file

        return cls.from_state_dict(load_file(SHIPPED)).requires_grad_(False)

    @property
    def size(self) -> int:
        return self.filters.shape[-1]

    def extra_repr(self) -> str:
        return f"size={self.size}, components={len(self.means)}, scale_mixture={len(self.base_widths) > 1}"

    def mixture(self, sigma: Noise = 0.0) -> tuple[Tensor, Tensor, Tensor]:
        """The weights, means and widths of the filters' responses. A `sigma` of shape (B,) gives widths per sample."""
        variance = sigma[..., None, None] ** 2 if isinstance(sigma, Tensor) else sigma**2
        lengths = self.filters.square().sum((1, 2))[:, None]
        return self._mirrored(self.weights), self.means, (self.base_widths**2 + lengths * variance).sqrt()

    def _mirrored(self, weights: Tensor) -> Tensor:
        missing = len(self.means) - weights.shape[1]
        return torch.cat([weights, weights[:, :missing].flip(1)], 1) if missing else weights

    @torch.no_grad()
    def project_(self) -> None:
        """Make the filters orthogonal and the weights a distribution again. Call it after each optimiser step."""
        rewrite_(self.filters, project_to_orthogonal)
        rewrite_(self.weights, lambda weights: project_to_simplex(self._mirrored(weights))[:, : weights.shape[1]])

    def forward(self, clean: Tensor, sigma: Tensor, noise: Tensor | None = None) -> Tensor:
        """The loss of denoising score matching: the mean of |sigma * grad E(clean + sigma * noise) - noise|**2.

        `clean` is (B, size, size) and `sigma` (B,), so one call covers every level. `noise` is drawn unless given.
        """
        checks.tensor("clean", clean, shape=(len(clean), self.size, self.size))
        checks.tensor("sigma", sigma, shape=(len(clean),))
        noise = (torch.randn_like(clean) if noise is None else noise).flatten(1)
        filters = self.filters.flatten(1)
        responses = (clean.flatten(1) + sigma[:, None] * noise) @ filters.T
        _, activation = mixture_potential(responses, *self.mixture(sigma), only="activation")
        return (sigma[:, None] * (activation @ filters) - noise).square().sum(1).mean()

    def energy(self, image: Tensor, sigma: Noise = 0.0, *, per_patch: bool = False) -> Tensor:
        """The energies of all overlapping patches, summed for each image unless `per_patch`."""
        images, levels = self._batched(image, sigma)
        energies = images.new_empty(self._patch_shape(images))
        for patches, pixels in self._tiles(images):
            found = self._potentials(self._responses(images[pixels]), _levels_in(levels, patches), "potential")
            energies[patches] = found.sum(1).view_as(energies[patches])
        energies = energies.view(*image.shape[:-2], *energies.shape[1:])
        return energies if per_patch else energies.sum((-2, -1))

    def score(self, image: Tensor, sigma: Noise = 0.0) -> Tensor:
        """Minus the gradient of the energy, over the number of patches that cover each pixel."""
        return self._overlapped(*self._batched(image, sigma), power=0).view(image.shape).to(image.dtype)

    def denoise(
        self,
        image: Tensor,
        sigma: Noise | None = None,
        *,
        steps: int = 0,
        generator: torch.Generator | None = None,
        advance: Callable[[], None] = lambda: None,
    ) -> Tensor:
        """Remove Gaussian noise of level `sigma`, which is estimated for each image unless given.

        By default the result is the empirical Bayes estimate, from one evaluation. With `steps` (100 to 250 serve) it
        is a sample of the posterior by annealed Langevin dynamics, which keeps a natural grain but has a lower PSNR;
        `advance` is called after each step.
        """
        if steps < 0:
            raise ValueError(f"steps must not be negative, got {steps}")
        images, levels = self._batched(image, self.estimate_noise(image) if sigma is None else sigma)
        if steps:
            result = self._langevin(images, levels, steps, generator, advance)
        else:
            result = self._overlapped(images, levels, power=2).add_(images)
        return result.view(image.shape).to(image.dtype)

    @torch.no_grad()
    def estimate_noise(self, image: Tensor, *, per_patch: bool = False) -> Tensor:
        """The noise level in [0, 0.5] that gives each image, or each of its patches, the least energy.

        An image's estimate is made from up to 32,768 patches spread evenly over it.
        """
        images, _ = self._batched(image, 0.0)
        if per_patch:
            levels = self._noise_of_patches(images)
            return levels.view(*image.shape[:-2], *levels.shape[1:])
        levels = images.new_empty(len(images))
        for index, one in enumerate(images):
            levels[index] = self._noise_of_image(one)
        return levels.view(image.shape[:-2])

    @torch.no_grad()
    def sample(self, count: int, sigma: float = 0.0, *, generator: torch.Generator | None = None) -> Tensor:
        """Exact samples (count, size, size) of zero-mean patches with noise of level `sigma`."""
        if count < 1:
            raise ValueError(f"count must be positive, got {count}")
        weights, means, widths = self.mixture(sigma)
        chosen = torch.multinomial(weights, count, replacement=True, generator=generator)
        responses = torch.normal(means[chosen], widths.expand_as(weights).gather(1, chosen), generator=generator)
        filters = self.filters.flatten(1)
        duals = filters / filters.square().sum(1, keepdim=True).clamp(min=1e-12)
        return (responses.T @ duals).view(count, self.size, self.size)

    def _patch_shape(self, images: Tensor) -> tuple[int, ...]:
        return (*images.shape[:-2], images.shape[-2] - self.size + 1, images.shape[-1] - self.size + 1)

    def _batched(self, image: Tensor, sigma: Noise) -> tuple[Tensor, Noise]:
        """The images as (N, H, W), and their levels as a number, (N,) or (N, rows, columns)."""
        checks.tensor("image", image, device=self.filters.device)
        if image.ndim < 2 or min(image.shape[-2:]) < self.size:
            raise ValueError(f"image must be (..., H, W) with H and W at least {self.size}, got {tuple(image.shape)}")
        images = image.reshape(-1, *image.shape[-2:]).to(self.filters.dtype)
        if not isinstance(sigma, Tensor):
            if not 0 <= sigma < math.inf:
                raise ValueError(f"sigma must be finite and not negative, got {sigma}")
            return images, float(sigma)
        per_patch = sigma.ndim > image.ndim - 2
        shape = self._patch_shape(image) if per_patch else image.shape[:-2]
        checks.broadcasts_to("sigma", sigma, shape)
        return images, sigma.to(images).expand(shape).reshape(len(images), *shape[-2:] * per_patch)

    def _tiles(self, images: Tensor) -> Iterator[tuple[Tile, Tile]]:
        """Blocks that hold every patch once, as slices of the patches and of their pixels."""
        budget = max(1, _TILE_RESPONSES.get(images.device.type, 1 << 22) // len(self.filters))
        count, rows, columns = self._patch_shape(images)
        width = math.ceil(columns / math.ceil(columns / max(math.isqrt(budget), budget // rows)))
        height = math.ceil(rows / math.ceil(rows / max(1, budget // width)))
        depth, rim = max(1, budget // (width * height)), self.size - 1
        for n, y, x in itertools.product(range(0, count, depth), range(0, rows, height), range(0, columns, width)):
            some = slice(n, n + depth)
            patches = some, slice(y, y + height), slice(x, x + width)
            yield patches, (some, slice(y, y + height + rim), slice(x, x + width + rim))

    def _responses(self, images: Tensor, step: int = 1) -> Tensor:
        """(N, filter, patch). A matrix product, since a convolution would round to TF32 by default."""
        return self.filters.flatten(1).expand(len(images), -1, -1) @ F.unfold(images[:, None], self.size, stride=step)

    def _potentials(self, responses: Tensor, levels: Noise, only: Literal["potential", "activation"]) -> Tensor:
        index = int(only == "activation")
        if not isinstance(levels, Tensor) or levels.ndim == 1:
            return mixture_potential(responses, *self.mixture(levels), only=only)[index]
        count, channels, _ = responses.shape
        found = mixture_potential(responses.mT.flatten(0, 1), *self.mixture(levels.flatten()), only=only)[index]
        return found.view(count, -1, channels).mT

    def _overlapped(self, images: Tensor, levels: Noise, power: int) -> Tensor:
        """At each pixel, the mean over the patches that cover it of their score times their level to `power`."""
        total = images.new_zeros(images.shape)
        if self._fuses(images, levels):
            from ranvier.potential.cpu.image import energy_gradient

            for image, into, level in zip(images, total, torch.as_tensor(levels).expand(len(images)), strict=True):
                into.addcmul_(energy_gradient(image, self.filters, self.mixture(level)), level**power, value=-1)
        else:
            self._add_tiles(total, images, levels, power)
        rows, columns = (self._cover(length, images) for length in images.shape[1:])
        return total.div_(rows[:, None]).div_(columns)

    def _fuses(self, images: Tensor, levels: Noise) -> bool:
        """Whether the CPU's kernel for whole images, which has no gradient, can serve and pays."""
        if torch.compiler.is_compiling() or wants_gradient(images, levels, *self.parameters()):
            return False
        plain = backends.choose(images) == "numba" and images.dtype == torch.float32 and type(images) is Tensor
        if not plain or forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
            return False
        _, rows, columns = self._patch_shape(images)
        return self.size <= LARGEST_SIZE and rows * columns >= _FUSED_PATCHES and getattr(levels, "ndim", 0) < 2

    def _add_tiles(self, total: Tensor, images: Tensor, levels: Noise, power: int) -> None:
        for patches, pixels in self._tiles(images):
            tile, own = images[pixels], _levels_in(levels, patches)
            activation = self._potentials(self._responses(tile), own, "activation")
            per_patch = isinstance(own, Tensor) and own.ndim == 3
            if per_patch:
                activation = activation * own.flatten(1)[:, None] ** power  # type: ignore[union-attr]
            pieces = self.filters.flatten(1).T.expand(len(tile), -1, -1) @ activation
            gradient = F.fold(pieces, tile.shape[1:], self.size)[:, 0]
            total[pixels] -= gradient if per_patch else gradient * _per_image(own) ** power

    def _cover(self, length: int, like: Tensor) -> Tensor:
        """How many patches cover each place along an axis."""
        place = torch.arange(1, length + 1, device=like.device)
        return torch.minimum(place, place.flip(0)).clamp(max=min(self.size, length - self.size + 1))

    def _langevin(
        self, noisy: Tensor, levels: Noise, steps: int, generator: torch.Generator | None, advance: Callable[[], None]
    ) -> Tensor:
        """The sampler of Kawar, Vaksman and Elad (2021). An image with no more than the final noise stays as it is."""
        if isinstance(levels, Tensor) and levels.ndim > 1:
            raise ValueError("sigma must be one level for each image when steps are given, got one for each patch")
        levels = torch.as_tensor(levels).to(noisy).expand(len(noisy))
        moves = _per_image(levels > FINAL_NOISE)
        levels, image = levels.where(levels > FINAL_NOISE, 2 * FINAL_NOISE), noisy
        for step in range(1, steps + 1):
            level = levels * (FINAL_NOISE / levels) ** (step / steps)
            rate, slack = _per_image(0.05 * level**2), _per_image(levels**2 - level**2)
            # Within a hair of the first level the pull towards the data would overshoot.
            pull, rate = moves * (rate / slack).clamp(max=1), moves * rate
            for _ in range(3):
                kick = torch.empty_like(noisy).normal_(generator=generator) * (2 * rate).sqrt()
                image = image + rate * self._overlapped(image, level, power=0) + pull * (noisy - image) + kick
            advance()
        return image

    def _noise_of_image(self, image: Tensor) -> Tensor:
        """Zooms in on the best of nine levels, to a finer step than `NOISE_LEVELS` would give."""
        step = 1
        while math.prod(math.ceil(length / step) for length in self._patch_shape(image)) > _ESTIMATE_PATCHES:
            step += 1
        # An odd step does not keep to the same place in each of JPEG's blocks.
        responses = self._responses(image[None], step | 1).expand(9, -1, -1)
        # Clipped highlights and blank margins say nothing about the noise.
        informative = ~(responses[0].abs().amax(0) < 1e-5)
        best, reach = image.new_full((), LARGEST_NOISE / 2), LARGEST_NOISE / 2
        for _ in range(4):
            levels = (best + torch.linspace(-reach, reach, 9, device=image.device)).clamp(0, LARGEST_NOISE)
            energies = self._potentials(responses, levels, "potential").sum(1).mul_(informative).sum(1)
            best, reach = levels.gather(0, energies.argmin(0, keepdim=True))[0] + 0 * energies[0], reach / 4
        return best

    def _noise_of_patches(self, images: Tensor) -> Tensor:
        found = images.new_empty(self._patch_shape(images))
        for patches, pixels in self._tiles(images):
            responses = self._responses(images[pixels])
            least = self._potentials(responses, 0.0, "potential").sum(1)
            best = 0 * least
            for index in range(1, NOISE_LEVELS):
                level = LARGEST_NOISE * index / (NOISE_LEVELS - 1)
                energy = self._potentials(responses, level, "potential").sum(1)
                best, least = best.masked_fill(energy < least, level), torch.minimum(energy, least)
            found[patches] = best.view_as(found[patches])
        return found


def _levels_in(levels: Noise, patches: Tile) -> Noise:
    return levels[patches[: levels.ndim]] if isinstance(levels, Tensor) else levels


def _per_image(levels):  # type: ignore[no-untyped-def]
    return levels[:, None, None] if isinstance(levels, Tensor) else levels


def _cosine_filters(size: int) -> Tensor:
    """The orthonormal basis of the discrete cosine transform, less its constant."""
    index = torch.arange(size)
    waves = F.normalize(torch.cos(math.pi / size * index[:, None] * (index + 0.5)), dim=1)
    return torch.einsum("ay,bx->abyx", waves, waves).flatten(0, 1)[1:].contiguous()
