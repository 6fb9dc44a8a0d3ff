"""Splits texts of words into rows of tokens that fit the model, and marks the first token of each word."""

import sys
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise

import numpy as np
from tokenizers import Tokenizer

from bertsmith.data.tokens import Tokens, locate_unknown_words, ranges, with_word_cache
from bertsmith.data.word_cache import CachingTokenizer, pack_ids, unpack_ids
from bertsmith.errors import InputError

CHUNK_SENTENCES = 16_384  # bounds the index arrays, which are many times the size of the ids


def tokenize_words(
    tokenizer: Tokenizer,
    texts: Sequence[Sequence[str]],
    breaks: Sequence[Iterable[int]] = (),
    window: int = sys.maxsize,
) -> tuple[Tokens, np.ndarray]:
    """Return windows that cover the texts, with each word's first token marked once, and each window's text.

    A text's `breaks` index the words that start a sentence, and no window holds parts of two sentences. One of more
    than `window` words is likely several short ones run together, and gets windows of as many tokens.
    """
    breaks = breaks or [()] * len(texts)
    chunks = (
        _tokenize(tokenizer, texts[first : first + CHUNK_SENTENCES], first, breaks, window)
        for first in range(0, max(len(texts), 1), CHUNK_SENTENCES)
    )
    ids, lengths, word_starts, example_ids = map(np.concatenate, zip(*chunks, strict=True))
    return Tokens(ids, np.zeros(len(ids), np.int8), lengths, word_starts), example_ids


def _tokenize(
    tokenizer: Tokenizer, texts: Sequence[Sequence[str]], first: int, breaks: Sequence[Iterable[int]], window: int
) -> tuple[np.ndarray, ...]:
    caching = with_word_cache(tokenizer)
    before, after = caching.special_ids
    special = len(before) + len(after)
    room = (tokenizer.truncation["max_length"] if tokenizer.truncation else sys.maxsize) - special
    with locate_unknown_words(tokenizer, texts, first):
        ids, sizes = _encode_words(caching, list(chain.from_iterable(texts)), room)
    offsets = np.concatenate([[0], np.cumsum(sizes)])  # [words + 1], into ids
    bounds = np.cumsum([0, *map(len, texts)]).tolist()
    places = offsets.tolist()
    windows = []
    for example, (start, end) in enumerate(pairwise(bounds), first):
        if not breaks[example] and end - start <= window and places[end] - places[start] <= room:  # most texts
            windows.append((example, start, end, end - start))
            continue
        for sentence in pairwise([start, *(start + at for at in sorted(breaks[example])), end]):
            size = min(room, _window_tokens(window, places, *sentence))
            windows += [(example, *each) for each in _split_into_windows(places, *sentence, size)]
    example_ids, starts, ends, word_counts = np.array(windows, np.int64).reshape(-1, 4).T  # [rows] each

    inner = offsets[ends] - offsets[starts]
    lengths = inner + special
    row_starts = np.cumsum(lengths) - lengths
    shifts = row_starts + len(before) - offsets[starts]  # [rows], from a place in ids to the place in the result
    taken = ranges(offsets[starts], inner)
    result, word_starts = np.empty(lengths.sum(), np.int32), np.zeros(lengths.sum(), bool)
    result[taken + np.repeat(shifts, inner)] = ids[taken]
    result[row_starts[:, None] + np.arange(len(before))] = before
    result[(row_starts + lengths)[:, None] + np.arange(-len(after), 0)] = after
    word_starts[offsets[:-1] + np.repeat(shifts, word_counts)] = True
    return result, lengths, word_starts, example_ids


def _window_tokens(window: int, offsets: list[int], start: int, stop: int) -> int:
    """Return the most tokens in a window of the words from `start` to `stop`. The longest word always fits."""
    if stop - start <= window:
        return sys.maxsize
    return max(window, *(offsets[word + 1] - offsets[word] for word in range(start, stop)))


def _split_into_windows(offsets: list[int], start: int, stop: int, room: int) -> Iterator[tuple[int, int, int]]:
    """Cover the words from `start` to `stop`. Yield each window's first word, its end, and how many words it tags."""
    answered = start
    while offsets[stop] - offsets[start] > room:
        end = bisect_right(offsets, offsets[start] + room, start, stop) - 1
        # The next window goes back a quarter, or less if it would then have no room for a new word.
        following = bisect_left(offsets, max(offsets[end] - room // 4, offsets[end + 1] - room), start, end)
        # A shared word has more context in this window if its middle is not past the middle of the overlap.
        middle = offsets[following] + offsets[end]
        cut = following + sum(offsets[word] + offsets[word + 1] <= middle for word in range(following, end))
        if cut > answered:
            yield start, end, cut - answered
        start, answered = following, cut
    yield start, stop, stop - answered


def _encode_words(tokenizer: CachingTokenizer, words: list[str], limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids of all words end to end, and how many each word has: from 1 to `limit`."""
    if not "".join(words).isascii():  # vocabularies have accented letters in their composed form
        words = [unicodedata.normalize("NFC", word) for word in words]
    packed = tokenizer.encode_words(words)
    if not all(packed):
        unknown = pack_ids([_unknown_id(tokenizer)])
        packed = [each or unknown for each in packed]
    ids, sizes = unpack_ids(packed)
    if sizes.max(initial=0) <= limit:
        return ids, sizes
    kept = np.minimum(sizes, limit)
    return ids[ranges(np.cumsum(sizes) - sizes, kept)], kept


def _unknown_id(tokenizer: CachingTokenizer) -> int:
    # Byte-level and Unigram models have such a token in their vocabulary, but no attribute that names it.
    for token in getattr(tokenizer.model, "unk_token", None), "[UNK]", "<unk>":
        if token and (number := tokenizer.token_to_id(token)) is not None:
            return number
    raise InputError("A word is empty or invisible, and the tokenizer has no unknown token for it. Remove the word.")
