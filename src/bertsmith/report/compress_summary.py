"""A compression, as the command prints it for people."""

from collections.abc import Iterator

from rich.console import RenderableType

from bertsmith.report import compress_text as text
from bertsmith.report.tables import figures_table
from bertsmith.report.terminal import one_line
from bertsmith.results import CompressResult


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
