import os
import re
import subprocess
import sys
import threading
import time
from contextlib import closing, nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from bertsmith import GradientExchange, InputError
from tests.distributed.processes import LOOPBACK, Processes
from tests.distributed.scripted import (
    ALL_IN_ONE,
    BUCKETS,
    DENSE,
    LOSSY,
    ONE_EACH,
    SEVERAL,
    SHAPES,
    Scripted,
    assert_nothing_is_lost,
    assert_same,
    assert_same_steps,
    gradients,
    mean,
    play,
    script,
    watch_buckets,
    wrap,
)

# Three processes take one bucket size, since every collective costs them several times as much on two cores.
SETTINGS = pytest.mark.parametrize(("size", "bucket_mb"), [*((2, each) for each in BUCKETS), (3, SEVERAL)])


@pytest.fixture(scope="module")
def groups():
    with Processes(2) as two, Processes(3) as three:
        yield {2: two, 3: three}


@pytest.fixture
def two(groups):
    return groups[2]


def states_after(runs, step):
    return [run[step].state for run in runs]


def beside_ddp_collectives(bucket_mb):
    """The backward pass itself starts collectives on DDP's group, while a different process is late for each bucket."""
    module, sums, threads = Scripted(), [], set()
    ddp = wrap(module, bucket_mb)

    def interfere(place):
        time.sleep(0.005 * (place % dist.get_world_size() == dist.get_rank()))
        dist.all_reduce(total := torch.ones(1))
        sums.append(int(total))

    for place, parameter in enumerate(module.parameters()):
        parameter.register_hook(lambda _, place=place: interfere(place))
    with closing(GradientExchange(ddp, "powersgd:2", loss_scale=lambda: threads.add(threading.get_ident()) or 1)):
        ddp(gradients(0, dist.get_rank())).backward()
    assert sums == [dist.get_world_size()] * len(SHAPES) and threading.get_ident() not in threads
    return {name: parameter.grad for name, parameter in module.named_parameters()}


@SETTINGS
def test_powersgd_keeps_its_order_beside_other_collectives(groups, size, bucket_mb):
    expected = groups[size].run(play, "powersgd:2", script(1, size), bucket_mb)[0][0].output
    for found in groups[size].run(beside_ddp_collectives, bucket_mb):
        assert_same(found, expected)


@SETTINGS
@pytest.mark.parametrize("name", [*LOSSY, "powersgd:2,3"])
def test_resuming_is_exact(groups, size, bucket_mb, name):
    steps = script(4, size)
    whole = groups[size].run(play, name, steps, bucket_mb)
    resumed = groups[size].run(play, name, steps[2:], bucket_mb, states=states_after(whole, 1))
    assert_same_steps(resumed, [run[2:] for run in whole])


@pytest.mark.parametrize("name", LOSSY)
def test_resuming_survives_rebuilt_buckets(two, name):
    steps = script(3, 2)
    whole = two.run(play, name, steps, find_unused_parameters=False)
    resumed = two.run(play, name, steps[2:], find_unused_parameters=False, states=states_after(whole, 1))
    assert resumed[0][0].layout != whole[0][2].layout
    assert_same_steps(resumed, [run[2:] for run in whole])


@pytest.mark.parametrize("name", LOSSY)
def test_the_mean_state_resumes_on_another_process_count(groups, name):
    before, after = script(2, 3), script(4, 2)[2:]
    three = groups[3].run(play, name, before)
    states = states_after(three, -1)
    state = {key: mean(states, key).float() if torch.is_tensor(each) else each for key, each in states[0].items()}
    two = groups[2].run(play, name, after, states=[state] * 2)
    assert_nothing_is_lost([three[0] + run for run in two], before + after)


