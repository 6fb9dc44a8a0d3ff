"""A model whose tokenizer reads codes, through the verbs."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers

import bertsmith
from bertsmith import InputError
from bertsmith.api.embed import embed
from bertsmith.data import tokens
from bertsmith.pretraining.vocab.word_tokenizers import code_tokenizer, word_tokenizer_config
from tests import tiny

NOTES = [(100 + n, f"{4 + n % 2} {6 + n % 20} 9 {10 + n // 20}", "ab"[n % 2]) for n in range(40)]
HEADER = ("pid", "NOTE_TEXT", "label")


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder, tokenizer = tiny.save(tmp_path_factory.mktemp("start"), kind=transformers.AutoModel), code_tokenizer(30, 4)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(word_tokenizer_config(tokenizer)))
    return folder


@pytest.fixture(scope="module")
def coded(start, tmp_path_factory):
    folder = tmp_path_factory.mktemp("coded")
    bertsmith.finetune(tiny.write_table(folder / "a.csv", NOTES, HEADER), out=folder / "a", model=start, steps=0)
    bertsmith.export(folder / "a", out=folder / "b")
    return folder / "b"


@pytest.mark.parametrize(
    "verb",
    [
        lambda model, data: bertsmith.finetune(data, model=model, out=data.parent / "out"),
        lambda model, data: bertsmith.check(data, model=model),
        lambda model, data: embed(model, data, out=data.parent / "out.npy"),
        bertsmith.evaluate,
        bertsmith.predict,
    ],
)
def test_an_unknown_code_names_its_line(coded, tmp_path, monkeypatch, verb):
    monkeypatch.setattr(tokens, "CHUNK_ROWS", 7)
    data = tiny.write_table(tmp_path / "notes.csv", [(1, "", "a"), *NOTES, (2, "5 34 6", "a")], HEADER)
    with pytest.raises(InputError, match=r"notes\.csv, line 43: '34' is not one of the model's codes, .* 4 to 33"):
        verb(coded, data)
    assert not list(tmp_path.glob("*.npy")) + list(tmp_path.glob("*.rows.csv"))


@pytest.mark.parametrize("name", ["lists.csv", "lists.jsonl", "lists.parquet"])
def test_lists_of_codes_are_notes_in_every_verb(start, coded, tmp_path, name):
    rows = [(pid, list(map(int, note.split())), label) for pid, note, label in NOTES]
    records = [dict(zip(HEADER, row, strict=True)) for row in rows]
    tiny.write_table(tmp_path / "lists.csv", rows, HEADER)
    (tmp_path / "lists.jsonl").write_text("\n".join(map(json.dumps, records)))
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "lists.parquet")

    def results(data):
        embed(start, data, out=(out := tmp_path / f"{data.name}.npy"))
        adapted = bertsmith.pretrain(data, model=start, codes=True, steps=1, out=tmp_path / f"{data.name}.out")
        task = bertsmith.check(data, model=start).task
        return np.load(out).tolist(), adapted.metrics, task, bertsmith.predict(coded, data)

    assert results(tmp_path / name) == results(tiny.write_table(tmp_path / "spaces.csv", NOTES, HEADER))


def test_a_list_of_codes_with_a_few_labels_is_not_tagged(start, tmp_path):
    records = [{"text": note.split(), "labels": [label, "c"][: pid % 3]} for pid, note, label in NOTES]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert bertsmith.check(tmp_path / "a.jsonl", model=start).task == "multilabel"


def test_a_list_of_words_is_no_note(start, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": ["no", "fever"]}')
    with pytest.raises(InputError, match="line 1: 'text' holds a list"):
        embed(start, tmp_path / "a.jsonl", out=tmp_path / "out.npy")


def test_in_python_it_names_its_text(coded):
    assert len(bertsmith.load(coded).predict(["4 33", ""])) == 2
    with pytest.raises(InputError, match="Text 2: '3' is not"):
        bertsmith.load(coded).predict(["4 33", "5 3"])


def test_codes_can_be_tagged(start, tmp_path):
    records = [{"tokens": note.split(), "tags": ["O", "B-X", "O", "O"]} for _, note, _ in NOTES]
    data = tmp_path / "a.jsonl"
    data.write_text("\n".join(map(json.dumps, records)))
    bertsmith.finetune(data, model=start, out=tmp_path / "out", steps=0)
    data.write_text("\n".join(map(json.dumps, [*records, {"tokens": ["99"], "tags": ["O"]}])))
    with pytest.raises(InputError, match="line 41: '99' is not"):
        bertsmith.evaluate(tmp_path / "out", data)


@pytest.mark.parametrize("time", ["2101-10-20", "2101-10-20 19:08:00", "10/20/2101 7:08 PM", "1700000000"])
@pytest.mark.parametrize("note", ["4 5 6 7", "4"])
def test_the_notes_are_found_beside_times(start, tmp_path, time, note):
    data = tiny.write_table(tmp_path / "a.csv", [(n, time, note) for n in range(3)], ("pid", "timestamp", "NOTE_TEXT"))
    embed(start, data, out=tmp_path / "out.jsonl")
    assert list(json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])) == ["pid", "timestamp", "embedding"]
