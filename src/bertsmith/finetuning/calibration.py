"""Temperature scaling: the one factor on a model's logits that makes its scores say how often it is right.

It is fitted to the scores that predictions carry, and changes no decision.
"""

import math
from collections.abc import Callable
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
from bertsmith.tasks.base import Dataset, Task

MAX_LOGITS = 2_000_000  # one number needs no more
PRIOR_STD = 0.5  # of the factor's logarithm, so that a few rows move it only a little
LARGEST_FACTOR = 16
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

    Rows that were trained on, or that lack some classes, leave the factor and the threshold of `model` as they are.
    Return the model that holds it, the datasets with that model's task, and its predictions on the validation rows.
    """
    task, data = datasets.task, datasets.validation
    has_unseen_labels = data.targets is not None and datasets.split.unseen is not False and not lacks_classes
    rows = sample_rows(data, network.outputs)
    sample = data.take(rows)
    if logits is None:
        of_sample = run(network, sample.tokens, batch_map=world.map)
    else:
        of_sample = logits[data.tokens.answer_indices(rows)]
    scale = fit_scale(task, of_sample, sample) if has_unseen_labels else model.manifest.logit_scale
    scale_head(network, scale)
    network.spec = replace(network.spec, logit_scale=scale)
    if logits is not None:
        predictions = task.condense(logits * scale)
    else:
        predictions = run(network, data.tokens, task.condense, world.map)
    abstention = fit_abstention(datasets, network, predictions if has_unseen_labels else None, min_precision)
    manifest = replace(model.manifest, logit_scale=scale, abstention=abstention)
    return replace(model.holding(network), manifest=manifest), datasets.with_abstention(abstention), predictions


def sample_rows(data: Dataset, outputs: int) -> np.ndarray:
    """Choose the rows to fit on, in their own order: all, unless their logits would fill the memory."""
    order = np.random.default_rng(0).permutation(len(data.tokens))
    return np.sort(take_within(order, data.tokens.answers, MAX_LOGITS // outputs, min_rows=1))


def fit_scale(task: Task, logits: np.ndarray, data: Dataset, reference: np.ndarray | None = None) -> float:
    """Find the factor that fits the labels or, in their place, the `reference` logits of a calibrated model."""
    logits, scales = logits.astype(float), []
    for scores, right in task.scored_answers(logits, data if reference is None else replace(data, targets=None)):
        if reference is not None:
            scales.append(_fit(scores, logits, scores(reference.astype(float)), _ratio_of_sizes(reference, logits)))
        elif right is not None:
            # Half a made-up answer of each kind: rows that are all right do not prove that the model always is.
            scales.append(_fit(scores, logits, (len(right) * right + 0.5) / (len(right) + 1), 1))
    # Several kinds of answer move the factor only as far as it helps each of them.
    return round(scales[0] if len(scales) == 1 else float(np.median([1, *scales])), DIGITS)


def _ratio_of_sizes(reference: np.ndarray, logits: np.ndarray) -> float:
    return float((reference.std() + EPSILON) / (logits.std() + EPSILON))


def _fit(scores: Callable[[np.ndarray], np.ndarray], logits: np.ndarray, targets: np.ndarray, prior: float) -> float:
    """Minimize the log loss of the scores, with a log-normal prior on the factor."""
    from scipy.optimize import minimize_scalar  # slow to import

    def loss(log_scale: float) -> float:
        p = scores(logits * math.exp(log_scale)).clip(EPSILON, 1 - EPSILON)
        penalty = ((log_scale - math.log(prior)) / PRIOR_STD) ** 2 / 2
        return float(penalty - targets @ np.log(p) - (1 - targets) @ np.log1p(-p))

    bound = math.log(LARGEST_FACTOR)
    return math.exp(minimize_scalar(loss, bounds=(-bound, bound), method="bounded").x)
