"""Parse the cells of a label column into classes, numbers, lists of classes or tags."""

import ast
import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain
from typing import Any

from bertsmith.data.formats.header import NUMBER, fold, quote_names
from bertsmith.data.formats.table import ListCell, SourceLines
from bertsmith.data.schema.labels import INTEGER
from bertsmith.data.schema.spellings import is_blank, label_key, trim, unify_spellings, without_zeros
from bertsmith.data.schema.tags import parse_tag
from bertsmith.errors import InputError
from bertsmith.registry import LabelKind

log = logging.getLogger(__name__)

QUOTED = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
QUOTED_LIST = re.compile(rf"[\[({{]\s*+(?:(?:{QUOTED})[\s,]*+)*+[\])}}]")
UNQUOTED_LIST = re.compile(r"[\[{]([^\[\]{}]*)[\]}]|\(([\d\s]*,[\d\s,]*)\)")
SEPARATORS = "|;,"  # in this order: a comma is the likeliest to be part of a name
LARGEST_VALUE = 1e15
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
# Numbers with a thousands separator that no list has: 1.200,50, 1,200.50, 1.200.000 and 1 200.
GROUPED = re.compile(
    r"[-+]?[1-9]\d{0,2}(?:(?:\.\d{3})+,\d+|(?:,\d{3})+\.\d+|(?:\.\d{3}){2,}|(?:[\s']\d{3})+(?:[.,]\d+)?)"
)
ANSWERS = {"yes", "no", "maybe", "agree", "disagree", "ja", "nein", "oui", "non", "sí", "sì", "sim", "não"}
QUALIFIER = re.compile(r"(?:part|most|ful|strong|slight|probab|definite)ly|somewhat|(?:but|with|without|not|if) .*")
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
    delimiter: str = ""  # of the file

    @property
    def where(self) -> str:
        return f"{self.source}, column {self.column!r}"

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(self.cells)

    def likeliest_separator(self) -> str:
        """Guess the separator. One that is far rarer than another is a typo, or part of a name."""
        whole = {*map(fold, self.classes), *_qualified(set(map(fold, self.counts)))}
        rows = {
            each: sum(n for cell, n in self.counts.items() if each in cell and fold(cell) not in whole)
            for each in SEPARATORS
        }
        return next(each for each in SEPARATORS if 10 * rows[each] >= max(rows.values()))

    def error(self, row: int, problem: str, remedy: str, content: str | None = None) -> InputError:
        """Make the error for one row's label."""
        content = content or ("a list" if isinstance(self.cells[row], ListCell) else quote_names([self.cells[row]]))
        return InputError(
            f"{self.source}, {self.source_lines.of(row)}: {self.column!r} holds {content}, {problem}. {remedy}"
        )


def _qualified(cells: set[str]) -> set[str]:
    """Return the cells with a comma if they are all like "Yes, partly": what follows it is no label of its own."""
    parts = {cell: [part.strip() for part in cell.split(", ")] for cell in cells if ", " in cell}
    firsts = {each[0] for each in parts.values()}
    labels = firsts | {part.strip() for cell in cells - parts.keys() for part in re.split("[|;,]", cell)}
    lasts = Counter(each[-1] for each in parts.values())
    labels |= {last for last, count in lasts.items() if count > 1 and not QUALIFIER.fullmatch(last)}
    qualifies = all(len(each) == 2 and each[1] not in labels for each in parts.values())
    return set(parts) if qualifies or firsts <= ANSWERS else set()


def normalize_minus(cell: str) -> str:
    return cell.replace("\N{MINUS SIGN}", "-")


def class_name(cell: str) -> str:
    """Normalize a single name. Spreadsheets write 1 as 1.0, and an accent has two spellings in Unicode."""
    return without_zeros(trim(cell))


def _parse_classes(column: LabelCells, known: set[str]) -> list[str]:
    for row, cell in enumerate(column.cells if ListCell in set(map(type, column.cells)) else ()):
        if isinstance(cell, ListCell) and len(cell.items) != 1:
            raise column.error(row, "not one class", "Give each row one, or use --task multilabel.")
    names = unify_spellings({str(cell): count for cell, count in column.counts.items()}, known, column.where)
    decimals = {name.replace(",", "."): name for name in names.values() if "," in name and NUMBER.fullmatch(name)}
    if twice := [decimals[name] for name in names.values() if name in decimals]:
        raise column.error(column.cells.index(twice[0]), "which other rows write with a point", "Use one of the two.")
    return list(map(names.__getitem__, column.cells))


def _parse_numbers(column: LabelCells, _: set[str]) -> list[float]:
    cells = {cell: normalize_minus(trim(cell)) for cell in column.counts}
    numbers = list(filter(NUMBER.fullmatch, cells.values()))
    commas, points = ([cell for cell in numbers if mark in cell] for mark in ",.")
    doubtful = set(commas if points or all(map(THOUSANDS.fullmatch, commas)) else ())
    # A point marks thousands where a comma marks decimals, as in most files with semicolons; or after 950, in 1.200.
    if all(map(THOUSANDS.fullmatch, points)) and (
        column.delimiter == ";" or any(len(n) == 3 and n.isdecimal() for n in numbers)
    ):
        doubtful.update(points)

    def parse(given: str) -> float:
        cell, remedy = cells[given], "Write it as in 1234.5."
        if GROUPED.fullmatch(cell):
            problem = "which has a thousands separator"
        elif not NUMBER.fullmatch(cell):
            problem, remedy = "which is not a number", "Write it as in 1234.5, or empty the cell."
        elif cell in doubtful:
            problem = f"whose {'comma' if ',' in cell else 'point'} may mark decimals or thousands"
            remedy = "Write thousands as in 1200, and decimals as in 1.2 or 1.2340."
        elif abs(value := float(cell.replace(",", "."))) > LARGEST_VALUE:
            problem, remedy = f"which is beyond {LARGEST_VALUE:g}", "Use a larger unit."
        else:
            return value
        raise column.error(column.cells.index(given), problem, remedy)

    values = {cell: parse(cell) for cell in cells}
    return list(map(values.__getitem__, column.cells))


