"""Where results go, and how they are stored so that a crash loses nothing and later releases can read them."""

import itertools
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ranvier.errors import InputError


def output_folder(chosen: Path | None, job: str) -> Path:
    """Create the folder for a job's results and prove it writable: `chosen`, or else a new `runs/<job>-<n>`."""
    try:
        folder = chosen or _new_folder(job)
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write to {chosen or 'runs'}: {error.strerror}; choose another with --out") from error
    return folder


def _new_folder(job: str) -> Path:
    Path("runs").mkdir(exist_ok=True)
    numbers = itertools.count(1)
    while True:
        folder = Path("runs") / f"{job}-{next(numbers)}"
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix. What is written there replaces `path` whole, or not at all."""
    partial = path.with_name(f".{path.stem}.{os.getpid()}.partial{path.suffix}")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save_tensors(
    path: Path, tensors: Mapping[str, Tensor], *, kind: str, version: int, settings: Mapping[str, Any]
) -> None:
    """Write a safetensors file that names its `kind` and format `version`, with `settings` as JSON."""
    metadata = {"kind": kind, "version": str(version), "settings": json.dumps(dict(settings))}
    with atomic_path(path) as partial:
        partial.write_bytes(save({name: t.detach().cpu().contiguous() for name, t in tensors.items()}, metadata))


def load_tensors(path: Path, *, kind: str, version: int) -> tuple[dict[str, Tensor], dict[str, Any], int]:
    """Read what `save_tensors` wrote, in format `version` or earlier: tensors, settings and the file's version."""
    try:
        with safe_open(path, framework="pt") as stored:
            metadata = stored.metadata() or {}
            tensors = {name: stored.get_tensor(name) for name in stored.keys()}
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path} as a safetensors file: {error}") from error
    if metadata.get("kind") != kind:
        raise InputError(f"{path} holds {metadata.get('kind', 'something else')}, not {kind}")
    try:
        found, settings = int(metadata["version"]), json.loads(metadata["settings"])
    except (KeyError, ValueError) as error:
        raise InputError(f"{path} has a damaged header: {error}") from error
    if found > version:
        raise InputError(f"{path} has format version {found}, but this release reads up to {version}: upgrade ranvier")
    return tensors, settings, found
