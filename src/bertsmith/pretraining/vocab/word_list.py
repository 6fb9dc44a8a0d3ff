"""A table of words and their ids.

Any cell may be a word, even a bare delimiter or quote, so it is the ids that show how the table is laid out.
"""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

from bertsmith.data.formats.files import Line, Row, extension
from bertsmith.data.formats.header import DELIMITERS, MAX_TITLE_LINES, fold, shown, split
from bertsmith.data.formats.limits import MAX_WORDS
from bertsmith.data.formats.readers import open_table
from bertsmith.data.formats.table import SAMPLE_ROWS, Request, Table, Unusable
from bertsmith.data.schema.columns import WORDS
from bertsmith.errors import InputError
from bertsmith.options import DataOptions, Location

log = logging.getLogger(__name__)

ID = re.compile(r"\s*([-+]?[0-9]{1,18})(?:\.0*)?\s*")  # a data frame may have made floats of them
WORD_NAME = re.compile("|".join([*WORDS, "term", "text", "vocab"]))
ID_NAMES = (re.compile(r"((word|token)[ _]?)?(ids?|code)"), re.compile(r"((word|token)[ _]?)?(index|idx|number)"))
BLANKS = " \t\r\n"  # a word may be any other white space
LAYOUT = "Write a word and its id from 0 in each row, as in: the,0"
JSON_LAYOUT = 'A word list in JSON is written [{"word": "the", "id": 0}], and not {"the": 0}.'

T = TypeVar("T")


def read_word_list(path: Location, encoding: str) -> list[str]:
    """The words in the order of their ids."""
    options = DataOptions(no_header=True, encoding=encoding)
    request = Request(path, options, frozenset(), frozenset(), pair=False, labelled=False)
    try:
        with open_table(request, _read_lines) as table:
            rows = _limited((row for row in table.rows if any(cell.strip(BLANKS) for cell in row[1])), table.source)
        start = _start(table, rows)
        above, rows = rows[:start], rows[start:]
        header = next(filter(_named, (cells for _, cells in above)), None)
        columns = _columns(table, header or table.names, rows)
    except InputError as error:
        if extension(path) != ".json":
            raise
        raise InputError(f"{error} {JSON_LAYOUT}") from None
    doubtful = above[-1][0] if above and not _named(above[-1][1]) else None
    return _in_order(table, rows, *columns, doubtful)


def _limited(rows: Iterable[T], source: str) -> list[T]:
    kept = list(islice(rows, MAX_WORDS + MAX_TITLE_LINES + 2))
    if len(kept) > MAX_WORDS + MAX_TITLE_LINES + 1:
        raise InputError(f"{source} has more than {MAX_WORDS:,} words. Keep the commonest.")
    return kept


def _read_lines(lines: Iterator[Line], request: Request) -> Table:
    kept = _limited(((number, text) for number, line in lines if (text := line.strip(BLANKS))), request.source)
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
    return Table(request.source, [], [], _rejoined(rows, delimiter))


def _has_id(line: str, delimiter: str) -> bool:
    cells = line.split(delimiter)
    return len(cells) > 1 and any(ID.fullmatch(cell.strip(' "')) for cell in cells)


def _rejoined(rows: Sequence[Row], delimiter: str) -> Iterator[Row]:
    """In a table of two columns, a row with more cells has the delimiter in its word."""
    head = [cells for _, cells in rows[:SAMPLE_ROWS] if any(map(ID.fullmatch, cells))]
    two_columns = 2 * sum(len(cells) == 2 for cells in head) >= len(head)
    id_first = _ids_in(head, 0) > _ids_in(head, -1)
    for number, cells in rows:
        if two_columns and len(cells) > 2 and any(cells):
            if id_first:
                cells = [cells[0], delimiter.join(cells[1:])]
            else:
                *word, last = cells[: max(index for index, cell in enumerate(cells) if cell) + 1]
                cells = [delimiter.join(word), last]
        yield number, cells


