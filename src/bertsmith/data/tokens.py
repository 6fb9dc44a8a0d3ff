"""Tokenized rows, stored end to end with no padding."""

import logging
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cached_property, partial
from itertools import chain
from typing import cast

import numpy as np
from tokenizers import Encoding, Tokenizer

from bertsmith.data.formats.limits import MAX_CHARACTERS
from bertsmith.data.tokenizer_versions import IS_VERSION_0, TokenizerAdapter
from bertsmith.data.word_cache import CachingTokenizer
from bertsmith.errors import InputError

log = logging.getLogger(__name__)

# The tokenizer's own objects are many times the size of the ids, so only this much is encoded at once.
CHUNK_ROWS = 2048
CHUNK_CHARACTERS = 500_000
MAX_TOKENS = 100_000  # of a document; it bounds the memory that one row can take
UNCUT = 2**31 - 1  # a tokenizer keeps the side on which it truncates only together with a length
PROMPT_LENGTHS = "prompt_lengths"  # an optional input of some embedders' graphs
CODE = r"[^\s,(){}\[\]]+|\[[A-Z]+\]"  # a note may be written as a list; the brackets of [MASK] are not a list's


@dataclass(frozen=True)
class Tokens:
    """Rows of token ids, end to end."""

    ids: np.ndarray  # [tokens]
    token_type_ids: np.ndarray  # [tokens]; 1 in the second text of a pair
    lengths: np.ndarray  # [rows]
    word_starts: np.ndarray | None = None  # [tokens]; in tagging, True at each token that answers for a word
    prompt_lengths: np.ndarray | None = None  # [rows]: the first tokens, which an embedder does not pool

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    @property
    def positions(self) -> np.ndarray:
        return concat_aranges(self.lengths)

    @cached_property
    def answers(self) -> np.ndarray:
        """How many rows of logits each row gives [rows]: one, or in tagging one for each word."""
        if self.word_starts is None:
            return np.ones_like(self.lengths)
        return np.add.reduceat(self.word_starts, self.starts, dtype=np.int64)

    @cached_property
    def _first_answers(self) -> np.ndarray:
        return np.cumsum(self.answers) - self.answers

    def answer_indices(self, rows: np.ndarray) -> np.ndarray:
        """Return the indices of these rows' answers among those of all rows."""
        return rows if self.word_starts is None else ranges(self._first_answers[rows], self.answers[rows])

    def token_indices(self, rows: np.ndarray) -> np.ndarray:
        """Return the indices of these rows' tokens."""
        return ranges(self.starts[rows], self.lengths[rows])

    def take(self, rows: np.ndarray) -> "Tokens":
        chosen = self.token_indices(rows)
        word_starts = None if self.word_starts is None else self.word_starts[chosen]
        prompt_lengths = None if self.prompt_lengths is None else self.prompt_lengths[rows]
        return Tokens(self.ids[chosen], self.token_type_ids[chosen], self.lengths[rows], word_starts, prompt_lengths)

    def followed_by(self, more: "Tokens") -> "Tokens":
        arrays = {each.name: (getattr(self, each.name), getattr(more, each.name)) for each in fields(self)}
        return Tokens(**{name: np.concatenate(pair) for name, pair in arrays.items() if pair[0] is not None})

    def padded(self) -> dict[str, np.ndarray]:
        """Return the [rows, longest] inputs that transformers and model.onnx take."""
        real = np.arange(self.lengths.max()) < self.lengths[:, None]
        ids, token_type_ids = np.zeros((2, *real.shape), np.int64)
        ids[real], token_type_ids[real] = self.ids, self.token_type_ids
        return {"input_ids": ids, "attention_mask": real.astype(np.int64), "token_type_ids": token_type_ids}


