"""Turn texts with character spans into words with a tag each."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from bertsmith.data.annotations.offsets import Annotated, CharSpan
from bertsmith.data.schema.tags import Span, spans_to_tags
from bertsmith.data.segmentation import Segmentation, first_rows
from bertsmith.data.words import USUAL_FORMS, find_words, learn_forms, split_words

Offsets = list[tuple[int, int]]
Splitter = Callable[[str], Offsets]

MIN_CUT_SHARE = 0.01  # of the spans, that must end inside one form of word for all such words to be split


@dataclass
class Aligner:
    """Tags the words of each row, and lists the row of every span that it had to change."""

    split: Splitter
    widened: list[int] = field(default_factory=list)
    overlapping: list[int] = field(default_factory=list)
    blank: list[int] = field(default_factory=list)

    def tag(self, row: Annotated) -> tuple[list[str], list[str]]:
        """Return a row's words and their BIO tags. Of spans that share a word, the longest stays, or else the first."""
        words = self.split(row.text)
        covered = list(_cover(row.spans, words))
        self.blank += [row.number for _, (_, first, after), _ in covered if first >= after]
        taken = bytearray(len(words))
        kept: set[Span] = set()
        for _, entity, cuts in sorted(covered, key=lambda each: (each[0].start - each[0].end, each[0].start)):
            _, first, after = entity
            if first >= after or entity in kept:
                continue
            if taken.find(1, first, after) >= 0:
                self.overlapping.append(row.number)
                continue
            taken[first:after] = b"\1" * (after - first)
            kept.add(entity)
            self.widened += [row.number] * cuts
        return [row.text[start:end] for start, end in words], spans_to_tags(kept, len(words))


def choose_splitter(rows: Sequence[Annotated], segmentation: Segmentation | None, *, by_character: bool) -> Splitter:
    """Choose how to split the texts: at spaces if they are tokenized, or as a model does, or as suits the spans."""
    if not by_character and _are_tokenized(rows):
        return _split_at_spaces
    forms = segmentation.forms if segmentation else _choose_forms(rows)
    return partial(split_words, by_character=by_character, forms=forms)


def _cover(spans: Sequence[CharSpan], words: Offsets) -> Iterator[tuple[CharSpan, Span, bool]]:
    """Yield each span, the words that it touches, and whether it starts or ends inside one."""
    starts, ends = [start for start, _ in words], [end for _, end in words]
    for span in spans:
        first = bisect_right(ends, span.start)
        after = bisect_left(starts, span.end) if span.start < span.end else first
        cuts = first < after and (starts[first] < span.start or span.end < ends[after - 1])
        yield span, (span.label, first, after), cuts


def _count_cuts(rows: Sequence[Annotated], split: Splitter) -> int:
    return sum(cuts for row in rows if row.spans for _, _, cuts in _cover(row.spans, split(row.text)))


def _many_cuts(rows: Sequence[Annotated]) -> float:
    return max(1, MIN_CUT_SHARE * sum(len(row.spans) for row in rows))


def _split_at_spaces(text: str) -> Offsets:
    return [match.span() for match in re.finditer(r"\S+", text)]


def _are_tokenized(rows: Sequence[Annotated]) -> bool:
    """Tell whether the texts are words that a program joined by spaces: commas and stops stand alone, and spans fit."""
    alone, attached = (
        sum(len(re.findall(rf"{before}[,.](?!\S)", row.text)) for row in rows) for before in (" ", r"\w\w")
    )
    return alone > 4 * attached and _count_cuts(rows, _split_at_spaces) < _many_cuts(rows)


def _choose_forms(rows: Sequence[Annotated]) -> tuple[str, ...]:
    """Return the forms of word to keep whole: the usual ones, but not those that spans cut, as in Berlin-based."""

    def splitter(without: str = "") -> Splitter:
        return partial(split_words, by_character=False, forms=tuple(name for name in USUAL_FORMS if name != without))

    usual = splitter()
    cut = [row for row in rows if _count_cuts([row], usual)]
    most = _count_cuts(cut, usual) - _many_cuts(rows)
    forms = tuple(name for name in USUAL_FORMS if most < 0 or _count_cuts(cut, splitter(name)) > most)
    # The model will learn its forms from these words, and must then split raw text as it was trained.
    return learn_forms(first_rows(find_words(row.text, by_character=False, forms=forms) for row in rows))
