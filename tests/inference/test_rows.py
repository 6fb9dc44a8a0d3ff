"""Answers stay with their rows: in files, in frames, and with the likeliest labels."""

import csv
import json
import pickle
import random
from dataclasses import asdict
from datetime import date
from decimal import Decimal

import datasets
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from python_calamine import CalamineWorkbook
from scipy.special import expit, logit, softmax

import bertsmith
from bertsmith.cli import main
from bertsmith.data.batching import CHUNK_ROWS
from bertsmith.inference import xlsx_file
from bertsmith.inference.writers import WRITERS
from tests import tiny

TEXTS = [text for text, _ in tiny.rows(12, seed=4)]
PIECES = [*"aZ0 ,;\"\t\n\r<>&=+-@'\\\x1b\u2028é退😀", "_x0041_", "</t>", "#N/A", "007", "1e5"]


def read(path):
    """Return the rows as dicts, through other libraries' readers."""
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    if path.suffix == ".jsonl":
        return list(map(json.loads, path.read_text(encoding="ascii").splitlines()))
    if path.suffix == ".xlsx":
        names, *rows = CalamineWorkbook.from_path(path).get_sheet_by_index(0).to_python()
        return [dict(zip(names, row, strict=True)) for row in rows]
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


def write_json_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("suffix", WRITERS)
def test_every_row_comes_back_beside_its_own_answer(exported, tmp_path, suffix):
    draw = random.Random(0)
    texts = [text * (at % 97 > 0) for at, (text, _) in enumerate(tiny.rows(CHUNK_ROWS + 400, seed=3))]
    rows = [(f"{at:05}", text, "." + "".join(draw.choices(PIECES, k=5))) for at, text in enumerate(texts)]
    data = tiny.write_table(tmp_path / "new.csv", [(*row[:2], row[2].replace("\r", "")) for row in rows], "itn")
    bertsmith.predict(exported, data, text="t", out=(out := tmp_path / f"out{suffix}"))
    written, expected = read(out), bertsmith.load(exported).predict(texts)
    assert list(written[0]) == ["label", "score", "i", "t", "n"]
    assert [{name: row[name] for name in "itn"} for row in written] == read(data)
    assert [row["label"] for row in written] == [each.label for each in expected]
    assert [float(row["score"]) for row in written] == pytest.approx([each.score for each in expected], abs=1e-5)


@pytest.mark.parametrize("task", ["classification", "regression", "multilabel", "tagging"])
def test_each_task_writes_its_fields_first_in_each_format(of_each_task, tmp_path, task):
    model, data = of_each_task[task]
    top_k = 2 if task in ("classification", "multilabel") else None
    for suffix in WRITERS:
        answers = bertsmith.predict(model, data, out=(out := tmp_path / f"out{suffix}"), top_k=top_k)
        written, fields = read(out), [name for name in asdict(answers[0]) if name != "abstain"]  # it has no threshold
        assert list(written[0]) == [*fields, "text", "label_2" if "label" in fields else "label"]
        assert [list(row.values())[-2:] for row in written] == [list(row.values()) for row in read(data)]
        if suffix in (".jsonl", ".parquet"):
            expected = [[asdict(each)[name] for name in fields] for each in answers]
            assert [[row[name] for name in fields] for row in written] == expected
        elif fields[-1] != "value":
            assert [json.loads(row[fields[-1]]) for row in written] == [asdict(each)[fields[-1]] for each in answers]


def test_a_name_that_is_taken_gets_its_position(exported, tmp_path, caplog):
    data = tiny.write_table(tmp_path / "new.csv", [("cat", *"abcd")], ("text", "Score", "", "label", "label_4"))
    bertsmith.predict(exported, data, out=tmp_path / "out.csv")
    (row,) = read(tmp_path / "out.csv")
    assert list(row.items())[3:] == [("Score_2", "a"), ("column_3", "b"), ("label_5", "c"), ("label_4", "d")]
    assert "written as 'Score_2'" in caplog.text


