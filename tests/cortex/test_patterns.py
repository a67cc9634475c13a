"""Input patterns, and the analysis of maps whose answers are known."""

import math

import numpy as np
import pytest
import torch

from ranvier import cortex


@pytest.fixture(scope="module")
def retina():
    return cortex.Network({"retina": cortex.InputSheet(1.5, 20)}, {}).sheets["retina"]


def test_a_grating_at_orientation_zero_has_horizontal_bars(retina):
    x, y = cortex.positions(retina)
    expected = 0.3 * (0.5 + 0.5 * torch.sin(2 * math.pi * 2.4 * y + 1)).expand(60, 60)
    torch.testing.assert_close(cortex.gratings(x, y, 0.0, 1.0, scale=0.3), expected)


def test_blobs_that_cannot_be_kept_apart_are_dropped(retina):
    def masses(**options):
        return cortex.render(cortex.Blobs(extent=0.5, aspect=1.0, size=0.15, **options), retina, 30).sum((1, 2))

    one = masses(number=1).mean()
    torch.testing.assert_close(masses(separation=0.6), 2 * one.expand(30), rtol=1e-3, atol=0)
    torch.testing.assert_close(masses(separation=2.0), one.expand(30), rtol=1e-3, atol=0)


def test_blobs_wrap(retina):
    image = cortex.Blobs(1, wrap=3.0).at(*cortex.positions(retina), [[1.5, 0.0, 0.0]])
    torch.testing.assert_close(image[:, :30], image[:, 30:].flip(1))
    assert image.max() > 0.8


def test_a_noisy_disk_is_two_parts_disk_and_one_part_noise(retina):
    x, y = cortex.positions(retina)
    images, distance = cortex.render(cortex.NoisyDisks(extent=0.0), retina, 20), torch.hypot(x, y)
    assert images[:, distance < 1].mean().item() == pytest.approx(5 / 6, abs=0.005)
    assert images[:, distance > 1.5].mean().item() == pytest.approx(1 / 6, abs=0.005)
    assert torch.equal(images, cortex.render(cortex.NoisyDisks(extent=0.0), retina, 20))


def test_pictures_are_turned_but_not_stretched_or_aliased(retina):
    ramp = np.tile(np.linspace(0, 1, 500), (250, 1))
    images = cortex.render(cortex.Pictures([ramp]), retina, 8)
    down, across = (images.diff(dim=axis).mean((1, 2)) * 20 for axis in (1, 2))
    torch.testing.assert_close(torch.hypot(down, across), torch.full((8,), 0.05), atol=5e-4, rtol=0)
    assert across.std() > 0.01
    stripes = torch.arange(2000).remainder(2).float().expand(2000, -1)
    assert (cortex.render(cortex.Pictures([stripes]), retina, 2) - 0.5).abs().max() < 0.03


def test_a_pinwheel_has_its_place_and_sign():
    y, x = np.mgrid[4:-5:-1, -4:5] + 0.5
    for sign in (1, -1):
        found = cortex.pinwheels(sign * np.arctan2(y, x) / 2 % math.pi)
        assert [part.tolist() for part in found] == [[4.5], [3.5], [sign]]


@pytest.mark.parametrize("cycles", [5, 14])
def test_a_random_map_of_one_wavelength_has_pi_pinwheels_a_hypercolumn(cycles):
    rng, k = np.random.default_rng(0), np.fft.fftfreq(201, 1 / 201)
    ring = np.exp(-2 * (np.hypot(k[:, None], k) - cycles - 0.5) ** 2)
    maps = [np.angle(np.fft.ifft2(ring * rng.normal(size=(201, 201, 2)).view(complex)[..., 0])) / 2 for _ in range(4)]
    figures = [cortex.analyse(one % math.pi, cyclic=True) for one in maps]
    assert np.mean([one.cycles for one in figures]) == pytest.approx(cycles, abs=0.2)
    assert np.mean([one.pinwheels for one in figures]) / (cycles + 0.5) ** 2 == pytest.approx(math.pi, rel=0.07)
    assert cortex.analyse((maps[0] + 1) % math.pi, cyclic=True).cycles == pytest.approx(figures[0].cycles, abs=1e-4)


def test_a_blank_map_has_finite_figures():
    figures = cortex.analyse(torch.zeros(30, 24))
    assert (figures.pinwheels, figures.pinwheel_density) == (0, 0) and math.isfinite(figures.hypercolumn)


@pytest.mark.slow
def test_gcal_grows_a_smooth_and_selective_map():
    net = cortex.gcal(48, seed=0)
    before = cortex.orientation_map(net, afferent=True)
    net.grow(10_000)
    after = cortex.orientation_map(net, afferent=True)
    assert after.selectivity.mean() > 3 * before.selectivity.mean()
    assert 2.3 < cortex.analyse(after.preference).pinwheel_density < 4.5
