"""The plots of a profile, as SVG elements."""

from dataclasses import astuple, fields
from itertools import cycle

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from bertsmith.report.figures import GREY, INK, LINE_COLORS, STYLE, WIDTH, svg
from bertsmith.report.profile import text
from bertsmith.results import NO_EXCHANGE, Breakdown, ExchangeTiming, Forecast, ProfileResult

# Computing is blue or grey, exchanging is warm.
PHASE_COLORS = ("#9ecae1", "#4292c6", "#f2c14e", "#e4703a", "#b07aa1", "#a5abb3")
REFERENCE_LINES = {"allreduce": (INK, "-"), NO_EXCHANGE: (GREY, ":")}
ROW_HEIGHT = 0.26  # inches
MUCH_SLOWER = 3  # than the fastest step: on one scale with those, the others' parts could not be told apart


@matplotlib.rc_context(STYLE)
def breakdown_plot(result: ProfileResult) -> str:
    """Plot the phases of each exchange's step as stacked bars."""
    limit = MUCH_SLOWER * min(timing.step_ms for timing in result.exchanges)
    fast = [timing for timing in result.exchanges if timing.step_ms <= limit]
    slow = [timing for timing in result.exchanges if timing.step_ms > limit]
    groups = {"milliseconds per step": fast} | ({"milliseconds per step, on a longer scale": slow} if slow else {})
    figure = Figure(figsize=(WIDTH, 0.4 + 0.6 * len(groups) + ROW_HEIGHT * len(result.exchanges)))
    figure.set_layout_engine("constrained", hspace=0.06)  # or the upper scale's name could be either panel's
    panels = figure.subplots(len(groups), squeeze=False, height_ratios=[len(group) for group in groups.values()])[:, 0]
    for axes, (scale, timings) in zip(panels, groups.items(), strict=True):
        _plot_bars(axes, timings)
        axes.set_xlabel(scale)
        for label, timing in zip(axes.get_yticklabels(), timings, strict=True):
            label.set_fontweight("bold" if text.is_recommended(timing, result) else "normal")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=7, handlelength=1.2)
    return svg(figure)


@matplotlib.rc_context(STYLE)
def bandwidth_plot(result: ProfileResult, forecasts: list[Forecast]) -> str:
    """Plot step time against bandwidth. `forecasts` are those of one process count, slowest link first."""
    paying = [timing for timing in result.exchanges if timing.break_even_mbit]
    # The lines cross where they lie closest together, so the break-even points have rows of their own below.
    heights = [3.8, ROW_HEIGHT * len({timing.name for timing in paying})] if paying else [3.8]
    figure = Figure(figsize=(WIDTH, 0.9 + sum(heights)), layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    colors = _plot_curves(panels[0], forecasts, result.recommended)
    if paying:
        _plot_break_even(panels[1], paying, colors, forecasts[0].bandwidth_mbit)
    if link := result.bandwidth_mbit:
        for axes in panels:
            axes.axvline(link, color=INK, linewidth=0.8, linestyle="-.")
        above = panels[0].get_xaxis_transform()
        panels[0].text(link, 1.01, f"measured link, {text.format_bandwidth(link)}", transform=above, ha="center")
    panels[-1].set_xlabel("bandwidth")
    panels[-1].xaxis.set_major_formatter(lambda mbit, _: text.format_bandwidth(mbit))
    return svg(figure)


def _plot_bars(axes: Axes, timings: list[ExchangeTiming]) -> None:
    parts = np.array([astuple(timing.breakdown) for timing in timings])  # [timings, phases]
    rows, steps, ends = range(len(timings)), [timing.step_ms for timing in timings], parts.cumsum(axis=1)
    for phase, width, end, color in zip(fields(Breakdown), parts.T, ends.T, PHASE_COLORS, strict=True):
        axes.barh(rows, width, 0.7, left=end - width, color=color, label=phase.name.removesuffix("_ms"))
    axes.plot(steps, rows, "D", color=INK, markeredgecolor="white", markersize=6, label="measured step")
    right_ends = np.maximum(steps, ends[:, -1])
    for row, step, right_end in zip(rows, steps, right_ends, strict=True):
        axes.annotate(text.format_duration(step), (right_end, row), (7, 0), textcoords="offset points", va="center")
    axes.set_xlim(0, 1.12 * right_ends.max())
    axes.xaxis.set_major_formatter("{x:,g}")
    _name_rows(axes, [f"{text.exchange_name(each.name)}, {text.mode(each)}".rstrip(", ") for each in timings])


def _plot_curves(axes: Axes, forecasts: list[Forecast], recommended: str) -> dict[str, str]:
    """Plot a line for each exchange, and return their colours."""
    bandwidths, first = [forecast.bandwidth_mbit for forecast in forecasts], forecasts[0].step_ms
    styles, colors = cycle(zip(LINE_COLORS, cycle(("-", "--")))), {}
    for name in sorted(first, key=lambda name: -first[name]):  # so that the legend reads like the plot's left edge
        colors[name], dashes = REFERENCE_LINES.get(name) or next(styles)
        steps, width = [forecast.step_ms[name] for forecast in forecasts], 2.6 if name == recommended else 1.4
        layer = 2 if dashes == "-" else 3  # dashes go on top, so that two lines that coincide both show
        axes.loglog(
            bandwidths, steps, dashes, color=colors[name], lw=width, zorder=layer, label=text.exchange_name(name)
        )
    axes.set_ylabel(f"predicted milliseconds per step, {forecasts[0].processes} processes")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.margins(x=0.02)
    axes.grid()
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return colors


def _plot_break_even(axes: Axes, timings: list[ExchangeTiming], colors: dict[str, str], slowest: float) -> None:
    names = list(dict.fromkeys(timing.name for timing in timings))
    for timing in timings:
        row, color, mbit = names.index(timing.name), colors[timing.name], timing.break_even_mbit
        assert mbit
        axes.plot([min(slowest, mbit), mbit], [row, row], color=color, linewidth=1.4)
        face, size = (color, 5) if timing.overlap else ("white", 8)  # the dot shows within the ring where both agree
        axes.plot(mbit, row, "o", color=color, markerfacecolor=face, markersize=size, zorder=3 + timing.overlap)
    axes.plot([], [], "o", color=INK, markersize=5, label="break-even, overlapped")
    axes.plot([], [], "o", color=INK, markerfacecolor="white", markersize=8, label="break-even, serial")
    axes.set_title("predicted to beat all-reduce", fontsize="medium", loc="right")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    _name_rows(axes, names)


def _name_rows(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")
