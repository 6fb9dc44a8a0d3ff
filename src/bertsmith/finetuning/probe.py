"""Starting the head from a linear model on the frozen encoder.

A random head spends the first epoch sending noise through the encoder. From a probe, training starts near the
score that it would otherwise end with.
"""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith.data.batching import affordable, by_length
from bertsmith.data.splits import stratified_order
from bertsmith.data.tokens import Tokens
from bertsmith.distributed.world import World
from bertsmith.finetuning.job import Baseline
from bertsmith.finetuning.lbfgs import minimize
from bertsmith.inference.predictor import run
from bertsmith.kernels.attention import send
from bertsmith.kernels.precision import computing_in
from bertsmith.model.classifier import Classifier
from bertsmith.model.packed import Packed
from bertsmith.registry import TASKS, LabelKind
from bertsmith.report.summary import describe
from bertsmith.report.terminal import progress
from bertsmith.tasks.base import Dataset
from bertsmith.tasks.head import TaskHead

log = logging.getLogger(__name__)

MOST_TOKENS = 64_000
MOST_ANSWERS = 40_000
LEAST_ROWS_PER_CLASS = 20
MOST_CLASSES = 1500  # the fit's time and memory grow with their square
RESCALING_ROWS = 256
FAR_OFF = 2  # times the squared error of the mean, which a head that knows nothing yet has too
PENALTIES = (1.0, 0.1, 0.01, 0.001)
ITERATIONS = 40


@torch.no_grad()
def start_from_probe(
    network: Classifier,
    task_head: TaskHead,
    training: Dataset,
    evaluation: Dataset,
    world: World,
    *,
    new_pooler: bool,
    seed: int,
    dtype: torch.dtype = torch.float32,
) -> Baseline:
    """The encoder computes in `dtype`."""
    sample, evaluation = _sample(training, task_head, seed), _within_memory(evaluation, seed)
    states = _states(network, sample.tokens, world, dtype)
    if new_pooler and network.pooler is not None:
        _pass_through(network.pooler, network.spec.pooler_activation, states)

    pooled = network.pool(states)  # [answers, hidden]
    mean, spread = pooled.mean(0), _spread(pooled)
    held_pooled = network.pool(_states(network, evaluation.tokens, world, dtype))
    features, held_features = (pooled - mean) / spread, (held_pooled - mean) / spread
    targets, held_targets = (send(task_head.targets(data), network.device) for data in (sample, evaluation))

    # From the strongest penalty down, each fit starts from the last, until the evaluation loss stops falling.
    weight, bias, lowest = torch.zeros_like(network.head.weight), network.head.bias.clone(), torch.inf
    for penalty in PENALTIES:
        fitted = _fit(features, lambda logits: task_head.loss(logits, targets), weight, bias, penalty)
        loss = float(replace(task_head, smoothing=0).loss(nn.functional.linear(held_features, *fitted), held_targets))
        if loss >= lowest:
            break
        (weight, bias), lowest = fitted, loss
    network.head.weight.copy_(weight / spread)
    network.head.bias.copy_(bias - network.head.weight @ mean)

    task, logits = task_head.task, nn.functional.linear(held_features, weight, bias).cpu().numpy() * task_head.unit
    metrics = task.metrics(decisions := task.decide(logits + task.tune_bias(logits, evaluation)), evaluation)
    log.info(f"The head starts from a probe on {len(sample.tokens):,} rows: {describe(metrics, most=1)}")
    return Baseline.of(task, decisions, evaluation)


