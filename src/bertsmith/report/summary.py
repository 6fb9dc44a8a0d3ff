"""Each verb's result, as the command prints it for people."""

from rich import box
from rich.console import Console
from rich.table import Table

from bertsmith.profile_results import ProfileResult
from bertsmith.report.profile_summary import profile_tables
from bertsmith.report.terminal import printable
from bertsmith.results import CheckResult, CompressResult, EvaluateResult, ExportResult, FinetuneResult, Metrics, Scores

MOST_LABELS_SHOWN = 20


def describe(metrics: Metrics, most: int | None = None) -> str:
    return ", ".join(f"{name} {_figure(name, value)}" for name, value in list(_overall(metrics).items())[:most])


def _overall(metrics: Metrics) -> Metrics:
    """Without those of one type of entity, such as f1/PER."""
    return {name: value for name, value in metrics.items() if "/" not in name}


def _figure(name: str, value: float) -> str:
    return f"{value:.4g}" if name == "rmse" else f"{value:.2%}"


def print_summary(result: object) -> None:
    out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    match result:
        case CompressResult():
            out.print(_before_and_after(result), *_verdict(result), sep="\n")
        case ProfileResult():
            out.print(*profile_tables(result), sep="\n")
        case CheckResult():
            out.print(_findings(result))
            if result.labels:
                out.print(_label_counts(result.labels))
        case FinetuneResult():
            out.print(_metrics_table(_by_data(result)))
            out.print(
                f"{result.steps:,} steps in {result.train_seconds:,.0f} s, "
                f"{result.examples_per_second:,.0f} examples/s. Kept the weights of step {result.best_step:,}."
            )
        case EvaluateResult():
            out.print(_metrics_table({f"{result.examples:,} examples ({result.backend})": result.metrics}))
        case ExportResult(relative_error=None):
            out.print(f"Wrote model.safetensors, {_megabytes(result.bytes)}.")
        case ExportResult():
            out.print(
                f"Wrote model.onnx, {_megabytes(result.bytes)}. "
                f"The relative error of its logits beside PyTorch's is {result.relative_error:.2g}."
            )


def _by_data(scores: Scores) -> dict[str, Metrics]:
    evaluations = scores.metrics_by_file or {"eval": scores.metrics}
    return {name: metrics for name, metrics in [*evaluations.items(), ("test", scores.test_metrics)] if metrics}


def _table(*headings: str) -> Table:
    table = Table("", *headings, box=box.SIMPLE_HEAD, pad_edge=False)
    for column in table.columns[1:]:
        column.justify = "right"
    return table


def _metrics_table(rows: dict[str, Metrics]) -> Table:
    names = list(_overall(next(iter(rows.values()))))
    table = _table(*names)
    for data, metrics in rows.items():
        table.add_row(printable(data), *(_figure(name, metrics[name]) for name in names))
        for kind in dict.fromkeys(name.partition("/")[2] for name in metrics if "/" in name):
            table.add_row(f"  {printable(kind)}", *(_figure(name, metrics[f"{name}/{kind}"]) for name in names))
    return table


def _findings(result: CheckResult) -> Table:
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
        fate = "covered by windows" if result.task == "tagging" else "cut"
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


def _label_counts(counts: dict[str, int]) -> Table:
    """Of many labels, the commonest and the rarest: those are the ones to look at."""
    table, total, half = _table("count", "share"), sum(counts.values()), MOST_LABELS_SHOWN // 2
    ranked = sorted(counts, key=lambda name: -counts[name])
    rows = [(printable(name[:60]), f"{counts[name]:,}", f"{counts[name] / total:.1%}") for name in ranked]
    if len(rows) > MOST_LABELS_SHOWN + 1:
        rows[half:-half] = [(f"... {len(rows) - 2 * half:,} more", "", "")]
    for row in rows:
        table.add_row(*row)
    return table


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def _before_and_after(result: CompressResult) -> Table:
    before, after = result.before, result.after
    table = _table("before (fp32)", f"after ({'int8' if result.int8 else 'fp32'})", "change")
    for data, metrics in _by_data(before).items():
        name, old = next(iter(metrics.items()))
        new = _by_data(after)[data][name]
        table.add_row(f"{name}, {printable(data)}", f"{old:.2%}", f"{new:.2%}", f"{100 * (new - old):+.2f} points")
    table.add_row("size", _megabytes(before.bytes), _megabytes(after.bytes), f"{before.bytes / after.bytes:.1f}x")
    rates = (f"{side.examples_per_second:,.0f}/s" for side in (before, after))
    table.add_row("throughput", *rates, f"{result.speedup:.1f}x")
    latencies = (f"{side.latency_ms:,.2f} ms" for side in (before, after))
    table.add_row("latency", *latencies, f"{before.latency_ms / after.latency_ms:.1f}x")
    return table


def _verdict(result: CompressResult) -> list[str]:
    if result.drop_metric == "pearson":
        lines = [f"Their values on the evaluation rows have a correlation of {result.agreement:.3f}."]
    else:
        lines = [f"Both give the same answer on {result.agreement:.1%} of the evaluation rows."]
    if result.drop_interval:
        low, high = (100 * end for end in result.drop_interval)
        lines.append(f"The drop in {result.drop_metric} is between {low:.1f} and {high:.1f} points (95% interval).")
    return lines if result.target_met else [*lines, "The target was not met. This is the best model found."]
