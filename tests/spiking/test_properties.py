"""Random sizes, dtypes, layouts and options, against the reference in float64. `--slow` draws many more."""

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map_only

import ranvier
from ranvier.spiking import State, leaky, neuron, psn, psp, spike_response, surrogates
from tests.spiking.checks import uniform
from tests.support import TOLERANCE, assert_close

SURROGATES = [surrogates.atan(), surrogates.single_exp(), surrogates.sigmoid(), surrogates.multi_gaussian()]


class Problem:
    """Draws a sequence's shape and dtype, and then tensors to go with it."""

    def __init__(self, data, backend, axes=(0, 3)):
        self.draw, self.backend = data.draw, backend
        torch.manual_seed(self.draw(st.integers(0, 2**31)))
        step = self.draw(st.lists(st.sampled_from([1, 2, 3, 5]), min_size=axes[0], max_size=axes[1]))
        if step and not backend.interpreted:
            step[self.draw(st.integers(0, len(step) - 1))] = self.pick(1, 16, 17, 31, 64, 67, 130)
        self.steps, self.step = self.pick(1, 2, 7, 16, 17, *(() if backend.interpreted else (33, 70))), tuple(step)
        self.time_dim = self.draw(st.integers(0, len(step)))
        self.dtype = self.pick(torch.float32, torch.float64, torch.float16, backend.half)

    def pick(self, *choices):
        return self.draw(st.sampled_from(choices))

    def arranged(self, tensor):
        """On the device, with its axes in any order in memory, and perhaps with gaps or one axis repeated."""
        order, layout = self.draw(st.permutations(range(tensor.ndim))), self.pick("dense", "dense", "gaps", "repeated")
        stored = tensor.to(self.backend.device).permute(order).contiguous()
        if layout == "gaps":
            stored = torch.stack([stored, stored], -1)[..., 1]
        elif layout == "repeated":
            stored = stored.narrow(self.pick(0, -1), 0, 1).expand_as(stored)
        return stored.permute([order.index(axis) for axis in range(tensor.ndim)])

    def sequence(self, **limits):
        shape = (*self.step[: self.time_dim], self.steps, *self.step[self.time_dim :])
        return self.arranged(uniform(*shape, **limits).to(self.dtype))

    def tensor(self, *shape, **limits):
        return uniform(*shape, **limits).to(self.backend.device, torch.promote_types(self.dtype, torch.float32))

    def parameter(self, low, high):
        """A number, or a tensor of any shape that broadcasts over a step."""
        if self.pick(False, False, True):
            return uniform(low=low, high=high).float().item()
        sizes = [self.pick(size, size, 1) for size in self.step[self.draw(st.integers(0, len(self.step))) :]]
        return self.tensor(*sizes, low=low, high=high)

    def optional(self, **limits):
        return {name: self.parameter(*span) for name, span in limits.items() if self.draw(st.booleans())}

    def check(self, function, **arguments):
        def run(convert, cotangents=None):
            given = tree_map_only(
                torch.Tensor, lambda t: convert(t).detach().requires_grad_(t.is_floating_point()), arguments
            )
            results = [leaf for leaf in tree_leaves(function(**given, time_dim=self.time_dim)) if leaf is not None]
            leaves = [leaf for leaf in tree_leaves(given) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
            if cotangents is None:
                cotangents = [(torch.rand(result.shape) + 0.5).to(result) for result in results]
                cotangents[0] = self.arranged(cotangents[0])
            pairs = [(r, convert(c)) for r, c in zip(results, cotangents, strict=True) if r.requires_grad]
            outputs, incoming = zip(*pairs, strict=True)
            return results, torch.autograd.grad(outputs, leaves, incoming, materialize_grads=True), cotangents

        results, grads, cotangents = run(lambda tensor: tensor)
        with ranvier.backend("reference"):
            expected, expected_grads, _ = run(
                lambda t: t.cpu().double() if t.is_floating_point() else t.cpu(), cotangents
            )
        # Sums of terms that cancel have no relative accuracy, so each tensor is judged beside a value of one.
        for position, pair in enumerate(zip((*results, *grads), (*expected, *expected_grads), strict=True)):
            assert pair[0].shape == pair[1].shape
            ours, theirs = (torch.cat([tensor.detach().cpu().double().flatten(), torch.ones(1)]) for tensor in pair)
            assert_close(ours, theirs, TOLERANCE[self.dtype], f"tensor {position}")


def any_neuron(problem, **more):
    options = problem.optional(
        gain=(0.5, 1.5), bias=(-0.1, 0.1), floor=(-0.3, -0.1), subtract=(0.6, 1), reset_value=(-0.09, 0.1)
    )
    options |= problem.optional(synapse_decay=(0.1, 0.5), adapt_decay=(0.6, 0.9))
    options |= problem.optional(synapse_gain=(0.5, 1)) if "synapse_decay" in options else {}
    options |= problem.optional(adapt_gain=(0.2, 1)) if "adapt_decay" in options else {}
    options |= {
        flag: problem.pick(False, True) for flag in ("strict", "detach_reset", "detach_threshold", "return_state")
    }
    if len(problem.step) > len(more) and problem.pick(False, True):
        options["lengths"] = torch.randint(problem.steps + 1, problem.step[:1]).to(problem.backend.device)
    problem.check(
        neuron,
        x=problem.sequence(),
        decay=problem.parameter(0.5, 0.9),
        threshold=problem.parameter(0.7, 1.2),
        max_spikes=problem.pick(1, 1, 2) if more else problem.pick(1, 2, None),
        reset=problem.pick("subtract", "value", "delayed", "none"),
        floor_at=problem.pick("pre", "post"),
        refractory_steps=problem.pick(0, 0, 2),
        surrogate=problem.pick(*SURROGATES),
        state=problem.pick(None, State(problem.tensor(*problem.step))),
        record=problem.pick((), ("v",), ("h", "v")),
        **options,
        **more,
    )


def plain(data, backend):
    any_neuron(Problem(data, backend))


def recurrent(data, backend):
    problem = Problem(data, backend, axes=(1, 3))
    neurons = problem.step[-1]
    any_neuron(problem, recurrent=problem.tensor(neurons, neurons, low=-0.4, high=0.3) / neurons**0.5)


def response(data, backend):
    problem = Problem(data, backend)
    if problem.pick(False, True):
        options = {"refractory": problem.tensor(problem.pick(1, 2, 9, 17, 40), low=-0.1, high=0.02)}
    else:
        options = {"decay": problem.parameter(0.5, 0.9), **problem.optional(subtract=(0.6, 1), floor=(-0.4, -0.1))}
    u, threshold = problem.sequence(high=2.5), problem.parameter(0.7, 1.2)
    problem.check(spike_response, u=u, threshold=threshold, max_spikes=problem.pick(1, None), **options)


def filters(data, backend):
    problem = Problem(data, backend)
    problem.check(psp, x=problem.sequence(), kernel=problem.tensor(problem.pick(1, 2, 9, 17, 40)))
    problem.check(leaky, x=problem.sequence(), decay=problem.parameter(0.0, 1.0), **problem.optional(v0=(-1, 1)))


def parallel(data, backend):
    problem = Problem(data, backend)
    steps = problem.steps = problem.pick(1, 2, 4, 7, 16, 17, 32, 33)
    weight, bias = problem.tensor(steps, steps, low=-1, high=1) / steps**0.5, problem.tensor(steps, low=-0.3, high=0)
    problem.check(psn, x=problem.sequence(), weight=weight, bias=bias, surrogate=problem.pick(*SURROGATES))


@pytest.mark.backends("numba", "interpreter", "cuda")
@pytest.mark.parametrize("draws", [4, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", [plain, recurrent, response, filters, parallel])
def test_matches_the_reference(backend, family, draws):
    @settings(
        max_examples=draws,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # each attempt to shrink would compile a kernel
        suppress_health_check=list(HealthCheck),
    )
    @given(st.data())
    def check(data):
        family(data, backend)

    check()
