"""What the readers of BEIR folders and of tables share: finding columns, skipping blank rows, and parsing grades."""

from collections.abc import Iterator, Sequence

from bertsmith.data.formats.delimited import count_filled
from bertsmith.data.formats.files import Row
from bertsmith.data.formats.header import fold
from bertsmith.data.formats.table import SourceLines, Table
from bertsmith.data.schema.label_cells import LabelCells, parse_labels
from bertsmith.errors import InputError
from bertsmith.registry import LabelKind

GRADES = ("label", "relevance", "relevant", "rel", "grade", "is_selected", "is_duplicate", "quality")
SCORES = ("score", "similarity", "similarity_score", "relatedness_score")
YES_OR_NO = {"true": "1", "yes": "1", "false": "0", "no": "0"}


def column_key(name: str) -> str:
    """Return what the spellings query-id, Query ID and query_id share."""
    return fold(name).replace("-", "").replace("_", "").replace(" ", "")


def header_names(names: Sequence[str]) -> frozenset[str]:
    """Return the spellings by which a reader tells the header from a title above it."""
    return frozenset(fold(name.replace("_", mark)) for name in names for mark in ("_", "-", " ", ""))


def column_named(table: Table, names: Sequence[str]) -> int | None:
    """Return the column that has the earliest of these names, if any has one."""
    keys = list(map(column_key, table.names))
    for name in names:
        if (count := keys.count(column_key(name))) > 1:
            raise InputError(f"{table.source} has {count} columns named {name!r}. Rename or remove all but one.")
        if count:
            return keys.index(column_key(name))
    return None


def filled_rows(table: Table) -> Iterator[Row]:
    """Yield the rows, but for blank ones and the header again, which files that were joined have."""
    names = table.names
    for row in table.rows:
        repeats_header = row[1][0].strip() == names[0] and list(map(str.strip, row[1])) == names
        if (table.headerless or not repeats_header) and count_filled(row[1]):
            yield row


def label_cells(table: Table, column: int, numbers: Sequence[int], cells: Sequence[str]) -> LabelCells:
    cells = [YES_OR_NO.get(cell.strip().lower(), cell) for cell in cells]
    lines = SourceLines(table.unit, numbers)
    return LabelCells(table.source, table.names[column], cells, lines, delimiter=table.delimiter)


def parse_scores(cells: LabelCells) -> list[float]:
    return parse_labels(cells, LabelKind.NUMBER)


def parse_grades(cells: LabelCells) -> list[int]:
    scores = parse_scores(cells)
    if fractions := [at for at, score in enumerate(scores) if not score.is_integer()]:
        raise cells.error(fractions[0], "which is no whole number", "Give 0 for not relevant, and 1 or more otherwise.")
    return list(map(int, scores))
