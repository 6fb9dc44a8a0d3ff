"""The training curves of any run, as an SVG element: the losses above, and the evaluations below."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from bertsmith.report.figures import (
    GREY,
    INK,
    LINE_COLORS,
    SIDES,
    STYLE,
    WIDTH,
    add_grid_and_legend,
    format_score_axis,
    svg,
)
from bertsmith.report.quantities import Log

MAX_POINTS = 300  # in a curve


@matplotlib.rc_context(STYLE)
def curves_plot(log: Log, metrics: Sequence[str], title: str, *, kept: int | None = None) -> str:
    """Plot a log. `title` names the axis of the `metrics`, and `kept` is the step whose weights were kept."""
    heights = [2.4, 1.8] if metrics else [3.0]
    height = 0.7 + sum(heights)
    figure = Figure(figsize=(WIDTH, height))
    margins = SIDES | {"top": 1 - 0.25 / height, "bottom": 0.45 / height, "hspace": 0.1}
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights, gridspec_kw=margins)[:, 0]
    rounds = _split_rounds(log)
    _plot_losses(panels[0], log, rounds)
    if metrics:
        _plot_evaluations(panels[1], rounds, metrics, title)
    if kept is not None:
        panels[-1].axvline(kept, color=GREY, linestyle="--", linewidth=1, label="kept")
    _mark_rounds(list(panels), rounds)
    for axes in panels:
        add_grid_and_legend(
            axes, fontsize="small" if len(metrics) > 8 else None, ncols=1 + (len(metrics) > 8), columnspacing=0.5
        )
        if len(rounds) > 1:
            axes.grid(False, axis="x")  # its lines would pass for boundaries
    panels[-1].set(xlabel="step", xlim=(0, 1.02 * max(log[-1]["step"], 1)))
    panels[-1].xaxis.set_major_locator(MaxNLocator(8, steps=(1, 2, 5, 10), integer=True))
    panels[-1].xaxis.set_major_formatter("{x:,.0f}")
    return svg(figure)


def _split_rounds(log: Log) -> dict[str, Log]:
    """Group the lines under names such as "round 2" or "student 1". Only compression has several groups."""
    rounds: dict[str, list[Mapping[str, float]]] = {}
    for line in log:
        kind = "student" if "student" in line else "round"
        rounds.setdefault(f"{kind} {line.get(kind, 1):g}", []).append(line)
    return dict(rounds)


def _curve(rounds: dict[str, Log], key: str) -> tuple[np.ndarray, np.ndarray]:
    """Return steps and values, with a gap after each round, since the model changes there. Average a long run."""
    parts = [np.array([(line["step"], line[key]) for line in lines if key in line], float) for lines in rounds.values()]
    window, points = math.ceil(sum(map(len, parts)) / MAX_POINTS) or 1, []
    for part in parts:
        points += [part[start : start + window].mean(axis=0) for start in range(0, len(part), window)]
        points.append(np.full(2, np.nan))
    steps, values = np.transpose(points)
    return steps, values


def _styles(names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """Assign colours and dashes by sorted name, so that an objective looks the same in both panels."""
    return dict(zip(sorted(names), zip(cycle(LINE_COLORS), cycle(("-", "--", "-."))), strict=False))


def _plot_losses(axes: Axes, log: Log, rounds: dict[str, Log]) -> None:
    keys = dict.fromkeys(key for line in log for key in line if key == "loss" or key.startswith("loss/"))
    styles = _styles(key.partition("/")[2] for key in keys if key != "loss")
    for key in keys:
        term = key.partition("/")[2]
        (color, dashes), (steps, values) = styles.get(term, (INK, "-")), _curve(rounds, key)
        dots = "." if len(steps) < 10 * len(rounds) else ""  # a round with one line would not show otherwise
        axes.plot(steps, values, dashes, marker=dots, color=color, lw=1.3, label=term or ("total" if styles else ""))
    _format_loss_axis(axes, "training loss")


def _plot_evaluations(axes: Axes, rounds: dict[str, Log], metrics: Sequence[str], title: str) -> None:
    styles = _styles(name.removesuffix("_loss") for name in metrics if name.endswith("_loss"))
    key = f"teacher_{metrics[0]}"
    teacher = [line[key] for lines in rounds.values() for line in lines if key in line]
    for metric in metrics:
        name = metric.removesuffix("_loss")
        color, dashes = styles.get(name, (INK, "-"))
        label = name if styles else "student" if teacher else "evaluation"
        axes.plot(*_curve(rounds, metric), dashes, marker="o", color=color, lw=1.3, markersize=3.5, label=label)
    if teacher:
        axes.axhline(teacher[-1], color=GREY, linestyle=":", label="teacher")
    axes.margins(y=0.12)
    if styles:
        _format_loss_axis(axes, title)
    else:
        format_score_axis(axes, title, ticks=4)


def _format_loss_axis(axes: Axes, title: str) -> None:
    low, high = axes.dataLim.intervaly
    if 0 < 10 * low < high:  # the terms can be orders of magnitude apart
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3) if high < 1000 * low else (1,)))
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=(1, 2, 5, 10)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_ylabel(title)


def _mark_rounds(panels: Sequence[Axes], rounds: dict[str, Log]) -> None:
    if len(rounds) == 1:
        return
    ends, above = [lines[-1]["step"] for lines in rounds.values()], panels[0].get_xaxis_transform()
    for axes in panels:
        axes.vlines(ends[:-1], 0, 1, transform=axes.get_xaxis_transform(), color=GREY, linewidth=0.8)
    for name, start, end in zip(rounds, [0, *ends], ends, strict=False):
        label = name if end - start > ends[-1] / 10 else name.split()[1]  # the word needs that much room
        panels[0].text((start + end) / 2, 1.02, label, transform=above, ha="center")
