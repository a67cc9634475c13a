"""Repeats a pass as straight-line code, since on small grids planning its launches takes longer than running them.

A pass is replayed only if it did nothing but allocate empty tensors and give them, and its own, to `Launch`es.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import gpu, repeats

Pass = Callable[..., list[Tensor]]

_REMEMBERED_PASSES = 1024
_recording: ContextVar[list[Any] | None] = ContextVar("recording", default=None)
#: The code for each kind of call: True until it comes a second time, and False if it cannot be replayed.
_replays: dict[tuple[Any, ...], Any] = {}


class Launch(repeats.Launch):
    """A launch that `run` can record."""

    def __call__(self, *args: Any) -> None:
        super().__call__(*args)
        if (steps := _recording.get()) is not None:
            signature: list[Any] = []
            gpu._unwrap(args, signature)
            steps.append((self._grid, self._known.get(tuple(signature)), args))


class _Watcher(torch.overrides.TorchFunctionMode):
    """Notices work that a replay would leave out: any view, copy or write that PyTorch itself makes."""

    saw_other_work = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), function.__name__
        writes = name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        made = result if isinstance(result, tuple | list) else (result,)
        makes = any(isinstance(item, Tensor) and not (args and item is args[0]) for item in made)
        self.saw_other_work |= writes or "out" in (kwargs or ()) or (makes and "empty" not in name)
        return result


def run(function: Pass, tensors: Sequence[Tensor | None], *options: Any) -> list[Tensor]:
    """`function(tensors, *options)`, which must depend only on the options and on how the tensors are laid out."""
    layouts = [
        None if t is None else (t.shape, t.stride(), t.dtype, t.get_device(), t.data_ptr() & 15) for t in tensors
    ]
    replay = _replays.get(key := (function, options, *layouts))
    if replay is None:
        if len(_replays) >= _REMEMBERED_PASSES:
            _replays.clear()
        _replays[key] = True
    elif replay is True:
        results, _replays[key] = _record(function, tensors, options)
        return results
    elif replay and (results := replay(*tensors)) is not None:
        return results
    return function(tensors, *options)


def _record(function: Pass, tensors: Sequence[Tensor | None], options: Sequence[Any]) -> tuple[list[Tensor], Any]:
    # Tensors are told apart by identity, and the caller may have passed one twice.
    tensors = [None if tensor is None else tensor.detach() for tensor in tensors]
    steps: list[Any] = []
    token = _recording.set(steps)
    try:
        with _Watcher() as watcher:
            results = function(tensors, *options)
    finally:
        _recording.reset(token)
    direct = bool(steps) and not watcher.saw_other_work and all(known is not None for _, known, _ in steps)
    return results, direct and _write(tensors, steps, results)


def _write(tensors: Sequence[Tensor | None], steps: Sequence[Any], results: Sequence[Tensor]) -> Any:
    """Code that takes the tensors and gives the results, or None if their device is not the current one."""
    names = {id(tensor): f"t{number}" for number, tensor in enumerate(tensors) if tensor is not None}
    scope: dict[str, Any] = {"torch": torch}
    device = steps[0][1][0]
    lines = [
        f"if torch._C._cuda_getDevice() != {device}: return",
        f"stream = torch._C._cuda_getCurrentRawStream({device})",
        *(f"{name}_at = {name}.data_ptr()" for name in names.values()),
    ]

    def named(tensor: Tensor) -> str:
        if id(tensor) not in names:
            name = names[id(tensor)] = f"new{len(names)}"
            lines.append(
                f"{name} = t0.new_empty_strided({tuple(tensor.shape)}, {tensor.stride()}, dtype={tensor.dtype})"
            )
            lines.append(f"{name}_at = {name}.data_ptr()")
        return names[id(tensor)]

    def spelled(arg: Any) -> str:
        if type(arg) is tuple:
            return f"({''.join(f'{spelled(part)}, ' for part in arg)})"
        return f"{named(arg)}_at" if isinstance(arg, Tensor) else repr(arg)

    for number, (grid, (_, launcher, kernel, metadata, rest), args) in enumerate(steps):
        scope[f"step{number}"] = launcher, (kernel, metadata, None, None, None), rest
        lines.append(f"launcher, leading, rest = step{number}")
        lines.append(f"launcher(*{grid}, stream, *leading, *{spelled(args)}, *rest)")
    lines.append(f"return [{', '.join(map(named, results))}]")
    parameters = ", ".join(f"t{number}" for number in range(len(tensors)))
    exec("\n ".join([f"def replay({parameters}):", *lines]), scope)
    return scope["replay"]
