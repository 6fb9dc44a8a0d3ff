"""Rows in memory give what the same rows give as a file."""

import csv
import datetime
import json
import tempfile
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch

import bertsmith
from bertsmith import InputError
from bertsmith.api.verb import extract_rows
from bertsmith.data.formats.records import write_records
from tests import faults, tiny
from tests.finetuning.test_start_model import save_spelling_model

CLASSES = datasets.ClassLabel(names=tiny.LABELS[::-1])


def dicts(table):
    with table.open() as file:
        return list(csv.DictReader(file))


def dataset(table):
    return datasets.Dataset.from_list(dicts(table)).cast_column("label", CLASSES).with_format("torch")


def stream(table):
    return dataset(table).to_iterable_dataset()


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize("form", [dicts, pd.read_csv, dataset, stream, lambda table: iter(dicts(table))])
def test_each_form_is_read_as_the_file(form, exported, unseen_table):
    for verb in (bertsmith.evaluate, bertsmith.predict):
        assert verb(exported, form(unseen_table), encoding="utf-16") == verb(exported, unseen_table)


def test_training_ends_as_from_files_and_resumes_from_another_form(encoder, table, unseen_table, tmp_path):
    options = {"model": encoder, "steps": 8, "lr": 2e-3, "head_init": "random", "out": tmp_path / "rows"}
    files = bertsmith.finetune(table, eval=[unseen_table, table], test=table, **options | {"out": tmp_path / "files"})
    with faults.before(faults.STEP, 4, faults.interrupt), pytest.raises(KeyboardInterrupt):
        bertsmith.finetune(dicts(table), eval=[dataset(unseen_table), table], test=dicts(table), **options)
    with pytest.raises(InputError, match="the data input differs"):
        bertsmith.finetune(dicts(table)[1:], eval=[unseen_table, table], test=table, **options)
    with faults.before(faults.STEP, 5, faults.forbid):
        rows = bertsmith.finetune(pd.read_csv(table), eval=[dicts(unseen_table), table], test=stream(table), **options)
    assert weights(tmp_path / "rows") == weights(tmp_path / "files")
    assert rows.metrics_by_file == {"eval 1 (in memory)": files.metrics, str(table): files.test_metrics}
    assert json.loads((tmp_path / "rows/run.json").read_text())["options"]["data"] == "data (in memory)"


def test_check_embed_and_compress(tuned, unseen_table, tmp_path):
    frame = pd.read_csv(unseen_table)
    ours, theirs = (vars(bertsmith.check(data, model=tuned)) | {"warnings": []} for data in (frame, unseen_table))
    assert ours == theirs
    (recipe := tmp_path / "recipe.yaml").write_text("rounds: [{heads: [2, 2, 2], steps: 2}]")
    for name, data in (("rows", frame), ("file", unseen_table)):
        bertsmith.embed(tuned, data, out=tmp_path / f"{name}.jsonl")
        bertsmith.compress(tuned, data, out=tmp_path / name, unlabelled=data, recipe=recipe)
    assert (tmp_path / "rows.jsonl").read_text() == (tmp_path / "file.jsonl").read_text()
    assert weights(tmp_path / "rows") == weights(tmp_path / "file")


def test_texts_are_a_corpus_and_resume(tmp_path):
    texts = [text for text, _ in tiny.rows(200, longest=20)]
    texts, others = texts[:160], texts[160:]
    file, held_out = (
        tiny.write_table(tmp_path / name, zip(rows), header=["text"])
        for name, rows in (("corpus.csv", texts), ("eval.csv", others))
    )
    options = {"size": "tiny", "steps": 3, "max_length": 16, "batch_size": 4, "out": tmp_path / "rows"}
    bertsmith.pretrain(file, eval=held_out, **options | {"out": tmp_path / "file"})
    with faults.before(faults.STEP, 2, faults.interrupt), pytest.raises(KeyboardInterrupt):
        bertsmith.pretrain(texts, eval=others, **options)
    with faults.before(faults.STEP, 2, faults.forbid):
        bertsmith.pretrain(pd.Series(texts), eval=np.array(others), **options)
    assert weights(tmp_path / "rows") == weights(tmp_path / "file")


