import numpy as np
import pytest

from bertsmith.data.documents import Windows
from bertsmith.data.tokens import Tokens
from bertsmith.finetuning.excerpts import Excerpts
from bertsmith.tasks.base import Dataset, task_class

CLASSES = np.arange(120) % 2
TARGETS = {
    "classification": CLASSES,
    "multilabel": np.stack([CLASSES, np.where(np.arange(120) % 3, -1, 2)], 1),
    "regression": 1000.0 * CLASSES - 7,
}


def find(task="classification", window=128):
    """Each document is noise between the tokens 0 and 1, with the token 2 or 3 of its class at one place."""
    rng = np.random.default_rng(0)
    ids = rng.integers(4, 3000, (len(CLASSES), 500))
    ids[:, [0, -1]] = 0, 1
    ids[np.arange(len(ids)), [1, 498, *rng.integers(1, 499, len(ids) - 2)]] = 2 + CLASSES
    tokens = Tokens(ids.ravel(), np.zeros(ids.size, np.int8), np.full(len(ids), 500))
    return Excerpts.of(Dataset(tokens, np.arange(len(ids)), TARGETS[task]), task_class(task)([]), Windows(window, 1, 1))


def assert_telling(tokens):
    rows = tokens.padded()["input_ids"]
    assert (rows[:, [0, -1]] == [0, 1]).all()
    assert (rows == 2 + CLASSES[:, None]).any(1).all()


@pytest.mark.parametrize("task", TARGETS)
def test_the_shortest_excerpt_holds_the_token_that_tells_the_label(task):
    assert_telling(tokens := find(task).shortest().tokens)
    assert set(tokens.lengths) == {34}


def test_excerpts_grow_around_it_until_documents_are_read_whole():
    excerpts, rows = find(), np.arange(len(CLASSES))
    growing = [excerpts.at(rows, step, 100, seed=0) for step in (0, 30, 59)]
    for tokens in growing:
        assert_telling(tokens)
    assert [tokens.lengths[0] for tokens in growing] == [34, 128, 479]
    assert excerpts.at(rows, 60, 100, seed=0) is None


def test_rows_that_fit_a_window_have_no_excerpts():
    assert find(window=500) is None
