"""--split-text: a single text as a pair, cut between two of its words."""

import random
import re
from collections.abc import Iterator

from bertsmith.data.examples import Text

GAP = re.compile(r"\s+")


def cuts(text: Text, count: int = 1, seed: int | None = None) -> Iterator[Text]:
    """The text itself is part of the seed, so its cuts do not depend on its place in a file or a batch."""
    gaps, draw = list(GAP.finditer(text[0])), random.Random(ascii((seed, text[0])))
    for _ in range(count):
        gap = draw.choice(gaps) if gaps else None
        yield (text[0][: gap.start()], text[0][gap.end() :]) if gap else text
