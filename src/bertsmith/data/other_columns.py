"""The columns beside the text, which `embed` passes on."""

import logging
from collections.abc import Iterable, Sequence
from itertools import count

from bertsmith.data.examples import TextRow
from bertsmith.data.header import fold, shown
from bertsmith.data.table import Listed, Table, Unusable

log = logging.getLogger(__name__)


class OtherColumns:
    """Their `names` differ from one another and from those `taken`, even for a reader that ignores case."""

    def __init__(self, table: Table, text: Sequence[int], taken: Iterable[str]) -> None:
        self._columns = [index for index in range(len(table.names)) if index not in text]
        self._unusable: set[int] = set()
        self.names: list[str] = []
        used, given = set(map(fold, taken)), set(map(fold, table.names))
        changed = []
        for index in self._columns:
            name = table.names[index]
            if not name or fold(name) in used:
                numbered = (f"{name or 'column'}_{number}" for number in count(index + 1))
                name = next(each for each in numbered if fold(each) not in used and fold(each) not in given)
                changed.append(name)
            used.add(fold(name))
            self.names.append(name)
        if changed:
            log.warning(f"{table.source}: columns whose name is empty or taken are written as {shown(changed)}.")

    def of(self, row: TextRow) -> list[str | tuple[str, ...]]:
        cells: list[str | tuple[str, ...]] = []
        for index, name in zip(self._columns, self.names, strict=True):
            cell = row.cells[index]
            if isinstance(cell, Unusable) and index not in self._unusable:
                self._unusable.add(index)
                log.warning(f"{row.place}: {name!r} holds {cell}. Such cells are written empty; text would be kept.")
            cells.append("" if isinstance(cell, Unusable) else cell.items if isinstance(cell, Listed) else cell)
        return cells
