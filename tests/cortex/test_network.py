"""Timing, settings, saving and refusals. Several of these are faults of Topographica."""

import copy
import io
import math

import numpy as np
import pytest
import safetensors.torch
import torch

from ranvier import cortex
from tests.cortex.nets import largest_error, same_bits, small, snapshot

pytestmark = pytest.mark.backends("numba", "cuda")
IMAGE = torch.rand(12, 12, generator=torch.Generator().manual_seed(0))


def weights(net):
    return {name: projection.fields() for name, projection in net.projections.items()}


def one_projection(source=None, destination=None, **options):
    sheets = {"input": source or cortex.InputSheet(density=8), "out": destination or cortex.Sheet(density=8)}
    return cortex.Network(sheets, {"only": cortex.Projection("input", "out", **options)})


def with_thresholds(thresholds):
    net = small(output=cortex.Homeostatic())
    net.sheets["v1"].outputs[0].threshold = thresholds
    return net.present(IMAGE)


def test_nothing_learns_unless_plastic():
    frozen = small(tsettle=0, plastic=False)
    before = weights(frozen)
    frozen.present(IMAGE)
    assert same_bits(weights(frozen), before)
    partly = small(inhibitory={"plastic": False})
    partly.present(IMAGE)
    assert torch.equal(weights(partly)["inh"], before["inh"]) and not torch.equal(weights(partly)["aff"], before["aff"])


def test_settling_that_would_overrun_the_next_input_is_refused():
    with pytest.raises(ValueError, match="'v1' is still settling"):
        small(tsettle=20)
    with pytest.raises(ValueError, match="'v1' is still settling"):
        cortex.gcal(20, tsettle=20)
    with pytest.raises(ValueError, match="lateral projection"):
        small(lateral=False)
    net = small()
    net.sheets["v1"].tsettle = 20
    before = snapshot(net)
    with pytest.raises(ValueError, match="still settling"):
        net.present(IMAGE)
    assert same_bits(net, before)
    net.period = 2.0
    net.present(IMAGE)


def test_settling_may_outlast_the_period_while_no_input_overtakes_it():
    tight, roomy = small(tsettle=19), small(tsettle=19)
    roomy.period = 2.0
    assert tight.events()[-1] == (1.05, "v1", "learn")
    for _ in range(3):
        assert torch.equal(tight.present(IMAGE), roomy.present(IMAGE))
    assert same_bits(weights(tight), weights(roomy))


def test_a_late_echo_starts_no_iteration():
    net = small(inhibitory={"delay": 0.1})
    for _ in range(3):
        assert [event.kind for event in net.events()] == ["begin", *["activate"] * 4, "end", "learn"]
        net.present(IMAGE)


def test_feedback_dies_out_within_the_presentation():
    sheets = {"input": cortex.InputSheet(density=4)} | {n: cortex.SettlingSheet(density=4, tsettle=3) for n in "ab"}
    pairs = [("input", "a"), ("a", "a"), ("a", "b"), ("b", "b"), ("b", "a")]
    net = cortex.Network(sheets, {f"{s}_{d}": cortex.Projection(s, d, reach=1) for s, d in pairs})
    for _ in range(3):
        assert [event.sheet for event in net.events() if event.kind == "begin"] == ["a", "b"]
        net.present(torch.rand(4, 4))


def test_sizes_do_not_depend_on_rounding_noise():
    assert cortex.InputSheet(density=100, bounds=(0, 0, 0.57, 0.29)).shape == (29, 57)
    assert one_projection(cortex.InputSheet(1.625, 24), radius=0.375).projections["only"].reach == 9


def test_fields_are_the_same_on_a_sheet_that_is_off_the_origin():
    moved = (kind(density=8, bounds=(0, 0, 1, 1)) for kind in (cortex.InputSheet, cortex.Sheet))
    options = {"radius": 0.25, "weights": cortex.Gaussian(0.3)}
    assert same_bits(weights(one_projection(*moved, **options)), weights(one_projection(**options)))


def test_a_field_far_wider_than_its_source_connects_all_of_it():
    net, image = one_projection(radius=40, weights=lambda dx, dy, generator: torch.ones_like(dx)), torch.rand(8, 8)
    assert largest_error(net.respond(image), image.mean().expand(8, 8)) < 1e-6


