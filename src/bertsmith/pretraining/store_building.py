"""From a corpus and a tokenizer to their store, which is built if it is not in the cache."""

import logging
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tokenizers import Tokenizer

from bertsmith.data.places import counted
from bertsmith.options import Location
from bertsmith.pretraining.cache import cache_folder, made_once
from bertsmith.pretraining.corpus import Corpus, no_text
from bertsmith.pretraining.pieces import CorpusTokenizer, Pieces
from bertsmith.pretraining.store import FORMAT_VERSION, Store
from bertsmith.pretraining.store_writer import write_store
from bertsmith.report.terminal import progress

log = logging.getLogger(__name__)

MOST_UNKNOWN = 0.05


def open_store(corpus: Corpus, tokenizer: Tokenizer, cache: Location | None) -> Store:
    reader = CorpusTokenizer(tokenizer)
    folder = cache_folder(cache, "store", FORMAT_VERSION, corpus.fingerprint, reader.identity)
    started = time.perf_counter()
    store, reused = made_once(folder, partial(_build, corpus, reader), Store)
    speed = corpus.size / 1e6 / (time.perf_counter() - started)
    log.info(
        f"{corpus.name}: {counted(len(store.documents) - 1, 'document')}, "
        f"{counted(len(store.sentences) - 1, 'sentence')}, {counted(len(store.ids), 'token')}, "
        + (f"reused from {folder}" if reused else f"tokenized at {speed:.1f} MB/s into {folder}")
    )
    if reader.unknown is not None and (share := store.counts[reader.unknown] / len(store.ids)) > MOST_UNKNOWN:
        log.warning(
            f"{corpus.name}: {share:.0%} of the tokens are unknown to the tokenizer. "
            "Check --encoding, or choose a model or a vocabulary that suits the text."
        )
    return store


def _build(corpus: Corpus, reader: CorpusTokenizer, folder: Path) -> None:
    total = corpus.size // 1000 + 1
    with progress("Tokenizing, kB", total) as show:

        def batches() -> Iterator[Pieces]:
            characters = tokens = 0
            for batch in reader.pieces(corpus):
                yield batch
                characters, tokens = characters + batch.characters, tokens + len(batch.ids)
                # Packed files hold more characters than bytes, and then the count of tokens shows the progress.
                show(min(characters // 1000 + 1, total), counted(tokens, "token"))

        if not write_store(folder, batches(), reader.vocabulary).tokens:
            raise no_text(corpus.name)
