import math

import numpy as np
import pytest
import torch
from skimage import data

from ranvier.potential import MixturePotential, PatchPrior, project_to_orthogonal, project_to_simplex
from ranvier.potential import prior as prior_module
from tests.support import assert_close, load_golden, worst_error

compiled_kernels = pytest.mark.backends("numba", "cuda")


def golden_prior(dtype=torch.float32, device="cpu"):
    golden = load_golden("potential", "patch", dtype, device)
    names = {"filters": "filters", "weights": "w", "means": "mu", "base_widths": "s0"}
    return golden, PatchPrior.from_state_dict({name: torch.atleast_1d(golden[key]) for name, key in names.items()})


def photograph(name):
    return torch.tensor(np.atleast_3d(getattr(data, name)()).mean(2) / 255, dtype=torch.float32)


def noisy(clean, sigma):
    return clean + sigma * torch.tensor(np.random.default_rng(0).standard_normal(clean.shape)).to(clean)


def psnr(found, clean):
    return -10 * (found - clean).square().mean().log10().item()


def mean_psnr_on_unseen_photographs(prior):
    photographs = [photograph(name).to(prior.filters.device) for name in ("camera", "coffee", "coins")]
    return np.mean([psnr(prior.denoise(noisy(clean, 0.1), 0.1), clean) for clean in photographs])


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 2e-5), pytest.param(torch.float64, 1e-10, marks=pytest.mark.slow)], ids=str
)
def test_golden(backend, dtype, tolerance, request):
    if backend.interpreted and not request.config.getoption("--slow"):
        pytest.skip("needs --slow")
    (golden, prior), exact = golden_prior(dtype, backend.device), load_golden("potential", "patch")
    image, sigma, levels = golden["noisy"], golden["sigma"], golden["sigma_grid"]
    loss = prior(golden["clean"], golden["levels"], golden["noise"])
    found = {
        "filters": project_to_orthogonal(golden["filters_raw"]),
        "w": project_to_simplex(golden["w_raw"]),
        "denoised": prior.denoise(image, sigma),
        "loss": loss,
        **dict(
            zip(("loss_grad_filters", "loss_grad_w"), torch.autograd.grad(loss, list(prior.parameters())), strict=True)
        ),
    }
    found["energy"] = prior.energy(image.requires_grad_(), sigma.item())
    found["energy_grad"] = torch.autograd.grad(found["energy"], image)[0]
    found["energy_by_sigma"] = prior.energy(image.expand(len(levels), -1, -1), levels)
    for key, value in found.items():
        assert worst_error(value, exact[key]) <= tolerance, key


@compiled_kernels
@pytest.mark.parametrize("levels", [(), (2, 3), (2, 3, 18, 21)], ids=["one", "per image", "per patch"])
def test_tiles_leave_no_seams(backend, levels, monkeypatch):
    _, prior = golden_prior(device=backend.device)
    images = torch.rand(2, 3, 20, 23, device=backend.device, requires_grad=True)
    sigma = 0.05 + 0.1 * torch.rand(levels, device=backend.device)

    def results():
        denoised = prior.denoise(images, sigma)
        gradient = torch.autograd.grad(denoised.square().sum(), images)[0]
        return denoised, gradient, prior.score(images, sigma), prior.energy(images, sigma, per_patch=True)

    whole = results()
    monkeypatch.setitem(prior_module._TILE_RESPONSES, backend.device, 8 * 130)
    for tiled, expected in zip(results(), whole, strict=True):
        assert_close(tiled, expected)
    if levels == (2, 3):
        assert_close(whole[0][1, 2], prior.denoise(images[1, 2], sigma[1, 2].item()))
        assert_close(whole[0], images + sigma[..., None, None] ** 2 * whole[2])
        assert_close(whole[0], prior.denoise(images, sigma[..., None, None]))


@compiled_kernels
def test_the_shipped_prior(backend):
    prior = PatchPrior.pretrained().to(backend.device)
    assert mean_psnr_on_unseen_photographs(prior) >= 27.8
    for name in ("camera", "coffee", "coins"):
        levels = torch.tensor([0.05, 0.1, 0.2], device=backend.device)
        images = torch.stack([noisy(photograph(name), level) for level in levels.tolist()]).to(backend.device)
        assert (prior.estimate_noise(images) - levels).abs().max() <= 0.005, name


@compiled_kernels
def test_noise_that_varies_and_blank_margins(backend):
    prior, clean = PatchPrior.pretrained().to(backend.device), photograph("camera")[100:130, 180:240].to(backend.device)
    image = torch.cat([noisy(clean[:, :30], 0.03), noisy(clean[:, 30:], 0.2)], 1)
    levels = prior.estimate_noise(image, per_patch=True)
    assert levels[:, :24].median().item() == pytest.approx(0.03, abs=0.015)
    assert levels[:, 30:].median().item() == pytest.approx(0.2, abs=0.02)
    assert psnr(prior.denoise(image, levels), clean) > psnr(prior.denoise(image), clean) + 1
    framed = torch.nn.functional.pad(noisy(photograph("camera")[:150, :150], 0.1), (0, 300), value=1.0)
    assert prior.estimate_noise(framed.to(backend.device)).item() == pytest.approx(0.1, abs=0.01)
    assert prior.estimate_noise(torch.ones_like(image)) == 0
    assert prior.estimate_noise(image * math.nan).isnan()


