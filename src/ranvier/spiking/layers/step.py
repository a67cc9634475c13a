"""A layer around a step function."""

from typing import Any

from torch import Tensor

from ranvier.spiking.custom import FusedStep
from ranvier.spiking.layers.base import SequenceLayer
from ranvier.spiking.layers.constants import hold

_LAYER_OPTIONS = ("time_dim", "batch_size", "num_timesteps", "stateful", "record_states", "record_rate")


class StepLayer(SequenceLayer):
    """Runs a step function with one input, such as `izhikevich` or your own, and returns its first output.

    Keywords are the options of `SequenceLayer` and the step's parameters, which become attributes of the layer. Pass
    an `nn.Parameter` to train one. `state` is a dict. `recordings` holds the step's further outputs, as "1", "2"...
    """

    def __init__(self, step: Any, **keywords: Any) -> None:
        super().__init__(**{name: keywords.pop(name) for name in _LAYER_OPTIONS if name in keywords})
        self.step = step if isinstance(step, FusedStep) else FusedStep(step)
        self.given = tuple(keywords)
        for name, value in keywords.items():
            if name not in self.step.parameter_names or hasattr(self, name):
                raise TypeError(f"{name} must be one of {self.step.parameter_names}, and no attribute of the layer")
            if isinstance(value, Tensor):
                hold(self, name, value)
            else:
                setattr(self, name, value)

    def run(self, x: Tensor, lengths: Tensor | None) -> tuple[Tensor, Any, dict[str, Tensor]]:
        parameters = {name: getattr(self, name) for name in self.given}
        output, *others, state = self.step(
            x, state=self.state, lengths=lengths, time_dim=self.time_dim, return_state=self.stateful, **parameters
        )
        return output, state, {str(position): sequence for position, sequence in enumerate(others, 1)}
