"""Learning from labelled examples, as a Job for the training loop."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from bertsmith.data.order import Shuffle
from bertsmith.distributed.world import World
from bertsmith.errors import InputError
from bertsmith.model.classifier import Classifier
from bertsmith.model.packed import Packed
from bertsmith.options import FinetuneOptions
from bertsmith.results import Metrics
from bertsmith.runtime.predictor import run
from bertsmith.scoring.comparison import contributions
from bertsmith.scoring.task import Labelled, Task
from bertsmith.tasks.batches import micro_batches
from bertsmith.tasks.frozen import FrozenBelow
from bertsmith.tasks.losses import Objective
from bertsmith.training.job import Job, Outcome, Step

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
class Standing:
    """Of a network before its training."""

    score: float
    to_match: float

    @staticmethod
    def of(task: Task, decisions: np.ndarray, evaluation: Labelled) -> "Standing":
        score = next(iter(task.metrics(decisions, evaluation).values()))
        parts = contributions(task, decisions, evaluation)
        return Standing(score, safely_below(score, parts.var(), len(parts)))


def supervised_job(
    network: Classifier,
    objective: Objective,
    training: Labelled,
    evaluation: Labelled,
    options: FinetuneOptions,
    world: World,
    probe: Callable[[], Standing | None],
) -> Job[_Batch]:
    task, shuffle = objective.task, Shuffle(len(training.tokens), options.batch_size, options.seed)
    frozen = FrozenBelow(network, options.freeze, training.tokens) if options.freeze else None
    probed: Standing | None = None

    def batch(rows: np.ndarray, step_targets: float, repeats: bool) -> _Batch:
        data = training.take(rows)
        inputs, targets = Packed.of(data.tokens, network.device), objective.targets(data, network.device)
        return _Batch(inputs, targets, step_targets, rows, repeats)

    def loss(batch: _Batch) -> Tensor:
        logits = frozen.logits(batch.inputs, batch.rows, repeats=batch.repeats) if frozen else network(batch.inputs)
        return objective.total(logits, batch.targets) / batch.step_targets

    def step(so_far: Outcome) -> Step[_Batch]:
        rows, lengths = shuffle.batch(so_far.steps), training.tokens.lengths
        parts, counts = micro_batches(rows, lengths, options.accumulate, world, network.device)
        targets = int(training.tokens.answers[rows].sum()) * objective.targets_per_answer if counts else math.inf
        repeats = so_far.planned_steps > shuffle.steps_per_epoch * world.size
        return Step([batch(part, targets, repeats) for part in parts], len(rows), int(lengths[rows].sum()))

    def decide(logits: np.ndarray) -> np.ndarray:
        return task.decide(finite(logits) * objective.unit)

    def evaluate() -> Metrics:
        return task.metrics(run(network, evaluation.tokens, decide, world.map), evaluation)

    def prepare() -> float | None:
        nonlocal probed
        probed = probe()
        return probed.score if probed else None

    def score_to_match() -> float:
        if options.head_init == "random" or options.from_scratch:
            return -math.inf
        return (probed or Standing.of(task, run(network, evaluation.tokens, decide, world.map), evaluation)).to_match

    return Job(
        network=network,
        encoder=network.encoder,
        token_ids=np.concatenate([training.tokens.ids, evaluation.tokens.ids]),
        steps_per_epoch=shuffle.steps_per_epoch,
        step=step,
        loss=loss,
        evaluate=evaluate,
        prepare=prepare,
        score_to_match=score_to_match,
    )
