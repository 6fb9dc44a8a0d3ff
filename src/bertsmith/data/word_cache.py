"""Tokenizes each distinct word once. Looking a word up takes a small part of the time that the library needs for it."""

from array import array
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from bertsmith.data.tokenizer_versions import component_settings

ID_BYTES = 4  # ids are kept as the bytes of int32, which Python joins far faster than lists or arrays
MAX_CACHE_BYTES = 16_000_000
ENTRY_BYTES = 120  # of a dict's slot and the headers of its key and value
BATCH_WORDS = 2048  # the library's encodings are many times the size of their ids

# These keep a space, and change nothing on one side of it because of what is on the other.
LOCAL_NORMALIZERS = {"BertNormalizer", "Lowercase", "StripAccents", "NFC", "NFD", "NFKC", "NFKD"}
# These split at every space and drop it. Byte-level and Metaspace ones make tokens of spaces.
SPACE_SPLITTERS = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}


class CachingTokenizer:
    """Wraps a tokenizer that no longer changes, and remembers the ids of the words that it has met.

    Threads may share one: entries are only added, and a full cache is replaced, not emptied.
    """

    def __init__(self, tokenizer: Tokenizer, sample: str) -> None:
        """`sample` is any short text that the tokenizer can encode."""
        self._tokenizer, self._sample = tokenizer, sample
        self._cache: dict[str, bytes] = {}
        self._cache_bytes = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_tokenizer"), name)  # a copy has no attributes at first

    @cached_property
    def special_ids(self) -> tuple[list[int], list[int]]:
        """The ids that go before a single text, and those that go after it."""
        probe = self._tokenizer.encode(self._sample)
        inside = [index for index, is_special in enumerate(probe.special_tokens_mask) if not is_special]
        return probe.ids[: inside[0]], probe.ids[inside[-1] + 1 :]

    @cached_property
    def splits_at_spaces(self) -> bool:
        """Whether any text's ids are those of its space-separated words, end to end, as `encode_texts` assumes."""
        tokenizer = self._tokenizer
        normalizer, pre_tokenizer = map(component_settings, (tokenizer.normalizer, tokenizer.pre_tokenizer))
        normalizers = normalizer.get("normalizers", [normalizer] if normalizer else [])
        empty, probe = tokenizer.encode_batch_fast(["", self._sample])
        return (
            pre_tokenizer.get("type") in SPACE_SPLITTERS
            and all(each["type"] in LOCAL_NORMALIZERS for each in normalizers)
            and not any(map(_may_span_words, tokenizer.get_added_tokens_decoder().values()))
            and 0 < len(empty) < len(probe)  # without special tokens, a word that the library cut would seem to fit
            and not any(probe.type_ids)
        )

    def encode_texts(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray, int]:
        """Return the texts' ids end to end, with special tokens; each text's length; and how many were truncated."""
        split = [text.split(" ") for text in texts]
        lookup = self._cache_with(set(chain.from_iterable(split))).__getitem__
        rows = [b"".join(map(lookup, words)) for words in split]
        before, after = map(pack_ids, self.special_ids)
        truncated = 0
        if truncation := self._tokenizer.truncation:
            room = truncation["max_length"] * ID_BYTES - len(before + after)
            kept = slice(room) if truncation["direction"] == "right" else slice(-room, None)
            if truncated := sum(len(row) > room for row in rows):
                rows = [row[kept] for row in rows]
        return *unpack_ids([before + row + after for row in rows]), truncated

    def encode_words(self, words: Sequence[str]) -> list[bytes]:
        """Return each word's packed ids, as it has them after a space."""
        return list(map(self._cache_with(set(words)).__getitem__, words))

    def _cache_with(self, words: set[str]) -> dict[str, bytes]:
        """Return the cache, once it holds all of `words`."""
        cache = self._cache
        missing = list(words.difference(cache))
        for first in range(0, len(missing), BATCH_WORDS):
            batch = missing[first : first + BATCH_WORDS]
            # A byte-level tokenizer knows the start of a word by the space before it. The others ignore the space.
            spaced = [word and " " + word.removeprefix(" ") for word in batch]
            encodings = self._tokenizer.encode_batch_fast(spaced, add_special_tokens=False)
            ids = [pack_ids(encoding.ids) for encoding in encodings]
            cache.update(zip(batch, ids, strict=True))
            self._cache_bytes += ENTRY_BYTES * len(batch) + sum(map(len, batch)) + sum(map(len, ids))
        if self._cache_bytes > MAX_CACHE_BYTES:
            self._cache, self._cache_bytes = {}, 0
        return cache


def pack_ids(ids: Collection[int]) -> bytes:
    return array("i", ids).tobytes()


def unpack_ids(rows: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids of all rows end to end, and each row's length."""
    return np.frombuffer(b"".join(rows), np.int32), np.fromiter(map(len, rows), np.int64, len(rows)) // ID_BYTES


def _may_span_words(token: Any) -> bool:
    """Tell whether an added token could match across a space. Normalizing can put spaces into text beyond ASCII."""
    return any(map(str.isspace, token.content)) or (token.normalized and not token.content.isascii())
