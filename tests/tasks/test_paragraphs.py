"""A tagger that was trained on sentences, on text as people write it."""

import json
import shutil
import unicodedata

import numpy as np
import pytest
import transformers

import bertsmith
from tests import tiny

SENTENCES = ["the cat very old fox .", "my big dog a pear .", "a fig the small owl my red plum ."]


def write(path, rows):
    lines = ("".join(f"{word} {'B-X' if word in ('cat', 'fox', 'josé') else 'O'}\n" for word in row) for row in rows)
    path.write_text("\n".join(lines), encoding="utf-8")
    return path


def found(model, text):
    return [(each.label, each.start, each.end) for each in model.predict([text])[0].entities]


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    """Its weights are random, so its answers change with any change of context or position."""
    tags = dict(enumerate(["O", "B-X", "B-Y"]))
    return tiny.save(tmp_path_factory.mktemp("hub"), kind=transformers.AutoModelForTokenClassification, id2label=tags)


@pytest.fixture(scope="module")
def trained(encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagger")
    shutil.copytree(encoder, folder / "start")
    file = folder / "start/tokenizer.json"
    file.write_text(file.read_text(encoding="utf-8").replace('"unused0"', '"josé"'), encoding="utf-8")
    rng, words = np.random.default_rng(0), ["cat", "fox", "josé", "-", ".", *tiny.FILLERS]
    rows = [[*rng.choice([word for word in words if word != "."], rng.integers(2, 7)), "."] for _ in range(400)]
    bertsmith.finetune(write(folder / "a.conll", rows), out=folder / "out", model=folder / "start", steps=80, lr=3e-3)
    return folder / "out"


@pytest.mark.parametrize("count", [10, 100])
@pytest.mark.parametrize("as_words", [False, True])
def test_a_paragraph_has_the_entities_of_its_sentences(foreign, count, as_words):
    model, sentences, expected, start = bertsmith.load(foreign), (SENTENCES * count)[:count], [], 0
    for sentence, answer in zip(sentences, model.predict(sentences), strict=True):
        expected += [(each.label, start + each.start, start + each.end) for each in answer.entities]
        start += len(sentence) + 1
    text = " ".join(sentences)
    assert expected and found(model, text.split() if as_words else text) == expected


def test_a_blank_line_ends_a_sentence(foreign):
    model, title = bertsmith.load(foreign), "the cat very old fox"
    alone = found(model, title)
    assert alone and found(model, f"\n\n{title}\r\n\r\n{title}\n\n") == [
        (label, start + shift, end + shift) for shift in (2, len(title) + 6) for label, start, end in alone
    ]


def test_a_given_length_makes_a_foreign_tagger_read_that_much_at_once(foreign):
    text, oracle = " ".join(SENTENCES), transformers.AutoModelForTokenClassification.from_pretrained(foreign).eval()
    tags = oracle(**tiny.oracle_inputs(foreign, [(text,)])).logits[0, 1:-1].argmax(1).tolist()
    labels = [label for label, _, _ in found(bertsmith.load(foreign, max_length=64), text)]
    assert labels == [" XY"[tag] for tag in tags if tag]


def test_text_without_stops_is_read_in_windows_like_the_training_rows(trained):
    model, text = bertsmith.load(trained), "my cat a very old fox " * 40
    short = bertsmith.load(trained, max_length=10).predict(text)[0].entities
    assert len(short) == 80 and model.predict(text)[0].entities == short


@pytest.mark.parametrize(
    ("text", "expected"),
    [("my old-fox", ["fox"]), ("a cat.Then", ["cat"]), (unicodedata.normalize("NFD", "my josé"), ["jose\u0301"])],
)
def test_names_are_found_in_raw_text(trained, text, expected):
    assert [text[start:end] for _, start, end in found(bertsmith.load(trained), text)] == expected


def test_attached_punctuation_is_left_out_of_an_entity(trained, tmp_path):
    shutil.copytree(trained, tmp_path / "m")
    stored = json.loads((tmp_path / "m/bertsmith.json").read_text())
    stored["segmentation"]["forms"].append("a,")
    (tmp_path / "m/bertsmith.json").write_text(json.dumps(stored))
    assert found(bertsmith.load(tmp_path / "m"), "my cat, a fox.") == [("X", 3, 6), ("X", 10, 13)]


def test_a_folder_that_records_no_segmentation_is_read_by_sentence(trained, tmp_path):
    shutil.copytree(trained, tmp_path / "m")
    stored = json.loads((tmp_path / "m/bertsmith.json").read_text())
    del stored["segmentation"]
    (tmp_path / "m/bertsmith.json").write_text(json.dumps(stored))
    scores = [each.score for each in bertsmith.load(tmp_path / "m").predict("my cat. " * 50)[0].entities]
    assert scores == pytest.approx(scores[:1] * 50, abs=1e-5)


def test_a_tagger_of_chinese_words_finds_them_in_raw_text(encoder, tmp_path):
    shutil.copytree(encoder, tmp_path / "start")
    stored = json.loads((file := tmp_path / "start/tokenizer.json").read_text())
    for number, character in enumerate("北京我们去了"):
        stored["model"]["vocab"][character] = stored["model"]["vocab"].pop(f"unused{number}")
    stored["normalizer"] = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": True,
        "lowercase": False,
    }
    file.write_text(json.dumps(stored))
    rng, lines = np.random.default_rng(0), ["北京 B-LOC\n", "我们 O\n", "去了 O\n"]
    (data := tmp_path / "a.conll").write_text("\n".join("".join(rng.choice(lines, 5)) for _ in range(200)), "utf-8")
    result = bertsmith.finetune(data, out=tmp_path / "out", model=tmp_path / "start", steps=60, lr=3e-3)
    model = bertsmith.load(tmp_path / "out")
    assert result.metrics["f1"] == 1
    assert (found(model, "我们去了北京"), found(model, ["我们", "北京"])) == ([("LOC", 4, 6)], [("LOC", 3, 5)])
