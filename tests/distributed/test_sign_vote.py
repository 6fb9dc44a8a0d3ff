import pytest
import torch
import torch.distributed as dist
from torch import nn

from bertsmith.distributed.exchanges.sign_vote import SignVote
from bertsmith.distributed.exchanges.wire import DryWire, Wire
from tests.distributed.processes import Processes

SHAPES = {"table": (9, 100), "matrix": (16, 64), "bias": (3,), "sometimes": (70,), "unused": (5, 5)}
RATES = {name: 0.01 * number for number, name in enumerate(SHAPES, 1)}
DECAYS = dict.fromkeys(SHAPES, 0.1) | {"bias": 0.0}


@pytest.fixture(scope="module", params=[2, 3])
def group(request):
    with Processes(request.param) as processes:
        yield processes


def start(device="cpu"):
    torch.manual_seed(0)
    return {name: nn.Parameter(torch.randn(shape).to(device)) for name, shape in SHAPES.items()}


def script(steps, size):
    """Gradients by step and rank. A process sees one row of the table in a step, and none sees the last two."""
    torch.manual_seed(1)

    def gradients(step, rank):
        found = {name: torch.randn(shape) for name, shape in SHAPES.items() if name != "unused"}
        found["table"] *= torch.arange(9)[:, None] == step + rank
        found["matrix"][:8, 5] = 0
        if step != rank:
            del found["sometimes"]
        return found

    return [[gradients(step, rank) for rank in range(size)] for step in range(steps)]


def play(steps, scale=1.0, saved=None, wire=None, device="cpu"):
    wire, parameters, taken = wire or Wire(dist.group.WORLD), start(device), []
    voter = SignVote(parameters, wire)
    if saved:
        voter.load_state_dict(saved[wire.rank]["state"])
        nn.ParameterDict(parameters).load_state_dict(saved[wire.rank]["weights"])
    for step in steps:
        for name, parameter in parameters.items():
            parameter.grad = step[wire.rank][name].to(device) if name in step[wire.rank] else None
        taken.append(voter.step(RATES, DECAYS, scale))
    weights = {name: parameter.detach().cpu() for name, parameter in parameters.items()}
    return {"weights": weights, "state": voter.state_dict(), "taken": taken}


def plainly(steps):
    weights = {name: parameter.detach() for name, parameter in start().items()}
    momenta = {name: torch.zeros(len(steps[0]), *shape) for name, shape in SHAPES.items()}
    for step in steps:
        for name, weight in weights.items():
            ballots = torch.zeros_like(momenta[name])
            for rank, gradients in enumerate(step):
                if name in gradients:
                    ballots[rank] = momenta[name][rank].mul_(0.9).add_(gradients[name] * 0.1).sign()
            moved = weight * (1 - RATES[name] * DECAYS[name]) - RATES[name] * ballots.sum(0).sign()
            weights[name] = torch.where(ballots.any(0), moved, weight)
    return weights


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_every_process_has_the_bits_of_a_plain_vote(group):
    steps = script(5, group.size)
    for run in group.run(play, steps):
        assert run["taken"] == [True] * 5
        assert_same(run["weights"], plainly(steps))


def test_weights_that_never_had_a_gradient_keep_their_bits(group):
    for run in group.run(play, script(5, group.size)):
        moved = {name: run["weights"][name] != weight for name, weight in start().items()}
        assert not moved["unused"].any() and not moved["table"][7:].any() and not moved["matrix"][:8, 5].any()
        assert moved["table"][:6].all() and moved["sometimes"].all()


def test_a_tie_only_decays_and_one_voice_is_a_majority(group):
    voices = [[1.0, 1.0, 0.0], [-5.0, 0.0, 0.0], [0.0, 0.0, 0.0]]
    step = [{"bias": torch.tensor(voice), "unused": torch.full((5, 5), voice[0])} for voice in voices]
    weights, before = group.run(play, [step])[0]["weights"], start()
    assert_same(weights["bias"], before["bias"] - RATES["bias"] * torch.tensor([0, 1, 0]))
    assert_same(weights["unused"], before["unused"] * (1 - RATES["unused"] * DECAYS["unused"]))


def test_a_word_that_is_not_seen_again_comes_to_rest():
    seen, unseen = ([{"table": torch.full(SHAPES["table"], value)}] for value in (1e-3, 0.0))
    early, late = (play([seen, *[unseen] * steps], wire=DryWire(2))["weights"] for steps in (100, 120))
    assert_same(late, early)


def test_a_step_without_gradients_changes_nothing(group):
    assert_same(group.run(play, [[{}] * group.size])[0]["weights"], start())


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_one_process_that_overflows_makes_all_skip_the_step(group, bad):
    first, spoiled, last = script(3, group.size)
    spoiled[-1]["bias"][1] = bad
    for run, clean in zip(group.run(play, [first, spoiled, last]), group.run(play, [first, last]), strict=True):
        assert run["taken"] == [True, False, True]
        assert_same([run["weights"], run["state"]], [clean["weights"], clean["state"]])


def test_the_momentum_is_kept_unscaled(group):
    steps = script(2, group.size)
    scaled = [[{name: 1024 * gradient for name, gradient in own.items()} for own in step] for step in steps]
    assert_same(group.run(play, scaled, 1 / 1024), group.run(play, steps))


def test_resumes_bit_for_bit(group):
    steps = script(5, group.size)
    resumed = group.run(play, steps[2:], saved=group.run(play, steps[:2]))
    for run, whole in zip(resumed, group.run(play, steps), strict=True):
        assert_same([run["weights"], run["state"]], [whole["weights"], whole["state"]])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_dry_wire_votes_as_one_process_would(device):
    steps = script(3, 1)
    assert_same(play(steps, wire=DryWire(4), device=device)["weights"], plainly(steps))


@pytest.mark.parametrize(("rows", "columns", "bits"), [(1000, 384, 1.04), (100, 384, 0.14), (1000, 1, 0.37)])
def test_sends_about_a_bit_for_a_weight_and_nothing_for_an_unused_row(rows, columns, bits):
    table, wire = nn.Parameter(torch.zeros(1000, 384)), DryWire(2)
    table.grad = torch.zeros_like(table)
    table.grad[:rows, :columns] = 1
    assert SignVote({"table": table}, wire).step({"table": 1}, {"table": 0})
    transfers = wire.take_transfers()
    assert len(transfers) == 2 and sum(8 * transfer.bytes for transfer in transfers) < bits * table.numel()
    assert_same(table.detach(), -table.grad)


def test_refuses_a_momentum_that_would_ignore_gradients():
    with pytest.raises(ValueError, match="momentum"):
        SignVote(start(), DryWire(2), momentum=1)
