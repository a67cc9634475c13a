"""The kernels against the reference, on networks that use what the presets do not."""

import pytest
import torch

import ranvier
from ranvier import cortex
from tests.cortex.nets import largest_error, same_bits, small, snapshot


def oja(weight, pre, post, rate):
    return weight + rate * post * (pre - post * weight)


def tangled(dtype=torch.float32):
    """Odd sizes, two inputs, a torus, every operator, masks, a lag, feedback, and rules and outputs of a user's."""
    cross = torch.tensor([[0.0, 1, 0], [1, 1, 1], [0, 1, 1]])
    sheets = {
        "left": cortex.InputSheet(density=9, bounds=(0, 0, 1, 0.7)),
        "right": cortex.InputSheet(density=11, bounds=(0, 0, 1, 0.7), periodic=True),
        "v1": cortex.SettlingSheet(
            density=10,
            bounds=(0, 0, 1, 0.7),
            periodic=True,
            tsettle=3,
            mask_init_time=1,
            mask=cortex.CircularMask() | cortex.NeighbourhoodMask(0.3, 0.1),
            output=[cortex.Homeostatic(0.3, rate=0.5, smoothing=0.5, noise=0.1), cortex.Elementwise(torch.tanh)],
        ),
        "v2": cortex.Sheet(
            density=5,
            bounds=(0, 0, 1, 0.7),
            output=[lambda x: x - x.mean((1, 2), keepdim=True), cortex.Homeostatic(0.0, period=0, rate=0.3)],
        ),
    }
    projections = {
        "left": cortex.Projection("left", "v1", reach=2, rate=0.4, joint="eyes", remap=lambda x, y: (1 - x, y * y)),
        "right": cortex.Projection("right", "v1", reach=3, shape="square", rate=0.3, rule=oja, joint="eyes"),
        "lagged": cortex.Projection("left", "v1", shape=cross, delay=1.05, rate=0.2, joint="eyes", plastic=False),
        "inhibitory": cortex.Projection("v1", "v1", reach=3, strength=-0.7, rate=0.3),
        "gain": cortex.SharedProjection("v1", "v1", kernel=cross / 6, group=cortex.Group(0.6, "divide", 0.8)),
        "onward": cortex.Projection("v1", "v2", radius=0.2, rate=0.1, normalise=False, strength=3),
        "gate": cortex.SharedProjection("right", "v2", kernel=cross - 0.6, group=cortex.Group(0.7, "multiply", 0.5)),
    }
    return cortex.Network(sheets, projections, seed=3, dtype=dtype)


def two_eyes(net, *batch):
    return {name: torch.rand(*batch, *sheet.shape) for name, sheet in net.inputs.items()}


def compare(build, images, backend, tolerance):
    """Runs a network beside the reference in float64, comparing each activity and then the whole state."""
    net, exact = build().to(backend.device), build().double()
    for image in images:
        net.present(image)
        with ranvier.backend("reference"):
            exact.present(image)
        for name, sheet in exact.sheets.items():
            assert sheet.activity.any()
            assert largest_error(net.sheets[name].activity, sheet.activity) < tolerance, name
    for name, tensor in exact.state_dict().items():
        if name.endswith(("packed", "threshold", "average")):
            assert largest_error(net.state_dict()[name], tensor) < tolerance, name
    return net, exact


@pytest.mark.backends("numba", "interpreter", "cuda")
def test_a_composed_network(backend):
    images = [two_eyes(tangled()) for _ in range(2 if backend.interpreted else 7)]
    net, exact = compare(tangled, images, backend, 1e-5)
    assert torch.equal(net.projections["lagged"].fields().cpu(), tangled().projections["lagged"].fields())
    batch = two_eyes(net, 2)
    with ranvier.backend("reference"):
        expected = exact.respond(batch, "v1")
    for _ in range(1 if backend.interpreted else 3):
        assert largest_error(net.respond(batch, "v1"), expected) < 1e-5


@pytest.mark.backends("numba", "cuda")
@pytest.mark.parametrize("periodic", [False, True])
def test_gcal_with_fields_longer_than_one_stretch(periodic, backend):
    def build():
        return cortex.gcal(45, 0.75, periodic=periodic, tsettle=4, seed=1, initial_threshold=0.05)

    net = build()
    compare(build, cortex.render(cortex.Blobs(extent=0.3), net.sheets["retina"], 3), backend, 1e-4)


