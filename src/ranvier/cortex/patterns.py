"""Input patterns.

A pattern is a function `(x, y, count, rng) -> images`. `x` (1, cols) and `y` (rows, 1) are tensors that hold the
positions of an input sheet's units, `rng` is a NumPy generator, and the result is (count, rows, cols), beside `x`.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ranvier.cortex.geometry import Grid
from ranvier.cortex.part import check_count, check_number, check_positive
from ranvier.cortex.sheets import BaseSheet
from ranvier.runtime import checks

Pattern = Callable[[Tensor, Tensor, int, np.random.Generator], Tensor]

# A blob's tail ends where it falls to 1e-20. Beyond lie subnormal numbers, which are very slow on some CPUs.
_FAINTEST = math.log(1e-20)
_REDRAWS = 50


@functools.lru_cache(maxsize=32)
def _positions(grid: Grid, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    x, y = (torch.from_numpy(axis).to(device, dtype) for axis in grid.centres())
    return x, y


def positions(sheet: BaseSheet) -> tuple[Tensor, Tensor]:
    """The x (1, cols) and y (rows, 1) of the units of a network's sheet, on its device."""
    x, y = _positions(sheet.grid, sheet.history.device, sheet.history.dtype)
    return x.clone(), y.clone()


def render(pattern: Pattern, sheet: BaseSheet, count: int, seed: int | Sequence[int] = 0) -> Tensor:
    """`count` images of `pattern` for a network's input sheet."""
    if not callable(pattern):
        raise TypeError(f"pattern must be a function such as Blobs(), got {type(pattern).__name__}")
    images = pattern(*positions(sheet), count, np.random.default_rng(seed))
    if not isinstance(images, Tensor) or images.shape != (count, *sheet.shape):
        found = tuple(images.shape) if isinstance(images, Tensor) else type(images).__name__
        raise ValueError(f"pattern must return a tensor of shape {(count, *sheet.shape)}, got {found}")
    if images.is_cpu and not images.sum().isfinite():
        raise ValueError("pattern must give finite images, got a NaN or an infinity")
    return images.detach()


def _beside(x: Tensor, *arrays: ArrayLike) -> tuple[Tensor, ...]:
    """Send arrays of one shape to the device of `x` in one copy, each with two more axes."""
    stacked = torch.from_numpy(np.stack(np.broadcast_arrays(*arrays))).to(x.dtype)
    return stacked.to(x.device, non_blocking=True)[..., None, None].unbind()


def gratings(
    x: Tensor, y: Tensor, orientation: ArrayLike, phase: ArrayLike, frequency: float = 2.4, scale: float = 1.0
) -> Tensor:
    """Sine gratings from 0 to `scale`, one for each `orientation` and `phase`. Orientation 0 has horizontal bars."""
    cos, sin, shift = _beside(x, np.cos(orientation), np.sin(orientation), phase)
    return scale * (0.5 + 0.5 * torch.sin(2 * math.pi * frequency * (y * cos - x * sin) + shift))


@dataclass(frozen=True)
class Gratings:
    """Sine gratings of random orientation and phase."""

    frequency: float = 2.4
    scale: float = 1.0

    def __post_init__(self) -> None:
        check_positive("frequency", self.frequency)
        check_number("scale", self.scale, 0)

    def __call__(self, x: Tensor, y: Tensor, count: int, rng: np.random.Generator) -> Tensor:
        orientation, phase = rng.uniform(-math.pi, math.pi, (2, count))
        return gratings(x, y, orientation, phase, self.frequency, self.scale)


@dataclass(frozen=True)
class Blobs:
    """The largest of several elongated Gaussians, each at a random place and orientation.

    Attributes:
        number: Blobs an image.
        extent: Centres are uniform within this distance of the origin, along both axes.
        size: Twice the standard deviation across a blob.
        aspect: Its length over its width.
        scale: Its peak.
        separation: A centre closer than this to an earlier one is drawn again, and dropped after 50 tries.
        wrap: The width of a periodic sheet, round which blobs then wrap.
    """

    number: int = 2
    extent: float = 0.75
    size: float = 0.088388
    aspect: float = 4.66667
    scale: float = 1.0
    separation: float = 0.0
    wrap: float | None = None

    def __post_init__(self) -> None:
        check_count("number", self.number, 1)
        for name in ("size", "aspect") + ("wrap",) * (self.wrap is not None):
            check_positive(name, getattr(self, name))
        for name in ("extent", "scale", "separation"):
            check_number(name, getattr(self, name), 0)

    def __call__(self, x: Tensor, y: Tensor, count: int, rng: np.random.Generator) -> Tensor:
        centres = rng.uniform(-self.extent, self.extent, (count, self.number, 2))
        kept = self._separate(centres, rng) if self.separation else None
        return self.at(x, y, np.dstack([centres, rng.uniform(-math.pi, math.pi, (count, self.number))]), kept)

    def at(self, x: Tensor, y: Tensor, places: ArrayLike, kept: ArrayLike | None = None) -> Tensor:
        """Images of blobs at `places`, (..., blobs, 3): x, y and orientation. `kept` (..., blobs) leaves some out."""
        x0, y0, angle = np.moveaxis(np.asarray(places), -1, 0)
        along, across = -2 / (self.size * self.aspect) ** 2, -2 / self.size**2
        cos, sin = np.cos(angle), np.sin(angle)
        # In the blob's own axes the exponent is a sum of two squares, which cannot cancel.
        numbers = x0, y0, cos, sin, np.where(True if kept is None else kept, 0.0, -math.inf)
        exponent = None
        for left, top, cos_, sin_, offset in zip(*(t.unbind(-3) for t in _beside(x, *numbers)), strict=True):
            dx, dy = x - left, y - top
            if self.wrap:
                dx, dy = ((d + self.wrap / 2) % self.wrap - self.wrap / 2 for d in (dx, dy))
            u, v = torch.addcmul(dx * cos_, dy, sin_), torch.addcmul(dy * cos_, dx, sin_, value=-1)
            own = torch.addcmul(offset, u, u, value=along).addcmul_(v, v, value=across)
            exponent = own if exponent is None else torch.maximum(exponent, own, out=exponent)
        assert exponent is not None
        lit = exponent > _FAINTEST
        return exponent.clamp_(min=_FAINTEST).exp_().mul_(lit).mul_(self.scale)

    def _separate(self, centres: NDArray[np.float64], rng: np.random.Generator) -> NDArray[np.bool_]:
        kept = np.ones(centres.shape[:2], bool)
        for blob in range(1, self.number):
            for _ in range(_REDRAWS + 1):
                clashing = ~kept[:, blob]
                centres[clashing, blob] = rng.uniform(-self.extent, self.extent, (clashing.sum(), 2))
                near = np.linalg.norm(centres[:, :blob] - centres[:, blob, None], axis=2) < self.separation
                kept[:, blob] = ~(near & kept[:, :blob]).any(1)
                if kept[:, blob].all():
                    break
        return kept


