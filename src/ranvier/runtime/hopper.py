"""A way round a fault in the assembler for Hopper cards."""

import os
import threading
from collections.abc import Sequence
from typing import Any

from ranvier.runtime import gpu

_SWITCH = "DISABLE_MMA_V3"
_compiling = threading.Lock()


class WarpLaunch(gpu.Launch):
    """A launch whose matrix products take Ampere's instructions, and not Hopper's own.

    ptxas 12.8 can lose the address of a Hopper product's operand when an earlier operand of another layout lay at the
    same place in shared memory. Triton stages every float32 operand there in turn, so kernels with many float32
    products come out wrong for some sizes. Triton takes this switch only from the environment.
    """

    def _through_triton(self, args: Sequence[Any], signature: tuple[Any, ...]) -> None:
        with _compiling:
            previous = os.environ.get(_SWITCH)
            os.environ[_SWITCH] = "1"
            try:
                super()._through_triton(args, signature)
            finally:
                if previous is None:
                    del os.environ[_SWITCH]
                else:
                    os.environ[_SWITCH] = previous
