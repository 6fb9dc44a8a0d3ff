import json
import os
import random
import re
from importlib import import_module
from pathlib import Path

import pytest

import bertsmith
from bertsmith.cli import main
from bertsmith.data import coverage
from bertsmith.data.tokens import with_word_cache
from bertsmith.inference.files import read_tokenizer
from tests import tiny

ROWS = [("cat", "a"), ("dog dog", "a"), ("", "a"), ("fig " * 9, "b"), ("cat", "b"), ("fig fig", "b"), ("dog dog", "a")]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_table(Path("train.csv"), ROWS)
    tiny.write_table(Path("dev.csv"), [("cat", "a"), ("owl", "c"), ("pear", "b")])
    tiny.write_table(Path("test.csv"), [("plum", "b")])
    return {"eval": "dev.csv", "test": "test.csv", "max_length": 8}


def test_what_is_found(files, encoder):
    result = bertsmith.check("train.csv", model=encoder, **files)
    assert (result.examples, result.left_out, result.task, result.labels) == (6, 1, "classification", {"a": 3, "b": 3})
    assert (result.duplicates, result.conflicts, result.overlap) == (2, 1, {"dev.csv": 1, "test.csv": 0})
    assert (result.tokens, result.share_too_long) == ({"median": 4, "p95": 11, "longest": 11, "limit": 8}, 1 / 6)
    expected = [
        "(line 4)",
        "no class 'c'",
        "(lines 6, 8)",
        "lines 2, 6",
        "1 of 3 rows overlap",
        "1 of 6 rows are longer",
    ]
    assert [part for part, warning in zip(expected, result.warnings, strict=True) if part not in warning] == []


def test_training_gives_the_same_warnings(files, encoder, caplog):
    expected = bertsmith.check("train.csv", model=encoder, **files).warnings
    caplog.clear()
    bertsmith.finetune("train.csv", out="out", model=encoder, steps=0, **files)
    assert sorted(each for each in caplog.messages if not each.startswith("Failed")) == sorted(expected)


def test_what_training_would_refuse_is_still_described(tmp_path, encoder):
    result = bertsmith.check(tiny.write_table(tmp_path / "a.csv", ROWS[:2]), model=encoder)
    assert result.labels == {"a": 2}
    assert "only one class" in result.warnings[0]


def test_split_texts_are_measured_as_pairs(files, encoder):
    whole, split = (bertsmith.check("train.csv", model=encoder, split_text=count) for count in (None, 2))
    assert split.tokens["longest"] == whole.tokens["longest"] + 1  # a second [SEP]
    pairs = tiny.write_table(Path("pairs.csv"), [("cat", *row) for row in ROWS], ("text1", "text2", "label"))
    with pytest.raises(bertsmith.InputError, match="cuts single texts"):
        bertsmith.check(pairs, model=encoder, split_text=2)


def test_without_the_default_model_only_lengths_are_missing(files, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "empty")
    result = bertsmith.check("train.csv")
    assert (result.examples, result.tokens) == (6, None)
    assert "were not measured" in result.warnings[-1]


