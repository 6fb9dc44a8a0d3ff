"""Parse the cells of a label column into classes, numbers, lists of classes or tags."""

import ast
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

from bertsmith.data.formats.header import NUMBER, fold, quote_names
from bertsmith.data.formats.table import ListCell, SourceLines
from bertsmith.data.schema.labels import INTEGER
from bertsmith.errors import InputError
from bertsmith.registry import LabelKind

QUOTED = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
QUOTED_LIST = re.compile(rf"[\[({{]\s*+(?:(?:{QUOTED})[\s,]*+)*+[\])}}]")
UNQUOTED_LIST = re.compile(r"[\[{]([^\[\]{}]*)[\]}]|\(([\d\s]*,[\d\s,]*)\)")
SEPARATORS = "|;,"  # in this order: a comma is the likeliest to be part of a name
LARGEST_VALUE = 1e15
UNLABELLED = (-1, -100)  # among ids, by the conventions of Hugging Face datasets and of PyTorch
BOOLEANS = {"0": False, "1": True, "false": False, "true": True}


def parse_quoted_list(cell: str) -> Sequence[str] | None:
    """Return the items if the cell is unmistakably a list: ['a', 'b'], or without commas as numpy writes it."""
    if isinstance(cell, ListCell):
        return cell.items
    if QUOTED_LIST.fullmatch(cell.strip()):
        with suppress(SyntaxError, ValueError):  # an escape that Python would not have written
            return [ast.literal_eval(item) if "\\" in item else item[1:-1] for item in re.findall(QUOTED, cell)]
    return None


def parse_list(cell: str) -> Sequence[str] | None:
    """Return the items of a list, also of [0, 1], [0 1] and {a,b}, which in a text column could be prose."""
    if (strings := parse_quoted_list(cell)) is not None or not (bare := UNQUOTED_LIST.fullmatch(cell)):
        return strings
    inner = bare[1] or bare[2] or ""
    spaced = "," not in inner and re.fullmatch(r"(?:[\d\s.]|True|False)*", inner)
    return [item.strip() for item in (inner.split() if spaced else inner.split(",")) if item.strip()]


@dataclass(frozen=True)
class LabelCells:
    """The cells of a label column, with what is needed to parse them and to name a wrong one."""

    source: str
    column: str
    cells: Sequence[str]
    source_lines: SourceLines
    separator: str | None = None
    classes: Sequence[str] = ()  # those already known, which a separator inside them does not split
    id_names: Sequence[str] = ()  # the name of each id, from 0

    @property
    def where(self) -> str:
        return f"{self.source}, column {self.column!r}"

    def likeliest_separator(self) -> str:
        """Guess the separator. One that is far rarer than another is a typo, or part of a name."""
        whole, counts = set(map(fold, self.classes)), Counter(self.cells)
        rows = {
            each: sum(n for cell, n in counts.items() if each in cell and fold(cell) not in whole)
            for each in SEPARATORS
        }
        return next(each for each in SEPARATORS if 10 * rows[each] >= max(rows.values()))

    def error(self, row: int, problem: str, remedy: str, content: str | None = None) -> InputError:
        """Make the error for one row's label."""
        content = content or ("a list" if isinstance(self.cells[row], ListCell) else quote_names([self.cells[row]]))
        return InputError(
            f"{self.source}, {self.source_lines.of(row)}: {self.column!r} holds {content}, {problem}. {remedy}"
        )


def normalize_minus(cell: str) -> str:
    return cell.replace("\N{MINUS SIGN}", "-")


def class_name(cell: str) -> str:
    """Normalize a class name. Spreadsheets write the class 1 as 1.0, and an accent has two spellings in Unicode."""
    whole = re.fullmatch(r"(-?\d+)\.0+", cell)
    return whole[1] if whole else unicodedata.normalize("NFC", cell)


def _parse_classes(column: LabelCells) -> list[str]:
    for row, cell in enumerate(column.cells):
        if isinstance(cell, ListCell) and len(cell.items) != 1:
            raise column.error(row, "not one class", "Give each row one, or use --task multilabel.")
    return list(map(cache(class_name), column.cells))


