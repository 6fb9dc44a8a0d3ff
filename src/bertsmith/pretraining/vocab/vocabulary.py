"""What pretraining needs to know about a tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel

from bertsmith.errors import InputError


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer's special and ordinary token ids."""

    tokenizer: Tokenizer
    cls_id: int
    separator_ids: list[int]  # between two segments: [SEP], or RoBERTa's two
    sep_id: int
    second_type_id: int
    mask: int
    special: np.ndarray
    plain: np.ndarray  # all other ids

    @staticmethod
    def of(tokenizer: Tokenizer, settings: Mapping[str, Any], name: str) -> "Vocabulary":
        single, pair = tokenizer.encode(""), tokenizer.encode("", "")
        if len(single) != 2 or len(pair) < 3:
            raise InputError(f"The tokenizer of {name} puts no tokens like [CLS] and [SEP] around a text. Use another.")
        token = settings.get("mask_token") or "[MASK]"
        if (mask := tokenizer.token_to_id(token["content"] if isinstance(token, dict) else token)) is None:
            raise InputError(f"The tokenizer of {name} has no mask token. Use another.")
        added = [index for index, each in tokenizer.get_added_tokens_decoder().items() if each.special]
        special = np.unique([*added, *pair.ids, mask])
        plain = np.setdiff1d(np.fromiter(tokenizer.get_vocab().values(), np.int64), special)
        return Vocabulary(
            tokenizer, single.ids[0], pair.ids[1:-1], single.ids[1], pair.type_ids[-1], mask, special, plain
        )

    def room(self, length: int, *, pair: bool) -> int:
        """Count the tokens of text that fit beside the special ones in a row of `length`."""
        return length - 2 - pair * len(self.separator_ids)

    def random(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return self.plain[rng.integers(len(self.plain), size=count)]

    @cached_property
    def characters(self) -> np.ndarray:
        """The length of each token, without the prefix that marks a word's start or continuation."""
        tokenizer, vocabulary = self.tokenizer, self.tokenizer.get_vocab()
        if isinstance(tokenizer.pre_tokenizer, ByteLevel):  # its pieces are spelled in bytes
            texts = [text.strip() for text in tokenizer.decode_batch([[index] for index in vocabulary.values()])]
        else:
            mark = getattr(tokenizer.model, "continuing_subword_prefix", None) or "\u2581"
            texts = [piece.removeprefix(mark) for piece in vocabulary]
        counts = np.zeros(max(vocabulary.values()) + 1)
        counts[list(vocabulary.values())] = list(map(len, texts))
        return counts
