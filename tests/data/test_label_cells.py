import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertsmith.data.examples import Words, read_examples
from bertsmith.data.schema.opening import Schema
from bertsmith.errors import InputError
from bertsmith.options import DataOptions
from tests import tiny

SCORES = [str(n / 4) for n in range(12)]


@pytest.fixture
def read(tmp_path):
    def read(cells, column="label", known=None, **options):
        rows = [(f"text number {n}", cell) for n, cell in enumerate(cells)]
        examples = read_examples(
            tiny.write_table(tmp_path / "a.csv", rows, ("text", column)), DataOptions(**options), known
        )
        return examples.task, examples.labels

    return read


@pytest.fixture
def read_json(tmp_path):
    def read(records, **options):
        (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        return read_examples(tmp_path / "a.jsonl", DataOptions(**options))

    return read


@pytest.mark.parametrize(
    ("cells", "task", "labels"),
    [
        (["1", "2", "3"], "classification", ["1", "2", "3"]),
        (["1.5", "2.0"] * 3, "classification", ["1.5", "2"] * 3),
        (["food, drink", "travel", "bills"], "classification", ["food, drink", "travel", "bills"]),
        (SCORES, "regression", [n / 4 for n in range(12)]),
        ([score.replace(".", ",") for score in SCORES], "regression", [n / 4 for n in range(12)]),
        (["3,800", "5,000", "0,250"], "regression", [3.8, 5, 0.25]),
        (["1e-3", "\N{MINUS SIGN}2.5", "7"], None, None),
        (["a", "b", "b, a"], "multilabel", [("a",), ("b",), ("a", "b")]),
        (["a;", "b", "b;a;b"], "multilabel", [("a",), ("b",), ("a", "b")]),
        (["a, x", "b", "a, x|b"], "multilabel", [("a, x",), ("b",), ("a, x", "b")]),
        (["4", "27", "4,27", "1,4,27"], "multilabel", [("4",), ("27",), ("27", "4"), ("1", "27", "4")]),
        (["['a']", "[]", "['b', 'a']"], "multilabel", [("a",), (), ("a", "b")]),
        (
            ["['a' 'b']", "('food, drink',)", '["a|x", "it\'s"]'],
            "multilabel",
            [("a", "b"), ("food, drink",), ("a|x", "it's")],
        ),
        (["{a,b}", "{b}"], "multilabel", [("a", "b"), ("b",)]),
        (["[bug]", "[idea]"], "classification", ["[bug]", "[idea]"]),
        (["[0 1 0]", "[ True False True]"], "multilabel", [("1",), ("0", "2")]),
        (["1,3,25", "4,27", "8"], "multilabel", [("1", "25", "3"), ("27", "4"), ("8",)]),
        (["a,b", "a", "b"] * 20 + ["a;b"], "multilabel", [("a", "b"), ("a",), ("b",)] * 20 + [("a", "b")]),
        (["[0, 1, 0]", "[1, 1, 0]"], "multilabel", [("1",), ("0", "1")]),
    ],
)
def test_the_task_is_inferred(read, cells, task, labels):
    assert read(cells) == (task or "regression", labels or [0.001, -2.5, 7])


def test_options_and_known_classes_settle_it(read):
    cells = ["1", "2", "1,2"]
    with pytest.raises(InputError, match=r"line 4.*'1,2'.*two labels or a decimal.*--task"):
        read(cells)
    assert read(cells, task="regression")[1] == read(cells, column="score")[1] == [1, 2, 1.2]
    assert read(cells, task="multilabel")[1] == [("1",), ("2",), ("1", "2")]
    assert read(["a+b", "c"], separator="+") == ("multilabel", [("a", "b"), ("c",)])
    assert read(["a, x", "b"], known=Schema(None, "multilabel", ["a, x", "b"]))[1] == [("a, x",), ("b",)]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1.5", "NA"], "line 3.*'NA', which is not a number"),
        (["1.5", "nan"], "not a number"),
        (["1.5", "1e999"], "beyond"),
        (["1,234.5"], "thousands separator"),
        (["1.5", "2,5"], "line 3.*decimals or thousands"),
        (["1,100", "2,137"], "line 2.*decimals or thousands"),
        (["950", "1,200"], "line 3.*decimals or thousands"),
    ],
)
def test_numbers_that_are_refused(read, cells, message):
    with pytest.raises(InputError, match=message):
        read(cells, task="regression")


