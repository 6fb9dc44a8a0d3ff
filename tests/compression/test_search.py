"""The searches, on made-up timings and answers: no test depends on a clock."""

from types import SimpleNamespace

import numpy as np
import pytest

from bertsmith.compression import search
from bertsmith.compression.benchmark import OnnxModel
from bertsmith.compression.constraint import AccuracyConstraint
from bertsmith.compression.progress import Progress
from bertsmith.data.tokens import Tokens
from bertsmith.tasks.base import Dataset
from bertsmith.tasks.classification.task import Classification


@pytest.mark.parametrize(
    ("target", "least", "most"), [(1.5, 1, 1), (4, 0.36, 0.381), (10, 0.08, 0.093), (100, 0.02, 0.02)]
)
def test_the_largest_share_that_is_fast_enough(target, least, most):
    assert least <= search.share_for_speedup(lambda share: 1 / (0.05 + 0.5 * share), target) <= most


@pytest.mark.parametrize("seed", range(20))
def test_noisy_timings_do_not_lead_far_astray(seed):
    rng = np.random.default_rng(seed)
    assert 0.3 < search.share_for_speedup(lambda share: 1 / rng.normal(1, 0.04) / (0.05 + 0.5 * share), 4) < 0.45


@pytest.mark.parametrize(("needed", "found"), [(0.3, 0.3125), (0, 1 / 32), (0.99, 1), (2, None)])
def test_the_smallest_share_that_is_good_enough(monkeypatch, needed, found):
    monkeypatch.setattr(search.Search, "_round", lambda self, pruner, progress, share: pruner * share)
    target, progress, present = (
        search.ToDrop(None, trains=False, untaught=False, narrows=True, judge=None),
        Progress(),
        None,
    )
    while not progress.last and (proposal := target.propose(present or 1, progress)):
        if accepted := proposal.round >= needed:
            present = progress.kept[progress.number] = proposal.round
        progress.candidates.append(SimpleNamespace(accepted=accepted))
        progress.last = proposal.last
    assert present == pytest.approx(found)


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
    evaluation = Dataset(labelled, np.arange(1000), np.zeros(1000, int))

    def export(session):
        return OnnxModel(session, 0, session.logits(labelled))

    judge = AccuracyConstraint(Classification("ab"), export(wrong_on([])), evaluation, unlabelled, largest=0.01)
    assert judge.accepts(export(wrong_on(list(mistakes)))) == accepted