def concat_aranges(lengths: np.ndarray) -> np.ndarray:
    """Return 0 to n - 1 for each length n, end to end."""
    return ranges(np.zeros_like(lengths), lengths)


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return start to start + length - 1 for each start and length, end to end."""
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


def limit_length(tokenizer: Tokenizer, max_length: int, *, pair: bool) -> None:
    """Make the tokenizer truncate rows to `max_length`, on the side that it truncates already."""
    special = tokenizer.num_special_tokens_to_add(pair)
    if max_length < special + 1 + pair:
        raise InputError(f"--max-length {max_length} leaves no room beside the {special} special tokens. Raise it.")
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_length, strategy="longest_first", direction=_truncation_side(tokenizer))


def _truncation_side(tokenizer: Tokenizer) -> str:
    return tokenizer.truncation["direction"] if tokenizer.truncation else "right"


def tokenize(tokenizer: Tokenizer, texts: Sequence[tuple[str, ...]]) -> Tokens:
    """Tokenize texts or pairs."""
    return tokenize_counting_cuts(tokenizer, texts)[0]


def tokenize_counting_cuts(tokenizer: Tokenizer, texts: Sequence[tuple[str, ...]]) -> tuple[Tokens, int]:
    """Tokenize texts or pairs, and count the rows that were truncated. Where none is, refuse one past the limits."""
    chunks, uncut = [], tokenizer.truncation and tokenizer.truncation["max_length"] == UNCUT
    for first, chunk in _chunks(texts):
        if uncut and len(chunk[-1][0]) > MAX_CHARACTERS:  # such a text ends its chunk
            raise _too_long(first + len(chunk) - 1, f"{MAX_CHARACTERS:,} characters")
        with locate_unknown_words(tokenizer, chunk, first):
            chunks.append(_tokenize_chunk(tokenizer, chunk))
        if uncut and (lengths := chunks[-1][2]).max() > MAX_TOKENS:
            raise _too_long(first + int(lengths.argmax()), f"{MAX_TOKENS:,} tokens")
    *arrays, truncated = zip(*chunks, strict=True)
    return Tokens(*map(np.concatenate, arrays)), sum(truncated)


def _too_long(row: int, limit: str) -> "RowError":
    return RowError.at(row, f"more than {limit}. Divide the text, or give --max-length to read only its start.")


def with_word_cache(tokenizer: Tokenizer) -> CachingTokenizer:
    """Wrap a tokenizer that will not change any more, so that `tokenize` encodes each word only once where it can."""
    if isinstance(tokenizer, CachingTokenizer):
        return tokenizer
    return CachingTokenizer(tokenizer, partial(encodable_sample, tokenizer, "a"))


def _tokenize_chunk(
    tokenizer: Tokenizer, texts: Sequence[tuple[str, ...]]
) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """Return the ids, the token type ids, the rows' lengths, and the number of truncated rows."""
    if isinstance(tokenizer, CachingTokenizer) and tokenizer.splits_at_spaces:
        if (sizes := set(map(len, texts))) == {1}:
            ids, lengths, truncated = tokenizer.encode_texts([text for (text,) in texts])
            return ids, np.zeros(len(ids), np.int8), lengths, truncated
        if sizes == {2} and (encoded := tokenizer.encode_pairs(texts)):
            return encoded
    limit = tokenizer.truncation["max_length"] if tokenizer.truncation else sys.maxsize
    rows = _encode(tokenizer, texts, limit)
    return (
        np.fromiter(chain.from_iterable(row.ids for row in rows), np.int32),
        np.fromiter(chain.from_iterable(row.type_ids for row in rows), np.int8),
        np.fromiter(map(len, rows), np.int64),
        sum(_was_truncated(tokenizer, text, row) for text, row in zip(texts, rows, strict=True) if len(row) == limit),
    )


def _was_truncated(tokenizer: Tokenizer, text: tuple[str, ...], row: Encoding) -> bool:
    if IS_VERSION_0:
        return bool(row.overflowing)
    return cast(TokenizerAdapter, tokenizer).full_length(_as_input(text)) > len(row)


def unknown_word(tokenizer: Tokenizer, text: str) -> str | None:
    """Find the first word that a tokenizer without an unknown token cannot encode, or return None."""

    def fails(part: str) -> bool:
        try:
            tokenizer.encode_batch_fast([part])
        except Exception as error:  # the tokenizers library raises plain Exception
            return "Missing [UNK] token" in str(error)
        return False

    return next(filter(fails, re.findall(CODE, text)), text) if fails(text) else None


