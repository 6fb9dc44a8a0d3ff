"""metrics.jsonl. A checkpoint holds its whole text, so a resumed run need not trust what a kill left of the file."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import numpy as np
import torch

from bertsmith.distributed.world import State, World
from bertsmith.inference.files import atomic, explain_full_disk

METRICS_FILE = "metrics.jsonl"

Follower = Callable[[list[dict[str, float]]], None]
_follower: ContextVar[Follower] = ContextVar("follower", default=lambda lines: None)


@contextmanager
def forward_metrics(follower: Follower) -> Iterator[None]:
    """Send every log of the block to `follower`: first the lines that it begins with, then each new one."""
    token = _follower.set(follower)
    try:
        yield
    finally:
        _follower.reset(token)


def read_metrics(out: Path) -> list[dict[str, float]]:
    """Read a run's metrics.jsonl, which only rank 0 has."""
    return list(map(json.loads, (out / METRICS_FILE).read_bytes().splitlines()))


class MetricsLog:
    def __init__(self, out: Path, world: World) -> None:
        self._path, self._text, self._world = out / METRICS_FILE, bytearray(), world

    def continue_file(self) -> None:
        """Continue the file that an earlier stage of this run has written."""
        self._text = bytearray(self._path.read_bytes() if self._world.first else b"")

    def shared(self, world: World) -> "MetricsLog":
        """Continue in all processes a log that the first has kept alone."""
        shared = MetricsLog(self._path.parent, world)
        shared._text = self._text
        return shared

    def begin(self) -> None:
        """Write the file anew from the lines so far, which drops those logged after the last checkpoint."""
        self._world.run_on_first(self._rewrite)
        _follower.get()(self.lines())

    def add(self, values: dict[str, float]) -> None:
        line = f"{json.dumps(values)}\n".encode()
        self._text += line
        self._world.run_on_first(lambda: self._append(line))
        _follower.get()([values])

    def lines(self) -> list[dict[str, float]]:
        return list(map(json.loads, self._text.splitlines()))

    def _rewrite(self) -> None:
        with atomic(self._path) as file:
            file.write_bytes(self._text)

    def _append(self, line: bytes) -> None:
        with explain_full_disk(self._path), self._path.open("ab") as file:
            file.write(line)

    def state_dict(self) -> State:
        return {"text": torch.tensor(np.frombuffer(self._text, np.uint8))}  # safetensors limits the size of its JSON

    def load_state_dict(self, state: State) -> None:
        self._text = bytearray(state["text"].numpy())