def _parse_numbers(column: LabelCells) -> list[float]:
    values, cells = [], list(map(normalize_minus, column.cells))
    thousands = all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell) for cell in cells if "," in cell)
    ambiguous = thousands or any("." in cell for cell in cells)
    for row, cell in enumerate(cells):
        if not NUMBER.fullmatch(cell):
            raise column.error(row, "which is not a number", "Write it as in 1234.5, or empty the cell.")
        if "," in cell and ambiguous:
            raise column.error(row, "whose comma may mark decimals or thousands", "Write it as in 1234.5.")
        values.append(float(cell.replace(",", ".")))
        if abs(values[-1]) > LARGEST_VALUE:
            raise column.error(row, f"which is beyond {LARGEST_VALUE:g}", "Use a larger unit.")
    return values


def _parse_label_sets(column: LabelCells) -> list[tuple[str, ...]]:
    """Parse each cell into several classes, from a list, separated names or a multi-hot vector."""
    whole, separator = set(map(fold, column.classes)), column.separator or column.likeliest_separator()

    @cache
    def names(cell: str | tuple[str, ...]) -> tuple[str, ...]:
        if isinstance(cell, str):
            items = [cell] if fold(cell) in whole else parse_list(cell)
            return names(tuple(cell.split(separator) if items is None else items))
        return tuple(class_name(part.strip()) for part in cell if part.strip())

    rows = [names(cell.items if isinstance(cell, ListCell) else cell) for cell in column.cells]
    distinct, width = set(rows), len(column.id_names or column.classes or max(rows, key=len))
    if width > 1 and all(len(row) in (0, width) and all(each.lower() in BOOLEANS for each in row) for row in distinct):
        return [tuple(str(index) for index, on in enumerate(row) if BOOLEANS[on.lower()]) for row in rows]
    return [tuple(sorted(set(row))) for row in rows]


def _normalize_tag(tag: str) -> str:
    return re.sub(r"^(?![BIES][-_])(.+)[-_]([BIES])$", r"\2-\1", class_name(tag.strip()))  # PER-B is B-PER


def _parse_tags(column: LabelCells) -> list[tuple[str, ...]]:
    normalize = cache(_normalize_tag)  # and each distinct tag is stored once
    rows = [
        tuple(map(normalize, cell.split() if (items := parse_list(cell)) is None else items)) for cell in column.cells
    ]
    distinct = set(chain.from_iterable(rows))
    bare = {tag for tag in distinct if not re.fullmatch(r"(?i)[OBIESLUM]|[BIESLUM][-_].*", tag)}
    # Where entities have prefixes, a tag without one is a typo, such as a zero for an O.
    wrong = bare if any(tag.upper().startswith(("B-", "B_", "I-", "I_")) for tag in distinct) else bare & {""}
    for row, tags in enumerate(rows if wrong else ()):
        if invalid := wrong.intersection(tags):
            raise column.error(row, "which is no tag", "Write it as in O, B-PER or I-PER.", quote_names([min(invalid)]))
    return rows


PARSERS: dict[LabelKind, Callable[[LabelCells], list[Any]]] = {
    LabelKind.CLASS: _parse_classes,
    LabelKind.NUMBER: _parse_numbers,
    LabelKind.CLASSES: _parse_label_sets,
    LabelKind.TAGS: _parse_tags,
}


def parse_labels(column: LabelCells, kind: LabelKind) -> list[Any]:
    """Parse each cell, and give ids their names. A row whose id says that it was never labelled gets None."""
    labels = PARSERS[kind](column)
    if not column.id_names:
        return labels
    names = list(map(_normalize_tag, column.id_names)) if kind is LabelKind.TAGS else column.id_names

    def name(row: int, label: str) -> str | None:
        if not INTEGER.fullmatch(label):
            return label
        if 0 <= int(label) < len(names):
            return names[int(label)]
        if int(label) in UNLABELLED:
            return None
        remedy = (
            "Give --classes a line for each id from 0. If the ids count from 1, start it with a line such as unused."
        )
        raise column.error(row, f"but only the ids 0 to {len(names) - 1} have names", remedy, f"the id {label}")

    def name_all(row: int, label: Any) -> Any:
        if isinstance(label, float):
            return None if label in UNLABELLED else label
        if isinstance(label, str):
            return name(row, label)
        named = tuple(name(row, each) for each in label)
        if kind is LabelKind.TAGS:
            return None if None in named else named
        return tuple(sorted(set(filter(None, named)))) if any(named) or not named else None

    return [name_all(row, label) for row, label in enumerate(labels)]
