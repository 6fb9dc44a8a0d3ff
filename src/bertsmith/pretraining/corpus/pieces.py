"""Tokenizes documents into batches of sentences, and flags capitals and word starts for the objectives."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from tokenizers import Encoding, Tokenizer

from bertsmith.data.tokens import CHUNK_CHARACTERS, CHUNK_ROWS, describe_unknown_word, locate_rows, locate_unknown_words
from bertsmith.errors import InputError
from bertsmith.pretraining.corpus.corpus import Corpus
from bertsmith.pretraining.corpus.documents import Document
from bertsmith.pretraining.corpus.store import CAPITAL, WORD_START


@dataclass(frozen=True)
class TokenizedSentences:
    """Consecutive sentences, some of which may have no token."""

    ids: np.ndarray  # [tokens]
    flags: np.ndarray  # [tokens]
    lengths: np.ndarray  # [sentences]
    documents: np.ndarray  # [sentences]; the number of each one's document in the corpus
    characters: int


class _Sentence(NamedTuple):
    text: str
    document_number: int
    document: Document
    line: int

    @property
    def where(self) -> str:
        return self.document.where(self.line)


class CorpusTokenizer:
    """A copy of a tokenizer that keeps every token of a text, and adds none."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        settings = json.loads(tokenizer.to_str()) | {"truncation": None, "padding": None, "post_processor": None}
        self.identity = json.dumps(settings, sort_keys=True)
        self._tokenizer = Tokenizer.from_str(json.dumps(settings))
        self._tokenizer.encode_special_tokens = True
        self.vocabulary: int = max(tokenizer.get_vocab().values()) + 1
        model = settings["model"]
        self.unknown: int | None = model.get("unk_id", tokenizer.token_to_id(model.get("unk_token") or ""))
        self._special = {each["id"]: each["content"] for each in settings["added_tokens"] if each["special"]}
        # To these, a word that follows a space is another token than one that starts a text.
        self._joiner = " " if '"ByteLevel"' in json.dumps(settings["pre_tokenizer"]) else ""

    def tokenize(self, corpus: Corpus) -> Iterator[TokenizedSentences]:
        """Stream a corpus as batches of tokenized sentences."""
        batch, characters = [], 0
        for number, document in enumerate(corpus.documents()):
            joiner = ""
            for line, text in document.sentences:
                batch.append(_Sentence(joiner + text, number, document, line))
                joiner = self._joiner
                characters += len(text)
                if len(batch) == CHUNK_ROWS or characters >= CHUNK_CHARACTERS:
                    yield self._encode(batch)
                    batch, characters = [], 0
        if batch:
            yield self._encode(batch)

    def _encode(self, batch: Sequence[_Sentence]) -> TokenizedSentences:
        texts = [sentence.text for sentence in batch]
        with locate_rows(lambda row: batch[row].where), locate_unknown_words(self._tokenizer, list(zip(texts)), 0):
            rows = self._tokenizer.encode_batch(texts, add_special_tokens=False)
        lengths = np.fromiter(map(len, rows), np.int64)
        ids = np.fromiter(chain.from_iterable(row.ids for row in rows), np.int64)
        sentence_of = np.repeat(np.arange(len(rows)), lengths)
        # Word-level and unigram models hold the special tokens among their own, and so still find them in a text.
        if len(special := np.flatnonzero(np.isin(ids, list(self._special)))):
            if self.unknown is None:
                problem = describe_unknown_word(self._tokenizer, self._special[ids[special[0]]])
                raise InputError(f"{batch[sentence_of[special[0]]].where}: {problem}")
            ids[special] = self.unknown
        flags = CAPITAL * _capitals(texts, rows, sentence_of) | WORD_START * _word_starts(rows, sentence_of)
        numbers = np.array([sentence.document_number for sentence in batch])
        return TokenizedSentences(ids, flags, lengths, numbers, sum(map(len, texts)))


def _capitals(texts: Sequence[str], rows: Sequence[Encoding], sentence_of: np.ndarray) -> np.ndarray:
    """Flag the tokens whose source text has a capital letter."""
    upper = np.strings.isupper(np.frombuffer("".join(texts).encode("utf-32-le"), "<U1"))
    if not upper.any():  # as in codes; fetching the offsets is the slow part
        return np.zeros(len(sentence_of), bool)
    sizes = np.fromiter(map(len, texts), np.int64)
    offsets = np.fromiter(chain.from_iterable(chain.from_iterable(row.offsets for row in rows)), np.int64)
    spans = offsets.reshape(-1, 2) + (np.cumsum(sizes) - sizes)[sentence_of, None]
    before = np.append(0, np.cumsum(upper))
    return before[spans[:, 1]] > before[spans[:, 0]]


def _word_starts(rows: Sequence[Encoding], sentence_of: np.ndarray) -> np.ndarray:
    words = np.fromiter(chain.from_iterable(row.word_ids for row in rows), np.int64)
    return (np.diff(words, prepend=-1) != 0) | (np.diff(sentence_of, prepend=-1) != 0)
