"""The lazy table of text cells that every file format is read into, and the request that a reader gets."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any, Self, TypeVar

from bertsmith.data.formats.files import STDIN, Line, Row, source_name
from bertsmith.errors import InputError
from bertsmith.options import DataOptions

SAMPLE_ROWS = 200
T = TypeVar("T")


@dataclass(frozen=True)
class SourceLines:
    """Where each example stands in its file, for messages."""

    unit: str = "line"  # or row, or record
    numbers: Sequence[int] = ()

    def of(self, *examples: int) -> str:
        """Format the positions of some examples, as in "lines 3, 8"."""
        first = ", ".join(str(self.numbers[index]) for index in examples[:5]) + ", ..." * (len(examples) > 5)
        return f"{self.unit}{'s' * (len(examples) > 1)} {first}"


def format_count(count: int, thing: str) -> str:
    """Format a count with its noun, as in "1 row" or "1,200 rows"."""
    return f"{count:,} {thing}{'s' * (count != 1)}"


@dataclass(frozen=True)
class Request:
    """The file to read, and what the caller expects to find in it."""

    path: str | Path
    options: DataOptions
    text_names: frozenset[str]
    label_names: frozenset[str]
    pair: bool
    tagging: bool | None = False  # whether sentences of tagged words are wanted; None if the file decides
    labelled: bool = True  # whether labels are wanted; if not, a .txt file is one text a line whatever it looks like
    trained_names: frozenset[str] = frozenset()  # those of `text_names` that the model was trained with
    trained_headerless: bool = False  # the model was trained on a labelled table that had no header
    has_layout: bool = False  # the model's layout says how to read a file without a header, so nothing is inferred
    classes: Sequence[str] = ()  # the model's

    @property
    def source(self) -> str:
        return source_name(self.path)

    def peek(self, items: Iterator[T], *, live: int = 1) -> tuple[list[T], Iterator[T]]:
        """Return the first items, and an iterator over all of them.

        On standard input only `live` items are taken, because each may have to be waited for.
        """
        head = list(islice(items, live if self.source == STDIN else SAMPLE_ROWS))
        return head, chain(head, items)

    def start(self, lines: Iterator[Line]) -> tuple[list[Line], Iterator[Line]]:
        """Skip leading blank lines and `peek` at the rest. Refuse an empty file."""
        head, lines = self.peek(dropwhile(lambda line: not line[1].strip(), lines))
        if not head:
            raise InputError(f"{self.source} is empty. Give a file with one example a row.")
        return head, lines


@dataclass(frozen=True)
class Table:
    """Column names, and rows that can be iterated once."""

    source: str
    names: list[str]  # positions from 1 where there is no header
    sample: list[Row]  # the first of `rows`, to choose columns by
    rows: Iterator[Row]
    plain: bool = False  # nothing but texts, so there are no columns to choose
    unit: str = "line"  # what the numbers of the rows count, for messages: line, row or record
    schema: Any = None  # a Parquet file's Arrow schema
    classes: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by column, the names that it gives its ids
    delimiter: str = ""  # of a CSV or TSV file
    headerless: bool = False  # the first row is data
    left_out: int = 0  # rows that are not among `rows`, and of which the reader has warned


class UnusableCell(str):
    """A placeholder that describes a value which is not text. It is an error only in a column that is read."""


NESTED = UnusableCell("an object or nested lists")


class ListCell(str):
    """A cell that holds several values: words, tags or labels. As a string, it is those joined by spaces."""

    items: tuple[str, ...]

    def __new__(cls, items: Iterable[str]) -> Self:
        items = tuple(items)
        cell = super().__new__(cls, " ".join(items))
        cell.items = items
        return cell


class JsonLiteral(str):
    """A value that JSON writes without quotes, such as a number, and as JSON writes it."""

    __slots__ = ()


class TypedRow(list[str], ABC):
    """A row of JSON or Parquet, which keeps the typed values that its text cells were made from."""

    __slots__ = ()

    @abstractmethod
    def value(self, column: int) -> Any:
        """Return a column's value as JSON would hold it, with a `JsonLiteral` for a number."""


def positions(width: int) -> list[str]:
    """Return the names of columns that have no header: "1", "2" and so on."""
    return [str(position) for position in range(1, width + 1)]
