import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as oracle

from bertsmith.data.tokens import Tokens
from bertsmith.tasks.base import Dataset
from bertsmith.tasks.classification.task import Classification
from bertsmith.tasks.comparison import contributions, drop_interval, losses
from bertsmith.tasks.multilabel.task import Multilabel
from bertsmith.tasks.regression.task import Regression


def labelled(targets):
    rows = np.arange(len(targets))
    return Dataset(Tokens(rows, rows, np.ones_like(rows)), rows, np.array(targets))


def test_two_classes_have_the_f1_of_class_one():
    found = Classification(["0", "1"]).metrics(np.array([1, 1, 1, 0, 0]), labelled([1, 1, 0, 0, 1]))
    assert found == pytest.approx({"accuracy": 3 / 5, "f1": 2 / 3, "mcc": 1 / 6})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(20))
def test_classes_equal_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    rows = rng.integers(1, 30)
    found, wanted = rng.integers(rng.integers(1, 6), size=rows), rng.integers(6, size=rows)  # the model lacks class 5
    assert Classification("abcde").metrics(found, labelled(wanted)) == pytest.approx(
        {
            "accuracy": oracle.accuracy_score(wanted, found),
            "f1": oracle.f1_score(wanted, found, average="macro"),
            "mcc": oracle.matthews_corrcoef(wanted, found),
        }
    )


@pytest.mark.parametrize("offset", [0, 1e9])
def test_correlations_equal_scipy(offset):
    rng = np.random.default_rng(0)
    wanted = rng.integers(6, size=50) + offset
    found = wanted + rng.normal(size=50)
    assert Regression(["value"]).metrics(found, labelled(wanted)) == pytest.approx(
        {
            "pearson": stats.pearsonr(found - offset, wanted - offset)[0],
            "spearman": stats.spearmanr(found, wanted)[0],
            "rmse": oracle.root_mean_squared_error(wanted, found),
        }
    )


def test_a_constant_has_no_correlation():
    found = Regression(["value"]).metrics(np.full(3, 0.1), labelled([1.0, 2.0, 4.0]))
    assert (found["pearson"], found["spearman"]) == (0, 0)


def test_label_sets_equal_scikit_learn():
    found, wanted = np.random.default_rng(0).random((2, 60, 4)) < 0.4
    found[:, 3] = False  # the model lacks this class
    data = labelled(np.where(wanted, np.arange(4), -1))
    precision, recall, f1, _ = oracle.precision_recall_fscore_support(wanted, found, average="micro")
    assert Multilabel("abc").metrics(found[:, :3], data) == pytest.approx(
        {"f1": f1, "precision": precision, "recall": recall, "accuracy": oracle.accuracy_score(wanted, found)}
    )


def test_losses_and_the_expected_drop():
    task, before, after = Classification("ab"), np.log([[0.9, 0.1], [0.6, 0.4], [0.2, 0.8]]), np.eye(2)[[1, 1, 1]]
    assert losses(task, task.decide(before), task.decide(after), labelled([0, 1, 1])) == pytest.approx([1, -1, 0])
    assert task.expected_losses(before, after).mean() == pytest.approx((0.8 + 0.2) / 3)


def test_contributions_give_a_correlation_and_its_textbook_error():
    found, wanted = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], 5000).T
    parts = contributions(Regression(["value"]).tallies(found, labelled(wanted)), Regression.score)
    assert parts.mean() == pytest.approx(stats.pearsonr(found, wanted)[0])
    assert parts.std() == pytest.approx(1 - 0.6**2, rel=0.05)


def test_the_interval_equals_the_normal_one_on_many_rows():
    rows = np.repeat([1, -1, 0], [300, 200, 9500])
    reach = 1.96 * rows.std() / 100
    assert drop_interval(rows, seed=0) == pytest.approx((0.01 - reach, 0.01 + reach), abs=3e-4)


def test_a_few_unchanged_rows_prove_little():
    assert drop_interval(np.zeros(30, int), seed=0)[1] > 0.05
