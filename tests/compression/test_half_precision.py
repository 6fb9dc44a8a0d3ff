"""Distillation losses under fp16 autocast, on states as large as a real BERT's few outliers."""

import numpy as np
import pytest
import torch

from bertsmith.compression.distill.matches import MATCH_LOSSES, RowPadding


@pytest.mark.parametrize("name", [name for name, loss in MATCH_LOSSES.items() if loss.reads != "attention"])
def test_a_loss_and_its_gradient_are_those_of_fp32(name):
    generator, rows = torch.Generator().manual_seed(0), RowPadding(np.array([300, 100]), torch.device("cpu"))
    ours, theirs = 20 + torch.randn(2, 2, 400, 256, generator=generator)
    found = []
    for in_fp16 in (True, False):
        with torch.autocast("cpu", torch.float16, in_fp16):
            total = MATCH_LOSSES[name].total(tuple(ours.requires_grad_()), tuple(theirs), rows)
        found.append((total, *torch.autograd.grad(total, ours)))
    assert found[0][0].isfinite()
    torch.testing.assert_close(*found)
