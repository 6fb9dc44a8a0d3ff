"""The plots of a compression, as SVG elements."""

from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from bertsmith.report.compression import text
from bertsmith.report.compression.speed import Point, Tradeoff
from bertsmith.report.curves import curves_plot
from bertsmith.report.figures import GREY, INK, SIDES, STYLE, WIDTH, add_grid_and_legend, format_score_axis, svg
from bertsmith.report.quantities import Log
from bertsmith.results import CompressResult

CANDIDATE_STYLES: dict[bool | None, dict[str, Any]] = {
    True: {"marker": "o", "color": "#009e73"},
    False: {"marker": "X", "color": "#d55e00", "markeredgewidth": 0, "markersize": 8},
    None: {"marker": "s", "color": GREY, "markerfacecolor": "white"},
}
CASCADE_COLOR, BASELINE_COLOR = "#0072b2", "#7b52ab"
# The rest are in points.
LABEL_OFFSETS = np.array([(0, 14), (0, -14), (15, 0), (-15, 0), (12, 12), (-12, -12), (12, -12), (-12, 12)])
LABEL_ROOM = 13  # around a label's centre
SHARE_SPACING = 45  # between the labels along the cascade's curve


@matplotlib.rc_context(STYLE)
def tradeoff_plot(models: Tradeoff, score_name: str) -> str:
    """Plot score against speed, with speed on a log scale."""
    figure = Figure(figsize=(WIDTH, 3.9), dpi=72)  # so that a pixel is a point
    axes = figure.subplots(gridspec_kw=SIDES | {"right": 0.805, "top": 0.97, "bottom": 0.125})
    axes.set_xscale("log")

    def plot(points: Sequence[Point], label: str, linestyle: str = "", **style: Any) -> None:
        if points:
            axes.plot(*_coordinates(points).T, linestyle=linestyle, label=label, **style)

    baselines = [models.baseline] if models.baseline else []
    axes.axhline(models.original.score, color=GREY, linewidth=0.8, linestyle=":")
    plot([models.original], models.original.name, marker="D", color=INK, zorder=3)
    # A ring, because the candidate that it was made from lies about there.
    plot([models.shipped], models.shipped.name, marker="o", color=INK, markerfacecolor="none", markersize=15, zorder=3)
    plot(models.cascade, "cascade, by\nshare deferred", "-", marker=".", markersize=4, color=CASCADE_COLOR, lw=1.3)
    for accepted, style in CANDIDATE_STYLES.items():
        plot([each for each in models.candidates if each.accepted is accepted], text.VERDICTS[accepted], **style)
    for each in baselines:
        plot([each], each.name, marker="^", markersize=7, color=BASELINE_COLOR)
    axes.margins(x=0.06, y=0.14)
    _format_speed_axis(axes, "rows a second, of the graph" if models.tokenizing_ms is None else "texts a second")
    format_score_axis(axes, score_name)
    add_grid_and_legend(axes, labelspacing=1)
    _label_points(axes, models, [models.original, models.shipped, *baselines])
    return svg(figure)


def training_plot(result: CompressResult, log: Log) -> str:
    """Plot the losses and the score of the students' or the encoder's training."""
    metrics = [name for name in (result.drop_metric, "agreement") if any(name in line for line in log)][:1]
    title = "".join(metrics) if text.has_labels(result) else text.score_name(result)
    return curves_plot(log, metrics, title.partition(" ")[0])  # the panel is too low for more than a word


def _coordinates(points: Sequence[Point]) -> np.ndarray:
    return np.array([(each.per_second, each.score) for each in points]).reshape(-1, 2)


def _format_speed_axis(axes: Axes, unit: str) -> None:
    low, high = axes.get_xlim()
    if high < 3 * low:  # a narrower range might hold no round number
        axes.set_xlim(np.sqrt(low * high) * np.array([3**-0.5, 3**0.5]))
    steps = (1, 1.5, 2, 3, 5, 7) if high < 12 * low else (1, 2, 5) if high < 1000 * low else (1,)
    axes.xaxis.set_major_locator(LogLocator(subs=steps))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter("{x:,.7g}")
    axes.set_xlabel(f"{unit} (log scale)")


def _label_points(axes: Axes, models: Tradeoff, others: Sequence[Point]) -> None:
    """Number the candidates, and write the deferred share along the cascade's curve where there is room."""
    axes.autoscale_view()

    def pixels(points: Sequence[Point]) -> np.ndarray:
        return axes.transData.transform(_coordinates(points))

    curve = pixels(models.cascade)
    line = np.linspace(curve[:-1], curve[1:], 20).reshape(-1, 2)
    taken = np.vstack([pixels([*models.candidates, *others]), curve, line])

    def label(point: Point, name: str, *, optional: bool = False, **style: Any) -> bool:
        """Take the first free place near the point: a search ends with candidates close together."""
        nonlocal taken
        places = pixels([point]) + LABEL_OFFSETS
        room = np.fmin.reduce(np.linalg.norm(places[:, None] - taken, axis=2), axis=1)  # fmin passes over a NaN score
        best = np.minimum(room, LABEL_ROOM).argmax()
        if optional and room[best] < LABEL_ROOM:
            return False
        at, offset = (point.per_second, point.score), LABEL_OFFSETS[best]
        axes.annotate(name, at, offset, textcoords="offset points", ha="center", va="center", **style)
        taken = np.vstack([taken, places[best]])
        return True

    for number, point in enumerate(models.candidates, 1):
        label(point, str(number))
    last = np.full(2, np.inf)
    for point, place in zip(models.cascade, curve, strict=True):
        is_apart = np.linalg.norm(place - last) >= SHARE_SPACING
        if is_apart and label(point, point.name, optional=True, color=CASCADE_COLOR, fontsize="small"):
            last = place
