"""Holding a candidate to a largest drop in the task's metric, erring on the safe side."""

import logging
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bertsmith.compression.examiner import Export
from bertsmith.data.tokens import Tokens
from bertsmith.runtime.predictor import run
from bertsmith.scoring.comparison import losses
from bertsmith.scoring.task import Labelled, Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DropJudge:
    task: Task
    before: Export
    evaluation: Labelled
    unlabelled: Tokens | None  # more rows that no candidate was fitted to, where there are any
    largest: float

    def accepts(self, candidate: Export) -> bool:
        task = self.task
        lost = losses(task, task.decide(self.before.logits), task.decide(candidate.logits), self.evaluation)
        # Of several noisy trials, the search would keep a lucky one: each must pass by its standard error.
        measured, error = lost.mean(), lost.std() / np.sqrt(len(lost))
        worst, report = measured + error, f"It loses {100 * measured:.2f} ± {100 * error:.2f} points"
        if task.expected_drop:
            expected = task.expected_drop(self._originals, self._all_logits(candidate))
            worst, report = max(worst, expected), f"{report}, and {100 * expected:.2f} by agreement"
        log.info(f"{report}: {'within the limit' if worst <= self.largest else 'too much'}")
        return bool(worst <= self.largest)

    @cached_property
    def _originals(self) -> np.ndarray:
        return self._all_logits(self.before)

    def _all_logits(self, export: Export) -> np.ndarray:
        more = [] if self.unlabelled is None else [run(export.session, self.unlabelled)]
        return np.concatenate([export.logits, *more])
