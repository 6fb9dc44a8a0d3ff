"""The loss against a teacher's logits, summed over the answers of a batch."""

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from bertsmith.compression.recipe import Distillation
from bertsmith.options import TaskName


def soft_total(logits: Tensor, wanted: Tensor, task: TaskName, settings: Distillation) -> Tensor:
    """The squared temperature keeps the gradient's size from depending on it (Hinton et al. 2015)."""
    if task == "regression" or settings.soft_loss == "mse":
        return (logits - wanted).square().mean(1).sum()
    heat = settings.temperature
    if task == "multilabel":
        each = binary_cross_entropy_with_logits(logits / heat, (wanted / heat).sigmoid(), reduction="none")
        return heat**2 * each.mean(1).sum()
    return heat**2 * cross_entropy(logits / heat, (wanted / heat).softmax(1), reduction="sum")
