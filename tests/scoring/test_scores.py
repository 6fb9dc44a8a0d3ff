import numpy as np
import pytest

from bertsmith.scoring.classification import metrics
from bertsmith.scoring.comparison import drop_interval, expected_drop, losses


def test_two_classes_have_the_f1_of_class_one():
    found = metrics(np.eye(2)[[1, 1, 1, 0, 0]], np.array([1, 1, 0, 0, 1]))
    assert found == pytest.approx({"accuracy": 3 / 5, "f1": 2 / 3, "mcc": 1 / 6})


def test_more_classes_have_macro_f1():
    assert metrics(np.eye(3)[[0, 0, 1, 2]], np.array([0, 1, 1, 2]))["f1"] == pytest.approx((2 / 3 + 2 / 3 + 1) / 3)


def test_a_label_that_the_model_lacks_is_missed():
    assert metrics(np.eye(2)[[0, 1]], np.array([0, -1]))["accuracy"] == 0.5


def test_losses_and_the_expected_drop():
    before, after = np.log([[0.9, 0.1], [0.6, 0.4], [0.2, 0.8]]), np.eye(2)[[1, 1, 1]]
    assert losses(before, after, np.array([0, 1, 1])).tolist() == [1, -1, 0]
    assert expected_drop(before, after) == pytest.approx((0.8 + 0.2) / 3)


def test_the_interval_equals_the_normal_one_on_many_rows():
    rows = np.repeat([1, -1, 0], [300, 200, 9500])
    reach = 1.96 * rows.std() / 100
    assert drop_interval(rows, seed=0) == pytest.approx((0.01 - reach, 0.01 + reach), abs=3e-4)


def test_a_few_unchanged_rows_prove_little():
    assert drop_interval(np.zeros(30, int), seed=0)[1] > 0.05
