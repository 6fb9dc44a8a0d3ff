"""Which of a corpus's tokens a row holds."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bertsmith.errors import InputError
from bertsmith.kernels.compiled import cached
from bertsmith.pretraining.corpus.parts import Part
from bertsmith.pretraining.vocab.vocabulary import Vocabulary


class Spans(NamedTuple):
    """Tokens of the store. As a step's rows, both are [rows, segments]."""

    starts: np.ndarray
    lengths: np.ndarray


class Junctions(NamedTuple):
    """A boundary between sentences for each row, and the sentences around it that the row may use."""

    document: np.ndarray  # among the part's
    lower: np.ndarray
    at: np.ndarray
    upper: np.ndarray


# By class, its two segments. x ends at a junction and y starts there; gap starts later, and other in another document.
PAIRS: dict[str, tuple[tuple[str, str], ...]] = {
    "nsp": (("x", "y"), ("x", "other")),
    "psp": (("x", "y"), ("y", "x"), ("x", "other")),
    "sd": (("x", "y"), ("x", "gap"), ("x", "other")),
    "so": (("x", "y"), ("y", "x")),
}


@dataclass(frozen=True)
class Layout:
    pair: str | None = None  # the objective that gives each row two segments
    partners: bool = False  # rows 2n and 2n + 1 are consecutive passages

    def uses(self, segment: str) -> bool:
        return self.pair is not None and any(segment in each for each in PAIRS[self.pair])

    @property
    def around(self) -> tuple[int, int]:
        """The sentences that it needs before and after a junction."""
        if self.partners:
            return (2, 2) if self.pair else (1, 1)
        return (1, 1 + self.uses("gap")) if self.pair else (0, 1)


