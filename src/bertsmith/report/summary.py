"""Each verb's result, as the command prints it for people."""

from rich.console import Console
from rich.table import Table

from bertsmith.registry import TASKS, LabelKind
from bertsmith.report.compression.text import compress_summary
from bertsmith.report.confidence import describe_confidence
from bertsmith.report.profile.text import profile_tables
from bertsmith.report.quantities import by_data, describe_sample, format_score, format_size, metric_title, overall
from bertsmith.report.review import audit_summary, comparison_summary
from bertsmith.report.terminal import figures_table, one_line, printable
from bertsmith.report.wording import CROSS_VALIDATED, NO_BETTER_THAN_CONSTANT, NOT_MEASURED
from bertsmith.results import (
    AuditResult,
    CheckResult,
    CompressResult,
    EmbedResult,
    EvaluateResult,
    ExportResult,
    FinetuneResult,
    Metrics,
    PretrainResult,
    ProfileResult,
    Scores,
)

MAX_LABELS_SHOWN = 20


def describe(metrics: Metrics, most: int | None = None) -> str:
    """Format the first `most` overall metrics for a log line."""
    return ", ".join(f"{name} {format_score(name, value)}" for name, value in list(overall(metrics).items())[:most])


def print_summary(result: object) -> None:
    out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    scores = result.after if isinstance(result, CompressResult) else result
    if isinstance(scores, Scores | EvaluateResult) and not scores.beats_constant:
        out.print(NO_BETTER_THAN_CONSTANT)
    match result:
        case CompressResult():
            out.print(*compress_summary(result), sep="\n")
        case ProfileResult():
            out.print(*profile_tables(result), sep="\n")
        case CheckResult():
            out.print(_check_table(result))
            if result.labels:
                several = (result.task, LabelKind.CLASSES) in TASKS.items()
                out.print(_labels_table(result.labels, result.examples if several else sum(result.labels.values())))
        case PretrainResult():
            out.print(_losses_table(result))
            out.print(
                f"{result.tokens:,} tokens in {result.steps:,} steps and {result.train_seconds:,.0f} s, "
                f"{result.tokens_per_second:,.0f} tokens/s. Kept the weights of step {result.best_step:,}."
            )
            if "mlm_loss" in result.metrics:
                out.print(f"The pieces' frequencies alone would give mlm a loss of {result.unigram_entropy:.2f}.")
        case EmbedResult():
            out.print(f"Wrote {result.examples:,} vectors of {result.dimensions:,} numbers ({result.pooling} pooling).")
        case FinetuneResult():
            start = {"eval, before training": result.start_metrics} if result.start_metrics else {}
            out.print(
                _metrics_table(rows, result.positive_label) if (rows := start | by_data(result)) else NOT_MEASURED
            )
            if result.folds:
                out.print(CROSS_VALIDATED)
            for line in describe_confidence(result):
                out.print(line)
            if result.corpus_sample:
                out.print(describe_sample(result))
            out.print(
                f"{result.steps:,} steps in {result.train_seconds:,.0f} s, "
                f"{result.examples_per_second:,.0f} examples/s. Kept the weights of step {result.best_step:,}."
                if result.steps
                else "The encoder was left as it is."
            )
        case AuditResult():
            out.print(
                _metrics_table({f"{result.examples:,} examples, held out": result.metrics}, result.positive_label)
            )
            out.print(*audit_summary(result), sep="\n")
        case EvaluateResult(against=EvaluateResult() as other):
            rows = {f"this model ({result.backend})": result.metrics, f"the other ({other.backend})": other.metrics}
            out.print(_metrics_table({name: overall(each) for name, each in rows.items()}, result.positive_label))
            out.print(*comparison_summary(result), sep="\n")
        case EvaluateResult():
            rows = {f"{result.examples:,} examples ({result.backend})": result.metrics}
            if result.unseen_metrics:
                rows["those not trained on"] = result.unseen_metrics
            out.print(_metrics_table(rows, result.positive_label), *describe_confidence(result), sep="\n")
        case ExportResult(relative_error=None):
            out.print(f"Wrote model.safetensors, {format_size(result.bytes)}.")
        case ExportResult():
            out.print(
                f"Wrote model.onnx, {format_size(result.bytes)}. "
                f"The relative error of its output beside PyTorch's is {result.relative_error:.2g}."
            )


def _metrics_table(rows: dict[str, Metrics], positive_label: str | None) -> Table:
    names = list(overall({name: 0 for metrics in rows.values() for name in metrics}))
    table = figures_table(*(one_line(metric_title(name, positive_label)) for name in names))

    def cells(metrics: Metrics, suffix: str) -> list[str]:  # an embedder's files may be of different kinds
        return [format_score(name, metrics[name + suffix]) if name + suffix in metrics else "" for name in names]

    for data, metrics in rows.items():
        table.add_row(one_line(data), *cells(metrics, ""))
        for kind in dict.fromkeys(name.partition("/")[2] for name in metrics if "/" in name):
            table.add_row(f"  {one_line(kind)}", *cells(metrics, f"/{kind}"))
    return table


def _losses_table(result: PretrainResult) -> Table:
    losses = by_data(result)
    table = figures_table(*(f"{one_line(data)} loss" for data in losses), "tokens")
    for name, tokens in result.tokens_by_objective.items():
        table.add_row(name, *(format_score("_loss", each[f"{name}_loss"]) for each in losses.values()), f"{tokens:,}")
    return table


def _check_table(result: CheckResult) -> Table:
    lines = {
        "examples": f"{result.examples:,}",
        "rows left out": f"{result.left_out:,}",
        "task": result.task or "none, without labels",
        "text": ", ".join(result.text_columns),
        "label": result.label_column or "none",
    }
    if result.values:
        lines["values"] = ", ".join(f"{name} {value:.6g}" for name, value in result.values.items())
    if result.tokens:
        lines["tokens"] = "median {median:,}, 95% up to {p95:,}, longest {longest:,}".format(**result.tokens)
        fate = "cut" if result.too_long_are_cut else "covered by windows"
        lines["too long"] = f"{result.share_too_long:.1%} would be {fate} at {result.tokens['limit']:,} tokens"
    lines["duplicates"] = f"{result.duplicates:,}"
    lines["conflicting labels"] = f"{result.conflicts:,}"
    if result.overlap:
        lines["overlap"] = "\n".join(f"{count:,} in {name}" for name, count in result.overlap.items())
    lines["warnings"] = f"{len(result.warnings):,}"
    table = Table(box=None, show_header=False, pad_edge=False)
    for name, value in lines.items():
        table.add_row(name, printable(value))
    return table


def _labels_table(counts: dict[str, int], total: int) -> Table:
    """Tabulate the labels' counts and shares of `total`. Of many, show the commonest and the rarest."""
    table, half = figures_table("count", "share"), MAX_LABELS_SHOWN // 2
    ranked = sorted(counts, key=lambda name: -counts[name])
    rows = [(one_line(name[:60]), f"{counts[name]:,}", f"{counts[name] / total:.1%}") for name in ranked]
    if len(rows) > MAX_LABELS_SHOWN + 1:
        rows[half:-half] = [(f"... {len(rows) - 2 * half:,} more", "", "")]
    for row in rows:
        table.add_row(*row)
    return table
