"""Pass on the input's columns, for `predict` and `embed` to write beside what they compute."""

import json
import logging
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any

from bertsmith.data.examples import TextRow
from bertsmith.data.formats.header import fold, quote_names
from bertsmith.data.formats.table import JsonLiteral, ListCell, Table, TypedRow
from bertsmith.errors import InputError

log = logging.getLogger(__name__)

NOT_FLAT = (bool, dict, list, ListCell)


class OtherColumns:
    """The columns that are not in `text`. Their `names` differ from each other and from `taken`, even ignoring case."""

    def __init__(self, table: Table, text: Sequence[int], taken: Iterable[str]) -> None:
        self.columns = [index for index in range(len(table.names)) if index not in text]
        self.schema = table.schema
        self.names: list[str] = []
        used, given = set(map(fold, taken)), set(map(fold, table.names))
        renamed = []
        for index in self.columns:
            name = table.names[index]
            if not name or fold(name) in used:
                alternatives = (f"{name or 'column'}_{number}" for number in count(index + 1))
                name = next(each for each in alternatives if fold(each) not in used and fold(each) not in given)
                renamed.append(name)
            used.add(fold(name))
            self.names.append(name)
        if renamed:
            log.warning(f"{table.source}: columns whose name is empty or taken are written as {quote_names(renamed)}.")

    def of(self, row: TextRow) -> list[str | None]:
        """Return a row's values in these columns: each a string, a `JsonLiteral`, or None if it is missing."""
        cells = row.cells
        try:
            return [_flatten(cells.value(at) if isinstance(cells, TypedRow) else cells[at]) for at in self.columns]
        except RecursionError:
            raise InputError(f"{row.place}: a value is nested too deeply to be passed on. Remove it.") from None

    def by_column(self, rows: Sequence[TextRow]) -> Iterable[Sequence[str | None]]:
        """Return the same values for several rows, a column at a time."""
        cells = [row.cells for row in rows]
        if set(map(type, cells)) == {list}:  # as from CSV, whose cells need no look of their own
            columns = [[each[at] for each in cells] for at in self.columns]
            if all(set(map(type, column)) == {str} for column in columns):
                return columns
        return zip(*map(self.of, rows), strict=True)


def as_json(value: Any) -> str:
    """Serialize a value like `json.dumps`, but write a `JsonLiteral` without quotes."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_json(key)}: {as_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | ListCell):
        return f"[{', '.join(map(as_json, value.items if isinstance(value, ListCell) else value))}]"
    return value if isinstance(value, JsonLiteral) else json.dumps(value, ensure_ascii=False)


def _flatten(value: Any) -> str | None:
    return JsonLiteral(as_json(value)) if isinstance(value, NOT_FLAT) else value
