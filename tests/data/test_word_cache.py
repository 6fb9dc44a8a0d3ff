"""Tokenizing word by word must give the library's ids."""

import random
import string
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors

from bertsmith.data import word_cache
from bertsmith.data.tokens import limit_length, tokenize_counting_cuts, with_word_cache

ODD = "\t\n\r\0\x1c\x7f\x85\xa0\xa8\xad\xdf\xe9\u0130\u0301\u0327"
ODD += "\u03a3\u1100\u1161\u200b\u200d\u2019\u3000\u4e2d\ufb01\ufffd\U0001f600"
WORDS = ["cat", "Cat", "cats", "catalogue", "don't", "[SEP]", "[sep]", "<br>", "Zed", "zed", "ab" * 9, "##s"]
PIECES = [*WORDS, *ODD, *string.punctuation, *"aAbzZ09", *" " * 40]
ADDED = {
    "none": [],
    "words": [AddedToken("Zed"), AddedToken("<br>", lstrip=True, rstrip=True), AddedToken("t!", single_word=True)],
    "raw": [AddedToken("Zed", normalized=False), AddedToken("\u4e2da", normalized=False)],
    "with a space": [AddedToken("a b"), AddedToken("cat cat")],
}
KINDS = {
    "uncased": (normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()),
    "cased": (normalizers.BertNormalizer(lowercase=False, clean_text=False), pre_tokenizers.BertPreTokenizer()),
    "nfkc": (normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()]), pre_tokenizers.Whitespace()),
    "spaces": (None, pre_tokenizers.WhitespaceSplit()),
    "replacing": (normalizers.Replace("a ", "b"), pre_tokenizers.BertPreTokenizer()),
    "bytes": (None, pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "metaspace": (None, pre_tokenizers.Metaspace()),
}


def make_tokenizer(kind, added="none", side="right"):
    letters = sorted(set(string.ascii_letters + "09.,'_#\u0120\u2581" + ODD.lower() + "\u03c2\uac00"))
    tokens = ["[UNK]", "[CLS]", "[SEP]", "cat", "catalogue", "ab" * 9, *letters, *(f"##{each}" for each in letters)]
    model = models.WordPiece({token: index for index, token in enumerate(tokens)}, max_input_chars_per_word=16)
    tokenizer = Tokenizer(model)
    tokenizer.normalizer, tokenizer.pre_tokenizer = KINDS[kind]
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.add_special_tokens(tokens[:3])
    tokenizer.add_tokens(ADDED[added])
    tokenizer.enable_truncation(99, direction=side)
    limit_length(tokenizer, 14, pair=False)
    return tokenizer


def random_texts(seed, count=300):
    draw = random.Random(seed)
    return ["".join(draw.choices(PIECES, k=draw.randrange(30))) for _ in range(count)]


def assert_as_library(caching, tokenizer, texts):
    tokens, truncated = tokenize_counting_cuts(caching, list(zip(texts)))
    expected = [tokenizer.encode(text) for text in texts]
    rows = [
        tokens.ids[start : start + length].tolist() for start, length in zip(tokens.starts, tokens.lengths, strict=True)
    ]
    assert rows == [each.ids for each in expected]
    assert tokens.token_type_ids.tolist() == [kind for each in expected for kind in each.type_ids]
    assert truncated == sum(bool(each.overflowing) for each in expected) > 0


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("added", ADDED)
@pytest.mark.parametrize("kind", KINDS)
def test_random_texts_get_the_ids_of_the_library(kind, added, side):
    tokenizer = make_tokenizer(kind, added, side)
    caching = with_word_cache(deepcopy(tokenizer))
    assert caching.splits_at_spaces == (kind in ("uncased", "cased", "nfkc", "spaces") and added != "with a space")
    for seed in 0, 1:
        assert_as_library(caching, tokenizer, [*random_texts(seed), "cat cat", "a b", "t! cat! a" + "." * 40 + "b"])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", ["uncased", "nfkc"])
def test_random_pairs_get_the_ids_of_the_library(kind, side):
    tokenizer = make_tokenizer(kind, "words", side)
    caching, cached = with_word_cache(deepcopy(tokenizer)), 0
    for pair in [*zip(random_texts(0), random_texts(1), strict=True), ("", ""), ("cat " * 5, "cat " * 30)]:
        (tokens, truncated), expected = tokenize_counting_cuts(caching, [pair, pair]), tokenizer.encode(*pair)
        assert (tokens.ids.tolist(), tokens.token_type_ids.tolist()) == (2 * expected.ids, 2 * expected.type_ids)
        assert (tokens.lengths.tolist(), truncated) == (2 * [len(expected)], 2 * bool(expected.overflowing))
        cached += bool(caching.encode_pairs([pair]))
    assert cached > 100


def test_threads_share_a_cache_that_keeps_filling_up(monkeypatch):
    monkeypatch.setattr(word_cache, "MAX_CACHE_BYTES", 50_000)
    tokenizer = make_tokenizer("uncased")
    caching = with_word_cache(tokenizer)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: assert_as_library(caching, tokenizer, random_texts(seed, 60)), range(24)))
    caching.encode_texts(random_texts(99))
    assert len(caching._cache) * word_cache.ENTRY_BYTES <= 50_000
