"""Puts a compression's result into words and figures, for the terminal, the page and the card."""

from collections.abc import Iterator

from rich.console import RenderableType

from bertsmith.report.compression import text
from bertsmith.report.quantities import by_data, metric_title, overall, overall_by_name, score, size
from bertsmith.report.terminal import figures_table, one_line
from bertsmith.results import CompressResult, Shape

Row = tuple[str, str, str, str]  # what is compared, before, after, and the change

MOST_RARE_CLASSES = 5
STANDINGS = {True: "accepted", False: "refused", None: "not judged"}


def times(factor: float) -> str:
    return f"{factor:.1f}x"


def headline(result: CompressResult) -> str:
    if not result.after.beats_constant:
        return "a failed model, which is no better than a constant"
    name, (old, new) = score_name(result), end_scores(result)
    quality = f"{name} from {old:.2%} to {new:.2%}" if has_labels(result) else f"{new:.2%} {name}"
    return f"{times(result.speedup)} the throughput, {quality}"


def comparison_headings(result: CompressResult) -> tuple[str, str, str]:
    return "before (fp32)", f"after ({'int8' if result.int8 else 'fp32'})", "change"


def comparison(result: CompressResult, *, naming_files: bool = False) -> list[Row]:
    named = by_data if naming_files else overall_by_name
    before, after = result.before, result.after
    rows = []
    for data, metrics in named(before).items():
        name, old = next(iter(metrics.items()))
        rows.append(_score_row(f"{name}, {data}", name, old, named(after)[data][name]))
        if before.positive_label is not None and name != "f1":
            title = f"{metric_title('f1', before.positive_label)}, {data}"
            rows.append(_score_row(title, "f1", metrics["f1"], named(after)[data]["f1"]))
    for label, (count, old, new) in list(result.rare_classes.items())[:MOST_RARE_CLASSES]:
        rows.append(_score_row(f"recall of {label}, {_counted(count, 'row')}", "recall", old, new))
    old_rate, new_rate = (f"{side.examples_per_second:,.0f}/s" for side in (before, after))
    old_latency, new_latency = (f"{side.latency_ms:,.2f} ms" for side in (before, after))
    return [
        *rows,
        _size_row("size", before.bytes, after.bytes),
        ("throughput", old_rate, new_rate, times(result.speedup)),
        ("latency", old_latency, new_latency, times(before.latency_ms / after.latency_ms)),
    ]


def verdict(result: CompressResult) -> list[str]:
    if result.drop_metric == "pearson":
        lines = [f"Their values on the evaluation rows have a correlation of {result.agreement:.3f}."]
    else:
        lines = [f"Both give the same answer on {result.agreement:.1%} of the evaluation rows."]
    if result.drop_interval:
        low, high = (100 * end for end in result.drop_interval)
        lines.append(f"The drop in {result.drop_metric} is between {low:.1f} and {high:.1f} points (95% interval).")
    return lines if result.target_met else [*lines, "The target was not met. This is the best model found."]


def has_labels(result: CompressResult) -> bool:
    return bool(result.before.metrics)


def score_name(result: CompressResult) -> str:
    """What a candidate's score measures."""
    if has_labels(result):
        return result.drop_metric
    return f"{'correlation' if result.drop_metric == 'pearson' else 'agreement'} with the original"


def end_scores(result: CompressResult) -> tuple[float, float]:
    """The original's and the shipped file's, on the candidates' scale."""
    if has_labels(result):
        return result.before.metrics[result.drop_metric], result.after.metrics[result.drop_metric]
    return 1.0, result.agreement


def what_is_left(result: CompressResult) -> str:
    left = _counts(result.heads, result.widths)
    if result.original is None:
        return f"Left: {_listed(left)}."
    whole = _counts(result.original.heads, result.original.widths)
    if result.layers is None:
        return f"The student has {_listed(left)}; the original had {_listed(whole)}."
    if result.compressed and result.compressed.hidden_size != result.original.hidden_size:
        left["hidden dimension"], whole["hidden dimension"] = result.compressed.hidden_size, result.original.hidden_size
    return f"Left: {', '.join(f'{left[unit]:,} of {_counted(whole[unit], unit)}' for unit in left)}."


def training(result: CompressResult) -> str:
    seconds = result.train_seconds
    taken = f"{seconds:,.0f} s" if seconds < 120 else f"{seconds / 60:,.1f} min"
    return f"Compression trained for {_counted(result.steps, 'step')} in {taken}."


def is_packed(shape: Shape | None) -> bool:
    return shape is not None and any(bits != 32 for bits in shape.bits)


def is_sparse(shape: Shape | None) -> bool:
    return shape is not None and any(density != 1 for density in shape.density)


def storage(original: Shape, compressed: Shape) -> tuple[Row, Row]:
    """The weights file, and the vocabulary."""
    old, new = original.vocab_size, compressed.vocab_size
    return (
        _size_row("weights file", original.weights_bytes, compressed.weights_bytes),
        ("vocabulary", f"{old:,} tokens", f"{new:,} tokens", times(old / new)),
    )


def cleaning(result: CompressResult) -> list[Row]:
    """The main metric comes first."""
    before, after = overall(result.metrics_before_cleaning or {}), result.metrics_after_cleaning or {}
    return [_score_row(name, name, old, after[name]) for name, old in before.items() if name in after]


def _counts(heads: tuple[int, ...], widths: tuple[int, ...]) -> dict[str, int]:
    return {"layer": len(heads), "head": sum(heads), "neuron": sum(widths)}


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(_counted(count, unit) for unit, count in counts.items())


def _counted(count: int, unit: str) -> str:
    return f"{count:,} {unit}{'' if count == 1 else 's'}"


def _score_row(title: str, name: str, old: float, new: float) -> Row:
    change = f"{new - old:+.3g}" if name == "rmse" else f"{100 * (new - old):+.2f} points"
    return title, score(name, old), score(name, new), change


def _size_row(title: str, old: int, new: int) -> Row:
    return title, size(old), size(new), times(old / new)


def compress_summary(result: CompressResult) -> list[RenderableType]:
    """The verdict comes last, where the eye rests in a terminal."""
    table = figures_table(*text.comparison_headings(result))
    for row in text.comparison(result, naming_files=True):
        table.add_row(*map(one_line, row))
    return [table, *_what_was_done(result), *text.verdict(result)]


def _what_was_done(result: CompressResult) -> Iterator[str]:
    yield text.what_is_left(result)
    if (original := result.original) and (compressed := result.compressed):
        weights, vocabulary = text.storage(original, compressed)
        if original.vocab_size != compressed.vocab_size:
            yield _change(vocabulary)
        if original.vocab_size != compressed.vocab_size or text.is_packed(compressed) or text.is_sparse(compressed):
            yield _change(weights)
    if result.steps:
        yield text.training(result)
    for name, before, after, _ in text.cleaning(result)[:1]:
        yield f"The {name} is {before} before cleaning and {after} after."


def _change(row: text.Row) -> str:
    name, before, after, change = row
    return f"The {name} went from {before} to {after} ({change})."
