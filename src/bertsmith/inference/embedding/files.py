"""Writes the files of `embed` a chunk at a time: vectors, and the other cells of their rows."""

import csv
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import numpy as np

from bertsmith.data.examples import TextRow
from bertsmith.data.formats.table import JsonLiteral
from bertsmith.data.schema.other_columns import OtherColumns, as_json
from bertsmith.inference.writers import as_text, open_output

EMBEDDING = "embedding"

Write = Callable[[Sequence[TextRow], np.ndarray], None]  # with the vectors [rows, dimensions]
Writer = Callable[[Path, OtherColumns, int], AbstractContextManager[Write]]


@contextmanager
def _npy(path: Path, _: OtherColumns, dimensions: int) -> Iterator[Write]:
    rows = 0

    def write_header() -> None:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (rows, dimensions)}
        )

    def write(_: Sequence[TextRow], vectors: np.ndarray) -> None:
        nonlocal rows
        file.write(vectors.astype("<f4").tobytes())
        rows += len(vectors)

    with path.open("wb") as file:
        write_header()
        yield write
        file.seek(0)
        write_header()  # as long as the first: numpy leaves room for the number of rows to grow


@contextmanager
def rows_writer(path: Path, others: OtherColumns, _: int) -> Iterator[Write]:
    """Write the rows' cells as CSV, without their vectors."""
    with open_output(path) as file:
        table = csv.writer(file)
        table.writerow(map(as_text, others.names))
        yield lambda rows, _: table.writerows([as_text(cell or "") for cell in others.of(row)] for row in rows)


@contextmanager
def _json_lines(path: Path, others: OtherColumns, _: int) -> Iterator[Write]:
    def line(row: TextRow, vector: np.ndarray) -> str:
        # As text, each number has the few digits of a float32, and not the seventeen of a double.
        numbers = JsonLiteral(f"[{', '.join(vector.astype(str).tolist())}]")
        return as_json({**dict(zip(others.names, others.of(row), strict=True)), EMBEDDING: numbers}) + "\n"

    with open_output(path) as file:
        yield lambda rows, vectors: file.writelines(map(line, rows, vectors))


@contextmanager
def _parquet(path: Path, others: OtherColumns, dimensions: int) -> Iterator[Write]:
    import pyarrow as pa  # slow to import

    from bertsmith.inference.parquet_file import parquet_writer

    with parquet_writer(path, others, after=[pa.field(EMBEDDING, pa.list_(pa.float32(), dimensions))]) as write:
        yield lambda rows, vectors: write(
            rows, [pa.FixedSizeListArray.from_arrays(vectors.astype(np.float32).ravel(), dimensions)]
        )


WRITERS: dict[str, Writer] = {".npy": _npy, ".parquet": _parquet, ".jsonl": _json_lines}
