"""What a report says of each task, against scikit-learn and seqeval."""

from collections import Counter

import numpy as np
import pytest
from scipy.special import expit, softmax
from seqeval.metrics import classification_report
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

from bertsmith.data.examples import Examples, Words
from bertsmith.data.schema.columns import Columns
from bertsmith.report.scores import breakdown
from bertsmith.report.scores.findings import MAX_MISTAKES, Choices, Values
from bertsmith.tasks.base import task_class
from bertsmith.tasks.tagging.entities import confusions
from tests import tiny

NAMES = ["a", "b", "c", "d"]
TAGS = ["O", "B-x", "I-x", "B-y", "I-y"]


def examined(name, outputs, labels, logits, texts=None):
    task, texts = task_class(name)(outputs), texts or [("cat",)] * len(labels)
    tokenizer = tiny.tokenizer("bert").backend_tokenizer
    tokenizer.enable_truncation(6)  # longer sentences are tagged in several windows
    data = task.encode(tokenizer, Examples("rows", Columns(("text",), "label"), texts, labels, name))
    predictions = task.condense(logits)
    assert np.array_equal(task.decisions(predictions), task.decide(logits))
    return task.breakdown(predictions, data), task.mistakes(predictions, data, dict(enumerate(texts)))


def per_class(answers, names):
    return np.transpose([(c.precision, c.recall, c.f1, c.target) for c in map(answers.classes.get, names)])


def test_classes_with_one_that_the_model_lacks():
    rng = np.random.default_rng(0)
    wanted, logits = rng.choice(NAMES, 300), 2 * rng.normal(size=(300, 3)).astype(np.float32)
    found, scores = np.array(NAMES)[logits.argmax(1)], softmax(logits, 1).max(1)
    answers, mistakes = examined("classification", NAMES[:3], wanted.tolist(), logits)

    expected = precision_recall_fscore_support(wanted, found, zero_division=0)
    np.testing.assert_allclose(per_class(answers, NAMES), expected)
    matrix = confusion_matrix(wanted, found)
    assert answers.confusions == {(NAMES[i], NAMES[j]): n for (i, j), n in np.ndenumerate(matrix) if n and i != j}

    right, mean = calibration_curve(wanted == found, scores, n_bins=10)
    np.testing.assert_allclose(np.transpose(breakdown.bins(answers))[1:], [mean, right], rtol=1e-5)
    sizes = np.histogram(scores, np.linspace(0, 1, 11))[0]
    assert breakdown.calibration_error(answers) == pytest.approx(
        np.average(abs(mean - right), weights=sizes[sizes > 0])
    )
    at_half = breakdown.thresholds(answers)[1]
    assert at_half == pytest.approx((0.5, np.mean(scores >= 0.5), np.mean((wanted == found)[scores >= 0.5])))

    surest = sorted(np.flatnonzero(wanted != found), key=lambda row: -scores[row])[:MAX_MISTAKES]
    assert [each[:3] for each in mistakes] == [(row, [wanted[row]], [found[row]]) for row in surest]


def test_several_labels():
    rng = np.random.default_rng(1)
    wanted, logits = rng.random((200, 4)) < 0.3, rng.normal(size=(200, 3))
    found, names = np.pad(logits > 0, ((0, 0), (0, 1))), np.array(NAMES)
    answers, mistakes = examined("multilabel", NAMES[:3], [tuple(names[row].tolist()) for row in wanted], logits)

    expected = precision_recall_fscore_support(wanted, found, zero_division=0)
    np.testing.assert_allclose(per_class(answers, NAMES), expected)
    matrix = (wanted & ~found).T.astype(int) @ (found & ~wanted)
    assert answers.confusions == {(NAMES[i], NAMES[j]): n for (i, j), n in np.ndenumerate(matrix) if n}
    assert answers.scores[answers.right].sum() == pytest.approx(expit(logits)[(wanted & found)[:, :3]].sum())
    row = (abs(logits) * (wanted != found)[:, :3]).sum(1).argmax()
    assert mistakes[0][:3] == (row, names[wanted[row]].tolist(), names[found[row]].tolist())


def test_entity_types():
    rng = np.random.default_rng(2)
    wanted = [tuple(rng.choice(TAGS, rng.integers(1, 12)).tolist()) for _ in range(80)]
    logits = rng.normal(size=(sum(map(len, wanted)), 5)) + 2 * np.eye(5)[[TAGS.index(t) for s in wanted for t in s]]
    best = iter(logits.argmax(1))
    found = [[TAGS[next(best)] for _ in tags] for tags in wanted]
    answers, _ = examined("tagging", TAGS, wanted, logits, [Words(["cat"] * len(tags)) for tags in wanted])

    report = classification_report(list(map(list, wanted)), found, output_dict=True)
    np.testing.assert_allclose(per_class(answers, "xy").T, [list(report[kind].values()) for kind in "xy"])
    assert answers.right.mean() == pytest.approx(report["micro avg"]["precision"])
    missed = sum(count for pair, count in answers.confusions.items() if pair.target)
    assert missed == sum(each.target - each.right for each in answers.classes.values())


def test_a_taggers_mistakes_name_the_words_and_skip_what_is_right():
    texts = [Words(["cat"]), Words(["the", "red", "fox", "my", "old", "big", "dog"])]
    wanted, found = [("B-x",), ("O", "B-x", "I-x", "O", "O", "O", "B-y")], [1, 0, 0, 1, 0, 0, 0, 3]
    _, mistakes = examined("tagging", TAGS, wanted, np.eye(5)[found], texts)
    assert mistakes == [(1, ["red fox (x)"], ["fox (x)"], None)]


def test_each_kind_of_confusion_between_entities():
    gold = [("x", 0, 1), ("x", 1, 3), ("x", 3, 6), ("y", 7, 8)]
    found = [("x", 0, 1), ("x", 2, 3), ("x", 3, 4), ("y", 4, 6), ("y", 8, 9)]
    assert list(confusions(gold, found)) == [("x", "x"), ("x", "y"), ("y", None), (None, "y")]


def test_values():
    wanted = np.arange(100.0)
    errors = np.where(wanted < 20, 2.0, -1.0) + 50 * (wanted == 70)
    answers, mistakes = examined("regression", ["value"], wanted.tolist(), (wanted + errors)[:, None])
    ranges = breakdown.ranges(answers)
    assert (ranges[0], ranges[-1]) == ((0, 19, 20, 9.5, 11.5, 2), (80, 99, 20, 89.5, 88.5, 1))
    assert mistakes[0] == (70, ["70"], ["119"], None)


def test_few_distinct_values_and_no_answers():
    assert [each.rows for each in breakdown.ranges(Values(np.array([1.0] * 9 + [2.0]), np.zeros(10)))] == [9, 1]
    silent = Choices({}, Counter(), np.array([]), np.array([], bool))
    assert (breakdown.bins(silent), breakdown.thresholds(silent), breakdown.calibration_error(silent)) == ([], [], 0)
