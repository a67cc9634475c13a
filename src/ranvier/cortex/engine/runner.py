"""Keeps a network's traced and bound presentations for as long as its settings stay the same."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ranvier.cortex.engine.operations import Launch
from ranvier.cortex.engine.program import Binder, Segment, Workspace, capture, segments
from ranvier.cortex.engine.timeline import CallHooks, Timeline
from ranvier.cortex.projections import BaseProjection, Projection
from ranvier.cortex.sheets import BaseSheet, InputSheet, Sheet
from ranvier.cortex.weights import hebbian
from ranvier.runtime import backends

# Faults of timing show within a few presentations; this many are traced before the first is run.
_LOOK_AHEAD = 3
_REMEMBERED_STATES = 64


class Presentation(NamedTuple):
    timeline: Timeline
    pieces: list[Segment | CallHooks]
    binder: Callable[[], Binder]
    workspace: Workspace


class Block(NamedTuple):
    """Several presentations in one CUDA graph, which reads `images` and ends as `last` does."""

    graph: torch.cuda.CUDAGraph
    images: dict[str, Tensor]
    last: Timeline
    # The graph holds only addresses.
    stages: list[list[Launch]]


class Runner:
    """Runs the presentations of one network."""

    def __init__(self, sheets: Mapping[str, BaseSheet], projections: Mapping[str, BaseProjection]) -> None:
        self.sheets, self.projections = dict(sheets), dict(projections)
        self._parts = [*sheets.values(), *projections.values()]
        self._revision: Hashable = None
        self._learning: dict[str, Presentation] = {}
        self._measuring: dict[Hashable, Presentation] = {}
        self._blocks: dict[str, Block] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.sheets, self.projections)

    @property
    def like(self) -> Tensor:
        """A tensor of the network's device and dtype."""
        return self._parts[0].history  # type: ignore[return-value]

    def refresh(self, period: float, state: str) -> bool:
        """If a setting has changed, check them all, drop what was prepared and return True."""
        if self._current(period) == self._revision:
            return False
        check_settings(self.sheets, self.projections, period, state)
        if self.like.dtype not in (torch.float32, torch.float64):
            raise TypeError(f"a network must be float32 or float64, or learning is lost; got {self.like.dtype}")
        for projection in self.projections.values():
            if isinstance(projection, Projection) and projection.rate and projection.never_negative:
                ends = self.sheets[projection.source], self.sheets[projection.destination]
                if (
                    projection.rule is not hebbian
                    or projection.rate < 0
                    or not all(e.is_never_negative() for e in ends)
                ):
                    projection.never_negative = False
        self._learning, self._measuring, self._blocks, self._revision = {}, {}, {}, self._current(period)
        self._period, self._backend = period, backends.choose(self.like)
        self._graph_device = self.like.device if self.like.is_cuda and self._backend == "triton" else None
        return True

    def _current(self, period: float) -> Hashable:
        return period, backends.settings.forced, *[part.revision() for part in self._parts]

    def learn(self, images: Mapping[str, Tensor], state: str, call: Callable[[CallHooks], None]) -> str:
        """Run a presentation on the network's own state, and return the state after it."""
        presentation = self._learning.get(state) or self._prepare_learning(state)
        for name, slot in presentation.timeline.shown.items():
            presentation.workspace.histories[name][slot].copy_(images[name], non_blocking=images[name].is_cuda)
        binder = presentation.binder
        for piece in presentation.pieces:
            if isinstance(piece, Segment):
                piece.run(binder, self._graph_device)
                continue
            self.point_at(piece.slots)
            call(piece)
            if self.refresh(self._period, presentation.timeline.after):
                binder = self._binder(self._own_workspace())
                for later in presentation.pieces:
                    if isinstance(later, Segment):
                        later.forget()
        self.point_at(presentation.timeline.slots)
        return presentation.timeline.after

    def learn_block(self, images: Mapping[str, Tensor], state: str) -> str | None:
        """Run one presentation for each of `images` in a single replay, or return None if that cannot be done yet."""
        if not self._graph_device or torch.cuda.is_current_stream_capturing():
            return None
        block = self._blocks.get(state) or self._prepare_block(images, state, self._graph_device)
        if block is None:
            return None
        for name, held in block.images.items():
            held.copy_(images[name])
        block.graph.replay()
        self.point_at(block.last.slots)
        return block.last.after

    def _prepare_block(self, images: Mapping[str, Tensor], start: str, device: torch.device) -> Block | None:
        held = {name: self.like.new_empty(stack.shape) for name, stack in images.items()}
        stages: list[list[Launch]] = []
        state = start
        for shown in zip(*held.values(), strict=True):
            if state not in self._learning:
                return None
            timeline, pieces, _, workspace = self._learning[state]
            slots = [workspace.histories[name][timeline.shown[name], 0] for name in held]
            stages.append([functools.partial(slot.copy_, image) for slot, image in zip(slots, shown, strict=True)])
            for piece in pieces:
                if not (isinstance(piece, Segment) and piece.capturable and piece.stages):
                    return None
                stages += piece.stages
            state = timeline.after
        self._blocks[start] = Block(capture(stages, device), held, timeline, stages)
        return self._blocks[start]

    def point_at(self, slots: Mapping[str, int]) -> None:
        for name, slot in slots.items():
            # Past `__setattr__`, as this is no change of settings.
            self.sheets[name].__dict__["slot"] = slot

    def measure(self, images: Mapping[str, Tensor], batch: int, sheet: str, afferent: bool) -> Tensor:
        """The activity of `sheet` for each of a batch of images shown to a resting copy of the network's state."""
        key = batch, sheet if afferent else None
        if key not in self._measuring:
            self._measuring = {}
            self._measuring[key] = self._prepare_measuring(*key)
        timeline, pieces, binder, workspace = self._measuring[key]
        for name, slot in timeline.shown.items():
            workspace.histories[name][slot].copy_(images[name])
        for piece in pieces:
            assert isinstance(piece, Segment)
            piece.run(binder, self._graph_device)
        return workspace.histories[sheet][timeline.slots[sheet]].clone()

    def _prepare_learning(self, state: str) -> Presentation:
        timeline = Timeline(self.sheets, self.projections, self._period, state)
        for name, sheet in self.sheets.items():
            if (missing := timeline.depths[name] - len(sheet.history)) > 0:
                sheet.history = torch.cat([sheet.history, sheet.history.new_zeros(missing, 1, *sheet.shape)])
        self.refresh(self._period, state)
        if len(self._learning) >= _REMEMBERED_STATES:
            self._learning, self._blocks = {}, {}
        workspace = self._own_workspace()
        presentation = Presentation(
            timeline, segments(timeline.stages, self.sheets), self._binder(workspace), workspace
        )
        self._learning[state] = presentation
        return presentation

    def _own_workspace(self) -> Workspace:
        return Workspace(
            {name: sheet.history for name, sheet in self.sheets.items()},
            {name: sheet.recomputed_mask for name, sheet in self.sheets.items() if isinstance(sheet, Sheet)},
            {name: projection.response for name, projection in self.projections.items()},
        )

    def _prepare_measuring(self, batch: int, afferent_of: str | None) -> Presentation:
        timeline = Timeline(self.sheets, self.projections, self._period, learn=False, afferent_of=afferent_of)
        own = self._own_workspace()
        workspace = Workspace(
            {name: t.new_zeros(timeline.depths[name], batch, *t.shape[2:]) for name, t in own.histories.items()},
            {name: t.new_ones(batch, *t.shape[1:]) for name, t in own.masks.items()},
            {name: t.new_zeros(batch, *t.shape[1:]) for name, t in own.responses.items()},
        )
        binder = self._binder(workspace, measuring=True, afferent_of=afferent_of)
        return Presentation(timeline, segments(timeline.stages, self.sheets), binder, workspace)

    def _binder(self, workspace: Workspace, **options: Any) -> Callable[[], Binder]:
        return functools.partial(Binder, self.sheets, self.projections, workspace, self._backend, **options)


def check_settings(
    sheets: Mapping[str, BaseSheet], projections: Mapping[str, BaseProjection], period: float, state: str
) -> None:
    """Raise for a setting that cannot be used, or for timing that goes wrong from `state` on."""
    for name, part in (*sheets.items(), *projections.items()):
        try:
            part.check()
            if isinstance(part, InputSheet) and part.phase > period:
                raise ValueError(f"phase must be within the network's period of {period}, got {part.phase}")
        except (TypeError, ValueError) as error:
            raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{name}: {error}") from None
    longest = max((projection.delay for projection in projections.values()), default=0)
    if longest > 1000 * period:
        raise ValueError(f"a delay may be at most 1000 periods, got {longest} with a period of {period}")
    for _ in range(_LOOK_AHEAD + int(longest / period)):
        state = Timeline(sheets, projections, period, state).after
