"""Cutting a stream of rows into chunks: large enough to sort by length, small enough to keep memory flat."""

from collections.abc import Iterator
from itertools import islice
from queue import Queue
from threading import Thread
from typing import TypeVar

Row = TypeVar("Row")

CHUNK_ROWS = 1024


def in_chunks(rows: Iterator[Row]) -> Iterator[list[Row]]:
    """They start small, so that the first answers come at once."""
    size = 16
    while chunk := list(islice(rows, size)):
        yield chunk
        size = min(4 * size, CHUNK_ROWS)


def one_ahead(items: Iterator[Row]) -> Iterator[Row]:
    """Each item is given only once the next has been made."""
    held = list(islice(items, 1))
    while held:
        item, held = held[0], list(islice(items, 1))
        yield item


def as_they_arrive(rows: Iterator[Row]) -> Iterator[list[Row]]:
    """Never waits to fill a chunk: whoever writes to a pipe may be waiting for the answer."""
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
