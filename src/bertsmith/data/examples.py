"""Read a file as labelled examples, or as a stream of texts to predict on."""

import logging
import math
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain, compress, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from bertsmith.data.formats.delimited import count_filled
from bertsmith.data.formats.header import NUMBER, fold, quote_names
from bertsmith.data.formats.table import ListCell, SourceLines, Table, format_count
from bertsmith.data.schema.class_ids import find_id_names
from bertsmith.data.schema.columns import (
    Columns,
    holds_lists,
    is_document,
    label_column,
    multi_hot_columns,
    named,
    text_columns,
)
from bertsmith.data.schema.label_cells import GROUPED, LabelCells, parse_labels, parse_list, parse_quoted_list
from bertsmith.data.schema.labels import are_integers
from bertsmith.data.schema.opening import Schema, Watch, open_with_schema
from bertsmith.data.schema.reshaping import MULTI_HOT_LABELS, join_multi_hot_columns
from bertsmith.data.schema.spellings import FORMULA_ERRORS, are_codes, is_blank
from bertsmith.data.schema.task_inference import SCORE_NAMES, infer_label_kind
from bertsmith.data.schema.text_cells import TextColumns, is_codes, join_fields, pick_cell, pick_texts, rejoin_spilled
from bertsmith.errors import InputError
from bertsmith.options import DataOptions
from bertsmith.registry import DEFAULT_TASK, LabelKind, TaskName, label_kind, task_for

log = logging.getLogger(__name__)

LONG_SENTENCE = 200
CHUNK_ROWS = 256  # few, so that the rows' lists are freed before the garbage collector has to look at them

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


@dataclass(frozen=True)
class _Cells:
    """The stripped cells of the rows, by column, which is several times as fast to work on as by row."""

    numbers: Sequence[int]
    columns: list[list[str]]  # each text, and then the label if there is one

    def select(self, kept: Sequence[object]) -> "_Cells":
        """Keep the rows for which `kept` is true."""
        if all(kept):
            return self
        return _Cells(array("q", compress(self.numbers, kept)), [list(compress(each, kept)) for each in self.columns])


def read_examples(
    path: str | Path,
    options: DataOptions,
    schema: Schema | None = None,
    *,
    require_labels: bool = True,
    watch: Watch | None = None,
) -> Examples:
    """Read the rows that have a text and a label, and infer the columns and the task where they are not given."""
    with open_with_schema(path, options, schema or Schema(), labelled=True, watch=watch) as (table, options, schema):
        if not table.sample and not table.plain and str(path) != "-":
            raise InputError(f"{table.source} has a header but no rows. Add one example a row.")
        text = text_columns(table, options, schema.columns, schema.task)
        table, label = _choose_label(table, options, schema, list(chain(*text)), required=require_labels)
        kind = label_kind(schema.task) or (LabelKind.TAGS if _is_tagged(table, text, label) else None)
        tagging = kind is LabelKind.TAGS
        rows = _read_cells(rejoin_spilled(table, text, label), text, label, tagging=tagging)
    if label is not None and not require_labels and not any(map(str.strip, rows.columns[-1])):
        label, rows = None, replace(rows, columns=rows.columns[:-1])
    columns = named(table, text, label)
    log_columns(table, columns)
    kept, headers = _split_off_unusable(
        rows, columns, header=not (table.headerless or options.no_header or table.plain)
    )
    labels: list[Any] | None = None
    id_names: list[str] = []
    if label is not None:
        id_names = find_id_names(table, label, options, schema)
        lines = SourceLines(table.unit, kept.numbers)
        column = LabelCells(
            table.source,
            columns.label or "",
            kept.columns[-1],
            lines,
            options.separator,
            schema.classes,
            id_names,
            table.delimiter,
        )
        try:
            kind, labels = _read_labels(column, kind, trained=bool(schema.task))
        except InputError as error:
            if require_labels or options.label is not None or options.classes or not schema.task or not schema.classes:
                raise
            log.warning(f"The column {columns.label!r} is not used. {error}")
    labelled = [each is not None for each in labels or ()]
    if labels is None or not (any(labelled) or require_labels):  # a test split has -1 in every row
        columns, labels = replace(columns, label=None), None
    else:
        kept, labels = kept.select(labelled), list(compress(labels, labelled))
    reasons = {"the header again": headers}
    if labels and kind is LabelKind.NUMBER and _ends_in_total(labels):
        reasons["the total of the others"] = [kept.numbers[-1]]
        kept, labels = kept.select([True] * (len(labels) - 1) + [False]), labels[:-1]
    _report_left_out(table, columns, rows.numbers, kept.numbers, reasons)
    texts: Iterable[Text] = zip(*kept.columns[: len(text)], strict=True)
    examples = Examples(
        table.source,
        columns,
        [_parse_sentence(each, split=label is not None) for each in kept.columns[0]] if tagging else list(texts),
        labels,
        schema.task or (task_for(kind) if kind else DEFAULT_TASK),
        left_out=table.left_out + len(rows.numbers) - len(kept.numbers),
        source_lines=SourceLines(table.unit, kept.numbers),
        class_order=id_names if (options.classes or kind is LabelKind.CLASS) and not are_integers(id_names) else (),
    )
    if tagging and examples.labels:
        _check_tags(examples, examples.labels)
    return examples


