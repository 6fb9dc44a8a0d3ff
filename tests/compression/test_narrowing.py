import numpy as np
import pytest
import torch

import bertsmith
from bertsmith.compression.prune.calibration import calibration_batches
from bertsmith.compression.prune.narrowing import (
    highest_variance_dimensions,
    narrow_network,
    possible_widths,
    refit_narrowed,
)
from bertsmith.compression.prune.pruning import slice_units
from bertsmith.model.io.folder import open_model
from tests import tiny

TOKENS = tiny.random_tokens([9, 40, 3, 17] * 5)
CALIBRATION = calibration_batches(tiny.random_tokens([12, 5, 20] * 150, seed=1), torch.device("cpu"))


def test_refitting_recovers_dimensions_that_were_copies(bert):
    """Every second half repeats the first, so that even the norms can do without it."""
    wide = slice_units(open_model(bert).classifier().requires_grad_(False), [torch.arange(n) for n in (2, 64) * 3])
    for name, weight in wide.state_dict().items():
        if name.startswith("encoder.embeddings"):
            weight[..., 16:] = weight[..., :16]
        elif any(part in name for part in ("output", "norm", "pooler")):
            weight[16:] = weight[:16]
    expected, narrow = wide.logits(TOKENS), narrow_network(wide, range(16)).requires_grad_(False)
    unfitted = np.abs(narrow.logits(TOKENS) - expected).mean()
    refit_narrowed(narrow, wide, range(16), CALIBRATION)
    assert np.abs(narrow.logits(TOKENS) - expected).mean() < 0.05 * unfitted
    np.testing.assert_array_equal(wide.logits(TOKENS), expected)


def test_dimensions_that_never_vary_go_first(bert):
    network = open_model(bert).classifier().requires_grad_(False)
    for name, weight in network.state_dict().items():
        if name.endswith("norm.weight"):
            weight[1::2] = 0
    assert highest_variance_dimensions(network, CALIBRATION, 16) == list(range(0, 32, 2))


@pytest.mark.parametrize("family_folder", [each for each in tiny.FAMILIES if each != "modernbert"], indirect=True)
def test_transformers_can_hold_a_narrowed_model(family_folder, tmp_path):
    model = open_model(family_folder)
    assert (16 in possible_widths(model.config.spec)) == (model.config.spec.embedding_size == 32)
    kept = [0, 2, 3], range(64), [3], range(8), [], range(64)
    smaller = slice_units(model.classifier(), [torch.tensor(each, dtype=torch.int64) for each in kept])
    (tmp_path / "narrow").mkdir()
    model.holding(narrow_network(smaller, range(4, 28))).save(tmp_path / "narrow")
    bertsmith.export(tmp_path / "narrow", out=tmp_path / "stock", format="transformers")
    ours = bertsmith.load(tmp_path / "narrow").predict(tiny.pairs())
    theirs = torch.tensor(tiny.oracle_logits(tmp_path / "stock", tiny.pairs())).softmax(1).amax(1)
    assert [each.score for each in ours] == pytest.approx(theirs.tolist(), abs=1e-5)
    assert tiny.oracle(tmp_path / "stock").config.hidden_size == 24
