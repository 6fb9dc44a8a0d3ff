"""Opens a tokenizer.json with tokenizers 0.x or 1.x. The package is written for 0.x, which transformers requires."""

import json
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import tokenizers
from tokenizers import Encoding, Tokenizer

from bertsmith.errors import InputError

IS_VERSION_0 = tokenizers.__version__.startswith("0.")
Input = str | tuple[str, ...]  # a text or a pair


def open_tokenizer(path: Path) -> Tokenizer:
    """Read a tokenizer.json, and return a tokenizer with the interface of 0.x."""
    tokenizer = Tokenizer.from_file(str(path))
    if IS_VERSION_0:
        return tokenizer
    if (threads := os.environ.get("RAYON_NUM_THREADS", "")).isdecimal() and int(threads):  # 0.x reads it by itself
        tokenizers.set_max_threads(int(threads))
    return cast(Tokenizer, TokenizerAdapter(tokenizer))


def require_version_0(needed_by: str) -> None:
    """Refuse 1.x, which has no trainers, stops transformers from importing, and saves files that 0.x cannot read."""
    if not IS_VERSION_0:
        raise InputError(
            f"{needed_by} needs tokenizers 0.23, and {tokenizers.__version__} is installed, with which bertsmith can "
            "only predict with its own models and evaluate them. Run: pip install 'tokenizers<0.24'"
        )


class MaskedEncoding(NamedTuple):
    ids: list[int]
    special_tokens_mask: list[int]


class TokenizerAdapter:
    """Gives a tokenizer of 1.x the methods of 0.x that prediction calls. It never pads."""

    def __init__(self, tokenizer: Any) -> None:
        self._editable, self._compiled, self._truncation = tokenizer, tokenizer.compile(), tokenizer.truncation
        self.token_to_id = self._compiled.token_to_id
        self.get_vocab = self._compiled.get_vocab
        self.get_vocab_size = self._compiled.get_vocab_size
        self.get_added_tokens_decoder = self._compiled.get_added_tokens_decoder
        self.normalizer, self.pre_tokenizer = tokenizer.normalizer, tokenizer.pre_tokenizer

    @cached_property
    def model(self) -> SimpleNamespace:
        settings = component_settings(self._editable.model)
        return SimpleNamespace(unk_token=settings.get("unk_token"), type=settings.get("type"))

    @property
    def truncation(self) -> dict[str, Any] | None:
        if self._truncation is None:
            return None
        return {name: getattr(self._truncation, name) for name in ("max_length", "strategy", "direction")}

    def enable_truncation(self, max_length: int, **settings: str) -> None:
        self._truncation = tokenizers.Truncation(max_length, **settings)

    def no_padding(self) -> None:
        pass

    def num_special_tokens_to_add(self, is_pair: bool) -> int:
        return self.full_length(("", "") if is_pair else "")

    def full_length(self, text: Input) -> int:
        """Count the tokens before truncation, since an encoding of 1.x does not say whether it was cut."""
        return len(self._compiled.encode(text, padding=None, truncation=None))

    def encode_batch_fast(self, texts: Sequence[Input], add_special_tokens: bool = True) -> list[Encoding]:
        return self._compiled.encode_batch(
            texts, add_special_tokens=add_special_tokens, padding=None, truncation=self._truncation
        )

    def encode(self, text: str) -> MaskedEncoding:
        (row,) = self.encode_batch_fast([text])
        processor = self._editable.post_processor  # 1.x reads every kind as a template
        mask: list[int] = []
        for part in component_settings(processor)["single"] if processor else [{}]:
            mask += [1] * len(part["ids"]) if "ids" in part else [0] * (len(row) - self.full_length(""))
        return MaskedEncoding(row.ids, mask)


def is_word_list(tokenizer: Tokenizer) -> bool:
    """Tell whether the tokenizer knows only whole words."""
    model = tokenizer.model
    return isinstance(model, tokenizers.models.WordLevel) if IS_VERSION_0 else bool(model.type == "WordLevel")


def component_settings(component: Any) -> dict[str, Any]:
    """Return a normalizer's, pre-tokenizer's or other component's entry in tokenizer.json, or {} for None."""
    return {} if component is None else json.loads(component.__getstate__())
