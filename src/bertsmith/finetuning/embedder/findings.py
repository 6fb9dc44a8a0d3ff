"""Finds where a tuned embedder is right and wrong, for its report."""

import numpy as np

from bertsmith.report.scores.findings import MAX_MISTAKES
from bertsmith.report.scores.search import Rows, SearchFindings
from bertsmith.retrieval.collection import Collection, ScoredPairs, SearchData, Triplets
from bertsmith.retrieval.evaluation import DEPTH, Evaluation
from bertsmith.tasks.base import worst
from bertsmith.tasks.comparison import drop_interval

Scored = tuple[SearchData, Evaluation]

RANKS = (1, 3, 10, DEPTH)
RANGES = 5


def find(validation: Scored, test: Scored | None, *, quoting: bool) -> SearchFindings:
    """Break the test's score down, or else the validation's. Quotes are never of the test file."""
    data, found = test or validation
    # On this scale, the rows that the bootstrap makes up are one wrong answer and one right one.
    low, high = ((end + 1) / 2 for end in drop_interval(2 * found.contributions - 1, seed=0))
    unit = "pairs" if isinstance(data, ScoredPairs) else "triplets" if isinstance(data, Triplets) else "queries"
    return SearchFindings(
        examples=f"{found.examples:,} {'test' if test else 'evaluation'} {unit}",
        metric=found.metric,
        interval=(low, min(1, high)),
        breakdown=_breakdown(data, found),
        quotes=_quotes(*validation) if quoting else None,
    )


def _first_ranks(data: Collection, found: Evaluation) -> np.ndarray:
    """Return the rank of each query's first positive, from 1; one past the search's depth if it found none."""

    def rank(query: str) -> int:
        grades = data.judgments[query]
        return next((at for at, name in enumerate(found.run[query], 1) if grades.get(name, 0) > 0), DEPTH + 1)

    return np.array(list(map(rank, data.queries)))


def _breakdown(data: SearchData, found: Evaluation) -> Rows | None:
    if isinstance(data, Triplets):
        return None
    if isinstance(data, Collection):
        ranks = _first_ranks(data, found)
        rows = [(f"{most:,}", f"{(ranks <= most).sum():,}", f"{(ranks <= most).mean():.1%}") for most in RANKS]
        return Rows("How soon a relevant document comes", ("results read", "queries that find one", "share"), rows)
    similarities, edges = found.by_example["similarity"], np.quantile(data.scores, np.arange(1, RANGES) / RANGES)
    ranges, rows = edges.searchsorted(data.scores), []
    for inside in (ranges == each for each in np.unique(ranges)):
        low, high = np.quantile(similarities[inside], [0.1, 0.9])
        scores = f"{data.scores[inside].min():.4g} to {data.scores[inside].max():.4g}"
        rows.append((scores, f"{inside.sum():,}", f"{low:.2f} to {high:.2f}"))
    return Rows("Similarity by score", ("scores", "pairs", "similarity of the middle 80%"), rows)


def _quotes(data: SearchData, found: Evaluation) -> Rows:
    title = "Worst mistakes"
    if isinstance(data, Triplets):
        wrong = [data.rows[at] for at in np.flatnonzero(found.contributions == 0)[:MAX_MISTAKES]]
        return Rows(title, ("query", "positive", "negative, which is nearer"), wrong)
    if isinstance(data, ScoredPairs):
        similarities = found.by_example["similarity"]
        chosen = worst(found.contributions.mean() - found.contributions)
        pairs = [(*data.pairs[at], f"{data.scores[at]:.4g}", f"{similarities[at]:.2f}") for at in chosen]
        return Rows(title, ("first", "second", "score", "similarity"), pairs)
    documents, queries, ranks, rows = dict(data.corpus), list(data.queries), _first_ranks(data, found), []
    for at in worst(ranks - 1):
        query, rank = queries[at], f"{ranks[at]}" if ranks[at] <= DEPTH else f"over {DEPTH}"
        positives = [
            name for name in (*found.run[query], *data.positives(query)) if data.judgments[query].get(name, 0) > 0
        ]
        texts = (documents.get(name, "") for name in (positives[0], next(iter(found.run[query]), "")))
        rows.append((data.queries[query], *texts, rank))
    return Rows(title, ("query", "positive", "found first", "the positive's rank"), rows)
