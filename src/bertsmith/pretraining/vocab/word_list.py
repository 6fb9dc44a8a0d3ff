"""Reads a table of words and their ids.

Any cell may be a word, even a bare delimiter or quote, so it is the ids that show how the table is laid out.
"""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

from bertsmith.choices import Location
from bertsmith.data.formats.files import Line, Row, extension
from bertsmith.data.formats.header import DELIMITERS, MAX_TITLE_LINES, fold, quote_names, split
from bertsmith.data.formats.limits import MAX_WORDS
from bertsmith.data.formats.readers import open_table
from bertsmith.data.formats.table import SAMPLE_ROWS, Request, Table, UnusableCell
from bertsmith.data.schema.columns import WORDS
from bertsmith.errors import InputError
from bertsmith.options import DataOptions

log = logging.getLogger(__name__)

ID = re.compile(r"\s*([-+]?[0-9]{1,18})(?:\.0*)?\s*")  # a data frame may have made floats of them
WORD_NAME = re.compile("|".join([*WORDS, "term", "text", "vocab"]))
ID_NAMES = (re.compile(r"((word|token)[ _]?)?(ids?|code)"), re.compile(r"((word|token)[ _]?)?(index|idx|number)"))
BLANKS = " \t\r\n"  # a word may be any other white space
FORMAT_HINT = "Write a word and its id from 0 in each row, as in: the,0"
JSON_HINT = 'A word list in JSON is written [{"word": "the", "id": 0}], and not {"the": 0}.'

T = TypeVar("T")


def read_word_list(path: Location, encoding: str) -> list[str]:
    """Return the words in the order of their ids."""
    options = DataOptions(no_header=True, encoding=encoding)
    request = Request(path, options, frozenset(), frozenset(), pair=False, labelled=False)
    try:
        with open_table(request, _read_lines) as table:
            rows = _take_limited(
                (row for row in table.rows if any(cell.strip(BLANKS) for cell in row[1])), table.source
            )
        start = _find_start(table, rows)
        above, rows = rows[:start], rows[start:]
        header = next(filter(_named_columns, (cells for _, cells in above)), None)
        columns = _find_columns(table, header or table.names, rows)
    except InputError as error:
        if extension(path) != ".json":
            raise
        raise InputError(f"{error} {JSON_HINT}") from None
    doubtful = above[-1][0] if above and not _named_columns(above[-1][1]) else None
    return _order_by_id(table, rows, *columns, doubtful)


def _take_limited(rows: Iterable[T], source: str) -> list[T]:
    kept = list(islice(rows, MAX_WORDS + MAX_TITLE_LINES + 2))
    if len(kept) > MAX_WORDS + MAX_TITLE_LINES + 1:
        raise InputError(f"{source} has more than {MAX_WORDS:,} words. Keep the commonest.")
    return kept


def _read_lines(lines: Iterator[Line], request: Request) -> Table:
    """Parse delimited text, with the delimiter that gives the most rows an id."""
    kept = _take_limited(((number, text) for number, line in lines if (text := line.strip(BLANKS))), request.source)
    head = [text for _, text in kept[:SAMPLE_ROWS]]
    delimiter = max(DELIMITERS + " ", key=lambda each: sum(_has_id(line, each) for line in head))
    mark = re.escape(delimiter)
    cell = rf'(?: *"(?:[^"]|"")*+"|[^"{mark}]*+)'
    with_quotes = {text for _, text in kept if '"' in text}
    quoted = set(filter(re.compile(rf"(?>{cell})(?:{mark}(?>{cell}))*+").fullmatch, with_quotes))
    # Where quotes that CSV would not write are as many as the others, they are all parts of words.
    if len(quoted) <= sum(_has_id(text, delimiter) for text in with_quotes - quoted):
        quoted = set()
    bare = re.compile(" +" if delimiter == " " else mark)
    rows = [(number, split(text, delimiter) if text in quoted else bare.split(text)) for number, text in kept]
    return Table(request.source, [], [], _rejoin_words(rows, delimiter))


def _has_id(line: str, delimiter: str) -> bool:
    cells = line.split(delimiter)
    return len(cells) > 1 and any(ID.fullmatch(cell.strip(' "')) for cell in cells)


def _rejoin_words(rows: Sequence[Row], delimiter: str) -> Iterator[Row]:
    """Rejoin words that contain the delimiter: in a table of two columns, their rows have extra cells."""
    head = [cells for _, cells in rows[:SAMPLE_ROWS] if any(map(ID.fullmatch, cells))]
    two_columns = 2 * sum(len(cells) == 2 for cells in head) >= len(head)
    id_first = _count_ids(head, 0) > _count_ids(head, -1)
    for number, cells in rows:
        if two_columns and len(cells) > 2 and any(cells):
            if id_first:
                cells = [cells[0], delimiter.join(cells[1:])]
            else:
                *word, last = cells[: max(index for index, cell in enumerate(cells) if cell) + 1]
                cells = [delimiter.join(word), last]
        yield number, cells


