"""From the labels in a file to a model's classes."""

import logging
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from bertsmith.data.examples import Examples
from bertsmith.data.header import NUMBER, fold, shown
from bertsmith.errors import InputError

log = logging.getLogger(__name__)

INTEGER = re.compile(r"[-+]?\d{1,18}")


def class_names(examples: Examples) -> list[str]:
    """The classes of a training file, in an order that does not depend on the order of its rows."""
    names, rows = _distinct(examples), len(_labels(examples))
    where = f"{examples.source}, column {examples.columns.label!r}"
    if len(names) < 2:
        raise InputError(f"{where} has only one class, {shown(names)}. Add examples of another, or check --label.")
    # A few decimals that repeat, such as half stars or section numbers, are fair classes.
    if all(map(NUMBER.fullmatch, names)) and not _integers(names) and len(names) > min(10, rows / 2):
        raise InputError(
            f"{where} holds scores ({shown(names, 5)}), and regression is not supported yet. "
            "Group them into classes, or choose another column with --label."
        )
    if rows >= 10 and len(names) > 0.8 * rows:
        raise InputError(
            f"{where} has {len(names):,} different values in {rows:,} rows ({shown(names, 3)}): ids or free text, "
            "not classes. Choose another column with --label, or add examples of each class."
        )
    spellings = Counter(map(fold, names))
    if alike := sorted((name for name in names if spellings[fold(name)] > 1), key=fold):
        log.warning(f"{where}: labels that differ only in case or spacing are separate classes: {shown(alike)}.")
    # Also how a row of totals, a second header row or a mistyped label shows.
    if lone := [name for name, count in Counter(_labels(examples)).items() if count == 1]:
        log.warning(f"{where}: only one example of {shown(lone, 5)}. Add more, or check those rows.")
    return names


def label_ids(examples: Examples, names: Sequence[str]) -> np.ndarray:
    """Each label's index in a model's `names`, or -1 where the model lacks it."""
    source, found = examples.source, _distinct(examples)
    ids = _by_name(found, names) or _by_index(found, names)
    if not ids:
        numbers = f", or number them from 0 to {len(names) - 1}" if _integers(found) and _words(names) else ""
        raise InputError(
            f"The labels in {source} ({shown(found)}) do not match the model's ({shown(names)}). "
            f"Use the model's names{numbers}, or choose another column with --label."
        )
    if not _by_name(found, names):
        # Without a 0, the file may just as well count from 1.
        level = logging.INFO if 0 in ids.values() else logging.WARNING
        meanings = shown(f"{label} = {names[index]}" for label, index in ids.items())
        log.log(level, f"{source}: labels are taken as positions from 0 among the model's classes: {meanings}.")
    result = np.array([ids.get(label, -1) for label in _labels(examples)], dtype=np.int64)
    if unknown := [label for label in found if label not in ids]:
        log.warning(
            f"{source}: the model has no class {shown(unknown)}. "
            f"Rows with such a label ({(result < 0).sum():,} of {len(result):,}) count as wrong."
        )
    return result


def matches(examples: Examples, names: Sequence[str]) -> bool:
    """Whether any of the labels is one of these classes."""
    found = _distinct(examples)
    return bool(_by_name(found, names) or _by_index(found, names))


def fits(examples: Examples, names: Sequence[str]) -> bool:
    """Whether a trained head with these classes can go on training on the examples."""
    found = _distinct(examples)
    return len(_by_name(found, names)) == len(found) or len(set(_by_index(found, names).values())) == len(names)


def _by_name(found: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    exact = {name: index for index, name in enumerate(names)}
    spellings = Counter(map(fold, names))
    loose = {fold(name): index for name, index in exact.items() if spellings[fold(name)] == 1}
    ids = {label: exact.get(label, loose.get(fold(label))) for label in found}
    return {label: index for label, index in ids.items() if index is not None}


def _by_index(found: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """All or nothing: one number out of range shows that the file counts in some other way."""
    if _words(names) and _integers(found) and all(0 <= int(label) < len(names) for label in found):
        return {label: int(label) for label in found}
    return {}


def _distinct(examples: Examples) -> list[str]:
    names = sorted(set(_labels(examples)))
    return sorted(names, key=int) if _integers(names) else names


def _labels(examples: Examples) -> list[str]:
    if examples.labels is None:
        raise InputError(f"{examples.source} has no label column. Add one, or name it with --label.")
    return examples.labels


def _integers(names: Sequence[str]) -> bool:
    return all(map(INTEGER.fullmatch, names))


def _words(names: Sequence[str]) -> bool:
    return not any(map(INTEGER.fullmatch, names))
