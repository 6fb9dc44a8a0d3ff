"""From a file to labelled examples, or to a stream of texts to answer."""

import logging
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from bertsmith.data.formats.delimited import filled
from bertsmith.data.formats.files import Row
from bertsmith.data.formats.header import fold, shown
from bertsmith.data.formats.table import Listed, SourceLines, Table, Unusable, counted
from bertsmith.data.schema.class_ids import find_id_names
from bertsmith.data.schema.columns import Columns, holds_lists, label_column, named, text_columns
from bertsmith.data.schema.label_cells import LabelCells, listed_items, listed_strings, parse_labels
from bertsmith.data.schema.labels import integers
from bertsmith.data.schema.opening import Schema, opened
from bertsmith.data.schema.task_inference import infer_task
from bertsmith.errors import InputError
from bertsmith.options import DataOptions, TaskName

log = logging.getLogger(__name__)

LONG_SENTENCE = 200

Text = tuple[str, ...]  # one text, a pair, or Words


class Words(tuple[str, ...]):
    """A sentence to tag that is already split into words."""

    __slots__ = ()


@dataclass(frozen=True)
class Examples:
    source: str  # the file's name, for messages
    columns: Columns
    texts: list[Text]
    # By task: a class, a number, a tuple of classes, or a tuple of tags. None if they were not required and are absent.
    labels: list[Any] | None
    task: TaskName = "classification"
    left_out: int = 0
    places: SourceLines = field(default=SourceLines(), compare=False)
    class_order: Sequence[str] = ()  # where the classes have ids, a new model keeps their order

    def place(self, row: int) -> str:
        return f"{self.source}, {self.places.of(row)}"


class TextRow(NamedTuple):
    text: Text
    place: str  # the file and the line, for messages
    cells: list[str]  # all of the row's


def read_examples(
    path: str | Path, options: DataOptions, known: Schema | None = None, *, require_labels: bool = True
) -> Examples:
    """The rows that have a text and a label."""
    with opened(path, options, known or Schema(), labelled=True) as (table, options, known):
        if not table.sample and not table.plain and str(path) != "-":
            raise InputError(f"{table.source} has a header but no rows. Add one example a row.")
        text = text_columns(table, options, known.columns)
        label = label_column(table, options, known.columns, text, required=require_labels)
        task = known.task or ("tagging" if _is_tagged(table, text, label) else None)
        wanted = text if label is None else [*text, label]
        lists = wanted if task == "tagging" else wanted[len(text) :]
        rows = [(row[0], pick(table, row, wanted, lists)) for row in table.rows if filled(row[1])]
    if label is not None and not require_labels and not any(cells[-1].strip() for _, cells in rows):
        label, rows = None, [(number, cells[:-1]) for number, cells in rows]
    columns = named(table, text, label)
    announce(table, columns)
    usable, headers = _split_off_unusable(rows, columns, header=not (options.no_header or table.plain))
    labels: dict[int, Any] | None = None
    id_names: list[str] = []
    if label is not None:
        id_names = find_id_names(table, label, options, known)
        column = LabelCells(
            table.source, columns.label or "", [], SourceLines(table.unit), options.separator, known.classes
        )
        try:
            task, labels = _read_labels(usable, replace(column, id_names=id_names), task, trained=bool(known.task))
        except InputError as error:
            if require_labels or options.label is not None or options.classes or not known.task or not known.classes:
                raise
            log.warning(f"The column {columns.label!r} is not used. {error}")
    if labels is None or not (labels or require_labels):  # a test split has -1 in every row
        columns, labels = replace(columns, label=None), None
    kept = usable if labels is None else [row for row in usable if row[0] in labels]
    _report_left_out(table, columns, rows, kept, headers)
    examples = Examples(
        table.source,
        columns,
        [
            _sentence(row[0], split=label is not None) if task == "tagging" else tuple(row[: len(text)])
            for _, row in kept
        ],
        None if labels is None else list(labels.values()),
        task or "classification",
        left_out=len(rows) - len(kept),
        places=SourceLines(table.unit, array("q", (number for number, _ in kept))),
        class_order=id_names if (options.classes or task == "classification") and not integers(id_names) else (),
    )
    if task == "tagging" and examples.labels:
        _check_tags(examples, examples.labels)
    return examples


def without_labels(examples: Examples, reason: str) -> Examples:
    """For work that needs no labels: a column that only looked like the model's must not stop it."""
    log.warning(f"The column {examples.columns.label!r} is not used. {reason}")
    return replace(examples, labels=None, columns=replace(examples.columns, label=None))


def stream_texts(path: str | Path, options: DataOptions, known: Schema | None = None) -> Iterator[Text]:
    return (row.text for row in stream_rows(path, options, known or Schema()))


def stream_rows(path: str | Path, options: DataOptions, known: Schema) -> Iterator[TextRow]:
    with open_rows(path, options, known) as (_, _, rows):
        yield from rows


@contextmanager
def open_rows(
    path: str | Path, options: DataOptions, known: Schema
) -> Iterator[tuple[Table, list[int], Iterator[TextRow]]]:
    """The table, its text columns, and every row, empty ones too, so that answers line up with the input."""
    with opened(path, options, known, labelled=False) as (table, options, known):
        text = text_columns(table, options, known.columns)
        announce(table, named(table, text, None))
        yield table, text, _text_rows(table, text, known)


