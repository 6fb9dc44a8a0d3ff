"""From a file to labelled examples, or to a stream of texts to classify."""

import logging
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bertsmith.data.columns import Columns, label_column, make_request, named, text_columns
from bertsmith.data.delimited import filled
from bertsmith.data.header import fold, shown
from bertsmith.data.lines import Row
from bertsmith.data.table import Table, Unusable
from bertsmith.data.tables import open_table
from bertsmith.errors import InputError
from bertsmith.options import DataOptions

log = logging.getLogger(__name__)

Text = tuple[str, ...]  # one text or a pair


@dataclass(frozen=True)
class Examples:
    source: str  # the file's name, for messages
    columns: Columns
    texts: list[Text]
    labels: list[str] | None  # None only where labels were not required and the file has none


def read_examples(
    path: str | Path, options: DataOptions, known: Columns | None = None, *, require_labels: bool = True
) -> Examples:
    """The rows that have a text and a label. `known` is the columns that training used."""
    with open_table(make_request(path, options, known)) as table:
        if not table.sample and not table.plain and str(path) != "-":
            raise InputError(f"{table.source} has a header but no rows. Add one example a row.")
        text = text_columns(table, options, known)
        label = label_column(table, options, known, text, required=require_labels)
        wanted = text if label is None else [*text, label]
        rows = [(row[0], _pick(table, row, wanted)) for row in table.rows if filled(row[1])]
    if label is not None and not require_labels and not any(cells[-1] for _, cells in rows):
        label, rows = None, [(number, cells[:-1]) for number, cells in rows]
    columns = named(table, text, label)
    _announce(table, columns)
    kept = _complete(rows, table.source, columns, header=not (options.no_header or table.plain))
    labels = None if label is None else [_label(cells[-1]) for cells in kept]
    return Examples(table.source, columns, [tuple(cells[: len(text)]) for cells in kept], labels)


def stream_texts(path: str | Path, options: DataOptions, known: Columns | None = None) -> Iterator[Text]:
    """The text of every row, empty ones too, so that predictions line up with the input. `-` is standard input."""
    with open_table(make_request(path, options, known)) as table:
        text = text_columns(table, options, known)
        _announce(table, named(table, text, None))
        empty = 0
        for row in table.rows:
            cells = _pick(table, row, text)
            empty += not all(cells)
            yield tuple(cells)
    if empty:
        log.warning(f"{table.source}: the text is empty in {empty:,} of the rows. They are answered all the same.")


def _pick(table: Table, row: Row, columns: Sequence[int]) -> list[str]:
    number, cells = row
    for index in columns:
        if isinstance(cells[index], Unusable):
            raise InputError(
                f"{table.source}, line {number}: {table.names[index]!r} holds {cells[index]}. Make it one plain string."
            )
    return [cells[index].strip() for index in columns]


def _complete(rows: Sequence[Row], source: str, columns: Columns, *, header: bool) -> list[list[str]]:
    names = [fold(name) for name in (*columns.text, columns.label) if name is not None]
    lack = "an empty text" if columns.label is None else "an empty text or label"
    kept: list[list[str]] = []
    left_out: dict[str, list[int]] = {}
    for number, cells in rows:
        if not all(cells):
            left_out.setdefault(lack, []).append(number)
        elif header and all(fold(cell) == name for cell, name in zip(cells, names, strict=True)):
            left_out.setdefault("the header again", []).append(number)  # as in files that were concatenated
        else:
            kept.append(cells)
    if not kept:
        wanted = "a text" if columns.label is None else f"both a text and a label ({columns.label!r})"
        raise InputError(f"{source} has no row with {wanted}. Fill it in, or choose columns with --text and --label.")
    for reason, numbers in left_out.items():
        s = "s" * (len(numbers) > 1)
        first = ", ".join(map(str, numbers[:5])) + ", ..." * (len(numbers) > 5)
        log.warning(f"{source}: left out {len(numbers):,} row{s} with {reason} (line{s} {first}).")
    return kept


def _label(cell: str) -> str:
    """Spreadsheets and data frames write the class 1 as 1.0, and an accent has two spellings in Unicode."""
    whole = re.fullmatch(r"(-?\d+)\.0+", cell)
    return whole[1] if whole else unicodedata.normalize("NFC", cell)


def _announce(table: Table, columns: Columns) -> None:
    if not table.plain:
        label = "" if columns.label is None else f", labels from {columns.label!r}"
        log.info(f"{table.source}: text from {shown(columns.text)}{label}.")
