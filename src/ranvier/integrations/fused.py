"""The base of the classes that `accelerate` gives to a host's layers."""

from typing import Any

from torch import Tensor, nn


class Fused:
    """A subclass of one host layer that changes only how it computes, and so adds no attribute to an instance.

    It has the host class's name, which sharding and device maps go by. Its `forward` reads the layer's settings on
    each call, and leaves to the host's own code any call whose result it would change.
    """

    @staticmethod
    def obstacle(layer: Any) -> str | None:
        """Why `layer`, with its present settings, cannot be matched exactly; None if it can."""
        return None

    @classmethod
    def host(cls) -> type:
        """The class that this one stands in for."""
        return next(base for base in cls.__mro__ if not issubclass(base, Fused))

    def _get_name(self) -> str:
        return f"Fused{type(self).__name__}"


def is_plain(module: Any, kind: type[nn.Module]) -> bool:
    """Whether calling `module` does only what `kind` does with its weights, so that they may be used directly."""
    return (
        type(module) is kind
        and "forward" not in vars(module)
        and not any(
            (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
        )
    )


def owned(state: Tensor | None) -> Any:
    """`state` as a host may keep it: hosts detach their state in place, which a view refuses."""
    return state.clone() if state is not None and state._base is not None else state
