"""The teachers' mean logits on the training text. Each example is worked out once, shortly before its first use."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bertsmith.data.order import Shuffle
from bertsmith.data.tokens import Tokens
from bertsmith.distributed.world import World
from bertsmith.model.classifier import Classifier
from bertsmith.runtime.predictor import run
from bertsmith.scoring.task import Labelled

BLOCK_EXAMPLES = 512


@dataclass(frozen=True)
class Teacher:
    network: Classifier
    training: Labelled  # as its own tokenizer reads the examples; likewise:
    evaluation: Tokens


class SoftLabels:
    """Blocks are fixed by the first epoch's order, so a resumed run gets the same batches, and the same bits.

    Tokenizers differ in their tokens and windows, but give an example the same answers, in the same order.
    """

    def __init__(self, teachers: Sequence[Teacher], training: Labelled, shuffle: Shuffle, world: World) -> None:
        self._teachers, self._training, self._world = teachers, training, world
        examples, first_use = np.unique(training.owners[shuffle.order(0)], return_index=True)
        self._block_of_example = np.zeros(examples[-1] + 1, np.int64)
        self._block_of_example[examples[np.argsort(first_use)]] = np.arange(len(examples)) // BLOCK_EXAMPLES
        self._block_of_row = self._block_of_example[training.owners]
        self._known = np.zeros(len(training.owners), bool)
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
        rows = np.flatnonzero(self._block_of_example[teacher.training.owners] == block)
        return run(teacher.network, teacher.training.tokens.take(rows), spread=self._world.map)