@pytest.mark.backends("numba", "cuda")
@pytest.mark.parametrize("cause", ["weights set", "weights learned", "negative source"])
def test_inhibition_is_not_skipped_where_it_raises_the_activity(cause, backend):
    """The image reaches only the left tiles, so the right ones are active only through negative inhibition."""
    image = torch.zeros(12, 12)
    image[:, 4] = 4

    def build():
        output = [cortex.Ramp(0.1, 0.65)] + [cortex.Elementwise(lambda x: -x)] * (cause == "negative source")
        rule = (lambda weight, pre, post, rate: weight - 1) if cause == "weights learned" else cortex.hebbian
        net = small(output=output, inhibitory={"rule": rule, "strength": -0.9 if cause == "weights learned" else -3})
        net.projections["exc"].strength = 0.0
        if cause == "weights set":
            net.projections["inh"].set_fields(-net.projections["inh"].fields())
        return net

    lessons = [torch.full((12, 12), 2.0)] * (cause == "weights learned")
    net, _ = compare(build, [*lessons, image], backend, 2e-5)
    assert net.sheets["v1"].activity[:, 4:].any() and not net.respond(image, afferent=True)[:, 4:].any()


@pytest.mark.backends("numba", "cuda")
def test_a_nan_is_never_made_a_plausible_activity(backend):
    net, image = small(device=backend.device), torch.zeros(12, 12)
    image[6, 6] = torch.nan
    assert net.present(image, learn=False)[3, 3].isnan()
    before = snapshot(net)
    with pytest.raises(ValueError, match="finite"):
        net.present(image)
    assert same_bits(net, before)


def test_an_activity_that_is_not_finite_spoils_neither_weights_nor_thresholds(backend):
    net, image = small(device=backend.device, tsettle=2, output=cortex.Homeostatic()), torch.rand(12, 12)
    net.projections["aff"].strength, image[2, 2] = 1e10, 1e37
    assert not net.present(image).isfinite().all()
    net.projections["aff"].strength = 1.0
    assert net.present(image.clamp(max=1)).isfinite().all()


@pytest.mark.backends("numba")
def test_threads_change_no_bit(backend):
    states = []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        net = cortex.gcal(40, seed=0)
        net.grow(3)
        states.append(net.state_dict())
    assert same_bits(*states)


@pytest.mark.backends("cuda")
def test_a_steady_run_never_waits_for_the_device_and_matches_single_steps(backend):
    net, stepped = (cortex.gcal(30, seed=0, device="cuda") for _ in range(2))
    net.grow(128)
    image = torch.rand(net.sheets["retina"].shape, device="cuda")
    for _ in range(6):
        net.present(image)
    net.grow(58)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(side := torch.cuda.Stream()):
            side.wait_stream(torch.cuda.default_stream())
            net.grow(70)
            net.present(image)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    stepped.sheets["v1"].step_hooks.append(lambda sheet: torch.cuda.synchronize())
    for iterations, images in ((128, 6), (128, 1)):
        stepped.grow(iterations)
        for _ in range(images):
            stepped.present(image)
    assert same_bits(net, stepped)


@pytest.mark.backends("cuda")
def test_responding_inside_a_users_cuda_graph(backend):
    net, images = small(device="cuda"), torch.rand(3, 12, 12, device="cuda")
    net.respond(images)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = net.respond(images)
    images.uniform_()
    graph.replay()
    assert torch.equal(found, net.respond(images))


@pytest.mark.slow
@pytest.mark.backends("cuda")
def test_more_than_2_to_the_31_weights(backend):
    sheets = {"input": cortex.InputSheet(density=700), "out": cortex.Sheet(density=700)}
    projections = {"wide": cortex.Projection("input", "out", reach=40, rate=1.0)}
    net = cortex.Network(sheets, projections, device="cuda", seed=0)
    assert net.projections["wide"].packed.numel() > 2**31
    image = torch.rand(700, 700, device="cuda")
    before = net.projections["wide"].fields([699], [699])[0, 0, :41, :41]
    post = net.present(image)[699, 699]
    assert post.item() == pytest.approx((before * image[659:, 659:]).sum().item(), rel=1e-5)
    grown = before + (before != 0) * post * image[659:, 659:] / net.projections["wide"].connections
    assert largest_error(net.projections["wide"].fields([699], [699])[0, 0, :41, :41], grown / grown.sum()) < 1e-8
