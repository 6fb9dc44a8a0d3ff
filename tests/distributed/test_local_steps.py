import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from bertsmith.distributed.exchanges.local_steps import LocalSteps
from bertsmith.distributed.exchanges.wire import DryWire, Wire
from tests.distributed.processes import Processes


@pytest.fixture(scope="module", params=[2, 3])
def group(request):
    with Processes(request.param) as processes:
        yield processes


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))


def descend(model, step, ranks):
    """One step of SGD on the batches of `ranks`."""
    x = torch.cat([torch.randn(8, 4, generator=torch.Generator().manual_seed(10 * step + rank)) for rank in ranks])
    model.zero_grad()
    (model(x) - x[:, :1]).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def play(steps, every, saved=None, meetings=1, **options):
    model, wire = network(), Wire(dist.group.WORLD)
    local = LocalSteps(dict(model.named_parameters()), wire, **options)
    if saved:
        model.load_state_dict(saved[wire.rank][0])
        local.load_state_dict(saved[wire.rank][1])
    for step in steps:
        descend(model, step, [wire.rank])
        for _ in range(meetings * ((step + 1) % every == 0)):
            local.synchronize()
    return model.state_dict(), local.state_dict()


def test_one_local_step_of_sgd_is_synchronous_sgd(group):
    model = network()
    for step in range(6):
        descend(model, step, range(group.size))
    assert_close(group.run(play, range(6), 1, outer_lr=1, momentum=0)[0][0], model.state_dict())


def test_the_outer_step_is_nesterov_on_the_mean_change(group):
    model, own = network(), network()
    outer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5, nesterov=True)
    for first in (0, 3, 6):
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight)
        for rank in range(group.size):
            own.load_state_dict(model.state_dict())
            for step in range(first, first + 3):
                descend(own, step, [rank])
            for weight, moved in zip(model.parameters(), own.parameters(), strict=True):
                weight.grad += (weight - moved).detach() / group.size
        outer.step()
    runs = group.run(play, range(9), 3)
    assert_close(runs[0][0], model.state_dict())
    assert_close(runs, [runs[0]] * group.size, rtol=0, atol=0)


def test_meeting_twice_is_meeting_once(group):
    assert_close(group.run(play, range(6), 3, meetings=2), group.run(play, range(6), 3), rtol=0, atol=0)


def test_resumes_bit_for_bit_between_two_meetings(group):
    saved = group.run(play, range(5), 3)
    assert_close(group.run(play, range(5, 9), 3, saved), group.run(play, range(9), 3), rtol=0, atol=0)


def test_the_mean_state_meets_where_the_processes_would_have(group):
    saved = group.run(play, range(5), 3)
    model = network()
    local = LocalSteps(dict(model.named_parameters()), DryWire(5))
    for part, states in zip((model, local), zip(*saved, strict=True), strict=True):
        part.load_state_dict({key: sum(state[key] for state in states) / group.size for key in states[0]})
    local.synchronize()
    assert_close(model.state_dict(), group.run(meet, saved)[0])


def meet(saved):
    model = network()
    local = LocalSteps(dict(model.named_parameters()), Wire(dist.group.WORLD))
    for part, state in zip((model, local), saved[dist.get_rank()], strict=True):
        part.load_state_dict(state)
    local.synchronize()
    return model.state_dict()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_changes_count_from_the_anchor_and_travel_in_one_collective(device):
    parameters, wire = {name: nn.Parameter(torch.zeros(2, device=device)) for name in "ab"}, DryWire(2)
    parameters["a"].detach().fill_(10)
    local = LocalSteps(parameters, wire, outer_lr=0.5, momentum=0)
    parameters["a"].detach()[0] = 12
    local.synchronize()
    assert [weight.tolist() for weight in parameters.values()] == [[11, 10], [0, 0]]
    assert len(wire.take_transfers()) == 1


@pytest.mark.parametrize("options", [{"outer_lr": 0}, {"momentum": 1}])
def test_refuses_options_that_cannot_train(options):
    with pytest.raises(ValueError, match="Expected an outer rate"):
        LocalSteps(dict(network().named_parameters()), DryWire(2), **options)
