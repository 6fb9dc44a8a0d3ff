"""Scores an embedder's candidates by a search, as a task, so that pruning and distillation need know nothing of it.

Each is scored twice: on its own vectors, and with its queries against the original's documents, as an index has them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from bertsmith.data.repeats import TrainedTexts, text_hashes
from bertsmith.finetuning.datasets import DataFiles, Datasets
from bertsmith.inference.manifest import Manifest
from bertsmith.results import Metrics
from bertsmith.retrieval.collection import Corpus
from bertsmith.retrieval.metrics import Run, query_metrics
from bertsmith.retrieval.search import search
from bertsmith.tasks.base import Dataset
from bertsmith.tasks.embedding.task import Embedding

NDCG, AGREEMENT, INDEX = "ndcg@10", "agreement", "index_"
DEPTH, NEIGHBOURS = 10, 20


@dataclass(frozen=True, kw_only=True)
class SearchSet(Dataset):
    """Rows of queries, followed by those of the documents among which they are searched for."""

    queries: Sequence[str]  # their ids, and likewise:
    documents: Sequence[str]
    judgments: Run | None
    cosine: bool
    original: np.ndarray = field(default_factory=lambda: np.empty(0))  # its vectors of all rows, once it is measured

    @property
    def metric(self) -> str:
        return NDCG if self.judgments else AGREEMENT

    def against_index(self, vectors: np.ndarray) -> np.ndarray:
        """Put the original's documents in the place of a candidate's own."""
        return self.with_queries(self.original, vectors)

    def with_queries(self, vectors: np.ndarray, other: np.ndarray) -> np.ndarray:
        """Put another model's queries in the place of those among `vectors`."""
        return np.concatenate([other[: len(self.queries)], vectors[len(self.queries) :]])

    def by_query(self, vectors: np.ndarray) -> dict[str, np.ndarray]:
        """Return each query's nDCG@10, if there are judgments, and its agreement."""
        found = self._search(vectors, DEPTH)
        grades: dict[str, Any] = {NDCG: self.judgments, AGREEMENT: self._neighbours}
        return {name: query_metrics(found, each)[NDCG] for name, each in grades.items() if each}

    def score(self, vectors: np.ndarray) -> float:
        return float(self.by_query(vectors)[self.metric].mean())

    @cached_property
    def _neighbours(self) -> Run:
        """Grade the original's nearest documents by how much nearer they are than the next. nDCG on them is agreement.

        A swap of two that are about as near then costs little, as it does under judgments.
        """
        graded = {}
        for query, scores in self._search(self.original, NEIGHBOURS + 1).items():
            least = min(scores.values(), default=0)
            grades = {name: score - least for name, score in scores.items()}
            graded[query] = grades if any(grades.values()) else dict.fromkeys(grades, 1.0)
        return graded

    def _search(self, vectors: np.ndarray, depth: int) -> Run:
        """Search as `evaluate` does. A row's number stands for its text."""
        rows = list(map(str, range(len(vectors))))
        queries = dict(zip(self.queries, rows, strict=False))
        corpus = Corpus(len(self.documents), lambda: zip(self.documents, rows[len(queries) :], strict=True))
        return search(lambda texts, _: vectors[list(map(int, texts))], queries, corpus, depth, cosine=self.cosine)


def search_set(data: Dataset) -> SearchSet:
    assert isinstance(data, SearchSet)
    return data


@dataclass(frozen=True)
class Search(Embedding):
    """An embedder's task in compression. An example is a query, and the selection score is that against the index."""

    measure: str = AGREEMENT  # of the validation set
    queries_only: bool = False  # the model is meant for an index that exists, so its own documents decide nothing

    @property
    def metric(self) -> str:  # type: ignore[override]
        return INDEX * self.queries_only + self.measure

    def all_metrics(self, decisions: np.ndarray, data: Dataset) -> Metrics:
        data = search_set(data)
        views: Mapping[str, np.ndarray] = {"": decisions, INDEX: data.against_index(decisions)}
        scores = {prefix: data.by_query(views[prefix]) for prefix in sorted(views, reverse=self.queries_only)}
        return {prefix + name: float(each[name].mean()) for name in scores[""] for prefix, each in scores.items()}

    def tallies(self, decisions: np.ndarray, data: Dataset) -> np.ndarray:
        data = search_set(data)
        values = data.by_query(data.against_index(decisions) if self.queries_only else decisions)[data.metric]
        return np.stack([values, np.ones_like(values)])

    def selection_tallies(self, decisions: np.ndarray, data: Dataset) -> np.ndarray:
        return self.tallies(search_set(data).against_index(decisions), data)

    @staticmethod
    def score(totals: np.ndarray) -> np.ndarray:
        return totals[0] / totals[1]

    def agreement(self, before: np.ndarray, after: np.ndarray, data: Dataset) -> float:
        return self.all_metrics(after, data)[INDEX * self.queries_only + AGREEMENT]

    def beats_constant(self, decisions: np.ndarray, data: Dataset) -> bool:
        """Tell whether the vectors depend on the text at all."""
        return bool(np.ptp(decisions, axis=0).any())


@dataclass(frozen=True)
class SearchDatasets(Datasets):
    """The sets of an embedder's compression, which trains on no judgment."""

    query_texts: Sequence[str] = ()  # of `validation`, whose `texts` are those that the model is timed on
    training_texts: tuple[Sequence[str], Sequence[str]] = ((), ())  # documents and queries: the first rows, in order

    def record_training(self, manifest: Manifest, files: DataFiles) -> Manifest:
        """Record the queries: on those, a compressed model is nearer to the original than on new ones."""
        if not (queries := self.training_texts[1]):
            return manifest
        trained = manifest.trained_texts or TrainedTexts()
        return replace(manifest, trained_texts=trained.add(text_hashes(list(zip(queries)))))

    def findings(self, predictions: np.ndarray, test_predictions: np.ndarray | None = None, *, quoting: bool) -> None:
        return None

    def with_original(self, evaluations: Mapping[str, np.ndarray], test: np.ndarray | None) -> "SearchDatasets":
        """Add the original's vectors to the sets that it has been run on."""
        known = {name: replace(search_set(self.evaluations[name]), original=each) for name, each in evaluations.items()}
        on_test = replace(search_set(self.test), original=test) if self.test and test is not None else None
        return replace(self, evaluations=dict(known), test=on_test)
