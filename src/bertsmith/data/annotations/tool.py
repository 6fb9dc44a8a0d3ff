"""The interface of an annotation tool's reader: records in, and one record for each text out."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bertsmith.data.formats.json.records import Record

Fields = dict[str, Any]  # a row by folded column name: strings, lists and objects, with "" for an empty cell


@dataclass
class Export:
    """A record for each text, in which classes are a list of names, and the rows that gave no record."""

    records: list[Record] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)  # the keys that are known to hold annotations
    multilabel: bool = False  # even if no text has two classes
    unlabelled: dict[str, list[int]] = field(default_factory=dict)  # by reason, the numbers of the rows
    disputed: list[int] = field(default_factory=list)

    def leave_out(self, number: int, reason: str) -> None:
        self.unlabelled.setdefault(reason, []).append(number)

    def add_majority(self, number: int, versions: Sequence[Fields]) -> None:
        """Add the commonest of a text's annotated versions, or on a tie the last."""
        by_answer = [(_canonical(version) if len(versions) > 1 else "", version) for version in reversed(versions)]
        votes = Counter(answer for answer, _ in by_answer)
        if len(votes) > 1:
            self.disputed.append(number)
        self.records.append((number, max(by_answer, key=lambda each: votes[each[0]])[1]))


class Tool(NamedTuple):
    recognizes: Callable[[Sequence[Fields]], bool]  # from a table's first rows
    read: Callable[[Iterable[Record]], Export]


def objects(value: Any) -> list[Fields]:
    """Return the objects in a list, and none for any other value."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def has_plain_label(sample: Sequence[Fields], besides: Collection[str] = ()) -> bool:
    """Tell whether a column that is called `label` or `labels` holds plain text, as in an ordinary table."""
    keys = {"label", "labels"}.difference(besides)
    return any(isinstance(row.get(key), str) and row[key] for row in sample for key in keys)


def yes_or_no(label: str, applies: bool) -> list[str]:
    """Name the class of a text in a file that asks about a single label."""
    return [label if applies else f"not {label}"]


def _canonical(version: Fields) -> str:
    """Serialize a version so that the order in which classes or spans were marked makes no difference."""
    filled = ((key, value) for key, value in version.items() if value)
    return json.dumps(sorted((key, sorted(map(str, v)) if isinstance(v, list) else [str(v)]) for key, v in filled))