def _choose_label(
    table: Table, options: DataOptions, schema: Schema, text: Sequence[int], *, required: bool
) -> tuple[Table, int | None]:
    """Return the table and its label column. That is a new one if each label has a 0/1 column."""
    trained = schema.columns.label if schema.columns else None
    may_be_flags = trained in (None, MULTI_HOT_LABELS) or label_kind(schema.task) is LabelKind.CLASSES
    takes_flags = label_kind(schema.task) in (None, LabelKind.CLASS, LabelKind.CLASSES)
    if (
        options.label is None
        and may_be_flags
        and takes_flags
        and (flags := multi_hot_columns(table, schema.columns, text))
    ):
        log.info(f"{table.source}: each of the 0/1 columns {quote_names(table.names[at] for at in flags)} is a label.")
        return join_multi_hot_columns(table, flags), len(table.names)
    return table, label_column(table, options, schema.columns, text, required=required)


def _read_cells(table: Table, text: TextColumns, label: int | None, *, tagging: bool) -> _Cells:
    """Read the texts and the label of every row that is not blank."""

    def read(index: int, *, lists: bool) -> list[str]:
        cells = list(map(itemgetter(index), rows))
        if set(map(type, cells)) <= {str}:
            return list(map(str.strip, cells))
        picked = (pick_cell(table, row, index, lists=lists) for row in chunk)
        return [cell if isinstance(cell, ListCell) else cell.strip() for cell in picked]

    def read_text(fields: Sequence[int]) -> list[str]:
        parts = [read(index, lists=tagging and len(fields) == 1) for index in fields]
        for part in parts if not tagging else ():
            if not FORMULA_ERRORS.isdisjoint(part):
                part[:] = ("" if cell in FORMULA_ERRORS else cell for cell in part)
        return parts[0] if len(parts) == 1 else list(map(join_fields, *parts))

    numbers = array("q")
    columns: list[list[str]] = [[] for _ in range(len(text) + (label is not None))]
    while chunk := list(islice(table.rows, CHUNK_ROWS)):
        rows = list(map(itemgetter(1), chunk))
        if not all(map(str.strip, map(itemgetter(text[0][0]), rows))):
            chunk = [row for row in chunk if count_filled(row[1])]
            rows = list(map(itemgetter(1), chunk))
        numbers.extend(map(itemgetter(0), chunk))
        for column, fields in zip(columns, text, strict=False):
            column += read_text(fields)
        if label is not None:
            columns[-1] += read(label, lists=True)
    return _Cells(numbers, columns)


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
    """Yield the table, its text columns, and all its rows, empty ones too, so that answers line up with the input.

    Of columns that are joined, only the last counts as the text's, so that a title is passed on with the others.
    """
    with open_with_schema(path, options, schema, labelled=False) as (table, options, schema):
        text = text_columns(table, options, schema.columns, schema.task)
        log_columns(table, named(table, text, None))
        yield table, [fields[-1] for fields in text], _text_rows(rejoin_spilled(table, text), text, schema)


def _text_rows(table: Table, text: TextColumns, schema: Schema) -> Iterator[TextRow]:
    tagging = label_kind(schema.task) is LabelKind.TAGS
    empty, tabs = 0, 0
    for row in table.rows:
        cells = pick_texts(table, row, text, lists=tagging)
        empty += count_filled(cells) < len(cells)
        if table.plain and not schema.columns and not tagging and "\t" in cells[0].strip() and (tabs := tabs + 1) == 1:
            log.warning(f"{table.source}: a line with a tab is one text. For pairs, add --no-header --text 1 --text 2.")
        # An entity's offsets count from the start of the cell, spaces and all.
        texts = _parse_sentence(cells[0], split=False) if tagging else tuple(map(str.strip, cells))
        yield TextRow(texts, f"{table.source}, {table.unit} {row[0]}", row[1])
    if empty:
        log.warning(f"{table.source}: the text is empty in {empty:,} of the rows. They are answered all the same.")


def _is_tagged(table: Table, text: TextColumns, label: int | None) -> bool:
    """Tell whether the texts are lists of words to tag. Lists of integer codes are only if each code has a label."""
    words, *others = chain(*text)
    if others or not holds_lists(table, words):
        return False
    rows = [cells for _, cells in table.sample if cells[words]]
    if not all(is_codes(cells[words]) for cells in rows):
        return True
    alike = (label is not None and len(cells[label].split()) == len(cells[words].split()) for cells in rows)
    return 2 * sum(alike) > len(rows)


