import pytest
import torch


@pytest.fixture(params=["float32", "half", pytest.param("float64", marks=pytest.mark.slow)])
def dtype(request, backend):
    if request.param != "half":
        return getattr(torch, request.param)
    if backend.name != "reference" and backend.device == "cpu" and not request.config.getoption("--slow"):
        pytest.skip("needs --slow")
    return backend.half
