import copy

import pytest
import torch
import transformers

from bertsmith.options import TrainingOptions
from bertsmith.training.optimizer import Optimizer, lr_multiplier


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
    assert optimizer.scale == 2**15


@pytest.mark.parametrize(("ours", "theirs"), [("linear",) * 2, ("cosine",) * 2, ("constant", "constant_with_warmup")])
def test_schedules_equal_transformers(ours, theirs):
    schedule = transformers.get_scheduler(theirs, torch.optim.SGD([torch.zeros(1)]), 10, 50)
    expected = [schedule.lr_lambdas[0](step) for step in range(50)]
    assert [lr_multiplier(ours, 0.2, step, 50) for step in range(50)] == pytest.approx(expected)


def test_the_other_schedules():
    assert [lr_multiplier("wsd", 0, step, 100) for step in (0, 80, 90, 99)] == pytest.approx([1, 1, 0.5, 0.05])
    assert [lr_multiplier("exponential", 0, step, 100) for step in (0, 50)] == pytest.approx([1, 0.1])


def test_without_bias_correction_equals_a_plain_twin():
    torch.manual_seed(0)
    ours, x = torch.nn.Linear(4, 2), torch.randn(5, 4)
    twin = copy.deepcopy(ours)
    optimizer = Optimizer(ours, 0, TrainingOptions(no_bias_correction=True, clip=0, weight_decay=0.3), scale_loss=False)
    moments = dict.fromkeys(twin.parameters(), (0, 0))
    for rate in (0.01, 0.03, 0.02, 0.01):
        optimizer.backward(ours(x).square().mean())
        optimizer.step(rate)
        for (weight, (mean, square)), gradient in zip(
            moments.items(), torch.autograd.grad(twin(x).square().mean(), list(moments)), strict=True
        ):
            moments[weight] = mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
            decay = 0.3 if weight is twin.weight else 0
            weight.data -= rate * (mean / (square.sqrt() + 1e-8) + decay * weight.data)
    torch.testing.assert_close(ours.state_dict(), twin.state_dict())


def test_the_loss_scale_is_restored_only_where_the_loss_is_scaled():
    network = torch.nn.Linear(4, 2)
    first, scaled, plain = (Optimizer(network, 0, TrainingOptions(), scale_loss=on) for on in (True, True, False))
    for factor in (torch.inf, 1e-3):
        first.backward(factor * network.weight.sum())
        first.step(0.1)
    for optimizer in (scaled, plain):
        optimizer.load_state_dict(first.state_dict())
    torch.testing.assert_close(scaled.state_dict(), first.state_dict(), atol=0, rtol=0)
    assert (scaled.scale, plain.scale) == (2**15, 1)
