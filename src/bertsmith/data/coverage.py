"""Measure how well a tokenizer covers a text: its share of unknown tokens, its fertility, and the rows' lengths."""

import logging
import random
import re
import string
from collections import Counter
from collections.abc import Sequence
from itertools import chain, pairwise, repeat
from typing import cast

import numpy as np
from tokenizers import Tokenizer

from bertsmith.choices import MULTILINGUAL_MODEL
from bertsmith.data.tokenizer_versions import IS_VERSION_0, is_word_list
from bertsmith.data.tokens import locate_unknown_words
from bertsmith.data.word_cache import CachingTokenizer
from bertsmith.errors import InputError

log = logging.getLogger(__name__)

SAMPLE_ROWS = 1000
SAMPLE_CHARACTERS = 400  # of each text
MAX_ADDED_TOKENS = 6  # four special ones in a pair, and a space before each text
CHUNK_CHARACTERS = 100_000
MAX_COUNTED_WORDS = 50_000  # the common words come early, and a larger dict is slower
BYTE_LEVEL_MODEL = "answerdotai/ModernBERT-base"  # its tokenizer has no unknown text
# Shares of unknown characters. English tweets have 0.1%, Japanese about 17% and Chinese 61%.
NOTABLE_UNKNOWN, MAX_UNKNOWN = 0.1, 0.25
MAX_UNKNOWN_IN_WORD_LIST = 0.9  # a list of whole words lacks many by design
# Links, handles and codes fall into many pieces in any language.
PLAIN_WORD = re.compile(rf"[^\d{re.escape(string.punctuation)}]+")


def sample_words(texts: Sequence[Sequence[str]]) -> list[str]:
    """Draw words from all over a file. They are always the same, so that a resumed run decides as the first did."""
    rows = random.Random(0).sample(texts, min(len(texts), SAMPLE_ROWS))
    return [word for row in rows for text in row for word in text[:SAMPLE_CHARACTERS].split()]


def unknown_share(tokenizer: Tokenizer, words: Sequence[str]) -> float:
    """Return the share of characters that become the unknown token. One such token may be a whole Thai sentence."""
    unknown = tokenizer.token_to_id(getattr(tokenizer.model, "unk_token", None) or "<unk>")  # Unigram names none
    if unknown is None:
        return 0.0
    lost, total, counts = 0, 0, Counter(words)
    if not IS_VERSION_0:  # which has no offsets, so a word's tokens share its characters evenly
        rows = tokenizer.encode_batch_fast(list(counts), add_special_tokens=False)
        sizes, shares = (
            [len(word) * count for word, count in counts.items()],
            [row.ids.count(unknown) / max(len(row), 1) for row in rows],
        )
        return float(np.dot(sizes, shares)) / max(sum(sizes), 1)
    for encoding, count in zip(
        tokenizer.encode_batch(list(counts), add_special_tokens=False), counts.values(), strict=True
    ):
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            total += count * (end - start)
            lost += count * (end - start) * (token == unknown)
    return lost / max(total, 1)


def check_readable(name: str, tokenizer: Tokenizer, source: str, words: Sequence[str], flag: str = "--model ") -> None:
    """Refuse a model that would see unknown tokens in place of the text."""
    unknown, word_list = unknown_share(tokenizer, words), is_word_list(tokenizer)
    better = BYTE_LEVEL_MODEL if name == MULTILINGUAL_MODEL else MULTILINGUAL_MODEL
    message = (
        f"{name} cannot read {unknown:.0%} of the characters in {source}: they become its unknown token. "
        f"Give a model that can, such as {flag}{better}."
    )
    if unknown >= (MAX_UNKNOWN_IN_WORD_LIST if word_list else MAX_UNKNOWN):
        raise InputError(message)
    if unknown >= NOTABLE_UNKNOWN and not word_list:
        log.warning(message)


def fertility(tokenizer: Tokenizer, words: Sequence[str]) -> float:
    """Return the mean number of tokens in a word."""
    plain = Counter(bare for word in words if PLAIN_WORD.fullmatch(bare := word.rstrip(string.punctuation)))
    encodings = tokenizer.encode_batch_fast(list(plain), add_special_tokens=False)
    return sum(len(each) * count for each, count in zip(encodings, plain.values(), strict=True)) / max(plain.total(), 1)


def count_tokens(tokenizer: CachingTokenizer, texts: Sequence[tuple[str, ...]]) -> np.ndarray:
    """Return each row's length in tokens as the sum over its words, for a tokenizer that `splits_at_spaces`."""
    width = len(texts[0])
    sides = list(chain.from_iterable(texts))
    characters = np.fromiter(map(len, sides), np.int64, len(sides)).reshape(-1, width).sum(1).cumsum()
    starts = np.flatnonzero(np.diff(characters // CHUNK_CHARACTERS, prepend=-1)).tolist()
    counted: dict[str, int] = {}
    lengths = []
    for start, end in pairwise([*starts, len(texts)]):
        chunk = sides[start * width : end * width]
        words = " ".join(chunk).split(" ")
        counts = np.fromiter(map(counted.get, words, repeat(-1)), np.int64, len(words))
        new = np.flatnonzero(counts < 0)
        new_words = list(map(words.__getitem__, new.tolist()))
        with locate_unknown_words(cast(Tokenizer, tokenizer), texts[start:end], start):
            found = tokenizer.count_ids(set(new_words))
        counts[new] = list(map(found.__getitem__, new_words))
        if len(counted) < MAX_COUNTED_WORDS:
            counted |= found
        sizes = np.fromiter(map(str.count, chunk, repeat(" ")), np.int64, len(chunk)) + 1
        lengths.append(np.add.reduceat(counts, (sizes.cumsum() - sizes)[::width]))
    return np.concatenate(lengths) + int(tokenizer.num_special_tokens_to_add(width == 2))


def most_tokens(texts: Sequence[tuple[str, ...]]) -> np.ndarray:
    """Return a bound on each row's length in tokens: one for each byte, and those that a tokenizer adds."""
    return np.fromiter(map(len, map(str.encode, map(" ".join, texts))), np.int64, len(texts)) + MAX_ADDED_TOKENS
