"""Linear heads on an encoder's features: from labelled rows, with unlabelled ones, or from the classes' names."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, normalize, one_hot

from bertsmith.finetuning.probe import fit_linear

INVERSE_PENALTY = 100  # scikit-learn's C, for features of unit length
ROUNDS, NEIGHBOURS = 2, 5
SURE_SHARE = 0.8  # of the rows that a class is given
NAME_ROUNDS, NAME_NEIGHBOURS = 3, 10
NAME_SCALE = 20  # from cosines to logits
NAME_WEIGHT = 3  # in rows
SHRINKAGE = 0.9
DISCRIMINANT_TEMPERATURE = 4  # it takes the features to be Gaussian, and is far too sure
ROWS_PER_NEIGHBOUR = 8
BLOCK_ROWS = 1024


@dataclass(frozen=True)
class Regression:
    weight: Tensor  # [classes, features]
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return linear(features, self.weight, self.bias)

    def before_scaling(self, mean: Tensor, length: Tensor) -> "Regression":
        """Turn a regression on (features - mean) / length into one on the features."""
        return Regression(self.weight / length, self.bias - self.weight @ mean / length)


def distributions(targets: Tensor, classes: int) -> Tensor:
    """Turn classes into rows of probabilities. A negative one stands for no class, and gets even ones."""
    return torch.where(targets[:, None] < 0, 1 / classes, one_hot(targets.clamp(min=0), classes).float())


def fit_regression(features: Tensor, targets: Tensor) -> Regression:
    """Fit to `targets` [rows, classes], whose sum in a row is that row's weight.

    The penalty is fixed, since a few rows choose it worse than a constant does.
    """
    (mean, length), total = _mean_and_length(features), float(targets.sum())
    weight, bias = fit_linear(
        (features - mean) / length,
        lambda logits: cross_entropy(logits, targets, reduction="sum") / total,
        features.new_zeros(targets.shape[1], features.shape[1]),
        features.new_zeros(targets.shape[1]),
        1 / (INVERSE_PENALTY * total),
    )
    return Regression(weight, bias).before_scaling(mean, length)


def self_train(features: Tensor, targets: Tensor, unlabelled: Tensor) -> Regression:
    """Fit again and again, to the labelled rows and to the unlabelled ones that the last fit is surest of."""
    regression = fit_regression(features, targets)
    neighbours = _nearest(unlabelled, min(NEIGHBOURS, len(unlabelled) // targets.shape[1] // ROWS_PER_NEIGHBOUR))
    for _ in range(ROUNDS):
        rows, guesses = _surest(regression(unlabelled).softmax(1)[neighbours].mean(1))
        guessed = distributions(guesses, targets.shape[1])
        # A class's guesses weigh no more than its labels, or a common class would swallow its neighbours.
        guessed *= (targets.sum(0) / guessed.sum(0).clamp(min=1)).clamp(max=1)
        regression = fit_regression(torch.cat([features, unlabelled[rows]]), torch.cat([targets, guessed]))
    return regression


def cluster_from_names(names: Tensor, texts: Tensor) -> Regression:
    """Give each text to the nearest of the classes' `names`, and move the classes to where the texts cluster.

    The rounds fit a linear discriminant. With no label to correct it, a regression would keep the first guesses.
    """
    mean, length = _mean_and_length(texts)
    names, texts = normalize(names - mean), normalize(texts - mean)  # short texts have longer vectors, and names most
    classes, neighbours = len(names), _nearest(texts, NAME_NEIGHBOURS)
    # Each side loses its own mean, which is only its style.
    logits = NAME_SCALE * normalize(texts - texts.mean(0)) @ normalize(names - names.mean(0)).T
    features, own = torch.cat([names, texts]), NAME_WEIGHT * torch.eye(classes, device=names.device)
    for _ in range(NAME_ROUNDS):
        scores = logits.softmax(1) + 1e-9
        scores = normalize(scores / scores.mean(0), p=1)  # or a name that is near everything would take it all
        discriminant = _fit_discriminant(features, torch.cat([own, normalize(scores[neighbours].mean(1) ** 2, p=1)]))
        logits = discriminant(texts)
    return discriminant.before_scaling(mean, length)


def _mean_and_length(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows' mean, and their mean distance from it."""
    mean = features.mean(0)
    return mean, (features - mean).norm(dim=1).mean().clamp(min=1e-6)


def _fit_discriminant(features: Tensor, targets: Tensor) -> Regression:
    """Fit a linear discriminant with even priors, whose covariance is shrunk towards the identity."""
    mean, counts = features.mean(0), targets.sum(0)[:, None]
    centred = features - mean
    centres = targets.T @ centred / counts
    covariance = ((centred * targets.sum(1, keepdim=True)).T @ centred - (centres * counts).T @ centres) / counts.sum()
    floor = SHRINKAGE * covariance.diagonal().mean() + 1e-9
    covariance = (1 - SHRINKAGE) * covariance + floor * torch.eye(len(covariance), device=features.device)
    weight = torch.linalg.solve(covariance, centres.T).T / DISCRIMINANT_TEMPERATURE
    return Regression(weight, -(weight * (mean + centres / 2)).sum(1))


def _nearest(features: Tensor, most: int) -> Tensor:
    """Find each row itself and its nearest others by cosine [rows, neighbours].

    Scores are averaged over these, which brings in what the labelled rows do not show: where the texts cluster.
    """
    unit, count = normalize(features - features.mean(0)), 1 + min(most, len(features) // ROWS_PER_NEIGHBOUR)
    return torch.cat([(block @ unit.T).topk(count).indices for block in unit.split(BLOCK_ROWS)])


def _surest(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return the surest rows of each class, and their classes."""
    sureness, guesses = scores.max(1)
    order = sureness.argsort(descending=True, stable=True)
    by_class = (order[guesses[order] == each] for each in range(scores.shape[1]))
    rows = torch.cat([each[: 1 + int(SURE_SHARE * len(each))] for each in by_class])
    return rows, guesses[rows]
