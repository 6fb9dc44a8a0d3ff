"""What the cells of a label column mean: which task they show, and their values in it."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from bertsmith.data.header import NUMBER, fold, shown
from bertsmith.data.places import Places
from bertsmith.data.table import Listed
from bertsmith.errors import InputError
from bertsmith.options import TaskName

SEPARATORS = "|;,"  # the first that a column has: a comma is the likeliest to be part of a name
SCORE_NAMES = ("score", "rating", "stars", "value", "similarity")
LARGEST_VALUE = 1e15
BRACKETED = re.compile(r"\[(.*)\]", re.DOTALL)  # as a data frame writes a list into a cell


@dataclass(frozen=True)
class LabelCells:
    source: str
    column: str
    cells: Sequence[str]
    places: Places
    separator: str | None = None
    classes: Sequence[str] = ()  # those already known, which a separator inside them does not split

    def refusal(self, row: int, problem: str, remedy: str) -> InputError:
        cell = self.cells[row]
        held = "a list" if isinstance(cell, Listed) else shown([cell])
        return InputError(f"{self.source}, {self.places.of(row)}: {self.column!r} holds {held}, {problem}. {remedy}")


def infer_task(column: LabelCells) -> TaskName:
    if column.separator or any(isinstance(cell, Listed) for cell in column.cells):
        return "multilabel"
    distinct = {class_name(cell) for cell in set(column.cells)}
    several = _are_lists(distinct)
    numbers = {cell for cell in distinct if NUMBER.fullmatch(_plain_minus(cell))}
    commas_part = several and not any(map(_is_fraction, numbers))
    # Among many scores, a stray "n/a" is a fault to be named, and no reason to take them all for classes.
    scores = numbers == distinct or (len(numbers) > max(10, 0.9 * len(distinct)) and not commas_part)
    decimals = scores and not all(_plain_minus(cell).lstrip("+-").isdecimal() for cell in numbers)
    numbered = {part for cell in distinct for part in cell.split(",")}
    may_be_lists = commas_part and 2 * len(numbered & distinct) > len(numbered)
    if decimals and may_be_lists and fold(column.column) not in SCORE_NAMES:
        row = next(row for row, cell in enumerate(column.cells) if "," in cell)
        raise column.refusal(row, "which may be two labels or a decimal", "Add --task multilabel or --task regression.")
    if decimals:
        # A few decimals that repeat, such as half stars or section numbers, are fair classes.
        return "regression" if len(distinct) > min(10, len(column.cells) / 2) else "classification"
    return "multilabel" if several else "classification"


def _are_lists(distinct: set[str]) -> bool:
    """Lists differ in length and share most of their parts. Names such as "food, drink" do not."""
    if all(map(BRACKETED.fullmatch, distinct)) and any("," in cell for cell in distinct):
        return True
    separator = _separator(distinct)
    lists = [{part.strip() for part in cell.split(separator)} - {""} for cell in distinct]
    counts = Counter(part for parts in lists for part in parts)
    joined = {part for parts in lists if len(parts) > 1 for part in parts}
    return len(set(map(len, lists))) > 1 and 2 * sum(counts[part] > 1 for part in joined) > len(joined)


def _is_fraction(cell: str) -> bool:
    """Nobody writes a list of classes as 3,05 or 4,4, or with a point."""
    whole, _, fraction = cell.partition(",")
    return "." in cell or whole == fraction or bool(re.match(r"0\d", fraction))


def _plain_minus(cell: str) -> str:
    return cell.replace("\N{MINUS SIGN}", "-")


def _separator(cells: set[str]) -> str:
    return next((each for each in SEPARATORS if any(each in cell for cell in cells)), ",")


def class_name(cell: str) -> str:
    """Spreadsheets and data frames write the class 1 as 1.0, and an accent has two spellings in Unicode."""
    whole = re.fullmatch(r"(-?\d+)\.0+", cell)
    return whole[1] if whole else unicodedata.normalize("NFC", cell)


def _classes(column: LabelCells) -> list[str]:
    for row, cell in enumerate(column.cells):
        if isinstance(cell, Listed) and len(cell.items) != 1:
            raise column.refusal(row, "not one class", "Give each row one, or use --task multilabel.")
    return list(map(cache(class_name), column.cells))


def _values(column: LabelCells) -> list[float]:
    values, has_points = [], any("." in cell for cell in column.cells)
    # Only if every comma has three digits behind it, and whole numbers are the rule, could it mark thousands.
    commas = Counter(bool(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell)) for cell in column.cells if "," in cell)
    doubtful = not commas[False] and commas[True] < len(column.cells)
    for row, cell in enumerate(column.cells):
        cell = _plain_minus(cell)
        if not NUMBER.fullmatch(cell):
            raise column.refusal(row, "which is not a number", "Write it as in 1234.5, or empty the cell.")
        if "," in cell and (has_points or doubtful):
            raise column.refusal(row, "whose comma may mark decimals or thousands", "Write it as in 1234.5.")
        values.append(float(cell.replace(",", ".")))
        if abs(values[-1]) > LARGEST_VALUE:
            raise column.refusal(row, f"which is beyond {LARGEST_VALUE:g}", "Use a larger unit.")
    return values


def _label_sets(column: LabelCells) -> list[tuple[str, ...]]:
    whole = set(map(fold, column.classes))
    separator = column.separator or _separator({cell for cell in set(column.cells) if fold(cell) not in whole})

    @cache
    def split(cell: str) -> Sequence[str]:
        if fold(cell) in whole:
            return [cell]
        if inner := BRACKETED.fullmatch(cell):
            return [part.strip().strip("'\"") for part in inner[1].split(separator)]
        return cell.split(separator)

    @cache
    def names(parts: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(class_name(part.strip()) for part in parts if part.strip())

    rows = [names(cell.items if isinstance(cell, Listed) else tuple(split(cell))) for cell in column.cells]
    distinct = set(rows)
    if len(set(map(len, distinct))) == 1 and len(rows[0]) > 1 and set().union(*distinct) <= {"0", "1"}:
        return [tuple(str(index) for index, on in enumerate(row) if on == "1") for row in rows]  # a flag per class
    return [tuple(sorted(set(row))) for row in rows]


def _tags(column: LabelCells) -> list[tuple[str, ...]]:
    tidy = cache(lambda tag: class_name(tag.strip()))  # and each distinct tag is stored once
    return [tuple(map(tidy, items_of(cell))) for cell in column.cells]


def items_of(cell: str) -> Sequence[str]:
    return cell.items if isinstance(cell, Listed) else cell.split()


PARSERS: dict[TaskName, Callable[[LabelCells], list[Any]]] = {
    "classification": _classes,
    "regression": _values,
    "multilabel": _label_sets,
    "tagging": _tags,
}