def _count_ids(rows: Iterable[list[str]], column: int) -> int:
    return sum(bool(ID.fullmatch(_cell(cells, column))) for cells in rows)


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _find_start(table: Table, rows: list[Row]) -> int:
    """Find the first row below the titles and the header."""
    head = [cells for _, cells in rows[: MAX_TITLE_LINES + 2]]
    start = next((index + 1 for index, cells in enumerate(head) if _named_columns(cells)), 0)
    while start < len(head) and not (any(map(ID.fullmatch, head[start])) and sum(map(bool, head[start])) > 1):
        start += 1
    if start == len(head):
        raise InputError(f"{table.source} does not start with a table of words and ids. {FORMAT_HINT}")
    for number, cells in rows[:start]:
        if cells[0].startswith('"') and cells[0].count('"') == 1:
            raise InputError(f"{table.source}, {table.unit} {number}: a quote is left open. Put the word on one line.")
    if start > 1 or (start and not _named_columns(head[0])):
        log.warning(f"{table.source}: the words start at {table.unit} {rows[start][0]}. What is above is left out.")
    return start


def _named_columns(names: Sequence[str]) -> tuple[int, int] | None:
    """Find the columns of the word and the id, if they have usual names."""
    words, *tiers = (
        [index for index, name in enumerate(names) if usual.fullmatch(fold(name))] for usual in (WORD_NAME, *ID_NAMES)
    )
    ids = next(filter(None, tiers), [])
    return (words[0], ids[0]) if len(words) == len(ids) == 1 else None


def _find_columns(table: Table, names: list[str], rows: list[Row]) -> tuple[int, int]:
    """Find the columns of the word and the id, by their names or else their contents."""
    if named := _named_columns(names):
        return named
    filled = Counter(index for _, cells in rows for index, cell in enumerate(cells) if cell.strip(BLANKS))
    if len(used := sorted(index for index in filled if 2 * filled[index] >= len(rows))) != 2:
        raise InputError(
            f"{table.source}: expected two columns, found {len(used)}. Keep the word and the id, or name them so "
            "in a header."
        )
    left, right = used
    counts = [_count_ids((cells for _, cells in rows), column) for column in used]
    if counts[0] != counts[1] or counts[0] < len(rows):
        return (right, left) if counts[0] > counts[1] else (left, right)
    lefts, rights = ([_id(cells[column]) for _, cells in rows] for column in used)
    if sorted(lefts) != list(range(len(rows))):
        return left, right
    if sorted(rights) == sorted(lefts) and lefts != rights:
        raise InputError(f"{table.source}: either column could hold the ids. Add a header that names them word and id.")
    return right, left


def _id(cell: str) -> int:
    return int(cell.partition(".")[0])


def _order_by_id(table: Table, rows: list[Row], word_column: int, id_column: int, doubtful: int | None) -> list[str]:
    """Check the rows, and order the words by id. Row `doubtful` was taken for a header only because it has no id."""

    def row_error(number: int, problem: str) -> InputError:
        return InputError(f"{table.source}, {table.unit} {number}: {problem}")

    def duplicate_error(number: int, earlier: int, what: str, remedy: str) -> InputError:
        header = f" If {table.unit} {earlier} is a header, write word and id in it." * (earlier == rows[0][0])
        return row_error(number, f"the {what} is on {table.unit} {earlier} too. {remedy}{header}")

    words: dict[int, str] = {}
    row_of: dict[str, int] = {}
    for number, cells in rows:
        cell, digits = _cell(cells, word_column), _cell(cells, id_column)
        if isinstance(cell, UnusableCell) or not (word := cell.strip(BLANKS)):
            raise row_error(number, f"the word is missing. {FORMAT_HINT}")
        if not ID.fullmatch(digits):
            raise row_error(number, f"expected a whole number as the id, found {quote_names([digits])}. {FORMAT_HINT}")
        if not 0 <= (index := _id(digits)) < MAX_WORDS:
            raise row_error(number, f"the id is {index}. Number the words from 0, up to {MAX_WORDS - 1:,} at most.")
        if index in words:
            raise duplicate_error(number, row_of[words[index]], f"id {index}", "Give each word an id of its own.")
        if word in row_of:
            raise duplicate_error(number, row_of[word], f"word {quote_names([word])}", "Respell one of them.")
        words[index], row_of[word] = word, number
    if (first := min(words)) > 0:
        hint = f" If {table.unit} {doubtful} is no header, correct its id." if doubtful else ""
        raise row_error(
            row_of[words[first]],
            f"the lowest id is {first}, and must be 0.{hint} Add the missing words; or subtract {first} from each "
            f"id, and for coded notes give --code-offset {first}.",
        )
    if (gap := next((index for index in range(len(words)) if index not in words), None)) is not None:
        after = min(index for index in words if index > gap)
        raise row_error(
            row_of[words[after]],
            f"the id is {after}, but no word has the id {gap}. Add a row for each missing id, with any unused word.",
        )
    return [words[index] for index in range(len(words))]
