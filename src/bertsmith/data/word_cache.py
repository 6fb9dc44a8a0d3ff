"""Tokenizes each distinct word once. Looking a word up takes a small part of the time that the library needs for it."""

import re
import string
import sys
from array import array
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from itertools import chain, filterfalse
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from bertsmith.data.tokenizer_versions import IS_VERSION_0, component_settings

ID_BYTES = 4  # ids are kept as the bytes of int32, which Python joins far faster than lists or arrays
MAX_CACHE_BYTES = 16_000_000
ENTRY_BYTES = 120  # of a dict's slot and the headers of its key and value
CHARACTER_BYTES = 8  # at worst, with an id for each
BATCH_WORDS = 2048  # the library's encodings are many times the size of their ids

# These keep a space, and change nothing on one side of it because of what is on the other.
LOCAL_NORMALIZERS = {"BertNormalizer", "Lowercase", "StripAccents", "NFC", "NFD", "NFKC", "NFKD"}
# These split at every space and drop it. Byte-level and Metaspace ones make tokens of spaces.
SPACE_SPLITTERS = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
ASCII_PRE_TOKEN = re.compile(r"[A-Za-z0-9]+|.")  # as BertPreTokenizer splits a word of printable ASCII


class CachingTokenizer:
    """Wraps a tokenizer that no longer changes, and remembers the ids of the words that it has met.

    Threads may share one: entries are only added, and a full cache is replaced, not emptied.
    """

    def __init__(self, tokenizer: Tokenizer, sample: Callable[[], str]) -> None:
        """`sample` returns a text that the tokenizer can encode. Encoding starts threads, so it waits for first use."""
        self._tokenizer, self._sample = tokenizer, sample
        self._cache: dict[str, bytes] = {}
        self._cache_bytes = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_tokenizer"), name)  # a copy has no attributes at first

    @cached_property
    def special_ids(self) -> tuple[list[int], list[int]]:
        """The ids that go before a single text, and those that go after it."""
        probe = self._tokenizer.encode(self._sample())
        inside = [index for index, is_special in enumerate(probe.special_tokens_mask) if not is_special]
        return probe.ids[: inside[0]], probe.ids[inside[-1] + 1 :]

    @cached_property
    def splits_at_spaces(self) -> bool:
        """Whether any text's ids are those of its space-separated words, end to end, as `encode_texts` assumes."""
        tokenizer = self._tokenizer
        normalizer, pre_tokenizer = map(component_settings, (tokenizer.normalizer, tokenizer.pre_tokenizer))
        steps = normalizer.get("normalizers", [normalizer] if normalizer else [])
        empty, probe = tokenizer.encode_batch_fast(["", self._sample()])
        return (
            pre_tokenizer.get("type") in SPACE_SPLITTERS
            and all(each["type"] in LOCAL_NORMALIZERS for each in steps)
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

    def encode_pairs(self, pairs: Sequence[Sequence[str]]) -> tuple[np.ndarray, np.ndarray, np.ndarray, int] | None:
        """Return the pairs' ids and token types end to end, their lengths, and how many were truncated.

        It is None where the library must do it, as when both texts of a pair would be cut.
        """
        if not self._pair_layout:
            return None
        (before, between, after), types = self._pair_layout
        split = [[text.split(" ") for text in pair] for pair in pairs]
        lookup = self._cache_with({word for pair in split for words in pair for word in words}).__getitem__
        truncation, truncated, rows = self._tokenizer.truncation, 0, []
        sizes: list[int] = []
        room = truncation["max_length"] * ID_BYTES - len(before + between + after) if truncation else sys.maxsize
        for pair in split:
            sides = [b"".join(map(lookup, words)) for words in pair]
            if truncation and sum(map(len, sides)) > room:
                if 2 * (shorter := min(map(len, sides))) > room:
                    return None
                left, truncated = room - shorter, truncated + 1
                sides = [side[:left] if truncation["direction"] == "right" else side[-left:] for side in sides]
            parts = before + sides[0] + between, sides[1] + after
            rows.append(b"".join(parts))
            sizes += map(len, parts)
        ids, lengths = unpack_ids(rows)
        return ids, np.tile(types, len(rows)).repeat(np.array(sizes) // ID_BYTES), lengths, truncated

    @cached_property
    def _pair_layout(self) -> tuple[list[bytes], np.ndarray] | None:
        """The ids before, between and after a pair's texts, and its two token types, if it has BERT's form."""
        sample, (before, after) = self._sample(), self.special_ids
        single, probe = self._tokenizer.encode_batch_fast([sample, (sample, sample)])
        own = single.ids[len(before) : len(single) - len(after)]
        first = len(probe) - len(own) - len(after)
        between, types = probe.ids[len(before) + len(own) : first], [probe.type_ids[0], probe.type_ids[-1]]
        fits = probe.ids == [*before, *own, *between, *own, *after]
        fits &= probe.type_ids == types[:1] * first + types[1:] * (len(probe) - first)
        return (list(map(pack_ids, (before, between, after))), np.array(types, np.int8)) if fits else None

    def encode_words(self, words: Sequence[str]) -> list[bytes]:
        """Return each word's packed ids, as it has them after a space."""
        return list(map(self._cache_with(set(words)).__getitem__, words))

    def count_ids(self, words: Collection[str]) -> dict[str, int]:
        """Return each word's number of ids. Plain words, which may be a million serial numbers, bypass the cache."""
        counts = self._ascii_encoder.count_plain(words) if self._ascii_encoder else {}
        others = list(filterfalse(counts.__contains__, words))
        return counts | {
            word: len(ids) // ID_BYTES for word, ids in zip(others, self.encode_words(others), strict=True)
        }

    def _cache_with(self, words: set[str]) -> dict[str, bytes]:
        """Return the cache, once it holds all of `words`."""
        cache = self._cache
        missing = words.difference(cache)
        if not missing:
            return cache
        if self._ascii_encoder:
            self._ascii_encoder.add_words(missing, cache)
        remaining = list(missing.difference(cache))
        for first in range(0, len(remaining), BATCH_WORDS):
            batch = remaining[first : first + BATCH_WORDS]
            # A byte-level tokenizer knows the start of a word by the space before it. The others ignore the space.
            spaced = [word and " " + word.removeprefix(" ") for word in batch]
            encodings = self._tokenizer.encode_batch_fast(spaced, add_special_tokens=False)
            cache.update(zip(batch, [pack_ids(encoding.ids) for encoding in encodings], strict=True))
        self._cache_bytes += ENTRY_BYTES * len(missing) + CHARACTER_BYTES * sum(map(len, missing))
        if self._cache_bytes > MAX_CACHE_BYTES:
            self._cache, self._cache_bytes = {}, 0
        return cache

    @cached_property
    def _ascii_encoder(self) -> "_AsciiWordPiece | None":
        tokenizer = self._tokenizer
        is_bert = (
            IS_VERSION_0  # 1.x is fast by itself, and its models cannot be called
            and isinstance(tokenizer.model, models.WordPiece)
            and isinstance(tokenizer.normalizer, normalizers.BertNormalizer)
            and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        )
        return _AsciiWordPiece(tokenizer) if is_bert and self.splits_at_spaces else None


class _AsciiWordPiece:
    """Encodes words of printable ASCII with a BERT tokenizer's model alone.

    Normalizing them is only lowering their case. The library also tracks offsets, which takes most of its time.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._model = tokenizer.model
        self._normalize = str.lower if tokenizer.normalizer.lowercase else str
        # A word with the first character of an added token may hold that token, and is left to the library.
        added = {token.content[:1].lower() for token in tokenizer.get_added_tokens_decoder().values()}
        characters = string.ascii_letters + string.digits + string.punctuation
        self._characters = frozenset(each for each in characters if each.lower() not in added)

    def count_plain(self, words: Collection[str]) -> dict[str, int]:
        """Return the number of ids of each word that has only letters and digits."""
        plain = list(filter(self._characters.issuperset, filter(str.isalnum, words)))
        return dict(zip(plain, map(len, map(self._model.tokenize, map(self._normalize, plain))), strict=True))

    def add_words(self, words: Collection[str], cache: dict[str, bytes]) -> None:
        """Add those of the words that it can encode to the cache."""
        token_to_id, tokenize, longest = (
            self._model.token_to_id,
            self._model.tokenize,
            self._model.max_input_chars_per_word,
        )

        def encode(piece: str) -> bytes:
            if len(piece) <= longest and (whole := token_to_id(piece)) is not None:
                return whole.to_bytes(ID_BYTES, sys.byteorder)
            return pack_ids([token.id for token in tokenize(piece)])

        for word in filter(self._characters.issuperset, words):
            text = self._normalize(word)
            cache[word] = encode(text) if text.isalnum() else b"".join(map(encode, ASCII_PRE_TOKEN.findall(text)))


def pack_ids(ids: Collection[int]) -> bytes:
    return array("i", ids).tobytes()


def unpack_ids(rows: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids of all rows end to end, and each row's length."""
    return np.frombuffer(b"".join(rows), np.int32), np.fromiter(map(len, rows), np.int64, len(rows)) // ID_BYTES


def _may_span_words(token: Any) -> bool:
    """Tell whether an added token could match across a space. Normalizing can put spaces into text beyond ASCII."""
    return " " in token.content or not token.content.isprintable() or (token.normalized and not token.content.isascii())
