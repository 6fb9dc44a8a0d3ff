from functools import partial

import numpy as np
import pytest
import torch
import transformers
from sklearn.linear_model import LogisticRegression

import bertsmith
from bertsmith.finetuning.probe import fit_linear
from tests import tiny


def test_the_fit_equals_scikit_learn():
    torch.manual_seed(0)
    features = torch.randn(200, 6)
    targets = (features[:, :3] + torch.randn(200, 3)).argmax(1)
    loss = partial(torch.nn.functional.cross_entropy, target=targets)
    weight, bias = fit_linear(features, loss, torch.zeros(3, 6), torch.zeros(3), 0.05)
    expected = LogisticRegression(C=1 / (0.05 * 200), tol=1e-8).fit(features, targets)
    np.testing.assert_allclose(weight, expected.coef_, atol=2e-3)
    np.testing.assert_allclose(bias, expected.intercept_, atol=2e-3)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_probe_classifies_before_any_step(family, table, unseen_table, tmp_path):
    start = tiny.save(tmp_path / "start", family, kind=transformers.AutoModel)
    probe, random = (
        bertsmith.finetune(table, out=tmp_path / how, model=start, steps=0, head_init=how, eval=unseen_table)
        for how in ("probe", "random")
    )
    assert random.metrics["accuracy"] < 0.5
    assert probe.metrics["accuracy"] > 0.75
