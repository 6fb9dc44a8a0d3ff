"""What an exchange has cost. It is noted as the work is asked for, and worked out only if someone wants to know."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from bertsmith.distributed.clock import Moment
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
    """Of one process. All but the bytes are seconds."""

    encode: float = 0.0
    decode: float = 0.0
    communicate: float = 0.0  # in collectives, which includes waiting for slower processes
    exposed: float = 0.0  # from the last bucket's arrival until all results are ready
    bytes_sent: int = 0


@dataclass
class Timed:
    started: Moment
    ended: Moment
    transfers: list[Transfer]

    def cost(self) -> BucketCost:
        received = self.transfers[-1].ended if self.transfers else self.ended
        return BucketCost(received - self.started - _seconds(self.transfers), self.ended - received, self.transfers)


@contextmanager
def timed(wire: Wire, device: torch.device) -> Iterator[Timed]:
    work = Timed(started := Moment(device), started, [])
    yield work
    work.ended, work.transfers = Moment(device), wire.take_transfers()


def step_cost(wire: Wire, works: Sequence[Timed], arrived: Moment | None = None) -> StepCost:
    """`arrived` is when the backward pass handed over its last bucket."""
    costs = [work.cost() for work in works]
    transfers = [transfer for work in works for transfer in work.transfers]
    return StepCost(
        encode=sum(cost.encode for cost in costs),
        decode=sum(cost.decode for cost in costs),
        communicate=_seconds(transfers),
        exposed=works[-1].ended - arrived if arrived else 0.0,
        bytes_sent=sum(transfer.sent(wire.rank, wire.size) for transfer in transfers),
    )


def _seconds(transfers: Sequence[Transfer]) -> float:
    return sum(each.ended - each.started for each in transfers)
