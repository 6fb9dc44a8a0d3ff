"""Each verb's result, as the command prints it for people."""

from rich import box
from rich.console import Console
from rich.table import Table

from bertsmith.report.terminal import printable
from bertsmith.results import CompressResult, EvaluateResult, ExportResult, FinetuneResult, Metrics, Scores


def describe(metrics: Metrics) -> str:
    return ", ".join(f"{name} {value:.2%}" for name, value in metrics.items())


def print_summary(result: object) -> None:
    out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    match result:
        case CompressResult():
            out.print(_before_and_after(result), *_verdict(result), sep="\n")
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
    table = _table(*next(iter(rows.values())))
    for name, metrics in rows.items():
        table.add_row(printable(name), *(f"{value:.2%}" for value in metrics.values()))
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
    lines = [f"Both give the same label on {result.agreement:.1%} of the evaluation rows."]
    if result.drop_interval:
        low, high = result.drop_interval
        lines.append(f"The accuracy lost is between {100 * low:.1f} and {100 * high:.1f} points (95% interval).")
    return lines if result.target_met else [*lines, "The target was not met. This is the best model found."]
