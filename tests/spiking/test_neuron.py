import math

import pytest
import torch

import ranvier
from ranvier.spiking import State, neuron, surrogates
from tests.support import assert_close

FUSED = pytest.mark.backends("numba", "interpreter", "cuda")


def draw(backend, *shape, low=-0.5, high=1.2, dtype=torch.float64):
    return (torch.rand(shape, dtype=dtype) * (high - low) + low).to(backend.device).requires_grad_()


def results_and_gradients(x, options):
    out = neuron(x, **options)
    results = [part for part in (out.spikes, out.v, out.h, out.i, *out.state) if part is not None]
    given = (x, *options.values(), *options.get("state", ()))
    leaves = [value for value in given if isinstance(value, torch.Tensor) and value.requires_grad]
    generator = torch.Generator().manual_seed(1)
    loss = sum((part * torch.randn(part.shape, generator=generator).to(part)).sum() for part in results)
    return [*results, *torch.autograd.grad(loss, leaves)]


def assert_matches_reference(x, **options):
    actual = results_and_gradients(x, options)
    with ranvier.backend("reference"):
        expected = results_and_gradients(x, options)
    assert torch.equal(actual[0], expected[0]) and actual[0].any()
    for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert_close(ours, theirs, name=f"result {position}")


@FUSED
@pytest.mark.parametrize(
    "options",
    [
        {"reset": "subtract", "floor_at": "pre", "max_spikes": None},
        {"reset": "value", "floor_at": "post", "max_spikes": 2, "refractory_steps": 2},
        {"reset": "delayed", "floor_at": "post", "strict": True},
    ],
    ids=lambda options: options["reset"],
)
def test_every_parameter_and_state_gets_its_gradient(backend, options):
    # 37 steps end inside a third stretch between checkpoints; 19 neurons fill no vector.
    shapes = {"decay": (19,), "gain": (3, 19), "bias": (), "synapse_decay": (3, 1), "synapse_gain": (19,)}
    shapes |= {"adapt_decay": (), "adapt_gain": (19,), "reset_value" if options["reset"] == "value" else "subtract": ()}
    assert_matches_reference(
        draw(backend, 37, 3, 19),
        **{name: draw(backend, *shape, low=0.3, high=0.9) for name, shape in shapes.items()},
        threshold=draw(backend, 19, low=0.5, high=1.0),
        floor=draw(backend, 19, low=0.0, high=0.2),
        state=State(draw(backend, 3, 19), draw(backend, 19), adaptation=draw(backend, 3, 19, low=0.0)),
        lengths=torch.tensor([37, 0, 18]),
        record=("v", "h", "i"),
        **options,
    )


@FUSED
@pytest.mark.parametrize("time_dim", [0, 1, -1])
def test_time_may_lie_on_any_axis(backend, time_dim):
    x = draw(backend, *((18, 2, 3, 5) if backend.interpreted else (18, 4, 5, 20)), dtype=torch.float32)
    channels = x.select(time_dim, 0).shape[1]
    assert_matches_reference(x, decay=draw(backend, channels, 1, low=0.5, high=1, dtype=x.dtype), time_dim=time_dim)


@FUSED
def test_results_keep_a_permuted_input_s_layout(backend):
    x = draw(backend, 6, 2, 5, 3, dtype=torch.float32).permute(0, 1, 3, 2)
    decay = draw(backend, 3, 1, low=0.5, high=1, dtype=x.dtype)
    assert neuron(x, decay=decay).spikes.stride() == x.stride()
    assert_matches_reference(x, decay=decay)


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("shape", [(), (48, 1), (61, 48, 1000)])
def test_gradients_of_parameters_that_many_neurons_share(backend, shape):
    x = draw(backend, 4, 61, 48, 1000)
    assert_matches_reference(x, decay=draw(backend, *shape, low=0.5, high=1), threshold=draw(backend, low=0.9))


