import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ranvier
from ranvier.potential import layout, mixture_potential, ops
from ranvier.runtime import backends
from tests.support import assert_close, load_golden, worst_error

GOLDEN_TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5}
NAMES = ("x", "w", "mu", "s")
GRID = torch.linspace(-1, 1, 125)
SPACING = 2 / 124
kernels = pytest.mark.backends("numba", "interpreter", "cuda")


def everything(x, *parameters, seed=0):
    """Both results and all four gradients."""
    leaves = [tensor.detach().requires_grad_() for tensor in (x, *parameters)]
    results = mixture_potential(*leaves)
    incoming = torch.randn(2, *x.shape, generator=torch.Generator().manual_seed(seed)).to(x)
    return [*results, *torch.autograd.grad(results, leaves, list(incoming))]


def exactly(function, *tensors):
    with ranvier.backend("reference"):
        return function(*(tensor.double() for tensor in tensors))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["grid", "general", "per_sample", "scale_zeros", "tails"])
def test_golden(backend, name, dtype):
    golden, exact = load_golden("potential", name, dtype, backend.device), load_golden("potential", name)
    leaves = [golden[key].requires_grad_() for key in NAMES]
    potential, activation = mixture_potential(*leaves)
    first = torch.autograd.grad((potential, activation), leaves, (golden["g_pot"], golden["g_act"]), create_graph=True)
    (curvature,) = torch.autograd.grad(activation.sum(), leaves[0], create_graph=True)
    found = {"pot": potential, "act": activation, "curv": curvature, "grad_logw": first[1] * golden["w"]}
    found["third"] = torch.autograd.grad(curvature.sum(), leaves[0], retain_graph=True)[0]
    found |= {f"grad_{key}": gradient for key, gradient in zip(NAMES, first, strict=True)}
    if "v_x" in golden:
        second = torch.autograd.grad(first, leaves, [golden[f"v_{key}"] for key in NAMES])
        found |= {f"hvp_{key}": product for key, product in zip(NAMES, second, strict=True)}
    for key in found.keys() & exact.keys():
        assert worst_error(found[key], exact[key]) <= GOLDEN_TOLERANCE[dtype], key
    assert found["grad_w"].isfinite().all()
    for key in ("pot", "act") if name == "tails" else ():
        torch.testing.assert_close(found[key].double().cpu(), exact[key], rtol=GOLDEN_TOLERANCE[dtype], atol=0)


def test_zero_weights_beside_x(backend):
    x = torch.tensor([[[0.65, 0.72, 0.75, 1.2]]], device=backend.device)
    inputs = x, (GRID.abs() <= 0.5).to(x) / 63, GRID.to(x), x.new_full((1,), SPACING)
    found, expected = everything(*inputs), exactly(everything, *inputs)
    assert found[1][0, 0, 2].item() == pytest.approx(961.0, rel=1e-3)
    assert found[3].isfinite().all() and (found[3][GRID > 0.5] != 0).all()
    for index in (0, 1, 2, 4, 5):
        assert_close(found[index], expected[index], torch.float32)


@pytest.mark.parametrize("widths", [(1,), (1, 8)], ids=["shared", "per component"])
def test_far_tails(backend, widths):
    x = torch.tensor([[[3.0, 10, 30, 100, -1e6, 1e18]]], device=backend.device, requires_grad=True)
    widths = x.new_full(widths, SPACING).requires_grad_()
    weights, means = x.new_ones(8).requires_grad_(), GRID[[0, 1, 2, 3, -4, -3, -2, -1]].to(x).requires_grad_()
    _, activation = mixture_potential(x, weights, means, widths)
    torch.testing.assert_close(activation, (x - x.sign()) / SPACING**2, rtol=1e-5, atol=0)
    curvature, of_widths = torch.autograd.grad(activation, (x, widths), 1 / x.detach())
    torch.testing.assert_close(curvature * x, torch.full_like(x, 3844.0), rtol=1e-5, atol=0)
    assert of_widths.sum().item() == pytest.approx((-2 * activation / SPACING / x).sum().item(), rel=1e-5)


