"""Read CoNLL-U, the format of Universal Dependencies: a word a line, in ten columns."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from bertsmith.data.formats.files import Line, Row
from bertsmith.data.formats.table import ListCell, Request, Table
from bertsmith.errors import InputError

COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
DECLARED = re.compile(r"#\s*global\.columns\s*=(.*\S)")  # by CoNLL-U Plus
WORD_ID = re.compile(r"[0-9]+")
OTHER_ID = re.compile(r"[0-9]+[-.][0-9]+")  # a contraction, whose words follow, or an empty node


def looks_like_conllu(lines: Sequence[str]) -> bool:
    """Tell whether lines have the ten columns, with a word's number in the first and its head's in the seventh."""
    rows = [line.split("\t") for line in lines if line.strip() and not line.startswith("#")]
    words = [cells for cells in rows if len(cells) == len(COLUMNS) and re.fullmatch(r"[0-9]+|_", cells[6])]
    starts = bool(words) and rows[0][0].partition("-")[0] == "1" and " " not in rows[0][1]
    return starts and all(WORD_ID.match(cells[0]) for cells in words) and 2 * len(words) > len(rows)


def read_conllu(lines: Iterator[Line], request: Request) -> Table:
    """Read each sentence as one row, whose cells list the values of a column. One with only _ is empty."""
    head, lines = request.start(lines)
    declared = DECLARED.match(head[0][1])
    names = declared[1].lower().split() if declared else list(COLUMNS)

    def sentences() -> Iterator[Row]:
        for _, block in groupby(lines, lambda line: not line[1].strip()):
            rows = [(at, cells) for at, line in block if (cells := _split(line, names, request.source, at))]
            if rows:
                columns = zip(names, zip(*(cells for _, cells in rows), strict=True), strict=True)
                yield rows[0][0], [ListCell(c) if name == "form" or set(c) != {"_"} else "" for name, c in columns]

    sample, rows = request.peek(sentences())
    if not sample:
        raise InputError(f"{request.source} has only comments. Give a file with one word a line.")
    return Table(request.source, names, sample, rows)


def _split(line: str, names: Sequence[str], source: str, number: int) -> list[str]:
    """Return the cells of a word's line, and none for any other line."""
    if not line.strip() or (line.startswith("#") and (names[0] == "id" or "\t" not in line)):
        return []
    cells = [cell.strip(" ") for cell in line.strip().split("\t")] if "\t" in line.strip() else line.split()
    if names[0] == "id" and OTHER_ID.fullmatch(cells[0]):
        return []
    if len(cells) != len(names) or (names[0] == "id" and not WORD_ID.fullmatch(cells[0])):
        raise InputError(
            f"{source}, line {number} is not CoNLL-U. Write a word's number and {len(names) - 1} more columns, "
            "separated by tabs, with _ for an empty one."
        )
    return cells
