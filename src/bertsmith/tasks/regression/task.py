"""A number for each text or pair. The model's one logit is that number, in the file's own units."""

import logging
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from bertsmith.data.examples import Examples, Text
from bertsmith.errors import InputError
from bertsmith.report.scores.findings import Mistake, Values
from bertsmith.results import Metrics, ValuePrediction
from bertsmith.tasks.base import Dataset, Task, ratio, where, worst

log = logging.getLogger(__name__)

STRATA = 10
OUTLIER_RATIO = 15


class Regression(Task):
    name = "regression"
    problem_type = "regression"
    single_output = True
    metric = "pearson"
    has_classes = counts_answers = False

    @classmethod
    def classes_in(cls, label: float) -> Iterable[str]:
        return ()

    @classmethod
    def new_labels(cls, examples: Examples) -> list[str]:
        if len(set(examples.labels or ())) < 2:
            raise InputError(f"{where(examples)} has the same value in every row. Add others, or check --label.")
        distances = np.abs(np.array(examples.labels) - np.median(examples.labels or ()))
        usual = np.quantile(distances[distances > 0], 0.98, method="lower")
        if len(far := np.flatnonzero(distances > OUTLIER_RATIO * usual)):
            log.warning(
                f"{where(examples)}: far from all other values in {examples.source_lines.of(*far.tolist())}. "
                "A total or a slip there would outweigh the rest."
            )
        return ["value"]

    @classmethod
    def strata(cls, examples: Examples) -> list[str]:
        ranks = np.argsort(examples.labels or (), kind="stable").argsort()
        return list(map(str, ranks * min(STRATA, len(ranks) // STRATA) // len(ranks)))

    def matches(self, examples: Examples) -> bool:
        return True

    def targets(self, examples: Examples) -> tuple[np.ndarray, Sequence[str]]:
        return np.array(examples.labels), ()

    def decide(self, logits: np.ndarray) -> np.ndarray:
        return logits[:, 0].astype(float)

    def decode(self, logits: np.ndarray, data: Dataset, texts: Sequence[Text]) -> list[ValuePrediction]:
        return list(map(ValuePrediction, self.decide(logits).tolist()))

    def all_metrics(self, decisions: np.ndarray, data: Dataset) -> Metrics:
        return {
            "pearson": _pearson(decisions, data.truth),
            "spearman": _pearson(_ranks(decisions), _ranks(data.truth)),
            "rmse": np.sqrt(np.square(decisions - data.truth).mean()),
        }

    def breakdown(self, predictions: np.ndarray, data: Dataset) -> Values:
        return Values(data.truth, self.decide(predictions))

    def mistakes(self, predictions: np.ndarray, data: Dataset, texts: Mapping[int, Text]) -> list[Mistake]:
        predicted = self.decide(predictions)
        return [
            Mistake(int(data.example_ids[at]), [f"{data.truth[at]:.6g}"], [f"{predicted[at]:.6g}"])
            for at in worst(np.abs(predicted - data.truth))
        ]

    def tallies(self, decisions: np.ndarray, data: Dataset) -> np.ndarray:
        return _moments(decisions, data.truth)

    @staticmethod
    def score(totals: np.ndarray) -> np.ndarray:
        """Compute Pearson's r, which is taken as 0 where either side is constant."""
        n, x, y, xx, yy, xy = totals
        return ratio(n * xy - x * y, np.sqrt(np.maximum((n * xx - x * x) * (n * yy - y * y), 0))).clip(-1, 1)

    def selection_tallies(self, decisions: np.ndarray, data: Dataset) -> np.ndarray:
        truth = data.truth - np.median(data.truth)
        return np.stack([np.ones(len(truth)), truth, truth * truth, np.square(decisions - data.truth)])

    def selection_score(self, totals: np.ndarray) -> np.ndarray:
        """Return the signed root of R², which falls as rmse rises.

        Pearson's r is blind to a wrong scale or offset. Where there is none, the two are equal.
        """
        n, y, yy, squared_error = totals
        variation = yy - ratio(y * y, n)
        explained = 1 - squared_error / np.where(variation > 0, variation, n)
        return np.asarray(np.sign(explained) * np.sqrt(np.abs(explained)))

    def constant_score(self, data: Dataset) -> float:
        return float(np.ptp(data.truth) == 0)

    def agreement(self, before: np.ndarray, after: np.ndarray, data: Dataset) -> float:
        return _pearson(before, after)


def _moments(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    x, y = x - np.median(x), y - np.median(y)  # or a large mean would drown the differences
    return np.stack([np.ones(len(x)), x, y, x * x, y * y, x * y])


def _ranks(values: np.ndarray) -> np.ndarray:
    """Rank values from 1. Equal ones share the mean of their ranks."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[inverse]


def _pearson(x: np.ndarray, y: np.ndarray) -> float:
    return float(Regression.score(_moments(x, y).sum(1)))


TASK = Regression
