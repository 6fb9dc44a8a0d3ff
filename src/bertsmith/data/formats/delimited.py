"""Parse lines of CSV or TSV into rows of equal width.

The parser is the standard library's, in strict mode: unlike a database's reader it streams, reads standard input
and any codec, knows the line of each row, and takes no time to import.
"""

import csv
import logging
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import itemgetter
from typing import TYPE_CHECKING

from bertsmith.data.formats.files import STDIN, Line, Row
from bertsmith.data.formats.limits import MAX_CHARACTERS, check_width
from bertsmith.errors import InputError

if TYPE_CHECKING:
    from _csv import Reader

log = logging.getLogger(__name__)


def parse(lines: Iterable[str], delimiter: str, *, strict: bool = True) -> "Reader":
    csv.field_size_limit(MAX_CHARACTERS)  # the csv module has only this process-wide setting
    return csv.reader(lines, delimiter=delimiter, strict=strict, skipinitialspace=True)


def read_rows(lines: Iterator[Line], delimiter: str, source: str) -> Iterator[Row]:
    """Yield every row, the header included, at the width of the first."""
    rows = _tab_rows(lines, source) if delimiter == "\t" else _quoted_rows(lines, delimiter, source)
    start, first = next(rows)
    width = len(first)
    check_width(width, source)
    yield start, first
    data_width = None
    for number, cells in rows:
        if data_width and len(cells) == width:
            yield number, cells
            continue
        if width > 1 and len(cells) <= 1 and not count_filled(cells):
            continue  # with one column, a blank line is the only way to write an empty cell
        if count_filled(cells):
            # Some programs end only the header, or only the data rows, with a delimiter.
            data_width = data_width or len(cells)
            padded = len(cells) == data_width and not count_filled(cells[width:] + first[data_width:])
            if len(cells) != width and not padded:
                raise InputError(
                    f"{source}, line {number}: expected {width} cell{'s' * (width > 1)} as on line {start}, found "
                    f"{len(cells)}. Complete the row, or quote any cell that holds {delimiter!r} or a line break."
                )
        yield number, (cells + [""] * width)[:width]


def count_filled(cells: Iterable[str]) -> int:
    """Count the cells that are not blank."""
    return sum(bool(cell.strip()) for cell in cells)


def _quoted_rows(lines: Iterator[Line], delimiter: str, source: str) -> Iterator[Row]:
    if (first := next(lines, None)) is None:
        return
    number = start = first[0]
    reader = parse(map(itemgetter(1), chain([first], lines)), delimiter)
    try:
        for cells in reader:
            yield number, cells
            number = start + reader.line_num
    except csv.Error as error:
        problem = f"runs past {MAX_CHARACTERS:,} characters" if "limit" in str(error) else "does not end in a quote"
        raise InputError(
            f"{source}, line {number}: a quoted cell {problem}. "
            'Close the quote at the end of the cell, and double any quote inside it ("").'
        ) from None


def _tab_rows(lines: Iterator[Line], source: str) -> Iterator[Row]:
    """Parse TSV, with or without quoting.

    Spreadsheets quote cells as in CSV; in GLUE and the like, a quote is a character like any other. The first row that
    only one of the two would write decides for the rest of the file.
    """
    width = None
    for number, line in lines:
        unquoted = _split(line)
        if '"' not in line:
            width = width or len(unquoted)
            yield number, unquoted
            continue
        # On standard input, a line that is a whole row must not wait for a closing quote that may never come.
        cells, consumed = _try_quoted((number, line), iter(()) if source == STDIN and len(unquoted) == width else lines)
        if cells is None or _is_unquoted(cells, consumed, width or len(cells), source):
            yield from ((at, _split(text)) for at, text in chain(consumed, lines))
            return
        yield number, cells
        quotes_everything = width is None and len(cells) > 1 and not set(cells) & set(unquoted)
        if quotes_everything or any(mark in cell for cell in cells for mark in '"\t\n'):
            yield from _quoted_rows(lines, "\t", source)
        width = width or len(cells)


def _is_unquoted(cells: list[str], consumed: list[Line], width: int, source: str) -> bool:
    """Tell whether lines that parse as one quoted row, `cells`, were in fact written without quoting."""
    rows = [_split(text) for _, text in consumed]
    if len(rows) > 1 and all(len(row) == width for row in rows):
        log.warning(
            f"{source}, lines {consumed[0][0]} to {consumed[-1][0]}: read as separate rows, although quotes "
            "enclose them. If they are one row, save the file as CSV."
        )
        return True
    unescaped = any('"' in cell for cell in set(cells) & set(rows[0]))
    return unescaped or len(rows[0]) == width > len(cells)


def _try_quoted(first: Line, rest: Iterator[Line]) -> tuple[list[str] | None, list[Line]]:
    """Parse one row with CSV quoting. Return it, or None if that fails, and the lines that were consumed."""
    consumed: list[Line] = []

    def texts() -> Iterator[str]:
        for line in chain([first], rest):
            consumed.append(line)
            yield line[1]

    try:
        return next(parse(texts(), "\t")), consumed
    except csv.Error:
        return None, consumed


def _split(line: str) -> list[str]:
    return line.removesuffix("\n").split("\t")
