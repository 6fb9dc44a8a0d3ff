"""Read a file as labelled examples, or as a stream of texts to predict on."""

import logging
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from bertsmith.data.formats.delimited import count_filled
from bertsmith.data.formats.files import Row
from bertsmith.data.formats.header import fold, quote_names
from bertsmith.data.formats.table import ListCell, SourceLines, Table, UnusableCell, format_count
from bertsmith.data.schema.class_ids import find_id_names
from bertsmith.data.schema.columns import Columns, holds_lists, label_column, named, text_columns
from bertsmith.data.schema.label_cells import LabelCells, parse_labels, parse_list, parse_quoted_list
from bertsmith.data.schema.labels import are_integers
from bertsmith.data.schema.opening import Schema, open_with_schema
from bertsmith.data.schema.task_inference import infer_label_kind
from bertsmith.errors import InputError
from bertsmith.options import DataOptions
from bertsmith.registry import DEFAULT_TASK, LabelKind, TaskName, label_kind, task_for

log = logging.getLogger(__name__)

LONG_SENTENCE = 200

Text = tuple[str, ...]  # one text, a pair, or Words


class Words(tuple[str, ...]):
    """A sentence to tag that is already split into words."""

    __slots__ = ()


@dataclass(frozen=True)
class Examples:
    """The texts and labels of one file, in memory."""

    source: str  # the file's name, for messages
    columns: Columns
    texts: list[Text]
    # By task: a class, a number, a tuple of classes, or a tuple of tags. None if they were not required and are absent.
    labels: list[Any] | None
    task: TaskName = DEFAULT_TASK
    left_out: int = 0
    source_lines: SourceLines = field(default=SourceLines(), compare=False)
    class_order: Sequence[str] = ()  # where the classes have ids, a new model keeps their order

    def place(self, row: int) -> str:
        """Return an example's file and line, for messages."""
        return f"{self.source}, {self.source_lines.of(row)}"


class TextRow(NamedTuple):
    """One row of a file that is streamed."""

    text: Text
    place: str  # the file and the line, for messages
    cells: list[str]  # all of the row's


def read_examples(
    path: str | Path, options: DataOptions, schema: Schema | None = None, *, require_labels: bool = True
) -> Examples:
    """Read the rows that have a text and a label, and infer the columns and the task where they are not given."""
    with open_with_schema(path, options, schema or Schema(), labelled=True) as (table, options, schema):
        if not table.sample and not table.plain and str(path) != "-":
            raise InputError(f"{table.source} has a header but no rows. Add one example a row.")
        text = text_columns(table, options, schema.columns)
        label = label_column(table, options, schema.columns, text, required=require_labels)
        kind = label_kind(schema.task) or (LabelKind.TAGS if _is_tagged(table, text, label) else None)
        tagging = kind is LabelKind.TAGS
        indices = text if label is None else [*text, label]
        lists = indices if tagging else indices[len(text) :]
        rows = [(row[0], pick_cells(table, row, indices, lists)) for row in table.rows if count_filled(row[1])]
    if label is not None and not require_labels and not any(cells[-1].strip() for _, cells in rows):
        label, rows = None, [(number, cells[:-1]) for number, cells in rows]
    columns = named(table, text, label)
    log_columns(table, columns)
    usable, headers = _split_off_unusable(rows, columns, header=not (options.no_header or table.plain))
    labels: dict[int, Any] | None = None
    id_names: list[str] = []
    if label is not None:
        id_names = find_id_names(table, label, options, schema)
        column = LabelCells(
            table.source, columns.label or "", [], SourceLines(table.unit), options.separator, schema.classes
        )
        try:
            kind, labels = _read_labels(usable, replace(column, id_names=id_names), kind, trained=bool(schema.task))
        except InputError as error:
            if require_labels or options.label is not None or options.classes or not schema.task or not schema.classes:
                raise
            log.warning(f"The column {columns.label!r} is not used. {error}")
    if labels is None or not (labels or require_labels):  # a test split has -1 in every row
        columns, labels = replace(columns, label=None), None
    kept = usable if labels is None else [row for row in usable if row[0] in labels]
    _report_left_out(table, columns, rows, kept, headers)
    examples = Examples(
        table.source,
        columns,
        [_parse_sentence(row[0], split=label is not None) if tagging else tuple(row[: len(text)]) for _, row in kept],
        None if labels is None else list(labels.values()),
        schema.task or (task_for(kind) if kind else DEFAULT_TASK),
        left_out=len(rows) - len(kept),
        source_lines=SourceLines(table.unit, array("q", (number for number, _ in kept))),
        class_order=id_names if (options.classes or kind is LabelKind.CLASS) and not are_integers(id_names) else (),
    )
    if tagging and examples.labels:
        _check_tags(examples, examples.labels)
    return examples