def _parse_label_sets(column: LabelCells, known: set[str]) -> list[tuple[str, ...]]:
    """Parse each cell into several classes, from a list, separated names or a multi-hot vector."""
    whole, separator = set(map(label_key, column.classes)), column.separator or column.likeliest_separator()
    if not column.separator and not any(separator in cell for cell in column.counts):
        separator = ","
    cells = [cell.items if isinstance(cell, ListCell) else cell for cell in column.cells]
    counts = Counter(cells)

    def split(cell: str | tuple[str, ...]) -> list[str]:
        items = cell if isinstance(cell, tuple) else [cell] if label_key(cell) in whole else parse_list(cell)
        parts = (part.strip() for part in (str(cell).split(separator) if items is None else items))
        return [part for part in parts if part in known or not is_blank(part)]

    rows = {cell: split(cell) for cell in counts}
    if not column.separator:
        rows.update(
            _split_mixed(column, {cell: row for cell, row in rows.items() if isinstance(cell, str)}, whole).items()
        )
    width = len(column.id_names or column.classes or max(rows.values(), key=len))
    flags = {cell: [BOOLEANS.get(class_name(each).lower()) for each in row] for cell, row in rows.items()}
    if width > 1 and all(len(row) in (0, width) and None not in row for row in flags.values()):
        sets = {cell: tuple(str(index) for index, on in enumerate(row) if on) for cell, row in flags.items()}
    else:
        spellings: Counter[str] = Counter()
        for cell, row in rows.items():
            spellings.update(dict.fromkeys(row, counts[cell]))
        names = unify_spellings(spellings, known, column.where)
        sets = {cell: tuple(sorted({names[each] for each in row})) for cell, row in rows.items()}
    return list(map(sets.__getitem__, cells))


def _split_mixed(column: LabelCells, rows: dict[str, list[str]], whole: set[str]) -> dict[str, list[str]]:
    """Split the parts that hold a second separator between labels of the column, as in "a;b" beside "a|b"."""
    rows = {cell: row for cell, row in rows.items() if parse_list(cell) is None}
    pieces = {part: [*filter(None, map(str.strip, re.split("[|;,]", part)))] for row in rows.values() for part in row}
    labels = whole | {label_key(part) for part, each in pieces.items() if len(each) == 1}

    def is_mixed(part: str) -> bool:
        found = [label_key(each) in labels for each in pieces[part]]
        # A comma may well be part of a name, as in "Yes, partly".
        return pieces[part] != [part] and label_key(part) not in whole and (all(found) if "," in part else any(found))

    mixed = set(filter(is_mixed, pieces))
    if several := sorted(part for part in mixed if len(pieces[part]) > 1):
        log.warning(
            f"{column.where} mixes separators: {quote_names(several, 3)} is read as several labels. "
            "If it is one, give --separator."
        )
    return {
        cell: [each for part in row for each in (pieces[part] if part in mixed else [part])]
        for cell, row in rows.items()
    }


def _normalize_tag(tag: str) -> str:
    return re.sub(r"^(?![BIES][-_])(.+)[-_]([BIES])$", r"\2-\1", class_name(tag))  # PER-B is B-PER


def _parse_tags(column: LabelCells, known: set[str]) -> list[tuple[str, ...]]:
    normalize = cache(_normalize_tag)  # and each distinct tag is stored once
    rows = [
        tuple(map(normalize, cell.split() if (items := parse_list(cell)) is None else items)) for cell in column.cells
    ]
    counts = Counter(chain.from_iterable(rows))
    distinct = set(counts)
    bare = {tag for tag in distinct if not re.fullmatch(r"(?i)[OBIESLUM]|[BIESLUM][-_].*", tag)}
    # Where entities have prefixes, a tag without one is a typo, such as a zero for an O.
    wrong = bare if any(tag.upper().startswith(("B-", "B_", "I-", "I_")) for tag in distinct) else bare & {""}
    for row, tags in enumerate(rows if wrong else ()):
        if invalid := wrong.intersection(tags):
            raise column.error(row, "which is no tag", "Write it as in O, B-PER or I-PER.", quote_names([min(invalid)]))
    typed = {tag for tag in distinct - bare if len(tag) > 2}
    types: Counter[str] = Counter()
    for tag in typed:
        types[tag[2:]] += counts[tag]
    names = unify_spellings(types, {*known, *(parse_tag(tag)[1] for tag in known)}, column.where)
    respelled = {tag: tag[:2] + names[tag[2:]] for tag in typed if names[tag[2:]] != tag[2:]}
    return [tuple(respelled.get(tag, tag) for tag in tags) for tags in rows] if respelled else rows


PARSERS: dict[LabelKind, Callable[[LabelCells, set[str]], list[Any]]] = {
    LabelKind.CLASS: _parse_classes,
    LabelKind.NUMBER: _parse_numbers,
    LabelKind.CLASSES: _parse_label_sets,
    LabelKind.TAGS: _parse_tags,
}


def parse_labels(column: LabelCells, kind: LabelKind, known: Sequence[str] = ()) -> list[Any]:
    """Parse each cell, and give ids their names. A row whose id says that it was never labelled gets None.

    The spellings of a class are merged, but for those that the `known` classes or the ids' names tell apart.
    """
    labels = PARSERS[kind](column, {*known, *column.id_names})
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
