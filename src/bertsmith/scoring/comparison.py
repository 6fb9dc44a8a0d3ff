"""How much worse a compressed model is than its original, on the same rows."""

import numpy as np

from bertsmith.scoring.classification import probabilities

RESAMPLES = 4000


def agreement(before: np.ndarray, after: np.ndarray) -> float:
    return float(np.mean(before.argmax(1) == after.argmax(1)))


def losses(before: np.ndarray, after: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Per row: 1 where a right answer became wrong, -1 where a wrong one became right, else 0."""
    return (before.argmax(1) == targets).astype(int) - (after.argmax(1) == targets)


def expected_drop(before: np.ndarray, after: np.ndarray) -> float:
    """The accuracy lost if the original's probabilities are true: agreement, weighted by how sure it was.

    It needs no labels, and is far less noisy than a count of new mistakes.
    """
    belief = probabilities(before)
    return float(np.mean(belief.max(1) - belief[np.arange(len(belief)), after.argmax(1)]))


def drop_interval(row_losses: np.ndarray, seed: int) -> tuple[float, float]:
    """A paired bootstrap's 95% interval. A made-up row each way keeps a few rows without change from proving 0."""
    shares = (np.bincount(row_losses + 1, minlength=3) + np.array([1, 0, 1])) / (len(row_losses) + 2)
    gained, _, lost = np.random.default_rng(seed).multinomial(len(row_losses), shares, RESAMPLES).T
    low, high = np.quantile((lost - gained) / len(row_losses), [0.025, 0.975])
    return float(low), float(high)
