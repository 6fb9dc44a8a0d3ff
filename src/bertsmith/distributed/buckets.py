"""What an exchange is: something that turns each bucket of gradients into its mean over the processes, in place."""

import time
from collections.abc import Mapping, Set
from dataclasses import dataclass

from torch import Tensor

from bertsmith.distributed.wire import Transfer, Wire, settle


@dataclass(frozen=True)
class Bucket:
    buffer: Tensor  # flat
    gradients: dict[str, Tensor]  # views of the buffer, by parameter name
    used: Set[str]  # the parameters that got a gradient in this process
    last: bool  # of its step


@dataclass(frozen=True)
class BucketCost:
    encode: float  # seconds of computing until the bucket's last collective
    decode: float  # and after it
    transfers: list[Transfer]

    @property
    def codec(self) -> float:
        return self.encode + self.decode


class Exchange:
    def __init__(self, wire: Wire, parameters: Mapping[str, Tensor], seed: int) -> None:
        self.wire = wire
        self.state: dict[str, Tensor] = {}
        self.steps = 0  # counted by those that have a state

    def reduce(self, bucket: Bucket, scale: float) -> None:
        """The gradients come multiplied by the loss scale, and leave so."""
        raise NotImplementedError

    def run(self, bucket: Bucket, scale: float) -> BucketCost:
        started = time.perf_counter()
        self.reduce(bucket, scale)
        settle(bucket.buffer.device)
        ended = time.perf_counter()
        transfers = self.wire.take_transfers()
        received = self.wire.idle_since if transfers else ended
        return BucketCost(received - started - sum(each.seconds for each in transfers), ended - received, transfers)