@SETTINGS
@pytest.mark.parametrize("name", ["fp16", "ps", *LOSSY])
def test_an_overflow_is_seen_everywhere_and_leaves_no_trace(groups, size, bucket_mb, name):
    first, infinite, undefined, last = script(4, size)
    infinite[-1]["table"][3, 5], undefined[0]["bias"][7] = torch.inf, torch.nan
    runs = groups[size].run(play, name, [first, infinite, undefined, last], bucket_mb, scales=[1024, 1024, 512, 256])
    for run in runs:
        for skipped in run[1:3]:
            assert not all(each.isfinite().all() for each in skipped.output.values())
            assert_same(skipped.state, run[0].state)
    unscaled = groups[size].run(play, name, [first, last], bucket_mb)
    assert_same_steps([run[::3] for run in runs], unscaled, 1e-6 if name == "fp16" else 0)


def under_a_scaler():
    torch.manual_seed(dist.get_rank())
    ddp = wrap(nn.Linear(40, 30))
    optimizer, scaler = torch.optim.SGD(ddp.parameters(), lr=0.5), torch.amp.GradScaler("cpu", init_scale=2.0**24)
    with closing(GradientExchange(ddp, "powersgd:2", loss_scale=scaler.get_scale)) as exchange:
        for _ in range(12):
            with torch.autocast("cpu", torch.float16):
                loss = ddp(torch.randn(8, 40)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return ddp.module.weight.detach(), exchange.state_dict()["steps"], scaler.get_scale()


def test_it_commits_the_steps_that_torchs_scaler_takes(two):
    (weight, steps, scale), (other, *_) = two.run(under_a_scaler)
    assert 0 < steps < 12 and scale == 2.0 ** (24 - (12 - steps))
    assert torch.equal(weight, other)


@SETTINGS
@pytest.mark.parametrize("name", LOSSY)
def test_an_unused_parameter_keeps_its_state(groups, size, bucket_mb, name):
    steps = script(3, size)
    steps[1] = [gradients(1, rank, without=["table", "bias", *["head"] * (rank > 0)]) for rank in range(size)]
    runs = groups[size].run(play, name, steps, bucket_mb)
    assert_nothing_is_lost(runs, steps)
    for before, after, _ in runs:
        assert set(SHAPES) - set(after.output) == {"table", "bias"}
        assert all(torch.equal(after.state[key], each) for key, each in before.state.items() if "table:" in key)
        assert not torch.equal(after.state["head:residual"], before.state["head:residual"])


@pytest.mark.parametrize("name", ["allreduce", *LOSSY])
def test_accumulation_sends_once_and_remembers_who_was_used(two, name):
    parts = script(4, 2)
    parts[1] = [gradients(1, rank, without=["table"]) for rank in range(2)]
    sums = [
        [{key: a[key] + b.get(key, 0) for key in a} for a, b in zip(*pair, strict=True)]
        for pair in (parts[:2], parts[2:])
    ]
    assert_same_steps(two.run(play, name, parts, every=2), two.run(play, name, sums))


@pytest.mark.parametrize("name", ["bf16", *LOSSY])
def test_strides_and_bucket_views_change_nothing(two, name):
    steps = script(3, 2)
    plain = two.run(play, name, steps)
    assert_same_steps(two.run(play, name, steps, model={"strided": True}), plain)
    assert_same_steps(two.run(play, name, steps, gradient_as_bucket_view=True), plain)


@pytest.mark.parametrize("name", ["powersgd:2", "topk-global:0.1"])
def test_a_static_graph_changes_nothing(two, name):
    steps = script(3, 2)
    static = two.run(play, name, steps, overlap=False, static_graph=True, find_unused_parameters=False)
    assert_same_steps(static, two.run(play, name, steps))


@pytest.mark.parametrize("name", ["allreduce", *LOSSY])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.01), (torch.bfloat16, 0.08), (torch.float64, 1e-5)])
def test_parameters_of_other_types_have_fp32_state(two, name, dtype, tolerance):
    steps = script(2, 2)
    runs = two.run(play, name, steps, model={"dtype": dtype})
    assert_nothing_is_lost(runs, steps, tolerance)
    assert {each.dtype for each in runs[0][-1].state.values() if torch.is_tensor(each)} <= {torch.float32}


