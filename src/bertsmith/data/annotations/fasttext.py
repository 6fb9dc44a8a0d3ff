"""Read fastText's format: a text a line, in which each word that starts with __label__ names a class."""

import re
from collections.abc import Iterator, Sequence

from bertsmith.data.formats.files import Line, Row
from bertsmith.data.formats.table import ListCell, Request, Table

LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")


def looks_like_fasttext(lines: Sequence[str]) -> bool:
    lines = [line for line in lines if line.strip()]
    return 2 * sum(bool(LABEL.search(line)) for line in lines) > len(lines)


def read_fasttext(lines: Iterator[Line], request: Request) -> Table:
    rows: Iterator[Row] = ((at, [LABEL.sub("", line).strip(), ListCell(LABEL.findall(line))]) for at, line in lines)
    if request.labelled:  # any line may show that texts have several classes
        held = [(at, text, labels) for at, (text, labels) in rows]
        several = any(" " in labels for _, _, labels in held)
        rows = ((at, [text, labels if several and labels else str(labels)]) for at, text, labels in held)
    return Table(request.source, ["text", "label"], *request.peek(rows))
