"""What a neuron takes and returns."""

from typing import NamedTuple

from torch import Tensor


class State(NamedTuple):
    """What a neuron carries between calls, without a time axis. Parts that it does not have are None."""

    #: The potential, after the reset.
    v: Tensor | None = None
    #: The synaptic current.
    i: Tensor | None = None
    #: The last step's spikes, for the delayed reset and for recurrent weights.
    spikes: Tensor | None = None
    #: The running mean of spikes that raises an adaptive threshold.
    adaptation: Tensor | None = None
    #: Steps of the refractory period still to go.
    refractory: Tensor | None = None

    def detach(self) -> "State":
        """Cut the graph here, as truncated backpropagation through time does."""
        return State(*(None if part is None else part.detach() for part in self))


class Output(NamedTuple):
    """`v` (after the reset), `h` (before it) and `i` are sequences, present when named in `record`."""

    spikes: Tensor
    state: State | None
    v: Tensor | None = None
    h: Tensor | None = None
    i: Tensor | None = None


class Design(NamedTuple):
    """The choices that shape a neuron's step. Each distinct design compiles once."""

    states: tuple[str, ...]
    parameters: tuple[str, ...]
    record: tuple[str, ...]
    max_spikes: int | None
    strict: bool = False
    reset: str = "subtract"
    detach_reset: bool = False
    floor_at: str = "pre"
    detach_threshold: bool = False
    #: What a spike reads where the potential is NaN; None for NaN itself.
    undefined: float | None = None
