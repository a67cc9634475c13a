import json

import pytest
import torch
from safetensors.torch import load_file

from ranvier.recipes.classify import Classifier, classify
from ranvier.recipes.cortex import grow_maps
from tests.support import assert_close


@pytest.mark.parametrize(
    ("processes", "path"),
    [
        (2, "reference"),
        pytest.param(2, "kernels", marks=pytest.mark.slow),
        pytest.param(4, "reference", marks=pytest.mark.slow),
    ],
)
def test_sharded_operations_and_the_split_scan_match_one_process(torchrun, processes, path):
    printed = torchrun("tests.distributed.sharded_ops", path, processes=processes)
    assert printed.count("checked") == processes


def test_layers_train_under_ddp_and_fsdp2_as_in_one_process(torchrun):
    assert torchrun("tests.distributed.parallel_layers").count("checked") == 2


def test_classify_under_torchrun_ends_with_one_process_s_weights(torchrun, tmp_path):
    # 1347 samples in batches of 673 give shares that are unequal, and at the last batch one that is empty.
    options = {"epochs": 1, "steps": 8, "hidden": 16, "batch_size": 673}
    printed = torchrun("ranvier", "classify", *(f"--{name.replace('_', '-')}={n}" for name, n in options.items()))
    assert printed.count("2 processes") == printed.count("Held-out accuracy") == 1
    (folder,) = (tmp_path / "runs").iterdir()
    shared = Classifier.load(folder / "weights.safetensors").state_dict()
    for name, expected in classify(out=tmp_path / "alone", device="cpu", **options).model.state_dict().items():
        assert_close(shared[name], expected, name=name)


def test_a_cortex_ensemble_under_torchrun_grows_one_process_s_maps(torchrun, tmp_path):
    options = {"density": 20, "iterations": 20, "streams": 3}
    assert torchrun("ranvier", "cortex", *(f"--{name}={n}" for name, n in options.items())).count("Growing") == 1
    (folder,) = (tmp_path / "runs").iterdir()
    alone = grow_maps(options, out=tmp_path / "alone", device="cpu")
    assert json.loads((folder / "figures.json").read_text())["pinwheel_density"] == alone["pinwheel_density"]
    for stream in range(3):
        shared, expected = (load_file(own / f"stream-{stream}.safetensors") for own in (folder, tmp_path / "alone"))
        assert all(torch.equal(shared[name], value) for name, value in expected.items())
