"""The chart of docs/performance.md: each workload's speed over that of its fastest peer."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from multihead.bench.report import TITLES
from multihead.bench.results import TARGETS, Result, Run, mean

BAR_COLOUR, LIMIT_COLOUR, NOTE_COLOUR = "#2563a8", "#c2410c", "#555555"
GAP_BETWEEN_FAMILIES = 0.7


def draw_chart(run: Run, path: Path) -> None:
    panels = {dtype: [r for r in run.of(dtype) if r.ratio()] for dtype in TARGETS}
    panels = {dtype: results for dtype, results in panels.items() if results}
    rows: dict[str, float] = {}
    families: dict[str, float] = {}
    for case in (result.case for results in panels.values() for result in results):
        row = len(rows) + GAP_BETWEEN_FAMILIES * len(families.keys() | {case.family})
        rows.setdefault(case.name, row)
        families.setdefault(case.family, row)

    figure = Figure(figsize=(8.5, 1.5 + 0.24 * len(rows)))
    (axes,) = figure.subplots(
        1, len(panels), sharey=True, squeeze=False, gridspec_kw={"wspace": 0.55}
    )
    for panel, (dtype, results) in zip(axes, panels.items(), strict=True):
        _draw_panel(panel, results, rows)
        overall = mean([result.ratio() for result in run.of(dtype, "all")])
        panel.set_title(f"{dtype}: {overall:.2f} times the fastest peer", loc="left", fontsize=11)
    axes[0].set_yticks(list(rows.values()), list(rows))
    axes[0].set_ylim(max(rows.values()) + 1, 0)
    for family, row in families.items():
        where = axes[0].get_yaxis_transform()
        axes[0].text(-0.8, row, family, transform=where, va="center", weight="bold", fontsize=9)
    axes[0].legend(loc="upper right", frameon=False, fontsize=9)
    threads = run.results[0].case.threads
    note = f"The fastest peer's time over ours. {run.cpu}, {threads} threads, {run.isa} kernels."
    figure.supxlabel(note, y=0.05, fontsize=9, color=NOTE_COLOUR)
    # The same figures then give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "multihead", "svg.fonttype": "none"}):
        figure.savefig(path, bbox_inches="tight", metadata={"Date": None})


def _draw_panel(panel: Axes, results: list[Result], rows: dict[str, float]) -> None:
    places = [rows[result.case.name] for result in results]
    ratios = [result.ratio() or 1 for result in results]
    limits = [result.limit_ratio or 1 for result in results]
    panel.barh(places, [ratio - 1 for ratio in ratios], left=1, height=0.72, color=BAR_COLOUR)
    panel.plot(limits, places, "|", color=LIMIT_COLOUR, markersize=9, mew=2, label="hardware limit")
    style: dict[str, Any] = {"transform": panel.get_yaxis_transform(), "va": "center", "size": 8}
    for result, place, ratio in zip(results, places, ratios, strict=True):
        if peer := result.fastest_peer():
            panel.text(1.14, place, f"{ratio:.2f}", ha="right", weight="bold", **style)
            panel.text(1.17, place, TITLES[peer.contender], color=NOTE_COLOUR, **style)
    panel.axvline(1, color="black", linewidth=0.8)
    lowest, highest = min(*ratios, 1) * 0.9, max(*ratios, *limits, 1) * 1.1
    panel.set_xscale("log")
    ticks = [2.0**power for power in range(-3, 10) if lowest <= 2.0**power <= highest]
    panel.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    panel.xaxis.set_minor_locator(NullLocator())
    panel.set_xlim(lowest, highest)
    panel.tick_params(labelsize=9, left=False)
    panel.spines[["top", "right", "left"]].set_visible(False)
