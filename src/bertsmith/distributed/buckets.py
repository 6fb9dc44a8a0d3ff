"""What an exchange is: something that turns each bucket of gradients into its mean over the processes, in place."""

from collections.abc import Mapping, Set
from dataclasses import dataclass

from torch import Tensor

from bertsmith.distributed.timing import Timed, timed
from bertsmith.distributed.wire import Wire

Scale = float | Tensor  # of the loss: a tensor where the host would have to wait for the number


@dataclass(frozen=True)
class Bucket:
    buffer: Tensor  # flat
    gradients: dict[str, Tensor]  # views of the buffer, by parameter name
    used: Set[str]  # the parameters that got a gradient in this process
    last: bool  # of its step


class Exchange:
    def __init__(self, wire: Wire, parameters: Mapping[str, Tensor], seed: int) -> None:
        self.wire = wire
        self.state: dict[str, Tensor] = {}
        self.steps = 0  # counted by those that have a state

    def reduce(self, bucket: Bucket, scale: Scale) -> None:
        """The gradients come multiplied by the loss scale, and leave so."""
        raise NotImplementedError

    def run(self, bucket: Bucket, scale: Scale) -> Timed:
        with timed(self.wire, bucket.buffer.device) as work:
            self.reduce(bucket, scale)
        return work
