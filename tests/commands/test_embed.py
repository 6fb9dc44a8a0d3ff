import csv
import io
import json
import logging
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers

import bertsmith
from bertsmith import InputError
from bertsmith.commands import embed as command
from bertsmith.commands.embed import embed
from tests import tiny

TEXTS = [text for text, _ in tiny.rows(100, longest=30)] + ["", "cat"]


def expected(folder, texts, pooling="mean"):
    inputs = tiny.oracle_inputs(folder, texts)
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(folder).eval()(**inputs).last_hidden_state
    real = inputs.attention_mask[..., None]
    return pytest.approx(
        (states[:, 0] if pooling == "first" else (states * real).sum(1) / real.sum(1)).numpy(), abs=1e-4
    )


def written(out):
    """The other columns as dicts, and the vectors."""
    if out.suffix == ".npy":
        with out.with_suffix(".rows.csv").open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file)), np.load(out)
    rows = pq.read_table(out).to_pylist() if out.suffix == ".parquet" else list(map(json.loads, out.open()))
    return rows, np.array([row.pop("embedding") for row in rows], np.float32)


@pytest.fixture
def notes(tmp_path):
    return tiny.write_table(tmp_path / "notes.csv", [(f"{n:03}", text) for n, text in enumerate(TEXTS)], ("id", "text"))


@pytest.mark.parametrize("pooling", ["mean", "first"])
def test_pairs_get_transformers_states(family_folder, tmp_path, pooling):
    data = tiny.write_table(tmp_path / "a.csv", tiny.pairs(), ("x", "y"))
    embed(family_folder, data, out=tmp_path / "a.npy", text=["x", "y"], pooling=pooling, device="cpu")
    assert np.load(tmp_path / "a.npy") == expected(family_folder, tiny.pairs(), pooling)
    assert not (tmp_path / "a.rows.csv").exists()


def test_every_format_has_the_same_rows_in_order(encoder, notes, tmp_path):
    outs = [tmp_path / name for name in ("a.npy", "a.parquet", "a.jsonl")]
    for out in outs:
        result = embed(encoder, notes, out=out, device="cpu")
        assert (result.examples, result.dimensions, result.pooling) == (102, 32, "mean")
        rows, vectors = written(out)
        assert rows == [{"id": f"{n:03}"} for n in range(102)]
        np.testing.assert_array_equal(vectors, np.load(outs[0]), strict=True)
    assert vectors == expected(encoder, list(zip(TEXTS)))
    assert pq.read_schema(outs[1]).field("embedding").type == pa.list_(pa.float32(), 32)


def test_a_model_of_pairs_finds_its_columns_and_takes_one_text_too(encoder, tmp_path):
    rows = [(*pair, "ab"[n % 2]) for n, pair in enumerate(tiny.pairs())]
    data, model = tiny.write_table(tmp_path / "a.csv", rows, ("x", "y", "label")), tmp_path / "model"
    bertsmith.finetune(data, model=encoder, out=model, text=["x", "y"], steps=0)
    embed(model, data, out=tmp_path / "pairs.npy")
    assert np.load(tmp_path / "pairs.npy") == expected(encoder, tiny.pairs())
    embed(model, data, out=tmp_path / "one.npy", text="y")
    assert np.load(tmp_path / "one.npy") == expected(encoder, [pair[1:] for pair in tiny.pairs()])


def test_a_tagger_embeds_lists_of_words(tmp_path):
    model = tiny.save(tmp_path / "model", kind=transformers.AutoModelForTokenClassification)
    (tmp_path / "a.jsonl").write_text('{"tokens": ["red", "fox"]}')
    embed(model, tmp_path / "a.jsonl", out=tmp_path / "a.npy")
    assert np.load(tmp_path / "a.npy") == expected(model, [("red fox",)])


def test_standard_input_with_progress_and_one_warning_of_cuts(encoder, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "bertsmith")
    monkeypatch.setattr(command, "SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"cat dog fox\ncat dog\n" * 20)))
    embed(encoder, "-", out=tmp_path / "a.npy", max_length=4)
    assert np.load(tmp_path / "a.npy") == expected(encoder, [("cat dog",)] * 40)
    assert caplog.text.count("are cut") == 1 and "20 of 40 rows" in caplog.text and "16 rows so far" in caplog.text


def test_names_that_collide_lose_no_cells(encoder, tmp_path, caplog):
    data = tiny.write_table(
        tmp_path / "a.csv", [("p", "q", "r", "s", "t", "cat")], ("", "a", "A", "A_3", "embedding", "text")
    )
    embed(encoder, data, out=tmp_path / "a.parquet")
    assert written(tmp_path / "a.parquet")[0] == [
        {"column_1": "p", "a": "q", "A_4": "r", "A_3": "s", "embedding_5": "t"}
    ]
    assert "'column_1', 'A_4', 'embedding_5'" in caplog.text


@pytest.mark.parametrize(
    ("name", "tags", "formula"),
    [("o.jsonl", ["a b", "c"], "=1"), ("o.parquet", '["a b", "c"]', "=1"), ("o.npy", '["a b", "c"]', "'=1")],
)
def test_lists_objects_and_formulas(encoder, tmp_path, caplog, name, tags, formula):
    (tmp_path / "a.jsonl").write_text('{"text": "cat", "tags": ["a b", "c"], "meta": {"a": 1}, "sum": "=1"}\n' * 2)
    embed(encoder, tmp_path / "a.jsonl", out=tmp_path / name)
    assert written(tmp_path / name)[0] == [{"tags": tags, "meta": "", "sum": formula}] * 2
    assert caplog.text.count("'meta' holds an object") == 1


@pytest.mark.parametrize("name", ["a.npy", "a.parquet", "a.jsonl"])
def test_a_table_without_rows(encoder, tmp_path, name):
    assert embed(encoder, tiny.write_table(tmp_path / "a.csv", []), out=tmp_path / name).examples == 0
    assert written(tmp_path / name)[0] == []


def test_nothing_is_overwritten_unasked_and_the_input_never(encoder, notes, tmp_path):
    with pytest.raises(InputError, match=r"ends in \.npy or \.parquet or \.jsonl"):
        embed(encoder, notes, out=tmp_path / "a.csv")
    beside = tiny.write_table(tmp_path / "a.rows.csv", tiny.rows(3))
    before = beside.read_bytes()
    with pytest.raises(InputError, match=r"a\.rows\.csv, which exists"):
        embed(encoder, notes, out=tmp_path / "a.npy")
    with pytest.raises(InputError, match="which is the input"):
        embed(encoder, beside, out=tmp_path / "a.npy", overwrite=True)
    assert beside.read_bytes() == before
    embed(encoder, notes, out=tmp_path / "a.npy", overwrite=True)
    assert len(written(tmp_path / "a.npy")[0]) == 102


def test_a_late_fault_leaves_no_file(encoder, tmp_path):
    data = tiny.write_table(tmp_path / "a.csv", [*tiny.rows(300), ["ragged"]])
    with pytest.raises(InputError, match="line 302"):
        embed(encoder, data, out=tmp_path / "a.npy")
    assert list(tmp_path.iterdir()) == [data]
