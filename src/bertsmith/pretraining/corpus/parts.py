"""The parts of a store that are trained on and held out."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bertsmith.data.formats.table import counted
from bertsmith.errors import InputError
from bertsmith.pretraining.corpus.corpus import all_held_out
from bertsmith.pretraining.corpus.store import Store

log = logging.getLogger(__name__)

HELD_OUT_SHARE = 0.02  # of the documents, for validation and again for the test
MOST_HELD_OUT = 5000
LEAST_HELD_OUT = 2  # some objectives need another document
LEAST_DOCUMENTS = 10  # of fewer, too much would be lost to training
ENDS_SHARE = 0.1
SENTENCES = (4, 3, 2, 1)  # that a document needs, by objective


@dataclass(frozen=True)
class Part:
    name: str
    store: Store
    begins: np.ndarray  # [documents]: the first sentence of each
    ends: np.ndarray  # [documents]: the sentence after its last

    @staticmethod
    def whole(name: str, store: Store) -> "Part":
        return Part(name, store, store.documents[:-1], store.documents[1:])

    def only(self, name: str, documents: np.ndarray) -> "Part":
        return Part(name, self.store, self.begins[documents], self.ends[documents])

    @property
    def tokens(self) -> int:
        return int((self.store.sentences[self.ends] - self.store.sentences[self.begins]).sum())

    @cached_property
    def hashes(self) -> np.ndarray:
        """[documents]: of each one's tokens, so texts that the tokenizer cannot tell apart have the same."""
        ids, offsets = self.store.ids.data, self.store.sentences
        spans = zip(offsets[self.begins], offsets[self.ends], strict=True)
        digests = (hashlib.blake2b(ids[start:end], digest_size=8).digest() for start, end in spans)
        return np.fromiter(map(int.from_bytes, digests), np.uint64, len(self.begins))


def without_copies(corpus: Part, held: Sequence[Part]) -> Part:
    """Leaves out the documents that a held-out part has too."""
    copies = np.isin(corpus.hashes, np.concatenate([part.hashes for part in held])) if held else np.zeros(1, bool)
    if copies.all():
        raise all_held_out(corpus.name)
    if not copies.any():
        return corpus
    log.info(f"{corpus.name}: not trained on, as held-out text has the same: {counted(int(copies.sum()), 'document')}")
    return corpus.only(corpus.name, ~copies)


def divided(corpus: Part, names: list[str], seed: int) -> list[Part]:
    """What is left to train on, and a held-out part for each name.

    Each gets some long documents, whatever the objectives: then all mixes are scored on the same text.
    No copy of a held-out document is in another part.
    """
    if not names:
        return [corpus]
    firsts = np.sort(np.unique(corpus.hashes, return_index=True)[1])
    distinct = corpus.only(corpus.name, firsts)
    lengths = distinct.ends - distinct.begins
    if len(lengths) < LEAST_DOCUMENTS:
        return _by_ends(distinct, names)
    least_sentences = next(each for each in SENTENCES if np.count_nonzero(lengths >= each) >= LEAST_DOCUMENTS)
    order = np.random.default_rng(seed).permutation(len(lengths))
    count = int(np.clip(HELD_OUT_SHARE * len(lengths), LEAST_HELD_OUT, MOST_HELD_OUT))
    long = np.flatnonzero(lengths[order] >= least_sentences)[: LEAST_HELD_OUT * len(names)]
    held = firsts[np.concatenate([order[long], np.delete(order, long)])[: count * len(names)]]
    others = (corpus.only(name, np.sort(held[at :: len(names)])) for at, name in enumerate(names))
    return [corpus.only(corpus.name, ~np.isin(corpus.hashes, corpus.hashes[held])), *others]


def _by_ends(corpus: Part, names: list[str]) -> list[Part]:
    lengths = corpus.ends - corpus.begins
    for least in SENTENCES:
        each = np.maximum(least, (ENDS_SHARE * lengths).astype(np.int64))
        each *= lengths >= each * len(names) + least
        if np.count_nonzero(each) >= min(LEAST_HELD_OUT, len(lengths)):
            break
    if not each.any():
        raise InputError(
            f"{corpus.name} is too small to hold any of it out: that takes {LEAST_DOCUMENTS} different documents, or "
            f"one of {len(names) + 1} sentences. Add text, see that --documents and --sentences fit it, "
            "or give --eval and --test."
        )
    log.warning(f"{corpus.name} has too few documents to hold some out whole, so their last sentences are held out.")
    cuts, cut = [corpus.ends - each * at for at in range(len(names), -1, -1)], each > 0
    others = (Part(name, corpus.store, cuts[at][cut], cuts[at + 1][cut]) for at, name in enumerate(names))
    return [Part(corpus.name, corpus.store, corpus.begins, cuts[0]), *others]
