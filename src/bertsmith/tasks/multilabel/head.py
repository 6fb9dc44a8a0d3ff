"""A sigmoid for each label, trained by binary cross-entropy."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from bertsmith.tasks.head import TaskHead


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
        return binary_cross_entropy_with_logits(logits, teacher_logits.sigmoid(), reduction="none").mean(1).sum()

    @staticmethod
    def fisher_noise(logits: Tensor, signs: Tensor) -> Tensor:
        p = logits.sigmoid()
        return (p * (1 - p)).sqrt() * signs


HEAD = MultilabelHead
