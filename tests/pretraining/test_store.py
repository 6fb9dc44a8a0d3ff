import errno
import json
import logging
import math
import os
import pickle
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from bertsmith.errors import InputError
from bertsmith.options import CorpusOptions
from bertsmith.pretraining.corpus import pieces
from bertsmith.pretraining.corpus import store_writer as store_building
from bertsmith.pretraining.corpus.corpus import Corpus
from bertsmith.pretraining.corpus.store import CAPITAL, WORD_START
from bertsmith.pretraining.corpus.store_writer import open_store
from bertsmith.pretraining.vocab.word_tokenizers import word_tokenizer
from bertsmith.pretraining.vocab.wordpiece import SPECIAL_TOKENS, wordpiece

PIECES = [*SPECIAL_TOKENS.values(), "play", "##ing", "cat", "dog", "##s", ".", "[", "]", "sep", "e"]
TOKENIZER = wordpiece({piece: index for index, piece in enumerate(PIECES)}, lowercase=True)


def corpus_of(folder, text, name="corpus.txt", codes=False, **options):
    (folder / name).write_text(text, encoding="utf-8")
    return Corpus.of([folder / name], CorpusOptions(**options), codes=codes)


def store_of(folder, text, tokenizer=TOKENIZER, **options):
    return open_store(corpus_of(folder, text, **options), tokenizer, folder / "cache")


def spelled(store, tokenizer=TOKENIZER):
    return " ".join(map(tokenizer.id_to_token, store.ids))


def word_level(words, unknown="none"):
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(["[SEP]", *words])}, unknown))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["[SEP]"])
    return tokenizer


def test_values_worked_by_hand(tmp_path):
    store = store_of(tmp_path, "Playing cat. Cat.\n\ncat dogS\n\n\x07\n\ncat dog\n\ncat")
    assert spelled(store) == "play ##ing cat . cat . cat dog ##s cat dog cat"
    assert (store.flags & CAPITAL > 0).tolist() == [1, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0]
    assert (store.flags & WORD_START > 0).tolist() == [1, 0, 1, 1, 1, 1, 1, 1, 0, 1, 1, 1]
    assert store.sentences.tolist() == [0, 4, 6, 9, 11, 12]
    assert store.documents.tolist() == [0, 2, 3, 4, 5]
    chosen = [PIECES.index(piece) for piece in ("play", "dog", "cat", "sep")]
    assert store.idf[chosen] == pytest.approx([math.log(4), math.log(2), 0, 0])
    assert store.counts[chosen].tolist() == [1, 2, 5, 0]
    assert [each.tolist() for each in store.term_counts(0)] == [[5, 6, 7, 10], [1, 1, 2, 2]]
    assert type(store.ids) is np.ndarray and store.ids.dtype == np.uint16 and not store.ids.flags.writeable


WORD = st.sampled_from(["Playing", "playINGs", "cat", "Dogs.", "É", "😀", "\x07", "İ"])
SENTENCE = st.lists(WORD, min_size=1, max_size=4).map(" ".join)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.lists(st.lists(SENTENCE, min_size=1, max_size=5), max_size=5), st.integers(1, 6))
def test_the_store_equals_plain_python_wherever_batches_end(texts, batch):
    texts = [*texts, ["cat"]]
    with TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "CHUNK_ROWS", batch)
        store = store_of(Path(folder), "\n\n".join(map("\n".join, texts)), sentences="lines")

    def tokens(text):
        row = TOKENIZER.encode(text, add_special_tokens=False)
        capitals = [any(map(str.isupper, text[start:end])) for start, end in row.offsets]
        starts = [not token.startswith("##") for token in row.tokens]
        return [(i, CAPITAL * c + WORD_START * s) for i, c, s in zip(row.ids, capitals, starts, strict=True)]

    expected = list(filter(None, (list(filter(None, map(tokens, document))) for document in texts)))
    pairs = list(zip(store.ids.tolist(), store.flags.tolist(), strict=True))
    sentences = [pairs[start:end] for start, end in pairwise(store.sentences)]
    assert [sentences[start:end] for start, end in pairwise(store.documents)] == expected
    counts = [Counter(piece for sentence in document for piece, _ in sentence) for document in expected]
    for document, count in enumerate(counts):
        assert list(zip(*store.term_counts(document), strict=True)) == sorted(count.items())
    assert store.counts.tolist() == [sum(count[piece] for count in counts) for piece in range(len(PIECES))]
    holders = [sum(piece in count for count in counts) for piece in range(len(PIECES))]
    assert store.idf == pytest.approx([math.log(len(counts) / each) if each else 0 for each in holders])


