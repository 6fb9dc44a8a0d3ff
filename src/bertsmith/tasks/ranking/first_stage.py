"""BM25, which finds a reranker's candidates where the data has none. The corpus streams past the queries twice."""

import heapq
import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice

import numpy as np

from bertsmith.report.terminal import progress
from bertsmith.retrieval.collection import Corpus

K1, B = 0.9, 0.4  # Anserini's, with which BEIR's reranking results were made
CHUNK = 20_000  # documents that are indexed at once
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese and Chinese: each character is a term
TERM = re.compile(f"[{UNSPACED}]|[^\\W{UNSPACED}]+")


def terms(text: str) -> list[str]:
    return TERM.findall(text.casefold())


def bm25_search(queries: Mapping[str, str], corpus: Corpus, k: int) -> dict[str, list[str]]:
    """Return the ids of each query's `k` best documents, best first. It never finds the one that has its own id.

    Documents that share no term with it fill up the list, so that a small corpus gives negatives too.
    """
    asked = {query: terms(text) for query, text in queries.items()}
    vocabulary, frequencies, length = set[str]().union(*asked.values()), Counter[str](), 0
    best: dict[str, list[tuple[float, str]]] = {query: [] for query in queries}
    with progress("Searching with BM25", 2 * corpus.size) as show:
        for done, (_, text) in enumerate(corpus, 1):
            length += len(words := terms(text))
            frequencies.update(vocabulary.intersection(words))
            if not done % CHUNK:
                show(done, "")
        idf = {term: math.log1p((corpus.size - count + 0.5) / (count + 0.5)) for term, count in frequencies.items()}
        documents, done = iter(corpus), corpus.size
        while chunk := sorted(islice(documents, CHUNK)):
            names, texts = zip(*chunk, strict=True)
            postings = _index(texts, idf, max(1, length) / corpus.size)
            for query, words in asked.items():
                scores = np.zeros(len(chunk))
                for places, weights in (postings[word] for word in words if word in postings):
                    scores[places] += weights
                found = [(float(scores[at]), names[at]) for at in _highest(scores, k + 1) if names[at] != query]
                best[query] = heapq.nlargest(k, best[query] + found)
            show(done := done + len(chunk), "")
    return {query: [name for _, name in found] for query, found in best.items()}


def _index(
    texts: Sequence[str], idf: Mapping[str, float], mean_length: float
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return, for each term of the queries, the documents that have it and its weight in each."""
    places, weights = defaultdict(list), defaultdict(list)
    for at, text in enumerate(texts):
        saturation = K1 * (1 - B + B * len(words := terms(text)) / mean_length)
        for term, count in Counter(filter(idf.__contains__, words)).items():
            places[term].append(at)
            weights[term].append(idf[term] * count / (count + saturation))
    return {term: (np.array(places[term]), np.array(weights[term])) for term in places}


def _highest(scores: np.ndarray, k: int) -> list[int]:
    """Return the indices of the `k` highest scores. Of equal ones, the later count."""
    least = np.partition(scores, -min(k, len(scores)))[-min(k, len(scores))]
    return np.concatenate([np.flatnonzero(scores == least), np.flatnonzero(scores > least)])[-k:].tolist()