def test_a_score_with_a_stray_word_is_not_taken_for_classes(read):
    with pytest.raises(InputError, match=r"line 38.*'n/a', which is not a number"):
        read([*SCORES * 3, "n/a"])


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(
    sets=st.lists(st.sets(st.sampled_from(["joy", "NA", "007", "é", "two words"]), min_size=1), min_size=1),
    separator=st.sampled_from([",", ", ", ";", " | "]),
)
def test_label_sets_round_trip(tmp_path_factory, sets, separator):
    path = tiny.write_table(tmp_path_factory.mktemp("sets") / "a.csv", [("x", separator.join(row)) for row in sets])
    assert list(map(set, read_examples(path, DataOptions(task="multilabel")).labels)) == sets


def test_json_lists_are_label_sets_and_may_be_empty(read_json):
    records = [{"text": "a", "labels": ["x, y", 2]}, {"text": "b", "labels": []}, {"text": "c", "labels": None}]
    examples = read_json(records)
    assert (examples.task, examples.labels, examples.left_out) == ("multilabel", [("2", "x, y"), ()], 1)
    with pytest.raises(InputError, match=r"line 1.*a list, not one class"):
        read_json(records, task="classification")


def test_json_words_and_tags(read_json):
    record = {"id": 1, "tokens": ["New York", "is"], "pos_tags": ["NNP", "VBZ"], "ner_tags": ["B-LOC", "O"]}
    examples = read_json([record])
    assert (examples.task, examples.texts, examples.labels) == ("tagging", [("New York", "is")], [("B-LOC", "O")])
    assert isinstance(examples.texts[0], Words)
    assert read_json([record], label="pos_tags").labels == [("NNP", "VBZ")]
    with pytest.raises(InputError, match="line 2: 2 words but 1 tag"):
        read_json([record, record | {"ner_tags": ["O"]}])


def test_words_beside_a_text_and_its_class_change_nothing(read_json):
    examples = read_json([{"text": "a b", "tokens": ["a", "b"], "label": "x"}])
    assert (examples.task, examples.texts) == ("classification", [("a b",)])


def test_a_columns_name_counts_and_other_readings_are_mentioned(read, caplog):
    codes = [f"1.{n}" for n in range(1, 17)]
    assert read(codes, column="category") == ("classification", codes)
    with pytest.raises(InputError, match="two labels or a decimal"):
        read(["0,1", "0,2", "1,2"], column="labels")
    assert read(list(map(str, range(30))), column="score")[0] == read(["a|b", "b|c"])[0] == "classification"
    assert "add --task regression" in caplog.messages[-2]
    assert "add --task multilabel" in caplog.messages[-1]


def test_flags_must_be_as_many_as_the_known_classes(read):
    assert read(["0,1"], known=Schema(None, "multilabel", ["0", "1", "2"]))[1] == [("0", "1")]


def test_a_column_for_each_label(tmp_path):
    rows = [("a", 1, 0), ("b", "TRUE", "1.0"), ("c", 0, "")]
    path, expected = tiny.write_table(tmp_path / "a.csv", rows, ("text", "x", "y")), [("x",), ("x", "y"), ()]
    assert read_examples(path, DataOptions(label=["x", 3])).labels == expected
    assert read_examples(path, DataOptions(), Schema(None, "multilabel", ["x", "y"])).labels == expected
    with pytest.raises(InputError, match=r"line 2: 'text' holds 'a'.*0 or 1"):
        read_examples(path, DataOptions(label=["x", "text"]))


@pytest.mark.parametrize(
    "content",
    [
        'sentence_id,words,labels\n0,Ann,B-PER\n0,"it\'s",O\n1,Rome,B-LOC\n',
        "Sentence #,Word,POS,Tag\nSentence: 1,Ann,NNP,B-PER\n,it's,VBZ,O\nSentence: 2,Rome,NNP,B-LOC\n",
        ",tokens,ner_tags\n0,\"['Ann', \"\"it's\"\"]\",\"['B-PER' 'O']\"\n1,['Rome'],['LOC-B']\n",
    ],
    ids=["a word a row", "the id only once", "a data frame's lists"],
)
def test_tagged_words_as_tables(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    examples = read_examples(tmp_path / "a.csv", DataOptions())
    assert (examples.task, examples.texts) == ("tagging", [("Ann", "it's"), ("Rome",)])
    assert examples.labels == [("B-PER", "O"), ("B-LOC",)]


@pytest.mark.parametrize("tag", [None, "0"])
def test_what_is_no_tag_is_named(read_json, tag):
    with pytest.raises(InputError, match=r"line 1: 'tags' holds '0?', which is no tag"):
        read_json([{"tokens": ["a", "b"], "tags": ["B-X", tag]}])