class Passages:
    def __init__(self, part: Part, pieces: Vocabulary, length: int) -> None:
        self.part, self._offsets = part, part.store.sentences
        self._room, self._pair_room = pieces.room(length, pair=False), pieces.room(length, pair=True)
        self._junctions_before: dict[tuple[int, int], np.ndarray] = {}

    @cached_property
    def windows(self) -> Spans:
        """Runs of whole sentences that cover the part once. Only a sentence that fits no row is cut."""
        arguments = self._offsets, self.part.begins, self.part.ends, self._room
        starts = np.empty(_windows(*arguments, np.empty(0, np.int64), np.empty(0, np.int32)), np.int64)
        _windows(*arguments, starts, lengths := np.empty(len(starts), np.int32))
        return Spans(starts, lengths)

    def check(self, layout: Layout, objective: str) -> None:
        if (self._pair_room if layout.pair else self._room) < 1 + bool(layout.pair):
            raise InputError(f"--max-length leaves {objective} no room beside the special tokens. Raise it.")
        needed, sentences = 1 + layout.uses("other"), sum(layout.around)
        if (found := np.count_nonzero(self.part.ends - self.part.begins >= sentences)) < needed:
            raise InputError(
                f"{objective} needs {'two documents' if needed > 1 else 'a document'} of {sentences} or more "
                f"sentences, and {self.part.name} has {found or 'none'}. Add text, see that --documents and "
                f"--sentences fit it, or leave {objective} out."
            )

    def usable_share(self, layout: Layout) -> float:
        """Of the tokens, those in documents with enough sentences."""
        part = self.part
        return part.only(part.name, part.ends - part.begins >= sum(layout.around)).tokens / part.tokens

    def single(self, windows: np.ndarray) -> Spans:
        return Spans(*(each[windows, None].astype(np.int64) for each in self.windows))

    def drawn(self, layout: Layout, rows: int, rng: np.random.Generator) -> tuple[Spans, np.ndarray | None]:
        """Rows around random junctions, with their classes if they are pairs."""
        if not layout.partners:
            return self._pairs(layout, self._junctions(layout, rows, rng), rng)
        document, lower, at, upper = (each.repeat(2) for each in self._junctions(layout, rows // 2, rng))
        earlier, offsets = np.arange(rows) % 2 == 0, self._offsets
        lower, upper = np.where(earlier, lower, at), np.where(earlier, at, upper)
        if layout.pair:
            middle = self._boundary_near(at, np.where(earlier, -1, 1) * (self._pair_room // 2))
            return self._pairs(layout, Junctions(document, lower, middle.clip(lower + 1, upper - 1), upper), rng)
        first = np.searchsorted(offsets, offsets[at] - self._room).clip(lower, upper - 1)
        last = (np.searchsorted(offsets, offsets[at] + self._room, "right") - 1).clip(lower + 1, upper)
        lengths = np.abs(offsets[np.where(earlier, first, last)] - offsets[at]).clip(max=self._room)
        return Spans((offsets[at] - lengths * earlier)[:, None], lengths[:, None]), None

    def _pairs(self, layout: Layout, junctions: Junctions, rng: np.random.Generator) -> tuple[Spans, np.ndarray]:
        """Both lengths are settled before the class, and fit every class, so they say nothing of it.

        Segments meet where sentences do. Their outer ends are always cut, or a whole one would tell the class.
        """
        assert layout.pair
        room, (document, lower, at, upper) = self._pair_room, junctions
        least = room // 2 if ("y", "x") in PAIRS[layout.pair] else max(1, room // 4)  # a run may stand in either place
        first = rng.integers(least, room - least, len(at), endpoint=True)

        def onward(sentence: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return sentence, self._boundary_near(sentence, room - first).clip(sentence + 1, end)

        makers: dict[str, Callable[[], tuple[np.ndarray, np.ndarray]]] = {
            "x": lambda: (self._boundary_near(at, -first).clip(lower, at - 1), at),
            "y": lambda: onward(at, upper),
            "gap": lambda: onward(rng.integers(at + 1, upper), upper),
            "other": lambda: onward(*self._junctions(layout, len(at), rng, beside=document)[2:]),
        }
        runs = {name: self._offsets[np.stack(make())] for name, make in makers.items() if layout.uses(name)}
        bounds = np.array([[runs[name] for name in each] for each in PAIRS[layout.pair]])  # [class, segment, 2, rows]
        shortest = (bounds[:, :, 1] - bounds[:, :, 0]).min(0)
        lengths = np.clip(shortest - 1, 1, [first, room - first]).T  # [rows, segment]
        classes = rng.integers(len(bounds), size=len(at))
        chosen = bounds[classes, :, :, np.arange(len(at))]  # [rows, segment, 2]
        return Spans(np.stack([chosen[:, 0, 1] - lengths[:, 0], chosen[:, 1, 0]], 1), lengths), classes

    def _boundary_near(self, sentences: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """The start of a sentence that is nearest to so many tokens after theirs."""
        offsets, wanted = self._offsets, self._offsets[sentences] + tokens
        after = np.searchsorted(offsets, wanted).clip(1, len(offsets) - 1)
        return after - (wanted - offsets[after - 1] < offsets[after] - wanted)

    def _junctions(
        self, layout: Layout, count: int, rng: np.random.Generator, beside: np.ndarray | None = None
    ) -> Junctions:
        """Each that has room around it is as likely as any other; with `beside`, those outside these documents."""
        part, (before, after) = self.part, layout.around
        if layout.around not in self._junctions_before:
            each = (part.ends - part.begins - before - after + 1).clip(0)
            self._junctions_before[layout.around] = np.append(0, each.cumsum())
        earlier = self._junctions_before[layout.around]  # [documents + 1]
        if beside is None:
            number = rng.integers(earlier[-1], size=count)
        else:
            own = earlier[beside + 1] - earlier[beside]
            number = rng.integers(earlier[-1] - own)
            number += own * (number >= earlier[beside])
        document = np.searchsorted(earlier, number, "right") - 1
        lower = part.begins[document]
        return Junctions(document, lower, lower + before + number - earlier[document], part.ends[document])


@cached
def _windows(
    offsets: np.ndarray, begins: np.ndarray, ends: np.ndarray, room: int, starts: np.ndarray, lengths: np.ndarray
) -> int:
    """How many there are. They are written only if there is space for them."""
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
