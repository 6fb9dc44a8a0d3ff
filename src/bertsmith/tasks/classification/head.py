"""A softmax over the classes, trained by cross-entropy."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from bertsmith.tasks.head import TaskHead


class ClassificationHead(TaskHead):
    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        classes = logits.shape[1]
        return cross_entropy(
            logits, targets.clamp(max=classes), ignore_index=classes, reduction="sum", label_smoothing=self.smoothing
        )

    @staticmethod
    def soft_loss(logits: Tensor, teacher_logits: Tensor) -> Tensor:
        return cross_entropy(logits, teacher_logits.softmax(1), reduction="sum")

    @staticmethod
    def fisher_noise(logits: Tensor, signs: Tensor) -> Tensor:
        p = logits.softmax(1)
        draw = p.sqrt() * signs
        return draw - p * draw.sum(1, keepdim=True)  # diag(p) - pp'


HEAD = ClassificationHead
