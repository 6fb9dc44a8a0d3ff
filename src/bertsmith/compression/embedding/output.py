"""What the result of an embedder's compression says beyond a classifier's: the search, and the query side."""

from dataclasses import replace

import numpy as np

from bertsmith.compression.benchmark import OnnxModel, texts_per_second
from bertsmith.compression.embedding.scoring import SearchDatasets, search_set
from bertsmith.compression.progress import SearchResult
from bertsmith.inference.predictor import run
from bertsmith.model.io.folder import Model
from bertsmith.results import Metrics, QuerySide, SearchScores
from bertsmith.tasks.base import Dataset
from bertsmith.tasks.embedding.task import normalize

TIMED_TOKENS = 20_000  # of the original's queries; a student gets all


def search_scores(
    datasets: SearchDatasets,
    chosen: SearchResult,
    before: tuple[Model, OnnxModel],
    after: tuple[Model, OnnxModel],
    test_vectors: np.ndarray | None,
) -> SearchScores:
    """Measure the shipped graph, whose vectors of the test rows are given."""
    data, shipped = search_set(datasets.validation), after[1]
    side = chosen.query_share and QuerySide(kept=chosen.query_share[0], needed=chosen.query_share[1])
    if side and chosen.query_student:
        student = shipped.session.for_queries()

        def metrics(rows: Dataset, vectors: np.ndarray) -> Metrics:
            rows = search_set(rows)
            queries = run(student, rows.tokens.take(np.arange(len(rows.queries))))
            return datasets.task.metrics(rows.with_queries(vectors, queries), rows)

        texts = list(zip(datasets.query_texts))
        few = TIMED_TOKENS / data.tokens.lengths[: len(texts)].mean()
        side = replace(
            side,
            shipped=True,
            metrics=metrics(data, shipped.logits),
            test_metrics=metrics(datasets.test, test_vectors) if datasets.test and test_vectors is not None else None,
            original_per_second=texts_per_second(before[1], before[0], texts, few, query=True),
            per_second=texts_per_second(shipped, after[0], texts, len(texts), query=True),
        )
    return SearchScores(
        measure=data.metric,
        queries=len(data.queries),
        documents=len(data.documents),
        cosine=float((normalize(data.original) * normalize(shipped.logits)).sum(1).mean()),
        query_side=side,
    )
