"""The exchanges that send every element. They have no state, and cannot hide an overflow."""

from collections.abc import Mapping

import torch
from torch import Tensor

from bertsmith.distributed.buckets import Bucket, Exchange, Scale
from bertsmith.distributed.wire import Wire


class AllReduce(Exchange):
    def reduce(self, bucket: Bucket, scale: Scale) -> None:
        self.wire.mean(bucket.buffer)


class ParameterServer(Exchange):
    def reduce(self, bucket: Bucket, scale: Scale) -> None:
        for part in self.wire.gather(bucket.buffer.div_(self.wire.size))[1:]:
            bucket.buffer.add_(part)
        self.wire.broadcast(bucket.buffer)


class Cast(Exchange):
    def __init__(self, wire: Wire, parameters: Mapping[str, Tensor], seed: int, *, dtype: torch.dtype) -> None:
        super().__init__(wire, parameters, seed)
        self._message = torch.empty(0, dtype=dtype, device=next(iter(parameters.values())).device)

    def reduce(self, bucket: Bucket, scale: Scale) -> None:
        # Dividing first keeps the sum in range. `resize_` allocates only to grow.
        message = self._message.resize_(len(bucket.buffer)).copy_(bucket.buffer.div_(self.wire.size))
        bucket.buffer.copy_(self.wire.all_reduce(message))
