"""Refuse an xlsx file that would not fit in memory.

calamine gives every cell of the rectangle around a sheet's values its own slot and its own copy of its text, and
aborts the process if it cannot. So the sheets are measured first, in a pass that keeps none of them.
"""

import re
from collections.abc import Callable
from typing import IO, BinaryIO
from xml.parsers import expat
from zipfile import ZipFile

from bertsmith.data.limits import check_unpacked
from bertsmith.errors import InputError

MAX_CELLS = 100_000_000
FREE_CELLS = 5_000_000
MAX_CELLS_PER_VALUE = 100
DIGITS = "0123456789"


def check_workbook(binary: BinaryIO, packed: int, source: str) -> None:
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
    """How far a sheet's values reach. Cells that have only a format do not count."""

    def __init__(self, lengths: list[int]) -> None:
        self.lengths = lengths
        self.row = self.column = self.height = self.width = self.values = self.characters = 0
        self.shared = False

    def element(self, name: str, attributes: dict[str, str]) -> None:
        # A row or cell that states no place follows the one before it.
        match name.rpartition(":")[2]:
            case "c":
                self.shared = attributes.get("t") == "s"
                if place := attributes.get("r"):
                    letters = place.rstrip(DIGITS)
                    self.column, self.row = _column_number(letters), int(place[len(letters) :])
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
