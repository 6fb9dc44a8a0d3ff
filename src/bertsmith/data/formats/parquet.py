"""Read a Parquet file a few rows at a time, so that memory stays flat."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bertsmith.data.formats.files import BLOCK, Row, damaged_file_error
from bertsmith.data.formats.limits import MAX_CHARACTERS, allowed_bytes, check_unpacked, check_width, too_long_error
from bertsmith.data.formats.table import NESTED, JsonLiteral, ListCell, Request, Table, TypedRow, UnusableCell

BATCH_ROWS = 1024
LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())


class _ParquetRow(TypedRow):
    __slots__ = ("_values", "batch", "offset")

    def __init__(self, cells: Iterable[str], batch: pa.RecordBatch, offset: int, values: dict[int, list[Any]]) -> None:
        """The rows of a batch share `values`, so that a column is converted once, and only if it is asked for."""
        super().__init__(cells)
        self.batch, self.offset, self._values = batch, offset, values

    def value(self, column: int) -> Any:
        if column not in self._values:
            self._values[column] = _to_json_values(self.batch.column(column))
        return self._values[column][self.offset]


def read_parquet(binary: BinaryIO, request: Request) -> Table:
    with _report_damage(request.source):
        # By default pyarrow reads ahead, and a whole column of a row group at once.
        file = pq.ParquetFile(binary, buffer_size=BLOCK, pre_buffer=False, page_checksum_verification=True)
        names = [name.strip() for name in file.schema_arrow.names]
        classes = _class_names(file.schema_arrow)
    check_width(len(names), request.source)
    sample, rows = request.peek(_rows(file, request))
    return Table(request.source, names, sample, rows, unit="row", schema=file.schema_arrow, classes=classes)


def rows_to_arrow(rows: Iterable[Any]) -> pa.Table:
    """Return consecutive rows as an Arrow table, with the file's own types."""
    runs = (list(run) for _, run in groupby(rows, lambda cells: id(cells.batch)))
    return pa.Table.from_batches([run[0].batch.slice(run[0].offset, len(run)) for run in runs])


@contextmanager
def _report_damage(source: str) -> Iterator[None]:
    """Report pyarrow's errors as damage to the file."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError, json.JSONDecodeError) as error:
        raise damaged_file_error(source, "Parquet", error) from None


def _rows(file: pq.ParquetFile, request: Request) -> Iterator[Row]:
    source, packed = request.source, Path(request.path).stat().st_size
    number, unpacked = 1, 0
    with _report_damage(source):
        for batch in file.iter_batches(_batch_size(file.metadata, packed, source), use_threads=False):
            unpacked += batch.nbytes  # a repeated value is stored once, so the file's own sizes do not show this
            check_unpacked(unpacked, packed, source)
            columns = list(map(_to_cells, batch.columns))
            for cells in columns:
                if max(map(len, cells), default=0) > MAX_CHARACTERS:
                    raise too_long_error(f"{source}, row {number + cells.index(max(cells, key=len))}")
            values: dict[int, list[Any]] = {}
            for offset, row in enumerate(zip(*columns, strict=True)):
                yield number + offset, _ParquetRow(row, batch, offset, values)
            number += batch.num_rows


def _batch_size(metadata: pq.FileMetaData, packed: int, source: str) -> int:
    """Choose a batch size that fits even if every row repeats its whole row group. Refuse a file that is too large."""
    # The columns' own metadata would say more, but pyarrow aborts the process when asked for it in a damaged file.
    sizes = [metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups)]
    check_unpacked(sum(map(abs, sizes)) + 8 * max(0, metadata.num_rows), packed, source)
    return min(BATCH_ROWS, allowed_bytes(packed) // max([1, *sizes]))


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the name of each id, for each column that Hugging Face `datasets` wrote as class ids."""
    classes = {}
    match json.loads((schema.metadata or {}).get(b"huggingface", "{}")):
        case {"info": {"features": dict(features)}}:
            for column, feature in features.items():
                match feature:
                    case {"names": list(names)} | {"feature": {"names": list(names)}} | [{"names": list(names)}]:
                        classes[column.strip()] = list(map(str, names))
    return classes


def _to_cells(column: Any) -> list[str]:
    """Convert an Arrow array to text cells."""
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if isinstance(column, pa.DictionaryArray):
        column = column.dictionary_decode()
    kind = column.type
    if isinstance(kind, LISTS) and not pa.types.is_nested(kind.value_type):
        return _to_list_cells(column)
    if pa.types.is_nested(kind):
        return _to_placeholders(column, NESTED)
    if kind in BYTES or pa.types.is_fixed_size_binary(kind):
        return _to_placeholders(column, UnusableCell("bytes"))
    if pa.types.is_timestamp(kind):
        column = column.cast(pa.timestamp(kind.unit))  # in UTC: a zone's name needs a database that may be missing
    text = column.cast(pa.large_string())
    if pa.types.is_floating(kind):  # NaN is how data frames write a missing value
        text = pc.replace_substring(text, "nan", "")
    return [cell or "" for cell in text.to_pylist()]


def _to_list_cells(column: Any) -> list[str]:
    items = _to_cells(column.flatten())
    if unusable := next((item for item in items if isinstance(item, UnusableCell)), None):
        return _to_placeholders(column, unusable)
    cells: list[str] = []
    start = 0
    for length in pc.list_value_length(column).to_pylist():
        cells.append("" if length is None else ListCell(items[start : start + length]))
        start += length or 0
    return cells


def _to_placeholders(column: Any, cell: UnusableCell) -> list[str]:
    return [cell if valid else "" for valid in column.is_valid().to_pylist()]


def _to_json_values(column: Any) -> list[Any]:
    """Convert an Arrow array to the values that JSON would hold."""
    kind = column.type
    if isinstance(column, pa.UuidArray):
        return [each and str(each) for each in column.to_pylist()]
    if isinstance(column, pa.ExtensionArray):
        return _to_json_values(column.storage)
    if isinstance(column, pa.DictionaryArray):
        return _to_json_values(column.dictionary_decode())
    values: Iterable[Any]
    if pa.types.is_struct(kind):
        values = (
            dict(zip(kind.names, row, strict=True)) for row in zip(*map(_to_json_values, column.flatten()), strict=True)
        )
    elif pa.types.is_nested(kind):
        values = (each.is_valid and _to_json_values(each.values) for each in column)
    elif kind in BYTES or pa.types.is_fixed_size_binary(kind):
        values = ((each or b"").hex() for each in column.to_pylist())
    elif pa.types.is_floating(kind):
        values = (JsonLiteral(text) if text and "inf" not in text else text or None for text in _to_cells(column))
    elif pa.types.is_integer(kind) or pa.types.is_decimal(kind) or pa.types.is_boolean(kind):
        values = map(JsonLiteral, _to_cells(column))
    else:
        values = (f"{text}Z" if pa.types.is_timestamp(kind) and kind.tz else text for text in _to_cells(column))
    return [value if valid else None for value, valid in zip(values, column.is_valid().to_pylist(), strict=True)]
