"""Reshape tables that spread an example over several rows, or its labels over several columns."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from bertsmith.data.formats.delimited import count_filled
from bertsmith.data.formats.files import Row
from bertsmith.data.formats.header import fold, quote_names
from bertsmith.data.formats.table import ListCell, Request, Table
from bertsmith.data.schema.label_cells import BOOLEANS, class_name
from bertsmith.errors import InputError

SENTENCE_ID = re.compile(r"sent(ence)?[ _]?(#|id|idx|no|number)")
WORD_NAMES = ("word", "words", "token", "tokens")
MULTI_HOT_LABELS = "the labels' columns"


def has_a_word_a_row(names: Sequence[str]) -> bool:
    """Tell whether a header has a sentence id and a word column."""
    folded = list(map(fold, names))
    return any(map(SENTENCE_ID.fullmatch, folded)) and any(name in WORD_NAMES for name in folded)


def group_by_sentence(table: Table, request: Request) -> Table:
    """Join the rows of each sentence into one. A sentence goes on while its id stays the same or is left empty."""
    folded = list(map(fold, table.names))
    id_column = next(index for index, name in enumerate(folded) if SENTENCE_ID.fullmatch(name))

    def sentences() -> Iterator[Row]:
        rows: list[Row] = []
        for row in (row for row in table.rows if count_filled(row[1])):
            if rows and row[1][id_column].strip() not in ("", rows[0][1][id_column].strip()):
                yield join(rows)
                rows = []
            rows.append(row)
        yield from [join(rows)] if rows else []

    def join(rows: Sequence[Row]) -> Row:
        return rows[0][0], list(map(ListCell, zip(*(cells for _, cells in rows), strict=True)))

    sample, rows = request.peek(sentences())
    return replace(table, sample=sample, rows=rows, schema=None)


def join_multi_hot_columns(table: Table, columns: Sequence[int]) -> Table:
    """Add the column `MULTI_HOT_LABELS`, which lists the names of those `columns` that hold a 1 or a true."""

    def row(given: Row) -> Row:
        number, cells = given
        values = {table.names[index]: class_name(cells[index].strip()).lower() or "0" for index in columns}
        if wrong := [name for name, value in values.items() if value not in BOOLEANS]:
            raise InputError(
                f"{table.source}, {table.unit} {number}: {wrong[0]!r} holds {quote_names([values[wrong[0]]])}. "
                "With a column for each label, write 0 or 1."
            )
        return number, [*cells, ListCell(name for name, value in values.items() if BOOLEANS[value])]

    return replace(
        table, names=[*table.names, MULTI_HOT_LABELS], sample=list(map(row, table.sample)), rows=map(row, table.rows)
    )
