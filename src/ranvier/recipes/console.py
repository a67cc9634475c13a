"""Progress and messages. Under torchrun only the first process speaks."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


def _is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Print one line of results, verbatim."""
    if _is_first_process():
        print(message, flush=True)


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[..., None]]:
    """Show a bar on standard error, and yield `advance(steps=1, note="")` to move it."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
    )
    console = Console(stderr=True, quiet=not _is_first_process())
    with Progress(*columns, console=console, redirect_stdout=False, refresh_per_second=4) as bar:
        task = bar.add_task(title, total=total, note="")

        def advance(steps: int = 1, note: str = "") -> None:
            bar.update(task, advance=steps, note=note)

        yield advance
