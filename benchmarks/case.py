"""What a family's file says about one benchmark."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

Inputs = dict[str, Any]
Pair = tuple[float | None, float | None]  # forward, forward + backward

DTYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}


@dataclass(frozen=True)
class Call:
    """An implementation that is ready to be timed.

    Attributes:
        run: Returns a tensor or a flat sequence of tensors. Every output that requires a gradient is given one.
        wrt: The tensors to differentiate by, if they are not the inputs that require a gradient. Only the gradients
            of the case's own inputs are compared with the reference.
        graph: False if `run` cannot be captured in a CUDA graph, which leaves the GPU time out.
        repeats: Report the mean wall time of this many calls in a row, for work that changes as it runs.
        units: How many iterations one of those calls makes. The time reported is that of one iteration.
    """

    run: Callable[[], Any]
    wrt: Sequence[torch.Tensor] | None = None
    graph: bool = True
    repeats: int | None = None
    units: int = 1


# Takes the inputs by name and does, untimed, whatever a user would do once: imports, layers, changes of layout.
# An ImportError lists a peer as absent.
Setup = Callable[..., Call | Callable[[], Any]]


@dataclass(frozen=True)
class Window:
    """Checks the full-size call on the last `size` entries of an axis along which the work is independent.

    Incoming gradients are zero outside the window, so the gradients of shared parameters are checked too.

    Attributes:
        inputs: That axis in each input that has it.
        outputs: That axis in every output, or in each.
    """

    size: int
    inputs: Mapping[str, int]
    outputs: int | Sequence[int] = 0


@dataclass(frozen=True)
class Recorded:
    """A peer's times in ms from an earlier run on `card`, used on that card when the peer itself cannot run."""

    eager: Pair = (None, None)
    gpu: Pair = (None, None)
    card: str = "H100"


@dataclass(frozen=True)
class Case:
    """One problem, with our interfaces to it and its peers.

    Attributes:
        name: Unique in the family, and shown in the figures.
        inputs: Makes the arguments by name, under a fixed seed. Those that require a gradient get one.
        ours: A set-up for each interface, such as "function", "layer" and "compiled". The first is the headline.
        reference: A plain function of the inputs, which it is given in float64. It may return fewer outputs than ours.
        check_on: A `Window`, or a function from the inputs to smaller ones, where the reference is too slow or large.
        check: In place of `reference`: a function of the inputs that returns our relative error.
        tolerance: The largest RMS error over the reference's RMS; by default it follows the narrowest input dtype.
        backward: False for work with no backward pass.
        target: Eager times to reach on an H100, in ms.
        target_ratio: The speed-up to reach over the best peer, or over each named peer.
        traffic: The bytes that must move; by default each input, output and gradient counts once a pass.
        flops: The matrix-product operations that must be done, in the first input's dtype.
        bound: An easier problem, such as attention with no bias, whose time is the ceiling in place of those two.
        grown: Makes the case with this many times the work, for `python -m benchmarks scaling`.
        startup: Whether `python -m benchmarks startup` times this case's first call.
        headline: The case's short label in the README's chart, if it belongs there.
    """

    name: str
    inputs: Callable[[], Inputs]
    ours: Mapping[str, Setup]
    peers: Mapping[str, Setup] = field(default_factory=dict)
    recorded: Mapping[str, Recorded] = field(default_factory=dict)
    reference: Callable[..., Any] | None = None
    check_on: Window | Callable[[Inputs], Inputs] | None = None
    check: Callable[..., float] | None = None
    tolerance: float | None = None
    backward: bool = True
    target: Pair | None = None
    target_ratio: float | Mapping[str, float] | None = None
    traffic: Pair | None = None
    flops: Pair | None = None
    bound: Setup | None = None
    grown: Callable[[int], "Case"] | None = None
    startup: bool = False
    headline: str | None = None

    def __post_init__(self) -> None:
        if (self.reference is None) == (self.check is None):
            raise ValueError(f"case {self.name!r} needs exactly one of reference and check")


def direct(function: Callable[..., Any]) -> Setup:
    """The set-up of a plain function of the inputs."""
    return lambda **inputs: functools.partial(function, **inputs)


_serial = itertools.count()


def compiled(function: Callable[..., Any], **options: Any) -> Setup:
    """The set-up of `torch.compile(function)`, for static shapes and by default as one graph."""

    def entry(**inputs: Any) -> Any:
        return function(**inputs)

    # Dynamo keeps its guards on the code object. A copy spares each case the others' guards and recompile limit.
    entry.__code__ = entry.__code__.replace(co_name=f"entry_{next(_serial)}")
    build = functools.cache(lambda: torch.compile(entry, **{"fullgraph": True, "dynamic": False, **options}))
    return lambda **inputs: functools.partial(build(), **inputs)


def draw_size(rng: random.Random, low: int, high: int) -> int:
    """A log-uniform size from `low` to `high`: as it fell, or moved down to a power of two, an odd or a prime one."""
    size = round(math.exp(rng.uniform(math.log(low), math.log(high))))
    fits = rng.choice([lambda n: True, lambda n: n.bit_count() == 1, lambda n: n % 2 == 1, _is_prime])
    return next((n for n in range(size, low - 1, -1) if fits(n)), size)


def _is_prime(n: int) -> bool:
    return n > 1 and all(n % d for d in range(2, math.isqrt(n) + 1))
