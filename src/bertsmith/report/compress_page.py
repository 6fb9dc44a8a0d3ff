"""report.html of `compress` and `build`."""

from bertsmith.report import compress_text as text
from bertsmith.report.compress_layers import layer_rows
from bertsmith.report.findings import Findings
from bertsmith.report.pages import fill
from bertsmith.report.quantities import Log
from bertsmith.report.score_sections import score_sections
from bertsmith.report.training_pages import tuning_plot
from bertsmith.results import CompressResult, FinetuneResult


def compress_page(
    result: CompressResult,
    log: Log,
    before: Findings | None = None,
    after: Findings | None = None,
    tuning: FinetuneResult | None = None,
) -> str:
    """In `build`, `log` begins with the lines of `tuning`, which belong to no round."""
    from bertsmith.report.compress_plots import candidates_plot, training_plot  # matplotlib is slow to import

    of_tuning = [line for line in log if "round" not in line]
    start = of_tuning[-1]["step"] if of_tuning else 0
    of_rounds = [{**line, "step": line["step"] - start} for line in log if "round" in line]
    return fill(
        "compress.html",
        result=result,
        text=text,
        layers=layer_rows(result),
        sections=score_sections(after, before),
        candidates_plot=candidates_plot(result) if result.candidates else None,
        training_plot=training_plot(result, of_rounds) if of_rounds else None,
        tuning=tuning,
        tuning_plot=tuning and tuning_plot(tuning, of_tuning),
    )
