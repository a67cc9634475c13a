import pytest
import torch

pytest.importorskip("triton")

from ranvier.runtime import repeats


def test_a_matcher_takes_only_arguments_that_compile_alike():
    x, y = torch.zeros(8), torch.zeros(4, 4)
    match = repeats.matcher(((x, (4, 1)), ((), (x, 2)), None, x))
    assert match(((y, (4, 1)), ((), (x, 2)), None, y)) == (
        (y.data_ptr(), (4, 1)),
        ((), (x.data_ptr(), 2)),
        None,
        y.data_ptr(),
    )
    for unlike in (
        ((x.double(), (4, 1)), ((), (x, 2)), None, x),
        ((x[1:], (4, 1)), ((), (x, 2)), None, x),
        ((x, (4, 2)), ((), (x, 2)), None, x),
        ((x, (4, 1)), ((x, 2), ()), None, x),
        ((x, (4, 1)), ((), (x, 2, 1)), None, x),
        ((x, (4, 1)), ((), (x, 2)), x, x),
        ((x, (4, 1)), ((), (x, 2)), None, None),
        (x, ((), (x, 2)), None, x),
    ):
        assert match(unlike) is None
