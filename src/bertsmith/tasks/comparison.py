"""Estimates a score's uncertainty, and a compressed model's drop from its original on the same examples."""

from collections.abc import Callable

import numpy as np

from bertsmith.tasks.base import Dataset, Task

RESAMPLES = 4000
DIGITS = 3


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