def test_mixtures_that_are_not_densities(backend):
    x = torch.randn(1, 5, 20, device=backend.device)
    weights, means, widths = x.new_ones(5, 3), x.new_tensor([-1.0, 0, 1]).repeat(5, 1), x.new_ones(5)
    weights[0], weights[1, 1], widths[2], means[3, 0] = 0, -1e-3, -1, math.nan
    for own in (widths, widths[:, None].repeat(1, 3)):
        potential, activation = mixture_potential(x, weights, means, own)
        assert potential[0, 0].isposinf().all() and potential[0, 1:4].isnan().all() and potential[0, 4].isfinite().all()
        assert activation[0, :4].isnan().all() and activation[0, 4].isfinite().all()


def hard_mixtures():
    """One a channel: smooth, rough, floored, two far modes, far narrower than a cell, and wide."""
    weights = (1 / (1 + 500 * GRID**2)).repeat(6, 1)
    weights[1] = torch.rand(125) ** 8
    weights[2] = weights[2].where(torch.rand(125) < 0.3, 1e-14)
    weights[3] = (GRID.abs() - 0.4).abs() < 0.005
    return weights, GRID, SPACING * torch.tensor([1, 1, 2, 1, 0.02, 24])


@kernels
@pytest.mark.parametrize("per_component", [False, True])
def test_the_table_keeps_the_tolerance_at_every_element(backend, per_component, monkeypatch):
    if backend.name == "triton":
        monkeypatch.setattr("ranvier.potential.gpu.TABLE_TERMS", 0)
    weights, means, widths = hard_mixtures()
    elements, cells = 4000, 2048
    if backend.interpreted:
        weights, means, widths, elements, cells = weights[1:3, ::8], means[::8], 8 * widths[1:3], 200, 256
    monkeypatch.setattr(layout.Layout, "table_cells", lambda *_: cells)
    scale = widths[:, None]
    widths = scale * (1 + 3 * torch.rand(len(means))) if per_component else widths
    x = torch.randn(1, elements, len(weights)).mT * 0.6
    x = x if per_component else x.contiguous()  # a GPU walks the two layouts differently
    x[..., :6] = torch.tensor([-1e5, -30, 4, 1e3, 0, math.nan])
    inputs = [tensor.to(backend.device) for tensor in (x, weights, means, widths)]
    potential, activation = (result.cpu() for result in mixture_potential(*inputs))
    expected = exactly(mixture_potential, x, weights, means, widths)
    assert potential[..., 5].isnan().all() and activation[..., 5].isnan().all()
    assert ((potential - expected[0]).abs() / (1 + expected[0].abs()))[~x.isnan()].max() < 1e-5
    # Where two distant components trade places, one rounding of x - mean moves the activation by this much.
    nudged = exactly(mixture_potential, x.double() + 2**-24, weights, means, widths)[1]
    allowed = 2e-5 * (1 / scale + expected[1].abs()) + (nudged - expected[1]).abs()
    assert ((activation - expected[1]).abs() / allowed)[~x.isnan()].max() < 1


@pytest.mark.backends("numba", "cuda")
def test_long_sums_are_accurate(backend):
    x = (torch.randn(1, 2, 512, 512) * 0.3).to(backend.device)
    inputs = x, torch.rand(2, 13).to(x) + 0.1, torch.linspace(-1, 1, 13).to(x), x.new_tensor([0.1, 0.3])
    for found, expected in zip(everything(*inputs), exactly(everything, *inputs), strict=True):
        assert_close(found, expected, torch.float32)


@pytest.mark.backends("numba", "cuda")
def test_more_channels_than_a_grid_axis_holds(backend):
    x = torch.randn(1, 70_000, device=backend.device)
    inputs = x, torch.rand(70_000, 2).to(x) + 0.1, x.new_tensor([-1.0, 1]), torch.rand(70_000, 2).to(x) + 0.5
    for found, expected in zip(everything(*inputs), exactly(everything, *inputs), strict=True):
        assert_close(found, expected, torch.float32)


