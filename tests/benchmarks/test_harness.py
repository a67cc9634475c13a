import importlib
import math
import random

import pytest
import torch

from benchmarks import report, results, worker
from benchmarks.__main__ import FAMILIES
from benchmarks.case import Case, Recorded, Window, direct
from benchmarks.check import Checker
from benchmarks.passes import make_inputs
from benchmarks.settings import Settings


def scaled_sine(x, w):
    return (x * w).sin()


def right_values_wrong_gradient(x, w):
    return scaled_sine(x, w.detach() + 2 * (w - w.detach()))


def toy(**options):
    def inputs():
        return {"x": torch.randn(16, 8, requires_grad=True), "w": torch.randn(8, requires_grad=True)}

    ours = {"function": direct(scaled_sine), "faulty": direct(right_values_wrong_gradient)}
    peers = {
        "plain": direct(scaled_sine),
        "missing": lambda **_: importlib.import_module("no_such_peer"),
        "broken": direct(lambda x, w: x @ x),
    }
    return Case("toy", inputs, ours, peers, reference=scaled_sine, headline="toy", **options)


@pytest.mark.parametrize("check_on", [None, Window(3, {"x": 0}), lambda inputs: inputs | {"x": inputs["x"][:2]}])
def test_the_check_finds_wrong_gradients_and_nans(check_on):
    case = toy(check_on=check_on)
    checker = Checker(case, make_inputs(case))
    assert checker.error(case.ours["function"]) < checker.tolerance < checker.error(case.ours["faulty"])
    assert checker.error(direct(lambda x, w: x * w * math.nan)) == math.inf


def test_a_case_is_checked_timed_merged_and_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("RANVIER_BENCH_LOCK", str(tmp_path / "lock"))
    case = toy(recorded={"elsewhere": Recorded((1e-9, 1e-9), card="another card")}, bound=direct(scaled_sine))
    monkeypatch.setattr(worker, "_cases", lambda *_: {"toy": case})
    for peer in ("", "none"):
        settings = Settings(peer=peer, effort=0.01)
        row = worker.measure(settings, "toys", "toy", worker.check(settings, "toys", "toy"))
        assert (row["ceiling"] == row.get("bound", {}).get("eager")) == (peer == "")
        results.save(tmp_path, "run", "toys", {"toy": row, "renamed": row}, ["toy"])

    [(_, _, content)] = results.load(tmp_path)
    [row] = content["rows"].values()
    statuses = {name: result["status"] for name, result in (row["ours"] | row["peers"]).items()}
    assert statuses == {"function": "ok", "faulty": "wrong", "plain": "ok", "missing": "absent", "broken": "failed"}
    assert "eager" not in row["ours"]["faulty"]
    assert results.best_peer(row, "eager", 1)[1] == "plain"

    report.write(tmp_path, tmp_path / "docs")
    page = (tmp_path / "docs" / "figures.md").read_text()
    assert "faulty wrong" in page and "Peers not installed: missing." in page
    assert (tmp_path / "docs" / "speed.svg").exists()


def test_the_sweep_lists_only_long_draws_that_lose():
    def row(ours, peer):
        return {"ours": {"function": {"status": "ok", "eager": [ours, None]}}, "peers": {"p": {"eager": [peer, None]}}}

    summary = report.sweep_summary({"toys": {"quick": row(0.1, 0.05), "losing": row(2, 1), "winning": row(1, 32)}})
    assert "| toys | function | 3 | 2x | 0.5x |" in summary
    assert "losing" in summary and "quick" not in summary and "winning" not in summary


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_cases_and_draws_are_listed_without_the_device(family, device):
    module = importlib.import_module(f"benchmarks.cases.{family}")
    names = [case.name for case in module.cases(device)]
    assert len(set(names)) == len(names) > 0
    for seed in range(20):
        assert module.draw(random.Random(seed), device).name == module.draw(random.Random(seed), device).name