@torch.no_grad()
def rescale_if_far_off(network: Classifier, task_head: TaskHead, training: Dataset, seed: int) -> None:
    """A trained regressor's head may count in other units than the file. Small steps would never get there."""
    sample = training.take(np.random.default_rng(seed).permutation(len(training.tokens))[:RESCALING_ROWS])
    found, wanted = run(network, sample.tokens)[:, 0].astype(float), sample.truth / task_head.unit
    if np.square(found - wanted).mean() > FAR_OFF * wanted.var() > 0 and found.var() > 0:
        slope, offset = np.polyfit(found - found.mean(), wanted, 1)
        network.head.weight.mul_(slope)
        network.head.bias.sub_(found.mean()).mul_(slope).add_(offset)
        log.warning("The model's values are much further from the labels than their mean is, so its head is rescaled.")


def _sample(training: Dataset, task_head: TaskHead, seed: int) -> Dataset:
    task, tokens = task_head.task, training.tokens
    order = stratified_order(training.truth if TASKS[task.name] is LabelKind.CLASS else np.zeros(len(tokens)), seed)
    if task.per_token:
        return training.take(affordable(order, tokens.answers, MOST_ANSWERS, least_rows=1))
    least_rows = LEAST_ROWS_PER_CLASS * max(len(task.labels), 2)
    return training.take(affordable(order, tokens.lengths, MOST_TOKENS, least_rows=least_rows))


def _within_memory(evaluation: Dataset, seed: int) -> Dataset:
    """All their states are held at once, so a huge evaluation file gives only a sample of its rows."""
    order = np.random.default_rng(seed).permutation(len(evaluation.tokens))
    return evaluation.take(np.sort(affordable(order, evaluation.tokens.answers, MOST_ANSWERS, least_rows=1)))


def _states(network: Classifier, tokens: Tokens, world: World, dtype: torch.dtype) -> Tensor:
    states = torch.empty(int(tokens.answers.sum()), network.spec.hidden_size, device=network.device)
    batches = by_length(tokens.lengths, most_rows=256, most_tokens=1024)
    with progress("Probing", len(batches)) as show:

        def of_batch(number: int) -> np.ndarray:
            show(number + 1, "")
            with computing_in(dtype, network.device):
                return network.states(Packed.of(tokens.take(batches[number]), network.device)).float().cpu().numpy()

        for rows, found in zip(batches, world.map(of_batch, range(len(batches))), strict=True):
            states[tokens.answers_of(rows)] = torch.from_numpy(found).to(network.device)
    return states


def _spread(x: Tensor) -> Tensor:
    """With a floor: a saturated or dead feature would get a huge weight, which the first steps turn into noise."""
    spread = x.std(0, correction=0)
    return spread.clamp(min=0.25 * float(spread.mean()) + 1e-6)


def _pass_through(pooler: nn.Linear, activation: str, states: Tensor) -> None:
    """A random pooler would blur the features. This one centres them on the straight part of its activation."""
    identity = torch.eye(states.shape[1], device=states.device)
    if pooler.bias is None:  # GELU is nearly straight around 0 too, and the norm that follows restores the scale
        pooler.weight.copy_(0.2 / _spread(states.flatten()) * identity)
        return
    scale = 0.5 / _spread(states).mean()
    pooler.weight.copy_(scale * identity)
    pooler.bias.copy_((0.0 if activation == "tanh" else 1.0) - scale * states.mean(0))


@torch.enable_grad()
def _fit(
    features: Tensor, total_loss: Callable[[Tensor], Tensor], weight: Tensor, bias: Tensor, penalty: float
) -> tuple[Tensor, Tensor]:
    def split(flat: Tensor) -> tuple[Tensor, Tensor]:
        return flat[: -len(bias)].view_as(weight), flat[-len(bias) :]

    def loss_and_gradient(flat: Tensor) -> tuple[float, Tensor]:
        weight, bias = split(flat := flat.detach().requires_grad_())
        loss = total_loss(nn.functional.linear(features, weight, bias)) / len(features)
        loss += penalty / 2 * weight.square().sum()
        return loss.item(), torch.autograd.grad(loss, flat)[0]

    return split(minimize(loss_and_gradient, torch.cat([weight.flatten(), bias]).detach(), ITERATIONS))
