"""Which task a label column shows."""

import logging
import re
from collections import Counter

from bertsmith.data.formats.header import NUMBER, fold, shown
from bertsmith.data.schema.label_cells import LabelCells, class_name, listed_items, listed_strings, plain_minus
from bertsmith.data.schema.labels import integers
from bertsmith.options import TaskName

log = logging.getLogger(__name__)

SCORE_NAMES = ("score", "rating", "stars", "value", "similarity", "price")
CLASS_NAMES = ("category", "class", "intent", "topic", "code")
MOST_DECIMAL_CLASSES = 10  # a few decimals that repeat, such as half stars, are fair classes
MOST_NUMBERED_SCORES = 20


def infer_task(column: LabelCells) -> TaskName:
    cells = {class_name(cell) for cell in set(column.cells)}
    if column.classes and set(map(fold, cells)) <= set(map(fold, column.classes)):
        return "classification"
    if column.separator or _are_bracketed(column):
        return "multilabel"
    if column.id_names and not any(re.search(r"[^-\d\s,;|[\]]", cell) for cell in cells):  # ids are no decimals
        return "classification" if integers(list(cells)) else "multilabel"
    if _are_decimals(cells):
        return _task_of_decimals(column, cells)
    if _share_parts(cells, column.likeliest_separator()):
        return "multilabel"
    _mention_other_readings(column, cells)
    return "classification"


def _are_bracketed(column: LabelCells) -> bool:
    """Classes may be called [bug] and [idea]: without quotes, some cell must show two items."""
    distinct = set(column.cells)
    lists = list(map(listed_items, distinct))
    bare = None not in lists and any(len(items or ()) > 1 for items in lists)
    return bare or any(listed_strings(cell) is not None for cell in distinct)


def _are_decimals(cells: set[str]) -> bool:
    """Among many scores, a stray "n/a" is a fault to be named, and no reason to take them all for classes."""
    numbers = {plain_minus(cell) for cell in cells if NUMBER.fullmatch(plain_minus(cell))}
    if any(re.fullmatch(r"\d+(,\d+){2,}", cell) for cell in cells) or integers(list(numbers)):
        return False
    return len(numbers) == len(cells) or len(numbers) > max(MOST_DECIMAL_CLASSES, 0.9 * len(cells))


def _task_of_decimals(column: LabelCells, cells: set[str]) -> TaskName:
    name = fold(column.column)
    if name not in SCORE_NAMES and _may_be_pairs_of_classes(cells, plural=name == "labels"):
        row = next(row for row, cell in enumerate(column.cells) if "," in cell)
        raise column.refusal(row, "which may be two labels or a decimal", "Add --task multilabel or --task regression.")
    if name in CLASS_NAMES or len(cells) <= min(MOST_DECIMAL_CLASSES, len(column.cells) / 2):
        log.info(f"{column.where}: decimals are taken as classes. If they are amounts, add --task regression.")
        return "classification"
    return "regression"


def _may_be_pairs_of_classes(cells: set[str], *, plural: bool) -> bool:
    """Nobody writes two classes as 3,05 or 4,4, but by a slip."""
    pairs = [cell.split(",") for cell in cells if "," in cell]
    fractions = sum(whole == part or bool(re.match(r"0\d", part)) for whole, part in pairs)
    parts = {part for pair in pairs for part in pair}
    return bool(pairs) and fractions < 2 and (plural or 2 * len(parts & cells) > len(parts))


def _share_parts(cells: set[str], separator: str) -> bool:
    """Lists differ in length and share most of their parts. Names such as "food, drink" do not."""
    lists = [{part.strip() for part in cell.split(separator)} - {""} for cell in cells]
    counts = Counter(part for parts in lists for part in parts)
    joined = {part for parts in lists if len(parts) > 1 for part in parts}
    if len(set(map(len, lists))) == 1:
        return False
    return integers(list(counts)) or 2 * sum(counts[part] > 1 for part in joined) > len(joined)


def _mention_other_readings(column: LabelCells, cells: set[str]) -> None:
    if joined := sorted(cell for cell in cells if "|" in cell or ";" in cell):
        log.warning(f"{column.where}: {shown(joined, 3)} is taken as one class. For several, add --task multilabel.")
    elif len(cells) > MOST_NUMBERED_SCORES and integers(list(cells)):
        has_gaps = max(map(int, cells)) - min(map(int, cells)) >= len(cells)
        if fold(column.column) in SCORE_NAMES or (has_gaps and fold(column.column) not in CLASS_NAMES):
            log.warning(
                f"{column.where}: each of {len(cells):,} numbers is a class. For amounts, add --task regression."
            )
