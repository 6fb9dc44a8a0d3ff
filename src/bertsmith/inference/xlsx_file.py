"""Writes an xlsx workbook of one sheet, row by row. It has only numbers, booleans and text, so no cell is a formula."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, count, islice, product
from pathlib import Path
from string import ascii_uppercase
from zipfile import ZIP64_LIMIT, ZIP_DEFLATED, ZipFile

from bertsmith.data.formats.table import JsonLiteral
from bertsmith.errors import InputError

# Excel's limits. It counts characters in UTF-16, and keeps 15 digits of a number.
MAX_ROWS, MAX_COLUMNS, MAX_CHARACTERS, MAX_DIGITS = 1_048_576, 16_384, 32_767, 15
MAX_BYTES = int(0.99 * ZIP64_LIMIT)  # not every spreadsheet opens the larger kind of zip archive
NUMBER = re.compile(r"-?([\d.]+)([eE][+-]?\d\d?)?")
# What XML cannot hold or would change is written as _xHHHH_, and so is the start of a text that looks like that.
ESCAPED = re.compile("[&<>\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")
ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "\r": "&#13;"}

SCHEMAS, TYPES = "http://schemas.openxmlformats.org", "application/vnd.openxmlformats"
MAIN, LINKS = f"{SCHEMAS}/spreadsheetml/2006/main", f"{SCHEMAS}/officeDocument/2006/relationships"
DECLARATION = '<?xml version="1.0" encoding="UTF-8" standalone="yes"?>\n'
SHEET = "xl/worksheets/sheet1.xml"
LINK = (
    f'<Relationships xmlns="{SCHEMAS}/package/2006/relationships">'
    f'<Relationship Id="rId1" Type="{LINKS}/{{}}" Target="{{}}"/></Relationships>'
)
OTHER_PARTS = {
    "[Content_Types].xml": (
        f'<Types xmlns="{SCHEMAS}/package/2006/content-types">'
        f'<Default Extension="rels" ContentType="{TYPES}-package.relationships+xml"/>'
        f'<Override PartName="/xl/workbook.xml" ContentType="{TYPES}-officedocument.spreadsheetml.sheet.main+xml"/>'
        f'<Override PartName="/{SHEET}" ContentType="{TYPES}-officedocument.spreadsheetml.worksheet+xml"/></Types>'
    ),
    "_rels/.rels": LINK.format("officeDocument", "xl/workbook.xml"),
    "xl/workbook.xml": (
        f'<workbook xmlns="{MAIN}" xmlns:r="{LINKS}">'
        '<sheets><sheet name="Sheet1" sheetId="1" r:id="rId1"/></sheets></workbook>'
    ),
    "xl/_rels/workbook.xml.rels": LINK.format("worksheet", SHEET.removeprefix("xl/")),
}


@contextmanager
def sheet_writer(path: Path, names: Sequence[str]) -> Iterator[Callable[[Sequence[str | None], str], None]]:
    """Write the header, and yield a function that appends a row, given its cells and its place for messages."""
    if len(names) > MAX_COLUMNS:
        raise _too_large_error(path.name, f"a sheet holds {MAX_COLUMNS:,} columns")
    every_column = chain.from_iterable(product(ascii_uppercase, repeat=length) for length in count(1))
    columns = list(map("".join, islice(every_column, len(names))))  # A to Z, AA, AB and so on
    number = size = 0

    def write(cells: Sequence[str | None], place: str) -> None:
        nonlocal number, size
        number += 1
        row = "".join(_cell(f"{at}{number}", cell, place) for at, cell in zip(columns, cells, strict=True) if cell)
        size += sheet.write(f'<row r="{number}">{row}</row>'.encode())
        if number > MAX_ROWS or size > MAX_BYTES:
            raise _too_large_error(place, f"a sheet holds {MAX_ROWS:,} rows and 2 GB")

    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        for name, part in OTHER_PARTS.items():
            archive.writestr(name, DECLARATION + part)
        with archive.open(SHEET, "w") as sheet:
            sheet.write(f'{DECLARATION}<worksheet xmlns="{MAIN}"><sheetData>'.encode())
            write(names, "The header")
            yield write
            sheet.write(b"</sheetData></worksheet>")


def _cell(at: str, value: str, place: str) -> str:
    """Return a cell's XML. A number that Excel would round, such as a long id, is written as text."""
    if isinstance(value, JsonLiteral):
        if value in ("true", "false"):
            return f'<c r="{at}" t="b"><v>{int(value == "true")}</v></c>'
        if (number := NUMBER.fullmatch(value)) and ("." in value or len(number[1]) <= MAX_DIGITS):
            return f'<c r="{at}"><v>{value}</v></c>'
    if 2 * len(value) > MAX_CHARACTERS and len(value.encode("utf-16-le", "surrogatepass")) > 2 * MAX_CHARACTERS:
        raise _too_large_error(place, f"a cell holds {MAX_CHARACTERS:,} characters")
    text = ESCAPED.sub(lambda match: ENTITIES.get(match[0]) or f"_x{ord(match[0]):04X}_", value)
    return f'<c r="{at}" t="inlineStr"><is><t xml:space="preserve">{text}</t></is></c>'


def _too_large_error(place: str, limit: str) -> InputError:
    return InputError(f"{place} does not fit into xlsx, where {limit}. End --out in .csv, .jsonl or .parquet.")