@pytest.mark.backends("numba", "cuda")
@pytest.mark.parametrize("neurons", [524273, 524280])
def test_large_odd_counts_of_neurons(backend, neurons):
    assert_matches_reference(draw(backend, 3, neurons, dtype=torch.float32), decay=0.9)


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("shape", [(1001, 2048), (301, 2051), (70, 32768), (35, 1 << 19), (4, 1 << 20)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_tile_shape(backend, shape, dtype):
    assert_matches_reference(draw(backend, *shape, dtype=dtype), decay=0.9)


def test_a_sequence_split_over_calls_equals_one_call(backend):
    x, decay = draw(backend, 21, 5), draw(backend, 5, low=0.7, high=1)
    options = {"decay": decay, "synapse_decay": 0.5, "reset": "delayed", "adapt_decay": 0.9, "adapt_gain": 0.4}
    whole = neuron(x, **options)
    pieces, state = [], None
    for piece in x.split([4, 0, 17]):
        spikes, state, *_ = neuron(piece, state=state, **options)
        pieces.append(spikes)
    assert torch.equal(torch.cat(pieces), whole.spikes) and torch.equal(state.v, whole.state.v)
    split_grads = torch.autograd.grad(torch.cat(pieces).sum() + state.v.sum(), (x, decay))
    whole_grads = torch.autograd.grad(whole.spikes.sum() + whole.state.v.sum(), (x, decay))
    for ours, expected in zip(split_grads, whole_grads, strict=True):
        assert_close(ours, expected)


def test_padding_past_a_length_has_no_effect_even_if_it_is_nan(backend):
    x, decay = draw(backend, 9, 2, 3), draw(backend, 3, low=0.7, high=1)
    padded = x.clone()
    padded[5:, 1] = math.nan
    out = neuron(padded, decay=decay, lengths=torch.tensor([0, 5]))
    alone = neuron(x[:5, 1], decay=decay)
    assert torch.equal(out.spikes[:5, 1], alone.spikes) and out.spikes.sum() == alone.spikes.sum()
    assert torch.equal(out.state.v[1], alone.state.v)
    for ours, expected in zip(*(torch.autograd.grad(o.spikes.sum(), (x, decay)) for o in (out, alone)), strict=True):
        assert_close(ours, expected)


def test_the_decay_s_gradient_when_the_first_step_is_clipped(backend):
    decay = torch.tensor(0.9, device=backend.device, requires_grad=True)
    x, v = torch.tensor([-5.0, 0.0], device=backend.device), torch.tensor(0.5, device=backend.device)
    h = neuron(x, decay=decay, floor=-0.2, state=State(v), surrogate=surrogates.single_exp(), record=("h",)).h
    assert torch.autograd.grad(h[1], decay)[0].item() == pytest.approx(-0.2)


def test_ties_and_exact_multiples_of_the_threshold(backend):
    counts = torch.arange(200.0, device=backend.device)
    assert torch.equal(neuron(counts[None] * 7, threshold=7.0, max_spikes=None).spikes[0], counts)
    assert neuron(counts[None, :3], strict=True).spikes.tolist() == [[0, 0, 1]]


def test_a_nan_input_shows_in_the_spikes(backend):
    x = torch.tensor([[2.0, 2.0], [math.nan, 2.0], [2.0, -9.0]], device=backend.device)
    expected = torch.tensor([[1.0, 1.0], [math.nan, 1.0], [math.nan, 0.0]])
    assert_close(neuron(x, floor=-1.0, reset="value").spikes, expected)
    assert neuron(x, spike_dtype=torch.uint8).spikes.tolist() == [[1, 1], [255, 1], [255, 0]]


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8])
def test_one_byte_spikes(backend, dtype):
    x = draw(backend, 20, 35, dtype=torch.float32).detach()
    out = neuron(x, decay=0.9, spike_dtype=dtype, return_state=False)
    assert out.spikes.dtype == dtype and out.state is None
    assert torch.equal(out.spikes.float(), neuron(x, decay=0.9).spikes)


def test_the_sigmoid_surrogate_is_finite_far_from_the_threshold(backend):
    x = torch.tensor([[-4.0, -1e30, 1e30]], device=backend.device, requires_grad=True)
    neuron(x, surrogate=surrogates.sigmoid(25)).spikes.sum().backward()
    assert x.grad.abs().max() < 1e-30


@FUSED
def test_backward_does_not_keep_the_potentials(backend):
    x = draw(backend, 64, 10, dtype=torch.float32)
    spikes = neuron(x, decay=0.9).spikes
    kept = spikes.grad_fn.saved_tensors
    assert sum(t.numel() for t in kept if t is not None and t.data_ptr() != x.data_ptr()) <= x.numel() // 8


@pytest.mark.parametrize(
    ("options", "error", "named"),
    [
        ({"decay": torch.ones(4)}, ValueError, "decay"),
        ({"decay": torch.ones(5, 2, 3)}, ValueError, "decay"),
        ({"threshold": "1"}, TypeError, "threshold"),
        ({"threshold": 0.0, "max_spikes": None}, ValueError, "threshold"),
        ({"max_spikes": -1}, ValueError, "max_spikes"),
        ({"reset": "soft"}, ValueError, "reset"),
        ({"time_dim": 3}, ValueError, "time_dim"),
        ({"state": State(torch.ones(7, 3))}, ValueError, "state.v"),
        ({"state": State(i=torch.ones(2, 3))}, ValueError, "state.i"),
        ({"lengths": torch.ones(3, dtype=torch.long)}, ValueError, "lengths"),
        ({"lengths": torch.tensor([2, 6])}, ValueError, "lengths"),
        ({"record": ("i",)}, ValueError, "record"),
        ({"adapt_gain": 1.0}, ValueError, "adapt_gain"),
        ({"spike_dtype": torch.uint8, "max_spikes": None}, ValueError, "max_spikes"),
        ({"spike_dtype": torch.uint8, "decay": torch.ones(3, requires_grad=True)}, ValueError, "spike_dtype"),
    ],
)
def test_bad_arguments_are_named(options, error, named):
    with pytest.raises(error, match=named):
        neuron(torch.ones(5, 2, 3), **options)