@dataclass(frozen=True)
class NoisyDisks:
    """Retinal waves: two parts of a disk with a Gaussian rim, and one part of uniform noise.

    Attributes:
        extent: Centres are uniform within this distance of the origin, along both axes.
        blur: The standard deviation of the rim.
    """

    radius: float = 1.0
    extent: float = 2.125
    blur: float = 0.1
    scale: float = 1.0

    def __post_init__(self) -> None:
        check_positive("blur", self.blur)
        for name in ("radius", "extent", "scale"):
            check_number(name, getattr(self, name), 0)

    def __call__(self, x: Tensor, y: Tensor, count: int, rng: np.random.Generator) -> Tensor:
        x0, y0 = _beside(x, *rng.uniform(-self.extent, self.extent, (2, count)))
        beyond = (torch.hypot(x - x0, y - y0) - self.radius).clamp(min=0)
        generator = torch.Generator(x.device).manual_seed(int(rng.integers(2**63)))
        noise = torch.rand(beyond.shape, generator=generator, device=x.device, dtype=x.dtype)
        return self.scale / 3 * (2 * (-0.5 * (beyond / self.blur) ** 2).clamp(min=_FAINTEST).exp() + noise)


#: Patterns whose images depend on nothing but their fields and their generator.
UNCHANGING = (Gratings, Blobs, NoisyDisks)


class Pictures:
    """The middle square of one of your own pictures each time, shifted and turned at random.

    Args:
        pictures: Grey pictures, (height, width), from 0 to 1. Each may have its own size.
        size: How many sheet units the square covers. Beyond that its edge is repeated.
        extent: The largest shift along each axis.
        scale: Multiplies the pictures.
        density: That of the input sheet. Pictures are kept at this resolution, so that finer detail does not alias.

    Attributes:
        squares: The pictures as they are kept, (pictures, side, side).
    """

    def __init__(
        self,
        pictures: Iterable[Tensor | np.ndarray],
        size: float = 10.0,
        extent: float = 0.75,
        scale: float = 1.0,
        density: float = 24,
    ) -> None:
        check_positive("size", size)
        check_positive("density", density)
        check_number("extent", extent, 0)
        check_number("scale", scale, 0)
        squares = [_middle_square(index, picture, math.ceil(size * density)) for index, picture in enumerate(pictures)]
        if not squares:
            raise ValueError("pictures must hold at least one picture")
        self.squares, self.size, self.extent, self.scale = torch.stack(squares), size, extent, scale
        self._moved = self.squares

    def __call__(self, x: Tensor, y: Tensor, count: int, rng: np.random.Generator) -> Tensor:
        if self._moved.device != x.device:
            self._moved = self.squares.to(x.device)
        chosen = torch.from_numpy(rng.integers(len(self.squares), size=count)).to(x.device, non_blocking=True)
        angle = rng.uniform(-math.pi, math.pi, count)
        x0, y0, cos, sin = _beside(x, *rng.uniform(-self.extent, self.extent, (2, count)), np.cos(angle), np.sin(angle))
        dx, dy = x - x0, y - y0
        places = torch.stack([dx * cos + dy * sin, dx * sin - dy * cos], dim=-1) * (2 / self.size)
        squares = self._moved[chosen, None].to(x.dtype)
        return self.scale * F.grid_sample(squares, places, padding_mode="border", align_corners=False)[:, 0]


def _middle_square(index: int, picture: Tensor | np.ndarray, side: int) -> Tensor:
    picture = torch.from_numpy(picture.copy()) if isinstance(picture, np.ndarray) else picture
    checks.tensor(f"picture {index}", picture, ndim=2)
    if not picture.numel() or not picture.isfinite().all():
        raise ValueError(f"picture {index} must be finite and not empty")
    short = min(picture.shape)
    top, left = ((length - short) // 2 for length in picture.shape)
    square = picture.detach()[None, None, top : top + short, left : left + short].to("cpu", torch.float32)
    return F.interpolate(square, (side, side), mode="bilinear", antialias=True)[0, 0]