def test_a_residual_that_overflows_fp16_is_an_overflow(two):
    step = [{name: torch.full(shape, 60000.0) for name, shape in SHAPES.items()}] * 2
    first, second = two.run(play, "topk:0.1", [step, step], model={"dtype": torch.float16})[0]
    assert not second.output["table"].isfinite().all()
    assert_same(second.state, first.state)


def test_a_step_is_accounted_for(groups):
    dense = 4 * sum(each.numel() for each in gradients(0, 0).values())
    steps = [run[0] for run in groups[3].run(play, "ps", script(1, 3), overlap=False)]
    assert [step.cost.bytes_sent for step in steps] == [2 * dense, dense, dense]
    for step in steps:
        parts = step.cost.encode, step.cost.communicate, step.cost.decode
        assert min(parts) > 0 and sum(parts) < step.cost.exposed
        assert len(step.layout) > 1 and sorted(name for bucket in step.layout for name in bucket) == sorted(SHAPES)


def first_bucket_leaves_early(overlap):
    module, started, seen = Scripted(), threading.Event(), []
    ddp = wrap(module, ONE_EACH)
    module.table.register_hook(lambda _: seen.append(started.wait(20 if overlap else 0.1)))  # the last to be ready
    with closing(GradientExchange(ddp, "topk", overlap=overlap, loss_scale=lambda: started.set() or 1)):
        ddp(gradients(0, 0)).backward()
    return seen


@pytest.mark.parametrize("overlap", [True, False])
def test_only_an_overlapped_exchange_starts_during_the_backward_pass(two, overlap):
    assert two.run(first_bucket_leaves_early, overlap) == [[overlap]] * 2


def failing(bucket_mb, overlap):
    ddp = wrap(Scripted(), bucket_mb)
    exchange = GradientExchange(ddp, "powersgd:2", overlap=overlap, loss_scale=lambda: 1 / 0)
    with closing(exchange), pytest.raises(RuntimeError) as caught:
        ddp(gradients(0, 0)).backward()
    return str(caught.value)


@SETTINGS
@pytest.mark.parametrize("overlap", [True, False])
def test_an_exception_in_the_thread_reaches_backward(groups, size, bucket_mb, overlap):
    for message in groups[size].run(failing, bucket_mb, overlap):
        assert "The gradient exchange powersgd:2 failed: ZeroDivisionError" in message


def losing_a_peer(name, dies):
    ddp = wrap(Scripted())
    exchange = GradientExchange(ddp, name, timeout=3)
    if dist.get_rank() == 1:
        os._exit(1) if dies else time.sleep(60)
    started = time.perf_counter()
    with pytest.raises(RuntimeError, match=f"The gradient exchange {exchange.name} failed"):
        ddp(gradients(0, 0)).backward()
    exchange.close()
    return time.perf_counter() - started


@pytest.mark.parametrize(("size", "name", "dies"), [(2, "allreduce", True), (3, "powersgd", True), (2, "ps", False)])
def test_a_lost_peer_is_an_exception_within_the_timeout(size, name, dies):
    with Processes(size) as group:
        assert max(filter(None, group.run(losing_a_peer, name, dies, dying=[1]))) < 8


def refusals():
    def message(call, *arguments, **keywords):
        with pytest.raises(InputError) as caught:
            call(*arguments, **keywords)
        return str(caught.value)

    ddp = wrap(Scripted())
    found = [
        message(GradientExchange, Scripted()),
        message(GradientExchange, wrap(nn.Embedding(5, 5, sparse=True))),
        message(GradientExchange, wrap(Scripted(), skip_all_reduce_unused_params=True)),
        message(GradientExchange, ddp, "topk-global"),
        message(GradientExchange, ddp, loss_scale=1024),
        message(GradientExchange, ddp, timeout=0),
        message(GradientExchange, ddp, exact=["module.bias"]),
        message(GradientExchange, ddp, "randomk", seed=dist.get_rank()),
    ]
    with closing(GradientExchange(ddp, "topk")) as exchange:
        state = exchange.state_dict()
        for other in {"exchange": "powersgd:4"}, {"bias:residual": torch.ones(1)}, {"more:residual": torch.ones(2)}:
            found.append(message(exchange.load_state_dict, state | other))
    ddp = wrap(nn.Linear(2, 2))
    ddp.module.bias.requires_grad = False
    with closing(GradientExchange(ddp)):
        found.append(message(ddp(torch.ones(2)).sum().backward))
    return found


