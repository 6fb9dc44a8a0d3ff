"""Infer what kind of label a column holds, and with it the task."""

import logging
import re
from collections import Counter

from bertsmith.data.formats.header import NUMBER, fold, quote_names
from bertsmith.data.schema.label_cells import LabelCells, class_name, normalize_minus, parse_list, parse_quoted_list
from bertsmith.data.schema.labels import are_integers
from bertsmith.registry import LabelKind

log = logging.getLogger(__name__)

SCORE_NAMES = ("score", "rating", "stars", "value", "similarity", "price")
CLASS_NAMES = ("category", "class", "intent", "topic", "code")
MAX_DECIMAL_CLASSES = 10  # a few decimals that repeat, such as half stars, are fair classes
MAX_NUMBERED_SCORES = 20


def infer_label_kind(column: LabelCells) -> LabelKind:
    """Infer from the cells whether each is one class, several classes or a number."""
    cells = {class_name(cell) for cell in set(column.cells)}
    if column.classes and set(map(fold, cells)) <= set(map(fold, column.classes)):
        return LabelKind.CLASS
    if column.separator or _are_bracketed(column):
        return LabelKind.CLASSES
    if column.id_names and not any(re.search(r"[^-\d\s,;|[\]]", cell) for cell in cells):  # ids are no decimals
        return LabelKind.CLASS if are_integers(list(cells)) else LabelKind.CLASSES
    if _are_decimals(cells):
        return _kind_of_decimals(column, cells)
    if _are_separated_lists(cells, column.likeliest_separator()):
        return LabelKind.CLASSES
    _warn_of_other_tasks(column, cells)
    return LabelKind.CLASS


def _are_bracketed(column: LabelCells) -> bool:
    """Tell whether the cells are lists. A class may be called [bug], so without quotes some cell needs two items."""
    distinct = set(column.cells)
    lists = list(map(parse_list, distinct))
    bare = None not in lists and any(len(items or ()) > 1 for items in lists)
    return bare or any(parse_quoted_list(cell) is not None for cell in distinct)


def _are_decimals(cells: set[str]) -> bool:
    """Tell whether the cells are decimals. A stray "n/a" among many is reported later, and does not make classes."""
    numbers = {normalize_minus(cell) for cell in cells if NUMBER.fullmatch(normalize_minus(cell))}
    if any(re.fullmatch(r"\d+(,\d+){2,}", cell) for cell in cells) or are_integers(list(numbers)):
        return False
    return len(numbers) == len(cells) or len(numbers) > max(MAX_DECIMAL_CLASSES, 0.9 * len(cells))


def _kind_of_decimals(column: LabelCells, cells: set[str]) -> LabelKind:
    """Decide whether decimals are amounts or the names of classes."""
    name = fold(column.column)
    if name not in SCORE_NAMES and _may_be_pairs_of_classes(cells, plural=name == "labels"):
        row = next(row for row, cell in enumerate(column.cells) if "," in cell)
        raise column.error(row, "which may be two labels or a decimal", "Add --task multilabel or --task regression.")
    if name in CLASS_NAMES or len(cells) <= min(MAX_DECIMAL_CLASSES, len(column.cells) / 2):
        log.info(f"{column.where}: decimals are taken as classes. If they are amounts, add --task regression.")
        return LabelKind.CLASS
    return LabelKind.NUMBER


def _may_be_pairs_of_classes(cells: set[str], *, plural: bool) -> bool:
    """Tell whether cells such as 1,2 may be two classes. Nobody writes two classes as 3,05 or 4,4, but by mistake."""
    pairs = [cell.split(",") for cell in cells if "," in cell]
    fractions = sum(whole == part or bool(re.match(r"0\d", part)) for whole, part in pairs)
    parts = {part for pair in pairs for part in pair}
    return bool(pairs) and fractions < 2 and (plural or 2 * len(parts & cells) > len(parts))


def _are_separated_lists(cells: set[str], separator: str) -> bool:
    """Tell whether the cells are separated lists, which differ in length and share items as "food, drink" does not."""
    lists = [{part.strip() for part in cell.split(separator)} - {""} for cell in cells]
    counts = Counter(part for parts in lists for part in parts)
    joined = {part for parts in lists if len(parts) > 1 for part in parts}
    if len(set(map(len, lists))) == 1:
        return False
    return are_integers(list(counts)) or 2 * sum(counts[part] > 1 for part in joined) > len(joined)


def _warn_of_other_tasks(column: LabelCells, cells: set[str]) -> None:
    if joined := sorted(cell for cell in cells if "|" in cell or ";" in cell):
        log.warning(
            f"{column.where}: {quote_names(joined, 3)} is taken as one class. For several, add --task multilabel."
        )
    elif len(cells) > MAX_NUMBERED_SCORES and are_integers(list(cells)):
        has_gaps = max(map(int, cells)) - min(map(int, cells)) >= len(cells)
        if fold(column.column) in SCORE_NAMES or (has_gaps and fold(column.column) not in CLASS_NAMES):
            log.warning(
                f"{column.where}: each of {len(cells):,} numbers is a class. For amounts, add --task regression."
            )
