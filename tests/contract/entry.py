"""What an operation tells the contract suite about itself.

To join, add an `Entry` to the list `ENTRIES` in entries/<family>.py. `pytest tests/contract -k <family>` runs it.
"""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

import ranvier
from tests.support import TOLERANCE, assert_close, cast

Size = tuple[int, int]  # (batch, length): the two sizes that change from call to call, whatever they mean to the op
FAMILIES = sorted(path.stem for path in (Path(__file__).parent / "entries").glob("[!_]*.py"))


@dataclass(frozen=True, kw_only=True)
class Entry:
    # "<family>.<operation>", with a suffix if the operation has several entries.
    name: str
    # call(**inputs) gives a tensor or a tuple of tensors, through the public API. torch.compile must trace it.
    call: Callable
    # inputs(batch, length) gives named CPU tensors. The suite seeds the generator, then casts and moves them.
    inputs: Callable[[int, int], dict[str, torch.Tensor]]
    # The inputs that are 16-bit in mixed precision, the main one first. The rest are parameters and stay float32.
    activations: Sequence[str]
    # Floating inputs that have no gradient, and inputs that the operation updates in place.
    constants: Sequence[str] = ()
    written: Sequence[str] = ()

    # Small enough for the interpreter, and a multiple of no tile.
    size: Size = (3, 11)
    # Sizes that must reuse the kernels built for `size`.
    similar_sizes: Sequence[Size] = ((2, 13), (4, 16))
    # Sizes of 0 and 1.
    edge_sizes: Sequence[Size] = ((1, 1), (0, 5), (2, 0))
    # Several tiles and threads' worth. Never interpreted.
    large_size: Size = (37, 150)
    # Repeated along the batch axis until a tensor passes 2^31 elements. Give it to one entry for each kernel.
    huge_size: Size | None = None
    # Further sizes to compile with no GPU, for kernels that `size` does not reach.
    compile_sizes: Sequence[Size] = ()

    # Pairs of a pattern that the error must match and a function from good inputs to the arguments that spoil them.
    refused: Sequence[tuple[str, Callable[[dict], dict]]] = ()
    # Multiplies the tolerances in tests/support.py. Say why beside it.
    tolerance_factor: float = 1.0
    # False where gradients are surrogates, which finite differences cannot check.
    smooth: bool = True
    # True where float32 matrix products follow torch.get_float32_matmul_precision().
    products: bool = False
    # Compile with Inductor, not aot_eager. It is slow: one entry a family at most.
    inductor: bool = False
    # False leaves the tests that build further kernel variants to --slow: for more entries over the same kernels.
    thorough: bool = True
    # Tests that do not apply, named without "test_" and perhaps with a back end ("nan", "nan:cuda"), each with why.
    exempt: Mapping[str, str] = field(default_factory=dict)

    def sample(self, device="cpu", dtype=torch.float32, parameter_dtype=None, size=None):
        """The same inputs each time, with activations in `dtype` and the rest in `parameter_dtype` or `dtype`."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            inputs = self.inputs(*(size or self.size))
        return {
            name: cast(tensor, dtype if name in self.activations else parameter_dtype or dtype, device)
            for name, tensor in inputs.items()
        }

    def differentiable(self, inputs):
        return [name for name, tensor in inputs.items() if is_inexact(tensor) and name not in self.constants]

    def leaves(self, inputs, wanted=None):
        """The inputs in their own layouts, with those in `wanted` (by default all that can) requiring gradients."""
        wanted = self.differentiable(inputs) if wanted is None else wanted
        return {
            name: (tensor.clone() if name in self.written else tensor).detach().requires_grad_(name in wanted)
            for name, tensor in inputs.items()
        }

    def run(self, inputs, wanted=None, call=None, cotangent=None):
        """One forward and backward pass: every output and gradient, by name."""
        leaves = self.leaves(inputs, wanted)
        outputs = as_tuple((call or self.call)(**leaves))
        results = {f"output {index}": output.detach() for index, output in enumerate(outputs)}
        results |= {f"updated {name}": leaves[name].detach() for name in self.written}
        return results | gradients(outputs, leaves, cotangent)

    def expected(self, inputs, wanted=None, cotangent=None):
        """What the reference makes of the same values in float64."""
        with ranvier.backend("reference"):
            wide = {name: cast(tensor, torch.float64, "cpu") for name, tensor in inputs.items()}
            return self.run(wide, wanted, cotangent=cotangent)

    def assert_close(self, results, expected, dtype=torch.float32):
        assert results.keys() == expected.keys()
        for name, result in results.items():
            assert_close(result, expected[name], TOLERANCE[dtype] * self.tolerance_factor, name)

    def check(self, inputs, dtype=torch.float32, wanted=None, call=None, cotangent=None):
        """Runs on the current back end and compares everything with the reference."""
        results = self.run(inputs, wanted, call, cotangent)
        self.assert_close(results, self.expected(inputs, wanted, cotangent), dtype)
        return results

    def batch_axes(self, tensors_at, size=None):
        """The batch axis of each tensor that has one, found by growing the batch. `tensors_at(size)` names them."""
        batch, length = size or self.size
        before, after = tensors_at((batch, length)), tensors_at((2 * batch, length))
        return {
            name: axis
            for name, tensor in before.items()
            for axis in range(tensor.ndim)
            if after[name].shape[axis] == 2 * tensor.shape[axis]
        }


def load_entries(family):
    return importlib.import_module(f"tests.contract.entries.{family}").ENTRIES


def is_inexact(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def as_tuple(outputs):
    return (outputs,) if isinstance(outputs, torch.Tensor) else tuple(outputs)


def patterned(output):
    """An irregular incoming gradient that is exact in every dtype, the same on every device, and made on the device."""
    index = torch.arange(output.numel(), device=output.device).view(output.shape)
    values = (index * index % 8191 * 31 + index) % 61 / 32 - 0.75
    return (torch.complex(values, 0.5 - values) if output.is_complex() else values).to(output.dtype)


def gradients(outputs, leaves, cotangent=None, create_graph=False):
    """The gradient of each leaf that requires one. An input with no effect on the outputs has a gradient of zero."""
    wanted = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}
    outputs = [output for output in outputs if output.requires_grad]
    if not wanted or not outputs:
        return {f"gradient of {name}": torch.zeros_like(leaf) for name, leaf in wanted.items()}
    cotangents = [(cotangent or patterned)(output) for output in outputs]
    found = torch.autograd.grad(
        outputs, list(wanted.values()), cotangents, create_graph=create_graph, materialize_grads=True
    )
    return {f"gradient of {name}": gradient for name, gradient in zip(wanted, found, strict=True)}
