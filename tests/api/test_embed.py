import csv
import io
import json
import logging
import sys
from datetime import date
from decimal import Decimal

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers

import bertsmith
from bertsmith import InputError, embed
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
    monkeypatch.setattr("bertsmith.inference.embedding.rows.SECONDS_BETWEEN_LINES", 0)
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


JSON_COLUMNS = {  # the first row's value, the last row's, and what Parquet makes of them
    "pid": (2**60 + 1, -7, "int64", None),
    "hash": (1, 2**64 - 1, "uint64", None),
    "dose": (1, 2.5, "double", None),
    "died": (None, True, "bool", None),
    "none": (None, None, "string", None),
    "zip": ("007", "12", "string", None),
    "blank": ("", 3, "int64", [None, 3]),
    "mixed": (1, "=x", "string", ["1", "=x"]),
    "wide": (2**60 + 1, 0.5, "string", [str(2**60 + 1), "0.5"]),
    "meta": ({"a": [1, None, "é"]}, [], "string", ['{"a": [1, null, "é"]}', "[]"]),
    "cut": ("\ud83d", "", "string", ["\\ud83d", ""]),
}


def test_the_values_of_json_keep_their_types_whichever_row_shows_them(encoder, tmp_path):
    first, last = ({name: column[at] for name, column in JSON_COLUMNS.items()} for at in (0, 1))
    records, data = [first] * 300 + [last], tmp_path / "a.jsonl"
    data.write_text("".join(json.dumps(record | {"text": "cat"}) + "\n" for record in records))
    for name in ("o.jsonl", "o.parquet", "o.npy"):
        embed(encoder, data, out=tmp_path / name)
    assert repr(written(tmp_path / "o.jsonl")[0]) == repr(records)
    table = pq.read_table(tmp_path / "o.parquet")
    for name, (*values, kind, changed) in JSON_COLUMNS.items():
        assert (str(table[name].type), table[name].take([0, 300]).to_pylist()) == (kind, changed or values)
    rows, vectors = written(tmp_path / "o.npy")
    assert [rows[-1][name] for name in ("pid", "died", "none", "mixed", "meta")] == ["-7", "true", "", "'=x", "[]"]
    np.testing.assert_array_equal(written(tmp_path / "o.parquet")[1], vectors, strict=True)
    assert len(list(tmp_path.iterdir())) == 5


PARQUET_COLUMNS = {  # with the value in JSON
    "dose": (pa.array([0.1], pa.float32()), 0.1),
    "nan": (pa.array([float("nan")]), None),
    "inf": (pa.array([float("inf")]), "inf"),
    "cost": (pa.array([Decimal("1.50")]), 1.5),
    "died": (pa.array([False]), False),
    "none": (pa.array([None], pa.string()), None),
    "time": (pa.array([1], pa.timestamp("ns", "Europe/Paris")), "1970-01-01 00:00:00.000000001Z"),
    "meta": (pa.array([{"days": [date(2020, 1, 2), None], "n": 1}]), {"days": ["2020-01-02", None], "n": 1}),
    "map": (pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())), [{"key": "a", "value": 1}]),
    "gaps": (pa.array([[None, {"a": None}, {"a": [1]}]]), [None, {"a": None}, {"a": [1]}]),
    "bytes": (pa.array([b"\xff"]), "ff"),
    "uuid": (pa.array([bytes(16)], pa.uuid()), "00000000-0000-0000-0000-000000000000"),
    "ward": (pa.array(["icu"]).dictionary_encode(), "icu"),
}


def test_the_columns_of_parquet_keep_their_types(encoder, tmp_path, monkeypatch):
    monkeypatch.setattr("bertsmith.data.formats.parquet.BATCH_ROWS", 7)
    table = pa.table({name: column for name, (column, _) in PARQUET_COLUMNS.items()}).take([0] * 30)
    table = table.add_column(0, "pid", pa.array(range(30), pa.int16()))
    pq.write_table(table.add_column(1, "text", [["cat"] * 30]), data := tmp_path / "a.parquet")
    for name in ("o.jsonl", "o.parquet"):
        embed(encoder, data, out=tmp_path / name)
    values = {name: value for name, (_, value) in PARQUET_COLUMNS.items()}
    assert repr(written(tmp_path / "o.jsonl")[0]) == repr([{"pid": pid} | values for pid in range(30)])
    found = pq.read_table(tmp_path / "o.parquet")
    assert found.drop(["nan", "ward", "embedding"]) == pq.read_table(data).drop(["nan", "ward", "text"])
    assert found["ward"].to_pylist() == ["icu"] * 30


def test_a_workbooks_numbers_stay_numbers(encoder, tmp_path):
    book = openpyxl.Workbook()
    for row in [("pid", "zip", "dose", "died", "text"), (1, "007", 2.5, True, "cat"), (2, "12", None, False, "dog")]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    embed(encoder, tmp_path / "a.xlsx", out=tmp_path / "o.parquet")
    rows = [tuple(row.values()) for row in written(tmp_path / "o.parquet")[0]]
    assert repr(rows) == "[(1, '007', 2.5, True), (2, '12', None, False)]"


def test_a_parquet_file_of_a_word_a_row_gives_lists(tmp_path):
    model = tiny.save(tmp_path / "model", kind=transformers.AutoModelForTokenClassification)
    pq.write_table(pa.table({"sentence_id": [1, 1], "word": ["red", "fox"]}), tmp_path / "a.parquet")
    embed(model, tmp_path / "a.parquet", out=tmp_path / "o.parquet")
    assert written(tmp_path / "o.parquet")[0] == [{"sentence_id": '["1", "1"]'}]


@pytest.mark.parametrize(("more", "key"), [('"late": 1', "late"), ('"ID": 2', "id")])
def test_a_key_that_is_no_column_gets_a_warning(encoder, tmp_path, caplog, more, key):
    (tmp_path / "a.jsonl").write_text('{"text": "cat", "id": 1}\n' * 200 + f'{{"text": "cat", "id": 1, {more}}}\n' * 2)
    embed(encoder, tmp_path / "a.jsonl", out=tmp_path / "o.npy")
    assert len(caplog.messages) == 1 and f"line 201: '{key}' is left out" in caplog.text


def test_a_value_that_is_nested_too_deeply_names_its_line(encoder, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "cat", "deep": ' + '{"a": ' * 600 + "1" + "}" * 601)
    with pytest.raises(InputError, match=r"line 1: .* too deeply"):
        embed(encoder, tmp_path / "a.jsonl", out=tmp_path / "o.jsonl")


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
    data = tiny.write_table(tmp_path / "a.csv", [*tiny.rows(300), ["a", "ragged", "row"]])
    with pytest.raises(InputError, match="line 302"):
        embed(encoder, data, out=tmp_path / "a.npy")
    assert list(tmp_path.iterdir()) == [data]
