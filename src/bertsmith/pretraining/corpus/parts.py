"""Splits a tokenized corpus into training, validation and test documents."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from bertsmith.data.formats.table import format_count
from bertsmith.errors import InputError
from bertsmith.pretraining.corpus.corpus import all_held_out_error
from bertsmith.pretraining.corpus.store import Store

log = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.02  # of the documents, for validation and again for the test
MAX_HELD_OUT = 5000
MIN_HELD_OUT = 2  # some objectives need another document
MIN_DOCUMENTS = 10  # of fewer, too much would be lost to training
ENDING_SHARE = 0.1
NEEDED_SENTENCES = (4, 3, 2, 1)  # that a document needs, by objective


@dataclass(frozen=True)
class CorpusSplit:
    """A split of a store: a range of sentences from each of its documents."""

    name: str
    store: Store
    begins: np.ndarray  # [documents]: the first sentence of each
    ends: np.ndarray  # [documents]: the sentence after its last

    @classmethod
    def whole(cls, name: str, store: Store) -> Self:
        return cls(name, store, store.documents[:-1], store.documents[1:])

    def only(self, name: str, documents: np.ndarray) -> Self:
        return replace(self, name=name, begins=self.begins[documents], ends=self.ends[documents])

    @property
    def tokens(self) -> int:
        return int((self.store.sentences[self.ends] - self.store.sentences[self.begins]).sum())

    @cached_property
    def hashes(self) -> np.ndarray:
        """A hash of each document's tokens, so texts that the tokenizer cannot tell apart count as duplicates."""
        ids, offsets = self.store.ids.data, self.store.sentences
        spans = zip(offsets[self.begins], offsets[self.ends], strict=True)
        digests = (hashlib.blake2b(ids[start:end], digest_size=8).digest() for start, end in spans)
        return np.fromiter(map(int.from_bytes, digests), np.uint64, len(self.begins))


def drop_duplicates(corpus: CorpusSplit, held: Sequence[CorpusSplit]) -> CorpusSplit:
    """Drop the documents that a held-out split has too."""
    duplicates = np.isin(corpus.hashes, np.concatenate([part.hashes for part in held])) if held else np.zeros(1, bool)
    if duplicates.all():
        raise all_held_out_error(corpus.name)
    if not duplicates.any():
        return corpus
    log.info(
        f"{corpus.name}: not trained on, as held-out text has the same: "
        f"{format_count(int(duplicates.sum()), 'document')}"
    )
    return corpus.only(corpus.name, ~duplicates)


def split_corpus(corpus: CorpusSplit, names: list[str], seed: int) -> list[CorpusSplit]:
    """Return the training split, and then a held-out split for each name.

    Each gets some long documents, whatever the objectives: then all mixes are scored on the same text.
    No duplicate of a held-out document is in another split.
    """
    if not names:
        return [corpus]
    firsts = np.sort(np.unique(corpus.hashes, return_index=True)[1])
    distinct = corpus.only(corpus.name, firsts)
    lengths = distinct.ends - distinct.begins
    if len(lengths) < MIN_DOCUMENTS:
        return _hold_out_endings(distinct, names)
    least_sentences = next(each for each in NEEDED_SENTENCES if np.count_nonzero(lengths >= each) >= MIN_DOCUMENTS)
    order = np.random.default_rng(seed).permutation(len(lengths))
    count = int(np.clip(HELD_OUT_SHARE * len(lengths), MIN_HELD_OUT, MAX_HELD_OUT))
    long = np.flatnonzero(lengths[order] >= least_sentences)[: MIN_HELD_OUT * len(names)]
    held = firsts[np.concatenate([order[long], np.delete(order, long)])[: count * len(names)]]
    others = (corpus.only(name, np.sort(held[at :: len(names)])) for at, name in enumerate(names))
    return [corpus.only(corpus.name, ~np.isin(corpus.hashes, corpus.hashes[held])), *others]


def _hold_out_endings(corpus: CorpusSplit, names: list[str]) -> list[CorpusSplit]:
    """Hold out the last sentences of each document, for a corpus with too few documents."""
    lengths = corpus.ends - corpus.begins
    for least in NEEDED_SENTENCES:
        held = np.maximum(least, (ENDING_SHARE * lengths).astype(np.int64))
        held *= lengths >= held * len(names) + least
        if np.count_nonzero(held) >= min(MIN_HELD_OUT, len(lengths)):
            break
    if not held.any():
        raise InputError(
            f"{corpus.name} is too small to hold any of it out: that takes {MIN_DOCUMENTS} different documents, or "
            f"one of {len(names) + 1} sentences. Add text, see that --documents and --sentences fit it, "
            "or give --eval and --test."
        )
    log.warning(f"{corpus.name} has too few documents to hold some out whole, so their last sentences are held out.")
    cuts, cut = [corpus.ends - held * at for at in range(len(names), -1, -1)], held > 0
    others = (CorpusSplit(name, corpus.store, cuts[at][cut], cuts[at + 1][cut]) for at, name in enumerate(names))
    return [CorpusSplit(corpus.name, corpus.store, corpus.begins, cuts[0]), *others]
