"""Chooses the spans of a corpus that make up each row: windows, sentence pairs, or consecutive passages."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bertsmith.errors import InputError
from bertsmith.kernels.compiled import cached
from bertsmith.pretraining.corpus.parts import CorpusSplit
from bertsmith.pretraining.vocab.vocabulary import Vocabulary


class Spans(NamedTuple):
    """Ranges of tokens in the store. For a step's rows, both arrays are [rows, segments]."""

    starts: np.ndarray
    lengths: np.ndarray


class Boundaries(NamedTuple):
    """A sentence boundary for each row, and the range of sentences around it that the row may use."""

    document: np.ndarray  # among the part's
    lower: np.ndarray
    at: np.ndarray
    upper: np.ndarray


# Each class's two segments. x ends at a boundary and y starts there; gap starts later, and other in another document.
PAIRS: dict[str, tuple[tuple[str, str], ...]] = {
    "nsp": (("x", "y"), ("x", "other")),
    "psp": (("x", "y"), ("y", "x"), ("x", "other")),
    "sd": (("x", "y"), ("x", "gap"), ("x", "other")),
    "so": (("x", "y"), ("y", "x")),
}


@dataclass(frozen=True)
class ExampleFormat:
    """How a step's rows are built from sentences."""

    pair: str | None = None  # the objective that gives each row two segments
    partners: bool = False  # rows 2n and 2n + 1 are consecutive passages

    def uses(self, segment: str) -> bool:
        return self.pair is not None and any(segment in each for each in PAIRS[self.pair])

    @property
    def around(self) -> tuple[int, int]:
        """The numbers of sentences needed before and after a boundary."""
        if self.partners:
            return (2, 2) if self.pair else (1, 1)
        return (1, 1 + self.uses("gap")) if self.pair else (0, 1)


