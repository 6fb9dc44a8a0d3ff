"""Temperature scaling: the one factor on a model's logits that makes its scores say how often it is right.

It is fitted to the scores that predictions carry, and changes no decision. With several labels to a row, the score that
a logit of 0 stands for is fitted too.
"""

import math
from dataclasses import replace

import numpy as np

from bertsmith.data.batching import take_within
from bertsmith.distributed.world import World
from bertsmith.finetuning.abstention import fit_abstention
from bertsmith.finetuning.datasets import Datasets
from bertsmith.finetuning.start import scale_head
from bertsmith.inference.predictor import run
from bertsmith.model.classifier import Classifier
from bertsmith.model.io.folder import Model
from bertsmith.tasks.base import Dataset, ScoredAnswers, Task

MAX_LOGITS = 2_000_000  # one number needs no more
PRIOR_STD = 0.5  # of the factor's logarithm, so that a few rows move it only a little
LARGEST_FACTOR = 16
OFFSET_STD, LARGEST_OFFSET = 2.0, 7  # of a label threshold's log odds
CLEAR_GAIN = 2.0  # in log likelihood, which chance gives one time in twenty
DIGITS = 3  # so that the last bits of a sum do not change the factor
EPSILON = 1e-12


def calibrate(
    model: Model,
    network: Classifier,
    datasets: Datasets,
    min_precision: float | None,
    world: World,
    logits: np.ndarray | None,
    *,
    lacks_classes: bool = False,
) -> tuple[Model, Datasets, np.ndarray]:
    """Calibrate a trained network in place, and choose its threshold. `logits` are the validation rows', if kept.

    Rows that were trained on, or that lack some classes, leave the factor and the thresholds of `model` as they are.
    Return the model that holds it, the datasets with that model's task, and its predictions on the validation rows.
    """
    task, data = replace(datasets.task, label_threshold=model.manifest.label_threshold), datasets.validation
    has_unseen_labels = data.targets is not None and datasets.split.unseen is not False and not lacks_classes
    rows = sample_rows(data, network.outputs)
    sample = data.take(rows)
    if logits is None:
        of_sample = run(network, sample.tokens, batch_map=world.map)
    else:
        of_sample = logits[data.tokens.answer_indices(rows)]
    manifest = model.manifest
    if has_unseen_labels and task.has_label_threshold:
        manifest = replace(manifest, label_threshold=fit_label_threshold(task, of_sample, sample))
        task = replace(task, label_threshold=manifest.label_threshold)
    scale = fit_scale(task, of_sample, sample) if has_unseen_labels else manifest.logit_scale
    scale_head(network, scale)
    network.spec = replace(network.spec, logit_scale=scale)
    if logits is not None:
        predictions = task.condense(logits * scale)
    else:
        predictions = run(network, data.tokens, task.condense, world.map)
    abstention = fit_abstention(datasets, network, predictions if has_unseen_labels else None, min_precision)
    manifest = replace(manifest, logit_scale=scale, abstention=abstention)
    return replace(model.holding(network), manifest=manifest), datasets.with_thresholds(manifest), predictions


def sample_rows(data: Dataset, outputs: int) -> np.ndarray:
    """Choose the rows to fit on, in their own order: all, unless their logits would fill the memory."""
    order = np.random.default_rng(0).permutation(len(data.tokens))
    return np.sort(take_within(order, data.tokens.answers, MAX_LOGITS // outputs, min_rows=1))


def fit_scale(task: Task, logits: np.ndarray, data: Dataset, reference: np.ndarray | None = None) -> float:
    """Find the factor that fits the labels or, in their place, the `reference` logits of a calibrated model."""
    from scipy.optimize import minimize_scalar  # slow to import

    logits = logits.astype(float)
    answers = task.scored_answers(logits, data if reference is None else replace(data, targets=None))
    if not answers:
        return 1.0
    if reference is None:
        targets, prior = _targets(answers), 1.0
    else:
        targets, prior = answers.scores(reference.astype(float)), (reference.std() + EPSILON) / (logits.std() + EPSILON)

    def loss(log_scale: float) -> float:
        penalty = ((log_scale - math.log(prior)) / PRIOR_STD) ** 2 / 2
        return penalty + _log_loss(answers.scores(logits * math.exp(log_scale)), targets)

    bound = math.log(LARGEST_FACTOR)
    return round(math.exp(minimize_scalar(loss, bounds=(-bound, bound), method="bounded").x), DIGITS)


def fit_label_threshold(task: Task, logits: np.ndarray, data: Dataset) -> float:
    """Find how often a label with a logit of 0 is right, by Platt scaling. No factor on the logits changes that.

    The task's own threshold stays unless the rows clearly refute it.
    """
    from scipy.optimize import minimize

    logits = logits.astype(float)
    answers = task.scored_answers(logits, data)
    assert answers
    targets = _targets(answers)

    def loss(point: np.ndarray) -> float:
        log_scale, offset = point
        penalty = ((log_scale / PRIOR_STD) ** 2 + (offset / OFFSET_STD) ** 2) / 2
        return penalty + _log_loss(answers.scores(logits * math.exp(log_scale) + offset), targets)

    scales = -math.log(LARGEST_FACTOR), math.log(LARGEST_FACTOR)
    without, fitted = (minimize(loss, np.zeros(2), bounds=[scales, (-most, most)]) for most in (0, LARGEST_OFFSET))
    is_clear = without.fun - fitted.fun > CLEAR_GAIN
    return _threshold_at(task.score_offset + fitted.x[1]) if is_clear else task.label_threshold


def after_bias(model: Model, bias: np.ndarray, *, trained: bool) -> Model:
    """Note the threshold that a tuned `bias` folds into the logits. Training takes an earlier one back out of them."""
    if not (task := model.manifest.make_task()).has_label_threshold:
        return model
    threshold = _threshold_at((0 if trained else task.score_offset) - float(bias[0]))
    return replace(model, manifest=replace(model.manifest, label_threshold=threshold))


def _threshold_at(log_odds: float) -> float:
    return float(f"{1 / (1 + math.exp(-np.clip(log_odds, -LARGEST_OFFSET, LARGEST_OFFSET))):.{DIGITS}g}")


def _targets(answers: ScoredAnswers) -> np.ndarray:
    """Add half a made-up answer of each kind: rows that are all right do not prove that the model always is."""
    assert answers.right is not None
    return (len(answers.right) * answers.right + 0.5) / (len(answers.right) + 1)


def _log_loss(scores: np.ndarray, targets: np.ndarray) -> float:
    p = scores.clip(EPSILON, 1 - EPSILON)
    return float(-targets @ np.log(p) - (1 - targets) @ np.log1p(-p))
