"""The columns beside the text, which `embed` passes on."""

import json
import logging
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any

from bertsmith.data.examples import TextRow
from bertsmith.data.formats.header import fold, shown
from bertsmith.data.formats.table import Bare, Listed, Stored, Table
from bertsmith.errors import InputError

log = logging.getLogger(__name__)


class OtherColumns:
    """Their `names` differ from one another and from those `taken`, even for a reader that ignores case."""

    def __init__(self, table: Table, text: Sequence[int], taken: Iterable[str]) -> None:
        self.columns = [index for index in range(len(table.names)) if index not in text]
        self.schema = table.schema
        self.names: list[str] = []
        used, given = set(map(fold, taken)), set(map(fold, table.names))
        changed = []
        for index in self.columns:
            name = table.names[index]
            if not name or fold(name) in used:
                numbered = (f"{name or 'column'}_{number}" for number in count(index + 1))
                name = next(each for each in numbered if fold(each) not in used and fold(each) not in given)
                changed.append(name)
            used.add(fold(name))
            self.names.append(name)
        if changed:
            log.warning(f"{table.source}: columns whose name is empty or taken are written as {shown(changed)}.")

    def of(self, row: TextRow) -> list[str | None]:
        """Each is a string, a Bare, or None for a missing value."""
        cells = row.cells
        try:
            return [_flat(cells.value(at) if isinstance(cells, Stored) else cells[at]) for at in self.columns]
        except RecursionError:
            raise InputError(f"{row.place}: a value is nested too deeply to be passed on. Remove it.") from None


def as_json(value: Any) -> str:
    """`json.dumps` would put quotes around a Bare."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_json(key)}: {as_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | Listed):
        return f"[{', '.join(map(as_json, value.items if isinstance(value, Listed) else value))}]"
    return value if isinstance(value, Bare) else json.dumps(value, ensure_ascii=False)


def _flat(value: Any) -> str | None:
    return Bare(as_json(value)) if isinstance(value, bool | dict | list | Listed) else value
