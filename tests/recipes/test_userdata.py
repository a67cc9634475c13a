import gzip
import re

import h5py
import numpy as np
import pytest
import torch

from examples.tonic_events import write_events
from ranvier.errors import InputError
from ranvier.recipes import userdata
from ranvier.recipes.classify import Classifier, accuracy

X, Y = np.arange(8 * 3 * 2, dtype=np.float32).reshape(8, 3, 2), np.arange(8) % 2
TIMES = [np.array([0.1, 0.15, 0.6, 0.9]), np.array([])] * 2
UNITS = [np.array([2, 2, 0, 1]), np.array([], int)] * 2


@pytest.fixture
def npz(tmp_path):
    def save(name="data.npz", **arrays):
        np.savez(tmp_path / name, **arrays)
        return tmp_path / name

    return save


@pytest.fixture
def h5(tmp_path):
    def save(times=TIMES, units=UNITS, labels=(0, 1, 0, 1), name="data.h5", **more):
        with h5py.File(tmp_path / name, "w") as file:
            for key, rows, dtype in (("times", times, np.float16), ("units", units, np.int16)):
                if rows is not None:
                    stored = file.create_dataset(f"spikes/{key}", (len(rows),), h5py.vlen_dtype(dtype))
                    for sample, row in enumerate(rows):
                        stored[sample] = row
            for key, values in {"labels": labels, **more}.items():
                file[key] = values
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "arrays, classes",
    [
        ({"X": np.asfortranarray(X), "Y": Y[:, None].astype(float)}, ["0", "1"]),
        ({"x": X.astype(">u2")[..., None], "y": np.eye(2)[Y]}, ["0", "1"]),
        ({"x": X.astype(np.uint8), "y": 8 * Y - 1}, ["-1", "7"]),
        ({"x": X.astype(np.float16), "y": np.array(["$a$", "né"])[Y]}, ["$a$", "né"]),
        ({"x_train": X.astype(float), "y_train": np.array([b"no", b"yes"])[Y]}, ["no", "yes"]),
    ],
)
def test_arrays_as_people_save_them(npz, arrays, classes):
    path = npz(**arrays)
    data = userdata.load(path, path, steps=5)
    assert torch.equal(data.train.inputs.float(), torch.from_numpy(X))
    assert data.train.labels.tolist() == Y.tolist() and data.classes == classes


def test_a_quarter_is_held_out_with_its_own_labels_and_constant_inputs_are_not_copied(npz):
    data = userdata.load(npz(x=np.arange(8.0)[:, None], y=Y), None, steps=5)
    rows = [split.inputs[:, 0, 0].long() for split in (data.train, data.test)]
    assert sorted(torch.cat(rows).tolist()) == list(range(8)) and sorted(data.test.labels.tolist()) == [0, 1]
    assert torch.equal(data.train.labels, rows[0] % 2) and torch.equal(data.test.labels, rows[1] % 2)
    assert data.train.inputs.shape == (6, 5, 1) and data.train.inputs.stride(1) == 0


