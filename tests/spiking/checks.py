"""Compares a call on the current back end with the reference on the CPU."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import ranvier
from tests.contract.entry import patterned
from tests.support import assert_close


def uniform(*shape, low=-0.5, high=1.2, dtype=torch.float64):
    return torch.rand(shape, dtype=dtype) * (high - low) + low


def results_and_gradients(function, device, arguments):
    arguments = tree_map_only(
        torch.Tensor, lambda tensor: tensor.detach().to(device).requires_grad_(tensor.is_floating_point()), arguments
    )
    results = [leaf for leaf in tree_leaves(function(**arguments)) if leaf is not None]
    leaves = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    loss = sum((result * patterned(result)).sum() for result in results)
    return [*results, *torch.autograd.grad(loss, leaves, materialize_grads=True)]


def assert_matches_reference(backend, function, **arguments):
    """Every result, and the gradient of every floating tensor among `arguments`."""
    actual = results_and_gradients(function, backend.device, arguments)
    with ranvier.backend("reference"):
        expected = results_and_gradients(function, "cpu", arguments)
    assert expected[0].any()
    for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs, name=f"result {position}")
