"""What a page shows of one model's answers on the evaluation rows. It is stored nowhere else."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bertsmith.options import TaskName

MOST_MISTAKES = 25


class Counts(NamedTuple):
    """Of one class, or one type of entity."""

    right: int
    found: int
    wanted: int

    @property
    def precision(self) -> float:
        return self.right / max(self.found, 1)

    @property
    def recall(self) -> float:
        return self.right / max(self.wanted, 1)

    @property
    def f1(self) -> float:
        return 2 * self.right / max(self.found + self.wanted, 1)


class Confusion(NamedTuple):
    """None stands for no entity. The same type twice is an entity with other ends."""

    wanted: str | None
    found: str | None


class Mistake(NamedTuple):
    example: int  # its number in the file, as in Labelled.owners
    wanted: Sequence[str]
    found: Sequence[str]
    score: float | None = None  # the probability of what was found


class Quote(NamedTuple):
    """An example as the user wrote it."""

    place: str
    text: Sequence[str]  # one text, or the two of a pair
    mistake: Mistake


@dataclass(frozen=True)
class Choices:
    """Of a model that answers with classes."""

    classes: Mapping[str, Counts]
    confusions: Counter[Confusion]
    scores: np.ndarray  # [labels or entities that it gave]: as `predict` has them
    right: np.ndarray  # likewise


@dataclass(frozen=True)
class Values:
    """Of a regressor."""

    wanted: np.ndarray
    found: np.ndarray


@dataclass(frozen=True)
class Findings:
    task: TaskName
    examples: int
    answers: Choices | Values
    quotes: Sequence[Quote] = ()  # the worst mistakes; only with --report-examples
