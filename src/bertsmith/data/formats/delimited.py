"""Parse lines of CSV or TSV into rows of equal width.

The parser is the standard library's, in strict mode: unlike a database's reader it streams, reads standard input
and any codec, knows the line of each row, and takes no time to import.
"""

import csv
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import itemgetter
from typing import TYPE_CHECKING

from bertsmith.data.formats.files import STDIN, Line, Row
from bertsmith.data.formats.limits import MAX_CHARACTERS, check_width
from bertsmith.data.formats.table import SAMPLE_ROWS
from bertsmith.errors import InputError

if TYPE_CHECKING:
    from _csv import Reader

log = logging.getLogger(__name__)


def parse(lines: Iterable[str], delimiter: str, quote: str = '"', *, strict: bool = True) -> "Reader":
    csv.field_size_limit(MAX_CHARACTERS)  # the csv module has only this process-wide setting
    if quote == "'":
        # An apostrophe within a cell is often escaped or left single. NUL, which no line holds, stands in for it.
        edge = re.escape(delimiter)
        apostrophe = re.compile(rf"\\'(?!$)|(?<=[^{edge}'])(?<!{edge} )'(?=[^{edge}'\n])")
        lines = (apostrophe.sub("\0", re.sub("' +$", "'", line)) for line in lines)
    return csv.reader(lines, delimiter=delimiter, quotechar=quote, strict=strict, skipinitialspace=True)


def find_quote(lines: Sequence[str], delimiter: str) -> str:
    """Return the quote character: the single one if the first lines use it as CSV would, and fit it no worse."""
    edge = re.escape(delimiter)
    quoted_cell = re.compile(rf"(?:^|{edge}) ?'((?:\\'|''|[^']|'(?!{edge}|$))*+)'(?={edge}|$)")
    lines = [line for line in lines if line.strip()]
    quoted = [quoted_cell.findall(line.rstrip()) for line in lines]
    needed = any(delimiter in cell or "''" in cell for cells in quoted for cell in cells)
    if not (needed or (len(lines) > 1 and all(quoted[1:]))):
        return '"'

    def count_widths(quote: str) -> int:
        rows = list(parse(lines, delimiter, quote, strict=False))
        return len(set(map(len, rows[: SAMPLE_ROWS - 1])))

    try:
        single, double = count_widths("'"), count_widths('"')
    except csv.Error:  # an overlong cell: reading the rows reports it, with its line
        return '"'
    # Whatever quotes with apostrophes leaves none outside its quotes, and starts no cell with the other quote.
    outside = (quoted_cell.sub(delimiter, line.rstrip()) for line in lines)
    contradicted = any(re.search(rf"'|(?:^|{edge}) ?\"", rest) for rest in outside)
    return "'" if single < double or (single == double and not contradicted) else '"'


def read_rows(lines: Iterator[Line], delimiter: str, source: str, quote: str = '"') -> Iterator[Row]:
    """Yield every row, the header included, at the width of the first."""
    if quote == "'":
        quoted = _quoted_rows(lines, delimiter, source, quote)
        rows: Iterator[Row] = ((number, [cell.replace("\0", "'") for cell in cells]) for number, cells in quoted)
    else:
        rows = _tab_rows(lines, source) if delimiter == "\t" else _quoted_rows(lines, delimiter, source)
    start, first = next(rows)
    width = len(first)
    check_width(width, source)
    yield start, first
    data_width, warned = None, False
    for row in rows:
        if data_width and len(row[1]) == width:
            yield row
            continue
        number, cells = row
        if width > 1 and len(cells) <= 1 and not count_filled(cells):
            continue  # with one column, a blank line is the only way to write an empty cell
        if count_filled(cells):
            # Some programs end only the header, or only the data rows, with a delimiter.
            data_width = data_width or max(len(cells), width)
            lacks_named = count_filled(first[len(cells) :])
            if (
                count_filled(cells[width:])
                or width < len(cells) != data_width
                or (lacks_named and _is_broken(cells, first))
            ):
                raise InputError(
                    f"{source}, line {number}: expected {width} cell{'s' * (width > 1)} as on line {start}, found "
                    f"{len(cells)}. Separate the cells with {delimiter!r}, and quote any that holds it or a line break."
                )
            if lacks_named and not warned:
                warned = True
                log.warning(
                    f"{source}, line {number}: the row ends early, and cells that a row omits are taken as empty. "
                    "If a line break has split it, quote that cell."
                )
        yield number, (cells + [""] * width)[:width]


def _is_broken(cells: list[str], first: list[str]) -> bool:
    """Tell whether a short row does more than omit empty cells: it is a stray line, or has another delimiter."""
    if len(cells) > 1:
        return False
    return count_filled(first) > 2 or bool(re.search(r"[\t;|]|,(?! )", cells[0].replace("; ", "").rstrip(",;")))


def count_filled(cells: Iterable[str]) -> int:
    """Count the cells that are not blank."""
    return sum(bool(cell.strip()) for cell in cells)


def _quoted_rows(lines: Iterator[Line], delimiter: str, source: str, quote: str = '"') -> Iterator[Row]:
    if (first := next(lines, None)) is None:
        return
    number = start = first[0]
    reader = parse(map(itemgetter(1), chain([first], lines)), delimiter, quote)
    try:
        for cells in reader:
            yield number, cells
            number = start + reader.line_num
    except csv.Error as error:
        problem = f"runs past {MAX_CHARACTERS:,} characters" if "limit" in str(error) else "does not end in a quote"
        raise InputError(
            f"{source}, line {number}: a quoted cell {problem}. "
            f"Close the quote at the end of the cell, and double any quote inside it ({quote * 2})."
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
