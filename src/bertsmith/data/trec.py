"""TREC's question files: `COARSE:fine question`, or a label, a tab and the question."""

import re
from collections.abc import Iterator, Sequence

from bertsmith.data.lines import Line, Row
from bertsmith.data.table import Request, Table
from bertsmith.errors import InputError

PUBLISHED = re.compile(r"\s*(ABBR|DESC|ENTY|HUM|LOC|NUM):[a-z]+\s")
CLASSES = re.compile(r"\s*([^\s:]+):\S+(?:\s|$)")


def looks_like_trec(lines: Sequence[str]) -> bool:
    """Most lines are enough, so that reading names the line that is wrong."""
    lines = [line for line in lines if line.strip()]
    return 2 * sum(bool(PUBLISHED.match(line)) for line in lines) > len(lines)


def read_trec(lines: Iterator[Line], request: Request) -> Table:
    _, lines = request.start(lines)
    sample, rows = request.peek(_row(number, line, request) for number, line in lines if line.strip())
    return Table(request.source, ["text", "label"], sample, rows)


def _row(number: int, line: str, request: Request) -> Row:
    if classes := CLASSES.match(line):
        return number, [line[classes.end() :].strip(), classes[1]]
    label, tab, text = line.partition("\t")
    if not tab:
        raise InputError(
            f"{request.source}, line {number} has no label. "
            "Write it as in 'LOC:city Where is Aspen ?', or as a label, a tab and the text."
        )
    return number, [text.strip(), label.strip()]
