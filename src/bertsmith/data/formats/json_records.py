"""Turn JSON objects, such as the lines of a JSON Lines file, into a table whose columns are their keys."""

import json
import logging
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from bertsmith.data.formats.files import Line, Row
from bertsmith.data.formats.header import fold, quote_names
from bertsmith.data.formats.limits import MAX_CHARACTERS, check_width, too_long_error
from bertsmith.data.formats.table import NESTED, JsonLiteral, ListCell, Request, Table, TypedRow, UnusableCell
from bertsmith.errors import InputError

log = logging.getLogger(__name__)

# Numbers stay as typed. NaN is how Python programs write a missing value.
DECODER = json.JSONDecoder(parse_int=JsonLiteral, parse_float=JsonLiteral, parse_constant=lambda _: None)
SURROGATE = re.compile("[\ud800-\udfff]")

Record = tuple[int, dict[str, Any]]  # its number, and the object


class _JsonRow(TypedRow):
    __slots__ = ("_values",)

    def __init__(self, values: list[Any]) -> None:
        super().__init__(map(_to_cell, values))
        self._values = values

    def value(self, column: int) -> Any:
        return self._values[column]


def read_json_lines(lines: Iterator[Line], request: Request) -> Table:
    _, lines = request.start(lines)
    source = request.source
    return tabulate(((number, _parse_object(line, number, source)) for number, line in lines if line.strip()), request)


def tabulate(records: Iterator[Record], request: Request, unit: str = "line") -> Table:
    """Make a table of numbered objects. The keys of the first objects are its columns."""
    head, records = request.peek(records)
    names = {fold(key): key.strip() for _, record in reversed(head) for key in record}
    order = list(dict.fromkeys(fold(key) for _, record in head for key in record))
    check_width(len(order), request.source)

    @lru_cache(maxsize=16)  # most objects have the same keys, and folding them is the slowest part of reading
    def match_keys(keys: tuple[str, ...]) -> tuple[list[str], list[str]]:
        """Return each column's key as this object spells it, and the keys that belong to no column."""
        spellings = {fold(key): key for key in keys}
        chosen = [spellings.get(name, name) for name in order]
        return chosen, sorted(set(keys) - set(chosen))

    def all_rows() -> Iterator[Row]:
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

    sample, rows = request.peek(all_rows())
    return Table(request.source, [names[key] for key in order], sample, rows, unit=unit)


def _parse_object(line: str, number: int, source: str) -> dict[str, Any]:
    try:
        record = DECODER.decode(line)
    except (json.JSONDecodeError, RecursionError) as error:
        problem = f"invalid JSON ({getattr(error, 'msg', 'nested too deeply')})"
    else:
        if isinstance(record, dict):
            return record
        problem = "not a JSON object"
    array = " If the file is one JSON array, end its name with .json." * line.lstrip().startswith("[")
    raise InputError(f'{source}, line {number}: {problem}. Write one object a line, like {{"text": "Hello"}}.{array}')


def _to_cell(value: Any) -> str:
    """Convert a JSON value to a table cell."""
    if isinstance(value, JsonLiteral):
        return str(value)
    if isinstance(value, str):
        return value if value.isascii() or not SURROGATE.search(value) else UnusableCell("half of a surrogate pair")
    if isinstance(value, list):
        items = [NESTED if isinstance(item, list) else _to_cell(item) for item in value]
        return next((item for item in items if isinstance(item, UnusableCell)), None) or ListCell(items)
    if isinstance(value, dict):
        return NESTED
    return "" if value is None else json.dumps(value)
