"""Vectors and the other cells of their rows, written a chunk at a time."""

import csv
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import numpy as np

from bertsmith.report.predictions import as_text

EMBEDDING = "embedding"

Cell = str | tuple[str, ...]
Rows = Sequence[Sequence[Cell]]
Write = Callable[[Rows, np.ndarray], None]  # the cells [rows, names] and the vectors [rows, dimensions]
Writer = Callable[[Path, Sequence[str], int], AbstractContextManager[Write]]


@contextmanager
def _npy(path: Path, _: Sequence[str], dimensions: int) -> Iterator[Write]:
    rows = 0

    def header() -> None:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (rows, dimensions)}
        )

    def write(_: Rows, vectors: np.ndarray) -> None:
        nonlocal rows
        file.write(vectors.astype("<f4").tobytes())
        rows += len(vectors)

    with path.open("wb") as file:
        header()
        yield write
        file.seek(0)
        header()  # as long as the first: numpy leaves room for the number of rows to grow


@contextmanager
def rows_writer(path: Path, names: Sequence[str], _: int) -> Iterator[Write]:
    """The cells alone, as CSV."""
    with path.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        table.writerow(map(as_text, names))
        yield lambda rows, _: table.writerows([as_text(_flat(cell)) for cell in cells] for cells in rows)


@contextmanager
def _json_lines(path: Path, names: Sequence[str], _: int) -> Iterator[Write]:
    def line(cells: Sequence[Cell], vector: np.ndarray) -> str:
        # Through text, each number gets the few digits of a float32, and not the seventeen of a double.
        numbers = list(map(float, vector.astype(str)))
        return json.dumps({**dict(zip(names, cells, strict=True)), EMBEDDING: numbers}) + "\n"

    with path.open("w", encoding="utf-8", newline="") as file:
        yield lambda rows, vectors: file.writelines(map(line, rows, vectors))


@contextmanager
def _parquet(path: Path, names: Sequence[str], dimensions: int) -> Iterator[Write]:
    import pyarrow as pa  # slow to import
    import pyarrow.parquet as pq

    schema = pa.schema([*((name, pa.string()) for name in names), (EMBEDDING, pa.list_(pa.float32(), dimensions))])

    def write(rows: Rows, vectors: np.ndarray) -> None:
        columns = [list(map(_flat, cells)) for cells in zip(*rows, strict=True)]
        embedding = pa.FixedSizeListArray.from_arrays(vectors.astype(np.float32).ravel(), dimensions)
        table.write_table(pa.table([*columns, embedding], schema=schema))

    with path.open("wb") as file, pq.ParquetWriter(file, schema, use_dictionary=list(names)) as table:
        yield write


def _flat(cell: Cell) -> str:
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)


WRITERS: dict[str, Writer] = {".npy": _npy, ".parquet": _parquet, ".jsonl": _json_lines}
