"""The cost of an exchange. Timestamps are taken as work is queued, and turned into seconds only on request."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from bertsmith.distributed.clock import Timestamp
from bertsmith.distributed.exchanges.wire import Transfer, Wire


@dataclass(frozen=True)
class BucketCost:
    encode: float  # seconds of computing until the bucket's last collective
    decode: float  # and after it
    transfers: list[Transfer]

    @property
    def codec(self) -> float:
        return self.encode + self.decode


@dataclass(frozen=True)
class StepCost:
    """What one step's exchange cost one rank. All but the bytes are seconds."""

    encode: float = 0.0
    decode: float = 0.0
    communicate: float = 0.0  # in collectives, which includes waiting for slower processes
    exposed: float = 0.0  # from the last bucket's arrival until all results are ready
    bytes_sent: int = 0


@dataclass
class Timed:
    """The timestamps of one bucket's exchange."""

    started: Timestamp
    ended: Timestamp
    transfers: list[Transfer]

    def cost(self) -> BucketCost:
        received = self.transfers[-1].ended if self.transfers else self.ended
        return BucketCost(received - self.started - _seconds(self.transfers), self.ended - received, self.transfers)


@contextmanager
def timed(wire: Wire, device: torch.device) -> Iterator[Timed]:
    """Record the block's start, end and collectives."""
    timing = Timed(started := Timestamp(device), started, [])
    yield timing
    timing.ended, timing.transfers = Timestamp(device), wire.take_transfers()


def step_cost(wire: Wire, timings: Sequence[Timed], arrived: Timestamp | None = None) -> StepCost:
    """Add up a step's buckets. `arrived` is when the backward pass handed over the last one."""
    costs = [timing.cost() for timing in timings]
    transfers = [transfer for timing in timings for transfer in timing.transfers]
    return StepCost(
        encode=sum(cost.encode for cost in costs),
        decode=sum(cost.decode for cost in costs),
        communicate=_seconds(transfers),
        exposed=timings[-1].ended - arrived if arrived else 0.0,
        bytes_sent=sum(transfer.sent(wire.rank, wire.size) for transfer in transfers),
    )


def _seconds(transfers: Sequence[Transfer]) -> float:
    return sum(each.ended - each.started for each in transfers)