def test_a_field_that_sums_to_zero_stays_finite(backend):
    net = small(device=backend.device, inhibitory={"rule": lambda weight, pre, post, rate: weight * 0})
    net.present(IMAGE)
    active = net.present(IMAGE) != 0
    assert active.any() and net.projections["inh"].fields().isfinite().all()
    assert not net.projections["inh"].fields()[active].any()


def test_the_neighbourhood_mask_on_an_oblong_sheet():
    activity, expected = torch.zeros(1, 4, 10), torch.zeros(1, 4, 10, dtype=torch.bool)
    activity[0, 0, 8], expected[0, :2, 7:] = 1, True
    grid = cortex.Sheet(density=10, bounds=(-0.5, -0.2, 0.5, 0.2)).grid
    assert torch.equal(cortex.NeighbourhoodMask(radius=0.15).recomputed(grid, activity), expected)


def test_a_periodic_network_commutes_with_shifts(backend):
    sheets = {"input": cortex.InputSheet(density=10, periodic=True), "out": cortex.Sheet(density=10)}
    projection = cortex.Projection("input", "out", reach=4, weights=cortex.Gaussian(0.4))
    net, image = cortex.Network(sheets, {"only": projection}, device=backend.device), torch.rand(10, 10)
    assert largest_error(net.respond(image.roll((3, 7), (0, 1))), net.respond(image).roll((3, 7), (0, 1))) < 1e-6


def test_changed_settings_reach_a_replayed_presentation(backend):
    changed, built = small(device=backend.device), small(device=backend.device, tsettle=3, output=cortex.Ramp(0.2, 0.7))
    changed.grow(100)
    for name, fields in weights(changed).items():
        built.projections[name].set_fields(fields)
    v1 = changed.sheets["v1"]
    v1.tsettle, v1.outputs[0].low, v1.outputs[0].high = 3, 0.2, 0.7
    for net in (changed, built):
        net.projections["inh"].strength, net.projections["aff"].rate, net.iteration = -0.5, 0.1, 0
        net.grow(100)
    assert same_bits(weights(changed), weights(built))


def test_a_setting_changed_in_a_hook_holds_at_once(backend):
    net = small(device=backend.device)
    net.sheets["v1"].begin_hooks.append(lambda sheet: setattr(net.projections["aff"], "strength", net.iteration % 2))
    assert [bool(net.present(IMAGE).any()) for _ in range(6)] == [False, True] * 3


def test_a_network_first_used_in_inference_mode_still_works_outside_it(backend):
    net = small(device=backend.device, output=torch.nn.PReLU(device=backend.device))
    with torch.inference_mode():
        net.grow(40)
        net.respond(IMAGE)
    image = IMAGE.clone().requires_grad_()
    assert torch.equal(net.respond(image), settled := net.present(image)) and not settled.requires_grad


def test_a_compiled_function_may_present(backend):
    net, plain = small(device=backend.device), small(device=backend.device)
    step = torch.compile(lambda image: net(image * 2).sum(), backend="eager")
    for _ in range(3):
        assert step(IMAGE) == plain(IMAGE * 2).sum()


def test_a_batch_gives_what_each_image_would(backend):
    net, images = small(device=backend.device), torch.rand(2, 3, 12, 12)
    settled = net.present(images, learn=False)
    assert settled.shape == (2, 3, 7, 7) and torch.equal(settled[1, 2], net.present(images[1, 2].numpy()))


@pytest.mark.parametrize("preset", ["gcal", "lissom"])
def test_a_saved_or_copied_network_goes_on_to_the_same_bits(preset, backend):
    def build(seed):
        return getattr(cortex, preset)(24, lgn_density=12, retina_density=12, seed=seed, device=backend.device)

    whole, broken, resumed = build(0), build(0), build(1)
    whole.grow(270, seed=5)
    broken.grow(117, seed=5)
    cortex.orientation_map(broken)
    resumed.grow(3)
    resumed.load_state_dict(safetensors.torch.load(safetensors.torch.save(broken.state_dict())))
    torch.save(broken, buffer := io.BytesIO())
    for net in (resumed, copy.deepcopy(broken), torch.load(io.BytesIO(buffer.getvalue()), weights_only=False), broken):
        net.grow(153, seed=5)
        assert same_bits(net, whole)


def test_the_state_of_another_network_is_refused_and_changes_nothing():
    net = small()
    before = snapshot(net)
    for other, cause in ((small(density=8), "sheets"), (cortex.lissom(12), "parts")):
        with pytest.raises(ValueError, match=f"its {cause}"):
            net.load_state_dict(other.state_dict())
    assert same_bits(net, before)


