"""Groups rows into batches: in training as a pure function of (seed, step), in inference by length."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice
from queue import Queue
from threading import Thread
from typing import TypeVar

import numpy as np

# Beyond this many tokens a forward pass gains no speed on a CPU, and only takes more memory.
PASS_TOKENS = 4096
PASS_ROWS = 32
LONGEST_LIST = 8  # of an example's rows in one step, where its loss compares them


@dataclass(frozen=True)
class Shuffle:
    """The order of training rows. Each epoch visits every row once, and its last batch may be short."""

    rows: int
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.rows / self.batch_size)

    def order(self, epoch: int) -> np.ndarray:
        return _permutation(self.rows, self.seed, epoch)

    def batch(self, step: int) -> np.ndarray:
        epoch, place = divmod(step, self.steps_per_epoch)
        return self.order(epoch)[place * self.batch_size : (place + 1) * self.batch_size]


@dataclass(frozen=True, eq=False)
class ListShuffle(Shuffle):
    """The order of examples whose rows are compared with each other, as a query's candidates are.

    Each epoch visits every example once, with all its rows or a new sample of them. A batch has whole examples, as
    many as have about `batch_size` rows.
    """

    ends: np.ndarray  # [examples]: the index after each one's last row
    preferred: np.ndarray  # [rows]: those that fill up to half of a sample before the others are drawn

    @cached_property
    def _examples(self) -> Shuffle:
        mean_rows = np.minimum(np.diff(self.ends, prepend=0), LONGEST_LIST).mean()
        return Shuffle(len(self.ends), max(1, round(self.batch_size / mean_rows)), self.seed)

    @property
    def steps_per_epoch(self) -> int:
        return self._examples.steps_per_epoch

    def order(self, epoch: int) -> np.ndarray:
        """Return all rows, example by example."""
        return np.concatenate([self._rows(example) for example in self._examples.order(epoch)])

    def batch(self, step: int) -> np.ndarray:
        return np.concatenate([self._sample(example, step) for example in self._examples.batch(step)])

    def lists(self, rows: np.ndarray) -> list[np.ndarray]:
        """Split a batch by example."""
        return np.split(rows, np.flatnonzero(np.diff(self.ends.searchsorted(rows, "right"))) + 1)

    def _rows(self, example: int) -> np.ndarray:
        return np.arange(self.ends[example - 1] if example else 0, self.ends[example])

    def _sample(self, example: int, step: int) -> np.ndarray:
        rows = np.random.default_rng([self.seed, step, example]).permutation(self._rows(example))
        preferred, others = rows[self.preferred[rows]], rows[~self.preferred[rows]]
        half = LONGEST_LIST // 2
        return np.sort(np.concatenate([preferred[:half], others, preferred[half:]])[:LONGEST_LIST])


@lru_cache(maxsize=2)  # a student has two orders at once
def _permutation(rows: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(rows)


def deal_rows(rows: np.ndarray, lengths: np.ndarray, rank: int, size: int) -> np.ndarray:
    """Return one rank's share of a batch. Rows are dealt by length, back and forth, to balance the tokens."""
    if size == 1:
        return rows
    turn = np.arange(len(rows)) % (2 * size)
    return rows[np.argsort(-lengths[rows], kind="stable")][np.minimum(turn, 2 * size - 1 - turn) == rank]


def take_within(rows: np.ndarray, lengths: np.ndarray, tokens: int, *, min_rows: int) -> np.ndarray:
    """Return the first of `rows` that together stay within `tokens`, or `min_rows` of them if that is more."""
    return rows[: max(min_rows, np.count_nonzero(np.cumsum(lengths[rows]) <= tokens))]


def by_length(lengths: np.ndarray, max_rows: int = PASS_ROWS, max_tokens: int = PASS_TOKENS) -> list[np.ndarray]:
    """Split all rows into batches, longest first. Padding counts towards `max_tokens`."""
    order = np.argsort(-lengths, kind="stable")
    batches, start = [], 0
    while start < len(order):
        size = min(max_rows, max(1, max_tokens // lengths[order[start]]))
        batches.append(order[start : start + size])
        start += size
    return batches


Row = TypeVar("Row")

CHUNK_ROWS = 1024


def in_chunks(rows: Iterator[Row]) -> Iterator[list[Row]]:
    """Group rows into chunks, which start small so that the first answers come at once."""
    size = 16
    while chunk := list(islice(rows, size)):
        yield chunk
        size = min(4 * size, CHUNK_ROWS)


def prefetch_one(items: Iterator[Row]) -> Iterator[Row]:
    """Yield each item only once the next has been made."""
    held = list(islice(items, 1))
    while held:
        item, held = held[0], list(islice(items, 1))
        yield item


def as_they_arrive(rows: Iterator[Row]) -> Iterator[list[Row]]:
    """Group rows into chunks without waiting for more: whoever writes to a pipe may be waiting for the answer."""
    queue: Queue[Row | Exception] = Queue(CHUNK_ROWS)

    def read() -> None:
        try:
            while True:
                queue.put(next(rows))
        except Exception as end:  # StopIteration, or an error that the other thread must raise
            queue.put(end)

    Thread(target=read, daemon=True).start()
    while True:
        items = [queue.get(), *(queue.get() for _ in range(queue.qsize()))]
        if chunk := [item for item in items if not isinstance(item, Exception)]:
            yield chunk
        if isinstance(items[-1], StopIteration):
            return
        if isinstance(items[-1], Exception):
            raise items[-1]
