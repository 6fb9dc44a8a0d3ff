"""Hold out queries for validation, and sample a corpus, so that a search in it is quick."""

import heapq
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import TypeVar, cast

import numpy as np

from bertsmith.data.repeats import TrainedTexts, text_hashes
from bertsmith.data.splits import hold_out
from bertsmith.errors import InputError
from bertsmith.retrieval.collection import Collection, Corpus, Document, Grades, ScoredPairs, SearchData, Triplets

Data = TypeVar("Data", bound=SearchData)

JUDGED_NEGATIVES = 10  # of each query, in a validation corpus
LEAST_JUDGED = 30  # of fewer queries, a much worse model too often answers every one as well as the original


def query_hashes(data: SearchData) -> np.ndarray:
    """Hash each query, or each scored pair. Those with one hash stay on one side of a split."""
    if isinstance(data, Collection):
        return text_hashes([(text,) for text in data.queries.values()])
    return text_hashes([pair[:1] if data.has_queries else tuple(sorted(pair, key=str.casefold)) for pair in data.pairs])


def split_by_query(data: Data, seed: int, trained: TrainedTexts | None = None) -> tuple[Data, Data]:
    """Return the training and the validation part. The latter avoids the queries that a model was `trained` on."""
    hashes = query_hashes(data)
    strata = [""] * len(hashes)
    rows = (trained and hold_out(hashes, strata, seed, trained.contains(hashes))) or hold_out(hashes, strata, seed)
    if not rows:
        raise InputError(f"{data.source} has too few different queries to hold any out. Add some, or give --eval.")
    held = np.isin(np.arange(len(hashes)), rows)
    if isinstance(data, Collection):
        validation = _select(data, held)
        return cast(Data, _without_reversed(_select(data, ~held), validation)), validation
    return _select(data, ~held), _select(data, held)


def queries_to_compare_on(hashes: np.ndarray, seed: int, trained: TrainedTexts | None) -> np.ndarray:
    """Choose the queries on which a model is compared with its compressed forms, in a random order.

    Those train on no judgment, so half can be spared. Of the data that it was `trained` on, only the held-out ones can.
    """
    order = np.random.default_rng(seed).permutation(len(hashes))
    if trained and trained.estimate(hashes):
        order = order[~trained.contains(hashes[order])]
    return order[: len(hashes) // 2]


def _select(data: Data, kept: np.ndarray) -> Data:
    if isinstance(data, ScoredPairs):
        return replace(data, pairs=list(compress(data.pairs, kept)), scores=data.scores[kept])
    assert isinstance(data, Collection)
    queries = dict(compress(data.queries.items(), kept))
    part = replace(data, queries=queries, judgments={query: data.judgments[query] for query in queries})
    if not isinstance(part, Triplets):
        return part
    if rows := [row for row in part.rows if row[0] in queries]:
        return replace(part, rows=rows)
    return cast(
        Data, Collection(part.source, queries, part.judgments, part.corpus, part.left_out)
    )  # none has a negative


def _without_reversed(training: Collection, validation: Collection) -> Collection:
    """Leave out (b, a) where (a, b) is held out: a table of paraphrases may have both, and one gives the other away."""
    held = {(document, text) for query, text in validation.queries.items() for document in validation.positives(query)}
    judgments = {
        query: {document: grade for document, grade in grades.items() if (query, document) not in held}
        for query, grades in training.judgments.items()
    }
    answered = [any(grade > 0 for grade in grades.values()) for grades in judgments.values()]
    return _select(replace(training, judgments=judgments), np.array(answered))


def sample_corpus(data: Data, size: int, seed: int, *, most_negatives: int | None = None) -> Data:
    """Keep the judged documents and `size` others, in memory."""
    if not isinstance(data, Collection):
        return data
    documents = sample_documents(data.corpus, judged_documents(data.judgments, most_negatives), size, seed)
    return replace(data, corpus=Corpus(len(documents), lambda: iter(documents.items())))


def judged_documents(judgments: Mapping[str, Grades], most_negatives: int | None = None) -> set[str]:
    """Return the ids of all positives, and of each query's first so many negatives."""
    judged: set[str] = set()
    for grades in judgments.values():
        judged.update(name for name, grade in grades.items() if grade > 0)
        judged.update([name for name, grade in grades.items() if grade <= 0][:most_negatives])
    return judged


def sample_documents(documents: Iterable[Document], judged: Container[str], size: int, seed: int) -> dict[str, str]:
    """Collect a stream's judged documents, and then `size` others. Those are random, so they favour no model."""
    kept, rng = {}, np.random.default_rng(seed)

    def others() -> Iterator[tuple[int, Document]]:
        for place, (name, text) in enumerate(documents):
            if name in judged:
                kept[name] = text
            else:
                yield place, (name, text)

    drawn = heapq.nsmallest(size + 1, others(), key=lambda _: rng.random())[:size]  # for 0, it would read nothing
    return kept | dict(document for _, document in sorted(drawn))


def texts_by_side(data: SearchData) -> tuple[list[str], list[str]]:
    """Return the distinct texts that are embedded as queries, and the others. This reads the whole corpus."""
    sides: Sequence[Iterable[str]]
    if isinstance(data, Collection):
        sides = data.queries.values(), (text for _, text in data.corpus)
    elif data.has_queries:
        sides = list(zip(*data.pairs, strict=True))
    else:
        sides = (), (text for pair in data.pairs for text in pair)
    return list(dict.fromkeys(sides[0])), list(dict.fromkeys(sides[1]))
