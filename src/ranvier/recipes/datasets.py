"""Labelled sequences for `ranvier classify`."""

from typing import NamedTuple

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor


class Split(NamedTuple):
    """Inputs (samples, steps, features) of any real dtype, and int64 labels that index the class names."""

    inputs: Tensor
    labels: Tensor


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
