"""Every Triton kernel compiles for sm_80, sm_90 and gfx942, and fits their shared memory. No GPU is needed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.contract.entry import FAMILIES

pytest.importorskip("triton")


@pytest.mark.parametrize("depth", ["quick", pytest.param("full", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", FAMILIES)
def test_kernels_compile_and_fit(family, depth):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.contract.kernels", family, "--check", depth]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_every_package_with_kernels_has_entries():
    from tests.contract.kernels import PACKAGE, defined_kernels

    owners = {path.relative_to(PACKAGE.resolve()).parts[0] for path, _ in defined_kernels(PACKAGE)}
    assert owners and owners <= set(FAMILIES)
