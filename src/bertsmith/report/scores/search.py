"""report.html of a fine-tuned embedder."""

from collections.abc import Sequence
from dataclasses import dataclass

from bertsmith.report import quantities
from bertsmith.report.pages import render
from bertsmith.report.training_pages import finetuning_plot
from bertsmith.results import FinetuneResult, Metrics

LONGEST_QUOTE = 200  # characters; a row has up to three


@dataclass(frozen=True)
class Rows:
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class SearchFindings:
    """Where an embedder is right and wrong."""

    examples: str  # as in "300 test queries"
    metric: str
    interval: tuple[float, float]  # the metric's, at 95%
    breakdown: Rows | None
    quotes: Rows | None  # of the evaluation data; only with --report-examples

    def describe_interval(self) -> str:
        low, high = self.interval
        return f"On the {self.examples}, its {self.metric} is between {low:.1%} and {high:.1%} (95% interval)."


def _score_rows(result: FinetuneResult) -> dict[str, Metrics]:
    """Return a row for the start and for each file, and below each a row for each width of nested vectors."""
    names = quantities.by_numbered_data(result)
    files = dict(zip(names, quantities.by_data(result).values(), strict=True))
    rows: dict[str, Metrics] = {}
    for data, metrics in {f"{next(iter(names))}, before training": result.start_metrics or {}, **files}.items():
        for key, value in metrics.items():
            name, _, width = key.partition("/")
            rows.setdefault(f"{data}, first {width} dimensions" if width else data, {})[name] = value
    return rows


def embedder_page(result: FinetuneResult, log: quantities.Log, findings: SearchFindings) -> str:
    return render(
        "embedder.html",
        kind="Fine-tuning an embedder",
        result=result,
        findings=findings,
        quantities=quantities,
        plot=finetuning_plot(result, log),
        rows=_score_rows(result),
        sections="",
        longest=LONGEST_QUOTE,
    )
