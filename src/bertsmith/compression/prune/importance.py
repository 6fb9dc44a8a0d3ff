"""Scores heads and neurons by Fisher information, and chooses how many each sublayer keeps.

A unit's gate scales its deviation from its mean, not its value: once the unit is gone, the bias supplies the mean.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from bertsmith.compression.prune.calibration import Calibration
from bertsmith.compression.prune.latency import WIDTH_STEP, LatencyTable
from bertsmith.model.classifier import Classifier
from bertsmith.model.packed import Packed
from bertsmith.registry import TaskName
from bertsmith.report.terminal import progress
from bertsmith.tasks.head import head_class

BATCHES_FOR_MEANS = 6
TEMPERATURE = 4.0


def score_units(network: Classifier, calibration: Calibration, seed: int) -> list[Tensor]:
    """Score each head and neuron. Return one tensor for each sublayer, from the bottom up."""
    sublayers = [sublayer for sublayer, _ in network.encoder.sublayers()]
    means = _mean_activations(network, calibration[:: max(1, len(calibration) // BATCHES_FOR_MEANS)])
    scores = [torch.zeros(sublayer.units, device=network.device) for sublayer in sublayers]
    generator = torch.Generator().manual_seed(seed)
    with progress("Scoring heads and neurons", len(calibration)) as show:
        for done, batch in enumerate(calibration, start=1):
            with torch.enable_grad():
                logits, activations = _forward(network, batch)
                gradients = torch.autograd.grad(
                    logits, activations, _direction(network.task, logits.detach(), generator)
                )
            for score, mean, activation, gradient in zip(scores, means, activations, gradients, strict=True):
                if len(score):
                    gate_gradient = ((activation.detach() - mean) * gradient).unflatten(1, (len(score), -1)).sum(2)
                    if len(gate_gradient) > len(batch.first):  # [tokens, units] to [rows, units]
                        gate_gradient = batch.sums(gate_gradient)
                    score += gate_gradient.square().sum(0)
            show(done, "")
    return [score.cpu() for score in scores]


def _forward(network: Classifier, batch: Packed) -> tuple[Tensor, list[Tensor]]:
    """Return the logits, and the activations of each sublayer's units."""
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
    """Draw a random direction in the logits, whose covariance is their Fisher matrix. It needs no labels.

    A tuned model is sure of nearly every row that it has seen. The temperature lets all of them count.
    """
    signs = (2.0 * torch.randint(2, logits.shape, generator=generator) - 1).to(logits.device)
    return head_class(task).fisher_noise(logits / TEMPERATURE, signs)


Sizes = tuple[int, ...]  # per sublayer from the bottom up: heads, neurons, heads, ...

TICKS = 2000  # the knapsack's resolution: the unpruned model takes this many


def select_sizes(scores: Sequence[Tensor], table: LatencyTable, share: float, max_heads: int) -> Sizes:
    """Choose the sizes that keep the most importance in `share` of the time, and always keep the best head.

    A sublayer costs some time by being there at all, so this is a knapsack, and is solved exactly.
    """
    unpruned = tuple(map(len, scores))
    if not any(unpruned):
        return unpruned
    # Without any head, a classifier never sees the text and gives every row the same answer.
    with_heads = [index for index in range(0, len(scores), 2) if unpruned[index]]
    best_head = max(with_heads, key=lambda index: float(scores[index].max()), default=None)
    tick, options = table.total(unpruned) / TICKS, []
    for index, score in enumerate(scores):
        largest, step = (len(score), WIDTH_STEP) if index % 2 else (min(len(score), max_heads), 1)
        sizes = np.union1d(np.arange(int(index == best_head), largest, step), [largest])
        ticks = np.ceil(table.seconds(index, len(scores), sizes) / tick).astype(int)
        kept = np.append(0, score.double().sort(descending=True).values.cumsum(0))[sizes]
        options.append((sizes, ticks - ticks[0], kept))
    spent = table.total([sizes[0] for sizes, _, _ in options]) / tick
    budget = max(0, int(share * TICKS - spent)) if share < 1 else TICKS + len(scores)  # each is rounded up

    best, choices = np.zeros(budget + 1), []  # the most importance that the sublayers so far can keep in each time
    for _, ticks, kept in options:
        left = np.arange(budget + 1) - ticks[:, None]  # [sizes, times]
        outcomes = np.where(left >= 0, best[left.clip(0)] + kept[:, None], -np.inf)
        best = outcomes.max(0)
        choices.append(outcomes.argmax(0))
    chosen = []
    for (sizes, ticks, _), choice in zip(reversed(options), reversed(choices), strict=True):
        chosen.append(int(sizes[choice[budget]]))
        budget -= ticks[choice[budget]]
    return tuple(reversed(chosen))