@compiled_kernels
def test_stochastic_denoising(backend):
    prior, clean = PatchPrior.pretrained().to(backend.device), photograph("camera")[100:132, 180:212].to(backend.device)
    image = noisy(clean, 0.1)

    def sample(seed, sigma=0.1):
        return prior.denoise(image, sigma, steps=25, generator=torch.Generator(backend.device).manual_seed(seed))

    first = sample(0)
    assert psnr(image, clean) + 1 < psnr(first, clean) < psnr(prior.denoise(image, 0.1), clean)
    assert torch.equal(first, sample(0)) and not torch.equal(first, sample(1))
    assert torch.equal(sample(0, 0.005), image)


@pytest.mark.parametrize("scale_mixture", [False, True])
def test_samples_have_the_moments_of_their_mixtures(scale_mixture):
    prior = PatchPrior(3, 8, scale_mixture=scale_mixture, random_start=True).requires_grad_(False)
    patches = prior.sample(40_000, sigma=0.1)
    weights, means, widths = prior.mixture(0.1)
    responses = patches.flatten(1) @ prior.filters.flatten(1).T
    torch.testing.assert_close(responses.square().mean(0), (weights * (means**2 + widths**2)).sum(1), rtol=0.05, atol=0)
    assert patches.mean((1, 2)).abs().max() < 1e-4


@pytest.mark.parametrize("components", [8, 9])
def test_projection_restores_the_constraints(components):
    prior = PatchPrior(4, components)
    with torch.no_grad():
        prior.filters += torch.randn_like(prior.filters)
        prior.filters[0] = 0
        prior.weights += torch.randn_like(prior.weights)
    prior.project_()
    filters, weights = prior.filters.flatten(1), prior.mixture()[0]
    products = filters @ filters.T
    assert (products - products.diag().diag()).abs().max() < 1e-4 and filters.sum(1).abs().max() < 1e-4
    assert torch.equal(weights, weights.flip(1)) and weights.min() > 0
    torch.testing.assert_close(weights.sum(1), torch.ones(15))


def test_the_layer_learns_a_density():
    layer = MixturePotential.on_grid(2, 13, learn_widths=True)
    x = torch.randn(500, 2) * 0.2 + torch.tensor([-0.5, 0.5])
    optimiser, losses = torch.optim.Adam(layer.parameters(), 0.01), []
    for _ in range(40):
        optimiser.zero_grad()
        losses.append(layer(x, only="potential")[0].mean())
        losses[-1].backward()
        optimiser.step()
        layer.project_()
    assert losses[-1] < losses[0] - 1 and layer.weights.min() > 0
    torch.testing.assert_close(layer.weights.sum(1), torch.ones(2))
    assert [name for name, _ in layer.named_parameters()] == ["weights", "widths"]


@pytest.mark.parametrize(
    ("pattern", "call"),
    [
        ("image must be", lambda prior: prior.denoise(torch.rand(2, 9), 0.1)),
        ("image must have one of the dtypes", lambda prior: prior.energy(torch.ones(9, 9, dtype=torch.uint8))),
        ("sigma", lambda prior: prior.score(torch.rand(9, 9), -0.1)),
        ("sigma", lambda prior: prior.score(torch.rand(2, 9, 9), torch.rand(3))),
        ("sigma", lambda prior: prior.denoise(torch.rand(9, 9), torch.rand(7, 7), steps=5)),
        ("clean", lambda prior: prior(torch.rand(4, 5, 5), torch.rand(4))),
        ("weights", lambda prior: PatchPrior.from_state_dict(prior.state_dict() | {"weights": torch.rand(8, 3)})),
        ("size", lambda prior: PatchPrior(1)),
    ],
)
def test_refusals(pattern, call):
    with pytest.raises((ValueError, TypeError), match=pattern):
        call(PatchPrior(3))


@pytest.mark.parametrize(("size", "shape"), [(7, (2, 75, 531)), (10, (1, 300, 41))])
def test_the_cpu_kernel_for_whole_images_matches_the_tiles(size, shape):
    prior = PatchPrior(size, scale_mixture=True, random_start=True).requires_grad_(False)
    images, levels = torch.rand(shape).mT.contiguous().mT, 0.05 + 0.1 * torch.rand(shape[0])
    images[0, 20, 30] = 1e4
    torch.set_num_threads(2)
    fused, tiled = prior.score(images, levels), prior.score(images.clone().requires_grad_(), levels)
    for rows in (slice(None), slice(35, None)):
        assert_close(fused[:, rows], tiled[:, rows])
