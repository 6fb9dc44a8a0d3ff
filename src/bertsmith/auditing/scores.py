"""Turns out-of-sample logits into a score for each label, from 0 to 1, and into the label to suggest."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from bertsmith.data.schema.tags import parse_tag
from bertsmith.registry import TASKS, LabelKind
from bertsmith.tasks.base import Dataset, Task, probabilities

SUSPECT = 0.5  # a higher score marks a suspect
PRIOR_ODDS = 10  # that a label is right
OUTLIER = 3  # the error of a value that scores 0.5, in root mean squared errors
TINY = float(np.finfo(np.float32).tiny)
MIN_TEXTS = 3  # different ones, of a class that can be judged


@dataclass(frozen=True)
class Verdicts:
    """What the out-of-sample model makes of a file's labels."""

    scores: np.ndarray  # [answers]
    decisions: np.ndarray  # as `Task.decide` gives them
    suggested: list[Any]  # a label for each example, as `Examples` holds them
    confusions: Counter[tuple[str, str]]  # of the suspects: the label, and the suggested one


def rare_outputs(task: Task, data: Dataset, groups: np.ndarray) -> np.ndarray:
    """Mark the outputs that occur in too few different texts to be learned. `groups` [answers] joins copies."""
    if not task.has_classes:
        return np.zeros(1, bool)
    targets = data.truth.reshape(len(groups), -1)
    answers, slots = np.nonzero(targets >= 0)
    distinct = np.unique(np.stack([targets[answers, slots], groups.view(np.int64)[answers]]), axis=1)
    return np.bincount(distinct[0], minlength=len(task.labels)) < MIN_TEXTS


def judge(task: Task, logits: np.ndarray, data: Dataset, rare: np.ndarray) -> Verdicts:
    """Score each answer's label, given logits that were computed without it."""
    kind = TASKS[task.name]
    if kind is LabelKind.NUMBER:
        return _judge_values(task.decide(logits), data.truth)
    if kind is LabelKind.CLASSES:
        return _judge_label_sets(task, logits, data, rare)
    truth, decisions, names = data.truth, task.decide(logits), np.array(task.labels, object)
    confidence, classes = probabilities(logits)[np.arange(len(truth)), truth].astype(float), truth
    if task.per_token:
        confidence, classes = _by_entity(confidence, task, data)
    scores = _scores(confidence, classes, rare[truth])
    scores = _cap_agreed(scores, decisions == truth)
    suspects = scores > SUSPECT
    confusions = Counter(zip(names[truth[suspects]], names[decisions[suspects]], strict=True))
    suggested = map(tuple, data.by_example(names[decisions])) if task.per_token else names[decisions]
    return Verdicts(scores, decisions, list(suggested), confusions)


def _by_entity(confidence: np.ndarray, task: Task, data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Give each word the geometric mean of its entity's probabilities, and its entity's type for a class.

    Word by word, the "of" in a long name would outrank a name that has the wrong type.
    """
    prefixes, kinds = zip(*map(parse_tag, task.labels), strict=True)
    entities = np.cumsum(np.array(prefixes)[data.truth] != "I") - 1  # targets are BIO, and a word outside counts as one
    means = np.bincount(entities, np.log(np.maximum(confidence, TINY))) / np.bincount(entities)
    return np.exp(means)[entities], np.unique(kinds, return_inverse=True)[1][data.truth]


def _scores(confidence: np.ndarray, classes: np.ndarray, rare: np.ndarray) -> np.ndarray:
    """Score labels by their probability, relative to the mean of their class as in confident learning.

    A class that is small or hard gets low probabilities throughout, which says nothing against any one of its rows.
    Of a `rare` one nothing is known, so its rows get the mean of the other scores.
    """
    usual = np.bincount(classes, confidence)[classes] / np.bincount(classes)[classes]
    against = usual * (1 - confidence)
    scores = against / np.maximum(against + PRIOR_ODDS * confidence, TINY)
    scores[rare] = 0 if rare.all() else scores[~rare].mean()
    return np.asarray(scores)


def _cap_agreed(scores: np.ndarray, agreed: np.ndarray) -> np.ndarray:
    """Keep a label that the model itself suggests from being a suspect, as it could be among very many classes."""
    return np.where(agreed, np.minimum(scores, SUSPECT), scores)


def _judge_label_sets(task: Task, logits: np.ndarray, data: Dataset, rare: np.ndarray) -> Verdicts:
    """Judge each label's presence or absence by itself. A row is as doubtful as the worst of them."""
    present = np.zeros(logits.shape, bool)
    present[(data.truth >= 0).nonzero()[0], data.truth[data.truth >= 0]] = True
    decisions = np.where(rare, present, task.decide(logits + task.tune_bias(logits, data)))
    scores, confusions = np.zeros(len(logits)), Counter[tuple[str, str]]()
    for at in np.flatnonzero(~rare).tolist():
        given = present[:, at]
        own = _scores(expit(np.where(given, 1.0, -1.0) * logits[:, at]), given.astype(int), np.zeros_like(given))
        own = _cap_agreed(own, decisions[:, at] == given)
        scores = np.maximum(scores, own)
        confusions[task.labels[at], ""] = int(np.sum((own > SUSPECT) & given))
        confusions["", task.labels[at]] = int(np.sum((own > SUSPECT) & ~given))
    suggested = [tuple(task.labels[at] for at in np.flatnonzero(row).tolist()) for row in decisions]
    return Verdicts(scores, decisions, suggested, +confusions)


def _judge_values(predicted: np.ndarray, truth: np.ndarray) -> Verdicts:
    errors = np.square(predicted - truth)
    scores = errors / np.maximum(errors + OUTLIER**2 * errors.mean(), np.finfo(float).tiny)
    return Verdicts(scores, predicted, [float(f"{value:.6g}") for value in predicted], Counter())
