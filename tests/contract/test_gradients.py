"""Every gradient is right, none is computed in vain, and each transform is right or raises."""

import pytest
import torch

import ranvier
from tests.contract.entry import as_tuple, gradients, is_inexact, patterned
from tests.contract.probes import bytes_allocated
from tests.support import cast

differentiable = pytest.mark.entries(where=lambda entry: entry.activations[0] not in entry.constants)


def test_values_and_gradients(entry, backend):
    inputs = entry.sample(backend.device)
    results = entry.check(inputs)
    for name in entry.differentiable(inputs):
        assert results[f"gradient of {name}"].any(), f"the sample does not exercise {name}"


@pytest.mark.backends("numba", "cuda")
def test_many_tiles(entry, backend):
    entry.check(entry.sample(backend.device, size=entry.large_size))


@pytest.mark.entries(where=lambda entry: entry.smooth and entry.activations[0] not in entry.constants)
@pytest.mark.backends("reference")
def test_finite_differences(entry, backend):
    """The other back ends are held to the reference, and the reference to this."""
    leaves = entry.leaves(entry.sample(dtype=torch.float64))

    def call(*values):
        return entry.call(**dict(zip(leaves, values, strict=True)))

    assert torch.autograd.gradcheck(call, tuple(leaves.values()), fast_mode=True)


@differentiable
@pytest.mark.new_variant
@pytest.mark.backends("numba", "interpreter", "cuda")
def test_only_the_main_gradient(entry, backend):
    inputs, wanted = entry.sample(backend.device), entry.activations[:1]
    entry.check(inputs, wanted=wanted)
    if not backend.interpreted and len(entry.differentiable(inputs)) > 1:
        some = bytes_allocated(backend.device, lambda: entry.run(inputs, wanted))
        assert some < bytes_allocated(backend.device, lambda: entry.run(inputs))


@differentiable
@pytest.mark.slow
@pytest.mark.backends("numba", "interpreter", "cuda")
def test_each_gradient_alone(entry, backend):
    inputs = entry.sample(backend.device)
    for name in entry.differentiable(inputs):
        entry.check(inputs, wanted=[name])


@pytest.mark.new_variant
@pytest.mark.backends("numba", "interpreter", "cuda")
def test_inference(entry, backend):
    inputs = entry.sample(backend.device)
    with torch.inference_mode():
        results = entry.run(inputs, wanted=())
    entry.assert_close(results, entry.expected(inputs, wanted=()))


@differentiable
@pytest.mark.backends("numba", "cuda")
def test_backward_twice_over_one_graph(entry, backend):
    leaves = entry.leaves(entry.sample(backend.device))
    outputs = [output for output in as_tuple(entry.call(**leaves)) if output.requires_grad]
    cotangents = [patterned(output) for output in outputs]
    first, second = (
        torch.autograd.grad(outputs, leaves[entry.activations[0]], cotangents, retain_graph=True) for _ in range(2)
    )
    entry.assert_close({"gradient": second[0]}, {"gradient": first[0]})


def double_backward(function, x):
    x = x.requires_grad_()
    # Squaring makes the incoming gradient depend on x, so even a linear operation has a second derivative.
    (gradient,) = gradients([function(x).abs().square()], {"x": x}, create_graph=True).values()
    return torch.autograd.grad((gradient * patterned(gradient) + x).real.sum(), x)[0]


def vmap(function, x):
    return torch.vmap(function)(torch.stack([x, x / 2]))


def func_grad(function, x):
    return torch.func.grad(lambda x: (lambda y: (y * patterned(y)).real.sum())(function(x)))(x)


def jvp(function, x):
    return torch.func.jvp(function, (x,), (patterned(x),))[1]


def forward_ad(function, x):
    with torch.autograd.forward_ad.dual_level():
        output = function(torch.autograd.forward_ad.make_dual(x, patterned(x)))
        tangent = torch.autograd.forward_ad.unpack_dual(output).tangent
    return torch.zeros_like(output) if tangent is None else tangent


@differentiable
@pytest.mark.backends("numba", "cuda")
@pytest.mark.parametrize("transform", [double_backward, vmap, func_grad, jvp, forward_ad])
def test_transform_is_right_or_raises(entry, backend, transform):
    main = entry.activations[0]

    def apply(inputs):
        # The other inputs keep requiring gradients, so that this reuses the kernels of the other tests.
        leaves = entry.leaves(inputs)

        def function(x):
            return next(filter(is_inexact, as_tuple(entry.call(**leaves | {main: x}))))

        return {transform.__name__: transform(function, inputs[main].clone())}

    inputs = entry.sample(backend.device)
    try:
        result = apply(inputs)
    except RuntimeError:  # NotImplementedError is one
        return
    with ranvier.backend("reference"):
        expected = apply({name: cast(tensor, torch.float64, "cpu") for name, tensor in inputs.items()})
    entry.assert_close(result, expected)
