"""Tokenizers with one token for each word of a list, or for each code. Word id i is token i + 4."""

import logging
import re
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from bertsmith.data.tokens import CODE

log = logging.getLogger(__name__)

SPECIAL = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}
UNKNOWN = ("[UNK]", "<unk>", "<UNK>", "[unk]", "<oov>", "<OOV>")
MARKER = re.compile(r"<\S+>|\[\S+\]")
MAX_COMPOUND_LENGTH = 100  # bounds how deep the pattern nests


def code_tokenizer(count: int, offset: int) -> Tokenizer:
    """Build a tokenizer of integer codes. It has no unknown token, so an unknown code is an error."""
    tokenizer = _word_level([str(offset + index) for index in range(count)], UNKNOWN[0])
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(CODE), "removed", invert=True)
    return tokenizer


def word_tokenizer(words: Sequence[str]) -> Tokenizer:
    """Build a tokenizer that keeps each listed word whole, even one with punctuation in it."""
    listed = set(words)
    unknown = next((name for name in UNKNOWN if name in listed), UNKNOWN[0])
    tokenizer = _word_level(words if unknown in listed else [*words, unknown], unknown)
    tokenizer.add_special_tokens([unknown])
    listed -= {unknown, *SPECIAL.values()}
    steps: list[normalizers.Normalizer] = []
    if not any("\u2019" in word for word in listed):
        steps.append(normalizers.Replace("\u2019", "'"))
    capitalised = sorted(word for word in listed if word != word.lower())
    if all(map(MARKER.fullmatch, capitalised)):
        log.info("The words have no capitals, so text is put in lower case.")
        steps.append(normalizers.Lowercase())
        tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in capitalised])
    if steps:
        tokenizer.normalizer = normalizers.Sequence(steps)
    listed |= {unknown, unknown.lower()}  # a corpus is read without special tokens, and this one must stay whole
    compounds = sorted(word for word in listed if 1 < len(word) <= MAX_COMPOUND_LENGTH and not _is_one_run(word))
    pattern = rf"{_trie_pattern(compounds)}(?!\w)|\w+|\S"
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "removed", invert=True)
    return tokenizer


def word_tokenizer_config(tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the tokenizer_config.json. Without the class in it, transformers would build BERT's WordPiece."""
    unknown = tokenizer.model.unk_token
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
        **SPECIAL,
        **({} if tokenizer.token_to_id(unknown) is None else {"unk_token": unknown}),
    }


def _word_level(words: Sequence[str], unknown: str) -> Tokenizer:
    ids: dict[str, int] = {}
    for word in (*SPECIAL.values(), *words):
        # A name that is taken keeps its place, under one that no text is split into, so that no later id moves.
        ids[f"{word}\0{len(ids)}" if word in ids else word] = len(ids)
    tokenizer = Tokenizer(models.WordLevel(ids, unknown))
    tokenizer.add_special_tokens(list(SPECIAL.values()))
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [(name, ids[name]) for name in ("[CLS]", "[SEP]")]
    )
    return tokenizer


def _is_one_run(word: str) -> bool:
    # Python and the tokenizer's patterns disagree on characters such as ², so only the plain cases count.
    return word.isalpha() or (word.isascii() and word.isalnum())


def _trie_pattern(words: Sequence[str]) -> str:
    """Build a regex trie that matches the longest of the sorted words. Flat alternatives would be tried one by one."""
    branches = [
        (first if first.isalnum() else rf"\x{{{ord(first):x}}}") + _trie_pattern([word[1:] for word in group])
        for first, group in groupby(filter(None, words), itemgetter(0))
    ] + [""] * (not words[0])
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