def test_the_command(files, encoder, capsys):
    assert main(["check", "train.csv", "--model", str(encoder), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["labels"] == {"a": 3, "b": 3}
    assert main(["check", "train.csv", "--model", str(encoder)]) == 0
    assert "longest 11" in capsys.readouterr().out


def test_a_share_of_several_labels_is_one_of_rows(encoder, capsys):
    assert main(["check", str(Path(__file__).parents[1] / "data/cases/onehot.csv"), "--model", str(encoder)]) == 0
    assert re.search(r"shipping +15 +53\.6%", capsys.readouterr().out)


def test_a_sample_misses_no_long_row(tmp_path, encoder, monkeypatch):
    rows = [*tiny.rows(300), ("fig " * 20, "a"), ("ox " * 30, "a"), ("語 " * 12, "a")]
    path = tiny.write_table(tmp_path / "a.csv", rows)
    whole = bertsmith.check(path, model=encoder, max_length=12)
    monkeypatch.setattr(import_module("bertsmith.api.check"), "SAMPLE_ROWS", 20)
    sampled = bertsmith.check(path, model=encoder, max_length=12)
    assert (sampled.tokens["longest"], sampled.share_too_long) == (whole.tokens["longest"], whole.share_too_long)
    assert sampled.warnings == whole.warnings


@pytest.mark.parametrize("width", [1, 2])
def test_counting_by_words_gives_the_tokenizers_lengths(encoder, monkeypatch, width):
    monkeypatch.setattr(coverage, "CHUNK_CHARACTERS", 40)
    monkeypatch.setattr(coverage, "MAX_COUNTED_WORDS", 5)
    tokenizer, chance = read_tokenizer(encoder), random.Random(0)
    tokenizer.no_truncation()
    parts = ["cat", "dog", " ", "  ", "\n", "é", "語", ",", "[SEP]", "zq", "", "CAT", "a" * 101]
    texts = [tuple("".join(chance.choices(parts, k=chance.randrange(30))) for _ in range(width)) for _ in range(200)]
    expected = [len(tokenizer.encode(*text)) for text in texts]
    assert coverage.count_tokens(with_word_cache(tokenizer), texts).tolist() == expected


def test_a_model_joins_the_fields_that_it_was_trained_on(tmp_path, encoder):
    rows = [("cat", "", "a"), ("", "dog fig", "b"), ("owl", "pear", "a"), ("plum", "fig", "b")] * 2
    path = tiny.write_table(tmp_path / "a.csv", rows, ("Subject", "Body", "label"))
    out = tmp_path / "out"
    bertsmith.finetune(path, out=out, model=encoder, eval=path, steps=2)
    stored = json.loads((out / "bertsmith.json").read_text())
    assert (stored["columns"]["text"], stored["format_version"]) == (["Subject+Body"], 3)
    texts = ["cat", "dog fig", "owl\n\npear", "plum\n\nfig"] * 2
    expected = [pytest.approx(each.score) for each in bertsmith.load(out).predict(texts)]
    for data in (path, [{"text": text} for text in texts]):
        assert [each.score for each in bertsmith.predict(out, data)] == expected
    assert bertsmith.evaluate(out, path).examples == 8


@pytest.mark.skipif("BERTSMITH_DATA" not in os.environ, reason="needs the public data")
@pytest.mark.parametrize(
    ("file", "options", "examples", "task"),
    [
        ("glue/CoLA/dev.tsv", {"layout": "cola"}, 1043, "classification"),
        ("glue/MRPC/dev.tsv", {"layout": "mrpc"}, 408, "classification"),
        ("glue/QNLI/dev.tsv", {}, 5463, "classification"),
        ("glue/STS-B/dev.tsv", {}, 1500, "regression"),
        ("glue/STS-B/test.tsv", {"layout": "stsb"}, 1379, None),
        ("ag_news_csv/test.csv", {"layout": "ag-news"}, 7600, "classification"),
        ("trec/train_5500.label", {}, 5452, "classification"),
        ("goemotions/dev.tsv", {}, 5426, "multilabel"),
        ("glue/CoLA/dev.tsv", {"label": 2}, 1043, "classification"),
        ("smsa/valid_preprocess.tsv.gz", {}, 1260, "classification"),
        ("conll2003/eng.testb", {}, 3453, "tagging"),
        ("wnut17/emerging.test.annotated", {}, 1287, "tagging"),
        ("msra_ner/msra_test_bio", {}, 3442, "tagging"),
    ],
)
def test_public_files(encoder, file, options, examples, task):
    result = bertsmith.check(Path(os.environ["BERTSMITH_DATA"], file), model=encoder, **options)
    assert (result.examples, result.task) == (examples, task)
