"""What went wrong in CudaRelativeAttention, the project that these operations come from."""

import pytest
import torch

import ranvier
from ranvier import attention
from tests.attention.problems import check, problem, score
from tests.contract.entry import patterned
from tests.contract.probes import bytes_allocated
from tests.support import assert_close

kernels = pytest.mark.backends("numba", "interpreter", "cuda")


def addition(q_grid, k_grid, groups=2):
    queries, keys = torch.Size(q_grid).numel(), torch.Size(k_grid).numel()
    tensors = {
        f"terms{axis}": torch.randn(groups, queries, sum(pair) - 1)
        for axis, pair in enumerate(zip(q_grid, k_grid, strict=True))
    }
    return tensors | {"logits": torch.randn(groups, queries, keys)}, {"q_grid": q_grid, "k_grid": k_grid}


def add(tensors, options):
    terms = [tensors[f"terms{axis}"] for axis in range(len(options["q_grid"]))]
    return attention.add_relative_logits(tensors["logits"], terms, hidden=tensors.get("hidden"), **options)


def on(device, tensors):
    return {name: tensor.to(device).requires_grad_(tensor.is_floating_point()) for name, tensor in tensors.items()}


@kernels
@pytest.mark.parametrize("grids", [((1, 2), (64, 64)), ((1, 2), (2, 1100)), ((2,), (2100,)), ((1, 1, 2), (3, 40, 33))])
def test_more_than_1024_keys(backend, grids):
    check(add, *addition(*grids, groups=1), backend.device)


@pytest.mark.backends("numba", "cuda")
def test_more_than_65535_groups_or_queries(backend):
    check(add, *addition((1, 2), (2, 2), groups=70000), backend.device)
    check(add, *addition((41, 41, 41), (1, 2, 2), groups=1), backend.device)
    check(score, *problem((2, 1), (2, 2), batch=35000, d=2), backend.device)


@pytest.mark.backends("numba", "cuda")
def test_a_failure_is_an_exception_and_the_process_goes_on(backend):
    zero, side = torch.zeros((), device=backend.device), 2**12
    logits, terms = zero.expand(2**10, side**2, side**2), zero.expand(2**10, side**2, 2 * side - 1)
    with pytest.raises(RuntimeError, match="memory"):
        attention.add_relative_logits(logits, (terms, terms), q_grid=(side, side))
    check(add, *addition((2, 3), (3, 2)), backend.device)


@kernels
def test_logits_have_gradients_and_may_have_more_channels_than_keys(backend):
    check(score, *problem((2, 2), d=32, biases=True, per_head=True), backend.device)


@kernels
def test_logit_add_has_a_second_derivative(backend):
    def penalty_gradients():
        leaves = on(backend.device, tensors)
        first = torch.autograd.grad(add(leaves, options).sin().sum(), list(leaves.values()), create_graph=True)
        return torch.autograd.grad(sum((grad * patterned(grad)).sum() for grad in first), list(leaves.values()))

    tensors, options = addition((2, 3), (3, 2))
    tensors = {name: tensor.to(backend.device) for name, tensor in tensors.items()}
    found = penalty_gradients()
    with ranvier.backend("reference"):
        for grad, expected in zip(found, penalty_gradients(), strict=True):
            assert_close(grad, expected)


def test_sum_backward(backend):
    tensors, options = addition((2, 3), (3, 4))
    leaves = on(backend.device, tensors)
    add(leaves, options).sum().backward()
    assert (leaves["logits"].grad == 1).all()
    assert leaves["terms0"].grad[0, 0].tolist() == [0, 4, 4, 4]
    assert leaves["terms1"].grad[0, 1].tolist() == [0, 3, 3, 3, 3, 0]


def test_short_terms_are_refused(backend):
    tensors, options = addition((2, 3), (3, 4))
    with pytest.raises(ValueError, match=r"terms\[1\] must have shape \(2, 6, 6\)"):
        add(on(backend.device, tensors | {"terms1": tensors["terms1"][..., 1:]}), options)


@kernels
def test_half_precision_rounds_once_after_the_mask(backend):
    """With a logit of 10000, adding the mask in 16 bits would leave nothing of the terms."""
    options = {"device": backend.device, "dtype": backend.half}
    logits, terms = torch.full((1, 4, 4), 10000.0, **options), torch.full((1, 4, 3), 0.25, **options)
    hidden = torch.ones(4, 4, dtype=torch.bool, device=backend.device)
    out = attention.add_relative_logits(logits, (terms, terms), q_grid=(2, 2), hidden=hidden)
    assert (out == logits.double() - 10000 + 0.5).all()


@pytest.mark.backends("cuda")
def test_a_graph_on_another_stream_replays_both_passes(backend):
    tensors, options = addition((2, 3), (3, 4))
    leaves = on("cuda", tensors)

    def run():
        out = add(leaves, options)
        return out.detach(), *torch.autograd.grad(out, leaves["terms0"], out.detach())

    expected, graph = run(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = run()
    graph.replay()
    assert all(map(torch.equal, found, expected))


@pytest.mark.backends("numba", "cuda")
def test_logits_are_not_copied(backend):
    tensors, options = addition((16, 16), (16, 16))
    leaves = on(backend.device, tensors)
    incoming = torch.randn_like(leaves["logits"])

    def run():
        return torch.autograd.grad(add(leaves, options), leaves["logits"], incoming)[0]

    assert run().data_ptr() == incoming.data_ptr()
    assert bytes_allocated(backend.device, run) < 1.5 * incoming.nbytes


@pytest.mark.parametrize("grids", [((3,), (5,)), ((5,), (3,)), ((4, 2), (2, 5))])
def test_grids_may_differ_on_any_device(backend, grids):
    check(add, *addition(*grids), backend.device)
    check(score, *problem(*grids), backend.device)


def test_every_kind_of_table_reaches_equally_far():
    for kind in ("fixed", "learned", "hybrid"):
        rows = attention.RelativeTable(4, 2, 1, kind=kind, outside="zero")(4)
        assert rows.any(1).tolist() == [False, True, True, True, True, False, False]


@pytest.mark.parametrize("dim", [2, 3])
def test_the_narrowest_sinusoids_are_finite(dim):
    offsets = torch.arange(-2.0, 3.0)
    expected = torch.stack([offsets.sin(), offsets.cos(), 0 * offsets], 1)[:, :dim]
    assert_close(attention.RelativeTable(dim, 2, kind="fixed")(3), expected)


def test_a_head_has_its_own_row_of_each_bias(backend):
    tensors, options = problem((2, 3), d=2, heads=2, biases=True)
    tensors = on(backend.device, tensors)
    (grad,) = torch.autograd.grad(score(tensors, options)[:, 1].sum(), tensors["bias0"])
    assert not grad[0].any() and grad[1].all()
