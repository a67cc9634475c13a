"""Finds, and works round, a fault in the assembler for Hopper cards.

A Hopper product names each operand by a 64-bit descriptor. When two products use one place in shared memory in
different ways, ptxas 12.8 can lose the value from which the later descriptors are counted, and the product reads the
wrong memory. Which sizes it strikes is erratic, so each kernel's machine code is checked before its first launch.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

_SWITCH = "DISABLE_MMA_V3"
_compiling = threading.Lock()

# Instructions on uniform registers: the low 12 bits of their 128.
_ADD_CONSTANT, _MOVES = 0x890, (0x882, 0xC82)
_NO_PREDICATE, _ZERO_REGISTER = 7, 63
_LOOK_BACK = 256


def loses_a_descriptor(kernel: Any) -> bool:
    """Whether a compiled kernel adds a constant to a 64-bit value whose two halves it takes from one register."""
    if kernel.metadata.target.arch != 90:
        return False
    code = _machine_code(kernel.asm["cubin"])
    low, high = code[:, 0], code[:, 1]
    operation, target, source = low & 0xFFF, low >> 16 & 63, low >> 24 & 63
    is_add = operation == _ADD_CONSTANT
    takes_carry, carry_in, carry_out = high >> 10 & 1 == 1, high >> 23 & 7, high >> 17 & 7
    # The upper half of a descriptor holds a swizzle in its top two bits, and a stride in its low fourteen.
    adds_descriptor = is_add & takes_carry & (low >> 62 != 0) & (low >> 32 & 0x3FFFC000 == 0)
    for upper in np.flatnonzero(adds_descriptor & (source != _ZERO_REGISTER) & (carry_in != _NO_PREDICATE)):
        for earlier in range(upper - 1, max(upper - _LOOK_BACK, -1), -1):
            if (is_add[earlier] or operation[earlier] in _MOVES) and target[earlier] == source[upper]:
                break
            if is_add[earlier] and carry_out[earlier] == carry_in[upper]:
                if source[earlier] == source[upper]:
                    return True
                break
    return False


def _machine_code(cubin: bytes) -> np.ndarray:
    """The instructions in an ELF file's executable sections, as pairs of 64-bit words."""
    table, count = int.from_bytes(cubin[0x28:0x30], "little"), int.from_bytes(cubin[0x3C:0x3E], "little")
    sections = np.frombuffer(cubin, "<u8", 8 * count, table).reshape(count, 8).tolist()
    text = b"".join(cubin[start : start + size] for _, flags, _, start, size, *_ in sections if flags & 4)
    return np.frombuffer(text, "<u8").reshape(-1, 2)


@contextmanager
def ampere_products() -> Iterator[None]:
    """Compile matrix products to Ampere's instructions. Triton takes this switch only from the environment."""
    with _compiling:
        previous = os.environ.get(_SWITCH)
        os.environ[_SWITCH] = "1"
        try:
            yield
        finally:
            if previous is None:
                del os.environ[_SWITCH]
            else:
                os.environ[_SWITCH] = previous
