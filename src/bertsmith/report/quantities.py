"""Scores and sizes, written the same way wherever they appear."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from bertsmith.results import Metrics, Scores

Log = Sequence[Mapping[str, float]]  # the lines of metrics.jsonl


def format_score(name: str, value: float) -> str:
    if name.endswith("_loss"):
        return f"{value:.4f}"
    return f"{value:.4g}" if name == "rmse" else f"{value:.2%}"


def metric_title(name: str, positive_label: str | None) -> str:
    return f"f1 of {positive_label}" if name == "f1" and positive_label is not None else name


def format_size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:,.0f} kB" if count >= 1e3 else f"{count} B"


def overall(metrics: Metrics) -> Metrics:
    """Leave out the metrics of single entity types, such as f1/PER."""
    return {name: value for name, value in metrics.items() if "/" not in name}


def by_data(scores: Scores) -> dict[str, Metrics]:
    """Return the metrics of each evaluation file that has labels, and then those of the test file."""
    evaluations = scores.metrics_by_file or {"eval": scores.metrics}
    return {name: metrics for name, metrics in [*evaluations.items(), ("test", scores.test_metrics)] if metrics}


def describe_sample(scores: Scores) -> str:
    """Say that the evaluation searched only a sample of the corpus."""
    searched, whole = scores.corpus_sample or (0, 0)
    return f"The evaluation searched {searched:,} of the {whole:,} documents, which scores higher than all would."


def by_numbered_data(scores: Scores) -> dict[str, Metrics]:
    """Return the overall metrics with the --eval files numbered, since pages and cards get shared and name no file."""
    if scores.metrics_by_file:
        numbered = {f"eval {number}": each for number, each in enumerate(scores.metrics_by_file.values(), start=1)}
        scores = replace(scores, metrics_by_file=numbered)
    return {name: overall(metrics) for name, metrics in by_data(scores).items()}
