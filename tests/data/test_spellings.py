"""Labels as people type them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertsmith.data.examples import read_examples
from bertsmith.data.schema.labels import label_ids
from bertsmith.data.schema.opening import Schema
from bertsmith.errors import InputError
from bertsmith.options import DataOptions

OUTLINE = [f"{section}.{part}" for section in (1, 2, 3) for part in (1, 2, 3, 4)]
DIAGNOSES = [
    "250",
    "250.0",
    "250.00",
    "401.9",
    "414.01",
    "428.0",
    "272.4",
    "530.81",
    "584.9",
    "599.0",
    "427.31",
    "285.9",
]


def read_from(folder, cells, schema=None, delimiter="\t", **options):
    rows = [("text", "label"), *((f"text number {n}", cell) for n, cell in enumerate(cells))]
    (folder / "a.csv").write_text("".join(f'{text}{delimiter}"{cell}"\n' for text, cell in rows), encoding="utf-8")
    return read_examples(folder / "a.csv", DataOptions(**options), schema)


@pytest.fixture
def read(tmp_path):
    return lambda *arguments, **options: read_from(tmp_path, *arguments, **options)


@pytest.mark.parametrize(
    ("cells", "labels", "warning"),
    [
        (["SPAM", "Spam", "Spam", "ham"], ["Spam"] * 3 + ["ham"], "'SPAM' as 'Spam'"),
        (["late.", "late", "late", "bug"], ["late"] * 3 + ["bug"], "'late.' as 'late'"),
        (["TRUE", "true", "true", "false"], ["true"] * 3 + ["false"], "'TRUE' as 'true'"),
        (["y", "Y", "n"] * 2, ["Y", "Y", "n"] * 2, "'y' as 'Y'"),
        (["A+"] * 9 + ["a+", "a+", "B"], ["A+"] * 11 + ["B"], "'a+' as 'A+'"),
        (["a\u200bb", "a\u200bb", "ab", "c\u200e"], ["ab"] * 3 + ["c"], r"'a\u200bb' as 'ab'"),
        (["a\xa0b", "a b", "a b", "c"], ["a b"] * 3 + ["c"], r"'a\xa0b' as 'a b'"),
        (["a", "#N/A", "\u200b", "#REF!", "N/A"], ["a", "N/A"], "left out 3 rows"),
        (
            ["a|B", "b", "a|b", "A", "a", "B|b"],
            [("a", "b"), ("b",), ("a", "b"), ("a",), ("a",), ("b",)],
            "'A' as 'a'; 'B' as 'b'",
        ),
        (["a|b", "a;c", "b, c", "a", "b", "c"], [("a", "b"), ("a", "c"), ("b", "c"), ("a",), ("b",), ("c",)], "mixes"),
    ],
)
def test_spellings_are_merged_and_reported(read, caplog, cells, labels, warning):
    assert read(cells).labels == labels
    assert warning in caplog.text


@pytest.mark.parametrize(
    "cells",
    [
        ["Yes", "Yes, partly"],
        ["Yes", "No", "Yes, partly", "No, partly"],
        ["Yes", "No", "Partly", "Yes, partly"],
        ["Solved", "Solved, partly", "Refunded", "Refunded, partly"],
        ["C", "C.", "c", "A+", "a+", "mW", "MW"],
        ["250.0", "250.00"],
        ["250.0", "401.9"],
        ["1.000", "2.000"],
        OUTLINE,
        [*(f"1.{part}" for part in range(1, 12)), "2.1"],
        DIAGNOSES,
        [*DIAGNOSES[3:], "V45.81", "486", "311"],
    ],
)
def test_classes_that_stay_as_typed(read, cells):
    examples = read(cells * 3)
    assert (examples.task, examples.labels) == ("classification", cells * 3)


def test_scores_that_repeat_are_no_codes(read):
    assert read([str(n / 10) for n in range(10, 51)] * 3).task == "regression"
    assert read([str(n / 100) for n in range(1, 100)] * 3).task == "regression"


def test_a_qualified_answer_among_several_labels(read):
    assert read(["billing", "login", "billing, urgent", "login, urgent"]).task == "multilabel"
    assert read(["Yes, partly", "Yes, partly", "Yes|late", "late", "Yes"]).labels[:3] == [("Yes, partly",)] * 2 + [
        ("Yes", "late")
    ]


@pytest.mark.parametrize(
    ("cells", "classes", "ids"),
    [
        (["bug", "Bug", "bug"], ["Bug", "bug"], [1, 0, 1]),
        (["bug", "bug", "BUG"], ["Bug", "bug"], [1, 1, 2]),
        (["M", "m", "M", "m"], ["F", "M"], [1, 1, 1, 1]),
        (["a\u200b", "a"], ["a", "a\u200b"], [1, 0]),
        (["SPAM", "Spam\u200b", "ha\xadm"], ["ham", "spam"], [1, 1, 0]),
        (["250.0"], ["250", "250.0", "250.00"], [1]),
        (["250.0", "250.00", "401.9"], ["250", "401.9"], [0, 0, 1]),
        (["250.0", "250.00"], ["250.0", "401.9"], [0, 2]),
        (["2", "1.5"], ["1.5", "2.0"], [1, 0]),
    ],
)
def test_labels_match_a_models_classes(read, cells, classes, ids):
    labels = read(cells, Schema(None, "classification", classes)).labels
    assert list(map(label_ids(labels, classes, "a.csv").get, labels)) == ids


def test_listed_classes_stay_apart(read, tmp_path):
    (tmp_path / "classes.txt").write_text("Am\nAM\n")
    assert read(["Am", "AM", "Am"], classes=tmp_path / "classes.txt").labels == ["Am", "AM", "Am"]


@pytest.mark.parametrize(
    ("model", "second"), [((), "B-LOC"), (("O", "B-LOC", "I-LOC"), "B-LOC"), (("O", "B-LOC", "B-loc"), "B-loc")]
)
def test_an_entity_type_is_one_in_any_case_unless_the_model_has_both(tmp_path, model, second):
    (tmp_path / "a.conll").write_text("a B-LOC\nb I-LOC\nc B-loc\nd O\n")
    examples = read_examples(tmp_path / "a.conll", DataOptions(), Schema(None, "tagging", model))
    assert examples.labels == [("B-LOC", "I-LOC", second, "O")]


def test_a_total_is_left_out(read, caplog):
    values = [n / 4 for n in range(1, 20)]
    assert read([*values, 47]).labels == [*values, 47]
    assert read([0, 0, 0.5, 0.5], task="regression").labels == [0, 0, 0.5, 0.5]
    examples = read([*values, 47.5])
    assert (examples.labels, examples.left_out, len(examples.texts)) == (values, 1, len(values))
    assert len(caplog.messages) == 1
    assert "left out 1 row with the total of the others (line 21)" in caplog.text


@pytest.mark.parametrize(
    ("cells", "delimiter", "message"),
    [
        (["1.200", "12.500", "3"], ";", "line 2.*'1.200', whose point may mark decimals or thousands"),
        (["950", "1.200", "12.500"], ",", "line 3.*decimals or thousands"),
        (["950", "1.200,50", "12,5"], ";", "line 3.*thousands separator"),
        (["950,25", "1 200,50"], ";", "line 3.*thousands separator"),
        (["1.5", "1,5", "2.5"] * 3, ";", "line 3.*other rows write with a point"),
    ],
)
def test_doubtful_numbers_are_refused(read, cells, delimiter, message):
    with pytest.raises(InputError, match=message):
        read(cells, delimiter=delimiter)


def test_points_that_can_only_mark_decimals(read):
    assert read(["1.200", "0.250", "3.5"], delimiter=";").labels == [1.2, 0.25, 3.5]
    assert read(["1.200", "3.800", "5.000"]).labels == [1.2, 3.8, 5]


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["spam", "not spam", "café"]),
            st.sampled_from([str.upper, str.title, str.lower]),
            st.sampled_from(["", "\u200b", "\ufeff", "\xad", "\u202c"]),
            st.integers(0, 8),
        ),
        min_size=1,
    )
)
def test_any_spelling_gives_its_class(tmp_path_factory, typed):
    cells = [case(name)[:at] + invisible + case(name)[at:] for name, case, invisible, at in typed]
    labels, names = read_from(tmp_path_factory.getbasetemp(), cells).labels, [name for name, *_ in typed]
    assert len(set(labels)) == len(set(names))
    assert [sorted(set(names))[label_ids(labels, sorted(set(names)), "a")[label]] for label in labels] == names
