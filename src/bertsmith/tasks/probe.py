"""Starting the head from a logistic regression on the frozen encoder.

A random head spends the first epoch sending noise through the encoder. From a probe, training starts near the
accuracy that it would otherwise end with.
"""

import logging

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from bertsmith.data.order import affordable, by_length
from bertsmith.data.splits import stratified_order
from bertsmith.data.tokens import Tokens
from bertsmith.model.classifier import Classifier
from bertsmith.model.packed import Packed
from bertsmith.report.terminal import progress
from bertsmith.tasks.classification import Labelled

log = logging.getLogger(__name__)

MOST_TOKENS = 160_000
LEAST_ROWS_PER_CLASS = 20
PENALTIES = (1.0, 0.1, 0.01, 0.001)
ITERATIONS = 40


@torch.no_grad()
def start_from_probe(
    network: Classifier, training: Labelled, evaluation: Labelled, *, new_pooler: bool, smoothing: float, seed: int
) -> None:
    order = stratified_order(training.targets, seed)
    least_rows = LEAST_ROWS_PER_CLASS * network.head.out_features
    rows = affordable(order, training.tokens.lengths, MOST_TOKENS, least_rows=least_rows)
    states = _first_states(network, training.tokens.take(rows))
    if new_pooler:
        _pass_through(network, states)

    pooled = network.pool(states)  # [rows, hidden]
    mean, spread = pooled.mean(0), _spread(pooled)
    features, targets = (pooled - mean) / spread, torch.from_numpy(training.targets[rows]).to(network.device)
    held_features = (network.pool(_first_states(network, evaluation.tokens)) - mean) / spread
    held_targets = torch.from_numpy(evaluation.targets).to(network.device)

    # From the strongest penalty down, each fit starts from the last, until the evaluation loss stops falling.
    weight, bias, lowest = torch.zeros_like(network.head.weight), torch.zeros_like(network.head.bias), torch.inf
    for penalty in PENALTIES:
        fitted = _fit(features, targets, weight, bias, penalty, smoothing)
        logits = torch.nn.functional.linear(held_features, *fitted)
        loss = float(cross_entropy(logits, held_targets, ignore_index=-1))
        if loss >= lowest:
            break
        (weight, bias), lowest, accuracy = fitted, loss, (logits.argmax(1) == held_targets).float().mean()
    network.head.weight.copy_(weight / spread)
    network.head.bias.copy_(bias - network.head.weight @ mean)
    log.info(f"The head starts from a probe on {len(rows):,} rows: accuracy {accuracy:.2%}")


def _first_states(network: Classifier, tokens: Tokens) -> Tensor:
    states = torch.empty(len(tokens), network.spec.hidden_size, device=network.device)
    batches = by_length(tokens.lengths, most_rows=256, most_tokens=1024)
    with progress("Probing", len(batches)) as show:
        for done, rows in enumerate(batches, start=1):
            states[rows] = network.encoder(Packed.of(tokens.take(rows), network.device), first_only=True)
            show(done, "")
    return states


def _spread(x: Tensor) -> Tensor:
    """With a floor: a saturated or dead feature would get a huge weight, which the first steps turn into noise."""
    spread = x.std(0, correction=0)
    return spread.clamp(min=0.25 * float(spread.mean()) + 1e-6)


def _pass_through(network: Classifier, states: Tensor) -> None:
    """A random pooler would blur the features. This one centres them on the straight part of its activation."""
    scale = 0.5 / _spread(states).mean()
    network.pooler.weight.copy_(scale * torch.eye(states.shape[1], device=states.device))
    centre = 0.0 if network.spec.pooler_activation == "tanh" else 1.0
    network.pooler.bias.copy_(centre - scale * states.mean(0))


@torch.enable_grad()
def _fit(
    features: Tensor, targets: Tensor, weight: Tensor, bias: Tensor, penalty: float, smoothing: float
) -> tuple[Tensor, Tensor]:
    weight, bias = weight.clone().requires_grad_(), bias.clone().requires_grad_()
    solver = torch.optim.LBFGS([weight, bias], max_iter=ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        solver.zero_grad()
        logits = torch.nn.functional.linear(features, weight, bias)
        loss = cross_entropy(logits, targets, label_smoothing=smoothing) + penalty / 2 * weight.square().sum()
        loss.backward()
        return loss

    solver.step(objective)
    return weight.detach(), bias.detach()
