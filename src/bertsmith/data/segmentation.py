"""Splits a tagger's input into sentences that look like the rows of its training file."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain

from pydantic import PositiveInt

from bertsmith.data.words import ABBREVIATION, USUAL_FORMS, learn_forms, split_ideographs, word_shape

STOPS = tuple(".!?\u3002\uff01\uff1f\u061f\u0964")  # and those of Chinese, Arabic and Devanagari
STOP_SET = frozenset(STOPS)
CLOSERS = ")]\u201d\u00bb\u300d\u300f\uff09"
SAMPLE_WORDS = 500_000
WINDOW_QUANTILE = 0.95  # later positions were trained too seldom
WINDOW_FLOOR = 32  # no training row of up to this many words is divided
MIN_BOUNDARIES = 5
BOUNDARY_SHARE = 0.6


@dataclass(frozen=True)
class Segmentation:
    """The rules by which a tagger's input is split, stored in its manifest."""

    window: PositiveInt  # the most words that are read together
    by_sentence: bool = True
    forms: tuple[str, ...] = USUAL_FORMS
    # The shapes of one or two words on each side of where training rows end without a stop, as headlines do.
    boundaries: tuple[str, ...] = ()
    # Raw Chinese or Japanese does not show where words end, so a tagger must learn a tag for each character.
    by_ideograph: bool = False

    @staticmethod
    def assumed(*, by_character: bool) -> "Segmentation":
        """Return the rules for a tagger whose training file is unknown. Most are trained on sentences."""
        return Segmentation(window=128 if by_character else 48)

    @staticmethod
    def learn(rows: Sequence[Sequence[str]]) -> "Segmentation":
        """Infer the rules from the words of the training rows."""
        by_ideograph = any(len(split_ideographs(word)) > 1 for word in set(chain.from_iterable(rows)))
        if by_ideograph:
            rows = [[word[start:end] for word in words for start, end in split_ideographs(word)] for words in rows]
        lengths = sorted(map(len, rows))
        usual = lengths[math.ceil(WINDOW_QUANTILE * (len(lengths) - 1))]
        window = max(usual, min(lengths[-1], WINDOW_FLOOR), WINDOW_FLOOR // 4)
        sample = first_rows(rows)
        forms = learn_forms(sample)
        by_sentence = sum(len(list(_after_stops(words, forms))) for words in sample) <= len(sample)
        boundaries = _learn_boundaries(sample, forms) if by_sentence else ()
        return Segmentation(window, by_sentence, forms, boundaries, by_ideograph)

    def parts(self, word: str) -> list[tuple[int, int]]:
        """Return the offsets of the parts of a word that each get a tag."""
        return split_ideographs(word) if self.by_ideograph else [(0, len(word))]

    def sentence_starts(self, words: Sequence[str]) -> set[int]:
        """Return the indices of the words that start a sentence, except the first."""
        if not self.by_sentence:
            return set()
        contexts = _contexts(words) if self.boundaries and len(words) > self.window else ()
        return {*_after_stops(words, self.forms), *(at for at, context in contexts if context in self._boundaries)}

    @cached_property
    def _boundaries(self) -> frozenset[str]:
        return frozenset(self.boundaries)


def first_rows(rows: Iterable[Sequence[str]]) -> list[Sequence[str]]:
    """Return as many rows of words as it takes to learn how they were split."""
    sample, words = [], 0
    for row in rows:
        sample.append(row)
        if (words := words + len(row)) >= SAMPLE_WORDS:
            break
    return sample


def _learn_boundaries(rows: Sequence[Sequence[str]], forms: Sequence[str]) -> tuple[str, ...]:
    """Find the contexts at which training rows usually end without a stop."""
    words, starts = list(chain.from_iterable(rows)), set(accumulate(map(len, rows)))
    unmarked = starts.difference(_after_stops(words, forms))
    anywhere = Counter(context for _, context in _contexts(words))
    between = Counter(context for at, context in _contexts(words) if at in unmarked)
    minimum = {context: max(MIN_BOUNDARIES, BOUNDARY_SHARE * anywhere[context]) for context in between}
    return tuple(sorted(context for context, count in between.items() if count >= minimum[context]))


def _contexts(words: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Yield each position between words with the shapes of one word on each side, and then of two."""
    shapes = list(map(word_shape, words))
    for side in 1, 2:
        yield from ((at, " ".join(shapes[at - side : at + side])) for at in range(side, len(words) - side + 1))


def _after_stops(words: Sequence[str], forms: Sequence[str]) -> Iterator[int]:
    """Yield the index of the first word after each stop and the quotation marks and brackets that close with it."""
    attached = "a," in forms
    if not attached and STOP_SET.isdisjoint(words[:-1]):  # most texts are one sentence
        return
    stopped = quoting = False
    for at, word in enumerate(words):
        closes = word in CLOSERS or word in STOP_SET or (word == '"' and quoting)
        if stopped and not closes:
            stopped = False
            if word not in (",", ";", ":"):
                quoting = False  # a quotation mark that is never closed must not turn all later ones around
                yield at
        quoting ^= word == '"'
        stopped = stopped or _is_stop(words, at, attached=attached)


def _is_stop(words: Sequence[str], at: int, *, attached: bool) -> bool:
    word = words[at]
    if word not in STOP_SET:
        return attached and word.rstrip(CLOSERS + '"').endswith(STOPS) and not ABBREVIATION.fullmatch(word)
    # Some files split the stop from an abbreviation, and those of single characters from any word or number.
    before = words[at - 1] if at and word == "." else ""
    return not (ABBREVIATION.fullmatch(f"{before}.") or (len(before) == 1 and before.isalnum()))
