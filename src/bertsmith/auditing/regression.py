"""Out-of-sample logits from a linear model on each view of the rows, and their blend."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import linear

from bertsmith.finetuning.lbfgs import minimize
from bertsmith.finetuning.probe import fit_linear
from bertsmith.tasks.head import TaskHead

ITERATIONS = 25

# Given which answers are fitted on, a view returns the features of all [answers, features], dense or sparse.
View = Callable[[np.ndarray], np.ndarray | sparse.csr_matrix]


@dataclass(frozen=True)
class Folds:
    """Which answers are predicted together, and which may be learned from."""

    held: Sequence[np.ndarray]  # the indices of each fold's answers
    distinct: np.ndarray  # [answers]: False in a repeated row, whose copies would outvote the texts that resemble it


def cross_fit(view: View, penalty: float, targets: np.ndarray, folds: Folds, head: TaskHead) -> Tensor:
    """Give each fold the logits [answers, outputs] of a model that is fitted on the others.

    `penalty` stands beside the summed loss, so it counts for less the more rows there are.
    """
    logits = torch.empty(len(targets), len(head.task.labels))
    for held in folds.held:
        fitted = folds.distinct.copy()
        fitted[held] = False
        features = view(fitted)
        weight, bias = _fit(_as_tensor(features[fitted]), torch.from_numpy(targets[fitted]), head, penalty)
        logits[held] = linear(_as_tensor(features[held]), weight, bias)
    return logits


def _fit(features: Tensor, targets: Tensor, head: TaskHead, penalty: float) -> tuple[Tensor, Tensor]:
    count, outputs = len(targets), len(head.task.labels)
    start = torch.zeros(outputs, features.shape[1]), torch.full([outputs], head.centre / head.unit)
    return fit_linear(features, lambda logits: head.loss(logits, targets) / count, *start, penalty / count)


def _as_tensor(features: np.ndarray | sparse.csr_matrix) -> Tensor:
    if isinstance(features, np.ndarray):
        return torch.from_numpy(features)
    features.sort_indices()
    with warnings.catch_warnings(action="ignore"):  # that the layout is in beta
        return torch.sparse_csr_tensor(features.indptr, features.indices, features.data, features.shape)


def blend(views: Sequence[Tensor], targets: np.ndarray, fitted: np.ndarray, head: TaskHead) -> np.ndarray:
    """Weigh the views' logits so that they best predict the `fitted` answers, which also calibrates them."""
    stacked = torch.stack(list(views), -1)  # [answers, outputs, views]
    centre = stacked.mean((0, 2))  # [outputs]
    stacked -= centre[:, None]
    chosen, known = stacked[fitted], torch.from_numpy(targets[fitted])

    def mix(logits: Tensor, flat: Tensor) -> Tensor:
        # No weight is negative: where nothing can be learned, held-out logits lean against the held-out labels.
        return logits @ flat[2:].square() + centre * flat[0] + flat[1]

    @torch.enable_grad()
    def loss_and_gradient(flat: Tensor) -> tuple[float, Tensor]:
        loss = head.loss(mix(chosen, flat := flat.detach().requires_grad_()), known) / len(known)
        return loss.item(), torch.autograd.grad(loss, flat)[0]

    best = minimize(loss_and_gradient, torch.tensor([1, 0, *[len(views) ** -0.5] * len(views)]), ITERATIONS)
    return mix(stacked, best).numpy()
