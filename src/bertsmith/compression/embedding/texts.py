"""An embedder's texts for compression: read from any kind of data, divided, and cut into excerpts like queries."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, compress, count
from pathlib import Path

import numpy as np

from bertsmith.choices import Location
from bertsmith.data.examples import stream_texts
from bertsmith.data.formats.files import disk_path
from bertsmith.data.formats.table import Request
from bertsmith.data.repeats import TrainedTexts, text_hashes
from bertsmith.data.schema.layouts import expand_layout, open_with_layout
from bertsmith.data.splits import fingerprint
from bertsmith.errors import InputError
from bertsmith.flags import as_list
from bertsmith.options import DataOptions
from bertsmith.retrieval.beir import QRELS, is_beir
from bertsmith.retrieval.cells import column_named, header_names
from bertsmith.retrieval.collection import Document, Grades, ScoredPairs, SearchData
from bertsmith.retrieval.reading import read_search_data
from bertsmith.retrieval.splits import (
    JUDGED_NEGATIVES,
    LEAST_JUDGED,
    judged_documents,
    queries_to_compare_on,
    sample_documents,
)
from bertsmith.retrieval.tables import PASSAGES, QUERIES

log = logging.getLogger(__name__)

MOST_DOCUMENTS = 50_000  # of a larger corpus, a sample is kept, and every document that is judged
MOST_TEST_DOCUMENTS = 200_000  # their vectors are held in memory
MOST_QUERIES = 1000  # in validation
SEARCHED_CHARACTERS = 1_200_000  # every candidate embeds these, so validation searches a part of a larger corpus
LEAST_DOCUMENTS = 8
LONGEST_QUERY, EXCERPT_SIZES, LONGEST_WORD = 200, np.arange(25, 160), 25  # in characters
SPLICED_SHARE = 0.3


@dataclass(frozen=True)
class SearchTexts:
    """Documents, and queries with their judgments where there are any. Both are keyed by id."""

    source: str
    documents: Mapping[str, str]
    queries: Mapping[str, str] = field(default_factory=dict)
    judgments: Mapping[str, Grades] | None = None

    @property
    def fingerprint(self) -> str:
        return fingerprint(chain(self.documents.items(), self.queries.items(), (self.judgments or {}).items()))

    def asking(self, queries: Iterable[str]) -> "SearchTexts":
        """Keep only the queries with these ids."""
        kept = {name: self.queries[name] for name in queries}
        judgments = {name: self.judgments[name] for name in kept} if self.judgments and kept else None
        return replace(self, queries=kept, judgments=judgments)

    def with_texts_of(self, other: "SearchTexts") -> "SearchTexts":
        """Add another file's texts to train on. Each text is then its own id."""
        documents, queries = (
            {text: text for side in sides for text in side.values()}
            for sides in ((self.documents, other.documents), (self.queries, other.queries))
        )
        return SearchTexts(self.source, documents, queries)

    def without_queries_of(self, others: Iterable["SearchTexts"]) -> "SearchTexts":
        """Leave out the queries that are scored, also where they stand among the documents."""
        scored = _hashes(text for each in others for text in each.queries.values())
        documents = dict(compress(self.documents.items(), ~np.isin(_hashes(self.documents.values()), scored)))
        kept = self.asking(compress(self.queries, ~np.isin(_hashes(self.queries.values()), scored)))
        return replace(kept, documents=documents)


def read_texts(path: Location, options: DataOptions, *, is_test: bool = False) -> SearchTexts:
    """Read a BEIR folder, pairs, triplets or plain texts. Only --test takes a folder's test split, and all of it."""
    if not is_test and disk_path(path).is_dir():
        path = _without_test_split(disk_path(path))
    if not (is_beir(disk_path(path)) or _has_pairs(path, options)):
        texts = (text for row in stream_texts(path, options) for text in row)
        return SearchTexts(str(path), _sample(path, ((text, text) for text in texts), set(), is_test))
    return texts_of(read_search_data(path, options, training=not is_test), is_test=is_test)


def texts_of(data: SearchData, *, is_test: bool = False) -> SearchTexts:
    if isinstance(data, ScoredPairs):  # their scores say nothing of a search
        firsts, seconds = ({text: text for text in side} for side in zip(*data.pairs, strict=True))
        queries, documents = (firsts, seconds) if data.has_queries else ({}, firsts | seconds)
        return SearchTexts(data.source, _sample(data.source, documents.items(), set(), is_test), queries)
    documents = _sample(data.source, data.corpus, judged_documents(data.judgments), is_test)
    return SearchTexts(data.source, documents, data.queries, data.judgments)


def _without_test_split(folder: Path) -> Path:
    """Choose the judgments of the train or dev split, or else the corpus alone: many folders have only a test split."""
    names = (f"{QRELS}/train.*", f"{QRELS}/dev.*", "corpus.*")
    return next((path for name in names for path in sorted(folder.glob(name))), folder)


def _has_pairs(path: Location, options: DataOptions) -> bool:
    """Tell whether --text names several columns, or else whether the header has a query and a passage."""
    if given := as_list((options := expand_layout(options)).text):
        return len(given) > 1
    if not disk_path(path).is_file():  # standard input and pipes can be read only once
        return False
    with open_with_layout(Request(path, options, header_names(QUERIES + PASSAGES), frozenset(), pair=True)) as table:
        return None not in (column_named(table, QUERIES), column_named(table, PASSAGES))


