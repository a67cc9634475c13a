"""Element-wise maths of the gates."""

from ranvier.runtime.maths import xp


def softplus(x):  # type: ignore[no-untyped-def]
    small = xp.exp(-xp.abs(x))
    rounded = (1.0 + small) - 1.0
    return xp.where(x > 0.0, x, 0.0) + xp.where(rounded == 0.0, small, xp.log(1.0 + small) * small / rounded)
