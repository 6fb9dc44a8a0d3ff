"""Find where a table starts, what separates its cells, and whether its first row is a header."""

import csv
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import suppress

from bertsmith.data.formats.delimited import count_filled, parse
from bertsmith.data.formats.files import Row
from bertsmith.data.formats.table import Request, Table, positions
from bertsmith.errors import InputError

log = logging.getLogger(__name__)

DELIMITERS = "\t,;|"
NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")
SEPARATOR_LINE = re.compile(r'"?sep=([^"\n])"?[,;\t]*\s*', re.IGNORECASE)  # Excel's way to state the delimiter
MAX_TITLE_LINES = 20


class NoHeaderError(InputError):
    """The first row looks like data. A caller that knows a layout without a header can try that."""


def fold(name: str) -> str:
    """Normalize a name for comparison, ignoring case, spacing and Unicode form."""
    return unicodedata.normalize("NFKC", " ".join(name.split())).casefold()


def quote_names(names: Iterable[str], most: int = 20) -> str:
    """Quote names for a message, which stays short whatever a file holds."""
    quoted = [repr(name if len(name) <= 40 else name[:40] + "...") for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most:,} more" if len(quoted) > most else "")


def find_named_header(lines: Sequence[str], delimiters: str, expected: Set[str]) -> tuple[int, str] | None:
    """Return the index and delimiter of the earliest line that has the most of the expected column names."""
    # The delimiter that splits the line furthest comes first, and so wins a tie.
    candidates = (
        (index, delimiter, cells)
        for index, line in enumerate(lines[: MAX_TITLE_LINES + 1])
        for delimiter, cells in sorted(((d, split(line, d)) for d in delimiters), key=lambda way: -len(way[1]))
    )
    return _best_header(candidates, expected)


def find_by_shape(lines: Sequence[str], delimiters: str, *, titles: bool) -> tuple[int, str]:
    """Return the index of the table's first line, and the delimiter that gives the most rows of one width."""
    shapes = {delimiter: _usual_shape(lines, delimiter) for delimiter in delimiters}
    delimiter = max(delimiters, key=lambda delimiter: shapes[delimiter][0])
    if not titles:
        return 0, delimiter
    return _skip_titles([split(line, delimiter) for line in lines], wide=shapes[delimiter][1] > 1), delimiter


def find_header_row(rows: Sequence[list[str]], expected: Set[str]) -> int:
    """Return the index of the header among rows that are already split: by its names, or else by shape."""
    header = _best_header(((index, "", cells) for index, cells in enumerate(rows[: MAX_TITLE_LINES + 1])), expected)
    return header[0] if header else _skip_titles(rows, wide=True)


def split_header(rows: Iterator[Row], request: Request, unit: str = "line") -> Table:
    """Make a table whose first row is its header, unless --no-header is given."""
    source = request.source
    if request.options.no_header:
        sample, rows = request.peek(rows)
        number, first = sample[0]
        if request.text_names & {fold(cell) for cell in first}:
            log.warning(
                f"{source}, {unit} {number} looks like a header, but --no-header makes it data: {quote_names(first)}."
            )
        return Table(source, positions(len(first)), sample, rows, unit=unit)
    header = next(rows)
    sample, rows = request.peek(rows, live=0)
    _check_header(header, sample, request, unit)
    return Table(source, [name.strip() for name in header[1]], sample, rows, unit=unit)


def _best_header(candidates: Iterable[tuple[int, str, list[str]]], expected: Set[str]) -> tuple[int, str] | None:
    """Return the line index and delimiter of the candidate with the most expected names."""
    best, header = 0, None
    widest: Counter[str] = Counter()
    for index, delimiter, cells in candidates:
        matches = len(expected & {fold(cell) for cell in cells})
        # A single name may be a label that happens to be called "question": believe it only below titles.
        if matches > best and (matches > 1 or widest[delimiter] < max(2, count_filled(cells))):
            best, header = matches, (index, delimiter)
        widest[delimiter] = max(widest[delimiter], count_filled(cells))
    return header


def _skip_titles(rows: Sequence[list[str]], *, wide: bool) -> int:
    """Return the index of the first row that has too many cells to be a title."""
    counts = [count_filled(cells) for cells in rows]
    least = 2 if wide and max(counts[: MAX_TITLE_LINES + 1]) > 1 else 1
    return next((index for index, count in enumerate(counts) if count >= least), 0)


def _check_header(header: Row, sample: Sequence[Row], request: Request, unit: str) -> None:
    """Stop where taking the first row for a header would evidently lose a row of data."""
    (number, names), source = header, request.source
    folded = [fold(name) for name in names]
    known_names = (request.text_names | request.label_names) & set(folded)
    below = [row for _, cells in sample if (row := [fold(cell) for cell in cells]) != folded]
    recurring = {name for row in below for name, cell in zip(folded, row, strict=True) if name and name == cell}
    if known_names - recurring:
        return
    if recurring or any(NUMBER.fullmatch(name) or name.count(" ") > 2 or name.endswith((*".?!。",)) for name in folded):
        layout = " or a --layout" * request.labelled  # pretrain and embed have none
        raise NoHeaderError(
            f"{source}, {unit} {number} looks like data, not column names: {quote_names(names)}. "
            f"Add --no-header{layout}; or, if it is the header, give the text column's name with --text."
        )
    log.warning(f"{source}: took {unit} {number} as the header ({quote_names(names)}). If it is data, add --no-header.")


def split(line: str, delimiter: str) -> list[str]:
    """Split one line into cells."""
    return next(parse([line.removesuffix("\n")], delimiter, strict=False))


def _usual_shape(lines: Sequence[str], delimiter: str) -> tuple[int, int]:
    """Return how many rows have the commonest width (0 if that width is one cell), and that width."""
    widths: Counter[int] = Counter()
    with suppress(csv.Error):  # an overlong cell: reading the rows reports it, with its line
        widths.update(len(cells) for cells in parse(lines, delimiter, strict=False) if cells)
    rows, width = max(((rows, width) for width, rows in widths.items()), default=(0, 1))
    return (rows if width > 1 else 0), width
