"""The metrics of a ranking, for each query, as trec_eval defines them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from bertsmith.retrieval.collection import Grades

Run = Mapping[str, Mapping[str, float]]  # by query id, the scores of its documents by their ids


def ranked(scores: Mapping[str, float]) -> list[str]:
    """Order documents from the best. Of equal scores, the id that is later as text comes first, as in trec_eval."""
    return sorted(scores, key=lambda document: (scores[document], document), reverse=True)


# Each takes the grades of the ranked documents, with 0 for one that is not judged, and those of all the positives.
def _ndcg_at_10(found: Sequence[int], positives: Sequence[int]) -> float:
    return _discounted_gain(found[:10]) / _discounted_gain(sorted(positives, reverse=True)[:10])


def _discounted_gain(grades: Iterable[int]) -> float:
    return sum(grade / math.log2(rank + 1) for rank, grade in enumerate(grades, 1) if grade > 0)


def _mrr_at_10(found: Sequence[int], positives: Sequence[int]) -> float:
    return next((1 / rank for rank, grade in enumerate(found[:10], 1) if grade > 0), 0.0)


def _recall_at_100(found: Sequence[int], positives: Sequence[int]) -> float:
    return sum(grade > 0 for grade in found[:100]) / len(positives)


def _average_precision(found: Sequence[int], positives: Sequence[int]) -> float:
    ranks = (rank for rank, grade in enumerate(found, 1) if grade > 0)
    return sum(count / rank for count, rank in enumerate(ranks, 1)) / len(positives)


METRICS: dict[str, Callable[[Sequence[int], Sequence[int]], float]] = {
    "ndcg@10": _ndcg_at_10,
    "mrr@10": _mrr_at_10,
    "recall@100": _recall_at_100,
    "map": _average_precision,
}


def query_metrics(run: Run, judgments: Mapping[str, Grades]) -> dict[str, np.ndarray]:
    """Return each metric's value for each query, in the order of `judgments`. Their mean is the metric.

    A query scores 0 if it has no positive, or if the run has nothing for it.
    """
    values = {name: np.zeros(len(judgments)) for name in METRICS}
    for at, (query, grades) in enumerate(judgments.items()):
        if positives := [grade for grade in grades.values() if grade > 0]:
            found = [grades.get(document, 0) for document in ranked(run.get(query, {}))]
            for name, metric in METRICS.items():
                values[name][at] = metric(found, positives)
    return values
