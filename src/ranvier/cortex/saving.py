"""The part of a network's state dict that is not a tensor."""

import json
from typing import Any

from ranvier.cortex.engine.runner import Runner
from ranvier.cortex.engine.timeline import decode
from ranvier.cortex.part import Part
from ranvier.cortex.projections import Projection

VERSION = 1


def _parts(runner: Runner) -> dict[str, Part]:
    parts: dict[str, Part] = {f"projections.{name}": part for name, part in runner.projections.items()}
    for name, sheet in runner.sheets.items():
        parts |= {path: part for path, part in sheet.named_modules(prefix=f"sheets.{name}") if isinstance(part, Part)}
    return parts


def _outline(runner: Runner) -> dict[str, Any]:
    """What two networks must have in common to share a state."""
    shapes = {name: [*sheet.shape, sheet.grid.periodic] for name, sheet in runner.sheets.items()}
    wiring = {
        name: [part.source, part.destination, part.placement_digest()] for name, part in runner.projections.items()
    }
    return {
        "parts": sorted(_parts(runner)),
        "sheets (rows, columns, periodic)": shapes,
        "projections (source, destination, placement)": wiring,
    }


def describe(runner: Runner, iteration: int, state: str) -> dict[str, Any]:
    """A record for JSON."""
    return {
        "version": VERSION,
        "outline": _outline(runner),
        "iteration": iteration,
        "timeline": state,
        "settings": {
            path: {name: _plain(getattr(part, name)) for name in part.saved} for path, part in _parts(runner).items()
        },
        "depths": {name: len(sheet.history) for name, sheet in runner.sheets.items()},
        "reaches": {name: projection.reach for name, projection in runner.projections.items()},
    }


def _plain(number: Any) -> Any:
    return number.item() if hasattr(number, "item") else number


def restore(runner: Runner, text: bytes) -> tuple[int, str]:
    """Apply a record's settings and size the buffers for its tensors. Return its iteration and timeline state."""
    parts = _parts(runner)
    try:
        record = json.loads(text)
        if record["version"] > VERSION:
            raise ValueError(f"it has format version {record['version']}, but this release reads up to {VERSION}")
        for key, own in _outline(runner).items():
            if record["outline"][key] != own:
                raise ValueError(f"its {key} are {record['outline'][key]}, but this network's are {own}")
        states = decode(record["timeline"], runner.sheets)[0]
        settings = {path: {name: record["settings"][path][name] for name in part.saved} for path, part in parts.items()}
        depths = {name: int(record["depths"][name]) for name in runner.sheets}
        reaches = {name: int(record["reaches"][name]) for name in runner.projections}
        iteration = int(record["iteration"])
    except (KeyError, TypeError) as error:
        raise ValueError(f"cannot load this state: its record is damaged or of another network ({error!r})") from error
    except ValueError as error:
        raise ValueError(f"cannot load this state: {error}") from error
    for path, values in settings.items():
        for name, value in values.items():
            setattr(parts[path], name, value)
    for name, sheet in runner.sheets.items():
        sheet.history = sheet.history.new_zeros(depths[name], 1, *sheet.shape)
    for name, projection in runner.projections.items():
        if isinstance(projection, Projection) and projection.reach != reaches[name]:
            projection.resize(reaches[name])
    runner.point_at({name: state.slot for name, state in states.items()})
    return iteration, record["timeline"]
