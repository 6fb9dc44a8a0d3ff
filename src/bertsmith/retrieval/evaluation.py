"""Score an embedder on any data that the readers give."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bertsmith.report.terminal import progress
from bertsmith.retrieval.collection import ScoredPairs, SearchData, Triplets
from bertsmith.retrieval.metrics import query_metrics
from bertsmith.retrieval.search import CHUNK, Embed, search, vectors

DEPTH = 100  # that of recall@100


@dataclass(frozen=True)
class Evaluation:
    examples: int  # queries, triplets or pairs
    metrics: dict[str, float]  # the main one first
    # What intervals are drawn from: for each example, the values whose means are the metrics; or a pair's "similarity".
    by_example: dict[str, np.ndarray]


def evaluate_embedder(embed: Embed, data: SearchData, *, cosine: bool = True) -> Evaluation:
    """Return correlations for scored pairs, accuracy for triplets, and otherwise the metrics of a search.

    Each query is searched for in the whole corpus. In a table, that is the passages of all rows.
    """
    if isinstance(data, ScoredPairs):
        found = _similarities(embed, data.pairs, query=data.has_queries, cosine=cosine)[:, 0]
        metrics = {"spearman": _pearson(_ranks(found), _ranks(data.scores)), "pearson": _pearson(found, data.scores)}
        return Evaluation(len(found), metrics, {"similarity": found})
    if isinstance(data, Triplets):
        positive, negative = _similarities(embed, data.rows, query=True, cosine=cosine).T
        examples, values = len(data.rows), {"accuracy": (positive > negative).astype(float)}
    else:
        run = search(embed, data.queries, data.corpus, DEPTH, cosine=cosine)
        examples, values = len(data.queries), query_metrics(run, data.judgments)
        del values["map"]  # which needs every document ranked
    return Evaluation(examples, {name: float(each.mean()) for name, each in values.items()}, values)


def _similarities(embed: Embed, rows: Sequence[tuple[str, ...]], *, query: bool, cosine: bool) -> np.ndarray:
    """Return the similarity of each row's first text to each of its others, as [rows, others]."""

    def embedded(texts: Sequence[str], query: bool) -> np.ndarray:
        places = {text: at for at, text in enumerate(dict.fromkeys(texts))}
        return vectors(embed, list(places), query, cosine=cosine)[[places[text] for text in texts]]

    parts = []
    with progress("Embedding", len(rows)) as show:
        for start in range(0, len(rows), CHUNK):
            chunk = rows[start : start + CHUNK]
            firsts = embedded([row[0] for row in chunk], query)
            others = embedded([text for row in chunk for text in row[1:]], False)
            parts.append((firsts[:, None] * others.reshape(len(chunk), -1, firsts.shape[1])).sum(2))
            show(start + len(chunk), "")
    return np.concatenate(parts).astype(float)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Rank values from 0. Equal ones share the mean of their ranks."""
    ordered = np.sort(values)
    return (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right") - 1) / 2


def _pearson(x: np.ndarray, y: np.ndarray) -> float:
    """Compute Pearson's r, which is taken as 0 where either side is constant."""
    return float(np.corrcoef(x, y)[0, 1]) if np.ptp(x) and np.ptp(y) else 0.0
