import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertsmith.data.examples import Known, Words, read_examples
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
    assert read(["a, x", "b"], known=Known(None, "multilabel", ["a, x", "b"]))[1] == [("a, x",), ("b",)]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1.5", "NA"], "line 3.*'NA', which is not a number"),
        (["1.5", "nan"], "not a number"),
        (["1.5", "1e999"], "beyond"),
        (["1,234.5"], "not a number"),
        (["1.5", "2,5"], "line 3.*decimals or thousands"),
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
