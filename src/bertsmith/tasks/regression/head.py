"""One output, trained by squared error."""

import math
from typing import TYPE_CHECKING, Self

import numpy as np
from torch import Tensor

from bertsmith.tasks.base import Dataset, Task
from bertsmith.tasks.head import TaskHead, squared_distance

if TYPE_CHECKING:
    from bertsmith.onnx_export.graph import Graph


ERROR_WEIGHT = 0.5


class RegressionHead(TaskHead):
    extra_outputs = 1  # the error that a student expects of its value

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

    def student_loss(self, outputs: Tensor, teacher_logits: Tensor, temperature: float) -> Tensor:
        errors = outputs[:, 0] - teacher_logits[:, 0]
        return (errors.square() + ERROR_WEIGHT * (outputs[:, 1] - errors.detach().abs()).square()).sum()

    @staticmethod
    def doubt(outputs: Tensor) -> Tensor:
        return outputs[:, 1]

    @staticmethod
    def write_doubt(graph: "Graph", outputs: str) -> str:
        return graph.node("Gather", outputs, 1, axis=1)


HEAD = RegressionHead
