"""An embedder's training examples: which texts a step reads, and how their vectors make its loss."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import numpy as np
import torch
from scipy.sparse import csr_array
from tokenizers import Tokenizer
from torch import Tensor

from bertsmith.data.formats.header import quote_names
from bertsmith.data.repeats import text_hashes
from bertsmith.data.splits import group_copies
from bertsmith.data.tokens import Tokens, locate_rows, report_cut, with_word_cache
from bertsmith.errors import InputError
from bertsmith.finetuning.embedder.losses import cosent, info_nce
from bertsmith.kernels.runtime import send
from bertsmith.model.io.folder import Model
from bertsmith.retrieval.collection import Collection, ScoredPairs, SearchData
from bertsmith.retrieval.mining import POOL, mine_negatives
from bertsmith.retrieval.search import Embed
from bertsmith.retrieval.splits import sample_corpus, texts_by_side
from bertsmith.tasks.base import Dataset
from bertsmith.tasks.embedding.task import Embedding

log = logging.getLogger(__name__)

DEFAULT_NEGATIVES = 1
CANDIDATES = 10  # mined for a query, for each negative that a step draws from them


class SearchTokenizer:
    """Tokenizes queries and documents, each with the model's prompt for them."""

    def __init__(self, model: Model) -> None:
        assert model.manifest.embedding
        self._settings, self._tokenizer = model.manifest.embedding, cast(Tokenizer, with_word_cache(model.tokenizer))
        self._limit = model.manifest.max_length

    def __call__(self, texts: Sequence[str], query: bool) -> Dataset:
        task = Embedding.of(self._settings, self._settings.search_prompt(query=query))
        with locate_rows(lambda row: f"The text {quote_names([texts[row]])}"):
            return task.unlabelled(self._tokenizer, [(text,) for text in texts])

    def both(self, queries: Sequence[str], documents: Sequence[str], source: str) -> Tokens:
        """Return the queries' rows and then the documents', and warn of those that are cut."""
        parts = [self(texts, query) for texts, query in ((queries, True), (documents, False)) if texts]
        report_cut(source, sum(each.truncated for each in parts), len(queries) + len(documents), self._limit)
        return parts[0].tokens.followed_by(parts[1].tokens) if len(parts) == 2 else parts[0].tokens


@dataclass(frozen=True)
class Batch:
    texts: np.ndarray  # rows of the examples' tokens, each only once
    loss: Callable[[Tensor], Tensor]  # of their vectors [texts, dimensions]


class Examples(ABC):
    """Pairs of texts. Every text is one row of `tokens`, however many pairs it is in."""

    pairs: np.ndarray  # [examples, 2]: rows of `tokens`
    mined = torch.empty(0, 0, dtype=torch.int64)  # what `mine` fills, for checkpoints to keep

    def __init__(self, data: SearchData, tokenizer: SearchTokenizer) -> None:
        queries, documents = texts_by_side(data)
        self.tokens, self._texts = tokenizer.both(queries, documents, data.source), queries + documents
        self._query_rows = {text: row for row, text in enumerate(queries)}
        self._document_rows = {text: row for row, text in enumerate(documents, len(queries))}

    @staticmethod
    def of(data: SearchData, tokenizer: SearchTokenizer, negatives: int | None, seed: int) -> "Examples":
        if isinstance(data, Collection):
            return Matches(data, tokenizer, DEFAULT_NEGATIVES if negatives is None else negatives, seed)
        if negatives:
            raise InputError(f"{data.source} has scored pairs, which take no negatives. Leave out --negatives.")
        return Scored(data, tokenizer)

    def mine(self, embed: Embed, *, cosine: bool) -> None:  # noqa: B027
        """Find hard negatives with the start model, if these examples need any."""

    @abstractmethod
    def check_batch_size(self, size: int) -> None:
        """Refuse batches in which an example would have nothing to be compared with."""

    @abstractmethod
    def batch(self, examples: np.ndarray, rng: np.random.Generator, device: torch.device) -> Batch: ...


class Scored(Examples):
    def __init__(self, data: ScoredPairs, tokenizer: SearchTokenizer) -> None:
        super().__init__(data, tokenizer)
        firsts = self._query_rows if data.has_queries else self._document_rows
        self.pairs = np.array([(firsts[first], self._document_rows[second]) for first, second in data.pairs])
        self._scores, self._source = data.scores, data.source

    def check_batch_size(self, size: int) -> None:
        if not np.ptp(self._scores):
            raise InputError(f"{self._source}: all pairs that are left to train on have the same score. Add others.")
        if size < 2:
            raise InputError("--batch-size 1 leaves a pair no other to be compared with. Give 2 or more, such as 32.")

    def batch(self, examples: np.ndarray, rng: np.random.Generator, device: torch.device) -> Batch:
        texts, places = np.unique(self.pairs[examples].T.ravel(), return_inverse=True)
        scores = self._scores[examples]
        firsts, seconds, lower = (send(each, device) for each in (*places.reshape(2, -1), scores[:, None] < scores))
        return Batch(texts, lambda each: cosent(each.index_select(0, firsts), each.index_select(0, seconds), lower))


