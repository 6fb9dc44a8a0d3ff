"""From a file of any format to a lazy table of text cells. A format is one function and one entry in FORMATS."""

import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

from bertsmith.data.delimited import filled, read_rows
from bertsmith.data.header import (
    DELIMITERS,
    SEPARATOR_LINE,
    check_header,
    find_by_shape,
    find_named_header,
    fold,
    shown,
)
from bertsmith.data.lines import STDIN, Line, Row, open_lines
from bertsmith.data.table import Request, Table, Unusable, positions
from bertsmith.errors import InputError
from bertsmith.options import listed

log = logging.getLogger(__name__)


@contextmanager
def open_table(request: Request) -> Iterator[Table]:
    path = Path(request.path)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give a CSV, TSV or JSON Lines file.")
    reader = _read_stdin if str(request.path) == "-" else FORMATS.get(path.suffix.lower())
    with open_lines(request.path, request.options.encoding) as lines:
        if reader is None:
            raise InputError(f"{path} is not in a supported format. Save it as one of {', '.join(FORMATS)}.")
        yield reader(lines, request)


def _read_delimited(lines: Iterator[Line], request: Request, delimiters: str) -> Table:
    source, no_header = request.source, request.options.no_header
    head, lines = _start(lines, request)
    if stated := SEPARATOR_LINE.fullmatch(head[0][1]):
        delimiters = stated[1]
        head, lines = _start(islice(lines, 1, None), request)
    texts = [text for _, text in head]
    expected = request.text_names | request.label_names
    named = None if no_header else find_named_header(texts, stated[1] if stated else _all(delimiters), expected)
    start, delimiter = named or find_by_shape(texts, delimiters, titles=not no_header)
    if start and not no_header:
        log.warning(f"{source}: took line {head[start][0]} as the header, and left out the lines above it.")
    rows = read_rows(islice(lines, start, None), delimiter, source)
    if no_header:
        sample, rows = request.peek(rows)
        number, first = sample[0]
        if request.text_names & {fold(cell) for cell in first}:
            log.warning(f"{source}, line {number} looks like a header, but --no-header makes it data: {shown(first)}.")
        return Table(source, positions(len(first)), sample, rows)
    header = next(rows)
    sample, rows = request.peek(rows, live=0)
    check_header(header, sample, expected, source)
    return Table(source, [name.strip() for name in header[1]], sample, rows)


def _all(delimiters: str) -> str:
    """A line of known names proves its delimiter, whatever the file's extension promises."""
    return "".join(dict.fromkeys(delimiters + DELIMITERS))


def _read_json_lines(lines: Iterator[Line], request: Request) -> Table:
    _, lines = _start(lines, request)
    objects = ((number, _json_object(line, number, request.source)) for number, line in lines if line.strip())
    head, records = request.peek(objects)
    names = {fold(key): key.strip() for _, record in reversed(head) for key in record}
    order = list(dict.fromkeys(fold(key) for _, record in head for key in record))

    def row(number: int, record: dict[str, Any]) -> Row:
        values = {fold(key): value for key, value in record.items()}
        return number, [_json_cell(values.get(key)) for key in order]

    sample, rows = request.peek(row(*record) for record in records)
    return Table(request.source, [names[key] for key in order], sample, rows)


def _json_object(line: str, number: int, source: str) -> dict[str, Any]:
    try:
        # Numbers stay as typed. NaN is how Python programs write a missing value.
        record = json.loads(line, parse_int=str, parse_float=str, parse_constant=lambda _: None)
    except (json.JSONDecodeError, RecursionError) as error:
        problem = f"invalid JSON ({getattr(error, 'msg', 'nested too deeply')})"
    else:
        if isinstance(record, dict):
            return record
        problem = "not a JSON object"
    raise InputError(f'{source}, line {number}: {problem}. Write one object a line, like {{"text": "Hello"}}.')


def _json_cell(value: Any) -> str:
    if isinstance(value, list | dict):
        return Unusable("a list or an object")
    if isinstance(value, str):
        return Unusable("half of a surrogate pair") if re.search("[\ud800-\udfff]", value) else value
    return "" if value is None else json.dumps(value)


def _read_plain(lines: Iterator[Line], request: Request) -> Table:
    width = 2 if request.pair else 1
    if listed(request.options.text):
        log.warning(f"{request.source} has no header with the --text column, and is read as one text a line.")

    def row(number: int, line: str) -> Row:
        cells = line.split("\t") if request.pair else [line]
        if len(cells) != width and filled(cells):
            raise InputError(f"{request.source}, line {number}: expected a pair. Put one tab between the two texts.")
        return number, cells if len(cells) == width else [""] * width

    return Table(request.source, positions(width), [], (row(*line) for line in lines), plain=True)


def _read_stdin(lines: Iterator[Line], request: Request) -> Table:
    """There is no extension to go by, so the first line decides."""
    head, lines = request.peek(lines)
    first = head[0][1] if head else ""
    if re.match(r'\s*\{\s*["}]', first):
        return _read_json_lines(lines, request)
    if head and _starts_table([first], request):
        if not request.options.no_header:
            log.info(f"{STDIN}: line 1 is taken as a header. If it is a text to classify, add --no-header.")
        return _read_delimited(lines, request, "\t" if "\t" in first else ",;|")
    return _read_plain(lines, request)


def _starts_table(lines: Sequence[str], request: Request) -> bool:
    if request.options.no_header:
        return bool(listed(request.options.text))
    return bool(SEPARATOR_LINE.fullmatch(lines[0]) or find_named_header(lines, DELIMITERS, request.text_names))


def _start(lines: Iterator[Line], request: Request) -> tuple[list[Line], Iterator[Line]]:
    """A look at the lines from the first that is not blank."""
    head, lines = request.peek(dropwhile(lambda line: not line[1].strip(), lines))
    if not head:
        raise InputError(f"{request.source} is empty. Give a file with one example a row.")
    return head, lines


FORMATS: dict[str, Callable[[Iterator[Line], Request], Table]] = {
    ".csv": partial(_read_delimited, delimiters=",;\t|"),
    ".tsv": partial(_read_delimited, delimiters="\t"),
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".txt": _read_plain,
}
