from dataclasses import replace
from itertools import product

import pytest
import torch

from bertsmith import InputError
from bertsmith.distributed.exchanges import feedback, powersgd, sparse
from bertsmith.distributed.exchanges.registry import EXCHANGES, _copy, dry_run, parse
from bertsmith.distributed.exchanges.wire import DryWire
from tests.distributed.processes import Processes
from tests.distributed.scripted import (
    ALL_IN_ONE,
    DENSE,
    LOSSY,
    ONE_EACH,
    SEVERAL,
    SHAPES,
    assert_nothing_is_lost,
    assert_same,
    assert_same_steps,
    gradients,
    mean,
    play,
    script,
)


@pytest.fixture(scope="module", params=[2, 3])
def group(request):
    with Processes(request.param) as processes:
        yield processes


def means(step):
    return {name: mean(step, name) for name in SHAPES}


def test_every_exchange_is_tested():
    assert {parse(name).kind for name in DENSE + LOSSY} == set(EXCHANGES)


@pytest.mark.parametrize(
    ("name", "bucket_mb"), [*product(DENSE, [SEVERAL]), *product([*LOSSY, "powersgd:2,2"], [SEVERAL, ALL_IN_ONE])]
)
def test_nothing_is_lost_and_overlap_changes_no_bit(group, name, bucket_mb):
    steps = script(4, group.size)
    runs = group.run(play, name, steps, bucket_mb)
    assert_nothing_is_lost(runs, steps, {"fp16": 0.01, "bf16": 0.08}.get(name, 1e-5))
    assert_same_steps(group.run(play, name, steps, bucket_mb, overlap=False), runs)


@pytest.mark.parametrize("name", ["allreduce", "ps", "powersgd:50", "topk:1", "topk-global:1", "mstopk:1", "randomk:1"])
def test_the_lossless_setting_gives_the_mean(group, name):
    # Sixths and their sums are exact here, so there is no rounding to allow for.
    steps = [[{key: (9 * g).round() * 6 for key, g in each.items()} for each in step] for step in script(2, group.size)]
    for found, step in zip(group.run(play, name, steps)[0], steps, strict=True):
        assert_same(found.output, means(step))


@pytest.mark.parametrize("name", DENSE + LOSSY)
def test_the_buckets_change_only_the_order_of_a_sum(group, name):
    many, one = (group.run(play, name, script(3, group.size), size) for size in (ONE_EACH, ALL_IN_ONE))
    assert len(many[0][0].layout) == len(SHAPES) and len(one[0][0].layout) == 1
    ordered = group.size == 2 or "topk" in name or name == "ps"
    assert_same_steps(many, one, 0 if ordered else {"fp16": 0.004, "bf16": 0.03}.get(name, 1e-4))


@pytest.mark.parametrize("name", LOSSY)
def test_exact_parameters_get_their_mean_and_the_others_lose_nothing(group, name):
    steps, exact = script(3, group.size), {"head", "bias"}
    runs = group.run(play, name, steps, exact=exact, scales=[1, 8, 2])
    assert_nothing_is_lost(runs, steps, 1e-5)
    for found, step in zip(runs[-1], steps, strict=True):
        assert_same({key: found.output[key] for key in exact}, {key: mean(step, key) for key in exact}, 1e-6)
        assert not torch.allclose(found.output["table"], mean(step, "table").float(), atol=0.1)
    buckets = [[(key, steps[0][0][key]) for key in bucket] for bucket in runs[0][0].layout]
    sent = [each.sent(0, group.size) for cost in dry_run(name, buckets, group.size, exact) for each in cost.transfers]
    assert sum(sent) == runs[0][0].cost.bytes_sent


@pytest.mark.parametrize("name", LOSSY)
def test_an_overflow_in_an_exact_parameter_leaves_the_state(group, name):
    steps = script(2, group.size)
    steps[1][0]["head"][0, 0] = torch.inf
    for before, after in group.run(play, name, steps, exact={"head"}):
        assert not all(each.isfinite().all() for each in after.output.values())
        assert_same(after.state, before.state)


def test_fp16_divides_before_it_sums(group):
    step = [{name: torch.full(shape, 49152.0) for name, shape in SHAPES.items()}] * group.size
    assert_same(group.run(play, "fp16", [step])[0][0].output, step[0])


def test_powersgd_follows_its_formulas(group):
    steps = script(2, group.size)
    runs = group.run(play, "powersgd:2", steps)
    assert {key for key in runs[0][0].state if key.endswith(":q")} == {"table:q", "filter:q", "head:q"}
    for name in "table", "filter", "head":
        states = [run[0].state for run in runs]
        ms = [(g[name] + state[f"{name}:residual"]).flatten(1) for g, state in zip(steps[1], states, strict=True)]
        p = torch.linalg.qr(sum(m @ states[0][f"{name}:q"].T for m in ms)).Q
        q = sum(m.T @ p for m in ms) / group.size
        for m, run in zip(ms, runs, strict=True):
            torch.testing.assert_close(run[1].output[name].flatten(1), p @ q.T)
            torch.testing.assert_close(run[1].state[f"{name}:residual"].flatten(1), m - p @ p.T @ m)
            torch.testing.assert_close(run[1].state[f"{name}:q"].T, q / q.norm(dim=0))
    for name in "bias", "thin", "scalar":
        torch.testing.assert_close(runs[0][1].output[name], mean(steps[1], name).float())


def test_powersgd_takes_its_dense_steps_first(group):
    steps = script(3, group.size)
    run = group.run(play, "powersgd:2,2", steps)[0]
    assert_same(run[1].output, means(steps[1]), 1e-6)
    assert [torch.linalg.matrix_rank(step.output["table"]) for step in run] == [24, 24, 2]


