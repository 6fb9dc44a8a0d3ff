"""A softmax over the classes, trained by cross-entropy."""

import math
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor
from torch.nn.functional import cross_entropy

from bertsmith.tasks.base import NO_CLASS
from bertsmith.tasks.head import TaskHead

if TYPE_CHECKING:
    from bertsmith.onnx_export.graph import Graph


class ClassificationHead(TaskHead):
    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Compute the cross-entropy. A text that is out of scope is pulled towards an even distribution."""
        classes, has_none = logits.shape[1], targets == NO_CLASS
        known = targets.clamp(max=classes).masked_fill(has_none, classes)
        loss = cross_entropy(logits, known, ignore_index=classes, reduction="sum", label_smoothing=self.smoothing)
        if not self.task.can_abstain:
            return loss
        return loss + ((logits.logsumexp(1) - logits.mean(1) - math.log(classes)) * has_none).sum()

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
