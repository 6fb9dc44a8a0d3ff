"""What the plots of every page share.

Margins are fixed, because a layout engine would draw each figure twice, and every run makes a page.
"""

import io
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

WIDTH = 9  # inches
SIDES: dict[str, Any] = {"left": 0.095, "right": 0.82}  # the legend is on the right
INK, GREY, FAINT = "#1f2328", "#8a9099", "#e4e7eb"
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "bertsmith",  # the same result gives the same file
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": FAINT,
    "legend.frameon": False,
}
LINE_COLORS = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#d55e00",
    "#56b4e9",
    "#7b52ab",
    "#8c6d31",
    "#a6b727",
    "#b2182b",
)


def format_score_axis(axes: Axes, title: str, ticks: int = 6) -> None:
    """Label the y axis in percent, with no label above 100%."""
    axes.set_ylabel(title)
    axes.yaxis.set_major_locator(MaxNLocator(ticks, steps=(1, 2, 5, 10)))
    axes.yaxis.set_major_formatter(lambda value, _: f"{100 * value:.4g}%" if value < 1.0001 else "")


def add_grid_and_legend(axes: Axes, **legend: Any) -> None:
    axes.grid()
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), **legend)


def svg(figure: Figure) -> str:
    """Render the figure as an element to put in a page."""
    file = io.StringIO()
    figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    document = file.getvalue()
    return document[document.index("<svg") :]  # the XML prolog has no place in HTML
