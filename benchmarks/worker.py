"""What one worker process does: list the cases, check one, time one."""

import dataclasses
import datetime
import functools
import importlib
import random
import re
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import timing
from benchmarks.case import Case, Inputs, Setup
from benchmarks.check import Checker
from benchmarks.passes import Passes, make_inputs, stored_bytes, tensors
from benchmarks.results import Row
from benchmarks.settings import GROWTH, Settings


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


@functools.cache
def _cases(settings: Settings, family: str) -> dict[str, Case]:
    warnings.simplefilter("ignore")
    if settings.threads:
        torch.set_num_threads(settings.threads)
    module = importlib.import_module(f"benchmarks.cases.{family}")
    if settings.suite == "sweep":
        seeds = [f"{settings.seed}.{index}" for index in range(settings.draws)]
        draws = {seed: module.draw(random.Random(f"{family} {seed}"), settings.device) for seed in seeds}
        return {f"{seed}: {case.name}": case for seed, case in draws.items()}
    cases = list(module.cases(settings.device))
    if len({case.name for case in cases}) < len(cases):
        raise ValueError(f"two cases of {family} have the same name")
    wanted = {"scaling": lambda case: case.grown, "startup": lambda case: case.startup}.get(settings.suite)
    return {case.name: case for case in filter(wanted, cases)}


def names(settings: Settings, family: str) -> list[str]:
    return list(_cases(settings, family))


def check(settings: Settings, family: str, name: str) -> Row:
    """Checks our interfaces against the reference and compiles everything, timing nothing."""
    case = _cases(settings, family)[name]
    row: Row = {"machine": timing.machine(settings.device), "date": datetime.date.today().isoformat()}
    row |= {key: getattr(case, key) for key in ("target", "target_ratio", "headline")}
    inputs = make_inputs(case)
    checker = Checker(case, inputs)

    def warm(setup: Setup) -> Row:
        for work in Passes(setup, inputs).of(case):
            work()
        return {"status": "ok"}

    def verify(setup: Setup) -> Row:
        error = checker.error(setup)
        if not error <= checker.tolerance:
            return {"status": "wrong", "note": f"relative error {error:.2g}, over {checker.tolerance:.2g}"}
        return warm(setup) | {"error": error}

    interfaces = _matching(case.ours, settings.interface)
    if settings.suite == "scaling":
        return row | {"ours": {key: _attempt(verify, case.ours[key]) for key in interfaces[:1]}, "peers": {}}
    row["ours"] = {key: _attempt(verify, case.ours[key]) for key in interfaces}
    row["peers"] = {key: _attempt(warm, case.peers[key], peer=True) for key in _matching(case.peers, settings.peer)}
    if case.bound is not None and row["peers"]:
        row["bound"] = _attempt(warm, case.bound, peer=True)
    row["recorded"] = {
        key: dataclasses.asdict(peer) for key, peer in case.recorded.items() if peer.card in row["machine"]["name"]
    }
    return row


def measure(settings: Settings, family: str, name: str, row: Row) -> Row:
    """Adds times and memory to whatever passed `check`."""
    case = _cases(settings, family)[name]
    inputs = make_inputs(case)
    for side, setups in (("ours", case.ours), ("peers", case.peers)):
        for key, result in row[side].items():
            if result["status"] == "ok":
                result |= _attempt(_time, setups[key], case, inputs, settings)
    for key in [key for key, result in row["ours"].items() if result["status"] == "ok"][:1]:
        row["ceiling"] = _ceiling(case, Passes(case.ours[key], inputs), inputs, settings.device)
        if case.bound is not None and row.get("bound", {}).get("status") == "ok":
            bound = row["bound"] = _attempt(_time, case.bound, case, inputs, settings)
            row["ceiling"] = bound.get("gpu" if any(bound.get("gpu", ())) else "eager", row["ceiling"])
        if settings.suite == "scaling" and case.grown is not None:
            del inputs
            grown = case.grown(GROWTH)
            row["grown"] = _attempt(_time, grown.ours[key], grown, make_inputs(grown), settings) | {"name": grown.name}
    return row


def first_call(settings: Settings, family: str, name: str) -> Row:
    """Times a process's first forward and backward pass, once PyTorch itself has started."""
    case = _cases(settings, family)[name]
    inputs = make_inputs(case)
    leaf = torch.ones(1, device=settings.device, requires_grad=True)
    torch.autograd.grad(leaf.sin(), leaf, torch.ones_like(leaf))
    work = Passes(next(iter(case.ours.values())), inputs).of(case)[-1]
    return {"machine": timing.machine(settings.device), "seconds": timing.wall_time(work, settings.device) / 1e3}


def usable(device: str) -> bool:
    """Gives spare memory back to the other workers. False after a fault that has spoiled the device's context."""
    try:
        if device == "cuda":
            torch.cuda.empty_cache()
        torch.randn(1, device=device).item()
    except RuntimeError:
        return False
    return True


def _matching(setups: Any, pattern: str) -> list[str]:
    return [key for key in setups if re.search(pattern, key)]


def _attempt(action: Callable[..., Row], *arguments: Any, peer: bool = False) -> Row:
    try:
        return action(*arguments)
    except Exception as error:
        absent = peer and isinstance(error, ImportError)
        if not peer:
            traceback.print_exc(limit=-3, chain=False)
        reason = str(error).strip().partition("\n")[0]
        note = re.sub(r"(?<![\w.])/\S*/", "", f"{type(error).__name__}: {reason}")[:160]
        return {"status": "absent" if absent else "failed", "note": note}


def _time(setup: Setup, case: Case, inputs: Inputs, settings: Settings) -> Row:
    passes, device = Passes(setup, inputs), settings.device
    works = passes.of(case)
    eager: list[float | None] = [None, None]
    gpu: list[float | None] = [None, None]
    for index, work in enumerate(works):
        work()
        with timing.exclusive(), timing.on_one_core(device):
            if passes.call.repeats:
                eager[index] = timing.wall_time(work, device, passes.call.repeats) / passes.call.units
            else:
                eager[index] = timing.median_time(work, device, settings.effort)
    memory = timing.peak_memory(works[-1], device)
    if device == "cuda" and passes.call.graph:
        for index, work in enumerate(works):
            if (replay := timing.captured(work)) is not None:
                with timing.exclusive():
                    gpu[index] = timing.replay_time(replay, settings.effort)
    return {"status": "ok", "eager": eager, "gpu": gpu, "memory": memory}


def _ceiling(case: Case, passes: Passes, inputs: Inputs, device: str) -> list[float | None]:
    """The least time in which the machine could move the case's bytes and do its products."""
    given = tensors(inputs)
    traffic = case.traffic
    if traffic is None:
        forward = stored_bytes(given + tensors(passes.forward()))
        traffic = (forward, 2 * forward + stored_bytes(passes.wrt) if case.backward else None)
    return [
        max(size / timing.copy_rate(device), flops / timing.product_rate(device, given[0].dtype) if flops else 0.0)
        if size
        else None
        for size, flops in zip(traffic, case.flops or (None, None), strict=True)
    ]
