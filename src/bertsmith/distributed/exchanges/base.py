"""The interface of a gradient exchange, and the exchanges that send every element."""

from collections.abc import Mapping, Set
from dataclasses import dataclass

import torch
from torch import Tensor

from bertsmith.distributed.exchanges.wire import Wire
from bertsmith.distributed.timing import Timed, timed

Scale = float | Tensor  # of the loss: a tensor where the host would have to wait for the number


@dataclass(frozen=True)
class Bucket:
    """One of DDP's gradient buckets."""

    buffer: Tensor  # flat
    gradients: dict[str, Tensor]  # views of the buffer, by parameter name
    used: Set[str]  # the parameters that got a gradient in this process
    last: bool  # of its step


class Exchange:
    """A way to average gradients over the ranks."""

    def __init__(self, wire: Wire, parameters: Mapping[str, Tensor], seed: int) -> None:
        self.wire = wire
        self.state: dict[str, Tensor] = {}
        self.steps = 0  # counted by those that have a state
        self.exact: Set[str] = frozenset()  # the parameters of which a lossy exchange sends every element

    def reduce(self, bucket: Bucket, scale: Scale) -> None:
        """Replace the bucket's gradients by their mean over the ranks. They keep their loss `scale`."""
        raise NotImplementedError

    def run(self, bucket: Bucket, scale: Scale) -> Timed:
        """Reduce a bucket, and time that."""
        with timed(self.wire, bucket.buffer.device) as timing:
            self.reduce(bucket, scale)
        return timing


class AllReduce(Exchange):
    def reduce(self, bucket: Bucket, scale: Scale) -> None:
        self.wire.mean(bucket.buffer)


class ParameterServer(Exchange):
    """Sums the gradients on rank 0, which broadcasts their mean."""

    def reduce(self, bucket: Bucket, scale: Scale) -> None:
        for part in self.wire.gather(bucket.buffer.div_(self.wire.size))[1:]:
            bucket.buffer.add_(part)
        self.wire.broadcast(bucket.buffer)


class Cast(Exchange):
    """All-reduces the gradients in 16 bits."""

    def __init__(self, wire: Wire, parameters: Mapping[str, Tensor], seed: int, *, dtype: torch.dtype) -> None:
        super().__init__(wire, parameters, seed)
        self._message = torch.empty(0, dtype=dtype, device=next(iter(parameters.values())).device)

    def reduce(self, bucket: Bucket, scale: Scale) -> None:
        # Dividing first keeps the sum in range. `resize_` allocates only to grow.
        message = self._message.resize_(len(bucket.buffer)).copy_(bucket.buffer.div_(self.wire.size))
        bucket.buffer.copy_(self.wire.all_reduce(message))
