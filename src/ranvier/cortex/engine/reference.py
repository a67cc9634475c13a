"""Responses and learning in plain PyTorch, on whole fields and with nothing skipped."""

import functools

import torch
from torch import Tensor

from ranvier.cortex.engine.operations import HELD, SILENT, Activation, Launch, Learning, finite
from ranvier.cortex.outputs import Homeostatic
from ranvier.cortex.projections import BaseProjection, Projection, SharedProjection


def _patches(projection: BaseProjection, source: Tensor) -> tuple[Tensor, Tensor]:
    """The source activity under each field, (rows, cols, side, side), and which of those cells are connected."""
    layout, grid = projection.layout, projection.layout.source
    offsets = torch.arange(-layout.reach, layout.reach + 1, device=source.device)
    rows, cols = (torch.as_tensor(axis, device=source.device)[:, :, None, None] for axis in layout.centres)
    rows, cols = rows + offsets[:, None], cols + offsets
    on_sheet = ((rows >= 0) & (rows < grid.rows) & (cols >= 0) & (cols < grid.cols)) | grid.periodic
    connected = on_sheet & torch.as_tensor(layout.mask, device=source.device)
    return torch.where(connected, source[rows % grid.rows, cols % grid.cols], 0), connected


def _respond(projection: BaseProjection, sources: Tensor) -> Tensor:
    assert isinstance(projection, Projection | SharedProjection)
    weights = projection.fields() if isinstance(projection, Projection) else projection.kernel
    sums = [(weights * _patches(projection, source)[0]).sum((2, 3)) for source in sources]
    return projection.strength * torch.stack(sums)


def _activate(step: Activation) -> None:
    activity = total = torch.zeros_like(step.activity)
    for drive in step.drives:
        if drive.mode not in (SILENT, HELD):
            response = _respond(drive.projection, drive.source)
            drive.response.copy_(response if step.mask is None else torch.where(step.mask != 0, response, 0))
        if drive.mode != SILENT:
            total = total + drive.response
        if group := drive.closes:
            if group.operator == "add":
                activity = activity + total
            elif group.operator == "divide":
                activity = activity / (group.constant + total.clamp(min=0))
            else:
                activity = activity * (total + group.constant).clamp(min=0)
            total = torch.zeros_like(total)
    if step.threshold is not None:
        activity = apply_output(step.threshold, activity, step.adapt, step.record)
    step.activity.copy_(activity if step.elementwise is None else step.elementwise(activity))


def apply_output(function: torch.nn.Module, activity: Tensor, adapt: bool, record: bool) -> Tensor:
    """Any output function, with what a homeostatic one does before and after."""
    if isinstance(function, Homeostatic) and adapt:
        function.adapt()
    activity = function(activity)
    if isinstance(function, Homeostatic) and record:
        function.last.copy_(activity[0])
    return activity


def _learn(step: Learning) -> None:
    post = finite(step.activity[0, :, :, None, None])
    active = (post != 0) & (True if step.mask is None else step.mask[0, :, :, None, None] != 0)
    fields = []
    for projection, source, rate, _ in step.pupils:
        weights, (pre, connected) = projection.fields(), _patches(projection, finite(source[0]))
        if rate:
            weights = torch.where(
                active & connected, projection.rule(weights, pre, post, post.new_tensor(rate)), weights
            )
        fields.append(weights)
    total = torch.stack([weights.abs().sum((2, 3), keepdim=True) for weights in fields]).sum(0)
    for pupil, weights in zip(step.pupils, fields, strict=True):
        if not pupil.frozen:
            scaled = torch.where(active & (total != 0), weights / total, weights) if step.normalise else weights
            pupil.projection.pack(scaled)


def activation(step: Activation) -> Launch:
    return functools.partial(_activate, step)


def learning(step: Learning) -> Launch:
    return functools.partial(_learn, step)
