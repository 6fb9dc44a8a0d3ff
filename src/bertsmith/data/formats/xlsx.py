"""Read the sheet of an xlsx workbook that holds the table, as that sheet saved as CSV would be read.

calamine gives every cell of the rectangle around a sheet's values its own slot and its own copy of its text, and
aborts the process if it cannot. So the sheets are measured first, in a pass that keeps none of them.
"""

import logging
import re
import string
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import dropwhile, islice
from pathlib import Path
from typing import IO, BinaryIO
from xml.parsers import expat
from xml.parsers.expat import ExpatError
from zipfile import BadZipFile, ZipFile

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from bertsmith.data.formats.delimited import count_filled
from bertsmith.data.formats.files import Row, damaged_file_error
from bertsmith.data.formats.header import find_header_row, fold, quote_names, split_header
from bertsmith.data.formats.limits import MAX_CHARACTERS, check_unpacked, too_long_error
from bertsmith.data.formats.table import SAMPLE_ROWS, JsonLiteral, Request, Table
from bertsmith.errors import InputError

log = logging.getLogger(__name__)

MAX_CELLS = 100_000_000
FREE_CELLS = 5_000_000
MAX_CELLS_PER_VALUE = 100
# zipfile raises RuntimeError for a password and for an unknown compression, and ValueError for a wrong offset.
DAMAGE = (CalamineError, BadZipFile, ExpatError, zlib.error, EOFError, OSError, RuntimeError, ValueError, LookupError)


def check_workbook(binary: BinaryIO, packed: int, source: str) -> None:
    """Refuse a workbook that calamine could not hold in memory."""
    with ZipFile(binary) as archive:
        parts = {part.filename.lower().replace("\\", "/"): part for part in archive.infolist()}
        if not any(name.endswith("workbook.xml") for name in parts):
            raise InputError(f"{source} is a zip archive, but no .xlsx workbook. Unpack it, or save it as .xlsx.")
        unpacked = sum(part.file_size for part in parts.values())
        check_unpacked(unpacked, packed, source)
        lengths: list[int] = []
        for name in filter(re.compile(r".*sharedstrings\.xml").fullmatch, parts):
            lengths = _string_lengths(archive.open(parts[name]))
        for name in filter(re.compile(r".*worksheets/[^/]*\.xml").fullmatch, parts):
            sheet = _Extent(lengths)
            _parse(archive.open(parts[name]), sheet.element, sheet.text)
            unpacked += sheet.characters
            check_unpacked(unpacked, packed, source)
            sheet.check(source)
    binary.seek(0)


def _string_lengths(part: IO[bytes]) -> list[int]:
    """Return the length of each of the workbook's shared strings."""
    lengths = [0]

    def element(name: str, _: dict[str, str]) -> None:
        if name.rpartition(":")[2] == "si":
            lengths.append(0)

    def text(data: str) -> None:
        lengths[-1] += len(data)

    _parse(part, element, text)
    return lengths[1:]


def _parse(part: IO[bytes], element: Callable[[str, dict[str, str]], None], text: Callable[[str], None]) -> None:
    parser = expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler, parser.CharacterDataHandler = element, text
    with part:
        parser.ParseFile(part)


class _Extent:
    """Measures a sheet's used range and text from XML events. Cells that have only a format do not count."""

    def __init__(self, lengths: list[int]) -> None:
        self.lengths = lengths
        self.row = self.column = self.height = self.width = self.values = self.characters = 0
        self.shared = False

    def element(self, name: str, attributes: dict[str, str]) -> None:
        # A row or cell that states no place follows the one before it.
        match name.rpartition(":")[2]:
            case "c":
                self.shared = attributes.get("t") == "s"
                if reference := attributes.get("r"):
                    letters = reference.rstrip(string.digits)
                    self.column, self.row = _column_number(letters), int(reference[len(letters) :])
                else:
                    self.column += 1
            case "v" | "is":
                self.values += 1
                self.height, self.width = max(self.height, self.row), max(self.width, self.column)
            case "row":
                self.row, self.column = int(attributes.get("r", self.row + 1)), 0

    def text(self, data: str) -> None:
        if self.shared and data.isdecimal() and int(data) < len(self.lengths):
            self.characters += self.lengths[int(data)]

    def check(self, source: str) -> None:
        if self.height * self.width > min(MAX_CELLS, max(FREE_CELLS, MAX_CELLS_PER_VALUE * self.values)):
            raise InputError(
                f"{source}: a sheet's {self.values:,} values reach to row {self.height:,} and column {self.width:,}, "
                "which spans too many cells. Delete stray cells (Ctrl+End finds the last), or save the table as CSV."
            )


def _column_number(letters: str) -> int:
    number = 0
    for letter in letters[:7].upper():
        number = 26 * number + ord(letter) - ord("A") + 1
    return number


