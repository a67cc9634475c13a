"""A launch for kernels with many tensor arguments, which mostly come just as they did the last time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ranvier.runtime import gpu

Matcher = Callable[[Sequence[Any]], tuple[Any, ...] | None]


def matcher(args: Sequence[Any]) -> Matcher:
    """Straight-line code that swaps tensors for addresses in arguments like `args`, and gives None for any others.

    Arguments are alike if Triton would compile the same kernel for them. They are tensors, ints, None and tuples.
    """
    lines: list[str] = []
    scope: dict[str, Any] = {}

    def visit(arg: Any, name: str) -> str:
        if isinstance(arg, Tensor):
            scope[f"{name}_dtype"] = arg.dtype
            same = f"{name}.dtype is {name}_dtype and {name}.get_device() == {arg.get_device()}"
            lines.append(f"if not ({same} and ({name} := {name}.data_ptr()) & 15 == {arg.data_ptr() & 15}): return")
        elif type(arg) is tuple and arg and type(arg[0]) is not int:
            names = [f"{name}_{number}" for number in range(len(arg))]
            lines.extend([f"if type({name}) is not tuple: return", f"{', '.join(names)}, = {name}"])
            return f"({', '.join(map(visit, arg, names))},)"
        else:
            scope[f"{name}_type"] = type(arg)
            lines.append(f"if type({name}) is not {name}_type or {name} != {arg!r}: return")
        return name

    lines.append(f"return {visit(tuple(args), 'a')}")
    body = "".join(f"\n  {line}" for line in lines)
    exec(f"def match(a):\n try:{body}\n except (AttributeError, ValueError): return", scope)
    return scope["match"]


class Launch(gpu.Launch):
    """`gpu.Launch` at a third of the host's cost when a call repeats. The first argument must not be an int."""

    _last: tuple[Matcher, tuple[Any, ...]] | None = None

    def __init__(self, kernel: Any, grid: Sequence[int], **fixed: Any) -> None:
        super().__init__(kernel, grid, **fixed)
        self._matchers: dict[tuple[Any, ...], Matcher] = {}

    def __call__(self, *args: Any) -> None:
        if (last := self._last) is not None and (values := last[0](args)) is not None:
            device, run, function, metadata, rest = last[1]
            if device == torch._C._cuda_getDevice():
                stream = torch._C._cuda_getCurrentRawStream(device)
                run(*self._grid, stream, function, metadata, None, None, None, *values, *rest)
                return
        parts: list[Any] = []
        gpu._unwrap(args, parts)
        # Code is written only for arguments that have come before, so one-off shapes do not pay for it.
        if (known := self._known.get(signature := tuple(parts))) is not None:
            if signature not in self._matchers:
                if len(self._matchers) > len(self._known):
                    self._matchers.clear()
                self._matchers[signature] = matcher(args)
            self._last = self._matchers[signature], known
        super().__call__(*args)
