import json
import logging

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from bertsmith.data.tokens import unknown_word
from bertsmith.errors import InputError
from bertsmith.options import PretrainOptions
from bertsmith.pretraining.vocab.word_tokenizers import word_tokenizer
from bertsmith.pretraining.vocab.words import read_lexicon

WORDS = ["end", ".", "don't", "b.i.d.", "e-mail", "e", "-", "[PAD]", "'s", "new york", "new", "<NUM>", "x"]


@pytest.fixture
def lexicon(tmp_path):
    def lexicon(words=None, vectors=None, **options):
        if words:
            options["vocab"] = tmp_path / "vocab.tsv"
            options["vocab"].write_text("".join(f"{word}\t{n}\n" for n, word in enumerate(words)))
        if isinstance(vectors, str):
            options["vectors"] = tmp_path / "vectors.txt"
            options["vectors"].write_text(vectors)
        elif vectors is not None:
            options["vectors"] = tmp_path / "vectors.npy"
            np.save(options["vectors"], vectors)
        return read_lexicon(PretrainOptions("corpus", out="out", **options))

    return lexicon


def pieces(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False).tokens


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("End. Don\u2019t e-mail B.I.D.", ["end", ".", "don't", "e-mail", "b.i.d."]),
        ("e-x e-mails x's", ["e", "-", "x", "e", "-", "[UNK]", "x", "'s"]),
        ("New York,\nnew <NUM> [MASK]", ["new york", "[UNK]", "new", "<NUM>", "[MASK]"]),
    ],
)
def test_the_longest_listed_word_is_found(lexicon, text, expected):
    assert pieces(lexicon(WORDS).tokenizer, text) == expected


def test_ids_follow_the_special_tokens_whatever_the_list_holds(lexicon):
    tokenizer = lexicon(WORDS).tokenizer
    pair = tokenizer.encode("end [PAD] [MASK]", "x other")
    assert (pair.ids, pair.type_ids) == ([1, 4, 0, 3, 2, 16, 17, 2], [0] * 5 + [1] * 3)
    assert tokenizer.get_vocab_size() == 18
    cased = lexicon(["Apple", "<unk>", "apple"]).tokenizer
    assert (cased.encode("apple Apple APPLE").ids, cased.get_vocab_size()) == ([1, 6, 4, 5, 2], 7)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.text("aB1²é\u0301_.-'\\[]()|*?^$😀", min_size=1, max_size=5), min_size=1, unique=True))
def test_every_listed_word_is_its_own_token(words):
    tokenizer = word_tokenizer(["A", *words])
    assert tokenizer.encode(" ".join(words), add_special_tokens=False).ids == list(range(5, 5 + len(words)))


@pytest.mark.parametrize("offset", [0, 4])
def test_codes(lexicon, offset):
    tokenizer = lexicon(WORDS, codes=True, code_offset=offset).tokenizer
    assert tokenizer.encode(f" {offset}\t{offset + 12}\n").ids == [1, 4, 16, 2]
    assert tokenizer.get_vocab_size() == 17
    assert unknown_word(tokenizer, f"{offset} [MASK] {offset + 13} x") == str(offset + 13)


@pytest.mark.parametrize("note", ["[12, 7, 3]", "12,7,3", "[12  7\n  3]", "{12,7,3}", "(12, 7, 3)"])
def test_codes_written_as_a_list(lexicon, note):
    tokenizer = lexicon(WORDS, codes=True).tokenizer
    assert tokenizer.encode(note).ids == [1, 16, 11, 7, 2]
    assert unknown_word(tokenizer, note.replace("7", "...")) == "..."  # as numpy shortens a long array


@pytest.mark.parametrize(
    ("words", "codes", "pair"),
    [
        (WORDS, False, ("Don't e-mail <NUM> [MASK]", "B.i.d. x's other [PAD]")),
        (["A", "<unk>"], False, ("a <unk>", "A")),
        (WORDS, True, ("[0, 12]", "[MASK] 7")),
    ],
)
def test_transformers_gives_the_same_ids(lexicon, tmp_path, words, codes, pair):
    found = lexicon(words, codes=codes)
    found.tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(found.tokenizer_config))
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    theirs, ours = transformers.AutoTokenizer.from_pretrained(tmp_path), found.tokenizer.encode(*pair)
    assert (theirs(*pair).input_ids, theirs(*pair).token_type_ids) == (ours.ids, ours.type_ids)
    assert (theirs.pad_token_id, theirs.mask_token_id, len(theirs)) == (0, 3, found.tokenizer.get_vocab_size())


NONE = [np.nan] * 2


@pytest.mark.parametrize(
    ("words", "vectors", "codes", "expected", "logged"),
    [
        ("abc", "c 1 2\nz 0 0\na 3 4\nc 5 6", False, [[3, 4], NONE, [1, 2], NONE], "lacks 1 of the 3 words"),
        ("ab", "b 1 2\na 3 4", True, [[3, 4], [1, 2]], ""),
        (None, "a 1 2\na 3 4\nb 5 6", False, [[1, 2], [3, 4], [5, 6], NONE], "repeat an earlier word"),
        (None, "b 1 2\na 3 4", True, [[1, 2], [3, 4]], "codes 0 to 1"),
        (None, np.eye(2), True, [[1, 0], [0, 1]], "codes 0 to 1"),
        ("ab", np.eye(2), False, [[1, 0], [0, 1], NONE], ""),
        ("ab", np.arange(12).reshape(6, 2), True, [[8, 9], [10, 11]], "for the special tokens"),
    ],
)
def test_vectors_line_up_with_the_tokens(lexicon, caplog, words, vectors, codes, expected, logged):
    caplog.set_level(logging.INFO, "bertsmith")
    found = lexicon(words, vectors, codes=codes)
    np.testing.assert_array_equal(found.vectors, np.array([NONE] * 4 + expected, np.float32), strict=True)
    assert len(found.vectors) == found.tokenizer.get_vocab_size() and logged in caplog.text


@pytest.mark.parametrize(
    ("words", "vectors", "options", "message"),
    [
        (None, None, {"codes": True}, "Add --vocab, --vectors or both"),
        (None, np.eye(2), {}, "has no words"),
        ("abc", np.eye(2), {}, "has 2 rows, and .* has 3 words"),
        ("AB", "a 1 2\nb 3 4", {}, "lacks 2 of the 2 words"),
        (None, "1 1 2\n0 3 4", {"codes": True}, "has numbers for words"),
    ],
)
def test_refusals(lexicon, words, vectors, options, message):
    with pytest.raises(InputError, match=message):
        lexicon(words, vectors, **options)
