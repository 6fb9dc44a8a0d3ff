import logging

import pytest

from bertsmith.data.schema.labels import class_names, fits, label_ids
from bertsmith.errors import InputError


@pytest.mark.parametrize(
    ("labels", "names"), [("b c a", "a b c"), ("10 2 -1", "-1 2 10"), ("10 2 x", "10 2 x"), ("1.5 1 2", "1 1.5 2")]
)
def test_class_order(labels, names, caplog):
    assert class_names(labels.split() * 2, "a.csv") == names.split()
    assert not caplog.messages


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("a a a", "only one class, 'a'"),
        (" ".join(map(str, range(30))), "30 different values in 30 rows.*--task regression"),
        (" ".join(map(str, range(50_001))) + " 0" * 20_000, "the limit is 50,000"),
    ],
    ids=["one", "ids", "too many"],
)
def test_labels_that_are_not_classes(labels, message):
    with pytest.raises(InputError, match=f"a.csv, column 'label'.*{message}"):
        class_names(labels.split(), "a.csv, column 'label'")


def test_suspicious_classes_are_kept_with_a_warning(caplog):
    assert class_names(["bug", "Bug", "bug", "Bug", "Total"], "a.csv") == ["Bug", "Total", "bug"]
    assert "separate classes: 'Bug', 'bug'" in caplog.text
    assert "only one example of 'Total'" in caplog.text


@pytest.mark.parametrize(
    ("labels", "names", "ids", "fitting", "warning"),
    [
        ("a b a", "b a c", [1, 0, 1], True, None),
        ("positive negative", "NEGATIVE POSITIVE", [1, 0], True, None),
        ("bug Bug BUG", "Bug bug", [1, 0, 2], False, "no class 'BUG'"),
        ("1 0", "LABEL_0 LABEL_1", [1, 0], True, None),
        ("2 0", "LABEL_0 LABEL_1 LABEL_2", [2, 0], False, None),
        ("1 2", "LABEL_0 LABEL_1 LABEL_2", [1, 2], False, None),
        ("1 2 3", "1 2 3", [0, 1, 2], True, None),
        ("0 1", "1 2 3", [3, 0], False, "no class '0'"),
        ("a z z 1", "a b", [0, 3, 3, 2], False, "no class '1', 'z'. Such labels (3 of 4)"),
    ],
)
def test_the_models_order_wins(labels, names, ids, fitting, warning, caplog):
    with caplog.at_level(logging.INFO):
        assert fits(labels.split(), names.split()) is fitting
    assert not caplog.messages
    result = label_ids(labels.split(), names.split(), "a.csv")
    assert [result[label] for label in labels.split()] == ids
    assert warning in caplog.text if warning else not caplog.messages


@pytest.mark.parametrize(
    ("labels", "message"),
    [("x y", r"\('x', 'y'\).*\('a', 'b'\)"), ("0 1", "--classes FILE"), ("-1 1", "--classes FILE")],
)
def test_no_match(labels, message):
    assert not fits(labels.split(), ["a", "b"])
    with pytest.raises(InputError, match=message):
        label_ids(labels.split(), ["a", "b"], "a.csv")


@pytest.mark.parametrize(("labels", "names"), [("0 1 2", "1 2 3"), ("1 2", "0 1"), ("1 2", "LABEL_0 LABEL_1")])
def test_counting_from_another_number_is_refused(labels, names):
    with pytest.raises(InputError, match="do not match"):
        label_ids(labels.split(), names.split(), "a.csv")
