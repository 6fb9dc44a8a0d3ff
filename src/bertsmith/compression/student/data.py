"""What a student learns from: the real rows, and edited copies of them, with the teacher's logits for both.

On its own training rows a teacher is sure and right, so its logits say little more than the labels. Edited rows show
how it weighs words, also those that the text lacks.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, reduce

import numpy as np

from bertsmith.compression.setup import ModelInputs
from bertsmith.compression.student.vectors import NEIGHBOURS, TokenVectorSource
from bertsmith.data.batching import take_within
from bertsmith.data.tokens import Tokens, concat_aranges
from bertsmith.finetuning.excerpts import Excerpts
from bertsmith.inference.manifest import StudentSpec
from bertsmith.inference.predictor import Runnable, make_batch_map, run
from bertsmith.model.student import Student
from bertsmith.report.terminal import progress

log = logging.getLogger(__name__)

BLOCK_TOKENS = 10_000
SPLICED_SHARE = 0.5
SWAPPED_SHARE = 0.25
# A longer row is cut down to between these. For one pass of the teacher, several short rows teach more than a long one.
SHORTEST_EXCERPT, LONGEST_EXCERPT = 8, 40
EDITED_ROWS = 40  # in a step, and likewise:
REAL_ROWS, REAL_TOKENS = 56, 1000


def real_rows_per_step(real: Tokens) -> int:
    return int(np.clip(REAL_TOKENS / real.lengths.mean(), 2, REAL_ROWS))


class StudentData:
    def __init__(self, teacher: ModelInputs, labeller: Runnable, seed: int) -> None:
        """`labeller` runs the teacher."""
        self._teacher, self._labeller, self._seed = teacher, labeller, seed
        self.real = teacher.texts.tokens  # labelled rows first
        datasets = teacher.datasets
        # A tuned threshold lies in the teacher's logits, and the labels would pull it back out.
        unusable = datasets.training.targets is None or datasets.task.has_threshold
        self.labelled = None if unusable else datasets.training
        self.vectors = TokenVectorSource(teacher.model.weights["encoder.embeddings.words.weight"], self.real.ids)
        self._edits: list[Tokens] = []
        self._edit_logits: list[np.ndarray] = []
        self._real_logits: dict[int, np.ndarray] = {}

    def taught_rows(self, tokens: int) -> np.ndarray:
        """Choose the real rows that the teacher labels, within `tokens`. Those without a label go first."""
        order = np.random.default_rng(self._seed).permutation(len(self.real))
        order = order[np.argsort(order < (len(self.labelled.tokens) if self.labelled else 0), kind="stable")]
        return np.sort(take_within(order, self.real.lengths, tokens, min_rows=1))

    def real_logits(self, tokens: int) -> np.ndarray:
        """Return the teacher's logits on `taught_rows(tokens)`."""
        if tokens not in self._real_logits:
            rows = self.taught_rows(tokens)
            parts = np.array_split(rows, min(len(rows), math.ceil(self.real.lengths[rows].sum() / BLOCK_TOKENS)))
            self._real_logits[tokens] = np.concatenate(
                self._label("rows of the text", list(map(self.real.take, parts)))
            )
            if (datasets := self._teacher.datasets).out_of_scope:  # these follow the labelled rows
                places = rows - len(datasets.training.tokens)
                self._real_logits[tokens][(places >= 0) & (places < len(datasets.out_of_scope.texts))] = 0
        return self._real_logits[tokens]

    def edited(self, tokens: int) -> Tokens:
        """Return edited rows of about so many tokens. A longer list starts with any shorter one."""
        while len(self._edits) < _blocks(tokens):
            self._edits.append(self._new_block(np.random.default_rng([self._seed, len(self._edits)])))
        return reduce(Tokens.followed_by, self._edits[: _blocks(tokens)])

    def edited_logits(self, tokens: int) -> np.ndarray:
        self.edited(tokens)
        if missing := self._edits[len(self._edit_logits) : _blocks(tokens)]:
            self._edit_logits += self._label("edited rows", missing)
        return np.concatenate(self._edit_logits[: _blocks(tokens)])

    def rows_per_step(self, real: int, edited: int) -> tuple[int, int]:
        """Return how many rows of each kind a step has, given how many there are."""
        return real_rows_per_step(self.real), EDITED_ROWS

    def shape(self, spec: StudentSpec) -> StudentSpec:
        """Add to a student's shape what this kind of data needs."""
        return spec

    def initialize(self, student: Student) -> None:
        """Give a new student the starting weights that this kind of data has for it."""

    def _new_block(self, rng: np.random.Generator) -> Tokens:
        return edit_rows(self._sources, self._neighbours, BLOCK_TOKENS, rng)

    @cached_property
    def _sources(self) -> Tokens:
        """The rows that are edited. A random excerpt of a long document seldom holds what decides it."""
        datasets = self._teacher.datasets
        excerpts = Excerpts.of(datasets.training, datasets.task, self._teacher.model.manifest.windows)
        return self.real.followed_by(excerpts.shortest().tokens) if excerpts else self.real

    @cached_property
    def _neighbours(self) -> np.ndarray:
        added = self._teacher.model.tokenizer.get_added_tokens_decoder()
        return self.vectors.neighbours(np.array([*added, *frame(self.real)[0], *frame(self.real)[1]], int))

    def _label(self, what: str, blocks: Sequence[Tokens]) -> list[np.ndarray]:
        log.info(f"The teacher labels {sum(map(len, blocks)):,} {what}")
        logits = []
        with make_batch_map(self._labeller) as batch_map, progress("Labelling", len(blocks)) as show:
            for block in blocks:
                logits.append(run(self._labeller, block, np.asarray, batch_map))
                show(len(logits), "")
        return logits


