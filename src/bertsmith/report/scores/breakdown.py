"""Findings as the rows of a page's tables."""

from typing import NamedTuple

import numpy as np

from bertsmith.report.scores.findings import Choices, Confusion, Counts, Values

MOST_CLASSES = 500
OPEN_CLASSES = 20  # the others are folded away
MOST_CONFUSIONS = 15
MOST_NAMES = 10  # labels or entities, on each side of a mistake
BINS = 10
THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)
RANGES = 5
MOST_POINTS = 600  # in a plot of values


class Bin(NamedTuple):
    rows: int
    score: float  # the mean
    right: float  # the share


class Threshold(NamedTuple):
    least: float
    kept: float  # the share of the answers with such a score
    right: float  # among those


class Range(NamedTuple):
    low: float
    high: float
    rows: int
    wanted: float  # means, and likewise:
    found: float
    error: float


def weakest_classes(answers: Choices) -> list[tuple[str, Counts]]:
    return sorted(answers.classes.items(), key=lambda each: (each[1].f1, -each[1].wanted))[:MOST_CLASSES]


def commonest_confusions(answers: Choices) -> list[tuple[Confusion, int]]:
    return answers.confusions.most_common(MOST_CONFUSIONS)


def bins(answers: Choices) -> list[Bin]:
    """Of equal width, without the empty ones."""
    places = np.minimum((answers.scores * BINS).astype(int), BINS - 1)
    members = (places == place for place in np.unique(places))
    return [Bin(int(each.sum()), answers.scores[each].mean(), answers.right[each].mean()) for each in members]


def calibration_error(answers: Choices) -> float:
    """The expected calibration error: how far a bin's score is from its share of right answers, on average."""
    return sum(each.rows * abs(each.score - each.right) for each in bins(answers)) / max(1, len(answers.scores))


def thresholds(answers: Choices) -> list[Threshold]:
    """Only those that leave some answers, and fewer than the one before."""
    rows: dict[int, Threshold] = {}
    for least in THRESHOLDS:
        if count := int((kept := answers.scores >= least).sum()):
            rows.setdefault(count, Threshold(least, kept.mean(), answers.right[kept].mean()))
    return list(rows.values())


def ranges(answers: Values) -> list[Range]:
    """Of the true values, with about as many rows in each. Equal values stay together."""
    places = np.searchsorted(np.quantile(answers.wanted, np.arange(1, RANGES) / RANGES), answers.wanted)
    parts = ((answers.wanted[places == place], answers.found[places == place]) for place in np.unique(places))
    return [
        Range(wanted.min(), wanted.max(), len(wanted), wanted.mean(), found.mean(), np.abs(found - wanted).mean())
        for wanted, found in parts
    ]
