"""Tokenized rows, stored end to end with no padding."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
from tokenizers import Tokenizer

from bertsmith.errors import InputError

log = logging.getLogger(__name__)

# The tokenizer's own objects are many times the size of the ids, so only this many are alive at once.
CHUNK_ROWS = 2048


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray  # [tokens]
    segments: np.ndarray  # [tokens]; 1 in the second text of a pair
    lengths: np.ndarray  # [rows]

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    @property
    def positions(self) -> np.ndarray:
        return _counting(self.lengths)

    def take(self, rows: np.ndarray) -> "Tokens":
        lengths = self.lengths[rows]
        chosen = np.repeat(self.starts[rows], lengths) + _counting(lengths)
        return Tokens(self.ids[chosen], self.segments[chosen], lengths)

    def padded(self) -> dict[str, np.ndarray]:
        """The [rows, longest] inputs that transformers and model.onnx take."""
        real = np.arange(self.lengths.max()) < self.lengths[:, None]
        ids, segments = np.zeros((2, *real.shape), np.int64)
        ids[real], segments[real] = self.ids, self.segments
        return {"input_ids": ids, "attention_mask": real.astype(np.int64), "token_type_ids": segments}


def _counting(lengths: np.ndarray) -> np.ndarray:
    """0 to n - 1 for each length n, end to end."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def limit_length(tokenizer: Tokenizer, max_length: int, *, pair: bool) -> None:
    special = tokenizer.num_special_tokens_to_add(pair)
    if max_length < special + 1 + pair:
        raise InputError(f"--max-length {max_length} leaves no room beside the {special} special tokens. Raise it.")
    tokenizer.no_padding()
    tokenizer.enable_truncation(max_length, strategy="longest_first")


def tokenize(tokenizer: Tokenizer, texts: Sequence[tuple[str, ...]], source: str | None = None) -> Tokens:
    """Rows that reach the length limit are reported if their `source` is named."""
    ids, segments, lengths = [], [], []
    for start in range(0, len(texts), CHUNK_ROWS):
        chunk = [text[0] if len(text) == 1 else text for text in texts[start : start + CHUNK_ROWS]]
        rows = tokenizer.encode_batch_fast(chunk)
        ids.append(np.fromiter(chain.from_iterable(row.ids for row in rows), np.int32))
        segments.append(np.fromiter(chain.from_iterable(row.type_ids for row in rows), np.int8))
        lengths.append(np.fromiter(map(len, rows), np.int64))
    tokens = Tokens(np.concatenate(ids), np.concatenate(segments), np.concatenate(lengths))
    limit = tokenizer.truncation["max_length"] if tokenizer.truncation else np.inf
    if source and (full := np.count_nonzero(tokens.lengths >= limit)):
        log.warning(f"{source}: {full:,} of {len(tokens):,} rows reach the limit of {limit} tokens and end there.")
    return tokens
