"""Texts that occur more than once: within a file, under different labels, or in training and evaluation alike."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from bertsmith.data.examples import Examples, Text
from bertsmith.data.places import counted

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Repeats:
    duplicates: int
    conflicts: int
    overlap: dict[str, int]


def report_repeats(data: Examples, others: Mapping[str, Examples]) -> Repeats:
    first: dict[Text, int] = {}
    again = [row for row, text in enumerate(data.texts) if first.setdefault(text, row) != row]
    if again:
        where = data.places.of(*again)
        log.warning(f"{data.source}: duplicates of an earlier text in {counted(len(again), 'row')} ({where}).")

    labels, earlier = data.labels, ((first[data.texts[row]], row) for row in again)
    conflicts = {one: other for one, other in earlier if labels and labels[one] != labels[other]}
    if conflicts:
        log.warning(
            f"{data.source}: the same text has different labels in {counted(len(conflicts), 'case')} "
            f"(as in {data.places.of(*min(conflicts.items()))}). A model cannot get both right."
        )

    overlap = {}
    for name, other_file in others.items():
        seen = [row for row, text in enumerate(other_file.texts) if text in first]
        overlap[name] = len(seen)
        if seen:
            log.warning(
                f"{name}: {len(seen):,} of {counted(len(other_file.texts), 'row')} overlap with {data.source} "
                f"({other_file.places.of(*seen)}). Scores on them will be too high."
            )
    return Repeats(len(again), len(conflicts), overlap)
