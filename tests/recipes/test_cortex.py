import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from matplotlib.image import imread, imsave

from ranvier import cortex
from ranvier.recipes import cortex as recipe
from tests.cortex.nets import same_bits

SMALL = ("cortex", "--density", "20", "--device", "cpu")


def stored(folder, stream=0):
    return safetensors.torch.load_file(Path(folder, f"stream-{stream}.safetensors"))


def test_an_ensemble_leaves_pictures_figures_and_networks(ranvier_command, monkeypatch, capsys):
    monkeypatch.setattr(recipe, "MEASURE_EVERY", 20)
    assert ranvier_command(*SMALL, "--iterations", "50", "--streams", "2", "--seed", "7") == 0
    folder = Path("runs/cortex-1")
    figures = json.loads((folder / "figures.json").read_text())
    assert figures["pinwheel_density"] == pytest.approx(np.mean([s["pinwheel_density"] for s in figures["streams"]]))
    assert f"{figures['pinwheel_density']:.2f}" in capsys.readouterr().out and imread(folder / "stream-1.png").std() > 0
    net = cortex.gcal(20, seed=8)
    net.grow(50, seed=8)
    assert same_bits(recipe.load_network(folder / "stream-1.safetensors"), net)
    expected = cortex.analyse(cortex.orientation_map(net, afferent=True).preference)
    assert figures["streams"][1]["pinwheels"] == expected.pinwheels and 0 < figures["streams"][1]["stability"] < 1


def test_an_interrupted_run_resumes_to_the_same_bits(ranvier_command, monkeypatch):
    options = (*SMALL, "--model", "lissom", "--iterations", "260")
    assert ranvier_command(*options, "--out", "whole") == 0
    grow = cortex.Network.grow

    def interrupted(self, *arguments, **named):
        if self.iteration > 100:
            signal.raise_signal(signal.SIGINT)
        grow(self, *arguments, **named)

    with monkeypatch.context() as patch:
        patch.setattr(cortex.Network, "grow", interrupted)
        patch.setattr(recipe, "_SECONDS_A_STRIDE", 0)
        assert "stopped at iteration 108; go on with --resume broken" in ranvier_command(*options, "--out", "broken")
    assert ranvier_command("cortex", "--resume", "broken", "--device", "cpu") == 0
    assert same_bits(stored("broken"), stored("whole"))


def test_a_killed_run_resumes_to_the_same_bits(ranvier_command):
    command = [sys.executable, "-m", "ranvier", *SMALL, "--iterations", "1500", "--checkpoint-every", "0"]
    with subprocess.Popen([*command, "--out", "killed"], stdout=subprocess.DEVNULL) as process:
        while not Path("killed/stream-0.safetensors").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert not Path("killed/figures.json").exists()
    assert (
        ranvier_command(*command[3:-2], "--resume", "killed") == ranvier_command(*command[3:-2], "--out", "whole") == 0
    )
    assert same_bits(stored("killed"), stored("whole"))


def test_what_cannot_be_resumed_is_named_and_left_alone(ranvier_command):
    assert ranvier_command(*SMALL, "--iterations", "4", "--out", "run") == 0
    path, resume = Path("run/stream-0.safetensors"), ("cortex", "--resume", "run")
    good = path.read_bytes()
    assert "density 20.0, not 24.0" in ranvier_command("cortex", "--out", "run", "--density", "24")
    assert "iterations 4, not 2" in ranvier_command(*resume, "--iterations", "2")
    assert "no run to resume" in ranvier_command("cortex", "--resume", "nowhere")
    assert path.read_bytes() == good
    for bad, cause in (
        (good[:-100], "cannot read"),
        (safetensors.torch.save({"weight": torch.ones(1)}), "not a cortical network"),
        (good.replace(b'\\"seed\\": 0', b'\\"seed\\": 1'), "another run"),
        (good.replace(b"on.packed", b"on.parked"), "damaged"),
    ):
        path.write_bytes(bad)
        assert cause in ranvier_command(*resume) and path.read_bytes() == bad


def test_unusable_settings_leave_nothing_behind(ranvier_command):
    assert "needs about" in ranvier_command("cortex", "--density", "5000")
    assert "area must be above 0" in ranvier_command("cortex", "--area", "0")
    assert "not a folder" in ranvier_command("cortex", "--images", "nowhere")
    assert not list(Path().iterdir())


def test_a_folder_of_pictures_is_learned_and_may_not_change(ranvier_command):
    Path("pictures").mkdir()
    rng = np.random.default_rng(0)
    imsave("pictures/one.png", rng.random((40, 60)))
    assert ranvier_command(*SMALL, "--iterations", "4", "--images", "pictures", "--out", "run") == 0
    blobs = cortex.gcal(20, seed=0)
    blobs.grow(4)
    assert not torch.equal(stored("run")["network.projections.on.packed"], blobs.projections["on"].packed)
    imsave("pictures/two.jpg", rng.random((50, 30)))
    assert "its pictures differ" in ranvier_command("cortex", "--resume", "run", "--iterations", "8")
