"""Read standard input. It has no extension, and each line is answered as it comes, so the first decides the format."""

import logging
import re
from collections.abc import Iterator

from bertsmith.data.formats.files import STDIN, Line
from bertsmith.data.formats.header import (
    DELIMITERS,
    MAX_TITLE_LINES,
    SEPARATOR_LINE,
    find_named_header,
    fold,
    quote_names,
    split,
)
from bertsmith.data.formats.json.records import read_json_lines
from bertsmith.data.formats.table import Request, Table
from bertsmith.data.formats.text_tables import read_delimited, read_plain
from bertsmith.data.schema.columns import IDENTIFIER
from bertsmith.errors import InputError
from bertsmith.flags import as_list

log = logging.getLogger(__name__)


def read_standard_input(lines: Iterator[Line], request: Request) -> Table:
    head, lines = request.peek(lines)
    first = head[0][1] if head else ""
    if re.match(r'\s*\{\s*["}]', first):
        return read_json_lines(lines, request)
    if head and _starts_table(first, request):
        if not request.options.no_header:
            log.info(f"{STDIN}: line 1 is taken as a header. If it is a text to classify, add --no-header.")
        return read_delimited(lines, request, "\t" if "\t" in first else ",;|")
    return read_plain(lines if request.options.no_header else _refuse_late_header(lines, request), request)


def _refuse_late_header(lines: Iterator[Line], request: Request) -> Iterator[Line]:
    """Stop at a header below titles, or each row of the table would be answered as one text."""
    for number, line in lines:
        if 1 < number <= MAX_TITLE_LINES + 1:
            cells = [fold(cell) for cell in re.split(rf"[{DELIMITERS}](?! )", line) if cell.strip()]
            if len(cells) > 1 and request.text_names & set(cells) and not _unknown_names(cells, request):
                raise InputError(
                    f"{STDIN}, line {number} is a header, but the lines above it were read as texts. "
                    "Remove them, or give the table as a file. If it is a text, add --no-header."
                )
        yield number, line


def _unknown_names(cells: list[str], request: Request) -> list[str]:
    """Return the cells that are no usual name of a text, label or id column."""
    usual = request.text_names | request.label_names
    return [cell for cell in cells if cell not in usual and not IDENTIFIER.fullmatch(cell)]


def _starts_table(line: str, request: Request) -> bool:
    if request.options.no_header:
        return bool(as_list(request.options.text))
    if SEPARATOR_LINE.fullmatch(line):
        return True
    header = find_named_header([line], DELIMITERS, request.text_names)
    return header is not None and _is_header(line, header[1], request)


def _is_header(line: str, delimiter: str, request: Request) -> bool:
    """Tell a header from a text that holds a column's usual name, such as "Great service, review"."""
    cells = [fold(cell) for cell in split(line, delimiter) if cell.strip()]
    if set(cells) & set(map(fold, as_list(request.options.text))):
        return True
    others = _unknown_names(cells, request)
    if len(cells) > 1 and not others:
        return True
    name = next(cell for cell in cells if cell in request.text_names)
    expected = bool(set(cells) & {"text", *request.trained_names})
    several_names = len(cells) - len(others) > 1
    phrases = any(" " in cell for cell in others)
    if len(cells) == 1:
        if expected:
            return True
    elif delimiter != "\t" and f"{delimiter} " in fold(line):  # prose has this space, and few tables do
        if not several_names and (phrases or not expected):
            return False
    elif request.pair and len(cells) == 2:
        return False
    elif several_names or len(cells) > 2 or not phrases:
        return True
    raise InputError(
        f"{STDIN}, line 1 may be a header or a text: {quote_names([line.strip()])}. "
        f"Add --text {name!r}{' and the other column' * request.pair} for a header, or --no-header for a text."
    )
