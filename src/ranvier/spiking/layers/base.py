"""What every spiking layer shares: the layout of its input, carried state and recordings."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ranvier.spiking.types import State


class SequenceLayer(nn.Module):
    """A layer that runs a whole sequence in one call. Subclasses implement `run`.

    Args:
        time_dim: The time axis. The default reads the input as (batch, time, ...).
        batch_size: Give this or `num_timesteps` when batch and time are folded into the first axis, as between 2-D
            convolutions. The fold is batch-major with `time_dim=1` and time-major with `time_dim=0`.
        num_timesteps: See `batch_size`.
        stateful: Start each call where the last one ended. The state stays in the autograd graph until
            `detach_states` or `reset_states`.
        record_states: Keep the states of every step of the last call in `recordings`, differentiably.
        record_rate: Keep the mean of the last output in `firing_rate`, differentiably.

    Attributes:
        state: The `State` that the next call starts from, or None for rest. It may be assigned.
    """

    def __init__(
        self,
        *,
        time_dim: int = 1,
        batch_size: int | None = None,
        num_timesteps: int | None = None,
        stateful: bool = False,
        record_states: bool = False,
        record_rate: bool = False,
    ) -> None:
        super().__init__()
        for name, size in (("batch_size", batch_size), ("num_timesteps", num_timesteps)):
            if size is not None and (not isinstance(size, int) or size < 1):
                raise ValueError(f"{name} must be a positive integer or None, got {size!r}")
            if size is not None and time_dim not in (0, 1):
                raise ValueError(f"time_dim must be 0 or 1 when {name} is given, got {time_dim}")
        self.time_dim = time_dim
        self.batch_size = batch_size
        self.num_timesteps = num_timesteps
        self.stateful = stateful
        self.record_states = record_states
        self.record_rate = record_rate
        self.state: Any = None
        self.recordings: dict[str, Tensor] = {}
        self.firing_rate: Tensor | None = None

    def run(self, x: Tensor, lengths: Tensor | None) -> tuple[Tensor, Any, dict[str, Tensor]]:
        """Return the output for an unfolded `x`, the final state if `stateful`, and the recordings if asked for."""
        raise NotImplementedError

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Run the sequence `x`, or only the first `lengths[b]` steps of each sample `b`."""
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor, got {type(x).__name__}")
        folded = self.batch_size is not None or self.num_timesteps is not None
        if folded:
            x = self._unfold(x)
        if self.state is not None:
            self._check_state_fits(self.state, x)
        output, state, recordings = self.run(x, lengths)
        if self.stateful:
            self.state = state
        if self.record_states:
            self.recordings = recordings
        if self.record_rate:
            self.firing_rate = _mean_rate(output, lengths, self.time_dim)
        return output.flatten(0, 1) if folded else output

    def reset_states(self) -> None:
        """Return to rest, and let go of the last call's recordings and graph."""
        self.state, self.recordings, self.firing_rate = None, {}, None

    def detach_states(self) -> None:
        """Keep the state's values but cut it from the graph, as truncated backpropagation through time needs."""
        self.__dict__.update(self._map_carried(Tensor.detach))

    def _unfold(self, x: Tensor) -> Tensor:
        rows = x.shape[0] if x.ndim else 0
        batch = self.batch_size or rows // (self.num_timesteps or 1)
        steps = self.num_timesteps or rows // batch
        if x.ndim == 0 or batch * steps != rows:
            raise ValueError(
                f"x has shape {tuple(x.shape)}, but its first axis must be batch x time "
                f"with batch_size={self.batch_size} and num_timesteps={self.num_timesteps}"
            )
        return x.unflatten(0, (batch, steps) if self.time_dim == 1 else (steps, batch))

    def _check_state_fits(self, state: State | dict[str, Any], x: Tensor) -> None:
        step = tuple(size for axis, size in enumerate(x.shape) if axis != self.time_dim % max(x.ndim, 1))
        for part in state.values() if isinstance(state, dict) else state:
            if isinstance(part, Tensor) and part.shape != step:
                raise ValueError(
                    f"one step of x has shape {step}, but the carried state has shape {tuple(part.shape)}: "
                    "call reset_states() before changing the batch size"
                )

    def _map_carried(self, fn: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        return {name: tree_map_only(Tensor, fn, getattr(self, name)) for name in ("state", "recordings", "firing_rate")}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # The state is not a buffer, since checkpoints and DDP must not copy it, but it follows `.to()` like one.
        self.__dict__.update(self._map_carried(fn))
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        # Tensors inside a graph cannot be deep-copied.
        return super().__getstate__() | self._map_carried(Tensor.detach)


def _mean_rate(output: Tensor, lengths: Tensor | None, time_dim: int) -> Tensor:
    rate = output.mean(dtype=torch.promote_types(output.dtype, torch.float32))
    if lengths is None:
        return rate
    steps = output.shape[time_dim]
    return rate * (steps * len(lengths) / lengths.clamp(0, steps).sum().clamp_min(1).to(rate))


def reset_states(model: nn.Module) -> None:
    """Return every spiking layer of `model` to rest."""
    for layer in model.modules():
        if isinstance(layer, SequenceLayer):
            layer.reset_states()


def detach_states(model: nn.Module) -> None:
    """Cut the carried state of every spiking layer of `model` from the autograd graph, keeping its values."""
    for layer in model.modules():
        if isinstance(layer, SequenceLayer):
            layer.detach_states()
