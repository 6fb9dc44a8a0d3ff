"""Read lines of text as a table: CSV, TSV, one text a line, or TREC's questions."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from bertsmith.data.formats.delimited import count_filled, read_rows
from bertsmith.data.formats.files import Line, Row
from bertsmith.data.formats.header import (
    DELIMITERS,
    SEPARATOR_LINE,
    find_by_shape,
    find_named_header,
    fold,
    split,
    split_header,
)
from bertsmith.data.formats.table import Request, Table, positions
from bertsmith.errors import InputError
from bertsmith.flags import as_list

log = logging.getLogger(__name__)

TREC_CLASS = re.compile(r"\s*(ABBR|DESC|ENTY|HUM|LOC|NUM):[a-z]+\s")
CLASS_PREFIX = re.compile(r"\s*([^\s:]+):\S+(?:\s|$)")  # any COARSE:fine


def read_delimited(lines: Iterator[Line], request: Request, delimiters: str) -> Table:
    """Read CSV or TSV: find the delimiter among `delimiters`, and skip any titles above the header."""
    source, no_header = request.source, request.options.no_header
    head, lines = request.start(lines)
    if stated := SEPARATOR_LINE.fullmatch(head[0][1]):
        delimiters = stated[1]
        head, lines = request.start(islice(lines, 1, None))
    texts = [text for _, text in head]
    expected = request.text_names | request.label_names
    header = (
        None
        if no_header
        else find_named_header(texts, stated[1] if stated else _with_other_delimiters(delimiters), expected)
    )
    start, delimiter = header or find_by_shape(texts, delimiters, titles=not no_header)
    if start and not no_header:
        log.warning(f"{source}: took line {head[start][0]} as the header, and left out the lines above it.")
    return split_header(read_rows(islice(lines, start, None), delimiter, source), request)


def read_headerless(lines: Iterator[Line], request: Request) -> Table:
    """Read rows without a header, separated by tabs or by commas, whatever the extension says."""
    head, lines = request.start(lines)
    # Bare quotes hide rows from a count by shape, and prose has commas.
    tabs = all("\t" in line for _, line in head if line.strip())
    headerless = replace(request, options=replace(request.options, no_header=True))
    return read_delimited(lines, headerless, "\t" if tabs else "\t,")


def has_header(lines: Sequence[str], request: Request) -> bool:
    """Tell whether lines that could be texts start a table. Prose has commas, so beside one, one name is not enough."""
    expected = request.text_names | request.label_names
    header = find_named_header(lines, DELIMITERS, expected)
    if request.options.no_header or not header:
        return False
    cells = split(lines[header[0]], header[1])
    return len(expected & {fold(cell) for cell in cells}) > 1 or (header[1] == "\t" and len(cells) > 1)


def _with_other_delimiters(delimiters: str) -> str:
    """Append the other delimiters: a line of known names proves its delimiter, whatever the extension says."""
    return "".join(dict.fromkeys(delimiters + DELIMITERS))


def read_plain(lines: Iterator[Line], request: Request) -> Table:
    """Read one text a line, or one pair with a tab between its texts."""
    width = 2 if request.pair else 1
    if as_list(request.options.text):
        log.warning(f"{request.source} has no header with the --text column, and is read as one text a line.")

    def row(number: int, line: str) -> Row:
        line = line.rstrip("\r\n")
        cells = line.split("\t") if request.pair else [line]
        if len(cells) != width and count_filled(cells):
            raise InputError(f"{request.source}, line {number}: expected a pair. Put one tab between the two texts.")
        return number, cells if len(cells) == width else [""] * width

    return Table(request.source, positions(width), [], (row(*line) for line in lines), plain=True)


def looks_like_trec(lines: Sequence[str]) -> bool:
    """Tell whether most lines start with a TREC class. Not all need to, so that reading can name a wrong line."""
    lines = [line for line in lines if line.strip()]
    return 2 * sum(bool(TREC_CLASS.match(line)) for line in lines) > len(lines)


def read_trec(lines: Iterator[Line], request: Request) -> Table:
    """Read TREC's questions, with the coarse class as the label."""
    _, lines = request.start(lines)
    sample, rows = request.peek(_trec_row(number, line, request) for number, line in lines if line.strip())
    return Table(request.source, ["text", "label"], sample, rows)


def _trec_row(number: int, line: str, request: Request) -> Row:
    if classes := CLASS_PREFIX.match(line):
        return number, [line[classes.end() :].strip(), classes[1]]
    label, tab, text = line.partition("\t")
    if not tab:
        raise InputError(
            f"{request.source}, line {number} has no label. "
            "Write it as in 'LOC:city Where is Aspen ?', or as a label, a tab and the text."
        )
    return number, [text.strip(), label.strip()]