@pytest.mark.parametrize("size", [1e-12, 1.0, 1e12])
def test_powersgd_learns_again_after_a_zero_gradient(group, size):
    zeros = {name: torch.zeros(shape) for name, shape in SHAPES.items()}
    table = size * gradients(0, 0)["table"][:, :2] @ gradients(1, 0)["table"][:2]
    table[:2] = 0  # the rows that QR's basis for a zero matrix would find
    run = group.run(play, "powersgd:2", [[zeros] * group.size, [zeros | {"table": table}] * group.size])[0]
    assert_same(run[0].output, zeros)
    assert_same(run[1].output, zeros | {"table": table}, 1e-4 * size)


def largest(tensor):
    places = tensor.abs().flatten().topk(max(1, round(0.1 * tensor.numel()))).indices
    return torch.zeros_like(tensor).put_(places, tensor.take(places))


@pytest.mark.parametrize("name", ["topk:0.1", "mstopk:0.1"])
def test_topk_averages_the_largest_of_each_tensor(group, name):
    [step] = script(1, group.size)
    expected = {key: sum(largest(each[key]) for each in step) / group.size for key in SHAPES}
    assert_same(group.run(play, name, [step])[0][0].output, expected)


def test_global_topk_averages_the_largest_of_the_model(group):
    def flat(tensors):
        return torch.cat([tensor.flatten() for tensor in tensors.values()])

    [step] = script(1, group.size)
    found = group.run(play, "topk-global:0.1", [step])[0][0].output
    assert torch.equal(flat(found), sum(largest(flat(each)) for each in step) / group.size)


def test_global_topk_spends_nothing_on_an_unused_parameter(group):
    large = [{name: 100 * each for name, each in gradients(0, 0).items() if name == "table"}] * group.size
    run = group.run(play, "topk-global:0.1", [large, [gradients(1, 0, without=["table"])] * group.size])[0]
    assert [sum(int(each.count_nonzero()) for each in step.output.values()) for step in run] == [239, 239]


def test_randomk_draws_anew_at_each_step_and_does_not_rescale(group):
    steps = script(2, group.size)
    first, second = (step.output["table"] for step in group.run(play, "randomk:0.2", steps)[0])
    assert first.count_nonzero() == second.count_nonzero() == 240
    assert (first * second).count_nonzero() < 100
    torch.testing.assert_close(first, mean(steps[0], "table").float() * (first != 0))


@pytest.mark.parametrize("name", DENSE + LOSSY)
def test_a_dry_run_sends_what_a_real_one_does(group, name):
    real = group.run(play, name, script(1, group.size))[0][0]
    given = gradients(0, 0)
    costs = dry_run(name, [[(key, given[key]) for key in bucket] for bucket in real.layout], group.size)
    assert sum(transfer.sent(0, group.size) for cost in costs for transfer in cost.transfers) == real.cost.bytes_sent
    assert len(costs) == len(real.layout) and all(cost.codec > 0 and len(cost.transfers) <= 2 for cost in costs)
    assert_same(given, gradients(0, 0))


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("allreduce", [4800]),
        ("bf16", [2400]),
        ("powersgd:2,100", [4 + 400, 192]),
        ("topk:0.1", [4 + 960]),
        ("randomk:0.1", [8 + 480]),
    ],
)
def test_the_size_of_the_messages(name, sizes):
    [cost] = dry_run(name, [[("table", gradients(0, 0)["table"])]], 2)
    assert [transfer.bytes for transfer in cost.transfers] == sizes


@pytest.mark.parametrize("name", LOSSY)
def test_the_masks_of_a_gpu_give_the_bits_of_the_branches_of_a_cpu(name, monkeypatch):
    def run(scale):
        """The second step leaves a parameter out, and the third overflows."""
        exchange, results = parse(name).build(DryWire(2), gradients(0, 0), 0), []
        for step in range(3):
            given = {key: 8 * each * (step != 1 or key != "head") for key, each in gradients(step, 0).items()}
            given["bias"][0] = torch.inf if step == 2 else 1
            bucket = _copy(list(given.items()), last=True)
            exchange.run(replace(bucket, used={key for key, each in given.items() if each.any()}), scale)
            results.append([bucket.buffer, {key: each.clone() for key, each in exchange.state.items()}])
        return results

    expected = run(8.0)
    for module in feedback, powersgd, sparse:
        monkeypatch.setattr(module, "possibly", lambda _: True)
    torch.testing.assert_close(run(torch.tensor(8.0)), expected, rtol=0, atol=0, equal_nan=True)


def test_an_exchange_has_one_name():
    given = ["ps", "powersgd", "powersgd:4,0", "powersgd:2, 10", "topk:1e-2", "mstopk", "randomk", "topk-global:1"]
    names = [parse(name).name for name in given]
    assert " ".join(names) == "ps powersgd:4 powersgd:4 powersgd:2,10 topk:0.01 mstopk:0.01 randomk:0.1 topk-global:1.0"
    assert [parse(name).name for name in names] == names


@pytest.mark.parametrize(
    ("names", "reason"),
    [
        (["", "zip", "TopK", None], "There is no exchange"),
        (["fp16:2", "allreduce:"], "takes no argument"),
        (["topk:0", "topk:1.5", "mstopk:nan", "randomk:x", "topk:", "topk:0.1,2"], "above 0 and at most 1"),
        (["powersgd:0", "powersgd:0.5", "powersgd:4,-1", "powersgd:4,1,1", "powersgd:4,"], "a rank of 1 or more"),
        (["signsgd", "local:16", "auto"], "which a hook cannot do"),
    ],
)
def test_a_bad_name_is_refused_with_the_choices(names, reason):
    for name in names:
        with pytest.raises(InputError, match=f"{reason}.*Choose from allreduce, fp16"):
            parse(name)
