"""The README's chart: the speed-up of each headline case over its best peer."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.results import Row, best_peer, figure, ratios

Bar = tuple[str, float, str]  # label, ratio, peer


def draw(machines: dict[str, dict[str, dict[str, Row]]], path: Path) -> None:
    """One panel for the GPU, and one for the CPU, with the most headline cases."""
    panels: dict[str, tuple[str, list[Bar]]] = {}
    for machine, families in machines.items():
        rows = [row for rows in families.values() for row in rows.values()]
        bars = list(filter(None, map(_bar, rows)))
        device = rows[0]["machine"]["device"]
        if len(bars) > len(panels.get(device, ("", []))[1]):
            panels[device] = machine, bars
    if not panels:
        return
    counts = [len(bars) + 1 for _, bars in panels.values()]
    canvas = Figure(figsize=(8.5, 0.8 + 0.27 * sum(counts)), layout="constrained")
    axes = canvas.subplots(len(panels), squeeze=False, sharex=True, height_ratios=counts)[:, 0]
    ends = [ratio for _, bars in panels.values() for _, ratio, _ in bars]
    for axis, (machine, bars) in zip(axes, panels.values(), strict=True):
        _panel(axis, machine, bars, min(1.0, *ends), 6 * max(ends))
    axes[-1].set_xlabel("times faster than the best peer (with backward, where there is one)")
    with matplotlib.rc_context({"svg.hashsalt": "ranvier"}):
        canvas.savefig(path, metadata={"Date": None})


def _bar(row: Row) -> Bar | None:
    found = ratios(row, next(iter(row["ours"].values()), {}))
    index = 1 if found[1] else 0
    ratio, peer = found[index], best_peer(row, "eager", index)
    return (row["headline"], ratio, peer[1].removesuffix(" (recorded)")) if row["headline"] and ratio and peer else None


def _panel(axis: Axes, machine: str, bars: list[Bar], low: float, high: float) -> None:
    for place, (_, ratio, peer) in enumerate(bars):
        axis.barh(place, ratio - 1, left=1, height=0.7, color="#2b6cb0" if ratio >= 1 else "#c05621")
        axis.text(1.04 * max(ratio, 1), place, f"{figure(ratio, 'x')}  {peer}", va="center", fontsize=8)
    axis.set_title(machine, loc="left", fontsize=10, fontweight="bold")
    axis.set_yticks(range(len(bars)), [label for label, _, _ in bars], fontsize=9)
    axis.set(xscale="log", xlim=(low, high), ylim=(len(bars) - 0.4, -0.6))
    ticks = [tick for tick in (1, 2, 5, 10, 20, 50, 100, 200, 500) if tick < high]
    axis.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axis.xaxis.set_minor_locator(NullLocator())
    axis.spines[["top", "right"]].set_visible(False)
