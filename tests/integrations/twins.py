"""Compares a host's model with its accelerated copy."""

import copy

import torch

import ranvier
from tests.support import assert_close


def twins(model, swapped):
    """`model` itself, and a copy in which exactly `swapped` layers were swapped and none left."""
    fused = copy.deepcopy(model)
    report = ranvier.accelerate(fused)
    assert (len(report.swapped), report.left) == (swapped, []), report
    return model, fused


def assert_same_gradients(fused, plain, tolerance):
    expected = dict(plain.named_parameters())
    for name, parameter in fused.named_parameters():
        assert (parameter.grad is None) == (expected[name].grad is None), name
        if parameter.grad is not None:
            assert_close(parameter.grad, expected[name].grad, tolerance, f"the gradient of {name}")


def assert_train_alike(plain, fused, run, tolerance, steps=3, rate=0.02):
    """`run(model)` gives an output. It, every gradient and the last weights must agree over a short run of SGD."""
    optimizers = [torch.optim.SGD(model.parameters(), rate) for model in (plain, fused)]
    for _ in range(steps):
        expected, actual = run(plain), run(fused)
        assert actual.dtype == expected.dtype and expected.any()
        assert_close(actual, expected, tolerance, "the output")
        target = torch.randn_like(expected)
        for output, optimizer in zip((expected, actual), optimizers, strict=True):
            optimizer.zero_grad()
            (output - target).square().mean().backward()
        assert_same_gradients(fused, plain, tolerance)
        for optimizer in optimizers:
            optimizer.step()
    expected = plain.state_dict()
    assert list(fused.state_dict()) == list(expected)
    for name, value in fused.state_dict().items():
        assert_close(value, expected[name], tolerance, name)
