"""Puts a compression's result into words and figures, for the terminal, the page and the card."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from bertsmith.report.compression import search
from bertsmith.report.confidence import describe_confidence
from bertsmith.report.quantities import by_data, by_numbered_data, format_score, format_size, metric_title, overall
from bertsmith.report.terminal import figures_table, one_line
from bertsmith.results import CompressResult, Shape

Row = tuple[str, str, str, str]  # what is compared, before, after, and the change

MAX_RARE_CLASSES = 5
VERDICTS = {True: "accepted", False: "refused", None: "not judged"}


def times(factor: float) -> str:
    return f"{factor:.1f}x"


def headline(result: CompressResult) -> str:
    """State the gain in speed and the score, which is the test file's where there is one."""
    if not result.after.beats_constant:
        return "Failed: no better than a constant"
    speed, name = f"{times(end_to_end_speedup(result) or result.speedup)} as fast", result.drop_metric
    if (old := result.before.test_metrics) and (new := result.after.test_metrics):
        name = _test_metric(result)
        return f"{speed}, test {search.title(name)} from {old[name]:.2%} to {new[name]:.2%}"
    original, shipped = end_scores(result)
    quality = (
        f"{search.title(name)} from {original:.2%} to {shipped:.2%}"
        if has_labels(result)
        else f"{shipped:.2%} {score_name(result)}"
    )
    return f"{speed}, {quality}, on rows that also chose the model"


def _test_metric(result: CompressResult) -> str:
    """Name the test file's metric. An embedder's may have judgments though the evaluation rows have none."""
    return next(iter(result.after.test_metrics or ())) if result.search else result.drop_metric


def end_to_end_speedup(result: CompressResult) -> float | None:
    """Return the gain from text to answer, if that was timed."""
    old, new = result.before.texts_per_second, result.after.texts_per_second
    return new / old if old and new else None


def uncertainty(result: CompressResult) -> list[str]:
    """Say how far the headline's scores can be trusted."""
    lines = []
    if interval := result.test_drop_interval or result.drop_interval:
        low, high = (100 * end for end in interval)
        name = (
            f"test {search.title(_test_metric(result))}"
            if result.test_drop_interval
            else search.title(result.drop_metric)
        )
        lines.append(f"The drop in {name} is between {low:.1f} and {high:.1f} points (95% interval).")
    if not result.after.test_metrics:
        needed = "queries with judgments" if result.search else "a labelled file"
        lines.append(f"New rows may score lower: to measure that, give --test {needed}.")
    return lines


def what_was_shipped(result: CompressResult) -> list[str]:
    """Say what model.onnx holds."""
    if not ships_encoder(result):
        return ["Shipped: a student without attention, which answers every row.", *search.query_side(result)]
    if result.method == "cascade":
        rows = f"{result.held_out_texts:,} held-out texts" if result.held_out_texts else "the evaluation rows"
        shipped = f"a cascade. Its student defers {percent(result.deferred)} of {rows} to an encoder"
    else:
        shipped = f"an encoder in {_precision(result)}"
    return [f"Shipped: {shipped}.", what_is_left(result), *search.query_side(result)]


def speeds(result: CompressResult) -> list[str]:
    """Give the shipped model's speeds in sentences, for a card, which has no table of them."""
    after = result.after
    lines = [f"Its graph runs {after.examples_per_second:,.0f} rows a second."]
    if result.all_deferred_per_second:
        lines.append(f"If every row were deferred, it would run {result.all_deferred_per_second:,.0f}.")
    if after.texts_per_second:
        verb = "embed" if result.search else "predict"
        lines.append(f"From text to answer, `{verb}` takes {after.texts_per_second:,.0f} texts a second.")
    return lines


def ships_encoder(result: CompressResult) -> bool:
    return result.method != "student"


def percent(share: float) -> str:
    """Format a share in whole percent, unless that would hide that it is neither none nor all."""
    return f"{100 * share:.2g}%" if 0 < share < 0.01 else f"{share:.1%}" if 0.99 < share < 1 else f"{share:.0%}"


