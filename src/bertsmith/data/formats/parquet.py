"""A Parquet file, read a few rows at a time so that memory stays flat."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bertsmith.data.formats.files import BLOCK, Row, damaged
from bertsmith.data.formats.limits import MAX_CHARACTERS, allowed_bytes, check_unpacked, check_width, too_long
from bertsmith.data.formats.table import NESTED, Bare, Listed, Request, Stored, Table, Unusable

BATCH_ROWS = 1024
LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())


class _Cells(Stored):
    __slots__ = ("batch", "place")

    def __init__(self, cells: Iterable[str], batch: pa.RecordBatch, place: int) -> None:
        super().__init__(cells)
        self.batch, self.place = batch, place

    def value(self, column: int) -> Any:
        return _as_in_json(self.batch.column(column).slice(self.place, 1))[0]


def read_parquet(binary: BinaryIO, request: Request) -> Table:
    with _blaming(request.source):
        # By default pyarrow reads ahead, and a whole column of a row group at once.
        file = pq.ParquetFile(binary, buffer_size=BLOCK, pre_buffer=False, page_checksum_verification=True)
        names = [name.strip() for name in file.schema_arrow.names]
        classes = _class_names(file.schema_arrow)
    check_width(len(names), request.source)
    sample, rows = request.peek(_rows(file, request))
    return Table(request.source, names, sample, rows, unit="row", schema=file.schema_arrow, classes=classes)


def as_stored(rows: Iterable[Any]) -> pa.Table:
    """The cells of consecutive rows, as the file has them."""
    runs = (list(run) for _, run in groupby(rows, lambda cells: id(cells.batch)))
    return pa.Table.from_batches([run[0].batch.slice(run[0].place, len(run)) for run in runs])


@contextmanager
def _blaming(source: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError, json.JSONDecodeError) as error:
        raise damaged(source, "Parquet", error) from None


def _rows(file: pq.ParquetFile, request: Request) -> Iterator[Row]:
    source, packed = request.source, Path(request.path).stat().st_size
    number, unpacked = 1, 0
    with _blaming(source):
        for batch in file.iter_batches(_batch_rows(file.metadata, packed, source), use_threads=False):
            unpacked += batch.nbytes  # a repeated value is stored once, so the file's own sizes do not show this
            check_unpacked(unpacked, packed, source)
            columns = list(map(_cells, batch.columns))
            for cells in columns:
                if max(map(len, cells), default=0) > MAX_CHARACTERS:
                    raise too_long(f"{source}, row {number + cells.index(max(cells, key=len))}")
            for place, row in enumerate(zip(*columns, strict=True)):
                yield number + place, _Cells(row, batch, place)
            number += batch.num_rows


def _batch_rows(metadata: pq.FileMetaData, packed: int, source: str) -> int:
    """Few enough to fit even if every row repeats the whole of its row group. Refuses what is plainly too large."""
    # The columns' own metadata would say more, but pyarrow aborts the process when asked for it in a damaged file.
    sizes = [metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups)]
    check_unpacked(sum(map(abs, sizes)) + 8 * max(0, metadata.num_rows), packed, source)
    return min(BATCH_ROWS, allowed_bytes(packed) // max([1, *sizes]))


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """For each column that Hugging Face `datasets` wrote as class ids, the name of each id."""
    found = {}
    match json.loads((schema.metadata or {}).get(b"huggingface", "{}")):
        case {"info": {"features": dict(features)}}:
            for column, feature in features.items():
                match feature:
                    case {"names": list(names)} | {"feature": {"names": list(names)}} | [{"names": list(names)}]:
                        found[column.strip()] = list(map(str, names))
    return found


def _cells(column: Any) -> list[str]:
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if isinstance(column, pa.DictionaryArray):
        column = column.dictionary_decode()
    kind = column.type
    if isinstance(kind, LISTS) and not pa.types.is_nested(kind.value_type):
        return _lists(column)
    if pa.types.is_nested(kind):
        return _unusable(column, NESTED)
    if kind in BYTES or pa.types.is_fixed_size_binary(kind):
        return _unusable(column, Unusable("bytes"))
    if pa.types.is_timestamp(kind):
        column = column.cast(pa.timestamp(kind.unit))  # in UTC: a zone's name needs a database that may be missing
    text = column.cast(pa.large_string())
    if pa.types.is_floating(kind):  # NaN is how data frames write a missing value
        text = pc.replace_substring(text, "nan", "")
    return [cell or "" for cell in text.to_pylist()]


def _lists(column: Any) -> list[str]:
    items = _cells(column.flatten())
    if unusable := next((item for item in items if isinstance(item, Unusable)), None):
        return _unusable(column, unusable)
    cells: list[str] = []
    start = 0
    for length in pc.list_value_length(column).to_pylist():
        cells.append("" if length is None else Listed(items[start : start + length]))
        start += length or 0
    return cells


def _unusable(column: Any, cell: Unusable) -> list[str]:
    return [cell if valid else "" for valid in column.is_valid().to_pylist()]


def _as_in_json(column: Any) -> list[Any]:
    kind = column.type
    if isinstance(column, pa.UuidArray):
        return [each and str(each) for each in column.to_pylist()]
    if isinstance(column, pa.ExtensionArray):
        return _as_in_json(column.storage)
    if isinstance(column, pa.DictionaryArray):
        return _as_in_json(column.dictionary_decode())
    values: Iterable[Any]
    if pa.types.is_struct(kind):
        values = (
            dict(zip(kind.names, row, strict=True)) for row in zip(*map(_as_in_json, column.flatten()), strict=True)
        )
    elif pa.types.is_nested(kind):
        values = (each.is_valid and _as_in_json(each.values) for each in column)
    elif kind in BYTES or pa.types.is_fixed_size_binary(kind):
        values = ((each or b"").hex() for each in column.to_pylist())
    elif pa.types.is_floating(kind):
        values = (Bare(text) if text and "inf" not in text else text or None for text in _cells(column))
    elif pa.types.is_integer(kind) or pa.types.is_decimal(kind) or pa.types.is_boolean(kind):
        values = map(Bare, _cells(column))
    else:
        values = (f"{text}Z" if pa.types.is_timestamp(kind) and kind.tz else text for text in _cells(column))
    return [value if valid else None for value, valid in zip(values, column.is_valid().to_pylist(), strict=True)]
