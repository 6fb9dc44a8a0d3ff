"""A sigmoid for each label, trained by binary cross-entropy."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from bertsmith.tasks.head import TaskHead

if TYPE_CHECKING:
    from bertsmith.onnx_export.graph import Graph


DOUBT_SHARPNESS = 2.0  # many labels that are each far from their threshold must not outweigh one that is near


class MultilabelHead(TaskHead):
    @property
    def targets_per_answer(self) -> int:
        return len(self.task.labels)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        rows, classes = logits.shape
        slots = torch.where(targets < 0, classes, targets.clamp(max=classes)).long()  # a spare column takes the rest
        present = logits.new_zeros(rows, classes + 1).scatter_(1, slots, 1.0)[:, :-1]
        smoothed = present * (1 - self.smoothing) + self.smoothing / classes
        return binary_cross_entropy_with_logits(logits, smoothed, reduction="sum")

    @staticmethod
    def soft_loss(logits: Tensor, teacher_logits: Tensor) -> Tensor:
        losses = partial(binary_cross_entropy_with_logits, target=teacher_logits.sigmoid(), reduction="none")
        return (losses(logits) - losses(teacher_logits)).mean(1).sum()

    @staticmethod
    def fisher_noise(logits: Tensor, signs: Tensor) -> Tensor:
        p = logits.sigmoid()
        return (p * (1 - p)).sqrt() * signs

    @staticmethod
    def doubt(outputs: Tensor) -> Tensor:
        """Sum over the labels how near each is to its threshold."""
        return (-DOUBT_SHARPNESS * outputs.abs()).sigmoid().sum(1)

    @staticmethod
    def write_doubt(graph: "Graph", outputs: str) -> str:
        node = graph.node
        nearness = node("Sigmoid", node("Mul", node("Abs", outputs), np.float32(-DOUBT_SHARPNESS)))
        return node("ReduceSum", nearness, [1], keepdims=0)


HEAD = MultilabelHead
