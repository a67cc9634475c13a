"""The command line of the benchmarks."""

import argparse
import dataclasses
import pkgutil
import sys
from pathlib import Path

from benchmarks import cases, report, results
from benchmarks.runner import Runner
from benchmarks.settings import GROWTH, Settings

FAMILIES = [module.name for module in pkgutil.iter_modules(cases.__path__) if not module.name.startswith("_")]
SUITES = {
    "run": "check and time the fixed cases beside their peers",
    "sweep": "the same on seeded random cases, ranked by their ratio to the best peer",
    "scaling": f"time and memory at {GROWTH} times the work",
    "startup": "the first call's time, with empty caches and from the disk cache",
}


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="python -m benchmarks")
    commands = top.add_subparsers(dest="suite", required=True)
    for suite, summary in SUITES.items():
        add = commands.add_parser(suite, help=summary, description=summary).add_argument
        add("families", nargs="*", metavar="FAMILY", help=f"of {', '.join(FAMILIES)} (default: all)")
        add("--case", default="", metavar="REGEX", help="only the cases that match")
        add("--interface", default="", metavar="REGEX", help="only our interfaces that match")
        add("--peer", default="", metavar="REGEX", help="only the peers that match, so 'none' skips them all")
        add("--device", default="auto", choices=["auto", "cuda", "cpu"])
        add("--threads", type=int, help="CPU threads, for us and the peers alike")
        add("--out", type=Path, default=results.FOLDER, help="the folder that results are merged into")
        add("--workers", type=int, default=1, help="processes that compile side by side, for a GPU")
        add("--seconds", type=float, default=float("inf"), help="start no new case after this long")
        add("--effort", type=float, default=1.0, help="multiplies the time spent on each measurement")
        add("--check-only", action="store_true", help="check results and fill the disk caches, but time nothing")
        add("--warm-first", action="store_true", help="check and compile every case, then time them one by one")
        if suite == "sweep":
            add("--seed", type=int, default=Settings.seed)
            add("--draws", type=int, default=Settings.draws, help="cases for each family")
    commands.add_parser("merge", help="merge another run's folder into results/").add_argument("folder", type=Path)
    commands.add_parser("report", help="write docs/figures.md and the README's chart from results/")
    return top


def main(words: list[str] | None = None) -> int:
    command_line = parser()
    options = command_line.parse_args(words)
    if options.suite == "merge":
        results.merge(options.folder, results.FOLDER)
        return 0
    if options.suite == "report":
        report.write(results.FOLDER, Path(__file__).parents[1] / "docs")
        return 0
    if unknown := set(options.families) - set(FAMILIES):
        command_line.error(f"no family {', '.join(sorted(unknown))}: choose from {', '.join(FAMILIES)}")
    given = vars(options)
    settings = Settings(**{f.name: given[f.name] for f in dataclasses.fields(Settings) if f.name in given})
    runner = Runner(settings, options.out, options.workers, options.seconds, options.check_only, options.warm_first)
    runner.run(options.families or FAMILIES, options.case)
    if options.suite == "sweep" and runner.rows:
        print("", report.ranking(runner.rows), report.sweep_summary(runner.rows), sep="\n\n")
    return 1 if runner.faults else 0


if __name__ == "__main__":
    sys.exit(main())
