"""What WordPiece, BPE and Unigram each need to encode any text, and how to rebuild them with fewer tokens."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]

BYTE = re.compile(r"<0x[0-9A-F]{2}>")
PLACEHOLDER = re.compile(r"\[unused\d+\]|madeupword\d+")
UNKNOWN_PENALTY = 10.0  # Unigram scores an unknown character this far below its rarest token


@dataclass(frozen=True)
class TokenModel:
    """The "model" section of a tokenizer.json, as pruning sees it."""

    ids: Mapping[str, int]
    ranked: Sequence[str]  # the commonest in general first, without placeholders
    needed: set[str]  # with these and `new_chars`, whatever had no unknown token still has none
    rebuild: Callable[[list[str]], Json]  # the section with only these tokens, numbered in this order
    parts: Mapping[str, list[str]] = field(default_factory=dict)  # the tokens that each is merged from
    # Characters that have no token of their own and need one, each with a longer token that lends its embedding.
    new_chars: Mapping[str, str] = field(default_factory=dict)


def _word_piece(section: Json) -> TokenModel:
    ids, prefix = section["vocab"], section["continuing_subword_prefix"]
    ranked = _rank(ids, ids.__getitem__)

    def letters(token: str) -> list[str]:
        first = len(prefix) + 1 if token.startswith(prefix) else 1
        return [token[:first], *(prefix + character for character in token[first:])]

    def rebuild(tokens: list[str]) -> Json:
        return section | {"vocab": _number(tokens)}

    spelled = {token: letters(token) for token in ranked}
    alphabet = {token for token in ranked if spelled[token] == [token]}
    unspellable = [token for token in ranked if not alphabet.issuperset(spelled[token])]
    # Keeping those is enough at the start of a word. Further in, the longest match can now end in the middle of one:
    # without "ab", the word ab|cé becomes a|bc|é, and a dead end makes all of it unknown.
    inner = [token for token in reversed(unspellable) if token.startswith(prefix)]
    new_chars = {letter: token for token in inner for letter in spelled[token][1:] if letter not in ids}
    return TokenModel(ids, ranked, {section["unk_token"], *alphabet, *unspellable}, rebuild, new_chars=new_chars)


def _bpe(section: Json) -> TokenModel:
    ids, prefix, suffix = section["vocab"], section["continuing_subword_prefix"], section["end_of_word_suffix"]
    prefix, suffix = prefix or "", suffix or ""
    merges = [(left, right, left + right[len(prefix) :]) for left, right in section["merges"]]
    parts: dict[str, list[str]] = defaultdict(list)
    for left, right, merged in merges:
        parts[merged] += left, right

    def rebuild(tokens: list[str]) -> Json:
        kept = set(tokens)
        return section | {"vocab": _number(tokens), "merges": [rule[:2] for rule in merges if kept.issuperset(rule)]}

    alphabet = {token for token in ids if len(token.removeprefix(prefix).removesuffix(suffix)) == 1}
    needed = alphabet | _fallback_bytes(section, ids) | (ids.keys() & {section["unk_token"]})
    return TokenModel(ids, _rank(ids, ids.__getitem__), needed, rebuild, parts=dict(parts))


def _unigram(section: Json) -> TokenModel:
    ids = _number([token for token, _ in section["vocab"]])
    scores: dict[str, float] = dict(section["vocab"])
    ranked = _rank(ids, lambda token: -scores[token])
    unknown = None if section["unk_id"] is None else section["vocab"][section["unk_id"]][0]
    rarest = min(scores, key=scores.__getitem__)  # kept, so that an unknown character costs what it did

    def rebuild(tokens: list[str]) -> Json:
        # A spare scores as the unknown character that it replaces, so that it wins no path from a longer token.
        vocab = [(token, scores.get(token, scores[rarest] - UNKNOWN_PENALTY)) for token in tokens]
        return section | {"vocab": vocab, "unk_id": unknown and tokens.index(unknown)}

    fallback = _fallback_bytes(section, ids)
    needed = {rarest, *fallback, *(token for token in ids if len(token) == 1 or token == unknown)}
    # The best path may go through an unknown character even where a longer token would avoid it, so to keep those
    # tokens would not be enough. Control tokens score 0, and are not text.
    pieces = [] if fallback else [token for token in reversed(ranked) if scores[token]]
    new_chars = {character: token for token in pieces for character in token if character not in ids}
    return TokenModel(ids, ranked, needed, rebuild, new_chars=new_chars)


TOKEN_MODELS: dict[str, Callable[[Json], TokenModel]] = {"WordPiece": _word_piece, "BPE": _bpe, "Unigram": _unigram}


def _rank(ids: Mapping[str, int], rarity: Callable[[str], float]) -> list[str]:
    return sorted((token for token in ids if not PLACEHOLDER.fullmatch(token)), key=rarity)


def _number(tokens: list[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(tokens)}


def _fallback_bytes(section: Json, ids: Mapping[str, int]) -> set[str]:
    return set(filter(BYTE.fullmatch, ids)) if section["byte_fallback"] else set()
