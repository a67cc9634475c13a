"""Deals cases out to worker processes, which compile side by side and time one at a time."""

import multiprocessing
import os
import re
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field, replace
from importlib import import_module
from itertools import zip_longest
from pathlib import Path
from threading import Lock
from typing import Any

from benchmarks import results
from benchmarks.results import Row
from benchmarks.settings import Settings

Job = tuple[str, str]  # family, case
CACHE_VARIABLES = ("TRITON_CACHE_DIR", "NUMBA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


def _call(function: str, *arguments: Any) -> Any:
    # Imported here so that only the workers pay for loading PyTorch.
    return getattr(import_module("benchmarks.worker"), function)(*arguments)


def _set_environment(variables: dict[str, str]) -> None:
    os.environ.update(variables)


class Worker:
    """A process that runs the functions of `benchmarks.worker`, and can be replaced after a crash."""

    def __init__(self, environment: dict[str, str] | None = None) -> None:
        self._environment = environment or {}
        self._start()

    def _start(self) -> None:
        self._pool = ProcessPoolExecutor(
            1, multiprocessing.get_context("spawn"), _set_environment, (self._environment,)
        )
        self.default_device = self._pool.submit(_call, "default_device")

    def __call__(self, function: str, *arguments: Any) -> Any:
        return self._pool.submit(_call, function, *arguments).result()

    def heal(self, device: str) -> None:
        try:
            if self("usable", device):
                return
        except BrokenProcessPool:
            pass
        self.close()
        self._start()

    def close(self) -> None:
        self._pool.shutdown()


@dataclass
class Runner:
    """One run of a suite. `faults` counts our own interfaces that were wrong or failed; peers may fail freely."""

    settings: Settings
    out: Path
    workers: int = 1
    seconds: float = float("inf")
    check_only: bool = False
    warm_first: bool = False
    faults: int = 0
    rows: dict[str, dict[str, Row]] = field(default_factory=dict)
    _listed: dict[str, list[str]] = field(default_factory=dict)
    _saving: Lock = field(default_factory=Lock)

    def run(self, families: list[str], pattern: str) -> None:
        deadline = time.monotonic() + self.seconds
        workers = [Worker() for _ in range(self.workers)]
        if self.settings.device == "auto":
            self.settings = replace(self.settings, device=workers[0].default_device.result())
        queue = deque(self._jobs(workers[0], families, pattern))
        waiting: list[tuple[Worker, Job, Row | None]] = []

        def serve(worker: Worker) -> None:
            while time.monotonic() < deadline:
                try:
                    job = queue.popleft()
                except IndexError:
                    return
                if self.settings.suite == "startup":
                    self._save(job, self._guard(worker, job, self._startup, job))
                    continue
                row = self._check(worker, job)
                if self.warm_first and not self.check_only:
                    waiting.append((worker, job, row))
                elif row is not None and self.check_only:
                    self._show(job, row)
                else:
                    self._measure(worker, job, row)

        with ThreadPoolExecutor(len(workers)) as threads:
            list(threads.map(serve, workers))
            for worker, job, row in waiting:
                crowded_out = row is None or "OutOfMemoryError" in str(row)
                self._measure(worker, job, self._check(worker, job) if crowded_out else row)
            list(threads.map(Worker.close, workers))
        if queue:
            print(f"Out of time, with {len(queue)} cases not run.")

    def _jobs(self, worker: Worker, families: list[str], pattern: str) -> list[Job]:
        """The families take turns, so that a run cut short holds the first cases of each."""
        for family in families:
            self._listed[family] = self._guard(worker, (family, ""), worker, "names", self.settings, family) or []
        jobs = [[(family, n) for n in names if re.search(pattern, n)] for family, names in self._listed.items()]
        return [job for turn in zip_longest(*jobs) for job in turn if job]

    def _check(self, worker: Worker, job: Job) -> Row | None:
        return self._guard(worker, job, worker, "check", self.settings, *job)

    def _measure(self, worker: Worker, job: Job, row: Row | None) -> None:
        if row is not None:
            self._save(job, self._guard(worker, job, worker, "measure", self.settings, *job, row))

    def _startup(self, job: Job) -> Row:
        with tempfile.TemporaryDirectory() as folder:
            calls = []
            for _ in range(2):
                fresh = Worker({name: os.path.join(folder, name) for name in CACHE_VARIABLES})
                try:
                    calls.append(fresh("first_call", self.settings, *job))
                finally:
                    fresh.close()
        return {"machine": calls[0]["machine"], "cold": calls[0]["seconds"], "cached": calls[1]["seconds"]}

    def _guard(self, worker: Worker, job: Job, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception as error:
            self.faults += 1
            print(f"{' '.join(job)}: FAILED", *traceback.format_exception(error.__cause__ or error), flush=True)
            return None
        finally:
            worker.heal(self.settings.device)

    def _save(self, job: Job, row: Row | None) -> None:
        if row is not None:
            family, name = job
            with self._saving:
                self.rows.setdefault(family, {})[name] = row
                results.save(self.out, self.settings.suite, family, {name: row}, self._listed[family])
            self._show(job, row)

    def _show(self, job: Job, row: Row) -> None:
        self.faults += sum(result["status"] != "ok" for result in row.get("ours", {}).values())
        print(results.describe(" ".join(job), row), flush=True)
