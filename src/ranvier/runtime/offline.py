"""Compiles Triton kernels for a card that this machine does not have."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from ranvier.runtime import gpu
from ranvier.runtime.backends import settings

TARGETS = {
    "sm_80": gpu.Card("cuda", 80, 108, 166912),
    "sm_86": gpu.Card("cuda", 86, 82, 101376),
    "sm_89": gpu.Card("cuda", 89, 128, 101376),
    "sm_90": gpu.H100,
    "gfx942": gpu.Card("hip", 94, 304, 65536),
}


class _AbsentDriver:
    def __init__(self, target: str) -> None:
        self.target = target

    def get_current_device(self) -> str:
        # Triton keeps one kernel cache a device, so each target must look like a device of its own.
        return self.target

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        card = TARGETS[self.target]
        return GPUTarget("cuda", card.capability, 32) if card.vendor == "cuda" else GPUTarget("hip", self.target, 64)


@contextmanager
def compile_only(target: str) -> Iterator[list[Any]]:
    """Make Triton launches on CPU tensors compile for `target` and not run. Yields the list of compiled kernels."""
    if gpu.INTERPRETED:
        raise RuntimeError("compiling needs a process without TRITON_INTERPRET")
    driver = triton.runtime.driver
    previous = driver._active
    driver.set_active(_AbsentDriver(target))
    settings.compile_only, gpu.stand_in.card, gpu.stand_in.compiled = True, TARGETS[target], []
    try:
        yield gpu.stand_in.compiled
    finally:
        settings.compile_only, gpu.stand_in.card = False, gpu.H100
        driver.set_active(previous)


def disassemble(kernel: Any, option: str = "-sass") -> str:
    """Run `cuobjdump` on a kernel compiled for NVIDIA."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(kernel.asm["cubin"])
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, path], text=True)


def resources(kernel: Any) -> dict[str, int]:
    """Registers a thread, spills (bytes on NVIDIA, registers on AMD) and bytes of shared memory a program."""
    if "cubin" in kernel.asm:
        report, labels = disassemble(kernel, "-res-usage"), ("REG", "STACK")
    else:
        report, labels = kernel.asm["amdgcn"], ("vgpr_count", "vgpr_spill_count")
    registers, spills = (int(re.findall(rf"{label}:\s*(\d+)", report)[0]) for label in labels)
    return {"registers": registers, "spills": spills, "shared": kernel.metadata.shared}