def test_lines_of_text_and_a_header_alone(exported, tmp_path):
    (tmp_path / "new.txt").write_bytes(b"cat\r\n\nred\n")
    bertsmith.predict(exported, tmp_path / "new.txt", out=tmp_path / "out.csv")
    assert [row["text"] for row in read(tmp_path / "out.csv")] == ["cat", "", "red"]
    for suffix in WRITERS:
        bertsmith.predict(exported, tiny.write_table(tmp_path / "none.csv", []), out=tmp_path / f"empty{suffix}")
        assert read(tmp_path / f"empty{suffix}") == []


def test_columns_keep_their_types(exported, tmp_path):
    given = {"id": [2**60, None], "text": TEXTS[:2], "ok": [True, False], "more": [{"a": ["é"]}, None], "x": [0.5, 2.0]}
    rows = pa.table(given).to_pylist()
    table = pa.table(given | {"day": [date(2020, 1, 2)] * 2, "sum": [Decimal("1.10")] * 2})
    pq.write_table(table, tmp_path / "new.parquet")
    for data in (tmp_path / "new.parquet", write_json_lines(tmp_path / "new.jsonl", rows)):
        for suffix in (".jsonl", ".xlsx", ".parquet"):
            bertsmith.predict(exported, data, out=tmp_path / f"{data.suffix[1:]}{suffix}")
        assert [{name: row[name] for name in given} for row in read(tmp_path / f"{data.suffix[1:]}.jsonl")] == rows
        first = read(tmp_path / f"{data.suffix[1:]}.xlsx")[0]
        assert [first[name] for name in given] == [str(2**60), TEXTS[0], True, '{"a": ["é"]}', 0.5]
    assert pq.read_table(tmp_path / "parquet.parquet").drop(["label", "score"]) == table
    assert pq.read_table(tmp_path / "jsonl.parquet")["id"] == table["id"]


def test_text_stays_text_in_a_spreadsheet(exported, tmp_path):
    cells = ["=1+1", "+A1", "@SUM(A1)", "\r=A1", "-2+3"]
    data = write_json_lines(tmp_path / "new.jsonl", [{"text": cell, "=B2": "#N/A"} for cell in cells])
    for name in ("out.csv", "out.xlsx"):
        bertsmith.predict(exported, data, out=tmp_path / name)
    assert [(row["text"], row["'=B2"]) for row in read(tmp_path / "out.csv")] == [(f"'{c}", "#N/A") for c in cells]
    columns = list(openpyxl.load_workbook(tmp_path / "out.xlsx").active.columns)
    assert [cell.value for cell in columns[2]] == ["text", *cells]
    assert [{cell.data_type for cell in column} for column in columns] == [{"s"}, {"s", "n"}, {"s"}, {"s"}]


def test_a_wide_workbook_has_each_cell_in_its_column(exported, tmp_path):
    row = {"text": "cat", **{f"c{at}": at if at % 3 else None for at in range(800)}}
    bertsmith.predict(exported, [row], out=tmp_path / "out.xlsx")
    assert list(openpyxl.load_workbook(tmp_path / "out.xlsx").active.values)[1][2:] == tuple(row.values())


def test_what_a_sheet_cannot_hold_is_refused_and_never_cut(exported, tmp_path, monkeypatch):
    out = tmp_path / "out.xlsx"
    with pytest.raises(bertsmith.InputError, match=r"row 2 does not fit .* 32,767 characters"):
        bertsmith.predict(exported, ["a" * 32_767, "😀" * 16_384], out=out)
    monkeypatch.setattr(xlsx_file, "MAX_ROWS", 3)
    with pytest.raises(bertsmith.InputError, match="row 3 does not fit"):
        bertsmith.predict(exported, TEXTS, out=out)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("task", "scores_of"), [("classification", lambda x: softmax(x, 1)), ("multilabel", expit)])
