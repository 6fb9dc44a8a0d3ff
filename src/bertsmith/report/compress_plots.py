"""The plots of a compression, as SVG elements.

Their margins are fixed, because a layout engine would draw each figure twice and every compression makes this page.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from bertsmith.report import compress_text as text
from bertsmith.report.figures import GREY, INK, LINE_COLORS, STYLE, WIDTH, svg
from bertsmith.results import CompressResult

Log = Sequence[Mapping[str, float]]

SIDES: dict[str, Any] = {"left": 0.095, "right": 0.82}  # the legend is on the right
MARKERS: dict[bool | None, dict[str, Any]] = {
    True: {"marker": "o", "color": "#009e73"},
    False: {"marker": "X", "color": "#d55e00", "markeredgewidth": 0, "markersize": 8},
    None: {"marker": "s", "color": "#0072b2", "markerfacecolor": "white"},
}
NUMBER_PLACES = ((0, 14), (0, -14), (14, 0), (-14, 0), (11, 11), (-11, -11), (11, -11), (-11, 11))  # in points
ROOM = 12  # points, that a number needs around its centre
MOST_POINTS = 300  # in a curve


@matplotlib.rc_context(STYLE)
def candidates_plot(result: CompressResult) -> str:
    figure = Figure(figsize=(WIDTH, 3.6), dpi=72)  # so that a pixel is a point
    axes = figure.subplots(gridspec_kw=SIDES | {"top": 0.97, "bottom": 0.13})
    original, shipped = text.end_scores(result)
    axes.axhline(original, color=GREY, linewidth=0.8, linestyle=":")
    axes.plot(1, original, "D", color=INK, label="original")
    for standing, style in MARKERS.items():
        if points := [(each.speedup, each.score) for each in result.candidates if each.accepted is standing]:
            axes.plot(*zip(*points, strict=True), linestyle="", label=text.STANDINGS[standing], **style)
    # A ring, because the candidate that it was made from lies about there.
    axes.plot(result.speedup, shipped, "o", color=INK, markerfacecolor="none", markersize=15, label="shipped file")
    axes.margins(x=0.05, y=0.12)
    axes.set_xlabel("throughput, beside the original's")
    least, most = axes.get_xlim()
    ticks = MaxNLocator(9, steps=(1, 2, 5, 10)).tick_values(least, most)
    axes.set_xticks(sorted({1, *(round(tick, 6) for tick in ticks if least < tick < most)}))  # the original has a tick
    axes.xaxis.set_major_formatter("{x:g}x")
    _score_axis(axes, text.score_name(result))
    _finish(axes, labelspacing=1)
    tried = [(each.speedup, each.score) for each in result.candidates]
    _number(axes, tried, others=[(1, original), (result.speedup, shipped)])
    return svg(figure)


@matplotlib.rc_context(STYLE)
def training_plot(result: CompressResult, log: Log) -> str:
    metric = next((name for name in (result.drop_metric, "agreement") if any(name in line for line in log)), None)
    heights = [3.0, 1.5] if metric else [3.0]
    height = 0.7 + sum(heights)
    figure = Figure(figsize=(WIDTH, height))
    margins = SIDES | {"top": 1 - 0.25 / height, "bottom": 0.45 / height, "hspace": 0.1}
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights, gridspec_kw=margins)[:, 0]
    rounds = _rounds(log)
    _losses(panels[0], log, rounds)
    if metric:
        _evaluations(panels[1], rounds, metric, metric if text.has_labels(result) else text.score_name(result))
    _mark_rounds(list(panels), rounds)
    panels[-1].set(xlabel="step", xlim=(0, 1.02 * max(log[-1]["step"], 1)))
    panels[-1].xaxis.set_major_locator(MaxNLocator(8, steps=(1, 2, 5, 10), integer=True))
    panels[-1].xaxis.set_major_formatter("{x:,.0f}")
    return svg(figure)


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


def _rounds(log: Log) -> dict[int, Log]:
    numbers = dict.fromkeys(int(line["round"]) for line in log)
    return {number: [line for line in log if line["round"] == number] for number in numbers}


def _curve(rounds: dict[int, Log], key: str) -> tuple[np.ndarray, np.ndarray]:
    """Steps and values, with a gap after each round, since the model changes there. A long run is averaged."""
    parts = [np.array([(line["step"], line[key]) for line in lines if key in line], float) for lines in rounds.values()]
    window, points = math.ceil(sum(map(len, parts)) / MOST_POINTS), []
    for part in parts:
        points += [part[start : start + window].mean(axis=0) for start in range(0, len(part), window)]
        points.append(np.full(2, np.nan))
    steps, values = np.transpose(points)
    return steps, values


def _losses(axes: Axes, log: Log, rounds: dict[int, Log]) -> None:
    keys = dict.fromkeys(key for line in log for key in line if key == "loss" or key.startswith("loss/"))
    styles = zip(cycle(LINE_COLORS), cycle(("-", "--", "-.")))
    for key in keys:
        color, dashes = (INK, "-") if key == "loss" else next(styles)
        steps, values = _curve(rounds, key)
        dots = "." if len(steps) < 10 * len(rounds) else ""  # a round with one line would not show otherwise
        axes.plot(steps, values, dashes, marker=dots, color=color, lw=1.3, label=key.partition("/")[2] or "total")
    least, most = axes.dataLim.intervaly
    if 0 < 10 * least < most:  # the terms can be orders of magnitude apart
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if most < 1000 * least else (1,)))
        axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_ylabel("loss")
    _finish(axes)


def _evaluations(axes: Axes, rounds: dict[int, Log], metric: str, title: str) -> None:
    axes.plot(*_curve(rounds, metric), "o-", color=INK, linewidth=1.3, markersize=3.5, label="student")
    key = f"teacher_{metric}"
    if teacher := [line[key] for lines in rounds.values() for line in lines if key in line]:
        axes.axhline(teacher[-1], color=GREY, linestyle=":", label="teacher")
    axes.margins(y=0.12)
    _score_axis(axes, title.split()[0], ticks=4)  # the panel is too low for more than a word
    _finish(axes)


def _mark_rounds(panels: Sequence[Axes], rounds: dict[int, Log]) -> None:
    if len(rounds) == 1:
        return
    ends, above = [lines[-1]["step"] for lines in rounds.values()], panels[0].get_xaxis_transform()
    for axes in panels:
        axes.grid(False, axis="x")  # its lines would pass for boundaries
        axes.vlines(ends[:-1], 0, 1, transform=axes.get_xaxis_transform(), color=GREY, linewidth=0.8)
    for number, start, end in zip(rounds, [0, *ends], ends, strict=False):
        name = f"round {number}" if end - start > ends[-1] / 11 else str(number)  # the word needs that much room
        panels[0].text((start + end) / 2, 1.02, name, transform=above, ha="center")


def _score_axis(axes: Axes, title: str, ticks: int = 6) -> None:
    axes.set_ylabel(title)
    axes.yaxis.set_major_locator(MaxNLocator(ticks, steps=(1, 2, 5, 10)))
    axes.yaxis.set_major_formatter(lambda value, _: f"{100 * value:.4g}%" if value < 1.0001 else "")


def _finish(axes: Axes, **legend: Any) -> None:
    axes.grid()
    if axes.lines:
        axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), **legend)
