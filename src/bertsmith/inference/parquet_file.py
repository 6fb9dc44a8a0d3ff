"""Writes the Parquet files of `predict` and `embed`, in which the input's columns keep their types."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from bertsmith.data.examples import TextRow
from bertsmith.data.formats.parquet import rows_to_arrow
from bertsmith.data.formats.table import JsonLiteral
from bertsmith.data.schema.other_columns import OtherColumns

INTEGER_RANGES = {"int64": range(-(2**63), 2**63), "uint64": range(2**64), "double": range(-(2**53), 2**53 + 1)}
TYPES = ("string", *INTEGER_RANGES, "bool")  # a column gets the first that all its values fit

LABEL, SCORE = ("label", pa.string()), ("score", pa.float64())
ENTITY = pa.struct([LABEL, ("start", pa.int64()), ("end", pa.int64()), ("text", pa.string()), SCORE])
ANSWER_SCHEMA = pa.schema(
    [
        ("row", pa.int64()),
        LABEL,
        SCORE,
        ("abstain", pa.bool_()),
        ("value", pa.float64()),
        ("labels", pa.list_(pa.string())),
        ("scores", pa.list_(pa.float64())),
        ("entities", pa.list_(ENTITY)),
        ("top", pa.list_(pa.struct([LABEL, SCORE]))),
    ]
)


@contextmanager
def parquet_writer(
    path: Path, others: OtherColumns, before: Sequence[pa.Field] = (), after: Sequence[pa.Field] = ()
) -> Iterator[Callable[[Sequence[TextRow], Sequence[Any]], None]]:
    """Yield a function that appends rows, given also the columns that go `before` and `after` their own.

    In JSON or a workbook only the last row settles a column's type, so such columns are written as text and then cast.
    """
    has_schema = others.schema is not None
    kinds = [_value_type(others.schema.field(at).type) if has_schema else pa.string() for at in others.columns]
    schema = pa.schema([*before, *zip(others.names, kinds, strict=True), *after])
    possible_types = [set(TYPES) for _ in kinds]

    def write(rows: Sequence[TextRow], added: Sequence[Any]) -> None:
        if has_schema:
            columns = rows_to_arrow(row.cells for row in rows).select(others.columns).columns
        else:
            columns = []
            for types, cells in zip(possible_types, others.by_column(rows), strict=True):
                types.intersection_update(*map(_types, filter(None, cells)))
                columns.append([cell and cell.encode(errors="backslashreplace") for cell in cells])
        table.write_table(pa.table([*added[: len(before)], *columns, *added[len(before) :]], schema=schema))

    with _open_writer(path, schema) as table:
        yield write
    final = schema
    for at, types in enumerate(possible_types, len(before)):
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
    flat = [field.name for field in schema if not pa.types.is_nested(field.type)]
    with path.open("wb") as file, pq.ParquetWriter(file, schema, use_dictionary=flat) as table:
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
