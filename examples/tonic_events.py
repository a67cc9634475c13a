"""Train `ranvier classify` on any of tonic's event data sets (pip install tonic). tonic downloads the data.

python examples/tonic_events.py NMNIST --folder data
"""

import argparse
from pathlib import Path

import h5py
import numpy as np

from ranvier.recipes.classify import classify


def write_events(recordings, path: Path) -> Path:
    """Save a tonic data set in the layout of the Spiking Heidelberg Digits: each pixel and polarity is one unit."""
    with h5py.File(path, "w") as file:
        times = file.create_dataset("spikes/times", (len(recordings),), h5py.vlen_dtype(np.float32))
        units = file.create_dataset("spikes/units", (len(recordings),), h5py.vlen_dtype(np.int32))
        width, height, polarities = recordings.sensor_size
        labels = []
        for sample in range(len(recordings)):
            events, label = recordings[sample]
            row = events["y"].astype(int) if height > 1 else 0
            polarity = events["p"].astype(int) if polarities > 1 else 0
            times[sample] = (events["t"] - (events["t"].min() if len(events) else 0)) * 1e-6
            units[sample] = (polarity * height + row) * width + events["x"].astype(int)
            labels.append(label)
        file["labels"] = labels
    return path


def main() -> None:
    import tonic

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="a class of tonic.datasets that takes train=, such as SHD, NMNIST or DVSGesture")
    parser.add_argument("--folder", type=Path, default=Path("data"))
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()
    data, test = (
        write_events(
            getattr(tonic.datasets, options.name)(str(options.folder), train=part == "train"),
            options.folder / f"{options.name}-{part}.h5",
        )
        for part in ("train", "test")
    )
    classify(data=data, test=test, steps=100, epochs=options.epochs)


if __name__ == "__main__":
    main()
