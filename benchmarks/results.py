"""Rows of results: their files, and the figures derived from them.

A file is `<machine>/<family>.<suite>.json` and holds one row a case. Times are pairs in ms: forward, and forward with
backward.
"""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]
FOLDER = Path(__file__).parent / "results"
FORMAT = 1
NO_TIMES = (None, None)


def save(folder: Path, suite: str, family: str, rows: dict[str, Row], listed: Sequence[str]) -> None:
    """Merges rows into their file. Cases that are no longer `listed` go, and so do the sweep's earlier seeds."""
    machine = re.sub(r"\W+", "-", next(iter(rows.values()))["machine"]["name"].lower()).strip("-")
    path = folder / machine / f"{family}.{suite}.json"
    kept = json.loads(path.read_text())["rows"] if path.exists() else {}
    for name, row in rows.items():
        # A rerun of some interfaces or peers leaves the others' figures in place.
        sides = {side: kept.get(name, {}).get(side, {}) | row[side] for side in ("ours", "peers") if side in row}
        if "bound" in kept.get(name, {}) and "bound" not in row:
            sides |= {key: kept[name][key] for key in ("bound", "ceiling")}
        kept[name] = row | sides
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(_rounded(kept[name]))}" for name in listed if name in kept)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(f'{{"format": {FORMAT}, "listed": {json.dumps(listed)}, "rows": {{\n{lines}\n}}}}\n')
    partial.replace(path)


def load(folder: Path, suite: str = "*") -> Iterator[tuple[str, str, dict[str, Any]]]:
    """The family, suite and content of each file."""
    for path in sorted(folder.glob(f"*/*.{suite}.json")):
        family, found, _ = path.name.split(".")
        yield family, found, json.loads(path.read_text())


def merge(source: Path, folder: Path) -> None:
    for family, suite, content in load(source):
        save(folder, suite, family, content["rows"], content["listed"])


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value


def peer_times(row: Row) -> dict[str, Row]:
    """The peers that were timed, with recorded figures for those that were not."""
    timed = {name: peer for name, peer in row["peers"].items() if "eager" in peer}
    return timed | {f"{name} (recorded)": peer for name, peer in row.get("recorded", {}).items() if name not in timed}


def best_peer(row: Row, clock: str, index: int) -> tuple[float, str] | None:
    """The least time of any peer on the "eager" or "gpu" clock, and whose it is."""
    times = [(peer[clock][index], name) for name, peer in peer_times(row).items() if peer[clock][index]]
    return min(times, default=None)


def ratios(row: Row, result: Row, clock: str = "eager") -> list[float | None]:
    """How many times faster than the best peer one of our results is."""
    pairs = [(best_peer(row, clock, index), ours) for index, ours in enumerate(result.get(clock, NO_TIMES))]
    return [best[0] / ours if best and ours else None for best, ours in pairs]


def shares(row: Row, result: Row) -> list[float | None]:
    """The ceiling's time as a percentage of ours, on the GPU's clock where there is one."""
    times = zip(row.get("ceiling", NO_TIMES), result["gpu"], result["eager"], strict=True)
    return [100 * ceiling / (gpu or eager) if ceiling and eager else None for ceiling, gpu, eager in times]


def figure(value: float | None, unit: str = "") -> str:
    return "-" if value is None else f"{value:.0f}{unit}" if value >= 100 else f"{value:.3g}{unit}"


def pair(values: Sequence[float | None] | None, unit: str = "") -> str:
    forward, both = values or NO_TIMES
    return figure(forward, unit) if both is None else f"{figure(forward, unit)} / {figure(both, unit)}"


def megabytes(result: Row) -> str:
    return figure(None if result.get("memory") is None else round(result["memory"] / 2**20, 1))


def describe(title: str, row: Row) -> str:
    """A row as it is printed during a run."""
    if "cold" in row:
        return f"{title}: first call {row['cold']:.2f} s, from the disk cache {row['cached']:.2f} s"
    lines = [title + (f"   [target {pair(row['target'])} ms]" if row["target"] else "")]
    grown = {row["grown"]["name"]: row["grown"]} if "grown" in row else {}
    for name, result in (row["ours"] | grown | row["peers"] | peer_times(row)).items():
        line = f"  {name:28}"
        if "eager" not in result:
            lines.append(f"{line} {result['status']} {result.get('note', '')}")
            continue
        line += f" eager {pair(result['eager']):16}"
        if row["machine"]["device"] == "cuda":
            line += f" gpu {pair(result['gpu']):16}"
        line += f" {megabytes(result):>6} MiB"
        if name in row["ours"]:
            line += f"  {pair(ratios(row, result), 'x')} peer  {pair(shares(row, result), '%')} of ceiling"
        lines.append(line)
    return "\n".join(lines)
