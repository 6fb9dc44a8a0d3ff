"""The losses of each task, summed over the answers of a batch. A class that the model lacks counts for nothing."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from bertsmith.kernels.attention import send
from bertsmith.options import TaskName
from bertsmith.tasks.base import Labelled, Task


def _one_class(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    classes = logits.shape[1]
    return cross_entropy(
        logits, targets.clamp(max=classes), ignore_index=classes, reduction="sum", label_smoothing=smoothing
    )


def _one_class_soft(logits: Tensor, wanted: Tensor) -> Tensor:
    return cross_entropy(logits, wanted.softmax(1), reduction="sum")


def _one_class_noise(logits: Tensor, signs: Tensor) -> Tensor:
    p = logits.softmax(1)
    draw = p.sqrt() * signs
    return draw - p * draw.sum(1, keepdim=True)  # diag(p) - pp'


def _value(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    return (logits[:, 0] - targets).square().sum()


def squared_distance(logits: Tensor, wanted: Tensor) -> Tensor:
    return (logits - wanted).square().mean(1).sum()


def _any_classes(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    rows, classes = logits.shape
    slots = torch.where(targets < 0, classes, targets.clamp(max=classes)).long()  # a spare column takes the rest
    present = logits.new_zeros(rows, classes + 1).scatter_(1, slots, 1.0)[:, :-1]
    return binary_cross_entropy_with_logits(logits, present * (1 - smoothing) + smoothing / classes, reduction="sum")


def _any_classes_soft(logits: Tensor, wanted: Tensor) -> Tensor:
    return binary_cross_entropy_with_logits(logits, wanted.sigmoid(), reduction="none").mean(1).sum()


def _any_classes_noise(logits: Tensor, signs: Tensor) -> Tensor:
    p = logits.sigmoid()
    return (p * (1 - p)).sqrt() * signs


@dataclass(frozen=True)
class Loss:
    hard: Callable[[Tensor, Tensor, float], Tensor]  # against targets, with label smoothing
    soft: Callable[[Tensor, Tensor], Tensor]  # against another model's logits
    # From logits and random signs to a direction in the logits, whose covariance is their Fisher matrix.
    noise: Callable[[Tensor, Tensor], Tensor]


_ONE_CLASS = Loss(_one_class, _one_class_soft, _one_class_noise)

LOSSES: dict[TaskName, Loss] = {
    "classification": _ONE_CLASS,
    "regression": Loss(_value, squared_distance, lambda logits, signs: signs),
    "multilabel": Loss(_any_classes, _any_classes_soft, _any_classes_noise),
    "tagging": _ONE_CLASS,
}


@dataclass(frozen=True)
class Objective:
    """While it trains, a regressor counts in `unit`s, so that one rate suits prices as well as probabilities."""

    task: Task
    smoothing: float
    unit: float = 1.0
    centre: float = 0.0  # where a new head starts, in the file's own units

    @staticmethod
    def of(task: Task, training: Labelled, smoothing: float) -> "Objective":
        if task.name != "regression":
            return Objective(task, smoothing)
        # A power of two, which scales the head's weights without rounding them.
        unit = 2.0 ** round(math.log2(max(float(training.truth.std()), 1e-15)))
        return Objective(task, smoothing, unit, float(training.truth.mean()))

    @property
    def targets_per_answer(self) -> int:
        return len(self.task.labels) if self.task.name == "multilabel" else 1

    def targets(self, data: Labelled, device: torch.device) -> Tensor:
        is_value = self.task.name == "regression"
        return send((data.truth / self.unit).astype(np.float32) if is_value else data.truth, device)

    def total(self, logits: Tensor, targets: Tensor) -> Tensor:
        return LOSSES[self.task.name].hard(logits, targets, self.smoothing)
