"""Users' data for `ranvier classify`: an .npz of arrays, or events in the Spiking Heidelberg Digits' HDF5 layout."""

import math
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import torch
from sklearn.model_selection import train_test_split

from ranvier.errors import InputError
from ranvier.recipes.datasets import Dataset, Events, Split

MOST_FEATURES = 1 << 20
MOST_CLASSES = 1 << 16
_HELD_OUT = 0.25


class _Recordings(NamedTuple):
    """Each sample's event times, and the units that they came from."""

    times: list[np.ndarray]
    units: list[np.ndarray]


class _Part(NamedTuple):
    source: str
    inputs: Any  # an array or `_Recordings`
    labels: np.ndarray
    names: list[str] | None = None


def load(path: Path, test_path: Path | None, steps: int, duration: float | None = None) -> Dataset:
    """Read labelled samples. With no test set in `path` or `test_path`, a quarter of them is held out.

    Samples with no time axis are held for `steps` steps. Events are counted in `steps` equal bins from 0 to
    `duration`, by default the time of the last one.
    """
    parts = _read(path) + ([] if test_path is None else _read(test_path))
    if len(parts) > 2:
        raise InputError(f"there are two test sets: leave out --test, or x_test and y_test in {path}")
    if type(parts[0].inputs) is not type(parts[-1].inputs):
        raise InputError(f"one of {path} and {test_path} holds arrays and the other events")
    if isinstance(parts[0].inputs, _Recordings):
        inputs: list[Any] = _binned(parts, steps, duration)
    elif duration is not None:
        raise InputError(f"--duration is for event files, but {path} holds arrays")
    else:
        inputs = _sequences(parts, steps)
    labels, classes = _classes(parts)
    splits = [Split(*pair) for pair in zip(inputs, labels, strict=True)]
    train, test = splits if len(splits) == 2 else _hold_out(splits[0])
    return Dataset(path.name, train, test, classes)


def _read(path: Path) -> list[_Part]:
    try:
        path.open("rb").close()
        if h5py.is_hdf5(path):
            with h5py.File(path) as file:
                return [_read_events(file, str(path))]
        if zipfile.is_zipfile(path):
            with np.load(path, allow_pickle=False) as arrays:
                return _read_arrays(arrays, str(path))
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    raise InputError(f"{path} is not a whole .npz or HDF5 file; if it is compressed, unpack it first")


def _read_arrays(arrays: Mapping[str, Any], source: str) -> list[_Part]:
    keys = {key.lower(): key for key in arrays}
    found = f"it has {', '.join(arrays) or 'nothing'}"
    if len(keys) < len(arrays) or {"x", "x_train"} <= keys.keys():
        raise InputError(f"{source} has more than one array that could be the samples or the labels: {found}")

    def array(name: str) -> np.ndarray:
        if name not in keys:
            raise InputError(f"{source} has no array named {name} ({found}); save it with numpy.savez(x=..., y=...)")
        try:
            return np.asarray(arrays[keys[name]])
        except ValueError as error:
            raise InputError(
                f"cannot read {keys[name]} in {source}: it must be one array of numbers or of str, so pad samples of "
                f"unequal length and convert objects ({error})"
            ) from error

    def part(suffix: str) -> _Part:
        where, x = f"x{suffix} in {source}", array(f"x{suffix}")
        if x.dtype.kind not in "biuf":
            raise InputError(f"{where} must hold real numbers, got dtype {x.dtype}")
        if x.ndim < 2 or not x.size:
            raise InputError(f"{where} must be (samples, features) or (samples, steps, ...), got shape {x.shape}")
        return _Part(where, x, _labels(array(f"y{suffix}"), len(x), f"y{suffix} in {source}"))

    train = part("_train" if "x_train" in keys else "")
    return [train, part("_test")] if keys.keys() & {"x_test", "y_test"} else [train]


def _read_events(file: h5py.File, source: str) -> _Part:
    def dataset(name: str) -> np.ndarray:
        if not isinstance(file.get(name), h5py.Dataset) or not file[name].shape:
            raise InputError(f"{source} has no array {name}; an event file has spikes/times, spikes/units and labels")
        return file[name][...]

    times, units = (list(dataset(f"spikes/{name}")) for name in ("times", "units"))
    if len(times) != len(units) or not times:
        raise InputError(f"{source} has {len(times)} samples in spikes/times and {len(units)} in spikes/units")
    for sample, (when, which) in enumerate(zip(times, units, strict=True)):
        where = f"sample {sample} of {source}"
        if any(np.ndim(values) != 1 or values.dtype.kind not in "iuf" for values in (when, which)):
            raise InputError(f"{where} must have an array of numbers in spikes/times and in spikes/units")
        if len(when) != len(which):
            raise InputError(f"{where} has {len(when)} times but {len(which)} units")
        if (bad := ~np.isfinite(when) | (when < 0)).any():
            raise InputError(f"{where} has an event at time {when[bad][0]}; times must be finite and start from 0")
        if (bad := (which < 0) | (which.astype(float) >= MOST_FEATURES) | (which != np.round(which))).any():
            raise InputError(f"{where} has unit {which[bad][0]}; units must be whole, from 0 to {MOST_FEATURES - 1}")
    names = _text(dataset("extra/keys")).tolist() if "extra/keys" in file else None
    labels = _labels(dataset("labels"), len(times), f"labels in {source}")
    return _Part(source, _Recordings(times, units), labels, names)


