"""Labels that are ids, and rows that have no label."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bertsmith
from bertsmith import InputError
from bertsmith.data.examples import read_examples
from bertsmith.data.schema.opening import Schema
from bertsmith.options import DataOptions
from tests import tiny

ORDER = ["fruit", "animal", "colour"]  # not the model's
ROWS = [(text, ORDER.index(label)) for text, label in tiny.rows(60, seed=3)]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("classes.txt").write_text("\n".join(ORDER))


def table(rows, header=("text", "label")):
    return tiny.write_table(Path("a.csv"), rows, header)


def parquet(rows, names=ORDER, wrap=lambda ids: ids, header=("text", "label")):
    features = {header[1]: wrap({"names": names, "_type": "ClassLabel"})}
    columns = dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))
    pq.write_table(
        pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})}), "a.parquet"
    )
    return "a.parquet"


def labels(path, known=None, **options):
    return read_examples(path, DataOptions(**options), known).labels


def test_ids_score_as_their_names_do(tuned):
    expected = bertsmith.evaluate(tuned, table(tiny.rows(60, seed=3)))
    assert expected.metrics["accuracy"] > 0.9
    assert bertsmith.evaluate(tuned, parquet([*ROWS, ("cat", -1)])) == expected
    assert bertsmith.evaluate(tuned, table([*ROWS, ("cat", -1)]), classes="classes.txt") == expected
    assert bertsmith.evaluate(tuned, parquet(ROWS, ["f", "a", "c"]), classes="classes.txt") == expected


def test_bare_ids_are_not_matched_by_position(tuned):
    with pytest.raises(InputError, match="--classes FILE"):
        bertsmith.evaluate(tuned, table(ROWS))


def test_a_new_model_has_the_names_in_the_order_of_their_ids(encoder):
    bertsmith.finetune(table(ROWS), out="out", model=encoder, classes="classes.txt", steps=0)
    assert list(json.loads(Path("out/config.json").read_text())["id2label"].values()) == ORDER


@pytest.mark.parametrize("classes", [["0", "1", "2"], ["LABEL_0", "LABEL_1", "LABEL_2"]])
def test_a_model_without_names_is_compared_by_id(classes):
    path = parquet([("a", 2), ("b", -1), ("c", 0)])
    assert labels(path, Schema(None, "classification", classes)) == ["2", "0"]


def test_a_test_split_has_no_labels(encoder):
    path = parquet([("cat", -1), ("dog", -1)])
    result = bertsmith.check(path, model=encoder)
    assert (result.examples, result.labels, result.label_column) == (2, {}, None)
    with pytest.raises(InputError, match="no row with both a text and a label"):
        labels(path)


@pytest.mark.parametrize("wrap", [lambda ids: {"feature": ids, "_type": "Sequence"}, lambda ids: [ids]])
def test_lists_of_ids_in_parquet(wrap):
    several = parquet([("a", [1, 0]), ("b", []), ("c", [-1, 2]), ("d", [-1])], wrap=wrap)
    assert labels(several) == [("animal", "fruit"), (), ("colour",)]
    tagged = parquet([(["a", "b"], [1, 0]), (["c"], [-1])], ["O", "B-PER"], wrap, ("tokens", "ner_tags"))
    assert labels(tagged) == [("B-PER", "O")]


def test_tag_ids_train_and_are_scored_only_with_their_names(encoder):
    records = [{"tokens": ["the", word], "ner_tags": [0, 1 + (word == "red")]} for word in ["cat", "red"] * 10]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    Path("tags.txt").write_text("O\nB-PET\nB-HUE\n")
    with pytest.raises(InputError, match="--classes FILE"):
        bertsmith.finetune("a.jsonl", out="out", model=encoder, steps=0)
    bertsmith.finetune("a.jsonl", out="out", model=encoder, steps=0, classes="tags.txt", eval="a.jsonl")
    assert bertsmith.evaluate("out", "a.jsonl", classes="tags.txt").metrics["f1/PET"] == 1
    with pytest.raises(InputError, match="--classes FILE"):
        bertsmith.evaluate("out", "a.jsonl")


@pytest.mark.parametrize("cells", [["1,2", "0"], ["[1, 2]", "[0]"], ["[0, 1, 1]", "[1, 0, 0]"], ["1|2", "0.0"]])
def test_several_ids_in_a_cell(cells):
    assert labels(table(zip("ab", cells, strict=True)), classes="classes.txt") == [("animal", "colour"), ("fruit",)]


def test_a_layout_knows_what_its_ids_mean():
    path = table([("a", 0), ("b", 1)], ("sentence", "label"))
    assert labels(path, Schema(None, "classification", ["POSITIVE", "NEGATIVE"]), layout="sst2") == [
        "negative",
        "positive",
    ]
    assert labels(path, layout="sst2") == ["0", "1"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a, b, c", "has only 'a, b, c'"),
        ("a\n\nb\nc", "no class on line 2"),
        ("a\nb\na", "'a' more than once"),
        ('[\n"a",\n"b"\n]', "is JSON"),
        ("a\nb", "row 2: 'label' holds the id 2, but only the ids 0 to 1"),
        ("animal\ncolour\nfruit", "orders its classes as 'fruit', 'animal', 'colour'"),
    ],
)
def test_classes_that_are_refused(content, message):
    Path("classes.txt").write_text(content)
    with pytest.raises(InputError, match=message):
        labels(parquet([("a", 0), ("b", 2)]), classes="classes.txt")


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(
    names=st.permutations(["NA", "007", "é", "two words", "a, b"]),
    ids=st.lists(st.integers(0, 4), min_size=1),
    newline=st.sampled_from(["\n", "\r\n", "\r", " \n"]),
    start=st.sampled_from(["", "\ufeff", "\n"]),
)
def test_ids_round_trip(tmp_path_factory, names, ids, newline, start):
    folder = tmp_path_factory.mktemp("ids")
    (folder / "c.txt").write_bytes((start + newline.join(names) + newline * 2).encode())
    path = tiny.write_table(folder / "a.csv", [("x", each) for each in ids])
    assert labels(path, classes=folder / "c.txt") == [names[each] for each in ids]


def test_with_several_labels_an_empty_cell_is_a_row_with_none(encoder):
    path = table([("cat", "a|b"), ("the", ""), ("dog", "a"), ("", "b"), ("fig", "b")])
    assert labels(path) == [("a", "b"), (), ("a",), ("b",)]
    result = bertsmith.check(path, model=encoder)
    assert (result.examples, result.left_out, result.task) == (4, 1, "multilabel")
    assert labels(table([("a", "[0, 1]"), ("b", ""), ("c", "[1, 1]")])) == [("1",), (), ("0", "1")]


def test_a_dash_for_a_gold_label_is_none():
    assert labels(table([("a", "neutral"), ("b", "-")], ("text", "gold_label"))) == ["neutral"]
    assert labels(table([("a", "+"), ("b", "-")])) == ["+", "-"]
