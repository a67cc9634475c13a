"""`ranvier denoise`: removes noise from an image with a patch prior."""

import math
import os
import time
from pathlib import Path

import numpy as np
import torch

from ranvier.errors import InputError
from ranvier.potential import PatchPrior
from ranvier.recipes.calibration import best_gain, noise_level
from ranvier.recipes.console import progress, say
from ranvier.recipes.devices import describe, pick_device
from ranvier.recipes.files import load_tensors, output_folder
from ranvier.recipes.images import check_writable, read_image, used_range, write_image

PRIOR_KIND, PRIOR_VERSION = "a patch prior", 1
_NO_NOISE = 1e-6  # of the used range, about what float32 resolves

# Brightness and two colour differences. Photographs keep nearly all their detail in the first.
_OPPONENT = [[1 / 3, 1 / 3, 1 / 3], [1 / 2, 0, -1 / 2], [1 / 4, -1 / 2, 1 / 4]]


def load_prior(path: Path) -> PatchPrior:
    """A prior that `ranvier train-prior` saved."""
    tensors, _, _ = load_tensors(path, kind=PRIOR_KIND, version=PRIOR_VERSION)
    try:
        prior = PatchPrior.from_state_dict(tensors).float().requires_grad_(False)
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}") from error
    if not prior.energy(torch.zeros(prior.size, prior.size)).isfinite():
        raise InputError(f"{path} is damaged: its numbers do not make a density")
    return prior


@torch.no_grad()
def denoise_pixels(
    pixels: np.ndarray,
    full_scale: float,
    prior: PatchPrior,
    sigma: float | None = None,
    *,
    local: bool = False,
    steps: int = 0,
    seed: int = 0,
) -> tuple[np.ndarray, float]:
    """Denoise (H, W, colours) in its own dtype. Returns the result and the noise level, as a share of `full_scale`."""
    device, dtype = prior.filters.device, pixels.dtype
    colours = pixels.shape[2]
    if all(np.array_equal(pixels[..., 0], pixels[..., other]) for other in range(1, colours)):
        pixels = pixels[..., :1]  # a grey image, whatever it was saved as
    lowest, scale = used_range(pixels, full_scale)
    rows = torch.tensor(pixels if dtype == np.uint8 else pixels.astype(np.float32), device=device).flatten(0, 1)
    basis = torch.tensor(_OPPONENT, device=device) if rows.shape[1] == 3 else torch.eye(rows.shape[1], device=device)
    planes = ((basis / scale) @ rows.float().sub_(lowest).T).view(-1, *pixels.shape[:2])
    del rows

    generator, levels = torch.Generator(device).manual_seed(seed), []
    with progress("denoising", len(planes) * max(1, steps)) as advance:
        for plane, spread in zip(planes, basis.norm(dim=1).tolist(), strict=True):
            level = noise_level(plane) if sigma is None else sigma * spread * full_scale / scale
            levels.append((level / spread) ** 2)
            if level > _NO_NOISE:
                gain = best_gain(prior, plane, level)
                plane.mul_(gain)
                scaled = prior.estimate_noise(plane, per_patch=True) if local else gain * level
                plane.copy_(prior.denoise(plane, scaled, steps=steps, generator=generator, advance=advance)).div_(gain)
            advance(0 if steps else 1)
    result = (planes.flatten(1).T @ (basis.inverse().T * scale)).add_(lowest)
    if dtype.kind != "f":
        result.round_().clamp_(np.iinfo(dtype).min, np.iinfo(dtype).max)
    values = (result.to(torch.uint8) if dtype == np.uint8 else result).cpu().numpy().astype(dtype, copy=False)
    found = math.sqrt(sum(levels) / len(levels)) * scale / full_scale
    return np.broadcast_to(values.reshape(pixels.shape), (*pixels.shape[:2], colours)), found


def denoise(
    image: Path,
    out: Path,
    *,
    sigma: float | None = None,
    prior_path: Path | None = None,
    local: bool = False,
    steps: int = 0,
    seed: int = 0,
    force: bool = False,
    device: str | None = None,
) -> None:
    """Denoise the file `image` into `out`."""
    if sigma is not None and not 0 <= sigma < math.inf:
        raise InputError(f"--sigma must be finite and not negative, got {sigma}")
    if local and (sigma is not None or steps):
        raise InputError("--local estimates a level for each patch, so it cannot go with --sigma or --steps")
    picture = read_image(image)
    if sigma is not None and sigma > 1 and picture.full_scale > 1:
        hint = f"{sigma:g} of {picture.full_scale:g} levels is {sigma / picture.full_scale:.3g}"
        raise InputError(f"--sigma is a share of the full range, at most 1: {hint}")
    _check_destination(out, [image, *([prior_path] if prior_path else [])], force)
    check_writable(picture, out)
    place = pick_device(device)
    prior = (load_prior(prior_path) if prior_path else PatchPrior.pretrained()).to(place)
    height, width, _ = picture.pixels.shape
    if min(height, width) < prior.size:
        raise InputError(f"{image} is {width} x {height}, smaller than the prior's {prior.size} x {prior.size} patch")
    output_folder(out.parent, "denoise")

    start, pixels = time.perf_counter(), picture.pixels[..., : picture.colours]
    values, level = denoise_pixels(pixels, picture.full_scale, prior, sigma, local=local, steps=steps, seed=seed)
    seconds = time.perf_counter() - start
    write_image(picture.with_colours(values), out)
    say(f"Noise level: {level:.4f} of the full range ({'estimated' if sigma is None else 'given'})")
    say(f"Denoised {width} x {height} pixels in {seconds:.1f} s ({describe(place)}), and saved {out}")


def _check_destination(out: Path, inputs: list[Path], force: bool) -> None:
    if not os.path.lexists(out):
        return
    if any(out.exists() and path.exists() and out.samefile(path) for path in inputs):
        raise InputError(f"{out} is an input, which is never overwritten; choose another name with --out")
    if out.is_dir():
        raise InputError(f"{out} is a folder; give --out the name of a file")
    if not force:
        raise InputError(f"{out} exists; choose another name, or replace it with --force")
