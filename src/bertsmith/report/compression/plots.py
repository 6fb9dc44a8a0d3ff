"""The plots of a compression, as SVG elements."""

from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bertsmith.report.compression import text
from bertsmith.report.curves import curves_plot
from bertsmith.report.figures import GREY, INK, SIDES, STYLE, WIDTH, finish, score_axis, svg
from bertsmith.report.quantities import Log
from bertsmith.results import CompressResult

MARKERS: dict[bool | None, dict[str, Any]] = {
    True: {"marker": "o", "color": "#009e73"},
    False: {"marker": "X", "color": "#d55e00", "markeredgewidth": 0, "markersize": 8},
    None: {"marker": "s", "color": "#0072b2", "markerfacecolor": "white"},
}
NUMBER_PLACES = ((0, 14), (0, -14), (14, 0), (-14, 0), (11, 11), (-11, -11), (11, -11), (-11, 11))  # in points
ROOM = 12  # points, that a number needs around its centre


@matplotlib.rc_context(STYLE)
def candidates_plot(result: CompressResult) -> str:
    figure = Figure(figsize=(WIDTH, 3.6), dpi=72)  # so that a pixel is a point
    axes = figure.subplots(gridspec_kw=SIDES | {"top": 0.97, "bottom": 0.13})
    original, shipped = text.end_scores(result)
    axes.axhline(original, color=GREY, linewidth=0.8, linestyle=":")
    axes.plot(1, original, "D", color=INK, label="original")
    for verdict, style in MARKERS.items():
        if points := [(each.speedup, each.score) for each in result.candidates if each.accepted is verdict]:
            axes.plot(*zip(*points, strict=True), linestyle="", label=text.STANDINGS[verdict], **style)
    # A ring, because the candidate that it was made from lies about there.
    axes.plot(result.speedup, shipped, "o", color=INK, markerfacecolor="none", markersize=15, label="shipped file")
    axes.margins(x=0.05, y=0.12)
    axes.set_xlabel("throughput, beside the original's")
    least, most = axes.get_xlim()
    ticks = MaxNLocator(9, steps=(1, 2, 5, 10)).tick_values(least, most)
    axes.set_xticks(sorted({1, *(round(tick, 6) for tick in ticks if least < tick < most)}))  # the original has a tick
    axes.xaxis.set_major_formatter("{x:g}x")
    score_axis(axes, text.score_name(result))
    finish(axes, labelspacing=1)
    tried = [(each.speedup, each.score) for each in result.candidates]
    _number(axes, tried, others=[(1, original), (result.speedup, shipped)])
    return svg(figure)


def training_plot(result: CompressResult, log: Log) -> str:
    metrics = [name for name in (result.drop_metric, "agreement") if any(name in line for line in log)][:1]
    title = "".join(metrics) if text.has_labels(result) else text.score_name(result)
    return curves_plot(log, metrics, title.partition(" ")[0])  # the panel is too low for more than a word


def _number(axes: Axes, points: list[tuple[float, float]], others: list[tuple[float, float]]) -> None:
    """A search ends with candidates close together, so each number takes the first place near its own that is free."""
    axes.autoscale_view()
    taken = axes.transData.transform(points + others)
    for index, point in enumerate(points):
        places = taken[index] + NUMBER_PLACES
        room = np.fmin.reduce(np.linalg.norm(places[:, None] - taken, axis=2), axis=1)  # fmin passes over a NaN score
        best = np.minimum(room, ROOM).argmax()
        axes.annotate(str(index + 1), point, NUMBER_PLACES[best], textcoords="offset points", ha="center", va="center")
        taken = np.vstack([taken, places[best]])
