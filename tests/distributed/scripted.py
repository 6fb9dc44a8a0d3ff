"""A model whose gradients are whatever a test says, and a run of it under an exchange."""

import io
from contextlib import closing
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from bertsmith import GradientExchange
from bertsmith.distributed.exchanges.feedback import digest
from bertsmith.distributed.exchanges.registry import parse

SHAPES = {"table": (50, 24), "bias": (24,), "filter": (16, 4, 3, 3), "thin": (2, 30), "scalar": (), "head": (31, 17)}
ONE_EACH, SEVERAL, ALL_IN_ONE = BUCKETS = 1e-6, 0.002, 25  # megabytes
DENSE = ["allreduce", "fp16", "bf16", "ps"]
LOSSY = ["powersgd:2", "topk:0.1", "topk-global:0.1", "mstopk:0.1", "randomk:0.2"]


class Scripted(nn.Module):
    def __init__(self, dtype=torch.float32, strided=False, device="cpu"):
        super().__init__()
        for name, shape in SHAPES.items():
            setattr(self, name, nn.Parameter(torch.zeros(shape, dtype=dtype, device=device)))
        if strided:
            self.filter.data = self.filter.data.contiguous(memory_format=torch.channels_last)
            self.table.data = self.table.data.T.contiguous().T
            self.head.data = self.head.data.repeat(1, 2)[:, ::2]

    def forward(self, gradients):
        return sum((getattr(self, name) * each.to(self.bias)).sum() for name, each in gradients.items())


def gradients(step, rank, without=()):
    generator = torch.Generator().manual_seed(digest(step, rank) % 2**32)
    drawn = {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}
    return {name: gradient for name, gradient in drawn.items() if name not in without}


def script(steps, size):
    """[step][process][parameter name]"""
    return [[gradients(step, rank) for rank in range(size)] for step in range(steps)]


def mean(dicts, key):
    return sum(each[key].double() for each in dicts if key in each) / len(dicts)


def wrap(module, bucket_mb=SEVERAL, **options):
    return DistributedDataParallel(module, bucket_cap_mb=bucket_mb, **{"find_unused_parameters": True} | options)


@dataclass
class Step:
    output: dict
    state: dict
    cost: object
    layout: list


def watch_buckets(exchange):
    """The list that this returns holds the parameter names of the latest step, bucket by bucket."""
    run, layout, under_way = exchange._exchange.run, [], []

    def watched(bucket, scale):
        under_way.append(list(bucket.gradients))
        if bucket.last:
            layout[:], under_way[:] = under_way, []
        return run(bucket, scale)

    exchange._exchange.run = watched
    return layout


def play(
    name,
    steps,
    bucket_mb=SEVERAL,
    *,
    overlap=True,
    scales=None,
    states=None,
    every=1,
    model=None,
    exact=(),
    **ddp_options,
):
    """In each process. All but each `every`-th pass accumulate under `no_sync`."""
    rank, scale, played = dist.get_rank(), 1.0, []
    module = Scripted(**model or {})
    ddp = wrap(module, bucket_mb, **ddp_options)
    overlap = overlap and parse(name).overlaps
    options = {"overlap": overlap, "loss_scale": lambda: scale, "timeout": 30, "exact": iter(exact)}
    with closing(GradientExchange(ddp, name, **options)) as exchange:
        layout = watch_buckets(exchange)
        if states:
            exchange.load_state_dict(states[rank])
        for place, step in enumerate(steps):
            scale = scales[place] if scales else 1.0
            if (place + 1) % every:
                with ddp.no_sync():
                    (ddp(step[rank]) * scale).backward()
                continue
            (ddp(step[rank]) * scale).backward()
            output = {key: each.grad.cpu() / scale for key, each in module.named_parameters() if each.grad is not None}
            played.append(Step(output, saved(exchange.state_dict()), exchange.last_step, list(layout)))
            module.zero_grad()
    return played


def saved(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


def assert_same(found, expected, tolerance=0.0):
    assert found.get("exchange") == expected.get("exchange")
    found, expected = ({key: value for key, value in each.items() if key != "exchange"} for each in (found, expected))
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance, check_dtype=False)


def assert_same_steps(runs, others, tolerance=0.0):
    for run, other in zip(runs, others, strict=True):
        for found, expected in zip(run, other, strict=True):
            assert_same(found.output, expected.output, tolerance)
            assert_same(found.state, expected.state, tolerance)


def assert_nothing_is_lost(runs, steps, tolerance=1e-4):
    """The outputs plus the mean residual are the mean gradients, summed over the steps; and all processes agree."""
    for run in runs[1:]:
        for found, expected in zip(run, runs[0], strict=True):
            assert_same(found.output, expected.output)
    for name in SHAPES:
        sent = sum(step.output[name].double() for step in runs[0] if name in step.output)
        kept = mean([run[-1].state for run in runs], f"{name}:residual")
        torch.testing.assert_close(sent + kept, sum(mean(step, name) for step in steps), rtol=0, atol=tolerance)
