"""How sure a score is, and how much worse a compressed model is than its original on the same examples."""

import numpy as np

from bertsmith.scoring.task import Labelled, Task

RESAMPLES = 4000
DIGITS = 3


def contributions(task: Task, decisions: np.ndarray, data: Labelled) -> np.ndarray:
    """One number for each example, whose mean is the task's metric and whose spread gives its standard error.

    These are the jackknife's pseudo-values. For accuracy they are simply 1 for a right answer and 0 for a wrong one.
    """
    tallies = task.tallies(decisions, data)
    totals = tallies.sum(1, keepdims=True)
    influence = (tallies.shape[1] - 1) * (task.score(totals) - task.score(totals - tallies))
    return task.score(totals) + influence - influence.mean()


def losses(task: Task, before: np.ndarray, after: np.ndarray, data: Labelled) -> np.ndarray:
    return contributions(task, before, data) - contributions(task, after, data)


def drop_interval(lost: np.ndarray, seed: int) -> tuple[float, float]:
    """A paired bootstrap's 95% interval. A made-up row each way keeps a few rows without change from proving 0."""
    rounded = np.round(lost, DIGITS)  # equal values are drawn together, so the work does not grow with the rows
    values, counts = np.unique(np.append(rounded, [-1, 1]), return_counts=True)
    means = np.random.default_rng(seed).multinomial(len(lost), counts / counts.sum(), RESAMPLES) @ values / len(lost)
    low, high = np.quantile(means, [0.025, 0.975]) + lost.mean() - rounded.mean()
    return float(low), float(high)