def without_labels(examples: Examples, reason: str) -> Examples:
    """Drop the labels with a warning, so that a column that is not the model's cannot stop work that needs none."""
    log.warning(f"The column {examples.columns.label!r} is not used. {reason}")
    return replace(examples, labels=None, columns=replace(examples.columns, label=None))


def stream_texts(path: str | Path, options: DataOptions, schema: Schema | None = None) -> Iterator[Text]:
    """Yield the text of every row, without holding the file in memory."""
    return (row.text for row in stream_rows(path, options, schema or Schema()))


def stream_rows(path: str | Path, options: DataOptions, schema: Schema) -> Iterator[TextRow]:
    """Yield every row with its text and its place in the file."""
    with open_rows(path, options, schema) as (_, _, rows):
        yield from rows


@contextmanager
def open_rows(
    path: str | Path, options: DataOptions, schema: Schema
) -> Iterator[tuple[Table, list[int], Iterator[TextRow]]]:
    """Yield the table, its text columns, and all its rows, empty ones too, so that answers line up with the input."""
    with open_with_schema(path, options, schema, labelled=False) as (table, options, schema):
        text = text_columns(table, options, schema.columns)
        log_columns(table, named(table, text, None))
        yield table, text, _text_rows(table, text, schema)


def _text_rows(table: Table, text: Sequence[int], schema: Schema) -> Iterator[TextRow]:
    tagging = label_kind(schema.task) is LabelKind.TAGS
    empty, tabs = 0, 0
    for row in table.rows:
        cells = pick_cells(table, row, text, text if tagging else ())
        empty += count_filled(cells) < len(cells)
        if table.plain and not schema.columns and not tagging and "\t" in cells[0].strip() and (tabs := tabs + 1) == 1:
            log.warning(f"{table.source}: a line with a tab is one text. For pairs, add --no-header --text 1 --text 2.")
        # An entity's offsets count from the start of the cell, spaces and all.
        texts = _parse_sentence(cells[0], split=False) if tagging else tuple(map(str.strip, cells))
        yield TextRow(texts, f"{table.source}, {table.unit} {row[0]}", row[1])
    if empty:
        log.warning(f"{table.source}: the text is empty in {empty:,} of the rows. They are answered all the same.")


def pick_cells(table: Table, row: Row, columns: Sequence[int], may_be_lists: Sequence[int]) -> list[str]:
    """Return a row's cells in `columns`. Refuse one that is not text, or a list outside `may_be_lists`."""
    number, cells = row
    picked = []
    for index in columns:
        cell = cells[index]
        if isinstance(cell, ListCell) and index not in may_be_lists and _is_codes(cell):
            cell = str(cell)
        if isinstance(cell, UnusableCell) or (isinstance(cell, ListCell) and index not in may_be_lists):
            held = "a list" if isinstance(cell, ListCell) else cell
            raise InputError(
                f"{table.source}, {table.unit} {number}: {table.names[index]!r} holds {held}. Make it one plain string."
            )
        picked.append(cell)
    return picked


def _is_codes(cell: str) -> bool:
    return isinstance(cell, ListCell) and all(map(str.isdecimal, cell.items))


def _is_tagged(table: Table, text: Sequence[int], label: int | None) -> bool:
    """Tell whether the texts are lists of words to tag. Lists of integer codes are only if each code has a label."""
    if len(text) > 1 or not holds_lists(table, text[0]):
        return False
    rows = [cells for _, cells in table.sample if cells[text[0]]]
    if not all(_is_codes(cells[text[0]]) for cells in rows):
        return True
    alike = (label is not None and len(cells[label].split()) == len(cells[text[0]].split()) for cells in rows)
    return 2 * sum(alike) > len(rows)


