"""Tokenizes a corpus into a store, in memory that does not grow with the corpus."""

import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike
from tokenizers import Tokenizer

from bertsmith.choices import Location
from bertsmith.data.formats.table import format_count
from bertsmith.pretraining.corpus.cache import cache_folder, read_or_build
from bertsmith.pretraining.corpus.corpus import Corpus, no_text_error
from bertsmith.pretraining.corpus.pieces import CorpusTokenizer, TokenizedSentences
from bertsmith.pretraining.corpus.store import FORMAT_VERSION, Store, StoreSizes, array_file, write_sizes
from bertsmith.report.terminal import progress

log = logging.getLogger(__name__)

MAX_UNKNOWN = 0.05  # the share of unknown tokens above which a warning is given


def write_store(folder: Path, batches: Iterable[TokenizedSentences], vocabulary: int) -> StoreSizes:
    dtypes = {name: dtype for name, (dtype, _) in StoreSizes(vocabulary, 0, 0, 0, 0).arrays().items()}
    with ExitStack() as stack:
        files = {name: stack.enter_context(array_file(folder, name).open("wb")) for name in dtypes}
        writer = _Writer(files, dtypes, vocabulary)
        for batch in batches:
            if len(batch.ids):
                writer.add(batch)
        sizes = writer.finish()
    write_sizes(folder, sizes)
    return sizes


class _Writer:
    def __init__(self, files: Mapping[str, BinaryIO], dtypes: Mapping[str, str], vocabulary: int) -> None:
        self.files, self.dtypes, self.vocabulary = files, dtypes, vocabulary
        self.written: Counter[str] = Counter()
        self.counts = np.zeros(vocabulary, np.int64)
        self.document_frequency = np.zeros(vocabulary, np.int64)
        self.last_document = -1
        # The last document may go on in the next batch, so its terms wait here, each as a key and a count.
        self.open_keys = self.open_counts = np.zeros(0, np.int64)

    def add(self, batch: TokenizedSentences) -> None:
        lengths, documents = batch.lengths[batch.lengths > 0], batch.documents[batch.lengths > 0]
        firsts = np.flatnonzero(np.diff(documents, prepend=self.last_document))
        self.last_document = documents[-1]
        self._append("documents", self.written["sentences"] + firsts)
        self._append("sentences", self.written["ids"] + np.cumsum(lengths) - lengths)
        self._append("ids", batch.ids)
        self._append("flags", batch.flags)

        new_keys = np.repeat(documents, lengths) * self.vocabulary + batch.ids
        keys, which = np.unique(np.append(self.open_keys, new_keys), return_inverse=True)
        counts = np.bincount(which, np.append(self.open_counts, np.ones_like(new_keys))).astype(np.int64)
        closed = np.searchsorted(keys, self.last_document * self.vocabulary)
        self._append_terms(keys[:closed], counts[:closed])
        self.open_keys, self.open_counts = keys[closed:], counts[closed:]

    def finish(self) -> StoreSizes:
        self._append_terms(self.open_keys, self.open_counts)
        sizes = StoreSizes(
            self.vocabulary, *(self.written[name] for name in ("documents", "sentences", "ids", "terms"))
        )
        self._append("documents", [sizes.sentences])
        self._append("sentences", [sizes.tokens])
        self._append("term_offsets", [sizes.terms])
        self._append("counts", self.counts)
        seen = self.document_frequency > 0
        self._append(
            "idf", np.log(np.divide(sizes.documents, self.document_frequency, np.ones(self.vocabulary), where=seen))
        )
        return sizes

    def _append_terms(self, keys: np.ndarray, counts: np.ndarray) -> None:
        documents, terms = np.divmod(keys, self.vocabulary)
        self._append("term_offsets", self.written["terms"] + np.flatnonzero(np.diff(documents, prepend=-1)))
        self._append("terms", terms)
        self._append("term_counts", counts)
        np.add.at(self.counts, terms, counts)
        np.add.at(self.document_frequency, terms, 1)

    def _append(self, name: str, values: ArrayLike) -> None:
        array = np.asarray(values, self.dtypes[name])
        self.files[name].write(array.tobytes())  # tofile would lose the error number of a full disk
        self.written[name] += len(array)


def open_store(corpus: Corpus, tokenizer: Tokenizer, cache: Location | None) -> Store:
    """Open a corpus's store from the cache, and build it first if it is not there."""
    reader = CorpusTokenizer(tokenizer)
    folder = cache_folder(cache, "store", FORMAT_VERSION, corpus.fingerprint, reader.identity)
    started = time.perf_counter()
    store, reused = read_or_build(folder, partial(_build, corpus, reader), Store)
    speed = corpus.size / 1e6 / (time.perf_counter() - started)
    log.info(
        f"{corpus.name}: {format_count(len(store.documents) - 1, 'document')}, "
        f"{format_count(len(store.sentences) - 1, 'sentence')}, {format_count(len(store.ids), 'token')}, "
        + (f"reused from {folder}" if reused else f"tokenized at {speed:.1f} MB/s into {folder}")
    )
    if reader.unknown is not None and (share := store.counts[reader.unknown] / len(store.ids)) > MAX_UNKNOWN:
        log.warning(
            f"{corpus.name}: {share:.0%} of the tokens are unknown to the tokenizer. "
            "Check --encoding, or choose a model or a vocabulary that suits the text."
        )
    return store


def _build(corpus: Corpus, reader: CorpusTokenizer, folder: Path) -> None:
    total = corpus.size // 1000 + 1
    with progress("Tokenizing, kB", total) as show:

        def batches() -> Iterator[TokenizedSentences]:
            characters = tokens = 0
            for batch in reader.tokenize(corpus):
                yield batch
                characters, tokens = characters + batch.characters, tokens + len(batch.ids)
                # Compressed files hold more characters than bytes, and then the count of tokens shows the progress.
                show(min(characters // 1000 + 1, total), format_count(tokens, "token"))

        if not write_store(folder, batches(), reader.vocabulary).tokens:
            raise no_text_error(corpus.name)