@pytest.mark.parametrize(
    ("corpus", "expected"),
    [
        (["A first text.", "", ".", "x " * 5000, None], "corpus (in memory)"),
        (["今天天气很好", "明天下雨"], "corpus (in memory)"),
        ([{"text": "one"}], "corpus (in memory)"),
        (["mistyped", "my notes.txt"], ["mistyped", "my notes.txt"]),
        (["my notes"], ["my notes"]),
        ([Path("my book"), ["one", "two"]], [Path("my book"), "corpus 2 (in memory)"]),
        ("A text that is taken for a path.", "A text that is taken for a path."),
        ([], []),
    ],
)
def test_a_list_of_strings_is_texts_unless_it_looks_like_paths(corpus, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my notes").mkdir()
    assert extract_rows({"corpus": corpus})[0] == {"corpus": expected}


def written(rows, folder):
    write_records(rows, folder / "rows.jsonl", "data")
    with (folder / "rows.jsonl").open(encoding="utf-8") as file:
        return [json.loads(line, parse_constant=lambda _: None) for line in file]


def test_values_of_frames(tmp_path):
    frame = pd.DataFrame(
        {
            "text": ["a\u2028b\n", None],
            0: np.array([0.1, np.nan], np.float32),
            "count": pd.array([2**60 + 1, None], "Int64"),
            "kind": pd.Categorical(["x", None]),
            "day": pd.to_datetime(["2024-01-02", None]),
            "tags": [np.array(["B", "O"]), {"b", "a"}],
            "other": [b"\0", torch.tensor([1])],
            "mixed": [np.True_, datetime.date(2024, 1, 2)],
        }
    ).rename_axis("id")
    assert [list(row.values()) for row in written(frame, tmp_path)] == [
        ["a\u2028b\n", 0.1, 2**60 + 1, "x", "2024-01-02 00:00:00", ["B", "O"], {"python": "bytes"}, True, 0],
        [None, None, None, None, None, ["a", "b"], [1], "2024-01-02", 1],
    ]


def test_class_ids_of_datasets_become_names(tmp_path):
    features = datasets.Features(label=CLASSES, tags=datasets.List(CLASSES), score=datasets.Value("float32"))
    columns = {"label": [0, -1, 1], "tags": [[2, 0], None, []], "score": [3.8, None, 0]}
    assert written(datasets.Dataset.from_dict(columns, features).select([1, 0]), tmp_path) == [
        {"label": None, "tags": None, "score": None},
        {"label": "fruit", "tags": ["animal", "fruit"], "score": 3.8},
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], r"data \(in memory\) has no rows"),
        ([("cat", "animal")], "row 1 is a tuple"),
        ({"text": ["cat"]}, "is a dict. Give a list"),
        ({"cat", "dog"}, "is a set"),
        (datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": ["cat"]})), "splits train. Choose one"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "several columns named 'text'"),
        ([{"text": "cat"}, {"text": object()}], r"data \(in memory\), row 2: 'text' holds an object"),
        (["cat", "\ud800"], "row 2: 'text' holds half of a surrogate pair"),
        ([{"text": "cat", "more": {(1, 2): 3}}], "row 1: keys must be"),
        (7, "--data 7"),
    ],
)
def test_wrong_rows_are_named_and_leave_nothing_behind(exported, data, message, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(InputError, match=message):
        bertsmith.predict(exported, data)
    assert not list(tmp_path.iterdir())


def test_the_manual_runs(tmp_path, monkeypatch, capsys):
    save_spelling_model(encoder := tmp_path / "encoder", [])
    root = Path(__file__).parents[2]
    code = (root / "docs/python.md").read_text(encoding="utf-8").split("```")[1].removeprefix("python")
    monkeypatch.chdir(tmp_path)
    exec(code.replace("examples/", f"{root}/examples/").replace("epochs=3", f"steps=1, model='{encoder}'"), {})
    assert "score" in capsys.readouterr().out
