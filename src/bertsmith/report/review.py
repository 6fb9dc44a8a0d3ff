"""What `audit` and `evaluate --against` print below their scores."""

from collections.abc import Iterator, Mapping, Sequence

from rich import box
from rich.table import Column, Table

from bertsmith.report.terminal import figures_table, one_line
from bertsmith.results import AuditResult, ClassChange, Difference, EvaluateResult

MAX_CLASSES_SHOWN = 16
MAX_ROWS_SHOWN = 8
MAX_NAME = 60


def audit_summary(result: AuditResult) -> Iterator[str | Table]:
    if not result.beats_constant:
        yield (
            "The labels could not be learned from the texts, so the ranking says little. Check the text and label "
            "columns, or give another --model."
        )
        return
    if not result.suspects:
        yield "No label stands out as wrong. The file starts with the most doubtful."
        return
    if result.confusions:
        names = Column("label", overflow="fold"), Column("suggested", overflow="fold")
        table = Table(*names, Column("count", justify="right"), box=box.SIMPLE_HEAD, pad_edge=False)
        for label, suggested, count in result.confusions:
            table.add_row(*(one_line(name[:MAX_NAME]) or "(absent)" for name in (label, suggested)), f"{count:,}")
        yield table
    yield (
        f"Suspects: {result.suspects:,} of {result.examples:,} ({result.suspects / result.examples:.1%}), at the top "
        "of the file. Read down from there until most labels are right."
    )


def comparison_summary(result: EvaluateResult) -> Iterator[str | Table]:
    assert result.difference
    if changed := {name: each for name, each in (result.classes or {}).items() if each.f1 != each.against_f1}:
        yield _classes_table(changed)
    yield f"On {result.examples:,} examples, {_describe(result.difference)}"
    if unseen := result.unseen_difference:
        yield f"On {unseen.examples:,} that neither was trained on, {_describe(unseen)}"
    yield f"Fixed: {_list_rows(result.fixed_rows or ())}. Broken: {_list_rows(result.broken_rows or ())}."


def _describe(difference: Difference) -> str:
    low, high = difference.interval
    verdict = "this model is better" if low > 0 else "this model is worse" if high < 0 else "that may be chance"
    return (
        f"{difference.metric} changes by {100 * difference.value:+.2f} points "
        f"(95% interval {100 * low:+.2f} to {100 * high:+.2f}): {verdict}."
    )


def _list_rows(rows: Sequence[int]) -> str:
    first = ", ".join(map(str, rows[:MAX_ROWS_SHOWN])) + ", ..." * (len(rows) > MAX_ROWS_SHOWN)
    return f"{len(rows):,} (row{'s' * (len(rows) > 1)} {first})" if rows else "0"


def _classes_table(changes: Mapping[str, ClassChange]) -> Table:
    """Tabulate the classes' changes. Of many, show the greatest losses and gains."""
    table, half = figures_table("count", "f1", "the other's", "change"), MAX_CLASSES_SHOWN // 2
    rows = [
        (
            one_line(name[:MAX_NAME]),
            f"{each.count:,}",
            f"{each.f1:.1%}",
            f"{each.against_f1:.1%}",
            f"{100 * (each.f1 - each.against_f1):+.1f}",
        )
        for name, each in changes.items()
    ]
    if len(rows) > MAX_CLASSES_SHOWN + 1:
        rows[half:-half] = [(f"... {len(rows) - 2 * half:,} more", "", "", "", "")]
    for row in rows:
        table.add_row(*row)
    return table