def comparison_headings(result: CompressResult) -> tuple[str, str, str]:
    return "before (fp32)", f"after ({_precision(result) if result.method == 'prune' else result.method})", "change"


def comparison(result: CompressResult, *, naming_files: bool = False) -> list[Row]:
    """Compare the original with the shipped model. The --eval files are numbered, unless `naming_files`."""
    named = by_data if naming_files else by_numbered_data
    before, after = result.before, result.after
    rows = []
    for data, metrics in named(before).items():
        for name in search.both_views(metrics) if result.search else list(metrics)[:1]:
            rows.append(_score_row(f"{search.title(name)}, {data}", name, metrics[name], named(after)[data][name]))
        if before.positive_label is not None and name != "f1":
            title = f"{metric_title('f1', before.positive_label)}, {data}"
            rows.append(_score_row(title, "f1", metrics["f1"], named(after)[data]["f1"]))
    for label, (count, old, new) in list(result.rare_classes.items())[:MAX_RARE_CLASSES]:
        rows.append(_score_row(f"recall of {label}, {_format_count(count, 'row')}", "recall", old, new))
    rows.append(_size_row("size", before.bytes, after.bytes))
    if before.texts_per_second and after.texts_per_second:
        rows.append(_speed_row("text in, answer out", before.texts_per_second, after.texts_per_second))
    rows.append(_speed_row("throughput of the graph", before.examples_per_second, after.examples_per_second))
    if result.all_deferred_per_second:
        rows.append(
            _speed_row("if every row were deferred", before.examples_per_second, result.all_deferred_per_second)
        )
    old_latency, new_latency = (f"{side.latency_ms:,.2f} ms" for side in (before, after))
    rows.append(("latency", old_latency, new_latency, times(before.latency_ms / after.latency_ms)))
    return [*rows, *_query_side_rows(result)]


def _query_side_rows(result: CompressResult) -> Iterator[Row]:
    side, before = result.search and result.search.query_side, result.before
    if side and side.original_per_second and side.per_second:
        for data, old, new in (
            ("eval", before.metrics, side.metrics),
            ("test", before.test_metrics, side.test_metrics),
        ):
            if not (old and new):
                continue
            for name in search.both_views(old):
                yield _score_row(f"student's queries: {search.title(name)}, {data}", name, old[name], new[name])
        yield _speed_row("student's queries: text in, vector out", side.original_per_second, side.per_second)


def agreement(result: CompressResult) -> str:
    if result.search:
        return " ".join(search.how_scored(result))
    if result.drop_metric == "pearson":
        return f"Their values on the evaluation rows have a correlation of {result.agreement:.3f}."
    if result.drop_metric == "mrr@10":
        return f"Both put the same passage first for {result.agreement:.1%} of the evaluation queries."
    return f"Both give the same answer on {result.agreement:.1%} of the evaluation rows."


def baseline(result: CompressResult) -> list[str]:
    """Say what the TF-IDF baseline gives, on the same rows as the headline."""
    if not (linear := result.baseline):
        return []
    name, score = result.drop_metric, linear.score if linear.test_score is None else linear.test_score
    sample = f", on {percent(linear.training_share)} of the training rows," if linear.training_share < 0.995 else ""
    return [
        f"A TF-IDF baseline{sample} has {'' if linear.test_score is None else 'test '}{name} {score:.2%} "
        f"at {linear.texts_per_second:,.0f} texts a second."
    ]


def missed_target(result: CompressResult) -> list[str]:
    return [] if result.target_met else ["The target was not met. This is the best model found."]


def has_labels(result: CompressResult) -> bool:
    return bool(result.before.metrics)


def score_name(result: CompressResult) -> str:
    """Name what a candidate's score measures."""
    if has_labels(result):
        return search.title(result.drop_metric)
    return f"{'correlation' if result.drop_metric == 'pearson' else 'agreement'} with the original"


def end_scores(result: CompressResult) -> tuple[float, float]:
    """Return the scores of the original and of the shipped model, on the candidates' scale."""
    if has_labels(result):
        return result.before.metrics[result.drop_metric], result.after.metrics[result.drop_metric]
    return 1.0, result.agreement