def test_text_never_becomes_a_special_token(tmp_path):
    assert spelled(store_of(tmp_path, "cat [SEP]")) == "cat [ sep ]"
    words = word_level(["cat", "?"], "?")
    assert spelled(store_of(tmp_path, "cat [SEP]", words), words) == "cat ?"


@pytest.mark.parametrize("unknown", ["<unk>", "[UNK]"])
def test_a_word_lists_unknown_token_is_one_token_as_in_fine_tuning(tmp_path, unknown):
    words, text = word_tokenizer(["cat", unknown, "unk"]), f"cat {unknown} cat"
    assert store_of(tmp_path, text, words).ids.tolist() == words.encode(text).ids[1:-1] == [4, 5, 4]


def test_byte_level_sentences_keep_their_space(tmp_path):
    tokenizer = Tokenizer(models.BPE({"A": 0, "Ġ": 1, "!": 2, "ĠA": 3}, [("Ġ", "A")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    assert spelled(store_of(tmp_path, "A! A!\n\nA!", tokenizer), tokenizer) == "A ! ĠA ! A !"


def test_ids_beyond_16_bits(tmp_path):
    assert store_of(tmp_path, "65535 0", word_level(map(str, range(2**16)))).ids.tolist() == [65536, 1]


@pytest.mark.parametrize("code", ["9", "[SEP]"])
def test_an_unknown_code_names_its_row(tmp_path, code):
    with pytest.raises(InputError) as error:
        store_of(tmp_path, f"pid,NOTE_TEXT\n1,4 5\n2,5 {code} 4\n", word_level("45"), name="notes.csv", codes=True)
    assert f"notes.csv, line 3: '{code}' is not one of the model's codes, which go from 4 to 5" in str(error.value)
    assert not list((tmp_path / "cache").glob("*[!k]"))  # only a lock


def test_many_unknown_tokens_are_reported(tmp_path, caplog):
    store_of(tmp_path, "cat " * 24 + "zebra")
    assert not caplog.messages
    store_of(tmp_path, "cat " * 9 + "zebra")
    assert "10% of the tokens are unknown" in caplog.text


@pytest.mark.parametrize("text", ["", " \n\n", "\x07"])
def test_a_corpus_without_text_is_refused(tmp_path, text):
    with pytest.raises(InputError, match="has no text"):
        store_of(tmp_path, text)


def test_the_fingerprint_is_of_contents_and_reading(tmp_path):
    def fingerprint(text="text\ncat", name="a.txt", **options):
        return corpus_of(tmp_path, text, name, **options).fingerprint

    assert fingerprint() == fingerprint(name="b.md", documents="blocks", max_length=9, store="elsewhere")
    assert fingerprint(codes=True) != fingerprint(sentences="lines")
    changes = [{}, {"text": "text\ndog"}, {"documents": "files"}, {"sentences": "lines"}, {"encoding": "cp1252"}]
    changes += [{"name": "a.csv"}, {"name": "a.csv", "no_header": True}]
    found = {fingerprint(**change) for change in changes}
    found.add(Corpus.of([tmp_path / "a.csv"], CorpusOptions(text=1)).fingerprint)
    assert len(found) == len(changes) + 1


def test_a_store_is_reused_for_the_same_tokenizer_whatever_its_cut(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    cutting = Tokenizer.from_str(TOKENIZER.to_str())
    cutting.enable_truncation(3)
    cutting.enable_padding(length=9)
    first = store_of(tmp_path, "cat cat cat cat", cutting)
    assert len(first.ids) == 4 and cutting.truncation and "reused from" not in caplog.text
    store_of(tmp_path, "cat cat cat cat")
    assert f"1 document, 1 sentence, 4 tokens, reused from {first.folder}" in caplog.text
    assert store_of(tmp_path, "cat cat cat cat", word_level(["cat"])).ids.tolist() == [1] * 4


def test_the_default_cache_is_private(tmp_path):
    folder = open_store(corpus_of(tmp_path, "cat"), TOKENIZER, None).folder
    assert folder.parent == Path(os.environ["XDG_CACHE_HOME"], "bertsmith/corpora")
    assert folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(("name", "left"), [("ids.bin", b"1"), ("store.json", b"{"), ("store.json", b"{}")])
def test_a_damaged_store_is_rebuilt(tmp_path, caplog, name, left):
    (store_of(tmp_path, "cat dog").folder / name).write_bytes(left)
    assert spelled(store_of(tmp_path, "cat dog")) == "cat dog"
    assert f"is damaged ({name}" in caplog.text


def test_a_newer_format_is_refused(tmp_path):
    (store_of(tmp_path, "cat").folder / "store.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(InputError, match="Upgrade bertsmith"):
        store_of(tmp_path, "cat")


def test_a_file_that_changed_is_not_stored_under_its_old_fingerprint(tmp_path):
    corpus = corpus_of(tmp_path, "cat")
    (tmp_path / "corpus.txt").write_text("dog dog")
    with pytest.raises(InputError, match="changed while"):
        open_store(corpus, TOKENIZER, tmp_path / "cache")
    assert spelled(store_of(tmp_path, "cat")) == "cat"


def test_a_cache_that_cannot_be_made_names_the_option(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(InputError, match="--store"):
        store_of(tmp_path, "cat")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr("bertsmith.pretraining.corpus.store_writer.array_file", lambda *_: Path("/dev/full"))
    with pytest.raises(OSError, match="no room") as error:
        store_of(tmp_path, "cat")
    assert error.value.errno == errno.ENOSPC and not list((tmp_path / "cache").glob(".*.partial"))


STALLING = """
import pickle, sys
from bertsmith.pretraining.corpus import store_writer as store_building
from bertsmith.pretraining.corpus import store_writer
store_writer.write_sizes = lambda *_: (print(flush=True), sys.stdin.read())
store_building.open_store(*pickle.load(sys.stdin.buffer))
"""


@pytest.mark.parametrize("same", [True, False])
def test_what_a_killed_build_leaves_is_removed(tmp_path, same):
    corpus, cache = corpus_of(tmp_path, "cat dog", "killed.txt"), tmp_path / "cache"
    with subprocess.Popen([sys.executable, "-c", STALLING], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            process.stdin.write(pickle.dumps((corpus, TOKENIZER, cache)))
            process.stdin.flush()
            assert process.stdout.readline()
            store_of(tmp_path, "play")
            assert list(cache.glob(".*.partial/*/ids.bin"))  # a build that is running is left alone
        finally:
            process.kill()
    text = "cat dog" if same else "dog"
    assert spelled(store_of(tmp_path, text)) == text
    assert not list(cache.glob(".*.partial"))


def test_callers_at_the_same_time_build_once(tmp_path, monkeypatch):
    builds, write = [], store_building.write_store
    monkeypatch.setattr(store_building, "write_store", lambda *given: builds.append(1) or write(*given))
    corpus = corpus_of(tmp_path, "Cat dog. " * 3000)
    with ThreadPoolExecutor(4) as pool:  # each takes the lock through a file of its own, as processes do
        stores = list(pool.map(lambda _: open_store(corpus, TOKENIZER, tmp_path / "cache"), range(4)))
    assert builds == [1] and [len(store.ids) for store in stores] == [9000] * 4
