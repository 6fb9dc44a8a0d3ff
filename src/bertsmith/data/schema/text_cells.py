"""Take a row's texts from its cells: join the fields of one document, and recover text that has spilled."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from bertsmith.data.formats.delimited import count_filled
from bertsmith.data.formats.files import Row
from bertsmith.data.formats.header import fold
from bertsmith.data.formats.table import ListCell, SourceLines, Table, UnusableCell, format_count
from bertsmith.errors import InputError

log = logging.getLogger(__name__)

TextColumns = Sequence[Sequence[int]]  # for a text, or each of a pair, the columns that are joined to make it
FIELD_SEPARATOR = "\n\n"
UNNAMED = re.compile(r"|unnamed: \d+")  # the second is pandas' name for such a column
LINES_SHOWN = 6


def pick_texts(table: Table, row: Row, text: TextColumns, *, lists: bool = False) -> list[str]:
    """Return a row's text, or the two of its pair. With `lists`, a cell may be a list of words."""
    return [
        pick_cell(table, row, fields[0], lists=lists)
        if len(fields) == 1
        else join_fields(*(pick_cell(table, row, field).strip() for field in fields))
        for fields in text
    ]


def join_fields(*fields: str) -> str:
    return FIELD_SEPARATOR.join(filter(None, fields))


def pick_cell(table: Table, row: Row, column: int, *, lists: bool = False) -> str:
    """Return one cell of a row. Refuse one that is not text, or a list unless `lists` allows it."""
    cell = row[1][column]
    if type(cell) is str:
        return cell
    if not lists and is_codes(cell):
        return str(cell)
    if isinstance(cell, UnusableCell) or (isinstance(cell, ListCell) and not lists):
        held = "a list" if isinstance(cell, ListCell) else cell
        raise InputError(
            f"{table.source}, {table.unit} {row[0]}: {table.names[column]!r} holds {held}. Make it one plain string."
        )
    return cell


def is_codes(cell: str) -> bool:
    """Tell whether a cell is a list of integer codes."""
    return isinstance(cell, ListCell) and all(map(str.isdecimal, cell.items))


def rejoin_spilled(table: Table, text: TextColumns, label: int | None = None) -> Table:
    """Mend the rows whose text, cut at an unquoted delimiter, has spilled into the unnamed columns at the end.

    Any other cell in those columns is left out, with a warning.
    """
    column, named = max(map(max, text)), len(table.names)
    while named > max(column, label or 0) + 1 and UNNAMED.fullmatch(fold(table.names[named - 1])):
        named -= 1
    if named == len(table.names):
        return table
    whole = [cells for _, cells in table.sample if not count_filled(cells[named:])]
    last_values = {cells[named - 1].strip() for cells in whole}

    def mend(cells: list[str], end: int) -> bool:
        """Join a row's text again, if it is in the last named column or has visibly pushed the others along."""
        pushed = cells[end - 1].strip() in last_values and cells[named - 1].strip() not in last_values
        if (table.sample and not whole) or not (column == named - 1 or pushed):
            return False
        after = column + 1 + end - named
        joined = f"{(table.delimiter or ',').strip()} ".join(filter(None, map(str.strip, cells[column:after])))
        cells[column:] = [joined, *cells[after:], *[""] * (end - named)]
        return True

    def rows() -> Iterator[Row]:
        counts = [0, 0]  # of the rows left as they are, and of those mended
        numbers: list[list[int]] = [[], []]
        for number, cells in table.rows:
            if filled := [index for index in range(named, len(cells)) if cells[index].strip()]:
                mended = mend(cells, filled[-1] + 1)
                counts[mended] += 1
                numbers[mended].extend([number] * (counts[mended] <= LINES_SHOWN))
            yield number, cells
        for count, first, fate in zip(counts, numbers, ("not used", "joined to the text again"), strict=True):
            if count:
                log.warning(
                    f"{table.source}: what {format_count(count, 'row')} hold{'s' * (count == 1)} in columns without a "
                    f"name is {fate} ({SourceLines(table.unit, first).of(*range(len(first)))})."
                )

    return replace(table, rows=rows())