def what_is_left(result: CompressResult) -> str:
    """Count the encoder's layers, heads and neurons, beside the original's."""
    left = _counts(result.heads, result.widths)
    if result.original is None:
        return f"The encoder has {_format_counts(left)}."
    whole = _counts(result.original.heads, result.original.widths)
    if result.layers is None:
        return f"The encoder has {_format_counts(left)}; the original had {_format_counts(whole)}."
    if result.compressed and result.compressed.hidden_size != result.original.hidden_size:
        left["hidden dimension"], whole["hidden dimension"] = result.compressed.hidden_size, result.original.hidden_size
    return f"The encoder keeps {', '.join(f'{left[unit]:,} of {_format_count(whole[unit], unit)}' for unit in left)}."


def training(result: CompressResult) -> str:
    seconds = result.train_seconds
    taken = f"{seconds:,.0f} s" if seconds < 120 else f"{seconds / 60:,.1f} min"
    return f"Compression trained for {_format_count(result.steps, 'step')} in {taken}."


def is_packed(shape: Shape | None) -> bool:
    return shape is not None and any(bits != 32 for bits in shape.bits)


def is_sparse(shape: Shape | None) -> bool:
    return shape is not None and any(density != 1 for density in shape.density)


def storage(original: Shape, compressed: Shape) -> tuple[Row, Row]:
    """Compare the weights files and the vocabularies."""
    old, new = original.vocab_size, compressed.vocab_size
    return (
        _size_row("weights file", original.weights_bytes, compressed.weights_bytes),
        ("vocabulary", f"{old:,} tokens", f"{new:,} tokens", times(old / new)),
    )


def cleaning(result: CompressResult) -> list[Row]:
    """Compare the metrics before and after cleaning, the main one first."""
    before, after = overall(result.metrics_before_cleaning or {}), result.metrics_after_cleaning or {}
    return [_score_row(name, name, old, after[name]) for name, old in before.items() if name in after]


def _counts(heads: tuple[int, ...], widths: tuple[int, ...]) -> dict[str, int]:
    return {"layer": len(heads), "head": sum(heads), "neuron": sum(widths)}


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(_format_count(count, unit) for unit, count in counts.items())


def _format_count(count: int, unit: str) -> str:
    return f"{count:,} {unit}{'' if count == 1 else 's'}"


def _score_row(title: str, name: str, old: float, new: float) -> Row:
    change = f"{new - old:+.3g}" if name == "rmse" else f"{100 * (new - old):+.2f} points"
    return title, format_score(name, old), format_score(name, new), change


def _size_row(title: str, old: int, new: int) -> Row:
    return title, format_size(old), format_size(new), times(old / new)


def _speed_row(title: str, old: float, new: float) -> Row:
    return title, f"{old:,.0f}/s", f"{new:,.0f}/s", times(new / old)


def _precision(result: CompressResult) -> str:
    return "int8" if result.int8 else "fp32"


def compress_summary(result: CompressResult) -> list[RenderableType]:
    """Lay out the result for the terminal. The headline comes last, where the eye rests."""
    table = figures_table(*comparison_headings(result))
    for row in comparison(result, naming_files=True):
        table.add_row(*map(one_line, row))
    details = [*what_was_shipped(result), *_what_was_done(result), agreement(result), *baseline(result)]
    details += describe_confidence(result.after)
    return [table, *details, "", Text(f"{headline(result)}.", "bold"), *uncertainty(result), *missed_target(result)]


def _what_was_done(result: CompressResult) -> Iterator[str]:
    if ships_encoder(result) and (original := result.original) and (compressed := result.compressed):
        weights, vocabulary = storage(original, compressed)
        if original.vocab_size != compressed.vocab_size:
            yield _describe_change(vocabulary)
        if original.vocab_size != compressed.vocab_size or is_packed(compressed) or is_sparse(compressed):
            yield _describe_change(weights)
    if result.steps:
        yield training(result)
    for name, before, after, _ in cleaning(result)[:1]:
        yield f"The {name} is {before} before cleaning and {after} after."


def _describe_change(row: Row) -> str:
    name, before, after, change = row
    return f"The {name} went from {before} to {after} ({change})."
