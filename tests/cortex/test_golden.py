"""Every back end reproduces what Topographica itself computed."""

import json
import math

import pytest
import torch

from ranvier import cortex
from tests.cortex.nets import largest_error, same_bits, small, snapshot
from tests.support import load_golden

ACTIVITY, WEIGHTS = 1e-4, 2e-6
SHORT_NAMES = {"on": "on", "off": "off", "excitatory": "exc", "inhibitory": "inh"}


def preset(golden, device):
    config = json.loads(golden["config"])
    build, density = getattr(cortex, config.pop("model")), config.pop("cortex_density")
    del config["iterations"]
    net = build(density, **config, device=device)
    for name, short in SHORT_NAMES.items():
        net.projections[name].set_fields(golden[f"w0_{short}"])
    return net


def images(net, golden):
    return net.pattern.at(*cortex.positions(net.sheets["retina"]), golden["pattern"].numpy())


def check_preset(name, backend):
    golden = load_golden("cortex", name)
    net = preset(golden, backend.device)
    v1, steps = net.sheets["v1"], []
    v1.step_hooks.append(lambda sheet: steps.append(sheet.activity))
    assert largest_error(images(net, golden)[0], golden["retina0"]) < 2e-6
    times = [event.time for event in net.events() if event[1:] == ("v1", "activate")]
    assert times == pytest.approx(golden["v1_time"].tolist(), abs=1e-12)
    for index, image in enumerate(images(net, golden)):
        steps.clear()
        settled = net.present(image)
        assert torch.equal(settled, steps[-1])
        assert largest_error(torch.stack(steps), golden["v1"][index]) < ACTIVITY
        for channel in ("lgn_on", "lgn_off"):
            assert largest_error(net.sheets[channel].activity, golden[channel][index]) < ACTIVITY
        if "theta" in golden:
            assert largest_error(v1.outputs[0].threshold, golden["theta"][index]) < WEIGHTS
            assert largest_error(v1.outputs[0].average, golden["avg"][index]) < WEIGHTS
    check_weights(net, golden)
    return net, golden


def check_weights(net, golden):
    for name, short in SHORT_NAMES.items():
        expected = golden[f"w0_{short}"].clone()
        expected[golden["learned"]] = golden[f"w1_{short}"]
        assert largest_error(net.projections[name].fields(), expected) < WEIGHTS, name


@pytest.mark.backends("reference", "numba", "cuda")
@pytest.mark.parametrize("name", ["gcal", "l", "lissom"])
def test_presets_settle_learn_and_measure_as_topographica_does(name, backend):
    net, golden = check_preset(name, backend)
    before = snapshot(net)
    for kind in ("afferent", "settled") if name != "lissom" else ():
        if backend.name == "reference" and name == "gcal" and kind == "settled":
            continue  # the slowest, and "l" covers it
        preference, selectivity = cortex.orientation_map(net, afferent=kind == "afferent")
        # As vectors, since the angle of an unselective unit is rounding noise.
        expected = torch.polar(golden[f"sel_{kind}"] / 2, 2 * golden[f"pref_{kind}"])
        assert (torch.polar(selectivity, 2 * preference).cpu() - expected).abs().max() < ACTIVITY
    assert same_bits(net, before)


@pytest.mark.backends("interpreter")
@pytest.mark.slow
@pytest.mark.parametrize("name", ["l", "lissom"])
def test_presets_in_the_interpreter(name, backend):
    check_preset(name, backend)


@pytest.mark.backends("numba", "cuda")
def test_a_replayed_run_with_no_hooks_ends_the_same(backend):
    golden = load_golden("cortex", "gcal")
    net = preset(golden, backend.device)
    settled = torch.stack([net.present(image) for image in images(net, golden)])
    assert largest_error(settled, golden["v1"][:, -1]) < ACTIVITY
    check_weights(net, golden)


@pytest.mark.parametrize("name", ["gcal", "l", "lissom"])
def test_presets_are_built_as_in_topographica(name):
    golden = load_golden("cortex", name)
    config = json.loads(golden["config"])
    build = getattr(cortex, config["model"])
    net = build(config["cortex_density"], 1.0, config.get("lgn_density", 24), config.get("retina_density", 24))
    rows, cols = net.projections["on"].layout.centres
    assert rows[:, 0].tolist() == golden["centre_row"].tolist() and cols[0].tolist() == golden["centre_col"].tolist()
    assert largest_error(net.projections["retina_on"].kernel, golden["kernel_on"]) < 1e-7
    for long, short in SHORT_NAMES.items():
        fields = net.projections[long].fields()
        assert torch.equal(fields != 0, golden[f"w0_{short}"] != 0)
        assert largest_error(fields.sum((2, 3)), golden[f"w0_{short}"].sum((2, 3))) < WEIGHTS
    if name == "gcal":
        assert largest_error(net.projections["gain_on"].kernel, golden["kernel_gc"]) < 1e-7
        assert largest_error(net.projections["excitatory"].fields(), golden["w0_exc"]) < WEIGHTS


SETTLING = {
    "default": {},
    "continuous": {"continuous_learning": True},
    "frozen": {"plastic": False},
    "zero": {"tsettle": 0},
    "masked": {"tsettle": 6, "mask_init_time": 2, "mask": cortex.NeighbourhoodMask(0.3, 0.15)},
    "plain": {"sheet": cortex.Sheet, "lateral": False},
}


@pytest.mark.parametrize("case", SETTLING)
def test_the_settling_state_machine(case, backend, request):
    if case == "zero" and backend.interpreted and not request.config.getoption("--slow"):
        pytest.skip("needs --slow")
    golden = load_golden("cortex", "settling")
    net = small(**SETTLING[case], device=backend.device)
    for name, projection in net.projections.items():
        projection.set_fields(golden[f"w0_{name}"])
    v1, activities, events = net.sheets["v1"], [], []
    times = {"step": [], "begin": [], "end": []}
    v1.step_hooks.append(lambda sheet: activities.append(sheet.activity))
    for kind in ["step"] if case == "plain" else times:
        getattr(v1, f"{kind}_hooks").append(lambda sheet, kind=kind: times[kind].append(net.time))
    for image in golden["input"]:
        events += net.events()
        net.present(image)
    times["time"], times["learn"] = times.pop("step"), [event.time for event in events if event.kind == "learn"]
    for kind, found in times.items():
        assert found == pytest.approx(golden[f"{case}_{kind}"].tolist(), abs=1e-12), kind
    assert largest_error(torch.stack(activities), golden[f"{case}_act"]) < ACTIVITY
    for name, projection in net.projections.items():
        assert largest_error(projection.fields(), golden[f"{case}_w1_{name}"]) < WEIGHTS, name


def test_maps_are_analysed_as_in_the_paper():
    golden = load_golden("cortex", "maps")
    maps = golden["pref"].double() * math.pi
    for index, preference in enumerate(maps):
        figures = cortex.analyse(preference)
        assert figures.pinwheels == golden["pinwheels"][index]
        assert largest_error(torch.from_numpy(figures.spectrum), golden["spectrum"][index]) < 1e-6
        assert figures.cycles == pytest.approx(golden["kmax"][index].item(), abs=1e-4)
        assert figures.quality == pytest.approx(golden["quality"][index].item(), abs=1e-4)
        assert cortex.stability(preference, maps[-1]) == pytest.approx(golden["stability"][index].item(), abs=1e-6)
