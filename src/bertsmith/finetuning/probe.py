"""Initializes the head from a linear probe on the frozen encoder.

A random head spends the first epoch sending noise through the encoder. From a probe, training starts near the
score that it would otherwise end with.
"""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from bertsmith.data.batching import by_length, take_within
from bertsmith.data.splits import stratified_order
from bertsmith.data.tokens import Tokens
from bertsmith.distributed.world import World
from bertsmith.finetuning.excerpts import Excerpts
from bertsmith.finetuning.job import Baseline
from bertsmith.finetuning.lbfgs import minimize
from bertsmith.inference.predictor import run
from bertsmith.kernels.runtime import autocast_to, send
from bertsmith.model.classifier import Classifier
from bertsmith.model.packed import Packed
from bertsmith.registry import TASKS, LabelKind
from bertsmith.report.summary import describe
from bertsmith.report.terminal import progress
from bertsmith.tasks.base import Dataset, Task
from bertsmith.tasks.head import TaskHead

log = logging.getLogger(__name__)

MAX_TOKENS = 64_000
MAX_ANSWERS = 40_000
MIN_ROWS_PER_CLASS = 20
MAX_PROBE_CLASSES = 1500  # the fit's time and memory grow with their square
RESCALING_ROWS = 256
FAR_OFF = 2  # times the squared error of the mean, which a head that knows nothing yet has too
PENALTIES = (1.0, 0.1, 0.01, 0.001)
ITERATIONS = 40
NEW_CLASS_PENALTY = 0.01  # on features of unit length, for the summed loss
IMPRINTED_RECALL = 0.85  # more would take many texts from the old classes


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
    """Fit the head by L2-regularized regression on the encoder's states, which are computed in `dtype`."""
    if excerpts := Excerpts.of(training, task_head.task, network.spec.windows):
        training = excerpts.shortest()
    sample, evaluation = _sample(training, task_head, seed), _subsample(evaluation, task_head, seed)
    split, val_split = network.split(sample.tokens), network.split(evaluation.tokens)
    states = frozen_states(network, split.windows, world, dtype)
    if new_pooler and network.pooler is not None:
        init_pooler(network.pooler, network.spec.pooler_activation, states)

    pooled = network.pool(states)  # [answers or windows, hidden]
    mean, std = pooled.mean(0), _clamped_std(pooled)
    val_pooled = network.pool(frozen_states(network, val_split.windows, world, dtype))
    features, val_features = (pooled - mean) / std, (val_pooled - mean) / std
    targets, val_targets = (send(task_head.targets(data), network.device) for data in (sample, evaluation))

    def training_loss(logits: Tensor) -> Tensor:
        return task_head.loss(network.pool_windows(logits, split.counts), targets) / len(targets)

    def val_logits(weight: Tensor, bias: Tensor) -> Tensor:
        return network.pool_windows(nn.functional.linear(val_features, weight, bias), val_split.counts)

    # From the strongest penalty down, each fit starts from the last, until the evaluation loss stops falling.
    weight, bias, lowest = torch.zeros_like(network.head.weight), network.head.bias.clone(), torch.inf
    for penalty in PENALTIES:
        solution = fit_linear(features, training_loss, weight, bias, penalty)
        loss = float(replace(task_head, smoothing=0).loss(val_logits(*solution), val_targets))
        if loss >= lowest:
            break
        (weight, bias), lowest = solution, loss
    network.head.weight.copy_(weight / std)
    network.head.bias.copy_(bias - network.head.weight @ mean)

    task, logits = task_head.task, val_logits(weight, bias).cpu().numpy() * task_head.unit
    metrics = task.metrics(decisions := task.decide(logits + task.tune_bias(logits, evaluation)), evaluation)
    log.info(f"The head starts from a probe on {len(sample.tokens):,} rows: {describe(metrics, most=1)}")
    return Baseline.of(task, decisions, evaluation)


@torch.no_grad()
def start_new_classes(
    network: Classifier, task_head: TaskHead, training: Dataset, known: int, world: World, seed: int
) -> None:
    """Fit the head's rows after the first `known`, which stay as they are."""
    sample, head = _sample(training, task_head, seed), network.head
    split = network.split(sample.tokens)
    features = network.pool(frozen_states(network, split.windows, world, torch.float32))
    if lacks_classes(task_head.task, training):
        truth = sample.truth if len(sample.truth) == len(features) else sample.truth.repeat(split.counts, 0)
        _imprint(head, known, features, send(truth, network.device))
        return
    targets, length = send(task_head.targets(sample), network.device), features.norm(dim=1).mean()
    old_logits, start = head(features).tensor_split([known], 1)

    def loss(changes: Tensor) -> Tensor:
        logits = network.pool_windows(torch.cat([old_logits, start + changes], 1), split.counts)
        return task_head.loss(logits, targets) / len(targets)

    zeros = torch.zeros_like(head.weight[known:]), torch.zeros_like(head.bias[known:])
    weight, bias = fit_linear(features / length, loss, *zeros, NEW_CLASS_PENALTY / len(targets))
    head.weight[known:] += weight / length
    head.bias[known:] += bias


def lacks_classes(task: Task, training: Dataset) -> bool:
    """Tell whether one of the task's classes has no training row. A tagger's types count, and not their tags."""
    kinds = [label.partition("-")[2] if task.per_token else label for label in task.labels]
    return {kinds[index] for index in np.unique(training.truth).tolist() if index >= 0} != set(kinds)