def _blocks(tokens: int) -> int:
    return max(1, math.ceil(tokens / BLOCK_TOKENS))


def frame(tokens: Tokens) -> tuple[np.ndarray, np.ndarray]:
    """Return the token that opens every row and the one that closes it, each if there is one."""
    ends = tokens.ids[tokens.starts], tokens.ids[tokens.starts + tokens.lengths - 1]
    opening, closing = (each[: int(np.all(each == each[0]) and tokens.lengths.min() > 1)] for each in ends)
    return opening, closing


def edit_rows(real: Tokens, neighbours: np.ndarray, budget: int, rng: np.random.Generator) -> Tokens:
    """Make new rows of about `budget` tokens in all.

    Half join the start of one row to the end of another. Long ones are cut down to an excerpt. Then a quarter of the
    tokens are swapped for similar ones.
    """
    opening, closing = frame(real)
    starts, lengths = real.starts + len(opening), real.lengths - len(opening) - len(closing)  # of the text itself
    count = math.ceil(budget / (np.minimum(real.lengths, (SHORTEST_EXCERPT + LONGEST_EXCERPT) // 2).mean()))
    first, second = rng.integers(len(real), size=(2, count))
    cut = np.where(rng.random(count) < SPLICED_SHARE, rng.random(count), 1)
    head = np.round(cut * lengths[first]).astype(int)
    skipped = np.round(cut * lengths[second]).astype(int)
    joined = head + lengths[second] - skipped

    # Never longer than a real row, which the teacher is known to have positions for.
    most = np.minimum(rng.integers(SHORTEST_EXCERPT, LONGEST_EXCERPT + 1, count), lengths.max())
    sizes = np.minimum(joined, np.where(joined > LONGEST_EXCERPT, most, lengths.max()))
    row = np.repeat(np.arange(count), sizes)
    at = concat_aranges(sizes) + rng.integers(joined - sizes + 1)[row]  # [tokens], within the joined row
    sources = np.where(at < head[row], starts[first][row] + at, (starts[second] + skipped - head)[row] + at)
    ids = real.ids[sources]
    ids = np.where(rng.random(len(ids)) < SWAPPED_SHARE, neighbours[ids, rng.integers(NEIGHBOURS, size=len(ids))], ids)

    framed = sizes + len(opening) + len(closing)
    edited = Tokens(np.zeros(framed.sum(), np.int32), np.zeros(framed.sum(), np.int8), framed)
    places = edited.starts[row] + len(opening) + concat_aranges(sizes)
    edited.ids[places] = ids
    edited.ids[edited.starts[:, None] + np.arange(len(opening))] = opening
    edited.ids[(edited.starts + framed)[:, None] + np.arange(-len(closing), 0)] = closing
    if real.word_starts is not None:
        word_starts = np.zeros(len(edited.ids), bool)
        word_starts[places] = real.word_starts[sources]
        edited = replace(edited, word_starts=word_starts)
    return edited.take(np.flatnonzero(framed))
