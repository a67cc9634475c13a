"""Labelled sequences for `ranvier classify`."""

from typing import NamedTuple

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor


class Events:
    """Stands for the event counts (samples, steps, features), but forms them only for the rows asked for.

    `cells[n]` holds `step * features + feature` for each event of sample n, in any order.
    """

    def __init__(self, cells: list[np.ndarray], steps: int, features: int, duration: float) -> None:
        self.cells, self.shape, self.duration = cells, (len(cells), steps, features), duration

    def __getitem__(self, rows: Tensor) -> Tensor:
        counts = np.zeros((len(rows), self.shape[1] * self.shape[2]), np.float32)
        for sample, row in zip(counts, rows.tolist(), strict=True):
            np.add.at(sample, self.cells[row], np.float32(1))
        return torch.from_numpy(counts).unflatten(1, self.shape[1:])


class Split(NamedTuple):
    """Inputs (samples, steps, features) of any real dtype, and int64 labels that index the class names."""

    inputs: Tensor | Events
    labels: Tensor

    def subset(self, rows: Tensor) -> "Split":
        inputs = self.inputs
        if isinstance(inputs, Events):
            return Split(
                Events([inputs.cells[row] for row in rows], *inputs.shape[1:], inputs.duration), self.labels[rows]
            )
        return Split(_distinct_steps(inputs)[rows].expand(-1, inputs.shape[1], -1), self.labels[rows])

    def centre_and_spread(self) -> tuple[Tensor, Tensor]:
        """Each feature's mean, and its deviation or a tenth of its range if that is more, as for rare events."""
        inputs = self.inputs if isinstance(self.inputs, Events) else _distinct_steps(self.inputs)
        samples, steps, features = inputs.shape
        origin = inputs[torch.tensor([0])][0, 0].double()  # sums about it do not cancel
        total, squares, low, high = torch.zeros(4, features, dtype=torch.float64)
        for rows in torch.arange(samples).split(max(1, 2**22 // (steps * features))):
            values = inputs[rows].flatten(0, 1).double() - origin
            total, squares = total + values.sum(0), squares + values.square().sum(0)
            low, high = low.minimum(values.amin(0)), high.maximum(values.amax(0))
        mean = total / (samples * steps)
        spread = (squares / (samples * steps) - mean.square()).clamp_min(0).sqrt().maximum((high - low) / 10).float()
        return (origin + mean).float(), spread.where(spread > 0, 1.0)


def _distinct_steps(inputs: Tensor) -> Tensor:
    return inputs[:, :1] if inputs.stride(1) == 0 else inputs


class Dataset(NamedTuple):
    """Samples to train on, samples held out, and the name of each class."""

    name: str
    train: Split
    test: Split
    classes: list[str]


def digits(steps: int) -> Dataset:
    """scikit-learn's 8 x 8 handwritten digits (Alpaydin and Kaynak, UCI), each pixel held as a constant current."""
    pixels, labels = load_digits(return_X_y=True)
    parts = train_test_split(np.arange(len(labels)), test_size=0.25, stratify=labels, random_state=0)
    currents = torch.from_numpy(pixels / pixels.max()).float().unsqueeze(1)
    train, test = (Split(currents[rows].expand(-1, steps, -1), torch.from_numpy(labels[rows]).long()) for rows in parts)
    return Dataset("handwritten digits", train, test, [str(digit) for digit in range(10)])
