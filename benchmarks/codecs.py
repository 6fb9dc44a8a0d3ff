"""The top-k and sign codecs beside plain torch, on as many floats as MiniLM-L6 has."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.common import spread, table, verdict
from bertsmith.kernels.codecs.selection import take_by_bisection, take_largest
from bertsmith.kernels.codecs.signs import pack_signs, unpack, vote

SIZE, K = 22_700_000, 227_000
ROUNDS, TARGET = 9, 10
BITS = 1 << torch.arange(8, dtype=torch.uint8)


def plain_topk(gradient: Tensor, residual: Tensor, out: Tensor, k: int) -> tuple[Tensor, Tensor]:
    indices = torch.add(gradient, residual, out=out).abs().topk(k, sorted=False).indices
    values = out[indices]
    out[indices] = 0
    return indices.int(), values


def plain_pack(values: Tensor) -> Tensor:
    return ((values < 0).view(-1, 8) * BITS).sum(1, dtype=torch.uint8)


def plain_vote(ballots: list[Tensor]) -> Tensor:
    """Packed in and packed out, as ours is."""
    negatives = torch.zeros(len(ballots[0]), 8, dtype=torch.uint8)
    for ballot in ballots:
        negatives += (ballot[:, None] & BITS).bool()
    return ((negatives > len(ballots) // 2) * BITS).sum(1, dtype=torch.uint8)


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def compare(name: str, ours: Callable[[], object], plain: Callable[[], object]) -> list[str]:
    times = np.array([[seconds(ours), seconds(plain)] for _ in range(1 + ROUNDS)])[1:]  # the first round compiles
    ratios = times[:, 1] / times[:, 0]
    milliseconds = [f"{median * 1000:.1f}" for median in np.median(times, axis=0)]
    return [name, *milliseconds, spread(ratios), verdict(str(TARGET), np.median(ratios) >= TARGET)]


def run(scratch: Path) -> str:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    gradient, residual, third = torch.randn(3, SIZE)
    ours, plain = ([pack(x) for x in (gradient, residual, third)] for pack in (pack_signs, plain_pack))
    selection = gradient, residual, torch.empty(SIZE), K

    assert torch.equal(*(take(*selection)[1].abs().sort().values for take in (take_largest, plain_topk)))
    assert torch.equal(unpack(ours[0][0], SIZE), unpack(plain[0], SIZE))
    # Ours lets a zero abstain, and randn draws a few.
    voted = (gradient != 0) & (residual != 0) & (third != 0)
    assert torch.equal(unpack(vote(ours)[0][0], SIZE) & voted, unpack(plain_vote(plain), SIZE) & voted)

    rows = [
        compare("Top 1%", partial(take_largest, *selection), partial(plain_topk, *selection)),
        compare("MSTop-k, 1%", partial(take_by_bisection, *selection), partial(plain_topk, *selection)),
        compare("Packing signs", partial(pack_signs, gradient), partial(plain_pack, gradient)),
        compare("Vote of 3", partial(vote, ours), partial(plain_vote, plain)),
    ]
    return table(["", "bertsmith, ms", "Plain torch, ms", "Ratio", "Target"], rows)