class RowError(InputError):
    """A row that cannot be tokenized. Only the caller knows its line, and adds it through `locate_rows`."""

    row: int
    problem: str

    @staticmethod
    def at(row: int, problem: str) -> "RowError":
        error = RowError(f"Text {row + 1}: {problem}")
        error.row, error.problem = row, problem
        return error


@contextmanager
def locate_unknown_words(tokenizer: Tokenizer, rows: Sequence[Sequence[str]], first: int) -> Iterator[None]:
    """Name the word and the row if encoding `rows`, counted from `first`, fails. The library's error does not."""
    try:
        yield
    except Exception:  # the tokenizers library raises plain Exception
        for row, texts in enumerate(rows, first):
            if word := next(filter(None, (unknown_word(tokenizer, text) for text in texts)), None):
                raise RowError.at(row, describe_unknown_word(tokenizer, word)) from None
        raise


def describe_unknown_word(tokenizer: Tokenizer, word: str) -> str:
    """Return the message for a word that a tokenizer of codes or whole words lacks."""
    codes = [int(token) for token in tokenizer.get_vocab() if token.isdecimal()]
    known = f"codes, which go from {min(codes)} to {max(codes)}" if codes else "words"
    return (
        f"{word[:40]!r} is not one of the model's {known}. Correct it, or see that the text is coded by the --vocab "
        "and --code-offset of pretraining."
    )


@contextmanager
def locate_rows(place: Callable[[int], str]) -> Iterator[None]:
    """Turn a `RowError` into an error that names the row's `place`."""
    try:
        yield
    except RowError as error:
        raise InputError(f"{place(error.row)}: {error.problem}") from None


def encodable_sample(tokenizer: Tokenizer, sample: str) -> str:
    """Return `sample` if the tokenizer can encode it, and else as many of its own tokens."""
    if unknown_word(tokenizer, sample) is None:
        return sample
    tokens = sorted(tokenizer.get_vocab())
    return " ".join(tokens[zlib.crc32(word.encode()) % len(tokens)] for word in sample.split())


def report_cut(source: str, cut: int, rows: int, limit: int) -> None:
    if cut:
        log.warning(f"{source}: {cut:,} of {rows:,} rows are longer than {limit} tokens, and are cut there.")


def _chunks(texts: Sequence[tuple[str, ...]]) -> Iterator[tuple[int, Sequence[tuple[str, ...]]]]:
    """Yield runs of rows that are small enough to encode at once, each with the index of its first row."""
    start = characters = 0
    for end, text in enumerate(texts, start=1):
        characters += len(text[0]) if len(text) == 1 else sum(map(len, text))
        if end - start == CHUNK_ROWS or characters >= CHUNK_CHARACTERS or end == len(texts):
            yield start, texts[start:end]
            start, characters = end, 0


def _encode(tokenizer: Tokenizer, texts: Sequence[tuple[str, ...]], limit: int) -> list[Encoding]:
    """Encode texts or pairs with the library.

    tokenizers 0.x keeps what it truncates, in windows, and for a pair joins each window of one side with each of the
    other. Long pairs would take quadratic memory, so their sides are truncated first.
    """
    long = [IS_VERSION_0 and len(text) == 2 and max(map(len, text)) > 4 * limit for text in texts]
    short = [_as_input(text) for text, is_long in zip(texts, long, strict=True) if not is_long]
    encoded = iter(tokenizer.encode_batch_fast(short))
    return [
        _encode_long_pair(tokenizer, text, limit) if is_long else next(encoded)
        for text, is_long in zip(texts, long, strict=True)
    ]


def _as_input(text: tuple[str, ...]) -> str | tuple[str, ...]:
    return text[0] if len(text) == 1 else text


def _encode_long_pair(tokenizer: Tokenizer, pair: tuple[str, ...], limit: int) -> Encoding:
    sides = tokenizer.encode_batch_fast(pair, add_special_tokens=False)
    lengths = [len(side) + sum(map(len, side.overflowing)) for side in sides]
    for side, length in zip(sides, lengths, strict=True):
        # A new cut forgets the earlier windows. The longer side stays the longer, since it is given the odd token.
        side.truncate(limit - 1 - (length < max(lengths)), direction=_truncation_side(tokenizer))
    return tokenizer.post_process(sides[0], sides[1])
