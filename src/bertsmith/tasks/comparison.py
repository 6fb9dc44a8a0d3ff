"""Estimates a score's uncertainty, and compares two models on the same examples."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bertsmith.data.examples import Examples
from bertsmith.data.schema.labels import label_ids
from bertsmith.report.scores.findings import Choices, Counts
from bertsmith.report.terminal import only_errors
from bertsmith.results import ClassChange, Difference
from bertsmith.tasks.base import Dataset, Task

RESAMPLES = 4000
DIGITS = 3
NOTABLE_CHANGE = 0.25  # in a regressor's error on a row, in standard deviations of the labels
ABSENT = Counts(0, 0, 0)


def contributions(tallies: np.ndarray, score: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Return a number for each example, whose mean is the score and whose std gives its standard error.

    These are the jackknife's pseudo-values. For accuracy they are simply 1 for a right answer and 0 for a wrong one.
    """
    totals = tallies.sum(1, keepdims=True)
    influence = (tallies.shape[1] - 1) * (score(totals) - score(totals - tallies))
    return score(totals) + influence - influence.mean()


def losses(task: Task, before: np.ndarray, after: np.ndarray, data: Dataset, *, selection: bool = False) -> np.ndarray:
    """Return each example's part of the drop in the task's metric, or in its selection score."""
    tallies, score = (task.selection_tallies, task.selection_score) if selection else (task.tallies, task.score)
    return contributions(tallies(before, data), score) - contributions(tallies(after, data), score)


def drop_interval(drops: np.ndarray, seed: int) -> tuple[float, float]:
    """Return the 95% interval of the mean drop, from a paired bootstrap.

    One made-up row is added in each direction, so that a few rows without change do not prove a drop of 0.
    """
    rounded = np.round(drops, DIGITS)  # equal values are drawn together, so the work does not grow with the rows
    values, counts = np.unique(np.append(rounded, [-1, 1]), return_counts=True)
    means = np.random.default_rng(seed).multinomial(len(drops), counts / counts.sum(), RESAMPLES) @ values / len(drops)
    low, high = np.quantile(means, [0.025, 0.975]) + drops.mean() - rounded.mean()
    return float(low), float(high)


def score_interval(task: Task, decisions: np.ndarray, data: Dataset) -> tuple[float, float]:
    """Return a bootstrap's 95% interval of the task's metric."""
    # On this scale, the made-up rows are one wrong answer and one right one.
    low, high = drop_interval(2 * contributions(task.tallies(decisions, data), task.score) - 1, seed=0)
    return (low + 1) / 2, min(1, (high + 1) / 2)


@dataclass(frozen=True)
class Answered:
    """One model's answers on a file. Two of these need share no tokenizer, classes or order of classes."""

    task: Task
    examples: Examples
    data: Dataset
    predictions: np.ndarray  # as `Task.condense` gives them

    @cached_property
    def tallies(self) -> np.ndarray:
        return self.task.tallies(self.task.decisions(self.predictions), self.data)  # [k, examples]

    @cached_property
    def _spellings(self) -> dict[str, str]:
        """The file's name for each of the model's classes, which may be LABEL_0, or in other letter case."""
        task = self.task
        names = list(self._counts) if task.per_token else task.labels
        with only_errors():  # encoding the file has already warned of labels that the model lacks
            ids = label_ids(task.classes(self.examples), names, self.examples.source)
        return {names[index]: label for label, index in ids.items() if index < len(names)}

    @cached_property
    def _counts(self) -> dict[str, Counts]:
        breakdown = self.task.breakdown(self.predictions, self.data)
        return dict(breakdown.classes) if isinstance(breakdown, Choices) else {}

    @cached_property
    def counts(self) -> dict[str, Counts]:
        """The counts of each class, under the file's name for it."""
        return {self._spellings.get(name, name): counts for name, counts in self._counts.items()}

    @property
    def positive_label(self) -> str | None:
        return self.task.positive_label and self._spellings.get(self.task.positive_label, self.task.positive_label)

    def f1(self, positive_label: str | None) -> float:
        """Return a classifier's f1 of one class, or else its mean over the classes."""
        chosen = self.counts.values() if positive_label is None else [self.counts.get(positive_label, ABSENT)]
        return float(np.mean([counts.f1 for counts in chosen]))


def difference(new: Answered, old: Answered, examples: np.ndarray) -> Difference:
    """Return how much higher the new model scores on these examples, with a paired interval."""
    task = new.task
    after, before = (contributions(each.tallies[:, examples], task.score) for each in (new, old))
    gains = after - before
    return Difference(
        metric=task.metric, value=float(gains.mean()), interval=drop_interval(gains, 0), examples=len(gains)
    )


def class_changes(new: Answered, old: Answered) -> dict[str, ClassChange]:
    """Return both models' f1 for each class of the file, the greatest loss first."""
    changes = {
        name: ClassChange(count=counts.target, f1=counts.f1, against_f1=old.counts.get(name, ABSENT).f1)
        for name, counts in new.counts.items()
        if counts.target
    }
    return dict(sorted(changes.items(), key=lambda item: item[1].f1 - item[1].against_f1))


def fixed_and_broken(new: Answered, old: Answered) -> tuple[np.ndarray, np.ndarray]:
    """Return the examples that only the new model has wholly right, and those that only the old one has.

    A value is never exactly right, so there it is the examples whose error has notably fallen, or risen.
    """
    if new.task.has_classes:
        # The correct answers are then as many as the predicted ones, and as the targets.
        after, before = ((each.tallies == each.tallies[0]).all(0) for each in (new, old))
        return np.flatnonzero(after & ~before), np.flatnonzero(before & ~after)
    truth = new.data.truth
    after, before = (np.abs(each.task.decisions(each.predictions) - truth) for each in (new, old))
    notable = NOTABLE_CHANGE * truth.std()
    return np.flatnonzero(before - after > notable), np.flatnonzero(after - before > notable)
