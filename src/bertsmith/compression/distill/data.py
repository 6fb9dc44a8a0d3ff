"""What a student learns from in every round: the rows, their noise and the teachers' soft labels.

On its own training rows a teacher is sure and right, and its logits say little more than the labels. With some tokens
replaced, they show how it weighs words, and the student sees rare ones often.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bertsmith.compression.recipe.schema import Distillation
from bertsmith.data.batching import Shuffle
from bertsmith.data.tokens import Tokens
from bertsmith.distributed.world import World
from bertsmith.inference.predictor import run
from bertsmith.model.classifier import Classifier
from bertsmith.results import Metrics
from bertsmith.tasks.base import Dataset, Task
from bertsmith.tasks.head import TaskHead, make_head


@dataclass(frozen=True)
class Noise:
    tokens: Tokens  # of all training rows
    share: float
    seed: int

    def applied(self, tokens: Tokens, rows: np.ndarray, step: int) -> Tokens:
        """Those rows of `tokens`, which are ours or the same places in another vocabulary.

        What happens to a row depends on the step alone, and not on the rows beside it.
        """
        taken = tokens.take(rows)
        if not self.share or not len(self._donors):
            return taken
        draws = np.concatenate(
            [np.random.default_rng([self.seed, step, row]).random((tokens.lengths[row], 2)) for row in rows]
        )
        replaced = (draws[:, 0] < self.share) & ~np.isin(self.tokens.ids[tokens.places_of(rows)], self._frame)
        donors = self._donors[(draws[:, 1] * len(self._donors)).astype(np.int64)]
        return replace(taken, ids=np.where(replaced, tokens.ids[donors], taken.ids))

    @cached_property
    def _frame(self) -> np.ndarray:
        """The special tokens around every text."""
        return self.tokens.ids[[0, -1]]

    @cached_property
    def _donors(self) -> np.ndarray:
        """One place for each distinct piece."""
        pieces, places = np.unique(self.tokens.ids, return_index=True)
        return places[~np.isin(pieces, self._frame)]


BLOCK_EXAMPLES = 512


@dataclass(frozen=True)
class Teacher:
    network: Classifier
    training: Dataset  # as its own tokenizer reads the examples; likewise:
    evaluation: Tokens


class SoftLabels:
    """Blocks are fixed by the first epoch's order, so a resumed run gets the same batches, and the same bits.

    Tokenizers differ in their tokens and windows, but give an example the same answers, in the same order.
    """

    def __init__(self, teachers: Sequence[Teacher], training: Dataset, shuffle: Shuffle, world: World) -> None:
        self._teachers, self._training, self._world = teachers, training, world
        examples, first_use = np.unique(training.example_ids[shuffle.order(0)], return_index=True)
        self._block_of_example = np.zeros(examples[-1] + 1, np.int64)
        self._block_of_example[examples[np.argsort(first_use)]] = np.arange(len(examples)) // BLOCK_EXAMPLES
        self._block_of_row = self._block_of_example[training.example_ids]
        self._known = np.zeros(len(training.example_ids), bool)
        classes = teachers[0].network.head.out_features
        self._logits = np.empty((training.tokens.answers.sum(), classes), np.float32)
        self._seconds = 0.0

    @property
    def rows_left(self) -> int:
        return int(np.count_nonzero(~self._known))

    @property
    def seconds_per_row(self) -> float:
        return self._seconds / max(1, len(self._known) - self.rows_left)

    def fetch(self, rows: np.ndarray) -> None:
        """All processes call it with the same rows, and share the work."""
        for block in np.unique(self._block_of_row[rows[~self._known[rows]]]):
            started, own = time.perf_counter(), np.flatnonzero(self._block_of_row == block)
            each = [self._of_block(teacher, block) for teacher in self._teachers]
            self._logits[self._training.tokens.answers_of(own)] = np.mean(each, axis=0)
            self._known[own] = True
            self._seconds += time.perf_counter() - started

    def of(self, rows: np.ndarray) -> np.ndarray:
        return self._logits[self._training.tokens.answers_of(rows)]

    def _of_block(self, teacher: Teacher, block: int) -> np.ndarray:
        rows = np.flatnonzero(self._block_of_example[teacher.training.example_ids] == block)
        return run(teacher.network, teacher.training.tokens.take(rows), spread=self._world.map)


@dataclass(frozen=True)
class DistillationData:
    """Rows are as the student's tokenizer reads them."""

    task: Task
    settings: Distillation
    training: Dataset  # without targets; unlabelled text comes last
    labelled: Dataset | None  # its first rows, with theirs
    evaluation: Dataset
    teachers: Sequence[Teacher]  # inner states come from the first
    teachers_logits: np.ndarray  # their mean, on `evaluation`
    pairs: Sequence[int]  # for each of the student's hidden states, the teacher's
    shuffle: Shuffle
    world: World

    @cached_property
    def soft_labels(self) -> SoftLabels:
        return SoftLabels(self.teachers, self.training, self.shuffle, self.world)

    @cached_property
    def noise(self) -> Noise:
        return Noise(self.training.tokens, self.settings.noise, self.shuffle.seed)

    @cached_property
    def task_head(self) -> TaskHead:
        """A regressor's unit comes from the teachers, since there may be no labels."""
        values = Dataset(self.evaluation.tokens, self.evaluation.example_ids, self.teachers_logits[:, 0])
        return make_head(self.task, values, smoothing=0)

    def score(self, logits: np.ndarray, originals: np.ndarray) -> float:
        """The metric in which a drop is measured; without labels, the agreement with the original's logits."""
        task, data, decisions = self.task, self.evaluation, self.task.decide(logits)
        if data.targets is None:
            return task.agreement(task.decide(originals), decisions, data)
        return float(task.score(task.tallies(decisions, data).sum(1)))

    def validation_score(self, logits: np.ndarray) -> float:
        """Score logits for the choice of the best weights; without labels, by their agreement with the teachers'."""
        task, data = self.task, self.evaluation
        if data.targets is None:
            return task.agreement(task.decide(self.teachers_logits), task.decide(logits), data)
        return task.validation_score(task.decide(logits), data)

    def metrics(self, logits: np.ndarray) -> Metrics:
        """On `evaluation`, beside the teachers' own score; without labels, the agreement with them."""
        task, data = self.task, self.evaluation
        ours, theirs = task.decide(logits), task.decide(self.teachers_logits)
        if data.targets is None:
            return {"agreement": task.agreement(theirs, ours, data)}
        name, score = next(iter(task.metrics(theirs, data).items()))
        return task.metrics(ours, data) | {f"teacher_{name}": score}
