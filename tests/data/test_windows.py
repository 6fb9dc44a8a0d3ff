import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from bertsmith.data.tokens import limit_length
from bertsmith.data.windows import tokenize_words

FIRST, LAST, UNKNOWN = 0, 1, 2
quick = settings(derandomize=True, deadline=None, database=None)
SENTENCES = st.lists(st.lists(st.text("abc.", min_size=1, max_size=6), max_size=30), max_size=4)


def word_piece(limit):
    vocabulary = ["[CLS]", "[SEP]", "[UNK]", *"abc.", "##a", "##b", "##c"]
    tokenizer = Tokenizer(models.WordPiece({token: n for n, token in enumerate(vocabulary)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", LAST), ("[CLS]", FIRST))
    limit_length(tokenizer, limit, pair=False)
    return tokenizer


def byte_level(limit, prefix=False):
    vocabulary = ["<s>", "</s>", "<unk>", *"abc.Ġ", "Ġa", "Ġb"]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(vocabulary)}, [("Ġ", "a"), ("Ġ", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", LAST), ("<s>", FIRST))
    limit_length(tokenizer, limit, pair=False)
    return tokenizer


def rows(tokens):
    return [tokens.ids[start:][:length].tolist() for start, length in zip(tokens.starts, tokens.lengths, strict=True)]


@pytest.mark.parametrize(
    ("ours", "oracle"), [(word_piece(512), word_piece(512)), (byte_level(512), byte_level(512, prefix=True))]
)
@quick
@given(SENTENCES)
def test_a_sentence_that_fits_is_the_tokenizers_own_row(ours, oracle, sentences):
    tokens, example_ids = tokenize_words(ours, sentences)
    encodings = oracle.encode_batch(sentences, is_pretokenized=True)
    assert rows(tokens) == [encoding.ids for encoding in encodings]
    assert example_ids.tolist() == list(range(len(sentences)))
    words = [encoding.word_ids for encoding in encodings]
    firsts = [word is not None and row.index(word) == place for row in words for place, word in enumerate(row)]
    assert tokens.word_starts.tolist() == firsts


@quick
@given(SENTENCES, st.integers(3, 30))
def test_windows_answer_for_every_word_once_and_in_order(sentences, limit):
    tokenizer = word_piece(limit)
    before = tokenizer.to_str()
    tokens, example_ids = tokenize_words(tokenizer, sentences)
    assert tokenizer.to_str() == before
    words = [word for sentence in sentences for word in sentence]
    for place, word in zip(np.flatnonzero(tokens.word_starts), words, strict=True):
        pieces = tokenizer.encode(word).ids[1:-1]
        assert tokens.ids[place:][: len(pieces)].tolist() == pieces
    for row, owner, answers in zip(rows(tokens), example_ids, tokens.answers, strict=True):
        assert (row[0], row[-1]) == (FIRST, LAST) and len(row) <= limit
        assert answers or not sentences[owner]
    assert np.bincount(example_ids, tokens.answers).tolist() == [len(sentence) for sentence in sentences]


def test_a_shared_word_is_marked_where_it_has_more_context():
    tokens, example_ids = tokenize_words(word_piece(10), [["a"] * 16])
    word_starts = np.split(tokens.word_starts.astype(int), tokens.starts[1:])
    assert ["".join(map(str, row[1:-1])) for row in word_starts] == ["11111110", "01111110", "0111"]
    assert example_ids.tolist() == [0, 0, 0]


@pytest.mark.parametrize(("make", "word"), [(word_piece, "\u200b"), (word_piece, ""), (byte_level, "")])
def test_a_dropped_word_shifts_nothing(make, word):
    tokens, _ = tokenize_words(make(8), [["a", word, "b"]])
    assert tokens.ids[2] == UNKNOWN
    assert tokens.word_starts.tolist() == [False, True, True, True, False]


def test_chunks_change_nothing(monkeypatch):
    sentences = [["abc"] * length for length in range(7)]
    whole, example_ids = tokenize_words(word_piece(8), sentences)
    monkeypatch.setattr("bertsmith.data.windows.CHUNK_SENTENCES", 2)
    chunked, chunked_owners = tokenize_words(word_piece(8), sentences)
    assert rows(chunked) == rows(whole)
    assert (chunked.word_starts == whole.word_starts).all() and (chunked_owners == example_ids).all()