@pytest.mark.parametrize(
    "arrays, message",
    [
        ({"x": X, "labels": Y}, r"no array named y \(it has x, labels\)"),
        ({"x": X, "y": Y, "x_test": X}, "no array named y_test"),
        ({"x": X, "y": Y[:5]}, "5 labels for 8 samples"),
        ({"x": X.transpose(1, 0, 2), "y": Y}, "8 labels for 3 samples"),
        ({"x": X, "y": Y / 3}, "sample 1 has the label 0.33"),
        ({"x": X, "y": np.ones((8, 3))}, "not one-hot"),
        ({"x": X, "y": 0 * Y}, "1 classes"),
        ({"x": np.where(X == 13, np.nan, X), "y": Y}, "nan in sample 2"),
        ({"x": np.array([X[0], X[0, :2]], object), "y": Y[:2]}, "pad samples of unequal length"),
        ({"x": X.astype(str), "y": Y}, "must hold real numbers"),
        ({"x": X, "y": Y, "x_test": X[..., :1], "y_test": Y}, "the features differ"),
        ({"x": X, "y": Y, "x_test": X, "y_test": Y + 1}, "label 2, which no training sample has"),
    ],
)
def test_bad_arrays_are_refused_with_the_cause(npz, arrays, message):
    with pytest.raises(InputError, match=message):
        userdata.load(npz(**arrays), None, steps=5)


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 0, 2, 1]], ids=["sorted", "unsorted"])
def test_events_are_counted_in_bins(h5, order):
    times, units = ([row[order] if len(row) else row for row in rows] for rows in (TIMES, UNITS))
    path = h5(times, units, **{"extra/keys": [b"zero", b"eins"]})
    data = userdata.load(path, path, steps=2)
    assert data.train.inputs[torch.tensor([0, 1])].tolist() == [[[0, 0, 2], [1, 1, 0]], [[0, 0, 0], [0, 0, 0]]]
    assert data.classes == ["zero", "eins"]
    early = userdata.load(path, path, steps=2, duration=0.7)
    assert early.train.inputs[torch.tensor([0])].tolist() == [[[0, 0, 2], [1, 0, 0]]]


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"units": None}, "no array spikes/units"),
        ({"labels": [0, 1, 0]}, "3 labels for 4 samples"),
        ({"units": UNITS[:2]}, "4 samples in spikes/times and 2 in spikes/units"),
        ({"units": UNITS[::-1]}, "sample 0 .* 4 times but 0 units"),
        ({"units": [row - 1 for row in UNITS]}, "unit -1"),
        ({"times": [row - 0.5 for row in TIMES]}, "event at time -0.39"),
        ({"times": [row + 100 * sample for sample, row in enumerate(TIMES)]}, "from its own start"),
    ],
)
def test_bad_events_are_refused_with_the_cause(h5, changes, message):
    with pytest.raises(InputError, match=message):
        userdata.load(h5(**changes), None, steps=5)


@pytest.mark.parametrize("damage", [lambda whole: whole[:-40], gzip.compress, lambda whole: b""])
def test_a_cut_compressed_or_empty_file_is_refused(npz, h5, damage):
    for path in (npz(x=X, y=Y), h5()):
        path.write_bytes(damage(path.read_bytes()))
        with pytest.raises(InputError, match=path.name):
            userdata.load(path, None, steps=5)


class Sweeps:
    """Shaped like a tonic data set: an edge that crosses the sensor to the right (class 0) or to the left, in noise."""

    sensor_size = (8, 2, 2)

    def __len__(self):
        return 96

    def __getitem__(self, sample):
        random = np.random.default_rng(sample)
        events = np.zeros(120, [("x", np.uint8), ("y", np.uint8), ("t", int), ("p", bool)])
        phase = random.random(120)
        events["x"] = np.where(random.random(120) < 0.2, random.random(120), 1 - phase if sample % 2 else phase) * 8
        events["y"], events["p"] = random.integers(2, size=(2, 120))
        events["t"] = 10**9 * sample + phase * 1e5
        return events, sample % 2


def test_the_command_learns_the_order_of_events_from_a_tonic_data_set(ranvier_command, tmp_path, capsys):
    path = write_events(Sweeps(), tmp_path / "sweeps.h5")
    assert ranvier_command("classify", "--data", str(path), "--steps", "16", "--epochs", "12", "--device", "cpu") == 0
    printed = capsys.readouterr().out
    assert "16 steps of 32 features" in printed and float(re.search(r"accuracy: ([\d.]+)%", printed)[1]) > 90
    model = Classifier.load(tmp_path / "runs" / "classify-1" / "weights.safetensors")
    assert accuracy(model, userdata.load(path, None, 16).test, torch.device("cpu")) > 0.9
    assert model.bin_width == pytest.approx(0.1 / 16, rel=0.01)