class Passages:
    """Cuts one split of a corpus into spans that fit a row of `length` tokens."""

    def __init__(self, part: CorpusSplit, vocabulary: Vocabulary, length: int) -> None:
        self.part, self._offsets = part, part.store.sentences
        self._room, self._pair_room = vocabulary.room(length, pair=False), vocabulary.room(length, pair=True)
        self._boundaries_before: dict[tuple[int, int], np.ndarray] = {}

    @cached_property
    def windows(self) -> Spans:
        """Runs of whole sentences that cover the part once. Only a sentence that fits no row is cut."""
        arguments = self._offsets, self.part.begins, self.part.ends, self._room
        starts = np.empty(_windows(*arguments, np.empty(0, np.int64), np.empty(0, np.int32)), np.int64)
        _windows(*arguments, starts, lengths := np.empty(len(starts), np.int32))
        return Spans(starts, lengths)

    def check(self, form: ExampleFormat, objective: str) -> None:
        """Refuse an objective for which the rows are too short, or the documents too few."""
        if (self._pair_room if form.pair else self._room) < 1 + bool(form.pair):
            raise InputError(f"--max-length leaves {objective} no room beside the special tokens. Raise it.")
        needed, sentences = 1 + form.uses("other"), sum(form.around)
        if (actual := np.count_nonzero(self.part.ends - self.part.begins >= sentences)) < needed:
            raise InputError(
                f"{objective} needs {'two documents' if needed > 1 else 'a document'} of {sentences} or more "
                f"sentences, and {self.part.name} has {actual or 'none'}. Add text, see that --documents and "
                f"--sentences fit it, or leave {objective} out."
            )

    def usable_share(self, form: ExampleFormat) -> float:
        """Return the share of the tokens that are in documents with enough sentences."""
        part = self.part
        return part.only(part.name, part.ends - part.begins >= sum(form.around)).tokens / part.tokens

    def take_windows(self, windows: np.ndarray) -> Spans:
        return Spans(*(each[windows, None].astype(np.int64) for each in self.windows))

    def sample(self, form: ExampleFormat, rows: int, rng: np.random.Generator) -> tuple[Spans, np.ndarray | None]:
        """Draw rows around random sentence boundaries, with their classes if they are pairs."""
        if not form.partners:
            return self._draw_pairs(form, self._draw_boundaries(form, rows, rng), rng)
        document, lower, at, upper = (each.repeat(2) for each in self._draw_boundaries(form, rows // 2, rng))
        earlier, offsets = np.arange(rows) % 2 == 0, self._offsets
        lower, upper = np.where(earlier, lower, at), np.where(earlier, at, upper)
        if form.pair:
            middle = self._boundary_near(at, np.where(earlier, -1, 1) * (self._pair_room // 2))
            return self._draw_pairs(form, Boundaries(document, lower, middle.clip(lower + 1, upper - 1), upper), rng)
        first = np.searchsorted(offsets, offsets[at] - self._room).clip(lower, upper - 1)
        last = (np.searchsorted(offsets, offsets[at] + self._room, "right") - 1).clip(lower + 1, upper)
        lengths = np.abs(offsets[np.where(earlier, first, last)] - offsets[at]).clip(max=self._room)
        return Spans((offsets[at] - lengths * earlier)[:, None], lengths[:, None]), None

    def _draw_pairs(
        self, form: ExampleFormat, boundaries: Boundaries, rng: np.random.Generator
    ) -> tuple[Spans, np.ndarray]:
        """Draw pairs of segments. Their lengths are chosen before the class and fit every class, so they leak nothing.

        Segments meet where sentences do. Their outer ends are always cut, or a whole one would tell the class.
        """
        assert form.pair
        room, (document, lower, at, upper) = self._pair_room, boundaries
        least = room // 2 if ("y", "x") in PAIRS[form.pair] else max(1, room // 4)  # a run may stand in either place
        first = rng.integers(least, room - least, len(at), endpoint=True)

        def onward(sentence: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return sentence, self._boundary_near(sentence, room - first).clip(sentence + 1, end)

        makers: dict[str, Callable[[], tuple[np.ndarray, np.ndarray]]] = {
            "x": lambda: (self._boundary_near(at, -first).clip(lower, at - 1), at),
            "y": lambda: onward(at, upper),
            "gap": lambda: onward(rng.integers(at + 1, upper), upper),
            "other": lambda: onward(*self._draw_boundaries(form, len(at), rng, excluded=document)[2:]),
        }
        runs = {name: self._offsets[np.stack(make())] for name, make in makers.items() if form.uses(name)}
        bounds = np.array([[runs[name] for name in each] for each in PAIRS[form.pair]])  # [class, segment, 2, rows]
        shortest = (bounds[:, :, 1] - bounds[:, :, 0]).min(0)
        lengths = np.clip(shortest - 1, 1, [first, room - first]).T  # [rows, segment]
        classes = rng.integers(len(bounds), size=len(at))
        chosen = bounds[classes, :, :, np.arange(len(at))]  # [rows, segment, 2]
        return Spans(np.stack([chosen[:, 0, 1] - lengths[:, 0], chosen[:, 1, 0]], 1), lengths), classes

    def _boundary_near(self, sentences: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Find the sentence that starts nearest to `tokens` after the start of each of `sentences`."""
        offsets, target = self._offsets, self._offsets[sentences] + tokens
        after = np.searchsorted(offsets, target).clip(1, len(offsets) - 1)
        return after - (target - offsets[after - 1] < offsets[after] - target)

    def _draw_boundaries(
        self, form: ExampleFormat, count: int, rng: np.random.Generator, excluded: np.ndarray | None = None
    ) -> Boundaries:
        """Draw uniformly among the boundaries with enough sentences around them, outside the documents `excluded`."""
        part, (before, after) = self.part, form.around
        if form.around not in self._boundaries_before:
            each = (part.ends - part.begins - before - after + 1).clip(0)
            self._boundaries_before[form.around] = np.append(0, each.cumsum())
        earlier = self._boundaries_before[form.around]  # [documents + 1]
        if excluded is None:
            number = rng.integers(earlier[-1], size=count)
        else:
            own = earlier[excluded + 1] - earlier[excluded]
            number = rng.integers(earlier[-1] - own)
            number += own * (number >= earlier[excluded])
        document = np.searchsorted(earlier, number, "right") - 1
        lower = part.begins[document]
        return Boundaries(document, lower, lower + before + number - earlier[document], part.ends[document])


@cached
def _windows(
    offsets: np.ndarray, begins: np.ndarray, ends: np.ndarray, room: int, starts: np.ndarray, lengths: np.ndarray
) -> int:
    """Count the windows, and write them into `starts` and `lengths` unless those are empty."""
    count = 0
    for document in range(len(begins)):
        sentence, start = begins[document], offsets[begins[document]]
        while sentence < ends[document]:
            end = start
            while sentence < ends[document] and offsets[sentence + 1] - start <= room:
                sentence += 1
                end = offsets[sentence]
            if end == start:
                end += room
            if len(starts):
                starts[count], lengths[count] = start, end - start
            count, start = count + 1, end
    return count
