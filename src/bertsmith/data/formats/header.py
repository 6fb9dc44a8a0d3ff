"""Find where a table starts, what separates its cells, and whether its first row is a header."""

import csv
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import suppress
from itertools import chain, islice

from bertsmith.data.formats.delimited import count_filled, find_quote, parse
from bertsmith.data.formats.files import STDIN, Row
from bertsmith.data.formats.table import Request, Table, positions
from bertsmith.errors import InputError

log = logging.getLogger(__name__)

DELIMITERS = "\t,;|"
NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")
SEPARATOR_LINE = re.compile(r'"?sep=([^"\n])"?[,;\t]*\s*', re.IGNORECASE)  # Excel's way to state the delimiter
MAX_TITLE_LINES = 20
NUMBERS = re.compile(r"[-+]?\d[-+\d.,;| ]*")  # one, or a list of ids
ROWS_TO_RECUR = 2000  # within which the first row's class is expected again, even among hundreds of classes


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
    """Make a table whose first row is its header, unless --no-header is given or that row is plainly data."""
    source = request.source
    if request.options.no_header:
        sample, rows = request.peek(rows)
        number, first = sample[0]
        if request.text_names & {fold(cell) for cell in first}:
            log.warning(
                f"{source}, {unit} {number} looks like a header, but --no-header makes it data: {quote_names(first)}."
            )
        return Table(source, positions(len(first)), sample, rows, unit=unit, headerless=True)
    header = next(rows)
    sample, rows = request.peek(rows, live=0)
    if _has_known_name(header[1], sample, request):
        return Table(source, [name.strip() for name in header[1]], sample, rows, unit=unit)
    if not _looks_like_data(header[1], sample):
        names = quote_names(header[1])
        log.warning(f"{source}: took {unit} {header[0]} as the header ({names}). If it is data, add --no-header.")
        return Table(source, [name.strip() for name in header[1]], sample, rows, unit=unit)
    below = [] if source == STDIN or _is_like(header[1], sample) else list(islice(rows, ROWS_TO_RECUR))
    is_data = request.trained_headerless or _is_like(header[1], below or sample)
    if not is_data or request.has_layout or request.options.layout:
        layout = " or a --layout" * request.labelled  # pretrain and embed have none
        raise NoHeaderError(
            f"{source}, {unit} {header[0]} looks like data, not column names: {quote_names(header[1])}. "
            f"Add --no-header{layout}; or, if it is the header, give the text column's name with --text."
        )
    log.info(f"{source} has no header, so its columns are numbered from 1.")
    sample, rows = request.peek(chain([header], below, rows))
    return Table(source, _numbered_columns(sample), sample, rows, unit=unit, headerless=True)


def is_prose(values: Sequence[str]) -> bool:
    """Tell whether most values have three words or more. Length counts too, for scripts without spaces."""
    wordy = sum(value.count(" ") > 1 or (len(value) > 10 and not value.isascii()) for value in values)
    return 2 * wordy > len(values)


def are_classes(values: Sequence[str]) -> bool:
    """Tell whether the values are plainly classes: short, and each there twice on average."""
    return 0 < 2 * len(distinct := set(values)) <= len(values) and sum(map(len, distinct)) <= 40 * len(distinct)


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


def _recurring(first: Sequence[str], below: Sequence[Row]) -> set[str]:
    """Return the first row's cells, folded, that recur in their column other than in a repeated header."""
    folded = list(map(fold, first))
    rows = (row for _, cells in below if (row := list(map(fold, cells))) != folded)
    return {name for row in rows for name, cell in zip(folded, row, strict=True) if name and name == cell}


def _has_known_name(first: Sequence[str], sample: Sequence[Row], request: Request) -> bool:
    """Tell whether a row has a usual column name, other than as a class that happens to be called so."""
    known = (request.text_names | request.label_names) & set(map(fold, first))
    return bool(known and known - _recurring(first, sample))


def _looks_like_data(first: Sequence[str], sample: Sequence[Row]) -> bool:
    """Tell whether taking the first row for a header might well lose a row of data."""
    return bool(_recurring(first, sample)) or any(
        NUMBER.fullmatch(cell) or cell.count(" ") > 2 or cell.endswith((*".?!。",)) for cell in map(fold, first)
    )


def _is_like(first: Sequence[str], below: Sequence[Row]) -> bool:
    """Tell whether a row is plainly one like those below: it has one of their labels, and a text as long as theirs."""
    first = list(map(fold, first))
    rows = (row for _, cells in below if (row := list(map(fold, cells))) != first)
    columns = [(cell, [*filter(None, values)]) for cell, *values in zip(first, *rows, strict=True) if any(values)]
    if len(columns) < 2:
        return False
    columns.sort(key=lambda column: sum(map(len, column[1])) * (not all(map(NUMBERS.fullmatch, column[1]))))
    text, texts = columns.pop()
    if text.count(" ") < 2 and len(text) < sorted(map(len, texts))[len(texts) // 10] * 0.5:
        return False
    numbers = [cell for cell, values in columns if cell and all(map(NUMBERS.fullmatch, values))]
    if numbers:
        return all(map(NUMBERS.fullmatch, numbers))

    def split_labels(cells: Iterable[str]) -> set[str]:
        return {label.strip() for cell in cells for label in re.split("[|;,]", cell)}

    return any(cell and split_labels([cell]) <= split_labels(values) for cell, values in columns)


def _numbered_columns(sample: Sequence[Row]) -> list[str]:
    """Name the columns by position. Those at the end that are nearly empty stay unnamed, as under a header."""
    width = used = len(sample[0][1])
    while used > 2 and 4 * count_filled(cells[used - 1] for _, cells in sample) < len(sample):
        used -= 1
    return positions(used) + [""] * (width - used)


def split(line: str, delimiter: str) -> list[str]:
    """Split one line into cells."""
    return next(parse([line.removesuffix("\n")], delimiter, strict=False))


def _usual_shape(lines: Sequence[str], delimiter: str) -> tuple[int, int]:
    """Return how many rows have the commonest width (0 if that width is one cell), and that width."""
    widths: Counter[int] = Counter()
    with suppress(csv.Error):  # an overlong cell: reading the rows reports it, with its line
        widths.update(
            len(cells) for cells in parse(lines, delimiter, find_quote(lines, delimiter), strict=False) if cells
        )
    rows, width = max(((rows, width) for width, rows in widths.items()), default=(0, 1))
    return (rows if width > 1 else 0), width
