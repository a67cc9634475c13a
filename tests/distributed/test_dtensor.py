import pytest


@pytest.mark.parametrize(
    ("processes", "path"),
    [
        (2, "reference"),
        pytest.param(2, "kernels", marks=pytest.mark.slow),
        pytest.param(4, "reference", marks=pytest.mark.slow),
    ],
)
def test_sharded_operations_and_the_split_scan_match_one_process(torchrun, processes, path):
    printed = torchrun("tests.distributed.sharded_ops", path, processes=processes)
    assert printed.count("checked") == processes