@dataclass(frozen=True)
class _Candidate:
    """A sheet that may hold the table."""

    sheet: CalamineSheet
    titles: int  # rows above the table
    head: list[Row]  # the table's first rows

    def has_column(self, names: frozenset[str]) -> bool:
        return any(fold(cell) in names for cell in self.head[0][1])


def read_workbook(binary: BinaryIO, request: Request) -> Table:
    chosen = _choose_sheet([_inspect_sheet(sheet, request) for sheet in _load_sheets(binary, request)], request)
    if chosen.titles:
        log.warning(f"{request.source}: took row {chosen.head[0][0]} as the header, and left out the rows above it.")
    # A title may stand further left than the table, and positions count from the table's first column.
    margin = 0
    while chosen.titles and not any(cells[margin].strip() for _, cells in chosen.head):
        margin += 1
    rows = islice(_rows(chosen.sheet, request.source), chosen.titles, None)
    return split_header(((number, cells[margin:]) for number, cells in rows), request, "row")


def _load_sheets(binary: BinaryIO, request: Request) -> list[CalamineSheet]:
    """Load the sheets that are visible and not empty."""
    try:
        check_workbook(binary, Path(request.path).stat().st_size, request.source)
        with CalamineWorkbook.from_filelike(binary) as workbook:
            sheets = [
                workbook.get_sheet_by_name(sheet.name)
                for sheet in workbook.sheets_metadata
                if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
            ]
    except InputError:
        raise
    except DAMAGE as error:
        raise damaged_file_error(request.source, "xlsx", error) from None
    return [sheet for sheet in sheets if sheet.start and next(_rows(sheet, request.source), None)]


def _inspect_sheet(sheet: CalamineSheet, request: Request) -> _Candidate:
    head = list(islice(_rows(sheet, request.source), SAMPLE_ROWS))
    expected = request.text_names | request.label_names
    titles = 0 if request.options.no_header else find_header_row([cells for _, cells in head], expected)
    return _Candidate(sheet, titles, head[titles:])


def _choose_sheet(sheets: list[_Candidate], request: Request) -> _Candidate:
    """Choose the sheet that holds the table, by its column names or else by its shape."""
    if not sheets:
        raise InputError(f"{request.source} is empty, or its sheets are hidden. Give a file with one example a row.")
    if len(sheets) == 1:
        return sheets[0]
    tables = [sheet for sheet in sheets if len(sheet.head) > 1]
    texts = [sheet for sheet in tables if sheet.has_column(request.text_names)]
    labels = [sheet for sheet in texts or tables if request.labelled and sheet.has_column(request.label_names)]
    # A list of the classes has a label column too, so that name alone decides nothing.
    best = (
        (labels or texts) if texts else [sheet for sheet in tables if any(count_filled(r) > 1 for _, r in sheet.head)]
    )
    if len(best) != 1 or not (texts or request.labelled or len(tables) == 1):
        raise InputError(
            f"{request.source} has several sheets ({quote_names(sheet.sheet.name for sheet in sheets)}), and "
            "none stands out as the table. Save the one you mean as a file of its own."
        )
    others = quote_names(sheet.sheet.name for sheet in sheets if sheet is not best[0])
    log.warning(f"{request.source}: reading the sheet {best[0].sheet.name!r}, and not {others}.")
    return best[0]


def _rows(sheet: CalamineSheet, source: str) -> Iterator[Row]:
    """Iterate over a sheet's rows as text cells, from the first that is not empty."""

    # Only the first cell of a merged range has its value, which holds for the rows below it too.
    first_column = sheet.start[1] if sheet.start else 0
    merged_from: dict[int, list[tuple[int, int]]] = {}
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        merged_from.setdefault(top + 1, []).append((left - first_column, bottom + 1))

    def all_rows() -> Iterator[Row]:
        merged: dict[int, tuple[int, str]] = {}  # by column, the last row and the value
        for number, values in enumerate(sheet.iter_rows(), 1):  # it starts at row 1, but at the first used column
            cells = [value if isinstance(value, str) else _to_cell(value) for value in values]
            if merged and count_filled(cells):
                merged = {column: each for column, each in merged.items() if number <= each[0]}
                for column, (_, value) in merged.items():
                    cells[column] = value
            for column, last in merged_from.get(number, ()):
                if 0 <= column < len(cells):
                    merged[column] = last, cells[column]
            if max(map(len, cells)) > MAX_CHARACTERS:
                raise too_long_error(f"{source}, row {number}")
            yield number, cells

    return dropwhile(lambda row: not count_filled(row[1]), all_rows())


def _to_cell(value: object) -> str:
    if isinstance(value, bool):
        return JsonLiteral(str(value).lower())
    if isinstance(value, int | float):
        # Fractions get the digits that a spreadsheet shows, so that 0.1 + 0.2 is 0.3.
        return JsonLiteral(int(value) if value % 1 == 0 else f"{value:.15g}")
    return str(value)
