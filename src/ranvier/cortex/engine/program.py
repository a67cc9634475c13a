"""Binds a timeline's steps to tensors, and replays them: on a GPU, as CUDA graphs."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ranvier.cortex.engine import reference
from ranvier.cortex.engine.operations import FRESH, GATED, HELD, SILENT, Activation, Drive, Launch, Learning, Pupil
from ranvier.cortex.engine.timeline import Activate, CallHooks, Learn, RecomputeMask, Step
from ranvier.cortex.outputs import Called, Elementwise, Threshold
from ranvier.cortex.projections import BaseProjection, Projection
from ranvier.cortex.sheets import BaseSheet, Sheet
from ranvier.runtime import backends


class Workspace(NamedTuple):
    """The tensors that a presentation writes, by the name of their sheet or projection. Each has a batch axis."""

    histories: Mapping[str, Tensor]
    masks: Mapping[str, Tensor]
    responses: Mapping[str, Tensor]


class Binder:
    """Turns steps into launches. `measuring` leaves thresholds alone, and `afferent_of` is as for `Timeline`."""

    def __init__(
        self,
        sheets: Mapping[str, BaseSheet],
        projections: Mapping[str, BaseProjection],
        workspace: Workspace,
        backend: str,
        measuring: bool = False,
        afferent_of: str | None = None,
    ) -> None:
        self._sheets, self._projections, self._space = sheets, projections, workspace
        self._measuring, self._afferent_of = measuring, afferent_of
        self._kernels = reference if backend == "reference" else backends.kernels(__package__, backend)
        self._resting_masks: dict[str, Tensor] = {}

    def launches(self, step: Step) -> list[Launch]:
        """Launches that may run at the same time."""
        sheet = self._sheets[step.sheet]
        assert isinstance(sheet, Sheet)
        if isinstance(step, Activate):
            return [self._activation(step, sheet)]
        if isinstance(step, Learn):
            return [self._kernels.learning(learning) for learning in self._learning(step, sheet)]
        assert isinstance(step, RecomputeMask) and sheet.mask is not None
        mask, activity, target = sheet.mask, self._space.histories[step.sheet][step.slot], self._space.masks[step.sheet]
        return [lambda: target.copy_(mask.recomputed(sheet.grid, activity))]

    def _incoming(self, name: str) -> dict[str, BaseProjection]:
        return {key: projection for key, projection in self._projections.items() if projection.destination == name}

    def _mask(self, step: Activate | Learn, sheet: Sheet) -> Tensor | None:
        recomputed = self._space.masks[step.sheet]
        if sheet.mask is None or step.mask_recomputed:
            return None if sheet.mask is None else recomputed
        if step.sheet not in self._resting_masks:
            resting = sheet.mask.resting(sheet.grid, recomputed.device)
            self._resting_masks[step.sheet] = torch.empty_like(recomputed).copy_(resting)
        return self._resting_masks[step.sheet]

    def _activation(self, step: Activate, sheet: Sheet) -> Launch:
        # The kernel applies a leading threshold and an element-wise function after it; PyTorch does the rest.
        rest: list[tuple[int, Any]] = [] if step.sheet == self._afferent_of else list(enumerate(sheet.outputs))
        threshold = rest.pop(0)[1] if rest and isinstance(rest[0][1], Threshold) else None
        elementwise = rest.pop(0)[1] if rest and isinstance(rest[0][1], Elementwise) else None
        activity, record = self._space.histories[step.sheet][step.slot], not self._measuring
        drives = tuple(self._drives(step, may_gate=threshold is not None))
        launch = self._kernels.activation(
            Activation(drives, activity, self._mask(step, sheet), threshold, 0 in step.adapting, record, elementwise)
        )

        def launch_and_finish() -> None:
            launch()
            for index, function in rest:
                activity.copy_(reference.apply_output(function, activity, index in step.adapting, record))

        return launch_and_finish if rest else launch

    def _drives(self, step: Activate, may_gate: bool) -> Iterator[Drive]:
        incoming = self._incoming(step.sheet)
        priorities = sorted({projection.group.priority for projection in incoming.values()})
        for priority in priorities:
            names = [name for name, projection in incoming.items() if projection.group.priority == priority]
            group = incoming[names[0]].group
            gate = may_gate and priority == priorities[-1] and group.operator == "add"
            modes = {name: self._mode(step, name, gate) for name in names}
            names.sort(key=lambda name: modes[name] == GATED)
            for name in names:
                projection, fresh = incoming[name], step.fresh.get(name)
                source = self._space.histories[projection.source][fresh.slot if fresh else 0]
                kept, closes = bool(fresh and fresh.kept), group if name == names[-1] else None
                yield Drive(projection, modes[name], source, self._space.responses[name], kept, closes)

    def _mode(self, step: Activate, name: str, gate: bool) -> int:
        if name not in step.fresh:
            return HELD if name in step.held else SILENT
        projection = self._projections[name]
        inhibits = projection.strength < 0 and projection.never_negative
        inhibits = inhibits and self._sheets[projection.source].is_never_negative()
        return GATED if gate and inhibits and not step.fresh[name].kept else FRESH

    def _learning(self, step: Learn, sheet: Sheet) -> Iterator[Learning]:
        activity = self._space.histories[step.sheet][step.slot]
        for group in joint_groups(self._incoming(step.sheet)):
            pupils = tuple(
                Pupil(
                    projection,
                    self._space.histories[projection.source][step.inputs.get(name, 0)],
                    projection.rate / projection.connections if projection.plastic and name in step.inputs else 0.0,
                    not projection.plastic,
                )
                for name, projection in group.items()
            )
            if any(pupil.rate for pupil in pupils):
                yield Learning(pupils, activity, self._mask(step, sheet), pupils[0].projection.normalise)


def joint_groups(projections: Mapping[str, BaseProjection]) -> list[dict[str, Projection]]:
    """The projections that learn, in the groups that are normalised together."""
    groups: dict[Any, dict[str, Projection]] = {}
    for name, projection in projections.items():
        if isinstance(projection, Projection):
            key = name if projection.joint is None else (projection.destination, projection.joint)
            groups.setdefault(key, {})[name] = projection
    return list(groups.values())


class Segment:
    """Stages with no call to the user's Python among them, unless there is only that one."""

    def __init__(self, stages: Sequence[Sequence[Step]], capturable: bool) -> None:
        self._steps, self.capturable = stages, capturable
        self.forget()

    def forget(self) -> None:
        """Drop the launches, so that the next run reads the network's settings again."""
        self.stages: list[list[Launch]] | None = None
        self._graph: torch.cuda.CUDAGraph | None = None

    def run(self, binder: Callable[[], Binder], graph_device: torch.device | None) -> None:
        """The first run compiles, the second captures if there is a `graph_device`, and later ones replay."""
        if self._graph is not None and not torch.cuda.is_current_stream_capturing():
            self._graph.replay()
            return
        with ordinary_tensors():
            if self.stages is None:
                bound = binder()
                self.stages = [[launch for step in stage for launch in bound.launches(step)] for stage in self._steps]
            elif graph_device and self.capturable and any(self.stages) and not torch.cuda.is_current_stream_capturing():
                self._graph = capture(self.stages, graph_device)
                self._graph.replay()
                return
            for stage in self.stages:
                for launch in stage:
                    launch()


