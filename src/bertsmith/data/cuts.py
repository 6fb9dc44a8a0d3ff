"""--split-text: a single text as a pair, cut between two of its words."""

import random
import re
from collections.abc import Iterator

from bertsmith.data.examples import Examples, Text
from bertsmith.errors import InputError

GAP = re.compile(r"\s+")


def check_single(data: Examples) -> None:
    if data.task == "tagging" or len(data.columns.text) == 2:
        raise InputError(f"--split-text cuts single texts, and {data.source} has pairs or tagged words. Leave it out.")


def cuts(text: Text, count: int = 1, seed: int | None = None) -> Iterator[Text]:
    """The text itself is part of the seed, so its cuts do not depend on its place in a file or a batch."""
    gaps, draw = list(GAP.finditer(text[0])), random.Random(ascii((seed, text[0])))
    for _ in range(count):
        gap = draw.choice(gaps) if gaps else None
        yield (text[0][: gap.start()], text[0][gap.end() :]) if gap else text