def _parse_sentence(cell: str, *, split: bool) -> Text:
    """Return a sentence to tag: as `Words` if the cell is a list or `split` is set, and otherwise as one text."""
    words = parse_quoted_list(cell)
    return Words(words) if words is not None else Words(cell.split()) if split else (cell,)


def _split_off_unusable(rows: _Cells, columns: Columns, *, header: bool) -> tuple[_Cells, list[int]]:
    """Return the rows that have a text, and the numbers of those that repeat the header, as joined files do."""
    texts = zip(*rows.columns[: len(columns.text)], strict=True)
    usable = list(map(any if is_document(columns) else all, texts))

    def key(cell: str) -> str:
        return fold(cell.replace("+", " "))

    names = [key(name) for name in (*columns.text, columns.label) if name is not None]
    last = {cell for cell in set(rows.columns[-1]) if len(cell) < 2 * len(names[-1]) + 8 and key(cell) == names[-1]}
    suspects = compress(range(len(usable)), map(last.__contains__, rows.columns[-1])) if header and last else ()
    headers = [row for row in suspects if [key(column[row]) for column in rows.columns] == names]
    for row in headers:
        usable[row] = False
    return rows.select(usable), [rows.numbers[row] for row in headers]


def _read_labels(column: LabelCells, kind: LabelKind | None, *, trained: bool) -> tuple[LabelKind | None, list[Any]]:
    """Return the kind of label, and each row's label or None."""
    known, name = column.classes, fold(column.column)
    # SNLI and MNLI have a dash where the annotators did not agree.
    blank = {cell for cell in column.counts if is_blank(cell) or (cell == "-" and name == "gold_label")}.difference(
        known
    )
    given, filled = column, None
    if blank:
        filled = [cell not in blank or isinstance(cell, ListCell) for cell in column.cells]
        lines = replace(column.source_lines, numbers=array("q", compress(column.source_lines.numbers, filled)))
        given = replace(column, cells=list(compress(column.cells, filled)), source_lines=lines)
    if not given.cells:
        return kind, [None] * len(column.cells)
    kind = kind or _kind_by_notation(given) or infer_label_kind(given)
    # With several labels an empty cell says that none applies, unless the file has empty lists to say that.
    empty = len(column.cells) - len(given.cells)
    if kind is LabelKind.CLASSES and empty and not _has_empty_list(given.cells):
        log.info(
            f"{column.where}: an empty cell is taken to mean that no class applies ({format_count(empty, 'row')})."
        )
        given, filled = replace(column, cells=["" if cell in blank else cell for cell in column.cells]), None
    labels = parse_labels(given if trained or not known else replace(given, classes=()), kind, known)
    parsed = iter(labels)
    return kind, labels if filled is None else [next(parsed) if each else None for each in filled]


def _kind_by_notation(column: LabelCells) -> LabelKind | None:
    """Return the kind of label where the way in which numbers are written shows it: codes, or grouped thousands."""
    if column.separator or any(isinstance(cell, ListCell) for cell in column.counts):
        return None
    if fold(column.column) not in SCORE_NAMES and are_codes(column.counts):
        log.info(f"{column.where}: the numbers are taken as codes of classes. For amounts, add --task regression.")
        return LabelKind.CLASS
    numbers = all(GROUPED.fullmatch(cell) or NUMBER.fullmatch(cell) for cell in column.counts)
    return LabelKind.NUMBER if numbers and any(map(GROUPED.fullmatch, column.counts)) else None


def _has_empty_list(cells: Sequence[str]) -> bool:
    return any(items is not None and not items for items in map(parse_list, set(cells)))


def _ends_in_total(values: Sequence[float]) -> bool:
    """Tell whether the last value is the sum of the others, as a spreadsheet's last row often is."""
    *others, last = values
    return abs(last) > 2 * max(map(abs, others), default=math.inf) and math.isclose(last, sum(others), rel_tol=1e-3)


def _report_left_out(
    table: Table, columns: Columns, rows: Sequence[int], kept: Sequence[int], reasons: Mapping[str, Sequence[int]]
) -> None:
    """Warn of the rows that are not kept, which have one of the `reasons` or lack a cell. All are given by number."""
    source = table.source
    if not kept:
        needed = "a text" if columns.label is None else f"both a text and a label ({columns.label!r})"
        raise InputError(f"{source} has no row with {needed}. Fill it in, or choose columns with --text and --label.")
    missing = "an empty text" if columns.label is None else "an empty text or label"
    incomplete = sorted(set(rows).difference(kept, *reasons.values())) if len(rows) > len(kept) else []
    for reason, numbers in ((missing, incomplete), *reasons.items()):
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
