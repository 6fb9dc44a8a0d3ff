"""From texts of words to rows of tokens that fit the model, with one token marked to answer for each word."""

import sys
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise

import numpy as np
from tokenizers import Tokenizer

from bertsmith.data.tokens import CHUNK_ROWS, Tokens, counting, encodable, finding_unknown_words
from bertsmith.errors import InputError

CHUNK_SENTENCES = 16_384  # bounds the index arrays, which are many times the size of the ids


def tokenize_words(
    tokenizer: Tokenizer,
    texts: Sequence[Sequence[str]],
    breaks: Sequence[Iterable[int]] = (),
    window: int = sys.maxsize,
) -> tuple[Tokens, np.ndarray]:
    """Windows that cover the texts, with each word's first piece marked once; and the text of each window.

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
    before, after = _special_tokens(tokenizer)
    special = len(before) + len(after)
    room = (tokenizer.truncation["max_length"] if tokenizer.truncation else sys.maxsize) - special
    with finding_unknown_words(tokenizer, texts, first):
        ids, sizes = _pieces(tokenizer, list(chain.from_iterable(texts)), room)
    offsets = np.concatenate([[0], np.cumsum(sizes)])  # [words + 1], into ids
    bounds = np.cumsum([0, *map(len, texts)]).tolist()
    places = offsets.tolist()
    windows = [
        (owner, *each)
        for owner, (start, end) in enumerate(pairwise(bounds), first)
        for sentence in pairwise([start, *(start + at for at in sorted(breaks[owner])), end])
        for each in _windows(places, *sentence, min(room, _room_for(window, places, *sentence)))
    ]
    example_ids, starts, ends, marked = np.array(windows, np.int64).reshape(-1, 4).T  # [rows] each

    inner = offsets[ends] - offsets[starts]
    lengths = inner + special
    row_starts = np.cumsum(lengths) - lengths
    shifts = row_starts + len(before) - offsets[starts]  # [rows], from a place in ids to the place in the result
    taken = np.repeat(offsets[starts], inner) + counting(inner)
    result, word_starts = np.empty(lengths.sum(), np.int32), np.zeros(lengths.sum(), bool)
    result[taken + np.repeat(shifts, inner)] = ids[taken]
    result[row_starts[:, None] + np.arange(len(before))] = before
    result[(row_starts + lengths)[:, None] + np.arange(-len(after), 0)] = after
    word_starts[offsets[:-1] + np.repeat(shifts, marked)] = True
    return result, lengths, word_starts, example_ids


def _room_for(window: int, offsets: list[int], start: int, stop: int) -> int:
    """The tokens in each window of the words from `start` to `stop`. The longest word always fits."""
    if stop - start <= window:
        return sys.maxsize
    return max(window, *(offsets[word + 1] - offsets[word] for word in range(start, stop)))


def _windows(offsets: list[int], start: int, stop: int, room: int) -> Iterator[tuple[int, int, int]]:
    """For the words from `start` to `stop`: each window's first word, its end, and how many words it answers for."""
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


def _pieces(tokenizer: Tokenizer, words: list[str], most: int) -> tuple[np.ndarray, np.ndarray]:
    """The ids of all words end to end, and how many each word has: from 1 to `most`."""
    numbers = {word: number for number, word in enumerate(dict.fromkeys(words))}
    # A byte-level tokenizer knows the start of a word by the space before it. The others take no notice of it.
    # Vocabularies have accented letters in their composed form.
    texts = [" " + unicodedata.normalize("NFC", word).removeprefix(" ") if word else "" for word in numbers]
    pieces = [
        encoding.ids[:most] or [_unknown(tokenizer)]
        for first in range(0, len(texts), CHUNK_ROWS)
        for encoding in tokenizer.encode_batch_fast(texts[first : first + CHUNK_ROWS], add_special_tokens=False)
    ]
    ids, sizes = np.fromiter(chain.from_iterable(pieces), np.int32), np.fromiter(map(len, pieces), np.int64)
    chosen = np.fromiter(map(numbers.__getitem__, words), np.int64)
    starts = np.cumsum(sizes) - sizes
    return ids[np.repeat(starts[chosen], sizes[chosen]) + counting(sizes[chosen])], sizes[chosen]


def _special_tokens(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that go before a text, and after it."""
    probe = tokenizer.encode(encodable(tokenizer, "a"))
    inside = [index for index, added in enumerate(probe.special_tokens_mask) if not added]
    return probe.ids[: inside[0]], probe.ids[inside[-1] + 1 :]


def _unknown(tokenizer: Tokenizer) -> int:
    # Byte-level and Unigram models have such a token in their vocabulary, but no attribute that names it.
    for token in getattr(tokenizer.model, "unk_token", None), "[UNK]", "<unk>":
        if token and (number := tokenizer.token_to_id(token)) is not None:
            return number
    raise InputError("A word is empty or invisible, and the tokenizer has no unknown token for it. Remove the word.")
