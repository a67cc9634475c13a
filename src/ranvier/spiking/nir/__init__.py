"""Exchange of networks as graphs of the Neuromorphic Intermediate Representation (NIR).

NIR's neurons live in continuous time. Both directions take one forward Euler step of `dt`, as snntorch, norse and
spikingjelly do: decay = 1 - dt / tau. As in theirs, neurons start at `v_leak`.
"""

from ranvier.runtime.extras import require

require("nir", "nir")

from ranvier.spiking.nir.export import to_nir  # noqa: E402
from ranvier.spiking.nir.load import from_nir  # noqa: E402
from ranvier.spiking.nir.modules import Network  # noqa: E402

__all__ = ["Network", "from_nir", "to_nir"]
