import copy

import pytest
import torch
import transformers

from bertsmith.options import TrainingOptions
from bertsmith.training.optimizer import Optimizer
from bertsmith.training.schedules import rate_share


def test_loss_scaling_changes_nothing_and_an_overflow_skips_its_step():
    torch.manual_seed(0)
    plain, x = torch.nn.Linear(4, 2), 3 * torch.randn(5, 4)
    scaled = copy.deepcopy(plain)
    for network, factors in ((plain, [1, 0.01, 1]), (scaled, [1, torch.inf, 0.01, 1])):
        optimizer = Optimizer(network, 0, TrainingOptions(), scale_loss=network is scaled)
        for factor in factors:
            optimizer.backward(factor * network(x).square().mean())
            optimizer.step(0.1)
    torch.testing.assert_close(scaled.state_dict(), plain.state_dict())
    assert optimizer._scale == 2**15


@pytest.mark.parametrize(("ours", "theirs"), [("linear",) * 2, ("cosine",) * 2, ("constant", "constant_with_warmup")])
def test_schedules_equal_transformers(ours, theirs):
    schedule = transformers.get_scheduler(theirs, torch.optim.SGD([torch.zeros(1)]), 10, 50)
    expected = [schedule.lr_lambdas[0](step) for step in range(50)]
    assert [rate_share(ours, 0.2, step, 50) for step in range(50)] == pytest.approx(expected)


def test_the_other_schedules():
    assert [rate_share("wsd", 0, step, 100) for step in (0, 80, 90, 99)] == pytest.approx([1, 1, 0.5, 0.05])
    assert [rate_share("exponential", 0, step, 100) for step in (0, 50)] == pytest.approx([1, 0.1])