def _imprint(head: nn.Linear, known: int, features: Tensor, truth: Tensor) -> None:
    """Point each new row at its class's mean, so that it wins only near there.

    A regression would also claim the texts of the old classes that it is shown no rows of.
    """
    to_beat = head(features)[:, :known].amax(1) * (truth.ndim == 1)  # with several labels a row, that is 0
    length = (head.weight[:known] - head.weight[:known].mean(0)).norm(dim=1).mean()
    for new in range(known, len(head.bias)):
        own = (truth.reshape(len(truth), -1) == new).any(1)
        if own.any():
            rows, distinct = features[own], features[own].unique(dim=0)
            mean = distinct.mean(0)
            # A row is nearer to a mean that it is part of than a new text will be.
            others = mean + (mean - rows) / max(1, len(distinct) - 1)
            slope = length / mean.norm().clamp(min=1e-6)
            logits = rows @ head.weight[new] + slope * (rows * others).sum(1)
            head.weight[new] += slope * mean
            head.bias[new] = (to_beat[own] - logits).quantile(IMPRINTED_RECALL)


@torch.no_grad()
def rescale_if_far_off(network: Classifier, task_head: TaskHead, training: Dataset, seed: int) -> None:
    """Rescale a trained regression head whose units differ from the labels'. Small steps would never get there."""
    sample = training.take(np.random.default_rng(seed).permutation(len(training.tokens))[:RESCALING_ROWS])
    predicted, target = run(network, sample.tokens)[:, 0].astype(float), sample.truth / task_head.unit
    if np.square(predicted - target).mean() > FAR_OFF * target.var() > 0 and predicted.var() > 0:
        slope, offset = np.polyfit(predicted - predicted.mean(), target, 1)
        network.head.weight.mul_(slope)
        network.head.bias.sub_(predicted.mean()).mul_(slope).add_(offset)
        log.warning("The model's values are much further from the labels than their mean is, so its head is rescaled.")


def _sample(training: Dataset, task_head: TaskHead, seed: int) -> Dataset:
    """Draw the rows to fit on, stratified by class."""
    task, tokens = task_head.task, training.tokens
    order = stratified_order(training.truth if TASKS[task.name] is LabelKind.CLASS else np.zeros(len(tokens)), seed)
    if task.listwise:
        order = task.shuffle(training, 1, seed).order(0)
    if task.per_token:
        return training.take(take_within(order, tokens.answers, MAX_ANSWERS, min_rows=1))
    min_rows = MIN_ROWS_PER_CLASS * max(len(task.labels), 2)
    return training.take(take_within(order, tokens.lengths, MAX_TOKENS, min_rows=min_rows))


def _subsample(evaluation: Dataset, task_head: TaskHead, seed: int) -> Dataset:
    """Subsample a huge validation set, since all its states are held at once."""
    order = np.random.default_rng(seed).permutation(len(evaluation.tokens))
    if task_head.task.listwise:
        order = task_head.task.shuffle(evaluation, 1, seed).order(0)
    return evaluation.take(np.sort(take_within(order, evaluation.tokens.answers, MAX_ANSWERS, min_rows=1)))


def frozen_states(network: Classifier, tokens: Tokens, world: World, dtype: torch.dtype) -> Tensor:
    """Compute the states that the head reads, [answers, hidden]."""
    states = torch.empty(int(tokens.answers.sum()), network.spec.hidden_size, device=network.device)
    batches = by_length(tokens.lengths, max_rows=256, max_tokens=1024)
    with progress("Encoding", len(batches)) as show:

        def encode(number: int) -> np.ndarray:
            show(number + 1, "")
            with autocast_to(dtype, network.device):
                return network.states(Packed.of(tokens.take(batches[number]), network.device)).float().cpu().numpy()

        for rows, batch_states in zip(batches, world.map(encode, range(len(batches))), strict=True):
            states[tokens.answer_indices(rows)] = torch.from_numpy(batch_states).to(network.device)
    return states


def _clamped_std(x: Tensor) -> Tensor:
    """Return each feature's std with a floor, or a dead feature would get a huge weight that amplifies noise."""
    std = x.std(0, correction=0)
    return std.clamp(min=0.25 * float(std.mean()) + 1e-6)


def init_pooler(pooler: nn.Linear, activation: str, states: Tensor) -> None:
    """Initialize a new pooler near the identity, on the linear part of its activation. A random one blurs features."""
    identity = torch.eye(states.shape[1], device=states.device)
    if pooler.bias is None:  # GELU is nearly straight around 0 too, and the norm that follows restores the scale
        pooler.weight.copy_(0.2 / _clamped_std(states.flatten()) * identity)
        return
    scale = 0.5 / _clamped_std(states).mean()
    pooler.weight.copy_(scale * identity)
    pooler.bias.copy_((0.0 if activation == "tanh" else 1.0) - scale * states.mean(0))


@torch.enable_grad()
def fit_linear(
    features: Tensor, mean_loss: Callable[[Tensor], Tensor], weight: Tensor, bias: Tensor, penalty: float
) -> tuple[Tensor, Tensor]:
    """Fit a linear layer by L-BFGS from `weight` and `bias`, with an L2 penalty."""

    def split(flat: Tensor) -> tuple[Tensor, Tensor]:
        return flat[: -len(bias)].view_as(weight), flat[-len(bias) :]

    def loss_and_gradient(flat: Tensor) -> tuple[float, Tensor]:
        weight, bias = split(flat := flat.detach().requires_grad_())
        loss = mean_loss(nn.functional.linear(features, weight, bias))
        loss += penalty / 2 * weight.square().sum()
        return loss.item(), torch.autograd.grad(loss, flat)[0]

    return split(minimize(loss_and_gradient, torch.cat([weight.flatten(), bias]).detach(), ITERATIONS))
