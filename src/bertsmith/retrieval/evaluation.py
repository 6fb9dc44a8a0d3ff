"""Score an embedder on any data that the readers give."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bertsmith.errors import InputError
from bertsmith.report.terminal import progress
from bertsmith.retrieval.collection import Collection, ScoredPairs, SearchData, Triplets
from bertsmith.retrieval.metrics import Run, query_metrics
from bertsmith.retrieval.search import CHUNK, Embed, cut, search_by_width, vectors

DEPTH = 100  # that of recall@100


@dataclass(frozen=True)
class Evaluation:
    examples: int  # queries, triplets or pairs
    metrics: dict[str, float]  # the main one first; those of vectors cut to 64 dimensions have names like ndcg@10/64
    by_example: dict[str, np.ndarray]  # the values whose means are the metrics; and each pair's "similarity"
    run: Run = field(default_factory=dict)  # what a search has found

    @property
    def metric(self) -> str:
        return next(iter(self.metrics))

    @property
    def contributions(self) -> np.ndarray:
        """A value for each example. Their mean is the main metric, and their spread gives its uncertainty."""
        return self.by_example[self.metric]


def uses_cosine(similarity: str, model: object) -> bool:
    """Tell the cosine from the dot product, and refuse a model that compares its vectors by anything else."""
    if similarity not in ("cosine", "dot", "dot_product"):
        raise InputError(f"{model} compares vectors by {similarity!r:.40}. Give a model that uses cosine or dot.")
    return similarity == "cosine"


def evaluate_embedder(embed: Embed, data: SearchData, *, cosine: bool = True, widths: Sequence[int] = ()) -> Evaluation:
    """Return correlations for scored pairs, accuracy for triplets, and otherwise the metrics of a search.

    Each query is searched for in the whole corpus. In a table, that is the passages of all rows. The vectors are also
    scored when cut to each of `widths`.
    """
    every = [None, *widths]
    if isinstance(data, ScoredPairs):
        found = _similarities(embed, data.pairs, every, query=data.has_queries, cosine=cosine)
        whole, *narrow = (_of_scored_pairs(each[:, 0], data.scores) for each in found)
    elif isinstance(data, Triplets):
        found = _similarities(embed, data.rows, every, query=True, cosine=cosine)
        whole, *narrow = (_of_means({"accuracy": (each[:, 0] > each[:, 1]).astype(float)}) for each in found)
    else:
        runs = search_by_width(embed, data.queries, data.corpus, DEPTH, every, cosine=cosine)
        whole, *narrow = (_of_run(run, data) for run in runs.values())
    more = zip(widths, narrow, strict=True)
    named = {f"{name}/{width}": value for width, each in more for name, value in each.metrics.items()}
    return replace(whole, metrics=whole.metrics | named)


def _of_means(values: dict[str, np.ndarray]) -> Evaluation:
    return Evaluation(
        len(next(iter(values.values()))), {name: float(each.mean()) for name, each in values.items()}, values
    )


def _of_run(run: Run, data: Collection) -> Evaluation:
    values = query_metrics(run, data.judgments)
    del values["map"]  # which needs every document ranked
    return replace(_of_means(values), run=run)


def _of_scored_pairs(similarities: np.ndarray, scores: np.ndarray) -> Evaluation:
    found = _of_means(
        {"spearman": _pearson(_ranks(similarities), _ranks(scores)), "pearson": _pearson(similarities, scores)}
    )
    return replace(found, by_example=found.by_example | {"similarity": similarities})


def _similarities(
    embed: Embed, rows: Sequence[tuple[str, ...]], widths: Sequence[int | None], *, query: bool, cosine: bool
) -> np.ndarray:
    """Return the similarity of each row's first text to each of its others, as [widths, rows, others]."""

    def embedded(texts: Sequence[str], query: bool) -> np.ndarray:
        places = {text: at for at, text in enumerate(dict.fromkeys(texts))}
        return vectors(embed, list(places), query, cosine=False)[[places[text] for text in texts]]

    parts = []
    with progress("Embedding", len(rows)) as show:
        for start in range(0, len(rows), CHUNK):
            chunk = rows[start : start + CHUNK]
            firsts = embedded([row[0] for row in chunk], query)[:, None]
            others = embedded([text for row in chunk for text in row[1:]], False).reshape(
                len(chunk), -1, firsts.shape[2]
            )
            parts.append([(cut(firsts, at, cosine=cosine) * cut(others, at, cosine=cosine)).sum(2) for at in widths])
            show(start + len(chunk), "")
    return np.concatenate(parts, axis=1).astype(float)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Rank values from 0. Equal ones share the mean of their ranks."""
    ordered = np.sort(values)
    return (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right") - 1) / 2


def _pearson(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return Pearson's r plus each pair's influence on it. It is taken as 0 where either side is constant."""
    if not (np.ptp(x) and np.ptp(y)):
        return np.zeros(len(x))
    x, y = (x - x.mean()) / x.std(), (y - y.mean()) / y.std()
    r = (x * y).mean()
    return r + x * y - r * (x**2 + y**2) / 2
