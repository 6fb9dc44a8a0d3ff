"""Tokenized rows, stored end to end with no padding."""

import logging
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import chain

import numpy as np
from tokenizers import Encoding, Tokenizer

from bertsmith.data.tokenizer_versions import IS_VERSION_0, TokenizerAdapter
from bertsmith.errors import InputError

log = logging.getLogger(__name__)

# The tokenizer's own objects are many times the size of the ids, so only this much is encoded at once.
CHUNK_ROWS = 2048
CHUNK_CHARACTERS = 500_000
CODE = r"[^\s,(){}\[\]]+|\[[A-Z]+\]"  # a note may be written as a list; the brackets of [MASK] are not a list's


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray  # [tokens]
    segments: np.ndarray  # [tokens]; 1 in the second text of a pair
    lengths: np.ndarray  # [rows]
    word_starts: np.ndarray | None = None  # [tokens]; in tagging, True at each token that answers for a word

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    @property
    def positions(self) -> np.ndarray:
        return counting(self.lengths)

    @cached_property
    def answers(self) -> np.ndarray:
        """[rows]: how many rows of logits each gives. That is one, or in tagging one for each mark."""
        if self.word_starts is None:
            return np.ones_like(self.lengths)
        return np.add.reduceat(self.word_starts, self.starts, dtype=np.int64)

    @cached_property
    def _first_answers(self) -> np.ndarray:
        return np.cumsum(self.answers) - self.answers

    def answers_of(self, rows: np.ndarray) -> np.ndarray:
        return _ranges(self._first_answers[rows], self.answers[rows])

    def places_of(self, rows: np.ndarray) -> np.ndarray:
        return _ranges(self.starts[rows], self.lengths[rows])

    def take(self, rows: np.ndarray) -> "Tokens":
        chosen = self.places_of(rows)
        word_starts = None if self.word_starts is None else self.word_starts[chosen]
        return Tokens(self.ids[chosen], self.segments[chosen], self.lengths[rows], word_starts)

    def followed_by(self, more: "Tokens") -> "Tokens":
        arrays = ((getattr(self, each.name), getattr(more, each.name)) for each in fields(self))
        return Tokens(*(np.concatenate(pair) for pair in arrays if pair[0] is not None))

    def padded(self) -> dict[str, np.ndarray]:
        """The [rows, longest] inputs that transformers and model.onnx take."""
        real = np.arange(self.lengths.max()) < self.lengths[:, None]
        ids, segments = np.zeros((2, *real.shape), np.int64)
        ids[real], segments[real] = self.ids, self.segments
        return {"input_ids": ids, "attention_mask": real.astype(np.int64), "token_type_ids": segments}


def counting(lengths: np.ndarray) -> np.ndarray:
    """0 to n - 1 for each length n, end to end."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.repeat(starts, lengths) + counting(lengths)


def limit_length(tokenizer: Tokenizer, max_length: int, *, pair: bool) -> None:
    """Makes the tokenizer cut rows to `max_length`, at the end that it cuts already."""
    special = tokenizer.num_special_tokens_to_add(pair)
    if max_length < special + 1 + pair:
        raise InputError(f"--max-length {max_length} leaves no room beside the {special} special tokens. Raise it.")
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_length, strategy="longest_first", direction=_truncation_side(tokenizer))


def _truncation_side(tokenizer: Tokenizer) -> str:
    return tokenizer.truncation["direction"] if tokenizer.truncation else "right"


def tokenize(tokenizer: Tokenizer, texts: Sequence[tuple[str, ...]], source: str | None = None) -> Tokens:
    """Rows that are cut are reported if their `source` is named."""
    tokens, cut = tokenize_counting_cuts(tokenizer, texts)
    if source and tokenizer.truncation:
        report_cut(source, cut, len(texts), tokenizer.truncation["max_length"])
    return tokens


def tokenize_counting_cuts(tokenizer: Tokenizer, texts: Sequence[tuple[str, ...]]) -> tuple[Tokens, int]:
    limit = tokenizer.truncation["max_length"] if tokenizer.truncation else sys.maxsize
    ids, segments, lengths, cut, done = [], [], [], 0, 0
    for chunk in _chunks(texts):
        with finding_unknown_words(tokenizer, chunk, done):
            rows = _encode(tokenizer, chunk, limit)
        done += len(chunk)
        ids.append(np.fromiter(chain.from_iterable(row.ids for row in rows), np.int32))
        segments.append(np.fromiter(chain.from_iterable(row.type_ids for row in rows), np.int8))
        lengths.append(np.fromiter(map(len, rows), np.int64))
        cut += sum(_was_cut(tokenizer, text, row) for text, row in zip(chunk, rows, strict=True) if len(row) == limit)
    return Tokens(np.concatenate(ids), np.concatenate(segments), np.concatenate(lengths)), cut


def _was_cut(tokenizer: Tokenizer | TokenizerAdapter, text: tuple[str, ...], row: Encoding) -> bool:
    if isinstance(tokenizer, TokenizerAdapter):
        return tokenizer.full_length(_as_input(text)) > len(row)
    return bool(row.overflowing)


def unknown_word(tokenizer: Tokenizer, text: str) -> str | None:
    """Finds the first word that stops a tokenizer which has no unknown token. No word stops any other."""

    def stops(part: str) -> bool:
        try:
            tokenizer.encode_batch_fast([part])
        except Exception as error:  # the tokenizers library raises plain Exception
            return "Missing [UNK] token" in str(error)
        return False

    return next(filter(stops, re.findall(CODE, text)), text) if stops(text) else None


class UnknownWordError(InputError):
    """Only the caller knows where a row is in its file, and says so through `naming_rows`."""

    row: int
    problem: str


@contextmanager
def finding_unknown_words(tokenizer: Tokenizer, rows: Sequence[Sequence[str]], first: int) -> Iterator[None]:
    """Around the encoding of `rows`, which are counted from `first`. The library's error names no word."""
    try:
        yield
    except Exception:  # the tokenizers library raises plain Exception
        for row, texts in enumerate(rows, first):
            if word := next(filter(None, (unknown_word(tokenizer, text) for text in texts)), None):
                problem = not_a_code(tokenizer, word)
                error = UnknownWordError(f"Text {row + 1}: {problem}")
                error.row, error.problem = row, problem
                raise error from None
        raise


