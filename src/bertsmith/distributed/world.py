"""The processes of a run, and how they agree. What they tell each other travels as safetensors, never as a pickle."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import load, save
from torch import Tensor

from bertsmith.errors import InputError

State = dict[str, Any]  # each value is a tensor or a JSON value

VALUES = "/values"


def split_state(state: State) -> tuple[dict[str, Tensor], State]:
    """Separate a state's tensors, made contiguous for safetensors, from its JSON values."""
    tensors = {name: value.contiguous() for name, value in state.items() if isinstance(value, Tensor)}
    return tensors, {name: value for name, value in state.items() if name not in tensors}


def _serialize(state: State) -> Tensor:
    tensors, values = split_state(state)
    return _as_tensor(save(tensors | {VALUES: _as_tensor(json.dumps(values).encode())}))


def _deserialize(message: Tensor) -> State:
    tensors = load(message.numpy().tobytes())
    return json.loads(tensors.pop(VALUES).numpy().tobytes()) | tensors


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """This process's rank among those of a run, and the collectives between them."""

    rank: int = 0
    size: int = 1
    gradients: dist.ProcessGroup | None = None  # None where there is nothing to exchange
    control: dist.ProcessGroup | None = None  # on gloo, so that a GPU never has to wait for the host
    no_timeout: dist.ProcessGroup | None = None  # on gloo too, for waits of any length

    @property
    def first(self) -> bool:
        """Whether this is rank 0, which alone writes the run's folder: hosts need not share a disk."""
        return self.rank == 0

    def sum(self, *values: float) -> list[float]:
        """Sum each value over all ranks."""
        return self._all_reduce(values, dist.ReduceOp.SUM, self.control)

    def sum_on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sum a tensor over all ranks in place, on the gradients' group, so that the host does not wait for a GPU."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.gradients)
        return tensor

    def max(self, value: float) -> float:
        """Return the maximum of a value over all ranks."""
        return self._all_reduce([value], dist.ReduceOp.MAX, self.control)[0]

    @contextmanager
    def share_errors(self, *, no_timeout: bool = False) -> Iterator[None]:
        """Raise on all ranks an InputError or OSError from the block on any. The block must hold no collective."""
        error = None
        try:
            yield
        except (InputError, OSError) as own:
            error = own
        group = self.no_timeout if no_timeout else self.control
        failed = int(self._all_reduce([self.size if error is None else self.rank], dist.ReduceOp.MIN, group)[0])
        if failed < self.size:
            failure = self.broadcast({"message": str(error), "input": isinstance(error, InputError)}, failed)
            error = error or (InputError if failure["input"] else OSError)(f"Process {failed}: {failure['message']}")
        if error:
            raise error

    def run_on_first(self, work: Callable[[], State | None], *, no_timeout: bool = False) -> State:
        """Run `work` on rank 0 only, and give its result or its error to all ranks."""
        with self.share_errors(no_timeout=no_timeout):
            result = work() if self.first else None
        return self.broadcast(result or {})

    def broadcast(self, state: State, source: int = 0) -> State:
        """Return the `source` rank's state on every rank."""
        if self.size == 1:
            return state
        message = _serialize(state if self.rank == source else {})
        dist.broadcast(length := torch.tensor(len(message)), source, self.control)
        message = message if self.rank == source else message.new_empty(int(length))
        dist.broadcast(message, source, self.control)
        return state if self.rank == source else _deserialize(message)

    def gather(self, state: State) -> list[State]:
        """Return all ranks' states on rank 0, and an empty list on the others."""
        if self.first:
            return [state, *map(self._receive, range(1, self.size))]
        self._send(state, 0)
        return []

    def scatter(self, of_rank: Callable[[int], State]) -> State:
        """Give each rank its state. Only rank 0 calls `of_rank`."""
        if not self.first:
            return self._receive(0)
        for rank in range(1, self.size):
            self._send(of_rank(rank), rank)
        return of_rank(0)

    def map(self, work: Callable[[T], np.ndarray], items: Sequence[T]) -> Iterable[np.ndarray]:
        """Divide the items among the ranks, and give every rank all the results."""
        with self.share_errors():
            own = {
                str(index): torch.from_numpy(work(items[index])) for index in range(self.rank, len(items), self.size)
            }
        results = {index: each for rank in range(self.size) for index, each in self.broadcast(own, rank).items()}
        return [results[str(index)].numpy() for index in range(len(items))]

    def _all_reduce(self, values: Sequence[float], op: Any, group: dist.ProcessGroup | None) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(tensor, op, group)
        return tensor.tolist()

    def _send(self, state: State, rank: int) -> None:
        message = _serialize(state)
        dist.send(torch.tensor(len(message)), rank, self.control)
        dist.send(message, rank, self.control)

    def _receive(self, rank: int) -> State:
        dist.recv(length := torch.tensor(0), rank, self.control)
        dist.recv(message := torch.empty(int(length), dtype=torch.uint8), rank, self.control)
        return _deserialize(message)


ALONE = World()
