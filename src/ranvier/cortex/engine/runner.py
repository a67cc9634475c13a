"""Keeps a network's traced and bound presentations for as long as its settings stay the same."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ranvier.cortex.engine.operations import Launch
from ranvier.cortex.engine.program import Binder, Segment, Workspace, capture, ordinary_tensors, segments
from ranvier.cortex.engine.timeline import CallHooks, Timeline
from ranvier.cortex.projections import BaseProjection, Projection
from ranvier.cortex.sheets import BaseSheet, InputSheet, Sheet
from ranvier.cortex.weights import hebbian
from ranvier.runtime import backends, checks

# Faults of timing show within a few presentations; this many are traced before the first is run.
_LOOK_AHEAD = 3
_REMEMBERED_STATES = 64
# A batch's workspace is kept for the next batch of its size, unless it has more bytes than this.
_LARGEST_KEPT = 1 << 28


class Presentation(NamedTuple):
    timeline: Timeline
    pieces: list[Segment | CallHooks]
    binder: Callable[[], Binder]
    workspace: Workspace
    #: Where each input sheet's images go.
    screens: dict[str, Tensor]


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
        # A user's CUDA graph holds only addresses, so what it has captured is kept for good.
        self._captured: dict[int, Presentation] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.sheets, self.projections)

    @property
    def like(self) -> Tensor:
        """A tensor of the network's device and dtype."""
        return next(iter(self.sheets.values())).history

    def refresh(self, period: float, state: str) -> None:
        """If a setting has changed, check them all and drop what was prepared."""
        if self._current(period) == self._revision:
            return
        check_settings(self.sheets, self.projections, period, state)
        _check_buffers(self.sheets, self.like)
        _check_buffers(self.projections, self.like)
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

    def _current(self, period: float) -> Hashable:
        return period, backends.settings.forced, *[part.revision() for part in self._parts]

    def learn(self, images: Mapping[str, Tensor], state: str, call: Callable[[CallHooks], None]) -> str:
        """Run a presentation on the network's own state, and return the state after it."""
        if self._graph_device and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("learning keeps a clock on the host, so cannot be captured; it replays its own graphs")
        presentation = self._learning.get(state) or self._prepare_learning(state)
        for name, screen in presentation.screens.items():
            screen.copy_(images[name])
        binder = presentation.binder
        for piece in presentation.pieces:
            if isinstance(piece, Segment):
                piece.run(binder, self._graph_device)
                continue
            self.point_at(piece.slots)
            revision = self._revision
            call(piece)
            self.refresh(self._period, presentation.timeline.after)
            if self._revision != revision:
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

    @ordinary_tensors()
    def _prepare_block(self, images: Mapping[str, Tensor], start: str, device: torch.device) -> Block | None:
        held = {name: self.like.new_empty(stack.shape) for name, stack in images.items()}
        stages: list[list[Launch]] = []
        state = start
        for shown in zip(*held.values(), strict=True):
            if state not in self._learning:
                return None
            timeline, pieces, _, _, screens = self._learning[state]
            stages.append([functools.partial(screens[name][0].copy_, x) for name, x in zip(held, shown, strict=True)])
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
        timeline, pieces, binder, workspace, screens = presentation = self._measuring[key]
        if self._graph_device and torch.cuda.is_current_stream_capturing():
            self._captured[id(presentation)] = presentation
        if sum(tensor.nbytes for tensors in workspace for tensor in tensors.values()) > _LARGEST_KEPT:
            self._measuring = {}
        for name, screen in screens.items():
            screen.copy_(images[name])
        for piece in pieces:
            assert isinstance(piece, Segment)
            piece.run(binder, self._graph_device)
        return workspace.histories[sheet][timeline.slots[sheet]].clone()

    @ordinary_tensors()
    def _prepare_learning(self, state: str) -> Presentation:
        timeline = Timeline(self.sheets, self.projections, self._period, state)
        for name, sheet in self.sheets.items():
            if (missing := timeline.depths[name] - len(sheet.history)) > 0:
                sheet.history = torch.cat([sheet.history, sheet.history.new_zeros(missing, 1, *sheet.shape)])
        self.refresh(self._period, state)
        if len(self._learning) >= _REMEMBERED_STATES:
            self._learning, self._blocks = {}, {}
        presentation = self._presentation(timeline, self._own_workspace())
        self._learning[state] = presentation
        return presentation

    def _own_workspace(self) -> Workspace:
        return Workspace(
            {name: sheet.history for name, sheet in self.sheets.items()},
            {name: sheet.recomputed_mask for name, sheet in self.sheets.items() if isinstance(sheet, Sheet)},
            {name: projection.response for name, projection in self.projections.items()},
        )

    @ordinary_tensors()
    def _prepare_measuring(self, batch: int, afferent_of: str | None) -> Presentation:
        timeline = Timeline(self.sheets, self.projections, self._period, learn=False, afferent_of=afferent_of)
        own = self._own_workspace()
        workspace = Workspace(
            {name: t.new_zeros(timeline.depths[name], batch, *t.shape[2:]) for name, t in own.histories.items()},
            {name: t.new_ones(batch, *t.shape[1:]) for name, t in own.masks.items()},
            {name: t.new_zeros(batch, *t.shape[1:]) for name, t in own.responses.items()},
        )
        return self._presentation(timeline, workspace, measuring=True, afferent_of=afferent_of)

    def _presentation(self, timeline: Timeline, workspace: Workspace, **options: Any) -> Presentation:
        screens = {name: workspace.histories[name][slot] for name, slot in timeline.shown.items()}
        pieces = segments(timeline.stages, self.sheets)
        return Presentation(timeline, pieces, self._binder(workspace, **options), workspace, screens)

    def _binder(self, workspace: Workspace, **options: Any) -> Callable[[], Binder]:
        return functools.partial(Binder, self.sheets, self.projections, workspace, self._backend, **options)


def _check_buffers(parts: Mapping[str, torch.nn.Module], like: Tensor) -> None:
    """Kernels take addresses, so a buffer that was replaced or moved on its own must not reach them."""
    for prefix, part in parts.items():
        for name, buffer in part.named_buffers(prefix):
            if buffer.is_floating_point():
                checks.tensor(name, buffer, dtypes={like.dtype} & {torch.float32, torch.float64}, device=like.device)
            if not buffer.is_contiguous() or buffer.requires_grad:
                raise ValueError(f"{name} must be contiguous and need no gradient; write into it with copy_")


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
    if longest > 100 * period:
        raise ValueError(f"a delay may be at most 100 periods, got {longest} with a period of {period}")
    for _ in range(_LOOK_AHEAD + int(longest / period)):
        state = Timeline(sheets, projections, period, state).after
