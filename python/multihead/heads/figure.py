"""A report as one picture."""

import math
from typing import Any

import numpy as np
from matplotlib.colors import LinearSegmentedColormap, to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator

from .kinds import KINDS
from .report import Report

_BLANK = "#f1f2f5"


def draw_figure(report: Report) -> Figure:
    layers = sorted({head.layer for head in report.heads})
    shape = len(layers), max(head.head for head in report.heads) + 1
    places = [(layers.index(head.layer), head.head) for head in report.heads]
    panels = [(kind.score, kind.colour) for kind in KINDS] + [("distance", "#5b4bc4")]
    panels = [(score, colour) for score, colour in panels if report.ranked(score)][:7]

    columns = math.ceil((len(panels) + 1) / 2)
    height = 2 * 2.7 * float(np.clip(shape[0] / shape[1], 0.6, 1.8)) + 1.4
    figure = Figure(figsize=(max(3.3 * columns, 8), height), dpi=130, layout="constrained")
    figure.suptitle(f"The heads of {report.model}", fontsize=15, parse_math=False)

    def add_panel(place: int, title: str) -> Any:
        axes = figure.add_subplot(2, columns, place, title=title, xlabel="head", ylabel="layer")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(7, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_formatter(
            FuncFormatter(lambda row, _: str(layers[int(row)]) if 0 <= row < len(layers) else "")
        )
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        return axes

    colours = {kind.label: kind.colour for kind in KINDS}
    image = np.ones((*shape, 3))
    for place, head in zip(places, report.heads, strict=True):
        image[place] = to_rgb(colours[head.labels[0]] if head.labels else _BLANK)
    add_panel(1, "kind").imshow(image, aspect="auto")
    shown = {head.labels[0] for head in report.heads if head.labels}
    legend = [
        Patch(color=colour, label=label) for label, colour in colours.items() if label in shown
    ]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(KINDS), frameon=False)

    baselines = {r.name: f" (fixed offset: {r.baseline:.2f})" for r in report.relations}
    for number, (score, colour) in enumerate(panels, 2):
        values = np.full(shape, np.nan)
        for place, head in zip(places, report.heads, strict=True):
            values[place] = head.scores[score]
        ramp = LinearSegmentedColormap.from_list(score, [_BLANK, colour])
        axes = add_panel(number, score + baselines.get(score, ""))
        top = None if score == "distance" else 1
        drawn = axes.imshow(values, cmap=ramp, vmin=0, vmax=top, aspect="auto")
        figure.colorbar(drawn, shrink=0.8).ax.spines[:].set_visible(False)
    return figure
