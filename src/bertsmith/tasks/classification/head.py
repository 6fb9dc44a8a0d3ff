"""A softmax over the classes, trained by cross-entropy."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor
from torch.nn.functional import cross_entropy

from bertsmith.tasks.head import TaskHead

if TYPE_CHECKING:
    from bertsmith.onnx_export.graph import Graph


class ClassificationHead(TaskHead):
    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        classes = logits.shape[1]
        return cross_entropy(
            logits, targets.clamp(max=classes), ignore_index=classes, reduction="sum", label_smoothing=self.smoothing
        )

    @staticmethod
    def soft_loss(logits: Tensor, teacher_logits: Tensor) -> Tensor:
        losses = partial(cross_entropy, target=teacher_logits.softmax(1), reduction="sum")
        return losses(logits) - losses(teacher_logits)

    @staticmethod
    def fisher_noise(logits: Tensor, signs: Tensor) -> Tensor:
        p = logits.softmax(1)
        draw = p.sqrt() * signs
        return draw - p * draw.sum(1, keepdim=True)  # diag(p) - pp'

    @staticmethod
    def doubt(outputs: Tensor) -> Tensor:
        """Return 1 less the margin between the two likeliest classes."""
        first, second = outputs.softmax(1).topk(2).values.T
        return 1 - (first - second)

    @staticmethod
    def write_doubt(graph: "Graph", outputs: str) -> str:
        node = graph.node
        likeliest = node("TopK", node("Softmax", outputs), [2])
        return node("Sub", np.float32(1), node("MatMul", likeliest, np.array([1, -1], np.float32)))


HEAD = ClassificationHead
