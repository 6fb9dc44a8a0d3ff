"""The loop's evaluations, once it has ended: the weights that it kept need not be scored a second time."""

from typing import Any

import numpy as np

from bertsmith.commands.run_folder import RunFolder
from bertsmith.distributed.world import World
from bertsmith.model.classifier import Classifier
from bertsmith.results import Metrics
from bertsmith.runtime.predictor import run as run_network
from bertsmith.scoring.task import Labelled
from bertsmith.tasks.losses import Objective
from bertsmith.tasks.supervised import finite
from bertsmith.training.metrics_log import MetricsLog


def logged(run: RunFolder[Any]) -> list[Metrics]:
    """The lines of metrics.jsonl, in the first process."""
    lines = MetricsLog(run.path, run.world)
    lines.take_up_file()
    return lines.lines()


def logged_at(step: int, run: RunFolder[Any]) -> Metrics:
    """In every process. Step 0 has no line."""
    return run.world.from_first(lambda: next((line for line in logged(run) if line["step"] == step), None))


class BestAnswers:
    """Evaluates for the loop, and keeps the answers of the highest score. Of equal scores the later wins, as there."""

    def __init__(self, network: Classifier, objective: Objective, data: Labelled, world: World) -> None:
        self._network, self._objective, self._data, self._world = network, objective, data, world
        self._metrics: Metrics = {}
        self._answers = np.empty(0)

    def evaluate(self) -> Metrics:
        task, answers = self._objective.task, self._answer()
        metrics = task.metrics(task.decisions(answers), self._data)
        name, score = next(iter(metrics.items()))
        if score >= self._metrics.get(name, score):
            self._metrics, self._answers = metrics, answers
        return metrics

    def at(self, best_step: int, run: RunFolder[Any]) -> np.ndarray:
        """Condensed. They are computed anew if the best weights are the start's, or are from before a resumption."""
        line = logged_at(best_step, run)
        return self._answers if self._metrics and self._metrics.items() <= line.items() else self._answer()

    def _answer(self) -> np.ndarray:
        def condensed(logits: np.ndarray) -> np.ndarray:
            return self._objective.task.condensed(finite(logits) * self._objective.unit)

        return run_network(self._network, self._data.tokens, condensed, self._world.map)
