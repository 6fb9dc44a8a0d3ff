"""One output, trained by squared error."""

import math
from typing import Self

import numpy as np
from torch import Tensor

from bertsmith.tasks.base import Dataset, Task
from bertsmith.tasks.head import TaskHead, squared_distance


class RegressionHead(TaskHead):
    @classmethod
    def for_data(cls, task: Task, training: Dataset, smoothing: float) -> Self:
        """Count in about standard deviations, so that one learning rate suits prices as well as probabilities."""
        # A power of two, which scales the head's weights without rounding them.
        unit = 2.0 ** round(math.log2(max(float(training.truth.std()), 1e-15)))
        return cls(task, smoothing, unit, float(training.truth.mean()))

    def targets(self, data: Dataset) -> np.ndarray:
        return (data.truth / self.unit).astype(np.float32)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return (logits[:, 0] - targets).square().sum()

    soft_loss = staticmethod(squared_distance)

    @staticmethod
    def fisher_noise(logits: Tensor, signs: Tensor) -> Tensor:
        return signs


HEAD = RegressionHead
