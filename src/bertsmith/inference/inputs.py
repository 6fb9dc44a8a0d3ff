"""Opens what is to be answered: a file, standard input, or rows in memory."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bertsmith.choices import Location
from bertsmith.data.examples import TextRow, open_rows
from bertsmith.data.formats.files import use_in_memory_files
from bertsmith.data.formats.records import write_records
from bertsmith.data.formats.table import Table
from bertsmith.data.schema.opening import Schema
from bertsmith.inference.files import explain_full_disk
from bertsmith.options import DataOptions

LEAST_CHUNK_ROWS, LARGE_CHUNK_ROWS, LARGE_CHUNK_CHARACTERS = 16, 4096, 1_000_000


def stream_table(data: Location, options: DataOptions, schema: Schema) -> tuple[Table, Iterator[TextRow]]:
    """Return a file's table and its rows. The rows close the file: a thread may still be waiting for one of them."""

    def read() -> Iterator[Any]:
        with open_rows(data, options, schema) as (table, _, rows):
            yield table
            yield from rows

    items = read()
    return next(items), items


def in_large_chunks(rows: Iterator[TextRow]) -> Iterator[list[TextRow]]:
    """Group rows into chunks that start small, and grow to a limit on their rows or on their characters.

    Fewer short rows would fill only a few batches, whose lengths differ so much that padding adds a quarter.
    """
    size = LEAST_CHUNK_ROWS
    while True:
        chunk: list[TextRow] = []
        characters = 0
        while len(chunk) < size and characters < LARGE_CHUNK_CHARACTERS:
            if not (more := list(islice(rows, LEAST_CHUNK_ROWS))):
                break
            chunk += more
            characters += sum(map(len, chain.from_iterable([row.cells for row in more])))
        if not chunk:
            return
        yield chunk
        size = min(4 * size, LARGE_CHUNK_ROWS)


@contextmanager
def write_temporary_files(rows: Mapping[str, Iterable[Any]]) -> Iterator[None]:
    """Write each name's rows to a temporary file, which readers then find under that name."""
    if not rows:
        yield
        return
    with TemporaryDirectory(prefix="bertsmith-") as folder:  # which only this user can open
        files = {name: Path(folder, f"{at}.jsonl") for at, name in enumerate(rows)}
        for name, path in files.items():
            with explain_full_disk(path):
                write_records(rows[name], path, name)
        with use_in_memory_files({name: str(path) for name, path in files.items()}):
            yield
