"""The searches, on made-up timings and answers: no test depends on a clock."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from bertsmith.compression import search
from bertsmith.compression.benchmark import OnnxModel
from bertsmith.compression.constraint import AccuracyConstraint
from bertsmith.compression.progress import Progress
from bertsmith.compression.prune.calibration import calibration_batches
from bertsmith.compression.prune.latency import LatencyTable
from bertsmith.compression.prune.pruner import Pruner
from bertsmith.data.batching import by_length
from bertsmith.data.tokens import Tokens
from bertsmith.model.io.folder import open_model
from bertsmith.tasks.base import Dataset
from bertsmith.tasks.classification.task import Classification
from tests import tiny

CALIBRATION = calibration_batches(tiny.random_tokens([12, 5, 20] * 10), torch.device("cpu"))
TABLE = LatencyTable([([0, 4], [0, 4]), ([0, 64], [0, 4])] * 2)  # a head, or 16 neurons, takes a second


def unit_seconds(network):
    return sum(network.spec.heads) + sum(network.spec.intermediate_sizes) / 16


def speedup_of(network):
    """The fake benchmark: int8 alone doubles the speed, and the embeddings take a second."""
    return 50 / (1 + unit_seconds(network))


@pytest.mark.parametrize(
    ("target", "least", "most"), [(1.5, 1, 1), (4, 0.36, 0.381), (10, 0.08, 0.093), (100, 0.02, 0.02)]
)
def test_the_largest_share_that_is_fast_enough(target, least, most):
    assert least <= search.share_for_speedup(lambda share: 1 / (0.05 + 0.5 * share), target) <= most


@pytest.mark.parametrize("seed", range(20))
def test_noisy_timings_do_not_lead_far_astray(seed):
    rng = np.random.default_rng(seed)
    assert 0.3 < search.share_for_speedup(lambda share: 1 / rng.normal(1, 0.04) / (0.05 + 0.5 * share), 4) < 0.45


@pytest.fixture
def run_search(bert):
    """Follow a search with the real pruner, and return the proposals and the last network that was kept."""

    def run(target, speedup=speedup_of, accepts=lambda _: None):
        original = network = open_model(bert).classifier().requires_grad_(False)
        progress, proposals = Progress(table=TABLE), []
        while not progress.last and (proposal := target.propose(pruner := Pruner(network, CALIBRATION, 0), progress)):
            candidate = pruner.slice_to_shape(proposal.round)
            if (accepted := accepts(unit_seconds(candidate) / unit_seconds(original))) is not False:
                network, progress.kept[progress.number] = candidate, proposal.round
            progress.candidates.append(SimpleNamespace(speedup=speedup(candidate), accepted=accepted))
            progress.last = proposal.last
            proposals.append(proposal)
        return proposals, network if progress.kept else None

    return run


def to_speedup(target, trains=False):
    return search.ToSpeedup(SimpleNamespace(speedup=speedup_of), trains, False, False, target)


@pytest.mark.parametrize("target", [3, 5, 8])
def test_a_speedup_is_reached_in_one_round_and_with_little_to_spare(run_search, target):
    (proposal,), network = run_search(to_speedup(target))
    assert proposal.round.simulate_int8 and target <= speedup_of(network) < 1.25 * target


def test_nothing_is_pruned_where_int8_is_fast_enough(run_search):
    _, network = run_search(to_speedup(1.5))
    assert (network.spec.heads, network.spec.intermediate_sizes) == ((4, 4, 4), (64, 64, 64))


def test_a_speedup_out_of_reach_ends_with_one_head(run_search):
    (proposal,), network = run_search(to_speedup(1000))
    assert proposal.last and (sum(network.spec.heads), sum(network.spec.intermediate_sizes)) == (1, 0)


def test_with_training_a_large_cut_is_made_in_two_rounds(run_search):
    (first, second), network = run_search(to_speedup(8, trains=True))
    assert (first.part, first.round.simulate_int8, second.part, second.round.simulate_int8) == (1 / 3, False, 1, True)
    assert sum(first.round.heads + first.round.widths) > sum(second.round.heads + second.round.widths)
    assert speedup_of(network) >= 8


def test_a_file_that_is_slower_than_its_trial_is_pruned_again_but_not_for_ever(run_search):
    proposals, _ = run_search(to_speedup(3), speedup=lambda _: 2.9)
    sizes = [sum(each.round.heads + each.round.widths) for each in proposals]
    assert len(sizes) == 3 and sizes[0] > sizes[1] > sizes[2]


@pytest.mark.parametrize(("needed", "most"), [(0, 0.05), (0.3, 0.36), (0.6, 0.66), (0.99, 1)])
def test_the_smallest_model_that_is_good_enough(run_search, needed, most):
    _, network = run_search(search.ToDrop(None, False, False, False, None), accepts=lambda share: share >= needed)
    assert needed <= unit_seconds(network) / TABLE.total([4, 64] * 3) <= most


def test_no_model_is_kept_where_none_is_good_enough(run_search):
    proposals, network = run_search(search.ToDrop(None, False, False, False, None), accepts=lambda _: False)
    assert network is None and proposals[-1].round.heads is None  # the last try prunes nothing


def wrong_on(rows):
    """Says class 0 and is sure of it, except on these rows."""
    return SimpleNamespace(
        batches=by_length, logits=lambda tokens: np.where(np.isin(tokens.ids, rows)[:, None], [0, 9.0], [9.0, 0])
    )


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

    judge = AccuracyConstraint(Classification("ab"), export(wrong_on([])), evaluation, unlabelled, 0.01, None)
    assert judge.accepts(export(wrong_on(list(mistakes)))) == accepted
