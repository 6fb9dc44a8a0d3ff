"""Out-of-sample logits from a linear model on each view of the rows, and their blend."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bertsmith.finetuning.lbfgs import minimize
from bertsmith.tasks.head import TaskHead

ITERATIONS = 25
BIAS_SCALE = 0.3


def cross_fit(features: Any, penalty: float, targets: np.ndarray, folds: np.ndarray, head: TaskHead) -> np.ndarray:
    """Give each fold the logits [answers, outputs] of a model that is fitted on the others."""
    logits = np.empty((len(folds), len(head.task.labels)), np.float32)
    for fold in np.unique(folds):
        held = folds == fold
        weight, bias = _fit(features[~held], torch.from_numpy(targets[~held]), head, penalty)
        logits[held] = features[held] @ weight + bias
    return logits


def _fit(features: Any, targets: Tensor, head: TaskHead, penalty: float) -> tuple[np.ndarray, np.ndarray]:
    outputs, start = len(head.task.labels), np.float32(head.centre / head.unit)

    def split(flat: Tensor) -> tuple[np.ndarray, np.ndarray]:
        return flat[:-outputs].view(-1, outputs).numpy(), start + BIAS_SCALE * flat[-outputs:].numpy()

    def loss_and_gradient(flat: Tensor) -> tuple[float, Tensor]:
        weight, bias = split(flat)
        logits = torch.from_numpy(features @ weight + bias).requires_grad_()
        loss = head.loss(logits, targets)
        gradient = torch.autograd.grad(loss, logits)[0].numpy()
        parts = [(features.T @ gradient + penalty * weight).ravel(), BIAS_SCALE * gradient.sum(0)]
        return loss.item() + penalty / 2 * float(np.vdot(weight, weight)), torch.from_numpy(np.concatenate(parts))

    return split(minimize(loss_and_gradient, torch.zeros((features.shape[1] + 1) * outputs), ITERATIONS))


def blend(views: Sequence[np.ndarray], targets: np.ndarray, fitted: np.ndarray, head: TaskHead) -> np.ndarray:
    """Weigh the views' logits so that they best predict the `fitted` answers, which also calibrates them."""
    stacked = torch.from_numpy(np.stack(views, -1))  # [answers, outputs, views]
    centre = stacked.mean((0, 2))  # [outputs]
    stacked -= centre[:, None]
    chosen, known = stacked[fitted], torch.from_numpy(targets[fitted])

    def mix(logits: Tensor, flat: Tensor) -> Tensor:
        # No weight is negative: where nothing can be learned, held-out logits lean against the held-out labels.
        return logits @ flat[2:].square() + centre * flat[0] + flat[1]

    def loss_and_gradient(flat: Tensor) -> tuple[float, Tensor]:
        loss = head.loss(mix(chosen, flat := flat.detach().requires_grad_()), known) / len(known)
        return loss.item(), torch.autograd.grad(loss, flat)[0]

    best = minimize(loss_and_gradient, torch.tensor([1, 0, *[len(views) ** -0.5] * len(views)]), ITERATIONS)
    return mix(stacked, best).numpy()
