"""Each distillation loss against a value worked out by hand, and against a plain twin that sees one row at a time."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from bertsmith import InputError
from bertsmith.compression.distill.job import soft_label_loss
from bertsmith.compression.distill.matches import MATCH_LOSSES, RowPadding
from bertsmith.compression.distill.pairing import pair_hidden_states, resolve_matches
from bertsmith.compression.distill.tracing import HiddenStates
from bertsmith.compression.prune.pruning import slice_units
from bertsmith.compression.recipe.schema import Distillation, Match
from bertsmith.model.io.folder import open_model
from bertsmith.model.packed import Packed
from tests import tiny

CPU = torch.device("cpu")
LENGTHS = np.array([3, 7, 1, 5])


def ce(found, wanted):
    return -(wanted.softmax(-1) * found.log_softmax(-1)).sum(-1)


# Of one row without padding: the values that are averaged. Hidden states come from two layers.
TWINS = {
    "hidden_mse": lambda s, t: ((s[0] - t[0]) ** 2).mean(1),
    "cosine": lambda s, t: 1 - (s[0] * t[0]).sum(1) / s[0].norm(dim=1) / t[0].norm(dim=1),
    "fsp": lambda s, t: functional.mse_loss(s[0].T @ s[1] / len(s[0]), t[0].T @ t[1] / len(t[0])),
    "nst": lambda s, t: (s[0] @ s[1].T / 6 - t[0] @ t[1].T / 6) ** 2,
    "attention_mse": lambda s, t: ((s - t) ** 2).mean(0),
    "attention_ce": lambda s, t: ce(s, t).mean(0),
    "attention_mse_pooled": lambda s, t: (s.mean(0) - t.mean(0)) ** 2,
    "attention_ce_pooled": lambda s, t: ce(s.mean(0), t.mean(0)),
}


@pytest.mark.parametrize("name", TWINS)
def test_a_match_equals_its_twin_whatever_the_padding_holds(name):
    torch.manual_seed(0)
    loss = MATCH_LOSSES[name]
    if loss.reads == "attention":
        sides = [(9 * torch.randn(4, 2, 7, 7),) for _ in range(2)]
        by_row = [[side[0][row, :, :n, :n] for row, n in enumerate(LENGTHS)] for side in sides]
    else:
        sides = [tuple(torch.randn(2, 16, 6)) for _ in range(2)]
        by_row = [torch.stack(side).split(LENGTHS.tolist(), 1) for side in sides]
    expected = torch.cat([TWINS[name](*row).flatten() for row in zip(*by_row, strict=True)]).mean()
    torch.testing.assert_close(loss.total(*sides, RowPadding(LENGTHS, CPU)) / loss.count(LENGTHS), expected)


def test_pkd_by_hand():
    ours, theirs = torch.tensor([[3.0, 4], [0, 2]]), torch.tensor([[5.0, 0], [0, 7]])
    total = MATCH_LOSSES["pkd"].total((ours,), (theirs,), RowPadding(np.ones(2, int), CPU))
    assert total == pytest.approx(0.4**2 + 0.8**2)
    assert {"pkd", *TWINS} == MATCH_LOSSES.keys()


# At a temperature of 2 the teacher says 3/4 and 1/4, and the student 1/2 and 1/2.
DIVERGENCE = 3 / 4 * math.log(3 / 2) + 1 / 4 * math.log(1 / 2)


@pytest.mark.parametrize(
    ("task", "kind", "expected"),
    [
        ("classification", "ce", 4 * DIVERGENCE),
        ("tagging", "ce", 4 * DIVERGENCE),
        ("multilabel", "ce", 4 * DIVERGENCE / 2),  # they agree on the second label
        ("classification", "mse", math.log(9) ** 2 / 2),
        ("regression", "ce", math.log(9) ** 2 / 2),
    ],
)
def test_soft_labels_by_hand(task, kind, expected):
    logits = torch.zeros(1, 2, requires_grad=True)
    total = soft_label_loss(logits, torch.tensor([[math.log(9), 0]]), task, Distillation(soft_loss=kind))
    assert total.item() == pytest.approx(expected)
    if kind == "ce" and task != "regression":
        slopes = [-0.25, 0] if task == "multilabel" else [-0.5, 0.5]
        assert torch.autograd.grad(total, logits)[0][0].tolist() == pytest.approx(slopes)


def test_a_trace_has_the_states_and_attention_of_transformers(bert):
    tokens, network, oracle = tiny.random_tokens(LENGTHS.tolist()), open_model(bert).classifier(), tiny.oracle(bert)
    oracle.set_attn_implementation("eager")
    inputs = {name: torch.from_numpy(each) for name, each in tokens.padded().items()}
    wanted, real = oracle(**inputs, output_hidden_states=True, output_attentions=True), inputs["attention_mask"] == 1
    for full_last_layer in (False, True):
        trace = HiddenStates.of(network, Packed.of(tokens, CPU), full_last_layer=full_last_layer)
        torch.testing.assert_close(trace.logits(), wanted.logits)
        torch.testing.assert_close(trace.first(3), wanted.hidden_states[3][:, 0])
    for found, expected in zip(trace.hidden, wanted.hidden_states, strict=True):
        torch.testing.assert_close(found, expected[real])
    (scores,) = trace.read(Match(teacher=2, student=2, loss="attention_ce"), 2, RowPadding(LENGTHS, CPU))
    torch.testing.assert_close(scores[3, :, :5, :5].softmax(-1), wanted.attentions[1][3, :, :5, :5])


def test_default_pairs_follow_the_kept_layers_or_an_even_stride(bert):
    teacher = open_model(bert).config.spec
    student = open_model(bert).with_layers([0, 1]).config.spec
    assert pair_hidden_states(student, teacher, [0, 1]) == [0, 1, 2]
    assert pair_hidden_states(student, teacher, None) == [0, 2, 3]


def test_attention_is_pooled_where_heads_differ_and_left_out_where_there_are_none(bert):
    whole = open_model(bert).classifier()
    pruned = slice_units(whole, [torch.arange(count) for count in (4, 64, 2, 64, 0, 64)]).spec
    found = resolve_matches(Distillation(mode="full"), pruned, whole.spec, range(4))
    assert [(each.loss, each.student, each.first_only) for each in found[2:]] == [
        ("hidden_mse", 2, False),
        ("hidden_mse", 3, True),
        ("attention_mse", 1, False),
        ("attention_mse_pooled", 2, False),
    ]
    for layer, cause in ((2, "attention_ce_pooled"), (3, "no heads left"), (4, "from 1 to 3")):
        settings = Distillation(matches=(Match(teacher=1, student=layer, loss="attention_ce"),))
        with pytest.raises(InputError, match=cause):
            resolve_matches(settings, pruned, whole.spec, range(4))
