import json
import logging
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import transformers

from bertsmith.errors import InputError
from bertsmith.options import CorpusOptions
from bertsmith.pretraining.corpus.corpus import Corpus
from bertsmith.pretraining.vocab import wordpiece
from bertsmith.pretraining.vocab.tokenizer import load_tokenizer, train_tokenizer
from tests import tiny

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


@pytest.fixture
def corpus(tmp_path):
    """Random words, so that many merges tie."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=5)) for _ in range(300)]
    (tmp_path / "corpus.txt").write_text(" ".join([*words, *words, "Café, 你好 w x y z."]), encoding="utf-8")
    return Corpus.of([tmp_path / "corpus.txt"], CorpusOptions())


def reopened(folder, tokenizer, settings):
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return transformers.AutoTokenizer.from_pretrained(folder)


def test_a_trained_tokenizer_is_berts(corpus, tmp_path):
    tokenizer, settings = train_tokenizer(corpus, 200, tmp_path / "cache")
    assert tokenizer.get_vocab_size() == 200 and [tokenizer.id_to_token(index) for index in range(5)] == SPECIAL
    pair = ("CAFÉ, ##a [MASK]", "你好 abcde")
    ours, theirs = tokenizer.encode(*pair), reopened(tmp_path / "saved", tokenizer, settings)(*pair)
    assert (ours.ids, ours.type_ids) == (theirs["input_ids"], theirs["token_type_ids"])
    assert (ours.ids[0], ours.ids[-1], ours.type_ids[-1]) == (2, 3, 1)
    assert tokenizer.decode(tokenizer.encode("CAFÉ, zyx").ids) == "cafe, zyx"


@pytest.mark.parametrize("size", [200, 46])  # the second has room for only some of the equally rare characters
def test_training_is_the_same_in_another_process(corpus, tmp_path, size):
    code = (
        "import sys; from bertsmith.pretraining.vocab.wordpiece import train_wordpiece; "
        f"print(ascii(train_wordpiece([sys.stdin.buffer.read().decode()], {size}).to_str()))"
    )
    other = subprocess.check_output([sys.executable, "-c", code], input=corpus.files[0].path.read_bytes())
    assert other.decode().strip() == ascii(train_tokenizer(corpus, size, tmp_path / "cache")[0].to_str())


def test_a_small_vocabulary_loses_rare_characters_or_is_refused(corpus, tmp_path, caplog):
    assert train_tokenizer(corpus, 46, tmp_path / "cache")[0].get_vocab_size() <= 46
    assert "leaves out 3 rare characters" in caplog.text
    with pytest.raises(InputError, match=r"--vocab-size 20 has no room.*need 49"):
        train_tokenizer(corpus, 20, tmp_path / "cache")


def test_a_trained_tokenizer_is_reused_unless_damaged(corpus, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    first, second = (train_tokenizer(corpus, 99, tmp_path / "cache")[0] for _ in range(2))
    assert caplog.text.count("Training") == 1
    next(tmp_path.glob("cache/*/tokenizer.json")).write_text("{")
    assert first.to_str() == second.to_str() == train_tokenizer(corpus, 99, tmp_path / "cache")[0].to_str()
    assert "damaged" in caplog.text


def test_the_sample_is_bounded_and_spread(monkeypatch):
    monkeypatch.setattr(wordpiece, "SAMPLE_CHARACTERS", 2000 * (5 + wordpiece.TEXT_OVERHEAD))
    sample = np.array(wordpiece.sample_uniformly(f"{number:05}" for number in range(50_000)), int)
    assert 1400 < len(sample) <= 2000
    assert np.bincount(sample // 10_000) / len(sample) == pytest.approx([0.2] * 5, abs=0.04)


def test_a_folder_needs_no_model(encoder, tmp_path):
    for file in encoder.glob("tokenizer*"):
        shutil.copy(file, tmp_path)
    for location in (encoder, tmp_path, tmp_path / "tokenizer.json"):
        tokenizer, settings = load_tokenizer(location)
        assert tokenizer.encode("cat").ids == [0, tiny.WORDS.index("cat"), 2] and settings["pad_token"] == "[PAD]"


@pytest.mark.parametrize(("more", "expected"), [([], 5), (["C", "Cat"], 7)])
def test_bare_files(tmp_path, more, expected):
    (tmp_path / "vocab.txt").write_bytes("\r\n".join([*SPECIAL, "cat", *more, ""]).encode("utf-8-sig"))
    load_tokenizer(tmp_path)[0].save(str(tmp_path / "mine.json"))
    for name in ("vocab.txt", "mine.json"):
        tokenizer, settings = load_tokenizer(tmp_path / name)
        theirs = reopened(tmp_path / f"from-{name}", tokenizer, settings)
        assert tokenizer.encode("Cat").ids == theirs("Cat")["input_ids"] == [2, expected, 3]
        assert theirs.mask_token_id == 4


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("vocab.txt", "cat\ndog", "lacks .PAD"),
        ("vocab.txt", "\n".join([*SPECIAL, "cat", "dog", "cat"]), "line 6: this piece comes again"),
        ("a.json", "{}", "is not a tokenizer"),
        ("a.json", tiny.tokenizer("bert").backend_tokenizer.to_str(), "neither BERT's special tokens"),
        ("tokenizer.json", None, "no tokenizer file"),
        ("", None, "has no tokenizer"),
    ],
    ids=["specials", "twice", "json", "roles", "missing", "empty"],
)
def test_bad_tokenizers_are_refused(tmp_path, name, content, message):
    if content:
        (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        load_tokenizer(tmp_path / name)