def _ids_in(rows: Iterable[list[str]], column: int) -> int:
    return sum(bool(ID.fullmatch(_cell(cells, column))) for cells in rows)


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _start(table: Table, rows: list[Row]) -> int:
    """The first row below the titles and the header."""
    head = [cells for _, cells in rows[: MAX_TITLE_LINES + 2]]
    start = next((index + 1 for index, cells in enumerate(head) if _named(cells)), 0)
    while start < len(head) and not (any(map(ID.fullmatch, head[start])) and sum(map(bool, head[start])) > 1):
        start += 1
    if start == len(head):
        raise InputError(f"{table.source} does not start with a table of words and ids. {LAYOUT}")
    for number, cells in rows[:start]:
        if cells[0].startswith('"') and cells[0].count('"') == 1:
            raise InputError(f"{table.source}, {table.unit} {number}: a quote is left open. Put the word on one line.")
    if start > 1 or (start and not _named(head[0])):
        log.warning(f"{table.source}: the words start at {table.unit} {rows[start][0]}. What is above is left out.")
    return start


def _named(names: Sequence[str]) -> tuple[int, int] | None:
    """The columns of the word and the id, if these are their usual names."""
    words, *tiers = (
        [index for index, name in enumerate(names) if usual.fullmatch(fold(name))] for usual in (WORD_NAME, *ID_NAMES)
    )
    ids = next(filter(None, tiers), [])
    return (words[0], ids[0]) if len(words) == len(ids) == 1 else None


def _columns(table: Table, names: list[str], rows: list[Row]) -> tuple[int, int]:
    """Those of the word and the id."""
    if named := _named(names):
        return named
    filled = Counter(index for _, cells in rows for index, cell in enumerate(cells) if cell.strip(BLANKS))
    if len(used := sorted(index for index in filled if 2 * filled[index] >= len(rows))) != 2:
        raise InputError(
            f"{table.source}: expected two columns, found {len(used)}. Keep the word and the id, or name them so "
            "in a header."
        )
    left, right = used
    counts = [_ids_in((cells for _, cells in rows), column) for column in used]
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


def _in_order(table: Table, rows: list[Row], word_column: int, id_column: int, doubtful: int | None) -> list[str]:
    """The `doubtful` row was taken for a header only because it has no id."""

    def refusal(number: int, problem: str) -> InputError:
        return InputError(f"{table.source}, {table.unit} {number}: {problem}")

    def repeat(number: int, earlier: int, what: str, remedy: str) -> InputError:
        header = f" If {table.unit} {earlier} is a header, write word and id in it." * (earlier == rows[0][0])
        return refusal(number, f"the {what} is on {table.unit} {earlier} too. {remedy}{header}")

    words: dict[int, str] = {}
    places: dict[str, int] = {}
    for number, cells in rows:
        cell, digits = _cell(cells, word_column), _cell(cells, id_column)
        if isinstance(cell, Unusable) or not (word := cell.strip(BLANKS)):
            raise refusal(number, f"the word is missing. {LAYOUT}")
        if not ID.fullmatch(digits):
            raise refusal(number, f"expected a whole number as the id, found {shown([digits])}. {LAYOUT}")
        if not 0 <= (index := _id(digits)) < MAX_WORDS:
            raise refusal(number, f"the id is {index}. Number the words from 0, up to {MAX_WORDS - 1:,} at most.")
        if index in words:
            raise repeat(number, places[words[index]], f"id {index}", "Give each word an id of its own.")
        if word in places:
            raise repeat(number, places[word], f"word {shown([word])}", "Respell one of them.")
        words[index], places[word] = word, number
    if (first := min(words)) > 0:
        mend = f" If {table.unit} {doubtful} is no header, correct its id." if doubtful else ""
        raise refusal(
            places[words[first]],
            f"the lowest id is {first}, and must be 0.{mend} Add the missing words; or subtract {first} from each "
            f"id, and for coded notes give --code-offset {first}.",
        )
    if (gap := next((index for index in range(len(words)) if index not in words), None)) is not None:
        after = min(index for index in words if index > gap)
        raise refusal(
            places[words[after]],
            f"the id is {after}, but no word has the id {gap}. Add a row for each missing id, with any unused word.",
        )
    return [words[index] for index in range(len(words))]