@pytest.mark.backends("numba", "cuda")
@pytest.mark.parametrize("draws", [30, pytest.param(1000, marks=pytest.mark.slow)])
def test_any_broadcast_and_order_of_axes(backend, draws):
    @settings(
        max_examples=draws, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
    )
    @given(
        sizes=st.tuples(st.sampled_from([1, 2, 19, 300]), st.sampled_from([1, 3, 18]), st.sampled_from([1, 2, 9, 17])),
        rest=st.sampled_from([(), (1, 1), (5,), (3, 7), (17, 16)]),
        kept=st.lists(st.tuples(*[st.booleans()] * 3), min_size=3, max_size=3),
        spread=st.sampled_from([1, 1, 5]),
        seed=st.integers(0, 1000),
    )
    def check(sizes, rest, kept, spread, seed):
        torch.manual_seed(seed)
        shape = (*sizes[:2], *rest) if sizes[0] < 300 else (*sizes[:2], *rest[:1])
        order = torch.randperm(len(shape))
        x = spread * torch.randn([shape[axis] for axis in order]).permute(order.argsort().tolist())
        shapes = [[size if keep else 1 for size, keep in zip(sizes, own, strict=True)] for own in kept]
        parameters = torch.rand(shapes[0]) + 0.1, torch.randn(shapes[1]), torch.rand(shapes[2]) + 0.3
        inputs = [tensor.to(backend.device) for tensor in (x, *parameters)]
        for found, expected in zip(everything(*inputs), exactly(everything, *inputs), strict=True):
            # A parameter's gradient may be one sum of terms that cancel.
            rounding = 2e-6 * spread**2 * math.sqrt(x.numel() / found.numel())
            assert (found - expected).abs().max() <= 2e-5 * expected.abs().max() + rounding

    check()


@kernels
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_crop_with_scalar_parameters(backend, channels_last):
    x = torch.randn(2, 5, 6, 3, device=backend.device).permute(0, 3, 1, 2)
    x = (x if channels_last else x.contiguous())[..., 1:-1]
    inputs = x, x.new_tensor(0.7), x.new_tensor([-1.0, 0.5]), x.new_tensor(0.8)
    for found, expected in zip(everything(*inputs), exactly(everything, *inputs), strict=True):
        assert_close(found, expected, torch.float32)


@kernels
def test_one_result_alone(backend):
    golden = load_golden("potential", "general", torch.float32, backend.device)
    leaves = [golden[key].requires_grad_() for key in NAMES]
    both = mixture_potential(*leaves)
    for index, only in enumerate(("potential", "activation")):
        alone = mixture_potential(*leaves, only=only)
        assert alone[1 - index] is None and torch.equal(alone[index], both[index])
        gradients = [torch.autograd.grad(own[index].sum(), leaves, retain_graph=True) for own in (alone, both)]
        assert all(map(torch.equal, *gradients))


@pytest.mark.backends("numba", "cuda")
def test_a_loss_on_the_autograd_score_stays_in_the_kernels(backend, monkeypatch):
    golden = load_golden("potential", "grid", torch.float32, backend.device)
    leaves = [golden[key].requires_grad_() for key in NAMES]
    monkeypatch.setattr(ops.reference, "mixture_potential", None)
    potential, activation = mixture_potential(*leaves)
    (slope,) = torch.autograd.grad(potential.sum(), leaves[0], create_graph=True)
    found, expected = (torch.autograd.grad(own.square().sum(), leaves) for own in (slope, activation))
    assert all(map(torch.equal, found, expected))


@pytest.mark.backends("numba")
def test_second_derivatives_in_blocks(backend, monkeypatch):
    monkeypatch.setitem(ops._BLOCK_TERMS, "cpu", 12)
    shapes = (2, 2, 5), (2, 3), (3,), (2, 1, 3)
    leaves = [(torch.rand(shape, dtype=torch.float64) + 0.5).requires_grad_() for shape in shapes]
    assert torch.autograd.gradgradcheck(mixture_potential, leaves, fast_mode=True)


@kernels
def test_the_table_holds_an_ordinary_mixture(backend):
    """A cell that fails is summed directly, so no test of values would notice if they all did."""
    x = torch.empty(1, 1, 100, device=backend.device)
    parameters = x.new_ones(13), torch.linspace(-1, 1, 13).to(x), x.new_full((1, 1), 0.3)
    own, module = layout.arrange(x, *parameters), backends.kernels("ranvier.potential", backend.name)
    cubics = module.tabulate(own, module.pack(own, parameters), 256)
    assert cubics[0, 16:-16, 0].isfinite().all() and cubics[0, [0, -1], 0].isnan().all()
