"""Cells that hold a list: as JSON and Parquet have them, or as a data frame writes one into text."""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress

from bertsmith.data.table import Listed

QUOTED = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
STRINGS = re.compile(rf"[\[({{]\s*+(?:(?:{QUOTED})[\s,]*+)*+[\])}}]")
BARE = re.compile(r"[\[{]([^\[\]{}]*)[\]}]|\(([\d\s]*,[\d\s,]*)\)")


def listed_strings(cell: str) -> Sequence[str] | None:
    """The items, if the cell is unmistakably a list: ['a', 'b'], or without commas as numpy writes it."""
    if isinstance(cell, Listed):
        return cell.items
    if STRINGS.fullmatch(cell.strip()):
        with suppress(SyntaxError, ValueError):  # an escape that Python would not have written
            return [ast.literal_eval(item) if "\\" in item else item[1:-1] for item in re.findall(QUOTED, cell)]
    return None


def listed_items(cell: str) -> Sequence[str] | None:
    """Also [0, 1], [0 1] and {a,b}, which in a text could be prose."""
    if (strings := listed_strings(cell)) is not None or not (bare := BARE.fullmatch(cell)):
        return strings
    inner = bare[1] or bare[2] or ""
    spaced = "," not in inner and re.fullmatch(r"(?:[\d\s.]|True|False)*", inner)
    return [item.strip() for item in (inner.split() if spaced else inner.split(",")) if item.strip()]
