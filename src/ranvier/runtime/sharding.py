"""How an operation says along which axes its work is independent, so that it can take DTensors."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

TIME = "t"


class Carry(NamedTuple):
    """What lets a linear recurrence be split along `TIME`: its final state is `decay * initial + (one from zero)`."""

    #: The argument that takes the initial state.
    initial: str
    #: The arguments that make the second result the final state.
    with_final: Mapping[str, Any]
    #: From one rank's arguments, the product of its gates over time. It broadcasts against the state.
    decay: Callable[[Any], Tensor]
    reverse: bool = False


class Rule(NamedTuple):
    """Names the axes of arguments and results with a letter each, aligned at the right as in broadcasting.

    Work is independent along each letter, and "." marks an axis that must be whole. An argument that is not named is
    replicated. One that is shorter along a letter than the others holds groups, each shared by a run of neighbours.
    """

    arguments: Mapping[str, str]
    results: Sequence[str]
    carry: Carry | None = None
    #: The argument that is updated in place.
    mutated: str | None = None


def shardable(rule: Callable[[Any], Rule]) -> Callable[[Function], Function]:
    """Let a function take DTensors when its first argument is one. `rule` gets all the arguments as attributes."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        first = next(iter(signature.parameters))

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            kind = type(args[0] if args else kwargs.get(first))
            if kind is Tensor or kind.__name__ != "DTensor":
                return function(*args, **kwargs)
            from ranvier.runtime.dtensor import run_on_shards

            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return run_on_shards(function, bound.arguments, rule(SimpleNamespace(**bound.arguments)))

        return call  # type: ignore[return-value]

    return decorate


def rewrite_(parameter: Any, function: Callable[[Tensor], Tensor]) -> None:
    """Set `parameter` to `function` of its whole value, even if FSDP2 has sharded it. Call it with no gradient."""
    if type(parameter).__name__ != "DTensor":
        parameter.copy_(function(parameter))
        return
    from torch.distributed.tensor import distribute_tensor

    whole = function(parameter.full_tensor())
    parameter.copy_(distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None))


def letters(count: int) -> str:
    """A letter for each of `count` independent axes."""
    return "".join(chr(ord("A") + axis) for axis in range(count))


def insert(axes: str, position: int, letter: str) -> str:
    """`axes` with `letter` put where a tensor of one more axis has its axis `position`, which may be negative."""
    position %= len(axes) + 1
    return axes[:position] + letter + axes[position:]
