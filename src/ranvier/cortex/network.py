"""A network of sheets and projections, and how images are shown to it."""

import functools
import json
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ranvier.cortex import memory
from ranvier.cortex.engine.program import joint_groups
from ranvier.cortex.engine.runner import Runner, check_settings
from ranvier.cortex.engine.timeline import TICKS, CallHooks, Event, Timeline
from ranvier.cortex.part import check_count, check_positive
from ranvier.cortex.patterns import UNCHANGING, Pattern, render
from ranvier.cortex.projections import BaseProjection, normalise
from ranvier.cortex.saving import describe, restore
from ranvier.cortex.sheets import BaseSheet, InputSheet
from ranvier.runtime import checks

Images = Tensor | np.ndarray | Mapping[str, Tensor | np.ndarray]

# Patterns are drawn this many at a time, from a generator seeded by their place in the stream. Changing it would
# change every stream.
_BLOCK = 32
# Room for a sheet's history, thresholds and tables, in numbers a unit.
_NUMBERS_A_UNIT = 32


Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _never_compiled(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keep `torch.compile` out of a method, without the seconds that importing it takes."""
    disabled = torch._disable_dynamo(method)

    @functools.wraps(method)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return (disabled if "torch._dynamo" in sys.modules else method)(*args, **kwargs)

    return call


class _Parts(nn.ModuleDict):
    """Sheets or projections by name. A network's wiring is fixed once it is built."""

    def __init__(self, parts: Mapping[str, nn.Module]) -> None:
        super().__init__()
        for name, part in parts.items():
            self.add_module(name, part)

    def _refuse(self, *arguments: Any) -> None:
        raise TypeError("a network's parts cannot be added, replaced or removed; build a new Network")

    __setitem__ = __delitem__ = clear = _refuse


class Network(nn.Module):
    """Sheets joined by projections. It learns by its own rules, so nothing here has a gradient.

    Args:
        sheets: The sheets by name; at least one is an `InputSheet`.
        projections: The projections by name.
        output: The sheet whose activity `present` returns; by default the last.
        period: The time from one image to the next.
        pattern: What `grow` shows by default.
        schedule: Functions of the network, each called after the iteration that is its key.
        seed: Seeds the initial weights; by default they come from PyTorch's generator.

    Attributes:
        iteration: How many learning presentations there have been.
        time: The simulation time; inside a hook, that of its event.
    """

    def __init__(
        self,
        sheets: Mapping[str, BaseSheet],
        projections: Mapping[str, BaseProjection],
        *,
        output: str | None = None,
        period: float = 1.0,
        pattern: Pattern | None = None,
        schedule: Mapping[int, Callable[["Network"], None]] | None = None,
        seed: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        _check_wiring(sheets, projections)
        check_positive("period", period)
        checks.one_of("dtype", dtype, (torch.float32, torch.float64))
        self.output = list(sheets)[-1] if output is None else output
        checks.one_of("output", self.output, list(sheets))
        self.period, self.pattern, self.schedule = period, pattern, dict(schedule or {})
        self._inputs = {name: sheet for name, sheet in sheets.items() if isinstance(sheet, InputSheet)}
        self.iteration, self._state, self._ticks = 0, "", 0
        self._drawn: tuple[Any, dict[str, Tensor]] = None, {}
        check_settings(sheets, projections, period, self._state)

        like = torch.empty(0, device=device, dtype=dtype)
        ends = {name: (sheets[p.source].grid, sheets[p.destination].grid) for name, p in projections.items()}
        numbers = sum(projection.estimate_weights(*ends[name]) for name, projection in projections.items())
        numbers += _NUMBERS_A_UNIT * sum(math.prod(sheet.shape) for sheet in sheets.values())
        memory.require(numbers * dtype.itemsize, like.device)

        generator = None if seed is None else torch.Generator(like.device).manual_seed(seed)
        for sheet in sheets.values():
            sheet.build(like.device, dtype, generator)
        for name, projection in projections.items():
            projection.build(*ends[name], like, generator)
        for group in joint_groups(projections):
            if len(group) > 1:
                normalise(list(group.values()))
        for projection in projections.values():
            projection.note_signs()
        self.sheets: Any = _Parts(sheets)
        self.projections: Any = _Parts(projections)
        self._runner = Runner(sheets, projections)
        self.register_load_state_dict_post_hook(_note_signs)

    @property
    def time(self) -> float:
        return (self.iteration * round(self.period * TICKS) + self._ticks) / TICKS

    @property
    def device(self) -> torch.device:
        return self._runner.like.device

    @property
    def dtype(self) -> torch.dtype:
        return self._runner.like.dtype

    @property
    def inputs(self) -> dict[str, InputSheet]:
        """The input sheets by name."""
        return dict(self._inputs)

    @_never_compiled
    def present(self, image: Images, learn: bool = True) -> Tensor:
        """Show an image for one period, and return the output sheet's settled activity.

        Args:
            image: (rows, cols), of the input sheet's shape, on any device. Several input sheets take one image for
                all, or a dictionary by name.
            learn: With False this is `respond`: it takes a batch too, and leaves the network unchanged.
        """
        if not learn:
            return self.respond(image)
        self._iterate(self._images(image, batched=False)[0])
        return self._runner.sheets[self.output].activity

    forward = present

    @_never_compiled
    def respond(self, images: Images, sheet: str | None = None, *, afferent: bool = False) -> Tensor:
        """The settled activity for each of `images`, (..., rows, cols), as if the network were at rest.

        Nothing learns, no hook is called, and the network is left as it was.

        Args:
            sheet: Whose activity to return; by default the output sheet's.
            afferent: Return the sheet's summed input instead, with no output function and no lateral input.
        """
        sheet = self.output if sheet is None else sheet
        checks.one_of("sheet", sheet, list(self._runner.sheets))
        shown, batch = self._images(images, batched=True)
        shape = (*batch, *self._runner.sheets[sheet].shape)
        if 0 in batch:
            return self._runner.like.new_zeros(shape)
        self._refresh()
        flat = {name: image.reshape(-1, *image.shape[-2:]) for name, image in shown.items()}
        return self._runner.measure(flat, math.prod(batch), sheet, afferent).view(shape)

    @_never_compiled
    def grow(self, iterations: int, pattern: Pattern | Mapping[str, Pattern] | None = None, *, seed: int = 0) -> None:
        """Learn from `iterations` images of a pattern, drawn on the network's device.

        An image depends only on the pattern, `seed` and `iteration`, so several calls give what one long call would.
        Several input sheets see the same draw of one pattern, or independent draws from a dictionary of them.
        """
        check_count("iterations", iterations)
        check_count("seed", seed)
        pattern = self.pattern if pattern is None else pattern
        if isinstance(pattern, Mapping):
            _check_names("pattern", pattern, self._inputs)
            streams = {name: (pattern[name], index) for index, name in enumerate(self._inputs)}
        else:
            streams = dict.fromkeys(self._inputs, (pattern, 0))  # type: ignore[arg-type]
        end = self.iteration + iterations
        while self.iteration < end:
            block, first = divmod(self.iteration, _BLOCK)
            drawn = self._draw(streams, seed, block)
            last = min(_BLOCK, end - block * _BLOCK)
            if last == _BLOCK:
                self.__dict__["_drawn"] = None, {}
            if last - first < _BLOCK or not self._iterate_block(drawn):
                for index in range(first, last):
                    self._iterate({name: images[index] for name, images in drawn.items()})

    def _draw(self, streams: Mapping[str, tuple[Pattern, int]], seed: int, block: int) -> dict[str, Tensor]:
        """A block of images for each input. Those of patterns that cannot change are kept, for short calls."""
        key = dict(streams), seed, block, self.device, self.dtype
        if self._drawn[0] == key:
            return self._drawn[1]
        drawn = {
            name: render(pattern, self._inputs[name], _BLOCK, (seed, index, block))
            for name, (pattern, index) in streams.items()
        }
        fixed = all(type(pattern) in UNCHANGING for pattern, _ in streams.values())
        self.__dict__["_drawn"] = (key, drawn) if fixed else (None, {})
        return drawn

    def events(self) -> list[Event]:
        """What each sheet will do in the next learning presentation, and when."""
        timeline = Timeline(self._runner.sheets, self._runner.projections, self.period, self._state)
        start = self.iteration * self.period
        return [event._replace(time=round(start + event.time, 9)) for event in timeline.events]

    def _refresh(self) -> None:
        self._runner.refresh(self.period, self._state)

    def _iterate(self, images: Mapping[str, Tensor]) -> None:
        self._refresh()
        state = self._runner.learn(images, self._state, self._call_hooks)
        self._advance(state, 1)

    def _iterate_block(self, images: Mapping[str, Tensor]) -> bool:
        if not self.schedule.keys().isdisjoint(range(self.iteration + 1, self.iteration + _BLOCK)):
            return False
        self._refresh()
        state = self._runner.learn_block(images, self._state)
        if state is not None:
            self._advance(state, _BLOCK)
        return state is not None

    def _advance(self, state: str, iterations: int) -> None:
        # Module.__setattr__ is slow beside a replay.
        self.__dict__.update(_state=state, _ticks=0, iteration=self.iteration + iterations)
        if self.iteration in self.schedule:
            self.schedule[self.iteration](self)

    def _call_hooks(self, call: CallHooks) -> None:
        sheet, self._ticks = self._runner.sheets[call.sheet], call.time
        for hook in getattr(sheet, f"{call.kind}_hooks"):
            hook(sheet)

    def _images(self, given: Images, batched: bool) -> tuple[dict[str, Tensor], tuple[int, ...]]:
        """The image of each input sheet, and their leading axes."""
        if isinstance(given, Mapping):
            _check_names("image", given, self._inputs)
        images, batch = {}, None
        for name, sheet in self._inputs.items():
            image = given[name] if isinstance(given, Mapping) else given
            image = torch.from_numpy(image.copy()) if isinstance(image, np.ndarray) else image
            checks.tensor("image", image)
            if batch is None:
                batch = tuple(image.shape[:-2]) if batched else ()
            if image.shape != (*batch, *sheet.shape):
                hint = "; a batch needs learn=False" if not batched and image.ndim > 2 else ""
                raise ValueError(f"image must have shape {(*batch, *sheet.shape)}, got {tuple(image.shape)}{hint}")
            if not batched and image.is_cpu and not math.isfinite(image.detach().sum(dtype=torch.float64)):
                raise ValueError("image must be finite to be learned from, got a NaN or an infinity")
            images[name] = image.detach() if image.requires_grad else image
        return images, batch or ()

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Any:
        moved = fn(self._runner.like.new_empty(0))
        if (moved.device, moved.dtype) != (self.device, self.dtype):
            checks.tensor("a network", moved, dtypes=(torch.float32, torch.float64))
            memory.require(sum(buffer.numel() for buffer in self.buffers()) * moved.element_size(), moved.device)
        return super()._apply(fn, recurse)

    def get_extra_state(self) -> Tensor:
        """The clock, the messages on their way and the parts' settings: JSON as bytes, so that safetensors takes it."""
        record = describe(self._runner, self.iteration, self._state)
        return torch.frombuffer(bytearray(json.dumps(record).encode()), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        self.iteration, self._state = restore(self._runner, bytes(state.tolist()))


def _note_signs(network: Any, keys: Any) -> None:
    for projection in network.projections.values():
        projection.note_signs()


def _check_names(argument: str, given: Mapping[str, Any], inputs: Mapping[str, InputSheet]) -> None:
    if given.keys() != inputs.keys():
        raise ValueError(f"{argument} must name the input sheets {list(inputs)}, got {list(given)}")


def _check_wiring(sheets: Mapping[str, BaseSheet], projections: Mapping[str, BaseProjection]) -> None:
    for argument, parts, kind in (("sheets", sheets, BaseSheet), ("projections", projections, BaseProjection)):
        if not isinstance(parts, Mapping) or not all(isinstance(part, kind) for part in parts.values()):
            raise TypeError(f"{argument} must be a dictionary of {argument} by name")
        if len(set(parts.values())) < len(parts) or any(list(part.buffers()) for part in parts.values()):
            raise ValueError(f"each of {argument} can have one name in one network; make a new one")
    if not any(isinstance(sheet, InputSheet) for sheet in sheets.values()):
        raise ValueError("sheets must include an InputSheet")
    for name, projection in projections.items():
        checks.one_of(f"the source of {name!r}", projection.source, list(sheets))
        receivers = [key for key, sheet in sheets.items() if not isinstance(sheet, InputSheet)]
        checks.one_of(f"the destination of {name!r}", projection.destination, receivers)