@contextmanager
def ordinary_tensors() -> Iterator[None]:
    """Record no gradient, and make no inference tensor, which a later call could not write to."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def segments(stages: Sequence[Sequence[Step]], sheets: Mapping[str, BaseSheet]) -> list[Segment | CallHooks]:
    """Cut a presentation wherever it must return to Python."""

    def calls_python(stage: Sequence[Step]) -> bool:
        outputs = [
            f for step in stage if isinstance(step, Activate) for f in getattr(sheets[step.sheet], "outputs", ())
        ]
        return isinstance(stage[0], CallHooks) or any(isinstance(function, Called) for function in outputs)

    pieces: list[Segment | CallHooks] = []
    for in_python, run in itertools.groupby(stages, calls_python):
        if in_python:
            pieces += [stage[0] if isinstance(stage[0], CallHooks) else Segment([stage], False) for stage in run]
        else:
            pieces.append(Segment(list(run), True))
    return pieces


@functools.cache
def _stream(device: torch.device, index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def capture(stages: Sequence[Sequence[Launch]], device: torch.device) -> torch.cuda.CUDAGraph:
    """Record the stages as a graph in which the launches of each are parallel branches."""
    graph, main = torch.cuda.CUDAGraph(), _stream(device, 0)
    with torch.cuda.device(device), torch.cuda.stream(main):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for stage in filter(None, stages):
                branches = [_stream(device, index) for index in range(1, len(stage))]
                for branch, launch in zip(branches, stage[1:], strict=True):
                    branch.wait_stream(main)
                    with torch.cuda.stream(branch):
                        launch()
                stage[0]()
                for branch in branches:
                    main.wait_stream(branch)
        finally:
            graph.capture_end()
    return graph
