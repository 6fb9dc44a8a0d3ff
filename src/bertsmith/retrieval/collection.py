"""What the readers give: queries with judged documents, triplets, or scored pairs."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from bertsmith.data.formats.table import SourceLines, format_count
from bertsmith.data.schema.columns import Columns
from bertsmith.errors import InputError

log = logging.getLogger(__name__)

Document = tuple[str, str]  # its id and its text
Grades = Mapping[str, int]  # by document id. A positive, which is relevant to the query, has 1 or more
ROWS_KEPT = 6  # one more than a message shows


@dataclass(frozen=True)
class Corpus:
    """Documents that can be iterated any number of times, and need not fit in memory."""

    size: int
    read: Callable[[], Iterator[Document]]

    def __iter__(self) -> Iterator[Document]:
        return self.read()

    @staticmethod
    def of_texts(texts: Iterable[str]) -> "Corpus":
        """Make a corpus in which each text is its own id, so that repeats are one document."""
        distinct = dict.fromkeys(texts)
        return Corpus(len(distinct), lambda: zip(distinct, distinct, strict=True))


@dataclass(frozen=True)
class Reading:
    """What `check` tells of how a file was read."""

    columns: Columns
    unit: str  # line, row or record
    first_rows: Mapping[str, int]  # by query id
    duplicates: int = 0  # of an earlier pair of texts
    conflicts: int = 0  # those of them that have another grade or score


@dataclass(frozen=True)
class Collection:
    """Queries, each with at least one positive, and the corpus in which to search for them."""

    source: str
    queries: Mapping[str, str]  # their texts by id
    judgments: Mapping[str, Grades]  # by query id, in the order of `queries`
    corpus: Corpus
    left_out: int  # rows, of which the reader has warned
    reading: Reading | None = field(default=None, kw_only=True, compare=False)

    def positives(self, query: str) -> list[str]:
        return [document for document, grade in self.judgments[query].items() if grade > 0]

    def negatives(self, query: str) -> list[str]:
        return [document for document, grade in self.judgments[query].items() if grade <= 0]


@dataclass(frozen=True)
class Triplets(Collection):
    """A collection whose rows each held a negative beside the positive."""

    rows: Sequence[tuple[str, str, str]]  # the query, a positive and a negative


@dataclass(frozen=True)
class ScoredPairs:
    source: str
    pairs: Sequence[tuple[str, str]]
    scores: np.ndarray  # as in the file, on any scale
    has_queries: bool  # whether the first of a pair is a query, and not a text like the second
    left_out: int
    reading: Reading | None = field(default=None, kw_only=True, compare=False)


SearchData = Collection | ScoredPairs


class Judgment(NamedTuple):
    row: int
    query: str  # an id
    document: str  # likewise
    grade: int


class Faults:
    """Counts the faulty rows of a file by kind, and warns of each kind with its first rows."""

    def __init__(self, source: str, unit: str) -> None:
        self.source, self.unit, self.left_out = source, unit, 0
        self.duplicates = self.conflicts = 0
        self.first_rows: dict[str, int] = {}
        self._counts: Counter[str] = Counter()
        self._rows: dict[str, list[int]] = defaultdict(list)

    def note(self, row: int, fault: str) -> None:
        """Count a row that is still used. `fault` follows the words "3 rows"."""
        self._counts[fault] += 1
        if len(rows := self._rows[fault]) < ROWS_KEPT and row not in rows:
            rows.append(row)

    def leave_out(self, row: int, reason: str) -> None:
        self.left_out += 1
        self.note(row, f"left out {reason}")

    def reading(self, columns: Columns) -> Reading:
        return Reading(columns, self.unit, self.first_rows, self.duplicates, self.conflicts)

    def warn(self) -> None:
        for sentence in self._sentences():
            log.warning(f"{self.source}: {sentence}.")

    def refusal(self, problem: str, remedy: str) -> InputError:
        """Make the error for a file of which nothing can be used."""
        return InputError(f"{self.source} {'; '.join([problem, *self._sentences()])}. {remedy}")

    def _sentences(self) -> Iterator[str]:
        for fault, rows in self._rows.items():
            lines = SourceLines(self.unit, sorted(rows)).of(*range(len(rows)))
            yield f"{format_count(self._counts[fault], 'row')} {fault} ({lines})"


def group_by_query(judgments: Sequence[Judgment], faults: Faults) -> dict[str, dict[str, int]]:
    """Return the grades of the queries that have a positive.

    Of a repeated judgment the highest grade counts, so that no positive is also a negative.
    """
    answered = {each.query for each in judgments if each.grade > 0}
    grouped: dict[str, dict[str, int]] = {}
    for row, query, document, grade in judgments:
        if query not in answered:
            faults.leave_out(row, "for a query that has no positive")
            continue
        grades = grouped.setdefault(query, {})
        faults.first_rows.setdefault(query, row)
        faults.duplicates += document in grades
        if grades.get(document, grade) != grade:
            faults.conflicts += 1
            faults.note(row, "against an earlier grade for the same query and document; the higher one counts")
        grades[document] = max(grade, grades.get(document, grade))
    if not grouped:
        raise faults.refusal("has no query with a positive", "Give relevant documents a grade of 1 or more.")
    return grouped
