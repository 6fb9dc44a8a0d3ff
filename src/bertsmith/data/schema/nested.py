"""Reach the values inside a table's cells, and make columns of them, as --text data.text asks."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from bertsmith.data.formats.files import Row
from bertsmith.data.formats.header import fold
from bertsmith.data.formats.json.records import DECODER, to_cell
from bertsmith.data.formats.limits import MAX_CHARACTERS, check_width, too_long_error
from bertsmith.data.formats.table import NESTED, ListCell, Request, Table, TypedRow

SERIALIZED = re.compile(r"""\s*(?:\{\s*["']|\[\s*[\[\]({"'])""")
KeyPath = tuple[int, Sequence[str]]  # a column, and the keys to follow in its cells


class _ExtendedRow(TypedRow):
    __slots__ = ("_added", "_cells")

    def __init__(self, cells: list[str], added: list[Any]) -> None:
        super().__init__([*cells, *map(to_cell, added)])
        self._cells, self._added = cells, added

    def value(self, column: int) -> Any:
        if column >= len(self._cells):
            return self._added[column - len(self._cells)]
        return self._cells.value(column) if isinstance(self._cells, TypedRow) else self._cells[column]


def cell_value(cells: list[str], column: int, *, parse: bool = True) -> Any:
    """Return a cell's list or object, or else its text. With `parse`, JSON or Python's notation in a text counts."""
    cell = cells[column]
    if isinstance(cell, ListCell):
        return list(cell.items)
    if cell is NESTED and isinstance(cells, TypedRow):
        return cells.value(column)
    if parse and SERIALIZED.match(cell):
        with suppress(json.JSONDecodeError, RecursionError):
            return DECODER.decode(cell)
        # pandas writes lists to CSV in Python's notation.
        with (
            suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            return DECODER.decode(json.dumps(ast.literal_eval(cell.strip())))
    return cell


def add_nested_columns(table: Table, request: Request, names: Iterable[str]) -> Table:
    """Add a column for each of the `names` that is a path into a cell, and for what annotation tools call `data`."""
    columns = {fold(name): index for index, name in enumerate(table.names)}
    paths: dict[str, KeyPath] = {}
    for name in names:
        first, *keys = name.split(".")
        if keys and fold(name) not in columns and fold(first) in columns:
            path = columns[fold(first)], keys
            paths |= {name: path} if any(_follow(cells, path) is not None for _, cells in table.sample) else {}
    if "data" in columns and not (request.text_names - {"data"}) & columns.keys():
        paths |= {name: path for name, path in _data_paths(table, columns).items() if fold(name) not in columns}
    if not paths:
        return table
    check_width(len(table.names) + len(paths), table.source)

    def extend(row: Row) -> Row:
        cells = _ExtendedRow(row[1], [_follow(row[1], path) for path in paths.values()])
        if max(map(len, cells)) > MAX_CHARACTERS:
            raise too_long_error(f"{table.source}, {table.unit} {row[0]}")
        return row[0], cells

    sample, rows = list(map(extend, table.sample)), map(extend, table.rows)
    return replace(table, names=[*table.names, *paths], sample=sample, rows=rows, schema=None)


def _data_paths(table: Table, columns: dict[str, int]) -> dict[str, KeyPath]:
    """Find the texts in the column `data`: Label Studio has an object of them there, and doccano the text itself."""
    column = columns["data"]
    values = [cell_value(cells, column) for _, cells in table.sample]
    keys = [key for value in values if isinstance(value, dict) for key in value]
    if not keys and columns.keys() == {"id", "data", "label"}:
        return {"text": (column, ())}
    return {key: (column, [key]) for key in keys}


def _follow(cells: list[str], path: KeyPath) -> Any:
    """Return the value at a path, or None. A number in it is a position in a list, from 0."""
    column, keys = path
    value = cell_value(cells, column, parse=bool(keys))
    for key in keys:
        if isinstance(value, list) and re.fullmatch(r"[0-9]{1,9}", key):
            value = value[int(key)] if int(key) < len(value) else None
        else:
            value = value.get(key) if isinstance(value, dict) else None
    return value