def not_a_code(tokenizer: Tokenizer, word: str) -> str:
    codes = [int(token) for token in tokenizer.get_vocab() if token.isdecimal()]
    known = f"codes, which go from {min(codes)} to {max(codes)}" if codes else "words"
    return (
        f"{word[:40]!r} is not one of the model's {known}. Correct it, or see that the text is coded by the --vocab "
        "and --code-offset of pretraining."
    )


@contextmanager
def naming_rows(place: Callable[[int], str]) -> Iterator[None]:
    try:
        yield
    except UnknownWordError as error:
        raise InputError(f"{place(error.row)}: {error.problem}") from None


def encodable(tokenizer: Tokenizer, sample: str) -> str:
    """A text whose meaning does not matter; or, for a tokenizer of codes, as many of its own tokens."""
    if unknown_word(tokenizer, sample) is None:
        return sample
    tokens = sorted(tokenizer.get_vocab())
    return " ".join(tokens[zlib.crc32(word.encode()) % len(tokens)] for word in sample.split())


def report_cut(source: str, cut: int, rows: int, limit: int) -> None:
    if cut:
        log.warning(f"{source}: {cut:,} of {rows:,} rows are longer than {limit} tokens, and are cut there.")


def _chunks(texts: Sequence[tuple[str, ...]]) -> Iterator[Sequence[tuple[str, ...]]]:
    start = characters = 0
    for end, text in enumerate(texts, start=1):
        characters += sum(map(len, text))
        if end - start == CHUNK_ROWS or characters >= CHUNK_CHARACTERS or end == len(texts):
            yield texts[start:end]
            start, characters = end, 0


def _encode(tokenizer: Tokenizer, texts: Sequence[tuple[str, ...]], limit: int) -> list[Encoding]:
    """tokenizers 0.x keeps what it cuts off, in windows, and for a pair joins each window of one side with each of the
    other. Long pairs would take quadratic memory, so their sides are cut first."""
    long = [IS_VERSION_0 and len(text) == 2 and max(map(len, text)) > 4 * limit for text in texts]
    short = [_as_input(text) for text, is_long in zip(texts, long, strict=True) if not is_long]
    encoded = iter(tokenizer.encode_batch_fast(short))
    return [
        _long_pair(tokenizer, text, limit) if is_long else next(encoded)
        for text, is_long in zip(texts, long, strict=True)
    ]


def _as_input(text: tuple[str, ...]) -> str | tuple[str, ...]:
    return text[0] if len(text) == 1 else text


def _long_pair(tokenizer: Tokenizer, pair: tuple[str, ...], limit: int) -> Encoding:
    sides = tokenizer.encode_batch_fast(pair, add_special_tokens=False)
    lengths = [len(side) + sum(map(len, side.overflowing)) for side in sides]
    for side, length in zip(sides, lengths, strict=True):
        # A new cut forgets the earlier windows. The longer side stays the longer, since it is given the odd token.
        side.truncate(limit - 1 - (length < max(lengths)), direction=_truncation_side(tokenizer))
    return tokenizer.post_process(sides[0], sides[1])
