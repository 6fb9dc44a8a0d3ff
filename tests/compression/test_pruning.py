import copy
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from bertsmith.compression.prune import importance, latency
from bertsmith.compression.prune.calibration import calibration_batches, split_calibration
from bertsmith.compression.prune.importance import score_units, select_sizes
from bertsmith.compression.prune.latency import LatencyTable
from bertsmith.compression.prune.pruning import pad_units, refit, slice_units
from bertsmith.model.io.folder import open_model
from bertsmith.model.packed import Packed
from bertsmith.tasks.head import head_class
from tests import tiny

CPU = torch.device("cpu")
TOKENS = tiny.random_tokens([9, 40, 3, 17] * 5)
CALIBRATION = calibration_batches(tiny.random_tokens([12, 5, 20] * 150, seed=1), CPU)
KEPT = [torch.tensor(units, dtype=torch.int64) for units in ([1, 3], range(5, 60, 2), [], [0, 63], [0, 2, 3], [])]


@pytest.fixture
def network(bert):
    return open_model(bert).classifier().requires_grad_(False)


def test_a_sliced_model_equals_its_masked_twin(family_folder):
    whole = open_model(family_folder).classifier().requires_grad_(False)
    masked = copy.deepcopy(whole)
    for (sublayer, _), units in zip(masked.encoder.sublayers(), KEPT, strict=True):
        gate = torch.zeros(sublayer.units).index_fill(0, units, 1)
        sublayer.output.weight *= gate.repeat_interleave(sublayer.unit_size)
    small = slice_units(whole, KEPT)
    assert (small.spec.heads, small.spec.intermediate_sizes) == ((2, 0, 3), (28, 2, 0))
    assert small.encoder.layers[0].attention.key.weight.shape == (16, 32)
    np.testing.assert_allclose(small.logits(TOKENS), masked.logits(TOKENS), atol=1e-5)
    wide = pad_units(
        small, replace(small.spec, heads=whole.spec.heads, intermediate_sizes=whole.spec.intermediate_sizes)
    )
    np.testing.assert_allclose(wide.logits(TOKENS), masked.logits(TOKENS), atol=1e-5)


def test_refitting_recovers_a_removed_copy_of_a_unit(network):
    for layer in network.encoder.layers:
        for linear in (layer.attention.query, layer.attention.key, layer.attention.value, layer.feed_forward.input):
            for tensor in (linear.weight, linear.bias):
                tensor[len(tensor) // 2 :] = tensor[: len(tensor) // 2]
    expected = network.logits(TOKENS)
    small = slice_units(network, [torch.arange(count) for count in (2, 32) * 3])
    unfitted = np.abs(small.logits(TOKENS) - expected).mean()
    refit(small, network, CALIBRATION)
    assert np.abs(small.logits(TOKENS) - expected).mean() < 0.05 * unfitted
    np.testing.assert_array_equal(network.logits(TOKENS), expected)


def test_an_emptied_sublayer_keeps_its_mean_output_as_its_bias(network):
    small = slice_units(network, [torch.arange(count) for count in (0, 64, 4, 64, 4, 64)])
    refit(small, network, CALIBRATION)
    first = network.encoder.layers[0].attention
    outputs = [first.output(first.expand(network.encoder.embeddings(each), each, False)[1]) for each in CALIBRATION]
    torch.testing.assert_close(small.encoder.layers[0].attention.output.bias, torch.cat(outputs).mean(0))


def test_scores_equal_squared_derivatives_of_gates_row_by_row(network, monkeypatch):
    direction = torch.tensor([1.0, -0.5, -0.5])
    monkeypatch.setattr(importance, "_direction", lambda _, logits, __: direction.expand_as(logits))
    batch = Packed.of(TOKENS, CPU)
    found, means = (
        score_units(network, [batch], seed=0),
        importance._mean_activations(network, [batch]),
    )

    gates = []
    for (sublayer, _), mean in zip(network.encoder.sublayers(), means, strict=True):
        gates.append(torch.ones(sublayer.units, requires_grad=True))
        opening = gates[-1].repeat_interleave(sublayer.unit_size)
        sublayer.merge = lambda residual, x, merge=sublayer.merge, mean=mean, opening=opening: merge(
            residual, mean + (x - mean) * opening
        )
    slopes = [torch.autograd.grad(each, gates, retain_graph=True) for each in network(batch) @ direction]
    torch.testing.assert_close(found, [torch.stack(each).square().sum(0) for each in zip(*slopes, strict=True)])


@pytest.mark.parametrize("task", ["classification", "tagging", "multilabel", "regression"])
def test_random_directions_have_the_fisher_matrix_as_their_covariance(task):
    logits, signs = torch.tensor([1.0, 0.0, -0.5]), torch.tensor(list(product([-1.0, 1.0], repeat=3)))
    draws = head_class(task).fisher_noise(logits.expand_as(signs), signs)
    p, each = logits.softmax(0), logits.sigmoid()
    fisher = {"multilabel": (each * (1 - each)).diag(), "regression": torch.eye(3)}.get(task, p.diag() - p.outer(p))
    torch.testing.assert_close(draws.T.cov(correction=0), fisher)


@pytest.mark.parametrize("share", [0, 0.1, 0.35, 0.8, 1])
def test_selection_is_the_best_of_all_sizes_within_the_time(share):
    torch.manual_seed(0)
    table = LatencyTable([([0, 1, 3], [0, 5, 9]), ([0, 16, 40], [0, 4, 7]), ([0, 3], [0, 3]), ([0, 40], [0, 1])])
    scores = [torch.rand(count) * scale for count, scale in ((3, 9), (40, 1), (3, 1), (40, 0.1))]

    def kept(sizes):
        return sum(float(score.topk(size).values.sum()) for score, size in zip(scores, sizes, strict=True))

    widths, budget = (0, 16, 32, 40), max(5, share * 20)  # the best head is in the first sublayer
    within = [sizes for sizes in product((1, 2, 3), widths, range(4), widths) if table.total(sizes) <= budget]
    chosen = select_sizes(scores, table, share, max_heads=3)
    assert chosen in within
    assert kept(chosen) >= max(kept(sizes) for sizes in within if table.total(sizes) <= max(5, budget - 0.05))


def test_the_latency_table_is_of_sublayers_alone_and_never_falls(network, monkeypatch):
    # The emptied model, then one head and all, 16 neurons and all, twice over. Noise has spoilt the second half.
    timings = [10, 11, 14, 12, 18, 9, 12, 13, 11]
    monkeypatch.setattr(latency, "pass_seconds", lambda *_: timings)
    sizes, seconds = zip(*LatencyTable.measure(network.spec, TOKENS).curves, strict=True)
    assert sizes == ([0, 1, 4], [0, 16, 64]) * 2
    np.testing.assert_allclose(seconds, [[0, 1, 4], [0, 2, 8], [0, 0, 2], [0, 3, 3]], atol=0.21)
    assert (np.diff(seconds) > 0).all()


def test_rows_for_comparison_are_not_calibrated_on():
    calibration, other = split_calibration(tiny.random_tokens(list(range(1, 41))), seed=0)
    assert len(other) == 10
    assert sorted([*calibration.lengths, *other.lengths]) == list(range(1, 41))
