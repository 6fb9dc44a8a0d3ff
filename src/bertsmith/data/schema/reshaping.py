"""Tables whose examples are spread over several rows, or whose labels over several columns."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from bertsmith.data.formats.delimited import filled
from bertsmith.data.formats.files import Row
from bertsmith.data.formats.header import fold, shown
from bertsmith.data.formats.table import Listed, Request, Table
from bertsmith.data.schema.label_cells import FLAGS, class_name
from bertsmith.errors import InputError

SENTENCE_ID = re.compile(r"sent(ence)?[ _]?(#|id|idx|no|number)")
WORD_NAMES = ("word", "words", "token", "tokens")
FLAGGED = "the labels' columns"


def has_a_word_a_row(names: Sequence[str]) -> bool:
    folded = list(map(fold, names))
    return any(map(SENTENCE_ID.fullmatch, folded)) and any(name in WORD_NAMES for name in folded)


def by_sentence(table: Table, request: Request) -> Table:
    """A sentence goes on while its id stays the same or is left empty."""
    folded = list(map(fold, table.names))
    at = next(index for index, name in enumerate(folded) if SENTENCE_ID.fullmatch(name))

    def sentences() -> Iterator[Row]:
        rows: list[Row] = []
        for row in (row for row in table.rows if filled(row[1])):
            if rows and row[1][at].strip() not in ("", rows[0][1][at].strip()):
                yield joined(rows)
                rows = []
            rows.append(row)
        yield from [joined(rows)] if rows else []

    def joined(rows: Sequence[Row]) -> Row:
        return rows[0][0], list(map(Listed, zip(*(cells for _, cells in rows), strict=True)))

    sample, rows = request.peek(sentences())
    return replace(table, sample=sample, rows=rows, schema=None)


def with_flags_joined(table: Table, columns: Sequence[int]) -> Table:
    """With one more column, FLAGGED, that lists the names of the `columns` which hold a 1 or a true."""

    def row(given: Row) -> Row:
        number, cells = given
        values = {table.names[index]: class_name(cells[index].strip()).lower() or "0" for index in columns}
        if wrong := [name for name, value in values.items() if value not in FLAGS]:
            raise InputError(
                f"{table.source}, {table.unit} {number}: {wrong[0]!r} holds {shown([values[wrong[0]]])}. "
                "With a column for each label, write 0 or 1."
            )
        return number, [*cells, Listed(name for name, value in values.items() if FLAGS[value])]

    return replace(table, names=[*table.names, FLAGGED], sample=list(map(row, table.sample)), rows=map(row, table.rows))
