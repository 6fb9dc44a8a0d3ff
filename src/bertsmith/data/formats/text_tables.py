"""Read lines of text as a table: CSV, TSV, a text and a label a line, one text a line, or TREC's questions."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from bertsmith.data.formats.delimited import count_filled, find_quote, read_rows
from bertsmith.data.formats.files import Line, Row
from bertsmith.data.formats.header import (
    DELIMITERS,
    NUMBER,
    SEPARATOR_LINE,
    are_classes,
    find_by_shape,
    find_named_header,
    fold,
    is_prose,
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
    # A label at the edge of each line proves its delimiter too, whatever the extension says.
    for other in () if header or stated else "@" + DELIMITERS * all(delimiters[0] not in text for text in texts):
        if other not in delimiters and (side := _label_side(texts, other)) is not None:
            if other == "@":
                return _read_split_once(lines, request, other, side)
            delimiters = other
            break
    start, delimiter = header or find_by_shape(texts, delimiters, titles=not no_header)
    rows = read_rows(islice(lines, start, None), delimiter, source, find_quote(texts[start:], delimiter))
    table = replace(split_header(rows, request), delimiter=delimiter)
    if start and not no_header:
        first = "the first row" if table.headerless else "the header"
        log.warning(f"{source}: took line {head[start][0]} as {first}, and left out the lines above it.")
    return table


def find_labelled_reader(lines: Sequence[str], request: Request) -> Callable[[Iterator[Line], Request], Table] | None:
    """Return the reader for lines that have a label beside each text, or None if they may be texts alone."""
    if has_header(lines, request):
        return partial(read_delimited, delimiters=DELIMITERS)
    lines = [line for line in lines if line.strip()]
    for delimiter in "\t@;|, ":
        side = _label_side(lines, delimiter)
        widths = {line.count(delimiter) + 1 for line in lines}
        if delimiter == "\t" and len(widths) == 1 and min(widths) > 1 + request.pair and _has_class_column(lines):
            return partial(read_delimited, delimiters=delimiter)
        if side is None or request.pair or not (request.labelled or _has_known_labels(lines, delimiter, side, request)):
            continue
        quoted = find_quote(lines, delimiter) == "'" or any(_is_quoted(line, delimiter) for line in lines)
        if delimiter in DELIMITERS and (
            quoted or (min(widths) > 2 and len(widths) == 1) or (delimiter == "\t" and max(widths) > 2)
        ):
            return partial(read_delimited, delimiters=delimiter)
        return partial(_read_split_once, delimiter=delimiter, side=side)
    return None


def _has_known_labels(lines: Sequence[str], delimiter: str, side: int, request: Request) -> bool:
    """Tell whether lines to predict on have the model's classes or their ids on one side, and not more of the text."""
    if delimiter == "\t" or not request.classes:
        return True
    classes = set(map(fold, request.classes))
    edges = [fold(_split_once(line, delimiter, side)[-side]).strip("\"'") for line in lines]
    known = ((edge.isdecimal() and delimiter != " ") or classes & {edge, *re.split("[|;,]", edge)} for edge in edges)
    return 2 * sum(map(bool, known)) > len(lines)


def _is_quoted(line: str, delimiter: str) -> bool:
    """Tell whether a line has a cell that is quoted as in CSV."""
    edge = re.escape(delimiter)
    return bool(re.search(rf'(?:^|{edge})"(?:[^"]|"")*+"(?:{edge}|$)', line))


def _split_once(line: str, delimiter: str, side: int) -> list[str]:
    """Split off the first cell (side 0) or the last (side 1)."""
    line = line.removesuffix("\n")
    return line.rsplit(delimiter, 1) if side else line.split(delimiter, 1)


def _label_side(lines: Sequence[str], delimiter: str) -> int | None:
    """Return the side, 0 or 1, on which the delimiter separates a label from the prose of nearly every line."""
    lines = [line for line in lines if line.strip()]
    # Prose has spaces too, also after each comma, and may have a mention or end in an e-mail address.
    in_prose = {" ": " ", ",": ", ", "@": r"(?<![^\s,;|\"'])@\w|@[\w-]+\.\w"}.get(delimiter)
    for side in (0, 1):
        rows = [cells for line in lines if len(cells := _split_once(line, delimiter, side)) == 2]
        labels, texts = ([cells[at].strip() for cells in rows] for at in (side, 1 - side))
        if len(rows) < 0.9 * len(lines) or not is_prose(texts) or 2 * count_filled(labels) <= len(rows):
            continue
        starts = ((delimiter.join(cells), len(cells[0])) for cells in rows)
        if not in_prose or 2 * sum(bool(re.compile(in_prose).match(*start)) for start in starts) <= len(rows):
            if _are_labels(labels):
                return side
        elif all(map(str.isdecimal, labels)) and are_classes(labels) and not (side and delimiter == " "):
            return side
    return None


def _are_labels(values: Sequence[str]) -> bool:
    """Tell whether values are short classes or numbers. The first may be a column's name."""
    if len(values) < 4 or is_prose(values):
        return False
    # Of many classes, the first lines need not show most twice.
    repeat = are_classes(values) or (len(values) > 100 and len(set(values)) < 0.8 * len(values))
    return repeat or all(map(NUMBER.fullmatch, values[1:]))


def _has_class_column(lines: Sequence[str]) -> bool:
    """Tell whether lines with equally many tabs have a column of prose and one of labels."""
    columns = list(zip(*(line.rstrip("\n").split("\t") for line in lines), strict=True))
    return any(map(is_prose, columns)) and any(map(_are_labels, columns))


def _read_split_once(lines: Iterator[Line], request: Request, delimiter: str, side: int) -> Table:
    """Read lines such as text@label, whose text may hold the delimiter without quotes."""

    def row(number: int, line: str) -> Row:
        if len(cells := _split_once(line, delimiter, side)) == 2:
            return number, cells
        return number, [cells[0], ""] if side else ["", cells[0]]

    head, lines = request.start(lines)
    if start := next(index for index, (_, line) in enumerate(head) if delimiter in line):
        log.warning(f"{request.source}: left out the lines above line {head[start][0]}, which have no label.")
    rows = (row(number, line) for number, line in islice(lines, start, None) if line.strip())
    return replace(split_header(rows, request), delimiter=delimiter)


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
