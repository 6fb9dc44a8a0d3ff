"""How much each head and neuron matters: the Fisher information of a gate on it (Kwon et al. 2022).

The gate scales a unit's deviation from its mean, not its value: once the unit is gone, the bias supplies the mean.
"""

import torch
from torch import Tensor

from bertsmith.compression.calibration import Calibration
from bertsmith.model.classifier import Classifier
from bertsmith.model.packed import Packed
from bertsmith.options import TaskName
from bertsmith.report.terminal import progress
from bertsmith.tasks.losses import LOSSES

BATCHES_FOR_MEANS = 6
TEMPERATURE = 4.0


def unit_scores(network: Classifier, task: TaskName, calibration: Calibration, seed: int) -> list[Tensor]:
    """Per sublayer from the bottom up, one score for each unit."""
    sublayers = [sublayer for sublayer, _ in network.encoder.sublayers()]
    means = _mean_activations(network, calibration[:: max(1, len(calibration) // BATCHES_FOR_MEANS)])
    scores = [torch.zeros(sublayer.units, device=network.device) for sublayer in sublayers]
    generator = torch.Generator().manual_seed(seed)
    with progress("Scoring heads and neurons", len(calibration)) as show:
        for done, batch in enumerate(calibration, start=1):
            with torch.enable_grad():
                logits, activations = _forward(network, batch)
                gradients = torch.autograd.grad(logits, activations, _direction(task, logits.detach(), generator))
            for score, mean, activation, gradient in zip(scores, means, activations, gradients, strict=True):
                if len(score):
                    slope = ((activation.detach() - mean) * gradient).unflatten(1, (len(score), -1)).sum(2)
                    if len(slope) > len(batch.first):  # [tokens, units] to [rows, units]
                        slope = batch.sums(slope)
                    score += slope.square().sum(0)
            show(done, "")
    return [score.cpu() for score in scores]


def _forward(network: Classifier, batch: Packed) -> tuple[Tensor, list[Tensor]]:
    hidden, activations = network.encoder.embeddings(batch).detach().requires_grad_(), []
    for sublayer, first_only in network.encoder.sublayers():
        residual, units = sublayer.expand(hidden, batch, first_only)
        activations.append(units)
        hidden = sublayer.merge(residual, units)
    return network.after_layers(hidden, batch), activations


@torch.no_grad()
def _mean_activations(network: Classifier, batches: Calibration) -> list[Tensor]:
    means = [[activation.mean(0) for activation in _forward(network, batch)[1]] for batch in batches]
    return [torch.stack(of_sublayer).mean(0) for of_sublayer in zip(*means, strict=True)]


def _direction(task: TaskName, logits: Tensor, generator: torch.Generator) -> Tensor:
    """A random direction in the logits, whose covariance is their Fisher matrix. It needs no labels.

    A tuned model is sure of nearly every row that it has seen. The temperature lets all of them count.
    """
    signs = (2.0 * torch.randint(2, logits.shape, generator=generator) - 1).to(logits.device)
    return LOSSES[task].noise(logits / TEMPERATURE, signs)
