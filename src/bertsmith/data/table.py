"""What every file format is read into: a lazy table of text cells."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Self, TypeVar

from bertsmith.data.lines import STDIN, Row, source_name
from bertsmith.options import DataOptions

SAMPLE_ROWS = 200
T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    """What is to be read. The names that its columns may have, folded, tell a header from titles and data."""

    path: str | Path
    options: DataOptions
    text_names: frozenset[str]
    label_names: frozenset[str]
    pair: bool
    tagging: bool | None = False  # whether sentences of tagged words are wanted; None if the file decides

    @property
    def source(self) -> str:
        return source_name(self.path)

    def peek(self, items: Iterator[T], *, live: int = 1) -> tuple[list[T], Iterator[T]]:
        """The first items (only `live` of them on standard input, where each is awaited), and all the items."""
        head = list(islice(items, live if self.source == STDIN else SAMPLE_ROWS))
        return head, chain(head, items)


@dataclass(frozen=True)
class Table:
    source: str
    names: list[str]  # positions from 1 where there is no header
    sample: list[Row]  # the first of `rows`, to choose columns by
    rows: Iterator[Row]
    plain: bool = False  # nothing but texts, so there are no columns to choose


class Unusable(str):
    """Stands for a JSON value that is no text, and says what it is. An error only in a column that is read."""


class Listed(str):
    """A cell that holds several values: words, tags or labels. As a string, it is those joined by spaces."""

    items: tuple[str, ...]

    def __new__(cls, items: Iterable[str]) -> Self:
        items = tuple(items)
        cell = super().__new__(cls, " ".join(items))
        cell.items = items
        return cell


def positions(width: int) -> list[str]:
    return [str(position) for position in range(1, width + 1)]
