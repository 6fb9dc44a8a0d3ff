"""report.html of `compress` and `build`."""

from collections.abc import Mapping, Sequence

from bertsmith.report import compress_text as text
from bertsmith.report.compress_layers import layer_rows
from bertsmith.report.pages import render
from bertsmith.results import CompressResult


def compress_page(result: CompressResult, log: Sequence[Mapping[str, float]]) -> str:
    """`log` holds the lines of the compression's metrics.jsonl, if it trained."""
    from bertsmith.report.compress_plots import candidates_plot, training_plot  # matplotlib is slow to import

    return render(
        "compress",
        result=result,
        text=text,
        layers=layer_rows(result),
        candidates_plot=candidates_plot(result) if result.candidates else None,
        training_plot=training_plot(result, log) if log else None,
    )