def _parse_sentence(cell: str, *, split: bool) -> Text:
    """Return a sentence to tag: as `Words` if the cell is a list or `split` is set, and otherwise as one text."""
    words = parse_quoted_list(cell)
    return Words(words) if words is not None else Words(cell.split()) if split else (cell,)


def _split_off_unusable(rows: Sequence[Row], columns: Columns, *, header: bool) -> tuple[list[Row], list[int]]:
    """Strip the cells. Return the rows that have a text, and the numbers of those that repeat the header."""
    names = [fold(name) for name in (*columns.text, columns.label) if name is not None]
    usable, headers = [], []
    for row in rows:
        number, cells = row
        cells[:] = (cell if isinstance(cell, ListCell) else cell.strip() for cell in cells)
        if header and fold(cells[-1]) == names[-1] and list(map(fold, cells)) == names:
            headers.append(number)  # as in files that were concatenated
        elif all(cells[: len(columns.text)]):
            usable.append(row)
    return usable, headers


def _read_labels(
    rows: Sequence[Row], column: LabelCells, kind: LabelKind | None, *, trained: bool
) -> tuple[LabelKind | None, dict[int, Any]]:
    """Return the kind of label, and each labelled row's label by the row's number. `column` has no cells yet."""

    def column_of(chosen: Sequence[Row]) -> LabelCells:
        source_lines = replace(column.source_lines, numbers=array("q", (number for number, _ in chosen)))
        return replace(column, cells=[cells[-1] for _, cells in chosen], source_lines=source_lines)

    # SNLI and MNLI have a dash where the annotators did not agree.
    blank = ("", "-") if fold(column.column) == "gold_label" else ("",)
    given = column_of([row for row in rows if isinstance(row[1][-1], ListCell) or row[1][-1] not in blank])
    if not given.cells:
        return kind, {}
    kind = kind or infer_label_kind(given)
    # With several labels an empty cell says that none applies, unless the file has empty lists to say that.
    if kind is LabelKind.CLASSES and (empty := len(rows) - len(given.cells)) and not _has_empty_list(given.cells):
        log.info(
            f"{column.where}: an empty cell is taken to mean that no class applies ({format_count(empty, 'row')})."
        )
        given = column_of(rows)
    labels = parse_labels(given if trained else replace(given, classes=()), kind)
    return kind, {at: label for at, label in zip(given.source_lines.numbers, labels, strict=True) if label is not None}


def _has_empty_list(cells: Sequence[str]) -> bool:
    return any(items is not None and not items for items in map(parse_list, set(cells)))


def _report_left_out(
    table: Table, columns: Columns, rows: Sequence[Row], kept: Sequence[Row], headers: Sequence[int]
) -> None:
    source = table.source
    if not kept:
        needed = "a text" if columns.label is None else f"both a text and a label ({columns.label!r})"
        raise InputError(f"{source} has no row with {needed}. Fill it in, or choose columns with --text and --label.")
    missing = "an empty text" if columns.label is None else "an empty text or label"
    incomplete = sorted({number for number, _ in rows}.difference((number for number, _ in kept), headers))
    for reason, numbers in ((missing, incomplete), ("the header again", headers)):
        if numbers:
            where = SourceLines(table.unit, numbers).of(*range(len(numbers)))
            log.warning(f"{source}: left out {format_count(len(numbers), 'row')} with {reason} ({where}).")


def _check_tags(examples: Examples, labels: Sequence[Sequence[str]]) -> None:
    if len(labels) == 1 and len(labels[0]) > LONG_SENTENCE:
        log.warning(f"{examples.source} is read as one sentence. If it has more, put a blank line after each.")
    for row, (words, tags) in enumerate(zip(examples.texts, labels, strict=True)):
        if len(words) != len(tags):
            raise InputError(
                f"{examples.place(row)}: {format_count(len(words), 'word')} but "
                f"{format_count(len(tags), 'tag')}. Tagging needs one tag for each word."
            )


def log_columns(table: Table, columns: Columns) -> None:
    """Log which columns are read."""
    if not table.plain:
        label = "" if columns.label is None else f", labels from {columns.label!r}"
        log.info(f"{table.source}: text from {quote_names(columns.text)}{label}.")
