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


def packed(state: State) -> Tensor:
    tensors = {name: value.contiguous() for name, value in state.items() if isinstance(value, Tensor)}
    values = json.dumps({name: value for name, value in state.items() if name not in tensors})
    return _as_tensor(save(tensors | {VALUES: _as_tensor(values.encode())}))


def unpacked(message: Tensor) -> State:
    tensors = load(message.numpy().tobytes())
    return json.loads(tensors.pop(VALUES).numpy().tobytes()) | tensors


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    gradients: dist.ProcessGroup | None = None  # None where there is nothing to exchange
    control: dist.ProcessGroup | None = None  # on gloo, so that a GPU never has to wait for the host
    patient: dist.ProcessGroup | None = None  # without a time limit

    @property
    def first(self) -> bool:
        """Process 0 holds the run: hosts need not share a disk."""
        return self.rank == 0

    def sum(self, *values: float) -> list[float]:
        return self._reduced(values, dist.ReduceOp.SUM, self.control)

    def sum_on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place, and the way that gradients go: the host does not wait for a GPU."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.gradients)
        return tensor

    def largest(self, value: float) -> float:
        return self._reduced([value], dist.ReduceOp.MAX, self.control)[0]

    @contextmanager
    def together(self, *, patient: bool = False) -> Iterator[None]:
        """Wrong input or a full disk in any process is raised in all. The block must hold no collective."""
        error = None
        try:
            yield
        except (InputError, OSError) as own:
            error = own
        group = self.patient if patient else self.control
        failed = int(self._reduced([self.size if error is None else self.rank], dist.ReduceOp.MIN, group)[0])
        if failed < self.size:
            told = self.broadcast({"message": str(error), "input": isinstance(error, InputError)}, failed)
            error = error or (InputError if told["input"] else OSError)(f"Process {failed}: {told['message']}")
        if error:
            raise error

    def from_first(self, work: Callable[[], State | None], *, patient: bool = False) -> State:
        """Only process 0 does the work, and all get its result."""
        with self.together(patient=patient):
            result = work() if self.first else None
        return self.broadcast(result or {})

    def broadcast(self, state: State, source: int = 0) -> State:
        if self.size == 1:
            return state
        message = packed(state if self.rank == source else {})
        dist.broadcast(length := torch.tensor(len(message)), source, self.control)
        message = message if self.rank == source else message.new_empty(int(length))
        dist.broadcast(message, source, self.control)
        return state if self.rank == source else unpacked(message)

    def gather(self, state: State) -> list[State]:
        """All processes' states in process 0; nothing in the others."""
        if self.first:
            return [state, *map(self._receive, range(1, self.size))]
        self._send(state, 0)
        return []

    def scatter(self, of_rank: Callable[[int], State]) -> State:
        """Only process 0 calls `of_rank`."""
        if not self.first:
            return self._receive(0)
        for rank in range(1, self.size):
            self._send(of_rank(rank), rank)
        return of_rank(0)

    def map(self, work: Callable[[T], np.ndarray], items: Sequence[T]) -> Iterable[np.ndarray]:
        """Each item is worked on in one process, and all get every result."""
        with self.together():
            own = {str(at): torch.from_numpy(work(items[at])) for at in range(self.rank, len(items), self.size)}
        results = {at: each for rank in range(self.size) for at, each in self.broadcast(own, rank).items()}
        return [results[str(at)].numpy() for at in range(len(items))]

    def _reduced(self, values: Sequence[float], how: Any, group: dist.ProcessGroup | None) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(tensor, how, group)
        return tensor.tolist()

    def _send(self, state: State, rank: int) -> None:
        message = packed(state)
        dist.send(torch.tensor(len(message)), rank, self.control)
        dist.send(message, rank, self.control)

    def _receive(self, rank: int) -> State:
        dist.recv(length := torch.tensor(0), rank, self.control)
        dist.recv(message := torch.empty(int(length), dtype=torch.uint8), rank, self.control)
        return unpacked(message)


ALONE = World()
