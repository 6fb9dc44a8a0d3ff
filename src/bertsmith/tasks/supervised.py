"""Learning from labelled examples, as a Job for the training loop."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from bertsmith.data.order import PASS_TOKENS, Shuffle, dealt
from bertsmith.distributed.world import World
from bertsmith.errors import InputError
from bertsmith.model.classifier import Classifier
from bertsmith.model.packed import Packed
from bertsmith.options import FinetuneOptions
from bertsmith.results import Metrics
from bertsmith.runtime.predictor import run
from bertsmith.scoring.comparison import contributions
from bertsmith.scoring.task import Labelled
from bertsmith.tasks.losses import Objective
from bertsmith.training.job import Job, Step

GPU_PASS_TOKENS = 16_384
LEAST_VARIANCE = 0.05  # a few rows that are all right do not make a score certain


@dataclass(frozen=True)
class _Batch:
    inputs: Packed
    targets: Tensor
    step_targets: float


def supervised_job(
    network: Classifier,
    objective: Objective,
    training: Labelled,
    evaluation: Labelled,
    options: FinetuneOptions,
    world: World,
    prepare: Callable[[], None],
) -> Job[_Batch]:
    task, shuffle = objective.task, Shuffle(len(training.tokens), options.batch_size, options.seed)
    pass_tokens = PASS_TOKENS if network.device.type == "cpu" else GPU_PASS_TOKENS

    def batch(rows: np.ndarray, step_targets: float) -> _Batch:
        data = training.take(rows)
        return _Batch(Packed.of(data.tokens, network.device), objective.targets(data, network.device), step_targets)

    def step(number: int) -> Step[_Batch]:
        rows, lengths = shuffle.batch(number), training.tokens.lengths
        own, targets = dealt(rows, lengths, world.rank, world.size), training.tokens.answers[rows].sum()
        if len(own):
            parts = min(len(own), options.accumulate or math.ceil(lengths[own].sum() / pass_tokens))
            batches = [batch(part, int(targets) * objective.targets_per_answer) for part in np.array_split(own, parts)]
        else:  # the others wait for this process's gradient, so it makes one of zero
            batches = [batch(rows[:1], math.inf)]
        return Step(batches, len(rows), int(lengths[rows].sum()))

    def decide(logits: np.ndarray) -> np.ndarray:
        if not np.isfinite(logits).all():  # the loss would show it only a step later
            raise InputError("Training has diverged: the logits are not finite. Lower --lr, or use --precision fp32.")
        return task.decide(logits * objective.unit)

    def evaluate() -> Metrics:
        return task.metrics(run(network, evaluation.tokens, decide, world.map), evaluation)

    def score_to_match() -> float:
        """Training nearly always helps, so the start must be better by more than two standard errors."""
        if options.head_init == "random" or options.from_scratch:
            return -math.inf
        decisions = run(network, evaluation.tokens, decide, world.map)
        parts = contributions(task, decisions, evaluation)
        score = next(iter(task.metrics(decisions, evaluation).values()))
        return score - 2 * math.sqrt(max(parts.var(), LEAST_VARIANCE) / len(parts))

    return Job(
        network=network,
        encoder=network.encoder,
        token_ids=np.concatenate([training.tokens.ids, evaluation.tokens.ids]),
        steps_per_epoch=shuffle.steps_per_epoch,
        step=step,
        loss=lambda batch: objective.total(network(batch.inputs), batch.targets) / batch.step_targets,
        evaluate=evaluate,
        prepare=prepare,
        score_to_match=score_to_match,
    )
