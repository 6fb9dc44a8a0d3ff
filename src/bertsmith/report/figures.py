"""What the plots of every page share."""

import io
from typing import Any

from matplotlib.figure import Figure

WIDTH = 9  # inches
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


def svg(figure: Figure) -> str:
    file = io.StringIO()
    figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    document = file.getvalue()
    return document[document.index("<svg") :]  # the XML prolog has no place in HTML
