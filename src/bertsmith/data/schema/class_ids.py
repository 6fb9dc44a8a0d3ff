"""Name labels that are ids, from --classes, a Parquet file's metadata or a layout."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from bertsmith.choices import Location
from bertsmith.data.formats.files import numbered_lines, open_bytes, open_text
from bertsmith.data.formats.header import fold, quote_names
from bertsmith.data.formats.table import Table
from bertsmith.data.schema.labels import are_unnamed
from bertsmith.data.schema.layouts import LAYOUTS
from bertsmith.data.schema.opening import Schema
from bertsmith.data.schema.spellings import trim, whole_numbers
from bertsmith.errors import InputError
from bertsmith.options import DataOptions
from bertsmith.registry import LabelKind, label_kind


def find_id_names(table: Table, label: int, options: DataOptions, schema: Schema) -> list[str]:
    """Find the name of each id in the label column, from 0. The list is empty if nothing names them."""
    stored = _clean_names(table.classes.get(table.names[label], ()))
    if options.classes:
        if label_kind(schema.task) is LabelKind.NUMBER:
            raise InputError(f"--classes names classes, and {schema.task} has none. Leave it out.")
        given = read_classes(options.classes, options.encoding)
        if sorted(short := [_split_line(line)[0] for line in given]) == sorted(schema.classes):
            given = short  # the model was made from these lines, and knows the names without their descriptions
        given_folded, stored_folded = list(map(fold, given)), list(map(fold, stored))
        if given_folded != stored_folded and sorted(given_folded) == sorted(stored_folded):
            raise InputError(
                f"{table.source} orders its classes as {quote_names(stored)}, and --classes {options.classes} as "
                f"{quote_names(given)}. Correct the order, or leave out --classes."
            )
        return given
    if stored:
        # A model that has no names for its classes can only be compared by id.
        by_id = are_unnamed(schema.classes) and not set(schema.classes) <= set(stored)
        return list(map(str, range(len(stored)))) if by_id else stored
    published = LAYOUTS[options.layout].classes if options.layout else ()
    return list(published) if set(published) == set(map(fold, schema.classes)) else []


def read_classes(path: Location, encoding: str) -> list[str]:
    """Read a class a line. Blank lines may surround the list, but one inside it would shift the ids."""
    with open_bytes(path) as binary, open_text(binary, encoding) as text:
        lines = {number: line for number, line in numbered_lines(text, str(path)) if line.strip()}
    names = _clean_names(lines.values())
    if problem := _find_problem(list(lines), names):
        raise InputError(f"--classes {path} {problem}. Write a class a line, in the order of their ids from 0.")
    return names


def read_descriptions(path: Location, encoding: str) -> dict[str, str]:
    """Read each class's name, with the description that may follow a tab, or a colon and a space."""
    lines = read_classes(path, encoding)
    described = dict(map(_split_line, lines))
    # In "card: lost" and "card: stolen", the colon is a part of the names.
    return described if len(described) == len(lines) else dict.fromkeys(lines, "")


def _split_line(line: str) -> tuple[str, str]:
    name, *description = re.split(r"\t|:(?:\s|$)", line, maxsplit=1)
    return (trim(name), "".join(description).strip()) if name else (line, "")


def _clean_names(given: Iterable[str]) -> list[str]:
    names = list(map(trim, given))
    wholes = whole_numbers(set(names))
    return [wholes.get(name, name) for name in names]


def _find_problem(numbers: Sequence[int], names: Sequence[str]) -> str | None:
    if len(names) < 2:
        return f"has only {quote_names(names)}" if names else "is empty"
    if names[0] in ("[", "{"):
        return "is JSON"
    for expected, number in enumerate(numbers, numbers[0]):
        if number != expected:
            return f"has no class on line {expected}"
    name, count = Counter(names).most_common(1)[0]
    return f"has {quote_names([name])} more than once" if count > 1 else None