def test_wrong_use_is_refused_with_its_remedy(two):
    expected = [
        "Wrap the model first",
        "weight has complex or sparse gradients",
        "Turn off skip_all_reduce_unused_params",
        "Pass overlap=False",
        "such as scaler.get_scale",
        "positive number of seconds",
        "by name; found 'module.bias'",
        "the same exchange and seed",
        "of the exchange powersgd:4, not topk:0.01",
        "for bias:residual, expected (24,) and found (1,)",
        "for more:residual, expected nothing and found (2,)",
        "Freeze it before",
    ]
    for messages in two.run(refusals):
        for message, words in zip(messages, expected, strict=True):
            assert words in message


def closed():
    ddp, before = wrap(Scripted()), (threading.active_count(), len(dist.distributed_c10d._world.pg_map))
    with closing(GradientExchange(ddp, "topk")) as exchange:
        ddp(gradients(0, 0)).backward()
    exchange.close()
    with pytest.raises(RuntimeError, match="is closed"):
        ddp(gradients(0, 0)).backward()
    return before, (threading.active_count(), len(dist.distributed_c10d._world.pg_map))


def test_close_ends_the_thread_and_the_group(two):
    for before, after in two.run(closed):
        assert after == before


def unusual_model(name):
    """Tied, frozen and empty parameters, in a group that leaves process 0 out, with inputs that run out unevenly."""
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        return None
    module = nn.Sequential(nn.Linear(20, 20), nn.Linear(20, 20))
    module[1].weight, module[0].bias.requires_grad, module.empty = module[0].weight, False, nn.Parameter(torch.ones(0))
    ddp = wrap(module, ONE_EACH, process_group=group)
    with closing(GradientExchange(ddp, name)) as exchange, ddp.join() if name == "topk" else nullcontext():
        layout = watch_buckets(exchange)
        for _ in range(dist.get_rank() if name == "topk" else 2):
            ddp(torch.randn(4, 20)).sum().backward()
    return exchange.state_dict()["steps"], sorted(key for bucket in layout for key in bucket)


@pytest.mark.parametrize("name", ["powersgd:2", "topk"])
def test_an_unusual_model_in_a_subgroup(name):
    with Processes(3) as three:
        assert three.run(unusual_model, name)[1:] == [(2, ["0.weight", "1.bias"])] * 2


def test_the_example_learns_and_exits_without_closing():
    example = Path(__file__).parents[2] / "examples/exchange_any_model.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", example]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    accuracy, sent, dense = map(float, re.search(r"accuracy (\S+), (\d+) bytes .* (\d+) bytes", done.stdout).groups())
    assert accuracy > 0.95 and dense > 20 * sent


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_gpu_gives_what_a_cpu_does(backend):
    size = 2 if backend == "gloo" else min(2, torch.cuda.device_count())  # NCCL wants a GPU for each process
    steps = script(3, size)
    with Processes(size) as cpus, Processes(size, backend) as gpus:
        for name in DENSE + LOSSY:
            runs = gpus.run(play, name, steps, model={"device": "cuda"})
            assert_same_steps(gpus.run(play, name, steps, overlap=False, model={"device": "cuda"}), runs)
            if name.startswith("randomk"):  # a GPU draws other places
                assert_nothing_is_lost(runs, steps)
                continue
            for found, expected in zip(runs[0], cpus.run(play, name, steps, ALL_IN_ONE)[0], strict=True):
                assert_same(found.output, expected.output, {"fp16": 0.004, "bf16": 0.03}.get(name, 1e-3))