def test_lissom_follows_its_schedule():
    net = cortex.lissom(48, lgn_density=12, retina_density=12, seed=0)
    excitatory, v1 = net.projections["excitatory"], net.sheets["v1"]
    net.schedule, schedule = {}, net.schedule
    before = excitatory.fields()
    schedule[100](net)
    kept = before[:, :, 5 - excitatory.reach : 6 + excitatory.reach, 5 - excitatory.reach : 6 + excitatory.reach]
    kept = kept * torch.from_numpy(excitatory.layout.mask)
    assert largest_error(excitatory.fields(), kept / kept.sum((2, 3), keepdim=True)) < 1e-6
    assert excitatory.rate == pytest.approx(0.12168 * excitatory.connections)
    net.schedule, net.iteration = schedule, 9999
    net.grow(1)
    assert (excitatory.reach, v1.tsettle, net.projections["off"].rate) == (1, 13, 0.10275)
    assert (v1.outputs[0].low, v1.outputs[0].high) == pytest.approx((0.223, 0.863))
    with pytest.raises(ValueError, match="only shrink"):
        excitatory.shrink(0.2)
    assert max(cortex.lissom(12, area=2.0).schedule) == 2500


def test_chosen_fields_are_those_of_the_whole():
    projection = small().projections["inh"]
    assert torch.equal(projection.fields([5, 0, 5], slice(2, 6)), projection.fields()[[5, 0, 5], 2:6])


@pytest.mark.parametrize("density", [48, 96])
def test_gcal_holds_under_six_bytes_a_synapse(density):
    net = cortex.gcal(density)
    net.grow(3)
    v1 = [projection for projection in net.projections.values() if projection.destination == "v1"]
    synapses = sum(projection.synapses for projection in v1)
    assert density != 48 or synapses == 1_558_224
    assert sum(buffer.nbytes for buffer in net.buffers()) < 6 * synapses
    estimate = sum(p.estimate_weights(p.layout.source, p.layout.destination) for p in v1)
    assert estimate == pytest.approx(sum(projection.packed.numel() for projection in v1), rel=0.1)


@pytest.mark.parametrize("density", [3000, 1e6])
def test_a_network_too_large_is_refused_with_its_size(density):
    with pytest.raises(cortex.TooLargeError, match=r"needs about [\d,.]+ GB"):
        cortex.gcal(density)


@pytest.mark.parametrize(
    ("cause", "call"),
    [
        ("density", lambda: cortex.gcal(0)),
        ("area", lambda: cortex.gcal(area=math.nan)),
        ("rate", lambda: cortex.gcal(20, inhibitory_rate=math.inf)),
        ("no cell", lambda: one_projection(destination=cortex.Sheet(2.0, 4), reach=1)),
        ("overlap itself", lambda: one_projection(cortex.InputSheet(density=8, periodic=True), reach=4)),
        ("sheet units", lambda: one_projection(radius=1000)),
        ("far too short", lambda: small(tsettle=0, inhibitory={"delay": 1e-6})),
        ("radius and reach", lambda: one_projection()),
        ("delay", lambda: one_projection(reach=1, delay=0)),
        ("cannot fuse", lambda: one_projection(reach=1, rule=lambda weight, *_: weight.sum())),
        (
            "source of 'p'",
            lambda: cortex.Network({"a": cortex.InputSheet()}, {"p": cortex.Projection("b", "a", reach=1)}),
        ),
        ("one network", lambda: cortex.Network(dict(small().sheets), {})),
        ("learn=False", lambda: small().present(torch.rand(2, 12, 12))),
        ("cannot be added", lambda: small().projections.pop("inh")),
        ("threshold must have shape", lambda: with_thresholds(torch.zeros(3, 3))),
        ("dtypes", lambda: with_thresholds(torch.zeros(7, 7, dtype=torch.float64))),
        ("float32", lambda: small().half()),
        ("finite", lambda: small().projections["exc"].set_fields(np.full((7, 7, 3, 3), np.nan))),
        ("pattern must return", lambda: small().grow(1, lambda x, y, count, rng: x + y)),
        ("must return a tensor", lambda: small(output=lambda x: x.sum()).present(IMAGE)),
    ],
)
def test_bad_input_is_named(cause, call):
    with pytest.raises((ValueError, TypeError), match=cause):
        call()
