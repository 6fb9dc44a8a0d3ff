"""Accuracy against speed for DistilBERT on SST-2, from 2 to 16 times stock transformers, in a few minutes each."""

from pathlib import Path

from benchmarks.common import table
from benchmarks.recovery import HEADINGS, measure

SETTINGS = [(1.7, 2), (3.5, 4), (7, 4), (14, 4)]


def run(scratch: Path) -> str:
    return table(HEADINGS, [cells for _, _, cells in measure(scratch, SETTINGS)])
