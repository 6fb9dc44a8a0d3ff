"""From lines of CSV or TSV to rows of equal width.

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
    """Every row, the header included, at the width of the first."""
    rows = _tab_rows(lines, source) if delimiter == "\t" else _quoted_rows(lines, delimiter, source)
    start, first = next(rows)
    width = len(first)
    check_width(width, source)
    yield start, first
    usual = None
    for number, cells in rows:
        if usual and len(cells) == width:
            yield number, cells
            continue
        if width > 1 and len(cells) <= 1 and not filled(cells):
            continue  # with one column, a blank line is the only way to write an empty cell
        if filled(cells):
            # Some programs end only the header, or only the data rows, with a delimiter.
            usual = usual or len(cells)
            padded = len(cells) == usual and not filled(cells[width:] + first[usual:])
            if len(cells) != width and not padded:
                raise InputError(
                    f"{source}, line {number}: expected {width} cell{'s' * (width > 1)} as on line {start}, found "
                    f"{len(cells)}. Complete the row, or quote any cell that holds {delimiter!r} or a line break."
                )
        yield number, (cells + [""] * width)[:width]


def filled(cells: Iterable[str]) -> int:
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
    """Spreadsheets quote TSV cells as in CSV; in GLUE and the like, a quote is a character like any other.

    The first row that only one of the two would write settles it for the rest of the file.
    """
    width = None
    for number, line in lines:
        bare = _split(line)
        if '"' not in line:
            width = width or len(bare)
            yield number, bare
            continue
        # On standard input, a line that is a whole row must not wait for a closing quote that may never come.
        cells, taken = _try_quoted((number, line), iter(()) if source == STDIN and len(bare) == width else lines)
        if cells is None or _is_bare(cells, taken, width or len(cells), source):
            yield from ((at, _split(text)) for at, text in chain(taken, lines))
            return
        yield number, cells
        quotes_everything = width is None and len(cells) > 1 and not set(cells) & set(bare)
        if quotes_everything or any(mark in cell for cell in cells for mark in '"\t\n'):
            yield from _quoted_rows(lines, "\t", source)
        width = width or len(cells)


def _is_bare(cells: list[str], taken: list[Line], width: int, source: str) -> bool:
    """Whether lines that can be read as one quoted row, `cells`, were not written as one."""
    rows = [_split(text) for _, text in taken]
    if len(rows) > 1 and all(len(row) == width for row in rows):
        log.warning(
            f"{source}, lines {taken[0][0]} to {taken[-1][0]}: read as separate rows, although quotes enclose them. "
            "If they are one row, save the file as CSV."
        )
        return True
    unescaped = any('"' in cell for cell in set(cells) & set(rows[0]))
    return unescaped or len(rows[0]) == width > len(cells)


def _try_quoted(first: Line, rest: Iterator[Line]) -> tuple[list[str] | None, list[Line]]:
    """The row as a spreadsheet would mean it, if it can be read so, and the lines that the attempt used up."""
    taken: list[Line] = []

    def texts() -> Iterator[str]:
        for line in chain([first], rest):
            taken.append(line)
            yield line[1]

    try:
        return next(parse(texts(), "\t")), taken
    except csv.Error:
        return None, taken


def _split(line: str) -> list[str]:
    return line.removesuffix("\n").split("\t")