def _text_rows(table: Table, text: Sequence[int], known: Schema) -> Iterator[TextRow]:
    tagging = known.task == "tagging"
    empty, tabs = 0, 0
    for row in table.rows:
        cells = pick(table, row, text, text if tagging else ())
        empty += filled(cells) < len(cells)
        if table.plain and not known.columns and not tagging and "\t" in cells[0].strip() and (tabs := tabs + 1) == 1:
            log.warning(f"{table.source}: a line with a tab is one text. For pairs, add --no-header --text 1 --text 2.")
        # An entity's offsets count from the start of the cell, spaces and all.
        found = _sentence(cells[0], split=False) if tagging else tuple(map(str.strip, cells))
        yield TextRow(found, f"{table.source}, {table.unit} {row[0]}", row[1])
    if empty:
        log.warning(f"{table.source}: the text is empty in {empty:,} of the rows. They are answered all the same.")


def pick(table: Table, row: Row, columns: Sequence[int], may_be_lists: Sequence[int]) -> list[str]:
    number, cells = row
    picked = []
    for index in columns:
        cell = cells[index]
        if isinstance(cell, Listed) and index not in may_be_lists and _is_codes(cell):
            cell = str(cell)
        if isinstance(cell, Unusable) or (isinstance(cell, Listed) and index not in may_be_lists):
            held = "a list" if isinstance(cell, Listed) else cell
            raise InputError(
                f"{table.source}, {table.unit} {number}: {table.names[index]!r} holds {held}. Make it one plain string."
            )
        picked.append(cell)
    return picked


def _is_codes(cell: str) -> bool:
    return isinstance(cell, Listed) and all(map(str.isdecimal, cell.items))


def _is_tagged(table: Table, text: Sequence[int], label: int | None) -> bool:
    """A list is a sentence's words; but a list of codes is a note, unless there is a label for each code."""
    if len(text) > 1 or not holds_lists(table, text[0]):
        return False
    rows = [cells for _, cells in table.sample if cells[text[0]]]
    if not all(_is_codes(cells[text[0]]) for cells in rows):
        return True
    alike = (label is not None and len(cells[label].split()) == len(cells[text[0]].split()) for cells in rows)
    return 2 * sum(alike) > len(rows)


def _sentence(cell: str, *, split: bool) -> Text:
    words = listed_strings(cell)
    return Words(words) if words is not None else Words(cell.split()) if split else (cell,)


def _split_off_unusable(rows: Sequence[Row], columns: Columns, *, header: bool) -> tuple[list[Row], list[int]]:
    """Strip the cells. Return the rows that have a text, and the numbers of those that repeat the header."""
    names = [fold(name) for name in (*columns.text, columns.label) if name is not None]
    usable, headers = [], []
    for row in rows:
        number, cells = row
        cells[:] = (cell if isinstance(cell, Listed) else cell.strip() for cell in cells)
        if header and fold(cells[-1]) == names[-1] and list(map(fold, cells)) == names:
            headers.append(number)  # as in files that were concatenated
        elif all(cells[: len(columns.text)]):
            usable.append(row)
    return usable, headers


def _read_labels(
    rows: Sequence[Row], column: LabelCells, task: TaskName | None, *, trained: bool
) -> tuple[TaskName | None, dict[int, Any]]:
    """Return the task, and the label of each row that has one, by the row's number. `column` has no cells yet."""

    def of(chosen: Sequence[Row]) -> LabelCells:
        places = replace(column.places, numbers=array("q", (number for number, _ in chosen)))
        return replace(column, cells=[cells[-1] for _, cells in chosen], places=places)

    # SNLI and MNLI have a dash where the annotators did not agree.
    blank = ("", "-") if fold(column.column) == "gold_label" else ("",)
    given = of([row for row in rows if isinstance(row[1][-1], Listed) or row[1][-1] not in blank])
    if not given.cells:
        return task, {}
    task = task or infer_task(given)
    # With several labels an empty cell says that none applies, unless the file has empty lists to say that.
    if task == "multilabel" and (empty := len(rows) - len(given.cells)) and not _has_empty_list(given.cells):
        log.info(f"{column.where}: an empty cell is taken to mean that no class applies ({counted(empty, 'row')}).")
        given = of(rows)
    labels = parse_labels(given if trained else replace(given, classes=()), task)
    return task, {at: label for at, label in zip(given.places.numbers, labels, strict=True) if label is not None}


def _has_empty_list(cells: Sequence[str]) -> bool:
    return any(items is not None and not items for items in map(listed_items, set(cells)))


def _report_left_out(
    table: Table, columns: Columns, rows: Sequence[Row], kept: Sequence[Row], headers: Sequence[int]
) -> None:
    source = table.source
    if not kept:
        wanted = "a text" if columns.label is None else f"both a text and a label ({columns.label!r})"
        raise InputError(f"{source} has no row with {wanted}. Fill it in, or choose columns with --text and --label.")
    lack = "an empty text" if columns.label is None else "an empty text or label"
    incomplete = sorted({number for number, _ in rows}.difference((number for number, _ in kept), headers))
    for reason, numbers in ((lack, incomplete), ("the header again", headers)):
        if numbers:
            where = SourceLines(table.unit, numbers).of(*range(len(numbers)))
            log.warning(f"{source}: left out {counted(len(numbers), 'row')} with {reason} ({where}).")


def _check_tags(examples: Examples, labels: Sequence[Sequence[str]]) -> None:
    if len(labels) == 1 and len(labels[0]) > LONG_SENTENCE:
        log.warning(f"{examples.source} is read as one sentence. If it has more, put a blank line after each.")
    for row, (words, tags) in enumerate(zip(examples.texts, labels, strict=True)):
        if len(words) != len(tags):
            raise InputError(
                f"{examples.place(row)}: {counted(len(words), 'word')} but "
                f"{counted(len(tags), 'tag')}. Tagging needs one tag for each word."
            )


def announce(table: Table, columns: Columns) -> None:
    if not table.plain:
        label = "" if columns.label is None else f", labels from {columns.label!r}"
        log.info(f"{table.source}: text from {shown(columns.text)}{label}.")
