"""The collectives that exchanges are made of. Each is recorded with its size and its time.

On gloo each blocks, but for `start_all_gather`. On NCCL it joins the queue of the current stream.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

from bertsmith.distributed.clock import Timestamp

Kind = Literal["all_reduce", "all_gather", "gather", "broadcast"]


@dataclass(frozen=True)
class Transfer:
    """The record of one collective."""

    kind: Kind
    bytes: int  # of one process's tensor
    started: Timestamp
    ended: Timestamp

    def sent(self, rank: int, size: int) -> int:
        """Return the bytes that one of `size` ranks sends, without the network's own headers."""
        others = size - 1
        share = {"all_reduce": 2 * others / size, "all_gather": others, "gather": rank > 0}
        return round(self.bytes * share.get(self.kind, others * (rank == 0)))


class Wire:
    """A process group that records its collectives. Rank 0 is the root of `gather` and `broadcast`."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group, self.rank, self.size = group, group.rank(), group.size()
        self._transfers: list[Transfer] = []

    @staticmethod
    def beside(group: dist.ProcessGroup, timeout: float) -> "Wire":
        """Make a Wire on a new group of the same ranks, which must all call this."""
        ranks, backend = dist.get_process_group_ranks(group), dist.get_backend(group)
        partial = len(ranks) < dist.get_world_size()  # then the others do not come here
        return Wire(dist.new_group(ranks, timedelta(seconds=timeout), backend, use_local_synchronization=partial))

    def close(self) -> None:
        """Destroy the group. Its threads end with the last reference to it."""
        if hasattr(self, "_group"):
            with suppress(ValueError):  # it went with the default group
                dist.destroy_process_group(self._group)
            del self._group

    def take_transfers(self) -> list[Transfer]:
        """Return the collectives since the last call."""
        transfers, self._transfers = self._transfers, []
        return transfers

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over the ranks, in place."""
        with self._record("all_reduce", tensor):
            dist.all_reduce(tensor, group=self._group)
        return tensor

    def mean(self, tensor: Tensor) -> Tensor:
        """Average a tensor over the ranks, in place. Dividing first, as DDP does, keeps the sum in range."""
        return self.all_reduce(tensor.div_(self.size))

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor) for _ in range(self.size)]
        with self._record("all_gather", tensor):
            dist.all_gather(parts, tensor, group=self._group)
        return parts

    def start_all_gather(self, out: Tensor, tensor: Tensor) -> Callable[[], None]:
        """Start to gather into `out` [ranks, ...]. Return a function that waits, whose first call is what is timed."""
        work = dist.all_gather(list(out), tensor, group=self._group, async_op=True)

        @cache
        def wait() -> None:
            with self._record("all_gather", tensor):
                work.wait()

        return wait

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """Return every rank's tensor on rank 0, and an empty list on the others."""
        parts = [torch.empty_like(tensor) for _ in range(self.size if self.rank == 0 else 0)]
        with self._record("gather", tensor):
            dist.gather(tensor, parts or None, group=self._group, group_dst=0)
        return parts

    def broadcast(self, tensor: Tensor) -> Tensor:
        with self._record("broadcast", tensor):
            dist.broadcast(tensor, group=self._group, group_src=0)
        return tensor

    @contextmanager
    def _record(self, kind: Kind, tensor: Tensor) -> Iterator[None]:
        started = Timestamp(tensor.device)
        yield
        self._transfers.append(Transfer(kind, tensor.nbytes, started, Timestamp(tensor.device)))


class DryWire(Wire):
    """Sends nothing, and answers as if each of `size` processes had the same tensor: to time codecs alone."""

    def __init__(self, size: int) -> None:
        self.rank, self.size, self._transfers = 0, size, []

    def all_reduce(self, tensor: Tensor) -> Tensor:
        with self._record("all_reduce", tensor):
            return tensor.mul_(self.size)

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        with self._record("all_gather", tensor):
            return [tensor.clone() for _ in range(self.size)]

    def start_all_gather(self, out: Tensor, tensor: Tensor) -> Callable[[], None]:
        with self._record("all_gather", tensor):
            out.copy_(tensor)
        return lambda: None

    def gather(self, tensor: Tensor) -> list[Tensor]:
        with self._record("gather", tensor):
            return [tensor.clone() for _ in range(self.size)]

    def broadcast(self, tensor: Tensor) -> Tensor:
        with self._record("broadcast", tensor):
            return tensor
