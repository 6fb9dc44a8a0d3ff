"""--split-text: turn a single text into a pair by cutting it between two words."""

import random
import re
from collections.abc import Iterator

from bertsmith.data.examples import Examples, Text
from bertsmith.errors import InputError
from bertsmith.registry import TASKS, LabelKind

GAP = re.compile(r"\s+")


def check_single(data: Examples) -> None:
    """Refuse --split-text for anything but single texts."""
    if TASKS[data.task] is LabelKind.TAGS or len(data.columns.text) == 2:
        raise InputError(f"--split-text cuts single texts, and {data.source} has pairs or tagged words. Leave it out.")


def random_cuts(text: Text, count: int = 1, seed: int | None = None) -> Iterator[Text]:
    """Yield `count` random cuts. The text is part of the seed, so its place in a file or batch does not matter."""
    gaps, rng = list(GAP.finditer(text[0])), random.Random(ascii((seed, text[0])))
    for _ in range(count):
        gap = rng.choice(gaps) if gaps else None
        yield (text[0][: gap.start()], text[0][gap.end() :]) if gap else text
