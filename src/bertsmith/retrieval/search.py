"""Exact search. The corpus streams past the queries, so memory does not grow with it."""

import heapq
from collections.abc import Callable, Mapping, Sequence
from itertools import islice

import numpy as np

from bertsmith.errors import InputError
from bertsmith.report.terminal import progress
from bertsmith.retrieval.collection import Corpus
from bertsmith.retrieval.metrics import Run

Embed = Callable[[list[str], bool], np.ndarray]  # from texts, and whether they are queries, to [texts, dimensions]

CHUNK = 2048  # texts that are embedded at once: enough for an embedder to batch them by length


def vectors(embed: Embed, texts: Sequence[str], query: bool, *, cosine: bool) -> np.ndarray:
    """Embed texts so that the product of two vectors is their similarity: the cosine, or else the dot product."""
    found = np.asarray(embed(list(texts), query), np.float32)
    if not np.isfinite(found).all():
        raise InputError("The model's vectors are not finite, so nothing can be ranked. Train it again.")
    return cut(found, None, cosine=cosine)


def cut(found: np.ndarray, width: int | None, *, cosine: bool) -> np.ndarray:
    """Keep the first `width` dimensions, or all. For the cosine, scale what is left to length 1."""
    found = found[..., :width]
    return found / np.linalg.norm(found, axis=-1, keepdims=True).clip(1e-12) if cosine else found


def search(embed: Embed, queries: Mapping[str, str], corpus: Corpus, k: int, *, cosine: bool = True) -> Run:
    """Return the `k` best documents of each query, best first, with ties broken as `metrics.ranked` does.

    As in BEIR, a query never finds the document that has its own id: some corpora hold the queries too.
    """
    return search_by_width(embed, queries, corpus, k, [None], cosine=cosine)[None]


def search_by_width(
    embed: Embed, queries: Mapping[str, str], corpus: Corpus, k: int, widths: Sequence[int | None], *, cosine: bool
) -> dict[int | None, Run]:
    """Search with the vectors cut to each of these widths, in one pass over the corpus."""
    ids, texts = list(queries), list(queries.values())
    blocks: dict[int | None, list[_Best]] = {width: [] for width in widths}
    for at in range(0, len(ids), CHUNK):
        embedded = vectors(embed, texts[at : at + CHUNK], True, cosine=False)
        for width, own in blocks.items():
            own.append(_Best(ids[at : at + CHUNK], cut(embedded, width, cosine=cosine), k))
    documents, done = iter(corpus), 0
    with progress("Searching", corpus.size) as show:
        while chunk := sorted(islice(documents, CHUNK)):
            names, passages = zip(*chunk, strict=True)
            embedded = vectors(embed, passages, False, cosine=False)
            for width, own in blocks.items():
                narrow = cut(embedded, width, cosine=cosine)
                for block in own:
                    block.offer(names, narrow)
            show(done := done + len(chunk), "")
    return {
        width: {
            query: {name: score for score, name in sorted(heap, reverse=True)}
            for block in own
            for query, heap in zip(block.ids, block.heaps, strict=True)
        }
        for width, own in blocks.items()
    }


class _Best:
    """The best documents so far, for some of the queries."""

    def __init__(self, ids: Sequence[str], queries: np.ndarray, k: int) -> None:
        self.ids, self._queries, self._k = ids, queries, k
        self.heaps: list[list[tuple[float, str]]] = [[] for _ in ids]
        self._floors = np.full(len(ids), -np.inf, np.float32)  # the worst score in each heap that is full

    def offer(self, names: Sequence[str], documents: np.ndarray) -> None:
        """Take in the documents that are among the best. Their `names` are in ascending order."""
        scores = self._queries @ documents.T
        good = scores >= self._floors[:, None]
        for row in np.flatnonzero(good.any(1)).tolist():
            heap, columns = self.heaps[row], np.flatnonzero(good[row])
            if len(columns) > self._k:  # one more is kept, since it may be the query itself
                columns = columns[scores[row, columns].argsort(kind="stable")[-self._k - 1 :]]
            for column, score in zip(columns.tolist(), scores[row, columns].tolist(), strict=True):
                if names[column] != self.ids[row]:
                    (heapq.heappush if len(heap) < self._k else heapq.heappushpop)(heap, (score, names[column]))
            if len(heap) == self._k:
                self._floors[row] = heap[0][0]
