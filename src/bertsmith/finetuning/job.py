"""Supervised training and its evaluation, as a Job for the training loop."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from bertsmith.data.documents import SplitRows, rows_per_step
from bertsmith.distributed.world import World
from bertsmith.errors import InputError
from bertsmith.finetuning.calibration import MAX_LOGITS
from bertsmith.finetuning.excerpts import Excerpts
from bertsmith.finetuning.frozen import FrozenLayerCache
from bertsmith.inference.predictor import run
from bertsmith.kernels.runtime import send
from bertsmith.model.classifier import Classifier
from bertsmith.model.packed import Packed
from bertsmith.options import FinetuneOptions
from bertsmith.results import Metrics
from bertsmith.tasks.base import Dataset, Task
from bertsmith.tasks.comparison import contributions
from bertsmith.tasks.head import TaskHead
from bertsmith.training.job import Job, Step, TrainingState, default_pass_tokens, split_step

log = logging.getLogger(__name__)

MIN_VARIANCE = 0.05  # a few rows that are all right do not make a score certain


@dataclass(frozen=True)
class _Batch:
    source: SplitRows  # all training rows, or this step's excerpts
    rows: np.ndarray  # of `source`
    targets: Tensor
    step_targets: float  # the loss's divisor: the targets of all processes in this step
    repeats: bool  # whether this process sees the average row more than once


def check_finite(logits: np.ndarray) -> np.ndarray:
    """Return the logits, or stop if training has diverged."""
    if not np.isfinite(logits).all():  # the loss would show it only a step later
        raise InputError("Training has diverged: the logits are not finite. Lower --lr, or use --precision fp32.")
    return logits


def lower_confidence_bound(score: float, variance: float, rows: int) -> float:
    """Subtract two standard errors. Training nearly always helps, so the start must win clearly to be kept."""
    return score - 2 * math.sqrt(max(variance, MIN_VARIANCE) / rows)


@dataclass(frozen=True)
class Baseline:
    """A network's validation score before training, and the score that training must reach to replace it."""

    score: float
    to_match: float

    @staticmethod
    def of(task: Task, decisions: np.ndarray, evaluation: Dataset) -> "Baseline":
        """Score the decisions, and allow for their sampling noise."""
        score = task.validation_score(decisions, evaluation)
        if not task.counts_answers:  # near 1, a small step in such a score is a large one in the error
            return Baseline(score, score)
        per_row = contributions(task.selection_tallies(decisions, evaluation), task.selection_score)
        # A rare class's few rows make the score noisy, which is no reason to give up the class.
        variance = min(per_row.var(), contributions(task.tallies(decisions, evaluation), task.score).var())
        return Baseline(score, lower_confidence_bound(score, variance, len(per_row)))


class Answers(NamedTuple):
    """A network's answers on the validation rows."""

    predictions: np.ndarray  # with the bias in them
    bias: np.ndarray  # the tuned threshold, which is yet to be added to the head
    logits: np.ndarray | None = None  # with the bias too; None if they are too many to keep

    @staticmethod
    def of(task: Task, logits: np.ndarray, data: Dataset) -> "Answers":
        bias = task.tune_bias(logits, data)
        return Answers(task.condense(logits + bias), bias, logits + bias)


class Evaluator:
    """Scores a network while it trains, and keeps its best answers, so that the final weights need not run again."""

    def __init__(self, network: Classifier, task_head: TaskHead, data: Dataset, world: World) -> None:
        self._network, self._task_head, self.data, self._world = network, task_head, data, world
        self._latest: Answers | None = None
        self._best: Answers | None = None
        self.latest_score = -math.inf

    def evaluate(self) -> Metrics:
        task, self._latest = self._task_head.task, self._predict()
        decisions = task.decisions(self._latest.predictions)
        self.latest_score = task.validation_score(decisions, self.data)
        return task.metrics(decisions, self.data)

    def baseline(self) -> Baseline:
        task = self._task_head.task
        return Baseline.of(task, task.decisions(self._predict().predictions), self.data)

    def keep_latest(self) -> None:
        self._best = self._latest

    def best_answers(self) -> Answers:
        """Return the best weights' answers. Recompute them if those are the start's, or from before a resume."""
        return self._predict() if self._best is None else self._best

    def _predict(self) -> Answers:
        task, unit = self._task_head.task, self._task_head.unit
        predict = partial(run, self._network, self.data.tokens, batch_map=self._world.map)
        # With many classes, all logits of a large file would not fit into memory.
        if not task.has_threshold and self.data.tokens.answers.sum() * self._network.outputs > MAX_LOGITS:
            return Answers(predict(lambda logits: task.condense(check_finite(logits) * unit)), np.zeros(1, np.float32))
        return Answers.of(task, predict(check_finite) * unit, self.data)


def supervised_job(
    network: Classifier,
    task_head: TaskHead,
    training: Dataset,
    evaluator: Evaluator,
    options: FinetuneOptions,
    world: World,
    probe: Callable[[], Baseline | None],
) -> Job[_Batch]:
    """Build the Job that trains on the labels. `probe` initializes the head, unless the run is resumed."""
    lengths, split_rows = training.tokens.lengths, network.split(training.tokens)
    batch_size = rows_per_step(options.batch_size, lengths, network.spec.windows)
    shuffle = task_head.task.shuffle(training, batch_size, options.seed)
    if shuffle.batch_size < min(options.batch_size, len(lengths)):
        log.info(f"Long documents: a step takes {shuffle.batch_size} of them, not {options.batch_size} (--batch-size)")
    frozen = FrozenLayerCache(network, options.freeze, split_rows.windows) if options.freeze else None
    excerpts = Excerpts.of(training, task_head.task, network.spec.windows)
    probed: Baseline | None = None

    def loss(batch: _Batch) -> Tensor:
        def forward(inputs: Packed, windows: np.ndarray) -> Tensor:
            return frozen.logits(inputs, windows, repeats=batch.repeats) if frozen else network(inputs)

        logits = network.read_rows(batch.source, batch.rows, forward, default_pass_tokens(network.device))
        return task_head.loss(logits, batch.targets) / batch.step_targets

    def step(state: TrainingState) -> Step[_Batch]:
        rows = places = shuffle.batch(state.steps)
        tokens, source = training.tokens, split_rows
        repeats = state.planned_steps > shuffle.steps_per_epoch * world.size
        if excerpts and (shorter := excerpts.at(rows, state.steps, state.planned_steps, options.seed)):
            tokens, source, places, repeats = shorter, network.split(shorter), np.arange(len(rows)), False
        splits, counts = split_step(shuffle, places, tokens.lengths, options.accumulate, world, network.device)
        total = task_head.count_targets(training, rows) if counts else math.inf

        def batch(part: np.ndarray) -> _Batch:
            targets = task_head.targets(training.take(part if source is split_rows else rows[part]))
            return _Batch(source, part, send(targets, network.device), total, repeats)

        return Step(list(map(batch, splits)), len(rows), int(tokens.lengths[places].sum()))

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
        suits_local_steps=True,
    )
