"""The searches, on made-up timings and answers: no test depends on a clock."""

from types import SimpleNamespace

import numpy as np
import pytest

from bertsmith.compression import search
from bertsmith.data.tokens import Tokens
from bertsmith.scoring.classification import Classification
from bertsmith.scoring.task import Labelled

SHARES = SimpleNamespace(shaped=lambda share: share, fitted=lambda share: share)


@pytest.fixture(autouse=True)
def candidates_are_their_shares(monkeypatch):
    monkeypatch.setattr(search, "_int8", lambda share: share)


@pytest.mark.parametrize(
    ("target", "least", "most"), [(1.5, 1, 1), (4, 0.36, 0.381), (10, 0.08, 0.093), (100, 0.02, 0.02)]
)
def test_the_largest_share_that_is_fast_enough(monkeypatch, target, least, most):
    monkeypatch.setattr(search, "throughputs", lambda networks, _: [1, 1 / (0.05 + 0.5 * networks[1])])
    assert least <= search.share_for_speedup(SHARES, None, None, target) <= most


@pytest.mark.parametrize("seed", range(20))
def test_noisy_timings_do_not_lead_far_astray(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(
        search, "throughputs", lambda networks, _: [rng.normal(1, 0.04), 1 / (0.05 + 0.5 * networks[1])]
    )
    assert 0.3 < search.share_for_speedup(SHARES, None, None, 4) < 0.45


@pytest.mark.parametrize(("needed", "found"), [(0.3, 0.3125), (0, 1 / 32), (0.99, 1), (2, None)])
def test_the_smallest_share_that_is_good_enough(needed, found):
    assert search.smallest_accepted(SHARES, lambda share, _: share >= needed) == found


def wrong_on(rows):
    """Says class 0 and is sure of it, except on these rows."""
    return SimpleNamespace(logits=lambda tokens: np.where(np.isin(tokens.ids, rows)[:, None], [0, 9.0], [9.0, 0]))


@pytest.mark.parametrize(
    ("mistakes", "accepted"),
    [(range(5), True), (range(9), False), (range(1000, 1010), True), (range(1000, 1030), False)],
    ids=["clearly within", "within, but not by its error", "few unlabelled flips", "many unlabelled flips"],
)
def test_the_judge_errs_on_the_safe_side(mistakes, accepted):
    labelled, unlabelled = (Tokens(ids, ids, np.ones(1000, int)) for ids in np.arange(2000).reshape(2, -1))
    evaluation = Labelled(labelled, np.arange(1000), np.zeros(1000, int))
    judge = search.DropJudge(Classification("ab"), wrong_on([]), evaluation, unlabelled, largest=0.01)
    assert judge.accepts(wrong_on(list(mistakes)), "candidate") == accepted