def test_top_k_is_the_likeliest_labels_of_transformers(of_each_task, task, scores_of):
    folder, _ = of_each_task[task]
    offset = logit(json.loads((folder / "bertsmith.json").read_text())["label_threshold"])
    model, scores = bertsmith.load(folder), scores_of(tiny.oracle_logits(folder, list(zip(TEXTS))) + offset)
    for k in (1, 2, 99):
        answers = model.predict(TEXTS, top_k=k)
        for answer, plain, row in zip(answers, model.predict(TEXTS), scores, strict=True):
            expected = [(model.labels[at], pytest.approx(row[at], abs=1e-4)) for at in np.argsort(-row)[:k]]
            assert [(each.label, each.score) for each in answer.top] == expected
            assert isinstance(answer, type(plain)) and asdict(answer).items() >= asdict(plain).items()
    with pytest.raises(bertsmith.InputError, match="whole number"):
        model.predict(TEXTS, top_k=0)


def test_top_k_in_the_command(of_each_task, capsys):
    def command(task, *more):
        return main(["predict", *map(str, of_each_task[task]), "--top-k", "2", *more]), capsys.readouterr()

    top = json.loads(command("classification", "--json")[1].out.splitlines()[0])["top"]
    line = command("classification")[1].out.splitlines()[0]
    assert line.split("\t") == [cell for each in top for cell in (each["label"], f"{each['score']:.4f}")]
    for task in ("regression", "tagging"):
        status, shown = command(task)
        assert status == 2 and "--top-k ranks" in shown.err


def test_a_loaded_model_takes_what_predict_takes(exported, tmp_path):
    model, texts = bertsmith.load(exported), [*TEXTS, None]
    rows = [{"id": at, "text": text} for at, text in enumerate(texts)]
    expected = [(each.label, pytest.approx(each.score, abs=1e-5)) for each in model.predict([*TEXTS, ""])]
    path = write_json_lines(tmp_path / "new.jsonl", rows)
    for data in (texts, rows, pd.DataFrame(rows), pd.Series(texts), datasets.Dataset.from_list(rows), path):
        for answers in (model.predict(data), bertsmith.predict(exported, data)):
            assert [(each.label, each.score) for each in answers] == expected
    assert model.predict(iter(rows)) == model.predict([{"a": "fig", "b": text} for text in texts], text="b")
    with pytest.raises(bertsmith.InputError, match=r"pathlib\.Path"):
        model.predict(str(path), text="text")


def test_an_index_survives(exported):
    model = bertsmith.load(exported)
    indices = pd.Index([5, 5, *range(10)]), pd.MultiIndex.from_product([list("abc"), range(4)], names=["x", "y"])
    for index in indices:
        frame = pd.DataFrame({"text": TEXTS}, index)
        expected = pd.DataFrame(model.predict(TEXTS), index)
        for data in (frame, frame["text"]):
            for answers in (model.predict(data), bertsmith.predict(exported, data)):
                pd.testing.assert_frame_equal(answers.to_frame(), expected)
    answers = pickle.loads(pickle.dumps(model.predict(frame)))
    answers.reverse()
    pd.testing.assert_frame_equal(answers.to_frame(), expected[::-1])
    answers += model.predict(TEXTS)
    with pytest.raises(bertsmith.InputError, match="concat"):
        answers.to_frame()
    assert list(model.predict(frame[:0]).to_frame()) == ["label", "score", "abstain"]


def test_predictions_are_a_list_that_turns_into_json_and_a_frame(of_each_task):
    for folder, _ in of_each_task.values():
        answers = bertsmith.load(folder).predict(TEXTS)
        expected = list(map(asdict, answers))
        assert isinstance(answers, list) and json.loads(answers.to_json()) == answers.to_dicts() == expected
        assert answers.to_frame().to_dict("records") == expected


def test_embed_needs_no_file_in_python(encoder, table, tmp_path, capsys):
    written = bertsmith.embed(encoder, TEXTS * 3, out=tmp_path / "vectors.npy")
    result = bertsmith.embed(encoder, TEXTS * 3)
    np.testing.assert_array_equal(result.vectors, np.load(tmp_path / "vectors.npy"), strict=True)
    assert result == written and written.vectors is None
    assert main(["embed", str(encoder), str(table)]) == 2 and "--out is required" in capsys.readouterr().err
