"""Writes the Parquet file of `embed`, whose columns have the types that they had in the input."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bertsmith.data.examples import TextRow
from bertsmith.data.formats.parquet import rows_to_arrow
from bertsmith.data.formats.table import JsonLiteral
from bertsmith.data.schema.other_columns import OtherColumns

INTEGER_RANGES = {"int64": range(-(2**63), 2**63), "uint64": range(2**64), "double": range(-(2**53), 2**53 + 1)}
TYPES = ("string", *INTEGER_RANGES, "bool")  # a column gets the first that all its values fit


@contextmanager
def parquet_writer(
    path: Path, others: OtherColumns, name: str, dimensions: int
) -> Iterator[Callable[[Sequence[TextRow], np.ndarray], None]]:
    """Yield a function that appends rows with their vectors.

    In JSON or a workbook only the last row settles a column's type, so such columns are written as text and then cast.
    """
    has_schema = others.schema is not None
    kinds = [_value_type(others.schema.field(at).type) if has_schema else pa.string() for at in others.columns]
    schema = pa.schema([*zip(others.names, kinds, strict=True), (name, pa.list_(pa.float32(), dimensions))])
    possible_types = [set(TYPES) for _ in kinds]

    def write(rows: Sequence[TextRow], vectors: np.ndarray) -> None:
        if has_schema:
            columns = rows_to_arrow(row.cells for row in rows).select(others.columns).columns
        else:
            columns = []
            for types, cells in zip(possible_types, zip(*map(others.of, rows), strict=True), strict=True):
                types.intersection_update(*map(_types, filter(None, cells)))
                columns.append([cell and cell.encode(errors="backslashreplace") for cell in cells])
        embedding = pa.FixedSizeListArray.from_arrays(vectors.astype(np.float32).ravel(), dimensions)
        table.write_table(pa.table([*columns, embedding], schema=schema))

    with _open_writer(path, schema) as table:
        yield write
    final = schema
    for at, types in enumerate(possible_types):
        if (kind := min(types, key=TYPES.index, default="string")) != "string":
            final = final.set(at, schema.field(at).with_type(pa.type_for_alias(kind)))
    if final != schema:
        _cast(path, final)


def _value_type(kind: pa.DataType) -> pa.DataType:
    """Return a dictionary type's value type: otherwise every chunk would be written with the whole dictionary."""
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _types(cell: str) -> set[str]:
    """Return the types besides string that can hold a cell."""
    if not isinstance(cell, JsonLiteral) or cell.startswith(("[", "{")):
        return set()
    if cell in ("true", "false"):
        return {"bool"}
    if not cell.removeprefix("-").isdecimal():
        return {"double"}
    return {kind for kind, numbers in INTEGER_RANGES.items() if len(cell) <= 20 and int(cell) in numbers}


@contextmanager
def _open_writer(path: Path, schema: pa.Schema) -> Iterator[pq.ParquetWriter]:
    with path.open("wb") as file, pq.ParquetWriter(file, schema, use_dictionary=schema.names[:-1]) as table:
        yield table


def _cast(path: Path, schema: pa.Schema) -> None:
    draft = path.rename(path.with_suffix(".draft"))
    with draft.open("rb") as file, pq.ParquetFile(file) as texts, _open_writer(path, schema) as table:
        for group in range(texts.num_row_groups):
            columns = [
                column if column.type == kind else _without_blanks(column)
                for column, kind in zip(texts.read_row_group(group).columns, schema.types, strict=True)
            ]
            table.write_table(pa.table(columns, schema=schema))
    draft.unlink()


def _without_blanks(column: pa.ChunkedArray) -> pa.Array:
    return pa.array([cell or None for cell in column.to_pylist()], pa.string())
