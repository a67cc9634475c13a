"""Fits a patch prior to one image, whose contrast may be far from that of the pictures it was trained on.

Colour differences and large, smooth photographs have much less. Left as it is, the prior takes their noise for texture.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ranvier.potential import PatchPrior

PATCH, PATCHES = 6, 1 << 15
BLOCK, BLOCKS = 48, 5  # the sample that gains are tried on has this many blocks of this size each way
LEVELS = [0.4 * 2 ** (-step / 2) for step in range(13)]  # the noise levels to which a gain may bring the image


def noise_level(image: Tensor) -> float:
    """The standard deviation of white noise, whatever the contrast.

    The half of the patches' principal directions that vary most picks the flattest patches, and the other half
    measures them. White noise is independent between the two, so the choice does not favour quiet noise.
    """
    size = min(PATCH, *image.shape)
    step = math.ceil(math.sqrt(image.numel() / PATCHES)) | 1
    patches = F.unfold(image[None, None], size, stride=step)[0].T.cpu().double()
    patches = patches[patches.amax(1) > patches.amin(1)]  # clipped highlights and blank margins say nothing
    if len(patches) < 4 * size**2:  # too few to find directions with
        return float(image.diff(dim=0).diff(dim=1).abs().median()) / (2 * 0.6745)
    patches -= patches.mean(1, keepdim=True)
    directions = torch.linalg.eigh(patches.T @ patches).eigenvectors[:, 1:]
    quiet, busy = (patches @ directions).square().chunk(2, 1)
    flattest = busy.sum(1).argsort()[: max(4 * size**2, len(patches) // 2)]
    return math.sqrt(quiet[flattest].mean())


def best_gain(prior: PatchPrior, image: Tensor, sigma: float) -> float:
    """The factor by which to scale the image and `sigma` for the least error, by Stein's unbiased estimate of it."""
    sample = image
    for axis, length in enumerate(image.shape):
        if length > BLOCK * BLOCKS:
            starts = torch.linspace(0, length - BLOCK, BLOCKS).long()
            sample = sample.index_select(axis, (starts[:, None] + torch.arange(BLOCK)).flatten().to(image.device))
    sample = (sample - sample.mean()) / sigma
    probe = torch.randn(sample.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(image)

    def risk(level: float) -> float:
        plain, nudged = prior.denoise(level * torch.stack([sample, sample + 0.05 * probe]), level) / level
        return float((plain - sample).square().mean() + 2 * (probe * (nudged - plain)).mean() / 0.05)

    return min(LEVELS, key=risk) / sigma