class Matches(Examples):
    """Queries with their positives. Each is told from all other documents of its batch, hard negatives among them."""

    def __init__(self, data: Collection, tokenizer: SearchTokenizer, negatives: int, seed: int) -> None:
        self._unjudged = [query for query in data.queries if negatives and not data.negatives(query)]
        self._data = data = sample_corpus(data, POOL if self._unjudged else 0, seed)
        super().__init__(data, tokenizer)
        self._negatives, self._seed = negatives, seed
        self._rows = {name: self._document_rows[text] for name, text in data.corpus}
        self._given: dict[int, list[int]] = {}
        pairs = []
        for query, text in data.queries.items():
            pairs += [(self._query_rows[text], self._rows[name]) for name in data.positives(query)]
            self._given.setdefault(self._query_rows[text], []).extend(
                map(self._rows.__getitem__, data.negatives(query))
            )
        self.pairs = np.array(list(dict.fromkeys(pairs)))
        self.mined = torch.full((len(self._query_rows), CANDIDATES * negatives * bool(self._unjudged)), -1)

        # Texts that differ only in case or spacing, or past the cut, are one text here.
        hashes = text_hashes([(text,) for text in self._texts])
        copies = group_copies(hashes, self.tokens, np.arange(len(hashes)))
        self._groups = np.unique(copies, return_inverse=True)[1]
        (queries, positives), every = self._groups[self.pairs].T, np.arange(self._groups.max() + 1)
        edges = np.concatenate([queries, positives, every]), np.concatenate([positives, queries, every])
        self._related = csr_array((np.ones(len(edges[0]), bool), edges))  # in both directions, and each to itself

    def check_batch_size(self, size: int) -> None:
        documents = np.unique(
            self._groups[len(self._query_rows) :] if self._negatives else self._groups[self.pairs[:, 1]]
        )
        if (self._related[np.unique(self._groups[self.pairs[:, 0]])][:, documents].sum(1) == len(documents)).all():
            raise InputError(
                f"{self._data.source}: every passage matches every query, so none is a negative. Add others."
            )
        if size < 2 and not self._negatives:
            raise InputError(
                "--batch-size 1 with --negatives 0 leaves a query no negative. Give a larger batch, such as 32; "
                "--accumulate saves memory without shrinking it."
            )

    def mine(self, embed: Embed, *, cosine: bool) -> None:
        if not self._unjudged:
            return
        log.info(
            f"Mining negatives for {len(self._unjudged):,} queries in {min(POOL, self._data.corpus.size):,} documents"
        )
        found = mine_negatives(embed, self._data, self._unjudged, self.mined.shape[1], self._seed, cosine=cosine)
        rows = np.full(self.mined.shape, -1)
        for query, names in found.items():
            rows[self._query_rows[self._data.queries[query]], : len(names)] = [self._rows[name] for name in names]
        self.mined.copy_(torch.from_numpy(rows))

    @cached_property
    def _mined_rows(self) -> np.ndarray:
        """Read at the first step, when mining or a checkpoint has filled them in."""
        return self.mined.cpu().numpy()

    def batch(self, examples: np.ndarray, rng: np.random.Generator, device: torch.device) -> Batch:
        queries, positives = self.pairs[examples].T
        drawn = [self._draw_negatives(query, rng) for query in queries.tolist()]
        documents = np.concatenate([positives, *drawn])
        distinct, query_places = np.unique(queries, return_inverse=True)
        _, firsts, columns = np.unique(self._groups[documents], return_index=True, return_inverse=True)
        documents, targets = documents[firsts], columns[: len(queries)]
        excluded = self._related[self._groups[queries]][:, self._groups[documents]].toarray()
        excluded[np.arange(len(queries)), targets] = False
        places, wanted, mask = (send(each, device) for each in (query_places, targets, excluded))

        def loss(vectors: Tensor) -> Tensor:
            return info_nce(vectors.index_select(0, places), vectors[len(distinct) :], wanted, mask)

        return Batch(np.concatenate([distinct, documents]), loss)

    def _draw_negatives(self, query: int, rng: np.random.Generator) -> np.ndarray:
        mined = self._mined_rows[query]
        return rng.permutation(self._given[query] or mined[mined >= 0])[: self._negatives]
