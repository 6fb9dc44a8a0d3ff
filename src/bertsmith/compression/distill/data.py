"""The data of distillation, the same in every round: the rows, their token noise and the teachers' soft labels.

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

BLOCK_EXAMPLES = 512


@dataclass(frozen=True)
class TokenNoise:
    """Data augmentation that replaces a share of the tokens with random ones from the training texts."""

    tokens: Tokens  # of all training rows
    share: float
    seed: int

    def apply(self, tokens: Tokens, rows: np.ndarray, step: int) -> Tokens:
        """Return `rows` of `tokens` with some tokens replaced.

        `tokens` are the student's, or the same positions in a teacher's vocabulary. A row's noise depends only on the
        step, not on the rest of its batch.
        """
        clean = tokens.take(rows)
        if not self.share or not len(self._candidates):
            return clean
        draws = np.concatenate(
            [np.random.default_rng([self.seed, step, row]).random((tokens.lengths[row], 2)) for row in rows]
        )
        replaced = (draws[:, 0] < self.share) & ~np.isin(self.tokens.ids[tokens.token_indices(rows)], self._special_ids)
        replacements = self._candidates[(draws[:, 1] * len(self._candidates)).astype(np.int64)]
        return replace(clean, ids=np.where(replaced, tokens.ids[replacements], clean.ids))

    @cached_property
    def _special_ids(self) -> np.ndarray:
        """The ids of the special tokens around every text."""
        return self.tokens.ids[[0, -1]]

    @cached_property
    def _candidates(self) -> np.ndarray:
        """The position of one occurrence of each distinct token that can be a replacement."""
        ids, positions = np.unique(self.tokens.ids, return_index=True)
        return positions[~np.isin(ids, self._special_ids)]


@dataclass(frozen=True)
class Teacher:
    network: Classifier
    training: Dataset  # tokenized with its own tokenizer, as is `evaluation`
    evaluation: Tokens


class SoftLabels:
    """A cache of the teachers' mean logits, filled a block of examples at a time as training reaches them.

    The first epoch's order fixes the blocks, so a resumed run gets the same batches and bit-identical logits.
    Tokenizers differ in their tokens and windows, but give an example the same outputs in the same order.
    """

    def __init__(self, teachers: Sequence[Teacher], training: Dataset, shuffle: Shuffle, world: World) -> None:
        self._teachers, self._training, self._world = teachers, training, world
        examples, first_use = np.unique(training.example_ids[shuffle.order(0)], return_index=True)
        self._block_of_example = np.zeros(examples[-1] + 1, np.int64)
        self._block_of_example[examples[np.argsort(first_use)]] = np.arange(len(examples)) // BLOCK_EXAMPLES
        self._block_of_row = self._block_of_example[training.example_ids]
        self._cached = np.zeros(len(training.example_ids), bool)
        classes = teachers[0].network.outputs
        self._logits = np.empty((training.tokens.answers.sum(), classes), np.float32)
        self._seconds = 0.0

    @property
    def rows_left(self) -> int:
        return int(np.count_nonzero(~self._cached))

    @property
    def seconds_per_row(self) -> float:
        return self._seconds / max(1, len(self._cached) - self.rows_left)

    def fetch(self, rows: np.ndarray) -> None:
        """Compute the blocks of `rows` that are not cached. All processes call it alike, and share the work."""
        for block in np.unique(self._block_of_row[rows[~self._cached[rows]]]):
            started, block_rows = time.perf_counter(), np.flatnonzero(self._block_of_row == block)
            logits = [self._block_logits(teacher, block) for teacher in self._teachers]
            self._logits[self._training.tokens.answer_indices(block_rows)] = np.mean(logits, axis=0)
            self._cached[block_rows] = True
            self._seconds += time.perf_counter() - started

    def of(self, rows: np.ndarray) -> np.ndarray:
        return self._logits[self._training.tokens.answer_indices(rows)]

    def _block_logits(self, teacher: Teacher, block: int) -> np.ndarray:
        rows = np.flatnonzero(self._block_of_example[teacher.training.example_ids] == block)
        return run(teacher.network, teacher.training.tokens.take(rows), batch_map=self._world.map)


@dataclass(frozen=True)
class DistillationData:
    """The task, the teachers and the datasets of a distillation, tokenized for the student."""

    task: Task
    settings: Distillation
    training: Dataset  # without targets; unlabelled text comes last
    labelled: Dataset | None  # the first rows of `training`, with their targets
    evaluation: Dataset
    teachers: Sequence[Teacher]  # hidden states come from the first
    teacher_logits: np.ndarray  # their mean, on `evaluation`
    pairs: Sequence[int]  # for each hidden state of the student, the index of the teacher's
    shuffle: Shuffle
    world: World

    @cached_property
    def soft_labels(self) -> SoftLabels:
        return SoftLabels(self.teachers, self.training, self.shuffle, self.world)

    @cached_property
    def noise(self) -> TokenNoise:
        return TokenNoise(self.training.tokens, self.settings.noise, self.shuffle.seed)

    @cached_property
    def task_head(self) -> TaskHead:
        """The task's loss. A regressor's scale comes from the teachers' outputs, since there may be no labels."""
        values = Dataset(self.evaluation.tokens, self.evaluation.example_ids, self.teacher_logits[:, 0])
        return make_head(self.task, values, smoothing=0)

    def score(self, logits: np.ndarray, originals: np.ndarray) -> float:
        """Score logits in the metric of --max-drop; without labels, by their agreement with the original's."""
        task, data, decisions = self.task, self.evaluation, self.task.decide(logits)
        if data.targets is None:
            return task.agreement(task.decide(originals), decisions, data)
        return float(task.score(task.tallies(decisions, data).sum(1)))

    def validation_score(self, logits: np.ndarray) -> float:
        """Score logits for the choice of the best weights; without labels, by their agreement with the teachers'."""
        task, data = self.task, self.evaluation
        if data.targets is None:
            return task.agreement(task.decide(self.teacher_logits), task.decide(logits), data)
        return task.validation_score(task.decide(logits), data)

    def metrics(self, logits: np.ndarray) -> Metrics:
        """Return the metrics on `evaluation` and the teachers' score; without labels, the agreement with them."""
        task, data = self.task, self.evaluation
        student, teacher = task.decide(logits), task.decide(self.teacher_logits)
        if data.targets is None:
            return {"agreement": task.agreement(teacher, student, data)}
        name, score = next(iter(task.metrics(teacher, data).items()))
        return task.metrics(student, data) | {f"teacher_{name}": score}