def _sample(path: Location, documents: Iterable[Document], judged: set[str], is_test: bool) -> dict[str, str]:
    """Collect the documents of a stream. Of too many, keep a uniform sample beside the judged ones."""
    read = count()
    filled = (each for each, _ in zip(documents, read, strict=False) if each[0] in judged or each[1].strip())
    kept = sample_documents(filled, judged, most := MOST_TEST_DOCUMENTS + 1 if is_test else MOST_DOCUMENTS, seed=0)
    if is_test and len(kept) > MOST_TEST_DOCUMENTS:
        raise InputError(
            f"--test {path} has more than {MOST_TEST_DOCUMENTS:,} documents. Leave it out, and use evaluate."
        )
    if (total := next(read)) > len(judged) + most:
        log.info(f"{path}: using a sample of {len(kept):,} of {total:,} texts")
    if not kept:
        raise InputError(f"{path} holds no text. Add one text a row.")
    return kept


def hold_out(data: SearchTexts, trained: TrainedTexts | None, seed: int) -> tuple[SearchTexts, SearchTexts]:
    """Divide DATA into what is trained on, and a search that judges the candidates.

    That has half of the queries, or those that the model was not tuned on. Half of the documents always train.
    """
    if len(data.documents) < LEAST_DOCUMENTS:
        raise InputError(f"{data.source} has too few different texts to hold any out. Give {LEAST_DOCUMENTS} or more.")
    rng, names = np.random.default_rng(seed), list(data.queries)
    hashes = _hashes(data.queries.values())
    chosen = queries_to_compare_on(hashes, seed, trained if data.judgments else None)
    if data.judgments and len(chosen) < LEAST_JUDGED:
        log.warning(
            f"{data.source} leaves {len(chosen)} judged queries that nothing is trained on, and a drop takes "
            f"{LEAST_JUDGED} to measure. Candidates are held to their agreement with the original instead. "
            "For nDCG@10, give --eval."
        )
        data, chosen = replace(data, judgments=None), queries_to_compare_on(hashes, seed, None)
    asked = data.asking(names[at] for at in chosen[:MOST_QUERIES])
    if not asked.queries:
        held = _shuffled(data.documents, rng)[: max(LEAST_DOCUMENTS // 2, len(data.documents) // 4)]
        asked = replace(asked, documents={name: data.documents[name] for name in held})
    validation = as_search(asked, seed)
    training = data.without_queries_of([validation])
    held_out = set(list(validation.documents)[: len(training.documents) // 2])
    documents = {name: text for name, text in training.documents.items() if name not in held_out}
    return replace(training, documents=documents), validation


def as_search(data: SearchTexts, seed: int, *, whole: bool = False) -> SearchTexts:
    """Keep the judged documents and as many others as every candidate has time for. Make queries if there are none.

    A short text serves as a query itself, and a long one gives an excerpt.
    """
    rng = np.random.default_rng(seed)
    if not whole:
        data = data.asking(_shuffled(data.queries, rng)[:MOST_QUERIES])
        judged = judged_documents(data.judgments or {}, JUDGED_NEGATIVES)
        fitting = SEARCHED_CHARACTERS * len(data.documents) // sum(len(text) + 1 for text in data.documents.values())
        others = max(0, max(10 * LEAST_DOCUMENTS, fitting) - len(judged))
        data = replace(data, documents=sample_documents(data.documents.items(), judged, others, seed))
    if data.queries:
        return data
    if len(data.documents) < 2:
        raise InputError(f"{data.source} has only one text, so nothing can be searched for. Add more.")
    documents, queries = dict(data.documents), []
    for name in _shuffled(documents, rng)[: min(MOST_QUERIES, len(documents) // 2)]:
        is_short = len(documents[name]) <= LONGEST_QUERY
        queries.append(documents.pop(name) if is_short else _excerpt(documents[name], rng.choice(EXCERPT_SIZES), rng))
    return replace(data, documents=documents, queries={text: text for text in queries})


def excerpts(texts: Sequence[str], queries: Sequence[str], characters: int, rng: np.random.Generator) -> list[str]:
    """Cut excerpts of about so many characters in all, as long as the queries are.

    Some join two pieces: of one text if it is long, and otherwise of two, since a whole text would be nothing new.
    """
    made, sizes = [], [len(text) for text in queries] if len(queries) >= LEAST_DOCUMENTS else EXCERPT_SIZES
    while characters > 0:
        text, size = texts[int(rng.integers(len(texts)))], min(LONGEST_QUERY, sizes[rng.integers(len(sizes))])
        if len(text) <= 2 * size:
            other = texts[int(rng.integers(len(texts)))]
            pieces = [(each, round(len(each) * rng.uniform(0.2, 0.8))) for each in (text, other)]
        else:
            pieces = [(text, size // 2)] * 2 if rng.random() < SPLICED_SHARE else [(text, size)]
        made.append(" ".join(_excerpt(each, min(size, most), rng) for each, most in pieces))
        characters -= len(made[-1]) + 1
    return made


def _excerpt(text: str, size: int, rng: np.random.Generator) -> str:
    """Cut at spaces, where the script has any."""
    start = max(0, min(int(rng.integers(-size // 2, len(text))), len(text) - size))
    space = text.rfind(" ", max(0, start - LONGEST_WORD), start)
    start = space + 1 if space >= 0 or start < LONGEST_WORD else start
    end = text.find(" ", start + size, start + size + LONGEST_WORD)
    end = end if end >= 0 else len(text) if len(text) < start + size + LONGEST_WORD else start + size
    return text[start:end].strip() or text.strip()[: size + 1]


def _shuffled(names: Iterable[str], rng: np.random.Generator) -> list[str]:
    listed = list(names)
    return [listed[at] for at in rng.permutation(len(listed))]


def _hashes(texts: Iterable[str]) -> np.ndarray:
    return text_hashes(list(zip(texts)))
