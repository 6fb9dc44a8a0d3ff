"""Match the class names in a file to a model's classes."""

import logging
import re
from collections import Counter
from collections.abc import Sequence

from bertsmith.data.formats.header import quote_names
from bertsmith.data.schema.spellings import label_key, without_zeros
from bertsmith.errors import InputError

log = logging.getLogger(__name__)

INTEGER = re.compile(r"[-+]?\d{1,18}")
MAX_CLASSES = 50_000


def class_names(labels: Sequence[str], where: str, *, least: int = 2, order: Sequence[str] = ()) -> list[str]:
    """Return a training file's classes, sorted or as in `order`. Refuse labels that cannot be trained on."""
    ranks = {name: rank for rank, name in enumerate(order)}
    names = sorted(distinct(labels), key=lambda name: ranks.get(name, len(ranks)))
    if len(names) < least:
        problem = f"only one class, {quote_names(names)}" if names else "no classes"
        raise InputError(f"{where} has {problem}. Add examples of another, or check --label.")
    if len(labels) >= 10 and len(names) > 0.8 * len(labels):
        numbers = ", add --task regression" if are_integers(names) else ""
        raise InputError(
            f"{where} has {len(names):,} different values in {len(labels):,} rows ({quote_names(names, 3)}): ids or "
            f"free text, not classes. Choose another column with --label{numbers}, or add examples of each class."
        )
    if len(names) > MAX_CLASSES:
        raise InputError(f"{where} has {len(names):,} classes, and the limit is {MAX_CLASSES:,}. Group them.")
    spellings = Counter(map(label_key, names))
    if alike := sorted((name for name in names if spellings[label_key(name)] > 1), key=label_key):
        log.warning(f"{where}: labels that differ only in case or spacing are separate classes: {quote_names(alike)}.")
    # A row of totals, a second header row or a mistyped label also shows as a class with one example.
    if singletons := [name for name, count in Counter(labels).items() if count == 1]:
        log.warning(f"{where}: only one example of {quote_names(singletons, 5)}. Add more, or check those rows.")
    return names


def label_ids(labels: Sequence[str], names: Sequence[str], source: str) -> dict[str, int]:
    """Map each label to its index in a model's `names`. Labels that the model lacks get the indices after them."""
    classes = distinct(labels)
    ids = _match_by_name(classes, names) or _match_by_index(classes, names)
    if (classes and not ids) or _are_shifted(classes, names):
        remedy = "Use the model's names, or choose another column with --label."
        if are_integers(classes) and not are_unnamed(names):
            # Models of one task order their classes differently, so a position proves nothing.
            remedy = "Give --classes FILE, with the model's name for each id on a line, in the order of the ids from 0."
        raise InputError(
            f"The labels in {source} ({quote_names(classes)}) do not match the model's ({quote_names(names)}). {remedy}"
        )
    if unknown := [label for label in classes if label not in ids]:
        log.warning(
            f"{source}: the model has no class {quote_names(unknown)}. "
            f"Such labels ({sum(label not in ids for label in labels):,} of {len(labels):,}) count as missed."
        )
    return ids | {label: index for index, label in enumerate(unknown, len(names))}


def matches(labels: Sequence[str], names: Sequence[str]) -> bool:
    """Tell whether any of the labels is one of these classes."""
    classes = distinct(labels)
    return bool(_match_by_name(classes, names) or _match_by_index(classes, names))


def fits(labels: Sequence[str], names: Sequence[str]) -> bool:
    """Tell whether a trained head with these classes can go on training on the labels."""
    classes = distinct(labels)
    return len(_match_by_name(classes, names)) == len(classes) or len(
        set(_match_by_index(classes, names).values())
    ) == len(names)


def _match_by_name(classes: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """Match labels to names: exactly, or else in another spelling where that is unambiguous."""
    exact = {name: index for index, name in enumerate(names)}
    ids = {label: exact.get(label) for label in classes}
    for key in (label_key, without_zeros):
        spellings = Counter(map(key, names))
        loose = {key(name): index for name, index in exact.items() if spellings[key(name)] == 1}
        for label in [label for label, index in ids.items() if index is None]:
            index = loose.get(key(label))
            # 1 is 1.0, but 250.0 and 250.00 are two codes.
            if index is not None and (key is label_key or key(label) in (label, names[index])):
                ids[label] = index
    return {label: index for label, index in ids.items() if index is not None}


def _match_by_index(classes: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """Match n to LABEL_n. All or nothing: one number out of range shows that the file counts in some other way."""
    if _are_placeholders(names) and are_integers(classes) and all(0 <= int(label) < len(names) for label in classes):
        return {label: int(label) for label in classes}
    return {}


def distinct(labels: Sequence[str]) -> list[str]:
    """Return the distinct labels in order, numerically if all are integers."""
    names = sorted(set(labels))
    return sorted(names, key=int) if are_integers(names) else names


def are_integers(names: Sequence[str]) -> bool:
    return all(map(INTEGER.fullmatch, names))


def are_unnamed(names: Sequence[str]) -> bool:
    """Tell whether a model knows its classes only by number."""
    return bool(names) and (are_integers(names) or _are_placeholders(names))


def _are_placeholders(names: Sequence[str]) -> bool:
    return all(name == f"LABEL_{index}" for index, name in enumerate(names))


def _are_shifted(classes: Sequence[str], names: Sequence[str]) -> bool:
    """Tell whether one side counts the same classes from 0 and the other from 1."""
    if len(names) < 2 or not are_integers([*classes, *names]):
        return False
    from_0, from_1 = ([first + index for index in range(len(names))] for first in (0, 1))
    return sorted([sorted(map(int, classes)), sorted(map(int, names))]) == [from_0, from_1]
