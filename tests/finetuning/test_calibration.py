"""The factor and the threshold, on made-up logits whose true probabilities are known."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, softmax
from scipy.stats import binomtest

from bertsmith.finetuning.abstention import choose_threshold, lower_bound
from bertsmith.finetuning.calibration import fit_label_threshold, fit_scale
from bertsmith.tasks.base import Dataset, task_class
from tests import tiny

TAGS = ["B-a", "B-b", "B-c", "B-d"]  # each word is an entity


def rows_with(targets):
    return Dataset(tiny.random_tokens([1] * len(targets)), np.arange(len(targets)), targets, TAGS)


def drawn(task, count=4000):
    """Return calibrated logits, and rows whose labels are drawn from them."""
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(count, len(TAGS)))
    if task == "multilabel":
        return logits, rows_with(np.where(rng.random(logits.shape) < expit(logits), np.arange(len(TAGS)), -1))
    return logits, rows_with((logits + rng.gumbel(size=logits.shape)).argmax(1))


@pytest.mark.parametrize("task", ["classification", "multilabel", "tagging"])
@pytest.mark.parametrize("temperature", [0.4, 2.5])
def test_the_factor_undoes_a_temperature(task, temperature):
    logits, data = drawn(task)
    task = task_class(task)(TAGS)
    assert fit_scale(task, logits / temperature, data) == pytest.approx(temperature, rel=0.12)
    assert fit_scale(task, logits / temperature, data, reference=logits) == pytest.approx(temperature, abs=1e-3)


@pytest.mark.parametrize(("bias", "temperature"), [(1.5, 1), (1.5, 0.5), (-1, 2), (0, 1)])
def test_scores_of_several_labels_are_true_whatever_threshold_the_logits_hold(bias, temperature):
    logits, data = drawn("multilabel")
    held, task = (logits + bias) / temperature, task_class("multilabel")(TAGS)
    task = replace(task, label_threshold=fit_label_threshold(task, held, data))
    assert task.label_threshold == pytest.approx(expit(-bias), abs=0.02)
    answers = task.decode(held * fit_scale(task, held, data), data, [])
    truth = [each for row in logits for each in expit(np.sort(row[row > -bias])[::-1])]
    assert [score for answer in answers for score in answer.scores] == pytest.approx(truth, abs=0.02)


def test_a_few_rows_leave_the_threshold_that_is_known():
    logits, data = drawn("multilabel", count=10)
    task = replace(task_class("multilabel")(TAGS), label_threshold=0.27)
    assert fit_label_threshold(task, logits + 1, data) == 0.27


@pytest.mark.parametrize(("count", "low", "high"), [(1, 0.7, 0.9), (10, 0.85, 0.96), (1000, 0.99, 0.9996)])
def test_rows_that_are_all_right_prove_only_as_much_as_they_are_many(count, low, high):
    targets = np.arange(count) % len(TAGS)
    logits = 3 * np.eye(len(TAGS))[targets]
    scale = fit_scale(task_class("classification")(TAGS), logits, rows_with(targets))
    assert low < softmax(scale * logits[0]).max() < high


def test_the_bound_is_wilsons():
    for correct, answered in [(0, 5), (1, 1), (7, 9), (130, 130), (790, 800)]:
        oracle = binomtest(correct, answered, alternative="greater").proportion_ci(0.9, "wilsoncc").low
        assert lower_bound(np.array([correct]), np.array([answered])) == pytest.approx([oracle], abs=1e-9)


def test_the_precision_holds_on_new_rows_nine_times_in_ten():
    rng, precisions = np.random.default_rng(0), []
    for _ in range(300):
        scores = rng.uniform(0.5, 1, 2000)
        chosen = choose_threshold(scores, rng.random(len(scores)) < scores, 0.9)
        precisions += [(chosen.min_score + 1) / 2] * chosen.shown
    assert len(precisions) > 290
    assert np.mean(np.array(precisions) >= 0.9) > 0.85
    assert np.mean(precisions) < 0.925


def test_equal_scores_stay_on_one_side():
    scores, right = np.repeat([0.9, 0.6], 100), np.arange(200) < 150
    assert choose_threshold(scores, right, 0.9).min_score == pytest.approx(0.75)


def test_too_few_rows_show_what_they_can():
    chosen = choose_threshold(np.linspace(0.99, 0.8, 20), np.arange(20) < 18, 0.99)
    assert not chosen.shown
    assert chosen.min_score == pytest.approx(0.815)
    assert chosen.precision_bound < 0.9


@pytest.mark.parametrize("min_precision", [0.9, None])
def test_rows_out_of_scope_count_as_wrong(min_precision):
    scores, right = np.repeat([0.9, 0.5, 0.7], [100, 10, 50]), np.ones(110, bool)
    assert choose_threshold(scores[:110], right, min_precision).min_score < 0.5
    chosen = choose_threshold(scores, right, min_precision)
    assert (chosen.min_score, chosen.rows, chosen.out_of_scope_rows) == (pytest.approx(0.8), 110, 50)
    assert choose_threshold(scores[:110], right, min_precision, least=0.8).min_score == 0.8
