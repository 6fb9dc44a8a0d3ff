"""Learning from labelled examples, as a Job for the training loop."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from bertsmith.data.batching import Shuffle
from bertsmith.distributed.world import World
from bertsmith.errors import InputError
from bertsmith.finetuning.frozen import FrozenBelow
from bertsmith.inference.predictor import run
from bertsmith.kernels.attention import send
from bertsmith.model.classifier import Classifier
from bertsmith.model.packed import Packed
from bertsmith.options import FinetuneOptions
from bertsmith.results import Metrics
from bertsmith.tasks.base import Dataset, Task
from bertsmith.tasks.comparison import contributions
from bertsmith.tasks.head import TaskHead
from bertsmith.training.job import Job, Step, TrainingState, micro_batches

LEAST_VARIANCE = 0.05  # a few rows that are all right do not make a score certain


@dataclass(frozen=True)
class _Batch:
    inputs: Packed
    targets: Tensor
    step_targets: float
    rows: np.ndarray
    repeats: bool  # whether this process sees the average row more than once


def finite(logits: np.ndarray) -> np.ndarray:
    if not np.isfinite(logits).all():  # the loss would show it only a step later
        raise InputError("Training has diverged: the logits are not finite. Lower --lr, or use --precision fp32.")
    return logits


def safely_below(score: float, variance: float, rows: int) -> float:
    """Training nearly always helps, so its start must be better by more than two standard errors to be kept."""
    return score - 2 * math.sqrt(max(variance, LEAST_VARIANCE) / rows)


@dataclass(frozen=True)
class Baseline:
    """Of a network before its training."""

    score: float
    to_match: float

    @staticmethod
    def of(task: Task, decisions: np.ndarray, evaluation: Dataset) -> "Baseline":
        score = task.validation_score(decisions, evaluation)
        if not task.counts_answers:  # near 1, a small step in such a score is a large one in the error
            return Baseline(score, score)
        parts = contributions(task.selection_tallies(decisions, evaluation), task.selection_score)
        # A rare class's few rows make the score noisy, which is no reason to give up the class.
        variance = min(parts.var(), contributions(task.tallies(decisions, evaluation), task.score).var())
        return Baseline(score, safely_below(score, variance, len(parts)))


class Answers(NamedTuple):
    """A network's answers on the validation rows."""

    predictions: np.ndarray  # with the bias in them
    bias: np.ndarray  # the tuned threshold, which is yet to be added to the head


class Evaluator:
    """Scores a network while it trains, and keeps its best answers, so that the final weights need not run again."""

    def __init__(self, network: Classifier, task_head: TaskHead, data: Dataset, world: World) -> None:
        self._network, self._objective, self.data, self._world = network, task_head, data, world
        self._latest: Answers | None = None
        self._best: Answers | None = None
        self.latest_score = -math.inf

    def evaluate(self) -> Metrics:
        task, self._latest = self._objective.task, self._answer()
        decisions = task.decisions(self._latest.predictions)
        self.latest_score = task.validation_score(decisions, self.data)
        return task.metrics(decisions, self.data)

    def baseline(self) -> Baseline:
        task = self._objective.task
        return Baseline.of(task, task.decisions(self._answer().predictions), self.data)

    def keep_latest(self) -> None:
        self._best = self._latest

    def best_answers(self) -> Answers:
        """Return those of the best weights, anew if these are the start's or are from before a resumption."""
        return self._answer() if self._best is None else self._best

    def _answer(self) -> Answers:
        task, unit = self._objective.task, self._objective.unit
        answer = partial(run, self._network, self.data.tokens, spread=self._world.map)
        if not task.has_threshold:  # with many classes, all logits of a large file would not fit into memory
            return Answers(answer(lambda logits: task.condense(finite(logits) * unit)), np.zeros(1, np.float32))
        logits = answer(finite)
        bias = task.tune_bias(logits, self.data)
        return Answers(task.condense(logits + bias), bias)


def supervised_job(
    network: Classifier,
    task_head: TaskHead,
    training: Dataset,
    evaluator: Evaluator,
    options: FinetuneOptions,
    world: World,
    probe: Callable[[], Baseline | None],
) -> Job[_Batch]:
    shuffle = Shuffle(len(training.tokens), options.batch_size, options.seed)
    frozen = FrozenBelow(network, options.freeze, training.tokens) if options.freeze else None
    probed: Baseline | None = None

    def batch(rows: np.ndarray, step_targets: float, repeats: bool) -> _Batch:
        data = training.take(rows)
        inputs, targets = Packed.of(data.tokens, network.device), send(task_head.targets(data), network.device)
        return _Batch(inputs, targets, step_targets, rows, repeats)

    def loss(batch: _Batch) -> Tensor:
        logits = frozen.logits(batch.inputs, batch.rows, repeats=batch.repeats) if frozen else network(batch.inputs)
        return task_head.loss(logits, batch.targets) / batch.step_targets

    def step(so_far: TrainingState) -> Step[_Batch]:
        rows, lengths = shuffle.batch(so_far.steps), training.tokens.lengths
        parts, counts = micro_batches(rows, lengths, options.accumulate, world, network.device)
        targets = int(training.tokens.answers[rows].sum()) * task_head.targets_per_answer if counts else math.inf
        repeats = so_far.planned_steps > shuffle.steps_per_epoch * world.size
        return Step([batch(part, targets, repeats) for part in parts], len(rows), int(lengths[rows].sum()))

    def prepare() -> float | None:
        nonlocal probed
        probed = probe()
        return probed.score if probed else None

    def score_to_match() -> float:
        if options.head_init == "random" or options.from_scratch:
            return -math.inf
        return (probed or evaluator.baseline()).to_match

    return Job(
        network=network,
        encoder=network.encoder,
        token_ids=np.concatenate([training.tokens.ids, evaluator.data.tokens.ids]),
        steps_per_epoch=shuffle.steps_per_epoch,
        step=step,
        loss=loss,
        evaluate=evaluator.evaluate,
        score=lambda _: evaluator.latest_score,
        prepare=prepare,
        score_to_match=score_to_match,
        when_best=evaluator.keep_latest,
    )
