"""One output, trained by a softmax over each query's candidates (ListNet: Cao et al. 2007)."""

from typing import Self

import numpy as np
import torch
from torch import Tensor

from bertsmith.tasks.base import Dataset, Task
from bertsmith.tasks.regression.head import RegressionHead

# A teacher's logits are in standard deviations here. At this many times that, a softmax has its weight on the few best.
ORDER_SHARPNESS = 2.0


class RankingHead(RegressionHead):
    """A query's rows stand together in a batch. `soft_loss` keeps a teacher's scale, and `order_loss` its order."""

    @classmethod
    def for_data(cls, task: Task, training: Dataset, smoothing: float) -> Self:
        """Take the unit from a teacher's logits. Grades say nothing of the logits' size."""
        are_grades = np.issubdtype(training.truth.dtype, np.integer)
        return cls(task, smoothing) if are_grades else super().for_data(task, training, smoothing)

    def count_targets(self, data: Dataset, rows: np.ndarray) -> int:
        return len(np.unique(data.example_ids[rows]))

    def targets(self, data: Dataset) -> np.ndarray:
        """Return each row's grade, and the number of its query within the batch [rows, 2]."""
        return np.stack([data.truth, np.unique(data.example_ids, return_inverse=True)[1]], 1)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Sum each query's divergence from its grades, as shares of their total. One with no positive adds nothing."""
        gains, queries = targets[:, 0].float(), targets[:, 1]
        total, size = _sums(gains, queries), _sums(torch.ones_like(gains), queries)
        shares = (1 - self.smoothing) * gains / total.clamp(min=1) + self.smoothing * (total > 0) / size
        return (shares.xlogy(shares) - shares * _log_softmax(logits[:, 0].float() * self.unit, queries)).sum()

    def order_loss(self, logits: Tensor, teacher_logits: Tensor, examples: Tensor) -> Tensor:
        queries = (examples != examples.roll(1)).cumsum(0) % len(examples)
        own, wanted = (_log_softmax(ORDER_SHARPNESS * each[:, 0].float(), queries) for each in (logits, teacher_logits))
        # A query counts once for each of its rows, by whose number the distillation loss is divided.
        return (_sums(torch.ones_like(own), queries) * wanted.exp() * (wanted - own)).sum()


def _sums(values: Tensor, queries: Tensor) -> Tensor:
    """Give each row the sum over its query's rows."""
    return torch.zeros_like(values).index_add(0, queries, values)[queries]


def _log_softmax(scores: Tensor, queries: Tensor) -> Tensor:
    highest = torch.zeros_like(scores).scatter_reduce(0, queries, scores.detach(), "amax", include_self=False)
    shifted = scores - highest[queries]
    return shifted - _sums(shifted.exp(), queries).log()


HEAD = RankingHead
