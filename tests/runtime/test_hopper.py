"""The guard against a fault in the assembler for Hopper cards."""

import os
import subprocess
import sys

import pytest

# ptxas 12.8 loses a descriptor in the gradient kernel for these sizes. Its disassembly is the independent witness.
SCRIPT = r"""
import re, torch, ranvier
from ranvier.runtime import hopper, offline

def faulty_builds():
    q, k, g, v = (torch.empty(4, 256, 2, n, dtype=torch.bfloat16, requires_grad=True) for n in (16, 16, 16, 64))
    with ranvier.backend("triton"), offline.compile_only("sm_90") as kernels:
        output = ranvier.scan.gated_linear_attention(q, k, v, g)[0]
        output.backward(torch.empty_like(output))
    halves = r"UIADD3 UR\d+, UP0, (UR\d+), 0x40, URZ[^@]{0,300}?UIADD3\.X UR\d+, \1, -0x7fffffe0"
    return bool(re.search(halves, offline.disassemble(kernels[-1])))

print(faulty_builds())
hopper.loses_a_descriptor = lambda kernel: False
print(faulty_builds())
"""


def test_a_miscompiled_kernel_is_built_again():
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    guarded, unguarded = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True).split()
    assert guarded == "False"
    if unguarded == "False":
        pytest.skip("this assembler does not have the fault")
