"""What a page shows of one model's answers on the test or evaluation rows. It is stored nowhere else."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bertsmith.report.wording import Wording
from bertsmith.results import Abstention

MAX_MISTAKES = 25


class Counts(NamedTuple):
    """How often one class or entity type was predicted rightly, was predicted at all, and was the target."""

    right: int
    predicted: int
    target: int

    @property
    def precision(self) -> float:
        return self.right / max(self.predicted, 1)

    @property
    def recall(self) -> float:
        return self.right / max(self.target, 1)

    @property
    def f1(self) -> float:
        return 2 * self.right / max(self.predicted + self.target, 1)


class Confusion(NamedTuple):
    """One class taken for another. None stands for no entity, and the same type twice for one with other ends."""

    target: str | None
    predicted: str | None


class Mistake(NamedTuple):
    """A wrong answer on one example."""

    example: int  # its number in the file, as in Dataset.example_ids
    target: Sequence[str]
    predicted: Sequence[str]
    score: float | None = None  # the probability of the prediction


class Quote(NamedTuple):
    """An example as the user wrote it."""

    place: str
    text: Sequence[str]  # one text, or the two of a pair
    mistake: Mistake


@dataclass(frozen=True)
class Choices:
    """The answers of a model that predicts classes."""

    classes: Mapping[str, Counts]
    confusions: Counter[Confusion]
    scores: np.ndarray  # [labels or entities that it gave]: as `predict` has them
    right: np.ndarray  # likewise


@dataclass(frozen=True)
class Values:
    """The answers of a regressor."""

    target: np.ndarray
    predicted: np.ndarray


@dataclass(frozen=True)
class Findings:
    """Where one model is right and wrong."""

    wording: Wording
    examples: int
    answers: Choices | Values
    metric: str
    interval: tuple[float, float]  # the metric's, at 95%
    quotes: Sequence[Quote] = ()  # the worst mistakes on the evaluation rows; only with --report-examples
    on_test: bool = False  # all but the quotes are of --test
    abstention: Abstention | None = None

    def describe_rows(self) -> str:
        return f"the {self.examples:,} {'test' if self.on_test else 'evaluation'} {self.wording.examples}"

    def describe_interval(self) -> str:
        low, high = self.interval
        return f"On {self.describe_rows()}, its {self.metric} is between {low:.1%} and {high:.1%} (95% interval)."
