"""One set of tests for every back end: see the `backend` fixture."""

import functools
import os
import sys
from dataclasses import dataclass

import pytest
import torch
from torch.utils._device import _device_constructors

import ranvier

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

pytest.register_assert_rewrite("tests.support", "tests.contract.entry")


@dataclass(frozen=True)
class Backend:
    name: str
    device: str
    interpreted: bool = False

    @property
    def half(self):
        """The 16-bit type to test with. Triton's interpreter is wrong in bfloat16."""
        return torch.float16 if self.interpreted else torch.bfloat16


BACKENDS = {
    "reference": Backend("reference", "cpu"),
    "numba": Backend("numba", "cpu"),
    "interpreter": Backend("triton", "cpu", interpreted=True),
    "cuda": Backend("triton", "cuda"),
}


@pytest.fixture
def backend(request):
    """Runs the test once inside each back end. `@pytest.mark.backends("numba", "cuda")` narrows the choice."""
    chosen = BACKENDS[request.param]
    if chosen.name == "triton":
        pytest.importorskip("triton")
    with ranvier.backend(chosen.name):
        yield chosen


@pytest.fixture(autouse=True)
def seeded_and_single_threaded():
    torch.manual_seed(0)
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_configure(config):
    config.addinivalue_line("markers", f"backends(*names): run on these only, out of {', '.join(BACKENDS)}")
    _device_constructors()  # `with torch.device(...)` caches the functions it applies to, and needs the real ones
    for name in ("empty", "empty_like", "empty_strided"):
        setattr(torch, name, _poisoning(getattr(torch, name)))
    for name in ("new_empty", "new_empty_strided"):
        setattr(torch.Tensor, name, _poisoning(getattr(torch.Tensor, name)))


def pytest_generate_tests(metafunc):
    if "backend" not in metafunc.fixturenames:
        return
    marker = metafunc.definition.get_closest_marker("backends")
    names = [name for name in (marker.args if marker else BACKENDS) if not (HAS_GPU and BACKENDS[name].interpreted)]
    cases = [pytest.param(name, marks=[pytest.mark.gpu] if name == "cuda" else []) for name in names]
    metafunc.parametrize("backend", cases, indirect=True)


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))


def _poisoning(allocate):
    """Fills the package's fresh buffers with NaN, so that an element which no kernel writes cannot pass by luck."""

    def allocate_poisoned(*args, **kwargs):
        buffer = allocate(*args, **kwargs)
        if torch.compiler.is_compiling() or type(buffer) is not torch.Tensor:
            return buffer
        if sys._getframe(1).f_globals.get("__name__", "").startswith("ranvier"):
            inexact = buffer.is_floating_point() or buffer.is_complex()
            with torch._C.DisableTorchFunction():  # the fill is the tests' doing, not the package's
                buffer.detach().fill_(float("nan") if inexact else 113)
        return buffer

    return functools.update_wrapper(allocate_poisoned, allocate, assigned=("__name__", "__doc__"))