def _text(values: np.ndarray) -> np.ndarray:
    return np.array([value.decode() if isinstance(value, bytes) else str(value) for value in values.ravel()])


def _labels(labels: np.ndarray, samples: int, where: str) -> np.ndarray:
    """One label a sample, as int64 or str."""
    if labels.shape in ((samples, 1), (1, samples)):
        labels = labels.ravel()
    elif labels.ndim == 2 and labels.dtype.kind in "biuf":
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
            raise InputError(f"{where} has shape {labels.shape}, but its rows are not one-hot")
        labels = labels.argmax(1)
    if labels.shape != (samples,):
        count = len(labels) if labels.ndim == 1 else f"shape {labels.shape} of"
        raise InputError(f"{where} has {count} labels for {samples} samples (the inputs' first axis)")
    if labels.dtype.kind in "OSU":
        return _text(labels)
    if labels.dtype.kind not in "biuf":
        raise InputError(f"{where} must hold whole numbers or text, got dtype {labels.dtype}")
    if labels.dtype.kind == "f" and (bad := ~(np.abs(labels) < 2**53) | (labels != np.round(labels))).any():
        raise InputError(f"{where} must name classes, but sample {bad.argmax()} has the label {labels[bad][0]}")
    return labels.astype(np.int64)


def _classes(parts: list[_Part]) -> tuple[list[torch.Tensor], list[str]]:
    train, test = parts[0], parts[-1]
    values = np.unique(train.labels)
    if not 2 <= len(values) <= min(MOST_CLASSES, len(train.labels) - 1):
        raise InputError(
            f"{train.source} has {len(values)} classes in {len(train.labels)} samples; "
            f"it needs from 2 to {MOST_CLASSES}, and more samples than classes"
        )
    if unknown := set(np.unique(test.labels).tolist()) - set(values.tolist()):
        raise InputError(f"the test set has the label {min(unknown)!r}, which no training sample has")
    if train.names and test.names and train.names != test.names:
        raise InputError(f"{train.source} and {test.source} name their classes differently in extra/keys")
    names = dict(enumerate(train.names or ()))
    classes = [names.get(value, str(value)) for value in values.tolist()]
    return [torch.from_numpy(np.searchsorted(values, part.labels)) for part in parts], classes


def _sequences(parts: list[_Part], steps: int) -> list[torch.Tensor]:
    first, last = parts[0].inputs.shape, parts[-1].inputs.shape
    if len(first) != len(last) or (first[2:] or first[1:]) != (last[2:] or last[1:]):
        raise InputError(f"the features differ: {parts[0].source} has shape {first}, and {parts[-1].source} {last}")
    if (features := math.prod(first[2:] or first[1:])) > MOST_FEATURES:
        raise InputError(f"{parts[0].source} has {features} features; the limit is {MOST_FEATURES}")
    sequences = []
    for part in parts:
        with np.errstate(over="ignore"):
            x = part.inputs if part.inputs.itemsize == 1 else part.inputs.astype(np.float32, copy=False)
        if x.dtype.kind == "f" and not (finite := np.isfinite(x)).all():
            at = np.unravel_index(finite.argmin(), x.shape)
            raise InputError(f"{part.source} has the value {part.inputs[at]} in sample {at[0]}; fill or drop it")
        tensor = torch.from_numpy(x)
        sequences.append(tensor.flatten(2) if x.ndim > 2 else tensor.unsqueeze(1).expand(-1, steps, -1))
    return sequences


def _binned(parts: list[_Part], steps: int, duration: float | None) -> list[Events]:
    source = parts[0].source
    spans = np.array([(when.min(), when.max()) for part in parts for when in part.inputs.times if len(when)], float)
    if not len(spans):
        raise InputError(f"{source} holds no events")
    if duration is None:
        longest, end = np.diff(spans).max(), np.nextafter(spans.max(), math.inf)
        if 0 < longest < end / 100:
            raise InputError(
                f"the samples of {source} last {longest:g} at most, but their times go up to {end:g}: "
                "count each sample's times from its own start"
            )
        duration = float(end)
    elif not spans.min() < duration < math.inf:
        raise InputError(f"--duration must be finite and after the first event, at {spans.min():g}; got {duration}")
    features = 1 + int(max(which.max(initial=0) for part in parts for which in part.inputs.units))
    index_type = np.int32 if steps * features < 2**31 else np.int64

    def cells(when: np.ndarray, which: np.ndarray) -> np.ndarray:
        when = when.astype(float)
        kept = when < duration
        bins = np.minimum(when[kept] / duration * steps, steps - 1).astype(index_type)
        return bins * features + which[kept].astype(index_type)

    return [Events(list(map(cells, *part.inputs)), steps, features, duration) for part in parts]


def _hold_out(everything: Split) -> list[Split]:
    labels = everything.labels.numpy()
    counts = np.bincount(labels)
    even = counts.min() > 1 and _HELD_OUT * len(labels) >= len(counts)
    parts = train_test_split(
        torch.arange(len(labels)), test_size=_HELD_OUT, stratify=labels if even else None, random_state=0
    )
    return [everything.subset(rows) for rows in parts]
