"""Turn JSON objects, such as the lines of a JSON Lines file, into a table whose columns are their keys."""

import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import Any, TextIO

from bertsmith.data.formats.files import Line, Row, numbered_lines
from bertsmith.data.formats.header import fold, quote_names
from bertsmith.data.formats.limits import MAX_CHARACTERS, check_width, too_long_error
from bertsmith.data.formats.table import (
    NESTED,
    SAMPLE_ROWS,
    JsonLiteral,
    ListCell,
    Request,
    Table,
    TypedRow,
    UnusableCell,
)
from bertsmith.errors import InputError
from bertsmith.flags import as_list

log = logging.getLogger(__name__)

# Numbers stay as typed. NaN is how Python programs write a missing value.
DECODER = json.JSONDecoder(parse_int=JsonLiteral, parse_float=JsonLiteral, parse_constant=lambda _: None)
SURROGATE = re.compile("[\ud800-\udfff]")

Record = tuple[int, dict[str, Any]]  # its number, and the object


class _JsonRow(TypedRow):
    __slots__ = ("_values",)

    def __init__(self, values: list[Any]) -> None:
        super().__init__(map(to_cell, values))
        self._values = values

    def value(self, column: int) -> Any:
        return self._values[column]


def read_json_lines(lines: Iterator[Line], request: Request) -> Table:
    """Read lines that come only once, such as those of standard input."""
    return tabulate(_parse_lines(lines, request), request)


def read_json_lines_file(file: TextIO, request: Request) -> Table:
    def reread() -> Iterator[Record]:
        file.seek(0)
        return _parse_lines(numbered_lines(file, request.source), request)

    records = _parse_lines(numbered_lines(file, request.source), request)
    return tabulate(records, request, reread=reread if file.seekable() else None)


def as_object(value: Any) -> dict[str, Any] | None:
    """Return a row's object, also for spaCy's pair of a text and its annotations. Return None for anything else."""
    match value:
        case dict():
            return value
        case [str(text), dict(annotations)]:
            return {"text": text, **annotations}
    return None


def tabulate(
    records: Iterator[Record],
    request: Request,
    unit: str = "line",
    reread: Callable[[], Iterator[Record]] | None = None,
) -> Table:
    """Make a table of numbered objects, whose keys are its columns.

    With `reread`, which starts the records again, a first pass finds the keys that first come, or first have a value,
    after the usual sample. Their rows join the sample. Prediction skips that pass if the sample has a text.
    """
    head, records = request.peek(records)
    late: list[Record] = []
    texts = set(map(fold, as_list(request.options.text))) or request.text_names
    has_text = any(fold(key) in texts for _, record in head[:1] for key in record)
    if reread and len(head) == SAMPLE_ROWS and (request.labelled or not has_text):
        late = _find_late_keys(head, islice(records, SAMPLE_ROWS, None), request.source)
        head, records = head + late, reread()
    names = {fold(key): key.strip() for _, record in reversed(head) for key in record}
    order = list(dict.fromkeys(fold(key) for _, record in head for key in record))
    check_width(len(order), request.source)

    @lru_cache(maxsize=16)  # most objects have the same keys, and folding them is the slowest part of reading
    def match_keys(keys: tuple[str, ...]) -> tuple[list[str], list[str]]:
        """Return each column's key as this object spells it, and the keys that belong to no column."""
        spellings = {fold(key): key for key in keys}
        chosen = [spellings.get(name, name) for name in order]
        return chosen, sorted(set(keys) - set(chosen))

    def to_rows(records: Iterable[Record]) -> Iterator[Row]:
        warned = False
        for number, record in records:
            keys, unread = match_keys(tuple(record))
            if unread and not warned:
                warned = True
                log.warning(
                    f"{request.source}, {unit} {number}: {quote_names(unread, 5)} is left out. To keep it, give "
                    "the first object this key too, and let it differ from the others by more than case."
                )
            cells = _JsonRow(list(map(record.get, keys)))
            if cells and max(map(len, cells)) > MAX_CHARACTERS:
                raise too_long_error(f"{request.source}, {unit} {number}")
            yield number, cells

    sample, rows = request.peek(to_rows(records))
    return Table(request.source, [names[key] for key in order], [*sample, *to_rows(late)], rows, unit=unit)


def _find_late_keys(head: list[Record], others: Iterator[Record], source: str) -> list[Record]:
    """Return those of the `others` that are the first to have some key, or a value for it."""
    keys = {key for _, record in head for key in record}
    filled = {key for _, record in head for key, value in record.items() if value}
    late = []
    for number, record in others:
        if new := [key for key in record if key not in filled and (record[key] or key not in keys)]:
            keys.update(new)
            filled.update(key for key in new if record[key])
            check_width(len(keys), source)
            late.append((number, record))
    return late


def _parse_lines(lines: Iterator[Line], request: Request) -> Iterator[Record]:
    _, lines = request.start(lines)
    source = request.source
    return ((number, _parse_object(line, number, source)) for number, line in lines if line.strip())


def _parse_object(line: str, number: int, source: str) -> dict[str, Any]:
    try:
        record = DECODER.decode(line)
    except (json.JSONDecodeError, RecursionError) as error:
        problem = f"invalid JSON ({getattr(error, 'msg', 'nested too deeply')})"
    else:
        if isinstance(record, dict) or (record := as_object(record)) is not None:
            return record
        problem = "not a JSON object"
    array = " If the file is one JSON array, end its name with .json." * line.lstrip().startswith("[")
    raise InputError(f'{source}, line {number}: {problem}. Write one object a line, like {{"text": "Hello"}}.{array}')


def to_cell(value: Any) -> str:
    """Convert a JSON value to a table cell."""
    if isinstance(value, JsonLiteral):
        return str(value)
    if isinstance(value, str):
        return value if value.isascii() or not SURROGATE.search(value) else UnusableCell("half of a surrogate pair")
    if isinstance(value, list):
        items = [NESTED if isinstance(item, list) else to_cell(item) for item in value]
        return next((item for item in items if isinstance(item, UnusableCell)), None) or ListCell(items)
    if isinstance(value, dict):
        return NESTED
    return "" if value is None else json.dumps(value)
