"""The gated RMS norm's arguments."""

from torch import Tensor

from ranvier.runtime import backends, checks
from ranvier.runtime.sharding import shardable
from ranvier.scan import sharding
from ranvier.scan.norm import ops, reference

LARGEST_GROUP = 2**16


@shardable(sharding.gated_rms_norm)
def gated_rms_norm(
    x: Tensor,
    z: Tensor,
    weight: Tensor,
    *,
    eps: float = 1e-5,
    group_size: int | None = None,
    norm_before_gate: bool = False,
) -> Tensor:
    """`rms_norm(x * silu(z)) * weight`, or with `norm_before_gate`, `rms_norm(x) * weight * silu(z)`.

    Args:
        x: (..., channels).
        z: Shaped as `x`.
        weight: (channels,).
        eps: Added to the mean square.
        group_size: Each run of this many channels, at most 65536, is normalised by itself. By default, all of them.
        norm_before_gate: Which of the two forms to take.

    Returns:
        The result, shaped and typed as `x`.
    """
    checks.tensor("x", x)
    if x.ndim == 0:
        raise ValueError("x must have an axis of channels, got a scalar")
    channels = x.shape[-1]
    checks.tensor("z", z, device=x.device, shape=x.shape)
    checks.tensor("weight", weight, device=x.device, shape=(channels,))
    size = channels if group_size is None else group_size
    if not 0 < size <= LARGEST_GROUP or channels % size:
        raise ValueError(f"group_size must divide the {channels} channels and be at most {LARGEST_GROUP}, got {size}")
    backend = backends.choose(x)
    if backend == "reference":
        return reference.gated_rms_norm(x, z, weight, eps, size, norm_before_gate)
    if x.ndim == 3:
        return ops.run(x, z, weight, float(eps), size, bool(norm_before_gate), backend)
    rows, gates = (own.reshape(1, -1, channels) for own in (x, z))
    return ops.run(rows, gates, weight, float(eps), size, bool(norm_before_gate), backend).view(x.shape)
