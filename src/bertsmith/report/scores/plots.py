"""The plots of findings, as SVG elements. Labels stay out of them: a page's tables show any script, at any length."""

from collections.abc import Mapping
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bertsmith.report.figures import GREY, LINE_COLORS, STYLE, WIDTH, format_score_axis, svg
from bertsmith.report.scores.breakdown import MAX_POINTS, bins, precision_curve
from bertsmith.report.scores.findings import Choices, Values
from bertsmith.results import Abstention

MIN_JOINED = 10  # answers in a bin: a line through smaller ones would draw the eye to chance
LEAST_COVERAGE = 0.05
SQUARE: dict[str, Any] = {"left": 0.17, "right": 0.96, "top": 0.97, "bottom": 0.13}
COLORS = LINE_COLORS[1::-1]  # the last model's is blue, whether or not one comes before it


@matplotlib.rc_context(STYLE)
def calibration_plot(models: Mapping[str, Choices]) -> str:
    """Plot the share of right answers against their score."""
    figure = Figure(figsize=(WIDTH / 2, 3.6))
    axes = figure.subplots(gridspec_kw=SQUARE)
    axes.plot((0, 1), (0, 1), ":", color=GREY, linewidth=1)
    for (name, answers), color in zip(models.items(), COLORS[-len(models) :], strict=True):
        if filled := bins(answers):
            rows, scores, right = np.transpose(filled)
            axes.plot(scores[rows >= MIN_JOINED], right[rows >= MIN_JOINED], color=color, linewidth=1, label=name)
            axes.scatter(scores, right, 8 + 250 * rows / rows.sum(), color=color, linewidths=0, clip_on=False)
    ticks = np.linspace(0, 1, 5)
    axes.set(xlabel="score", ylabel="share that is right", xticks=ticks, yticks=ticks, xlim=(0, 1), ylim=(0, 1))
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.grid()
    if len(models) > 1:
        axes.legend(loc="upper left")
    return svg(figure)


@matplotlib.rc_context(STYLE)
def precision_plot(models: Mapping[str, Choices], abstention: Abstention | None) -> str:
    """Plot precision against coverage, and mark the last model's threshold."""
    figure = Figure(figsize=(WIDTH / 2, 3.6))
    axes = figure.subplots(gridspec_kw=SQUARE)
    for (name, answers), color in zip(models.items(), COLORS[-len(models) :], strict=True):
        if len(answers.scores):
            coverage, precision = precision_curve(answers)
            # One mistake among the first few answers would set the scale.
            first = min(int(coverage.searchsorted(LEAST_COVERAGE)), len(coverage) - 1)
            shown = np.unique(np.linspace(first, len(coverage) - 1, MAX_POINTS).round().astype(int))
            style = "-" if len(shown) > 1 else "."
            axes.plot(coverage[shown], precision[shown], style, color=color, linewidth=1.2, label=name, clip_on=False)
    if abstention and abstention.min_precision:
        axes.axhline(abstention.min_precision, linestyle=":", color=GREY, linewidth=1.2)
    if abstention and (kept := answers.scores >= abstention.min_score).any():
        axes.plot(kept.mean(), answers.right[kept].mean(), "o", color=color, clip_on=False)
    axes.set(xlabel="coverage", xticks=np.linspace(0, 1, 5), xlim=(0, 1), ylim=(min(axes.get_ylim()[0], 0.95), 1))
    axes.xaxis.set_major_formatter("{x:.0%}")
    format_score_axis(axes, "precision")
    axes.grid()
    if len(models) > 1:
        axes.legend(loc="lower left")
    return svg(figure)


@matplotlib.rc_context(STYLE)
def values_plot(models: Mapping[str, Values]) -> str:
    """Plot predicted against true values."""
    figure = Figure(figsize=(WIDTH / 2, 3.6))
    axes = figure.subplots(gridspec_kw=SQUARE)
    for (name, answers), color in zip(models.items(), COLORS[-len(models) :], strict=True):
        rows = np.random.default_rng(0).permutation(len(answers.target))[:MAX_POINTS]
        axes.plot(answers.target[rows], answers.predicted[rows], ".", color=color, alpha=0.5, mew=0, label=name)
        ends = answers.target.min(), answers.target.max()
    axes.plot(ends, ends, ":", color=GREY, linewidth=1)
    axes.set(xlabel="true value", ylabel="predicted")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=(1, 2, 5, 10)))
        axis.set_major_formatter("{x:.7g}")
    axes.grid()
    if len(models) > 1:
        axes.legend(loc="upper left")
    return svg(figure)
