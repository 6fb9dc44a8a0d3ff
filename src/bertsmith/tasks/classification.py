"""Single-label classification of texts or pairs, as a Job for the training loop."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.nn.functional import cross_entropy

from bertsmith.data.order import PASS_TOKENS, Shuffle
from bertsmith.data.tokens import Tokens
from bertsmith.errors import InputError
from bertsmith.kernels.attention import send
from bertsmith.model.classifier import Classifier
from bertsmith.model.packed import Packed
from bertsmith.options import FinetuneOptions
from bertsmith.results import Metrics
from bertsmith.runtime.predictor import all_logits
from bertsmith.scoring.classification import metrics
from bertsmith.training.job import Job

GPU_PASS_TOKENS = 16_384


@dataclass(frozen=True)
class Labelled:
    tokens: Tokens
    targets: np.ndarray  # [rows]; -1 where there is no label, or one that the model lacks

    @property
    def has_labels(self) -> bool:
        return bool((self.targets >= 0).any())

    def take(self, rows: np.ndarray) -> "Labelled":
        return Labelled(self.tokens.take(rows), self.targets[rows])


@dataclass(frozen=True)
class _Batch:
    inputs: Packed
    targets: Tensor
    examples: int
    tokens: int
    step_examples: int


def classification_job(
    network: Classifier,
    training: Labelled,
    evaluation: Labelled,
    options: FinetuneOptions,
    prepare: Callable[[], None] = lambda: None,
) -> Job[_Batch]:
    shuffle = Shuffle(len(training.tokens), options.batch_size, options.seed)
    pass_tokens = PASS_TOKENS if network.device.type == "cpu" else GPU_PASS_TOKENS

    def batch(rows: np.ndarray, step_examples: int) -> _Batch:
        tokens = training.tokens.take(rows)
        inputs, targets = Packed.of(tokens, network.device), send(training.targets[rows], network.device)
        return _Batch(inputs, targets, len(rows), len(tokens.ids), step_examples)

    def batches(step: int) -> list[_Batch]:
        rows = shuffle.batch(step)
        parts = options.accumulate or math.ceil(training.tokens.lengths[rows].sum() / pass_tokens)
        return [batch(part, len(rows)) for part in np.array_split(rows, min(parts, len(rows)))]

    def loss(batch: _Batch) -> Tensor:
        logits = network(batch.inputs)
        total = cross_entropy(logits, batch.targets, reduction="sum", label_smoothing=options.label_smoothing)
        return total / batch.step_examples

    def evaluate() -> Metrics:
        logits = all_logits(network, evaluation.tokens)
        if not np.isfinite(logits).all():  # the loss would show it only a step later
            raise InputError("Training has diverged: the logits are not finite. Lower --lr, or use --precision fp32.")
        return metrics(logits, evaluation.targets)

    def score_to_match() -> float:
        """Training nearly always helps, so the start must be better by more than two standard errors."""
        if options.head_init == "random":
            return -math.inf
        accuracy = evaluate()["accuracy"]
        return accuracy - 2 * math.sqrt(max(accuracy * (1 - accuracy), 0.05) / len(evaluation.targets))

    return Job(
        network=network,
        encoder=network.encoder,
        token_ids=np.concatenate([training.tokens.ids, evaluation.tokens.ids]),
        steps_per_epoch=shuffle.steps_per_epoch,
        batches=batches,
        loss=loss,
        evaluate=evaluate,
        prepare=prepare,
        score_to_match=score_to_match,
    )
