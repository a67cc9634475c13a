"""Writes the page of figures from the stored results."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks import results
from benchmarks.results import Row, figure, megabytes, pair, ratios
from benchmarks.settings import GROWTH

Families = dict[str, dict[str, Row]]
NOTABLE_MS, NOTABLE_SLOWDOWN = 0.3, 1.1  # a draw this long, and this much slower than its peer, is listed


def write(folder: Path, docs: Path) -> None:
    from benchmarks import chart

    machines = by_machine(folder)
    sections = [Path(__file__).with_name("method.md").read_text().strip()]
    for machine, suites in machines.items():
        sections += [f"## {machine}", _conditions(suites.values())]
        for family, rows in suites.get("run", {}).items():
            sections += [f"### {family.capitalize()}", _fixed_cases(rows), _missing_peers(rows.values())]
        for suite, title, section in (
            ("sweep", "Random sweep", sweep_summary),
            ("scaling", f"At {GROWTH} times the work", _scaling),
            ("startup", "Start-up", _startup),
        ):
            sections += [f"### {title}", section(suites[suite])] if suite in suites else []
    docs.mkdir(exist_ok=True)
    (docs / "figures.md").write_text("\n\n".join(filter(None, sections)) + "\n")
    chart.draw({machine: suites["run"] for machine, suites in machines.items() if "run" in suites}, docs / "speed.svg")


def by_machine(folder: Path) -> dict[str, dict[str, Families]]:
    """Rows by machine (GPUs first), suite, family and case."""
    machines: dict[tuple[bool, str], dict[str, Families]] = defaultdict(lambda: defaultdict(dict))
    for family, suite, content in results.load(folder):
        for row in list(content["rows"].values())[:1]:
            machines[row["machine"]["device"] == "cpu", row["machine"]["name"]][suite][family] = content["rows"]
    return {name: dict(machines[is_cpu, name]) for is_cpu, name in sorted(machines)}


def sweep_summary(families: Families) -> str:
    """Geometric means of the ratios, and the draws that lose to their peer."""
    means, exceptions = [], []
    for family, rows in families.items():
        found = defaultdict(list)
        for name, row in rows.items():
            for interface, result in row["ours"].items():
                found[interface].append(ratios(row, result))
                if _is_exception(row, result):
                    exceptions.append([family, name, interface, _times(result), pair(ratios(row, result), "x")])
        for interface, pairs in found.items():
            passes = [list(filter(None, column)) for column in zip(*pairs, strict=True)]
            mean = [statistics.geometric_mean(column) if column else None for column in passes]
            worst = [min(column, default=None) for column in passes]
            means.append([family, interface, str(len(passes[0])), pair(mean, "x"), pair(worst, "x")])
    summary = _table(["family", "interface", "draws", "geometric mean of the ratio", "worst"], means)
    losing = f"over {NOTABLE_MS} ms and more than {NOTABLE_SLOWDOWN - 1:.0%} slower than"
    if not exceptions:
        return f"{summary}\n\nNo draw is {losing} its best peer."
    listing = _table(["family", "draw", "interface", "eager", "ratio"], exceptions)
    return f"{summary}\n\nDraws that failed, or are {losing} their best peer:\n\n{listing}"


def ranking(families: Families) -> str:
    """Every draw and interface, with the worst ratio first."""
    lines = [
        (min(filter(None, found), default=0.0), [family, name, interface, _times(result), pair(found, "x")])
        for family, rows in families.items()
        for name, row in rows.items()
        for interface, result in row["ours"].items()
        if any(found := ratios(row, result))
    ]
    return _table(["family", "draw", "interface", "eager", "ratio"], [cells for _, cells in sorted(lines)])


def _is_exception(row: Row, result: Row) -> bool:
    if result["status"] != "ok":
        return True
    passes = zip(result["eager"], ratios(row, result), strict=True)
    return any(ratio and time > NOTABLE_MS and ratio < 1 / NOTABLE_SLOWDOWN for time, ratio in passes)


def _table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    """A Markdown table without the columns that are empty throughout."""
    kept = [index for index in range(len(header)) if any(line[index] not in ("", "-") for line in lines)]
    return "\n".join(
        "| " + " | ".join(line[index].replace("|", r"\|") for index in kept) + " |"
        for line in [header, ["---"] * len(header), *lines]
    )


def _times(result: Row) -> str:
    return pair(result["eager"]) if "eager" in result else result["status"]


def _conditions(suites: Iterable[Families]) -> str:
    rows = [row for families in suites for rows in families.values() for row in rows.values()]
    versions = sorted({f"{name} {number}" for row in rows for name, number in row["machine"]["versions"].items()})
    dates = sorted({row["date"] for row in rows if "date" in row})
    return f"Measured with {', '.join(versions)}" + (f", last on {dates[-1]}." if dates else ".")


def _fixed_cases(rows: dict[str, Row]) -> str:
    header = ["case", "eager", "GPU", "best peer", "ratio", "target", "ceiling", "MiB", "other interfaces"]
    return _table(header, [[name, *_cells(row)] for name, row in rows.items() if row["ours"]])


def _cells(row: Row) -> list[str]:
    (_, ours), *others = row["ours"].items()
    if "eager" not in ours:
        return [ours["status"], *[""] * 7]
    best = [results.best_peer(row, "eager", index) for index in range(2)]
    names = " / ".join(dict.fromkeys(peer[1] for peer in best if peer))
    memories = [peer for peer in row["peers"].values() if peer.get("memory") is not None]
    least = min(memories, key=lambda peer: peer["memory"], default=None)
    return [
        pair(ours["eager"]),
        pair(ours["gpu"]),
        f"{pair([peer and peer[0] for peer in best])} {names}" if names else "",
        f"**{pair(ratios(row, ours), 'x')}**" if names else "",
        _target(row, ours),
        pair(results.shares(row, ours), "%"),
        megabytes(ours) + (f" ({megabytes(least)})" if least else ""),
        "; ".join(f"{key} {pair(ratios(row, r), 'x') if 'eager' in r else r['status']}" for key, r in others),
    ]


def _target(row: Row, ours: Row) -> str:
    wanted = row["target_ratio"]
    if not isinstance(wanted, dict):
        return pair(row["target"]) if row["target"] or not wanted else figure(wanted, "x")
    index = 1 if ours["eager"][1] else 0
    times = {name: peer["eager"][index] for name, peer in results.peer_times(row).items()}
    return "; ".join(
        f"{ratio:g}x {name}" + (f" (is {figure(times[name] / ours['eager'][index], 'x')})" if times.get(name) else "")
        for name, ratio in wanted.items()
    )


def _missing_peers(rows: Iterable[Row]) -> str:
    missing = defaultdict(set)
    for row in rows:
        for name, peer in row["peers"].items():
            if peer["status"] != "ok":
                missing["Peers not installed" if peer["status"] == "absent" else "Peers that failed on a case"].add(
                    name
                )
    return " ".join(f"{reason}: {'; '.join(sorted(names))}." for reason, names in missing.items())


def _scaling(families: Families) -> str:
    lines = []
    for family, rows in families.items():
        for name, row in rows.items():
            if "grown" not in row:
                continue
            small, large = next(iter(row["ours"].values())), row["grown"]
            times = zip(small["eager"], large.get("eager", results.NO_TIMES), strict=True)
            growth = pair([after / before if after else None for before, after in times], "x")
            memory = f"{megabytes(small)}, then {megabytes(large)}"
            lines.append([family, name, _times(small), large["name"], _times(large), growth, memory])
    return _table(["family", "case", "eager", "grown to", "eager", "growth", "MiB"], lines)


def _startup(families: Families) -> str:
    lines = [
        [family, name, f"{row['cold']:.2f}", f"{row['cached']:.2f}"]
        for family, rows in families.items()
        for name, row in rows.items()
    ]
    return _table(["family", "case", "first call (s)", "from the disk cache (s)"], lines)
