"""Texts that occur more than once: within a file, under different labels, or in training and evaluation alike."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from bertsmith.data.examples import Examples, Text, counted, some_lines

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
        where = some_lines([data.lines[row] for row in again[:6]])
        log.warning(f"{data.source}: duplicates of an earlier text in {counted(len(again), 'row')} ({where}).")

    labels = data.labels
    conflicts = {
        first[data.texts[row]]: row for row in again if labels and labels[row] != labels[first[data.texts[row]]]
    }
    if conflicts:
        one, other = (data.lines[row] for row in next(iter(conflicts.items())))
        log.warning(
            f"{data.source}: {counted(len(conflicts), 'text')} with different labels in different rows "
            f"(as on lines {one} and {other}). A model cannot get both right."
        )

    overlap = {}
    for name, other_file in others.items():
        seen = [line for line, text in zip(other_file.lines, other_file.texts, strict=True) if text in first]
        overlap[name] = len(seen)
        if seen:
            log.warning(
                f"{name}: {len(seen):,} of {counted(len(other_file.texts), 'row')} overlap with {data.source} "
                f"({some_lines(seen)}). Scores on them will be too high."
            )
    return Repeats(len(again), len(conflicts), overlap)
