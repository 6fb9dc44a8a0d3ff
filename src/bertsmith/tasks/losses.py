"""The loss of each task, summed over the answers of a batch. A class that the model lacks counts for nothing."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from bertsmith.kernels.attention import send
from bertsmith.options import TaskName
from bertsmith.scoring.task import Labelled, Task


def _one_class(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    classes = logits.shape[1]
    return cross_entropy(
        logits, targets.clamp(max=classes), ignore_index=classes, reduction="sum", label_smoothing=smoothing
    )


def _value(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    return (logits[:, 0] - targets).square().sum()


def _any_classes(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    rows, classes = logits.shape
    slots = torch.where(targets < 0, classes, targets.clamp(max=classes)).long()  # a spare column takes the rest
    present = logits.new_zeros(rows, classes + 1).scatter_(1, slots, 1.0)[:, :-1]
    return binary_cross_entropy_with_logits(logits, present * (1 - smoothing) + smoothing / classes, reduction="sum")


LOSSES: dict[TaskName, Callable[[Tensor, Tensor, float], Tensor]] = {
    "classification": _one_class,
    "regression": _value,
    "multilabel": _any_classes,
    "tagging": _one_class,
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
        return LOSSES[self.task.name](logits, targets, self.smoothing)
