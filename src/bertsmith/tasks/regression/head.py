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

    @staticmethod
    def pool_windows(logits: Tensor, present: Tensor) -> Tensor:
        """Average the windows' mean, highest and lowest value: a deciding window may pull either way, in any unit."""
        mean = (logits * present).sum(1) / present.sum(1)
        return mean + (logits.amax(1) - mean + (logits.amin(1) - mean)) / 3

    @staticmethod
    def write_pool_windows(graph: "Graph", logits: str, present: str) -> str:
        node = graph.node
        total, count = (node("ReduceSum", each, [1], keepdims=0) for each in (node("Mul", logits, present), present))
        mean = node("Div", total, count)
        extremes = (node("Sub", node(each, logits, [1], keepdims=0), mean) for each in ("ReduceMax", "ReduceMin"))
        return node("Add", mean, node("Div", node("Add", *extremes), np.float32(3)))


HEAD = RegressionHead
