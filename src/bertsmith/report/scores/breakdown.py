"""Findings as the rows of a page's tables."""

from typing import NamedTuple

import numpy as np

from bertsmith.report.scores.findings import Choices, Confusion, Counts, Values

MAX_CLASSES = 500
OPEN_CLASSES = 20  # the others are folded away
MAX_CONFUSIONS = 15
MAX_NAMES = 10  # labels or entities, on each side of a mistake
BINS = 10
THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
RANGES = 5
MAX_POINTS = 600  # in a plot


class Bin(NamedTuple):
    rows: int
    score: float  # the mean
    right: float  # the share


class Threshold(NamedTuple):
    min_score: float
    kept: float  # the share of the answers with such a score
    right: float  # among those


class Range(NamedTuple):
    low: float
    high: float
    rows: int
    target: float  # means, and likewise:
    predicted: float
    error: float


def weakest_classes(answers: Choices) -> list[tuple[str, Counts]]:
    return sorted(answers.classes.items(), key=lambda each: (each[1].f1, -each[1].target))[:MAX_CLASSES]


def commonest_confusions(answers: Choices) -> list[tuple[Confusion, int]]:
    return answers.confusions.most_common(MAX_CONFUSIONS)


def bins(answers: Choices) -> list[Bin]:
    """Group the answers by score into bins of equal width, and leave out the empty ones."""
    indices = np.minimum((answers.scores * BINS).astype(int), BINS - 1)
    members = (indices == index for index in np.unique(indices))
    return [Bin(int(each.sum()), answers.scores[each].mean(), answers.right[each].mean()) for each in members]


def calibration_error(answers: Choices) -> float:
    """Return the expected calibration error: the mean distance of a bin's score from its share of right answers."""
    return float(sum(each.rows * abs(each.score - each.right) for each in bins(answers)) / max(1, len(answers.scores)))


def precision_curve(answers: Choices) -> tuple[np.ndarray, np.ndarray]:
    """Return the coverage and the precision at each threshold, from the highest down."""
    order = np.argsort(-answers.scores)
    kept = np.flatnonzero(np.diff(answers.scores[order], append=-1)) + 1  # equal scores stay together
    return kept / len(order), answers.right[order].cumsum()[kept - 1] / kept


def thresholds(answers: Choices) -> list[Threshold]:
    """List the thresholds that keep some answers, and fewer than the one before."""
    rows: dict[int, Threshold] = {}
    for min_score in THRESHOLDS:
        if count := int((kept := answers.scores >= min_score).sum()):
            rows.setdefault(count, Threshold(min_score, kept.mean(), answers.right[kept].mean()))
    return list(rows.values())


def ranges(answers: Values) -> list[Range]:
    """Split the true values into ranges with about as many rows in each. Equal values stay together."""
    indices = np.searchsorted(np.quantile(answers.target, np.arange(1, RANGES) / RANGES), answers.target)
    parts = ((answers.target[indices == index], answers.predicted[indices == index]) for index in np.unique(indices))
    return [
        Range(
            target.min(), target.max(), len(target), target.mean(), predicted.mean(), np.abs(predicted - target).mean()
        )
        for target, predicted in parts
    ]
